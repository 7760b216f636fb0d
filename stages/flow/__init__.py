"""Flow-matching denoisers and their VAE decoders, for any image model."""
