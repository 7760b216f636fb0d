"""The routes for videos and video jobs."""
