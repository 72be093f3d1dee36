"""Placeholders in `.grad` for gradients that are not reduced yet.

No optimizer tells us about its `zero_grad()`, but what it did to a placeholder shows. All placeholders share
one buffer of negative zeros: they read as zero, clearing them flips the sign, and scaling them does not.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch

from ..compat.tensors import make_dtensor, version_of
from ..errors import HSDPError
from .param import ShardedParam, local_part


class _Mark(NamedTuple):
    placeholder: torch.Tensor
    version: int
    #: What `.grad` held before, from an earlier synchronising backward.
    settled: torch.Tensor | None


class Placeholders:
    def __init__(self) -> None:
        self._marks: dict[ShardedParam, _Mark] = {}

    @property
    def params(self) -> Collection[ShardedParam]:
        return self._marks.keys()

    def place(self, params: Iterable[ShardedParam]) -> None:
        zeros: dict[object, torch.Tensor] = {}
        new = [param for param in dict.fromkeys(params) if param not in self._marks]
        for param in sorted(new, key=lambda param: -param.local.numel()):
            local, dtype = param.local, param.grad_dtype
            if (dtype, local.device) not in zeros:
                zeros[dtype, local.device] = torch.full(
                    (local.numel(),), -0.0, dtype=dtype, device=local.device
                )
            placeholder = make_dtensor(
                zeros[dtype, local.device].as_strided(local.shape, param.stride), param.grad_spec
            )
            self._marks[param] = _Mark(placeholder, version_of(placeholder), param.param.grad)
            param.set_grad(placeholder)

    def remove(self) -> None:
        """Give back the `.grad`s that the placeholders displaced."""
        for param, mark in self._marks.items():
            param.set_grad(mark.settled)
        self._marks.clear()

    def first_written(self) -> ShardedParam | None:
        """A parameter whose placeholder has been written to or replaced, if there is one."""
        for param, mark in self._marks.items():
            grad = param.param.grad
            if grad is not None and (grad is not mark.placeholder or version_of(grad) != mark.version):
                return param
        return None

    def take_cleared(self) -> dict[ShardedParam, bool]:
        """Forget the placeholders that were dropped (False) or zeroed in place (True), and return them."""
        cleared = {}
        for param, mark in self._marks.items():
            grad = param.param.grad
            if grad is not mark.placeholder or version_of(grad) != mark.version:
                if grad is not None and local_part(grad).reshape(-1).view(torch.uint8).any():
                    raise HSDPError(
                        f"The gradient of '{param.name}' was edited while still pending from no_sync() "
                        "or join(). Scale, clip or step only after a synchronising backward."
                    )
                cleared[param] = grad is mark.placeholder
        for param, in_place in cleared.items():
            settled = self._marks.pop(param).settled
            if in_place:
                param.set_grad(None if settled is None else settled.zero_())
        if any(cleared.values()):
            remaining = list(self._marks)  # their shared zeros have lost the sign
            self.remove()
            self.place(remaining)
        return cleared
