"""Programs that maintain this repository. They are not installed with the package."""
