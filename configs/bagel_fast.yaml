# BAGEL with step caching: cache-dit's fast mask skips most blocks in over half of the steps. Lossy.
model: ByteDance-Seed/BAGEL-7B-MoT
cache_backend: cache_dit
cache_config:
  scm_steps_mask_policy: fast
  scm_steps_policy: static
  enable_taylorseer: true
