"""Weights that a layer edits in its forward, such as a moving average. A replay must not edit them again."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product

import torch
from torch import nn

from ..compat import checkpointing as compat
from ..compat.modules import parameter_table
from .copies import duplicate, span_length


class EditedWeights:
    """The values that the edited weights of `module` had before one call."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._before: dict[tuple[nn.Module, str], torch.Tensor] = {}

    def before_write(self, tensor: torch.Tensor) -> None:
        if tensor.requires_grad and not compat.is_weight(tensor):
            return
        for owner, name, weight in weights_of(self._module):
            if (owner, name) not in self._before and _overlap(weight, tensor):
                with compat.hidden_from_checkpoints():
                    self._before[owner, name] = duplicate(weight)

    @contextmanager
    def restored(self) -> Iterator[None]:
        # A sharded unit gathers its weight when it is read. Writing through `.data` moves no version.
        weights = [getattr(owner, name) for owner, name in self._before]
        current = [duplicate(weight) for weight in weights]
        try:
            # Tied weights are listed once for each name, and the earliest value is the one to keep.
            for weight, value in reversed([*zip(weights, self._before.values(), strict=True)]):
                weight.data.copy_(value)
            yield
        finally:
            for weight, value in zip(weights, current, strict=True):
                weight.data.copy_(value)


def weights_of(module: nn.Module) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
    """Each weight with its owner and name, gathered if it is so now. This gathers nothing."""
    for owner in module.modules():
        for name, stored in dict.items(parameter_table(owner)):
            if stored is not None and not nn.parameter.is_lazy(stored):
                yield owner, name, vars(owner).get(name, stored)


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """The gathered weights of a unit lie side by side in one storage."""
    for one, other in product(compat.plain_parts(first), compat.plain_parts(second)):
        if one.untyped_storage() is other.untyped_storage():
            starts, ends = zip(_byte_range(one), _byte_range(other), strict=True)
            if max(starts) < min(ends):
                return True
    return False


def _byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset())
    return start * tensor.itemsize, (start + span_length(tensor.shape, tensor.stride())) * tensor.itemsize
