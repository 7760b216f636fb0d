"""Autoregressive decoding with continuous batching, for any decoder-only model."""
