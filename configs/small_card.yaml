# GLM-Image on one 24 GB card, with 40 GB of host memory. The stages take turns on the card.
enable_cpu_offload: true
# vae_use_tiling: true # for the largest pictures; changes them slightly
kv_cache_tokens: 16384
