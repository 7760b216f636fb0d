# The default: no step caching and no quantisation.
quantization: none
attention_quantization: none
cache_backend: none
