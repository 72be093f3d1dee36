"""Lets `build` and `run` be written as they would be for a real device."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.checkpointing import Arguments, FunctionMode, Keywords, plain_parts
from ..errors import HSDPError
from .device import SimulatedDevice

_META = torch.device("meta")
#: On the meta device these drop their data, so they run on the CPU and their result is copied.
_FROM_DATA = {torch.tensor, torch.as_tensor, Tensor.new_tensor}
#: These read a tensor's memory with no operator.
_RAW_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}


@contextmanager
def on_device(device: SimulatedDevice) -> Iterator[None]:
    """Make `device` the default, and the one that is meant by "cuda", "npu" and the like."""
    with _META, FunctionMode(partial(_redirect, device)):
        yield


def _redirect(
    device: SimulatedDevice, function: Callable[..., Any], args: Arguments, kwargs: Keywords
) -> Any:
    name = getattr(function, "__name__", "")
    if kwargs.get("device") is not None:
        kwargs = kwargs | {"device": _place(kwargs["device"])}
    if name in ("to", "_parse_to"):
        args = tuple(_place(arg) if type(arg) in (str, int, torch.device) else arg for arg in args)
    elif name in ("cuda", "npu"):
        return args[0].to(_META)
    elif function in _FROM_DATA and not isinstance(args[-1], Tensor):
        place = kwargs.get("device") or (args[0].device if function is Tensor.new_tensor else _META)
        on_host = function(*args, **kwargs | {"device": "cpu"})
        return on_host.detach().to(place).requires_grad_(on_host.requires_grad)
    elif function in _RAW_READS:
        for part in plain_parts(args[0]):
            device.known(part)  # it raises unless the values can be computed
    return function(*args, **kwargs)


def _place(device: object) -> torch.device:
    return torch.device("cpu") if str(device).startswith("cpu") else _META


def build_model(build: Callable[[], nn.Module], device: SimulatedDevice) -> nn.Module:
    """The model with its parameters on `device`. One that existed before is copied, and stays as it is."""
    with on_device(device):
        model = build()
    if not isinstance(model, nn.Module):
        raise HSDPError(f"build() must return an nn.Module, not {type(model).__name__}.")
    params = [param for param in model.parameters() if type(param) is nn.Parameter]
    if all(not param.is_cpu and device.ledger.find(param) for param in params):
        return model
    twins = {
        id(param): nn.Parameter(torch.empty_like(param, device=_META), param.requires_grad)
        for param in params
    }
    return copy.deepcopy(model, twins)
