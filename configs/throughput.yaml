# The most pictures a GPU-hour: the denoiser of `fast`, and large batches in the token stage. Lossy.
quantization: fp8 # int8 on cards before Ada and Hopper
cache_backend: cache_dit
cache_config:
  scm_steps_mask_policy: fast
  scm_steps_policy: static
  enable_taylorseer: true
stages:
  ar: {quantization: none, max_num_seqs: 64, kv_cache_tokens: 98304} # in a batch, 8 bits are slower
