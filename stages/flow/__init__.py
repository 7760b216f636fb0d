"""Flow-matching denoisers and their decoders, for any image model."""
