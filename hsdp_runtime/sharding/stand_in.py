"""What a module sees in a parameter's place while its unit is gathered."""

from collections.abc import Sequence

import torch
from torch import nn

from ..errors import HSDPError
from .param import LINK, ShardedParam


class GatheredWeight(torch.Tensor):
    """It computes as a plain tensor, and shares the parameter's attributes, `.grad` and `requires_grad`."""

    __torch_function__ = nn.Parameter.__torch_function__  # the one that does nothing

    @property
    def sharded(self) -> ShardedParam:
        return self.__dict__[LINK].follow()

    @property
    def data(self) -> torch.Tensor:
        self.sharded.exposed = True
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value.shape != self.shape:
            raise HSDPError(f"'{self.sharded.name}' cannot change its shape after hsdp().")
        self.data.copy_(value.detach())

    @property
    def grad(self) -> torch.Tensor | None:
        return None if torch.compiler.is_compiling() else self.sharded.param.grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        self.sharded.param.grad = value

    def requires_grad_(self, mode: bool = True) -> "GatheredWeight":
        sharded = self.sharded
        sharded.param.requires_grad_(mode)
        if not mode:
            self.detach_()
        elif not self.requires_grad and (unit := sharded.unit()) and (reconnect := unit.on_thaw()):
            reconnect(sharded, self)
        return self

    def __setattr__(self, name: str, value: object) -> None:
        if name == "requires_grad":
            self.requires_grad_(bool(value))
        else:
            super().__setattr__(name, value)


def make_stand_ins(
    params: Sequence[ShardedParam], starts: Sequence[int], buffer: torch.Tensor
) -> list[torch.Tensor]:
    """The gathered values in `buffer`, with no autograd history yet."""
    weights = []
    for param, start in zip(params, starts, strict=True):
        weight = param.counter.detach()
        weight.data = buffer.as_strided(param.shape, param.stride, start)  # keeps the version counter
        weight.__dict__, weight.__class__ = param.attributes, GatheredWeight
        weights.append(weight)
    return weights
