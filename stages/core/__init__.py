"""Runs a stage: its step loop, and the host that adds metrics, pacing and logs. Imports neither torch nor Ray."""
