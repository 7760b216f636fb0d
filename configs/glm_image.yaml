# The released GLM-Image checkpoint. The commented values are the defaults.
model: zai-org/GLM-Image
# enforce_eager: false
# stages:
#   ar:  {num_replicas: 1, max_num_seqs: 32, kv_cache_tokens: 49152}
#   dit: {num_replicas: 1}
#   vae: {num_replicas: 1}
