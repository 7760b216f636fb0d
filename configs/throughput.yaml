# The most images per GPU-hour: the denoiser settings of `fast`, and large batches in the autoregressive stage. Lossy.
quantization: fp8 # use int8 on GPUs older than Ada and Hopper
attention_quantization: auto # fp8 on Hopper
cache_backend: cache_dit
cache_config:
  scm_steps_mask_policy: fast
  scm_steps_policy: static
  Fn_compute_blocks: 0
  enable_taylorseer: true
stages:
  ar: {quantization: none, max_num_seqs: 64, kv_cache_tokens: 98304} # 8-bit weights are slower in a batch
