"""`build_optimizer()`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..errors import HSDPError
from .kernels import refuse_npu_fused
from .optimizer import ShardedOptimizer
from .spec import Group, OptimizerSpec
from .swap_config import OptimizerSwapConfig, as_swap_config


def build_optimizer(
    model_or_param_groups: nn.Module | Iterable[Any],
    optimizer_class: type[Optimizer],
    *,
    fp32_main_params: bool = False,
    swap: bool | OptimizerSwapConfig | None = None,
    **options: Any,
) -> Optimizer:
    """`optimizer_class(parameters, **options)`, made fast on shards. Call it after `hsdp()`.

    Args:
        model_or_param_groups: a model, or whatever a torch optimizer takes.
        optimizer_class: a subclass of `torch.optim.Optimizer`.
        fp32_main_params: update fp32 copies of bf16 and fp16 parameters, with fp32 gradients.
        swap: keep the state in host memory between steps.
    """
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
        raise HSDPError(
            f"optimizer_class must be a class such as torch.optim.AdamW, not {optimizer_class!r:.80}."
        )
    refuse_npu_fused(optimizer_class)
    if not isinstance(fp32_main_params, bool):
        raise HSDPError(f"fp32_main_params must be True or False, not {fp32_main_params!r}.")
    spec = OptimizerSpec(optimizer_class, options, fp32_main_params, as_swap_config(swap))
    optimizer = ShardedOptimizer(_as_groups(model_or_param_groups), spec)
    return optimizer


def _as_groups(source: object) -> list[Group]:
    if isinstance(source, nn.Module):
        source = source.parameters()
    if isinstance(source, torch.Tensor | dict | set | str) or not isinstance(source, Iterable):
        raise HSDPError(
            f"build_optimizer() takes a model or a list of parameters or groups, not {type(source).__name__}."
        )
    items = list(source)
    return items if any(isinstance(item, dict) for item in items) else [{"params": items}]
