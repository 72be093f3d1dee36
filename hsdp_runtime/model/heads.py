"""What a loss needs in order to run a model's head piece by piece."""

import torch
from torch import nn

from ..binding.span import Span
from ..binding.weights import WeakModule, binding_of
from ..compat.modules import parameter_table
from ..compat.tensors import version_of
from ..params.param import find_sharded

__all__ = ["Span", "WeakModule", "as_weight", "count_writes"]


def as_weight(tensor: torch.Tensor) -> torch.Tensor:
    """Inside a `Span`: the unsharded weight of a sharded parameter. Any other tensor stays as it is."""
    if (param := find_sharded(tensor)) is None:
        return tensor
    binding = binding_of(param)
    return binding.current_value(binding.scheduler.unit.params.index(param), tensor)


def count_writes(module: nn.Module) -> int:
    """A number that grows with each write to the module's parameters. Nothing is gathered for it."""
    params = (param for each in module.modules() for param in dict.values(parameter_table(each)))
    return sum(
        sharded.param.origin.epoch.value if (sharded := find_sharded(param)) else version_of(param)
        for param in params
        if param is not None
    )
