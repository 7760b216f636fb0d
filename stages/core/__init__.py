"""The step loop that runs every stage. Imports no torch."""
