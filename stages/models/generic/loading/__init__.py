"""Reads and builds a pipeline, with the weights of one stage or of none."""
