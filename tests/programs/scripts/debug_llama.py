"""A config for torchtitan's `--module`: its debug Llama, with the attention that an NPU has.

torch's FlexAttention refuses NPUs, so each block uses torchtitan's own SDPA module in its place.
"""

import torch.distributed as dist
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.models.llama3.config_registry import llama3_debugmodel

if not hasattr(dist, "set_timeout"):  # torchtitan calls it by this name, which is newer than torch 2.13
    dist.set_timeout = dist.distributed_c10d._set_pg_timeout


def with_sdpa():
    config = llama3_debugmodel()
    for layer in config.model_spec.model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    return config
