# Every section and key may be left out. docs/reference.md lists them all.
hsdp:
  shard_level: 3
  prefetch: 1

mixed_precision:
  enabled: true
  param_dtype: bf16
  reduce_dtype: fp32

activation_checkpoint:
  mode: selective

optimizer:
  target: AdamW
  lr: 3e-4
  betas: [0.9, 0.95]
  weight_decay: 0.1
  swap:
    enabled: false
    swap_times: 16
