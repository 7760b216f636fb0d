"""Turns the configuration into a plan for each stage, places the stages on GPUs, and builds the deployments."""
