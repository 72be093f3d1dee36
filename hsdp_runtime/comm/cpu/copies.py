"""The C++ extension's copies for CPU tensors.

They give the same bits as ATen's, except for which NaN stands for a NaN. The extension declines whatever
it cannot do, having written nothing, and ATen then takes over.
"""

import os
import warnings
from collections.abc import Sequence
from functools import cache, cached_property

import torch
from torch import Tensor

from ..packing import Packing, as_dense

try:
    from ... import _native
except ImportError as error:
    _import_failure: str | None = str(error)
else:
    _import_failure = None

_NATIVE_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def has_native_copies() -> bool:
    """Whether CPU ranks copy with the C++ extension: it was built, and `HSDP_NATIVE_COPIES` is not 0."""
    return _import_failure is None and os.environ.get("HSDP_NATIVE_COPIES") != "0"


def packing_class(device: torch.device) -> type[Packing]:
    """The fastest way to pack messages on `device`."""
    if device.type == "cpu" and _import_failure and os.environ.get("HSDP_NATIVE_COPIES") != "0":
        _warn_of_fallback(_import_failure)
    return NativePacking if device.type == "cpu" and has_native_copies() else Packing


class NativePacking(Packing):
    @cached_property
    def _plan(self) -> object:
        return _native.plan(self)

    def unpack(self, message: Tensor, unpacked: Tensor) -> None:
        if not _native.unpack(self._plan, message, unpacked):
            super().unpack(message, unpacked)

    def pack(self, tensors: Sequence[Tensor | None], message: Tensor, scale: float) -> None:
        if not _native.pack(self._plan, tensors, message, scale):
            # One strided or fp64 gradient should not slow down the others.
            dense = [None if tensor is None else self._as_native(tensor) for tensor in tensors]
            if not _native.pack(self._plan, dense, message, scale):
                super().pack(dense, message, scale)

    def _as_native(self, tensor: Tensor) -> Tensor:
        return as_dense(tensor, tensor.dtype if tensor.dtype in _NATIVE_FLOATS else self.dtype)


def add(total: Tensor, parts: Sequence[Tensor]) -> None:
    """`total += part` for each part in turn, rounding each time. No part may overlap `total`."""
    if not (has_native_copies() and _native.add(total, parts)):
        for part in parts:
            total.add_(part)


@cache
def _warn_of_fallback(reason: str) -> None:
    warnings.warn(
        f"hsdp_runtime's C++ extension did not load ({reason}), so copies use ATen's slower operators, with "
        "the same results. Reinstall with a C++17 compiler, or set HSDP_NATIVE_COPIES=0 to silence this.",
        RuntimeWarning,
        stacklevel=2,
    )
