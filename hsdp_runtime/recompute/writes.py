"""Tell from a call of a torch function which tensors it may overwrite.

Version counters report an edit only afterwards, and miss edits through `.data` or a raw pointer.
"""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from ..compat import checkpointing as compat
from ..compat.checkpointing import Arguments, Keywords, tensors_in

_IN_PLACE = re.compile(
    r".*[^_]_|__setitem__|__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)__"
)
# Whoever holds a numpy array may write to it, so making one counts as a write.
_OTHER_WRITES = {"data=", "numpy", "__array__"}
_NO_WRITES = {"requires_grad_", "detach_"}
_RAW_ACCESS = {"data_ptr", "__dlpack__", "__cuda_array_interface__"}

FindTensors = Callable[[Arguments, Keywords], Any]


def written_tensors(function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> list[torch.Tensor]:
    """The tensors that the call says it writes."""
    find = _finder(function)
    written = tensors_in(find(args, kwargs)) if find else []
    if "out" in kwargs:
        written += tensors_in(kwargs["out"])
    if kwargs.get("inplace"):
        written += tensors_in(_first_argument(args, kwargs))
    return written


def exposed_tensors(function: Callable[..., Any], args: Arguments) -> list[torch.Tensor]:
    """The tensors whose memory the call hands to code outside torch, such as a Triton kernel."""
    return [args[0]] if _name(function) in _RAW_ACCESS else []


@lru_cache(maxsize=4096)
def _name(function: Any) -> str:
    """A function's name. For a property, its name when it is read, and that with "=" when it is assigned."""
    name = getattr(function, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name
    attribute = getattr(getattr(function.__self__, "fget", function.__self__), "__name__", "")
    return attribute if name == "__get__" else f"{attribute}="


@lru_cache(maxsize=4096)
def _finder(function: Any) -> FindTensors | None:
    if overloads := compat.overloads(function):
        mutating = [op for op in overloads if compat.is_mutating(op)]
        return partial(_declared_writes, mutating) if mutating else None
    name = _name(function)
    if "batch_norm" in name or "instance_norm" in name:
        return _running_statistics
    is_collective = getattr(function, "__module__", None) == "torch.distributed.distributed_c10d"
    if is_collective or name in _OTHER_WRITES or (_IN_PLACE.fullmatch(name) and name not in _NO_WRITES):
        return _first_argument
    return None


def _declared_writes(overloads: list[compat.Operator], args: Arguments, kwargs: Keywords) -> Any:
    return [compat.written_tensors(op, args, kwargs) for op in overloads]


def _first_argument(args: Arguments, kwargs: Keywords) -> Any:
    return args[0] if args else kwargs


def _running_statistics(args: Arguments, kwargs: Keywords) -> Any:
    vectors = [tensor for tensor in tensors_in((args, kwargs)) if tensor.ndim == 1]
    return [tensor for tensor in vectors if not compat.is_weight(tensor)]
