"""Many-tensor copies into and out of messages: one call for a whole unit.

CPU tensors go to the C++ extension, and devices to ATen's fused operators. Both give the same bits, except
for which NaN stands for a NaN. The extension declines whatever it cannot do, bad arguments included, so
the checks that explain a mistake cost it nothing.
"""

import os
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hsdp_runtime.comm import accelerator
from hsdp_runtime.errors import HSDPError
from hsdp_runtime.sharding.aten_copies import AtenCopies, plain
from hsdp_runtime.sharding.layout import Layout

try:
    import hsdp_runtime._native as _native
except ImportError as error:
    _import_failure: str | None = str(error)
else:
    _import_failure = None

_NATIVE_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def has_native_copies() -> bool:
    """Whether CPU ranks copy with the C++ extension: it was built, and `HSDP_NATIVE_COPIES` is not 0."""
    return _import_failure is None and _native_wanted()


class Copies:
    """The copies for one layout on one device. Buffers are flat, contiguous and of the layout's dtype."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.device = layout, device
        self._plan = _native.plan(layout) if _runs_natively(device) else None
        self._aten = AtenCopies(layout)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Copies":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Copies, (self.layout, self.device)

    def unpack(self, message: Tensor, unpacked: Tensor) -> None:
        """Put each tensor's chunks one after another from its start in `unpacked`, which may be longer."""
        if self._plan is not None and _native.unpack(self._plan, message, unpacked):
            return
        self._check_message(message)
        self._check_buffer("unpacked buffer", unpacked, max(unpacked.numel(), self.layout.unpacked_numel))
        self._aten.unpack(message, unpacked)

    def pack(self, tensors: Sequence[Tensor | None], message: Tensor, scale: float) -> None:
        """Write the whole message: each `tensor.to(dtype).mul_(scale)`, zeros for None, and their flags."""
        if self._plan is not None and _native.pack(self._plan, tensors, message, scale):
            return
        self._check_message(message)
        self._check_tensors(tensors)
        if self._plan is not None and self.layout.dtype in _NATIVE_FLOATS:
            # One strided or fp64 gradient should not slow down the others.
            tensors = [None if tensor is None else self._for_native(tensor) for tensor in tensors]
            if _native.pack(self._plan, tensors, message, scale):
                return
        self._aten.pack(tensors, message, scale)

    def _for_native(self, tensor: Tensor) -> Tensor:
        return plain(tensor, tensor.dtype if tensor.dtype in _NATIVE_FLOATS else self.layout.dtype)

    def _check_message(self, message: Tensor) -> None:
        self._check_buffer("message", message, self.layout.rows * self.layout.width)

    def _check_buffer(self, name: str, buffer: Tensor, numel: int) -> None:
        dtype, kind = self.layout.dtype, self.device.type
        found = (buffer.numel(), buffer.dtype, buffer.device.type)
        if found != (numel, dtype, kind) or not buffer.is_contiguous():
            raise HSDPError(
                f"The {name} must be {numel} contiguous elements of {dtype} on {kind}, but has shape "
                f"{tuple(buffer.shape)}, strides {buffer.stride()} and {buffer.dtype} on {buffer.device}."
            )

    def _check_tensors(self, tensors: Sequence[Tensor | None]) -> None:
        numels = self.layout.numels
        if not self.layout.flags:
            raise HSDPError("Packing needs a layout with flags=True.")
        if len(tensors) != len(numels):
            raise HSDPError(f"The layout holds {len(numels)} tensors, but {len(tensors)} were given.")
        for index, (tensor, numel) in enumerate(zip(tensors, numels, strict=True)):
            if tensor is not None and tensor.numel() != numel:
                expected = tuple(self.layout.shapes[index])
                raise HSDPError(f"Tensor {index} must have shape {expected}, not {tuple(tensor.shape)}.")


def add(total: Tensor, parts: Sequence[Tensor]) -> None:
    """`total += part` for each part in turn, rounding each time. No part may overlap `total`."""
    if _runs_natively(total.device) and _native.add(total, parts):
        return
    for index, part in enumerate(parts):
        if part.shape != total.shape:
            raise HSDPError(f"Part {index} must have shape {tuple(total.shape)}, not {tuple(part.shape)}.")
    for part in parts:
        total.add_(part)


def _native_wanted() -> bool:
    return os.environ.get("HSDP_NATIVE_COPIES") != "0"


def _runs_natively(device: torch.device) -> bool:
    if accelerator.for_device(device).asynchronous or not _native_wanted():
        return False
    if _import_failure is not None:
        _warn_of_fallback(_import_failure)
    return _import_failure is None


@cache
def _warn_of_fallback(reason: str) -> None:
    warnings.warn(
        f"hsdp_runtime's C++ extension did not load ({reason}), so copies use ATen's slower operators, with "
        "the same results. Reinstall with a C++17 compiler, or set HSDP_NATIVE_COPIES=0 to silence this.",
        RuntimeWarning,
        stacklevel=2,
    )
