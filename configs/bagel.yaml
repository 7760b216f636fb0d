# The released BAGEL checkpoint: image generation, editing and understanding. The commented values are the defaults.
model: ByteDance-Seed/BAGEL-7B-MoT
# stages:
#   mot: {num_replicas: 1, max_num_seqs: 32, kv_cache_tokens: 49152}
#   vae: {num_replicas: 1}
