# GLM-Image on one 24 GB GPU, with 40 GB of host memory. Only one stage's weights are on the GPU at a time.
enable_cpu_offload: true
# vae_use_tiling: true # for the largest images; changes them slightly
kv_cache_tokens: 16384
