"""`python -m benchmarks.isolation`: one misbehaving client beside ordinary ones."""
