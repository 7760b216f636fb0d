# The most pictures a GPU-hour: `fast`, with room for twice the batch in the token stage. Lossy.
quantization: fp8 # int8 on cards before Ada and Hopper
cache_backend: cache_dit
cache_config:
  scm_steps_mask_policy: fast
  scm_steps_policy: static
  enable_taylorseer: true
max_num_seqs: 64
kv_cache_tokens: 131072
