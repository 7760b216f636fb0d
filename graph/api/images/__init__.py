"""The routes that generate and edit images."""
