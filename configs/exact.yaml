# The default: every step is computed, at full precision.
quantization: none
cache_backend: none
