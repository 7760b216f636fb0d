# The default: no step caching and no quantisation.
quantization: none
cache_backend: none
