"""What FSDP2 does to a module's inputs and outputs: it casts them, and moves the root's to the device."""

from typing import Any

import torch
from torch import nn

from ...comm.mesh import current_device
from ...compat.fsdp2 import map_tensors
from .request import Request


class Casts:
    def __init__(self, request: Request) -> None:
        policy = request.precision
        self._input_dtype = policy.param_dtype if policy.cast_forward_inputs else None
        self._output_dtype = policy.output_dtype

    def hook_into(self, module: nn.Module) -> None:
        if self._input_dtype is not None:
            module.register_forward_pre_hook(self.before, prepend=True, with_kwargs=True)
        if self._output_dtype is not None:
            module.register_forward_hook(self.after)

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return _cast(self._input_dtype, args), _cast(self._input_dtype, kwargs)

    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        return _cast(self._output_dtype, output)


def _cast(dtype: torch.dtype | None, value: Any) -> Any:
    if dtype is None:
        return value
    return map_tensors(lambda each: each.to(dtype) if each.is_floating_point() else each, value)


def move_inputs(request: Request) -> None:
    if request.mesh.device_type != "cpu":
        device = current_device(request.mesh.device_type)
        for module in request.modules:
            module.register_forward_pre_hook(
                lambda _, *both: moved(device, both), prepend=True, with_kwargs=True
            )


def moved(device: torch.device, value: Any) -> Any:
    """A container in which nothing moves stays the object that it is."""
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if type(value) not in (tuple, list, dict):
        return value
    items = list(value.values() if isinstance(value, dict) else value)
    results = [moved(device, item) for item in items]
    if all(new is old for new, old in zip(results, items, strict=True)):
        return value
    return dict(zip(value, results, strict=True)) if isinstance(value, dict) else type(value)(results)
