"""Fetches, reads and writes image, audio and video files."""
