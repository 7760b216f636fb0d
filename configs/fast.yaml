# The lowest latency for one image: FP8 and step caching. Lossy: see docs/reference/performance.md for the error.
quantization: fp8 # use int8 on GPUs older than Ada and Hopper
attention_quantization: auto # fp8 on Hopper
cache_backend: cache_dit
cache_config:
  scm_steps_mask_policy: fast # computes 20 of 50 steps
  scm_steps_policy: static
  Fn_compute_blocks: 0
  enable_taylorseer: true
