"""The routes for speech and voices."""
