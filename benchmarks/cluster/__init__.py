"""Benchmarks of scaling, placement and fault tolerance, on a local Ray cluster."""
