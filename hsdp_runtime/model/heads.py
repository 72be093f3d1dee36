"""What a loss needs in order to run a model's head piece by piece."""

import torch
from torch import nn

from ..binding.span import Span
from ..binding.weights import WeakModule, binding_of
from ..compat.modules import parameter_table
from ..params.param import find_sharded

__all__ = ["Span", "WeakModule", "as_weight", "stored_parameters"]


def as_weight(tensor: torch.Tensor) -> torch.Tensor:
    """Inside a `Span`: the unsharded weight of a sharded parameter. Any other tensor stays as it is."""
    if (param := find_sharded(tensor)) is None:
        return tensor
    binding = binding_of(param)
    return binding.current_value(binding.scheduler.unit.params.index(param), tensor)


def stored_parameters(module: nn.Module) -> list[torch.Tensor]:
    """The parameters themselves, where `parameters()` might give a unit's weights, and gather them."""
    tables = map(parameter_table, module.modules())
    return [param for table in tables for param in dict.values(table) if param is not None]
