activation_checkpoint:
  layers:
  - '0'
  memory_budget: null
  mode: selective
  op_policy:
  - aten.addmm
  swap_inputs: false
hsdp:
  comm_async: true
  cpu_offload: false
  grad_scale: 0.5
  prefetch: 2
  shard_level: 2
  units:
  - '*.0'
mixed_precision:
  cast_inputs: true
  enabled: true
  param_dtype: bfloat16
  reduce_dtype: float32
optimizer:
  betas:
  - 0.5
  - 0.75
  fp32_main_params: false
  lr: 0.25
  swap:
    enabled: true
    min_numel: 1024
    packed_swap: null
    state_keys: null
    swap_times: 2
  target: torch.optim.AdamW
