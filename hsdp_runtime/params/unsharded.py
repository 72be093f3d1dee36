"""What a module sees in a parameter's place while its unit is unsharded."""

from functools import cache
from typing import Any

import torch
from torch import nn

from ..compat.autograd import in_backward
from ..errors import HSDPError
from .param import LINK, ShardedParam


class UnshardedParameter(torch.Tensor):
    """It computes as a plain tensor, and shares the parameter's attributes, `.grad` and `requires_grad`."""

    __torch_function__ = nn.Parameter.__torch_function__  # the one that does nothing

    @property
    def sharded(self) -> ShardedParam:
        return self.__dict__[LINK].follow()

    @property
    def data(self) -> torch.Tensor:
        alias = super().data
        if watch := self.sharded.watch_alias():
            watch(self.sharded, alias)
        return alias

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value.shape != self.shape:
            raise HSDPError(f"'{self.sharded.name}' cannot change its shape after hsdp().")
        # bitsandbytes converts a bias to its input's dtype in this way, which changes no value.
        is_converted = value.dtype is not self.dtype and torch.equal(value, self.to(value))
        if not (is_converted or self._is(value)):
            self.data.copy_(value.detach())

    @property
    def grad(self) -> torch.Tensor | None:
        if torch.compiler.is_compiling():
            return None
        return self._arrived.get(self.sharded, self.sharded.param.grad)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        sharded, arrived = self.sharded, self._arrived
        if in_backward() and type(value) is torch.Tensor:
            arrived[sharded] = value
        elif value is not None or arrived.pop(sharded, None) is None:
            sharded.param.grad = value

    @property
    def _arrived(self) -> dict[ShardedParam, torch.Tensor]:
        """In backward, `.grad` is this rank's own gradient so far. A tiled layer may take it out."""
        scheduler = self.sharded.scheduler() if in_backward() else None
        return {} if scheduler is None else scheduler.arrived_gradients()

    def requires_grad_(self, mode: bool = True) -> "UnshardedParameter":
        sharded = self.sharded
        sharded.param.requires_grad_(mode)
        if not mode:
            self.detach_()
        elif not self.requires_grad and (scheduler := sharded.scheduler()):
            scheduler.unfreeze(sharded, self)
        return self

    def set_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """A temporary parametrisation points the weight at itself, which is no edit."""
        is_same = len(args) == 1 and isinstance(args[0], torch.Tensor) and self._is(args[0])
        return self if is_same else super().set_(*args, **kwargs)

    def _is(self, other: torch.Tensor) -> bool:
        return other.dtype is self.dtype and other.device == self.device and other.is_set_to(self)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "requires_grad":
            self.requires_grad_(bool(value))
        else:
            super().__setattr__(name, value)


@cache
def unsharded_class(own: type[nn.Parameter] | None) -> type[UnshardedParameter]:
    """The type of the weights of a parameter that was an instance of `own`."""
    if own is None:
        return UnshardedParameter
    return type(own.__name__, (UnshardedParameter, own), {"__module__": own.__module__})
