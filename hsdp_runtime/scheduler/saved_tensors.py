"""Keeps a level-3 unit's weights out of the autograd graph, and gathers them when backward reads one."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..compat.autograd import SavedTensorHooks as Hooks
from ..compat.autograd import in_backward
from ..compat.dispatch import count_modes, hidden_from_modes, internal
from ..compat.tensors import Spec, local_of, make_dtensor, spec_of, storage_id, version_of
from ..errors import HSDPError
from .order import Call
from .runtime import Runtime


class _SavedWeight:
    """Where a weight, or a view of one, lies in its unit's buffers."""

    __slots__ = ("bucket", "geometry", "spec", "witness")

    def __init__(self, bucket: int, view: torch.Tensor) -> None:
        self.bucket, self.geometry = bucket, (view.shape, view.stride(), view.storage_offset())
        self.spec: Spec | None = None
        #: An empty tensor with the weight's version counter, and the version then.
        self.witness: tuple[torch.Tensor, int] | None = None


class SavedTensorHooks:
    """Other tensors go to the enclosing hooks. Hooks switch off autograd's in-place check, so it is here."""

    __slots__ = ("_call", "_outer", "_runtime", "_unit")

    def __init__(self, runtime: Runtime, call: Call, outer: Hooks | None) -> None:
        self._runtime, self._call, self._unit = runtime, call, call.unit
        parent = outer and getattr(outer[0], "__self__", None)
        self._outer: Any = parent._outer if isinstance(parent, SavedTensorHooks) else outer

    def pack(self, tensor: torch.Tensor) -> Any:
        unit = self._unit
        local = local_of(tensor) if unit.is_parallel and type(tensor) is DTensor else tensor
        try:
            bucket = unit.bucket_by_storage.get(storage_id(local))
        except RuntimeError:
            bucket = None
        if bucket is None or local.dtype is not unit.buckets[bucket].viewed_as:
            # Detached, since an output that is saved as it is would keep its own node alive.
            return self._outer[0](tensor) if self._outer else (tensor.detach(), version_of(tensor))
        saved = _SavedWeight(bucket, local)
        if local is not tensor:
            saved.spec = spec_of(tensor)
        if not self._outer:
            saved.witness = self._witness(local)
        return saved

    @internal()
    def _witness(self, weight: torch.Tensor) -> tuple[torch.Tensor, int]:
        witness = weight.detach()
        witness.data = self._call.unit.params[0].counter
        return witness, version_of(witness)

    def unpack(self, saved: Any) -> torch.Tensor:
        if type(saved) is _SavedWeight:
            return self._regather(saved)
        if self._outer:
            return self._outer[1](saved)
        tensor, version = saved
        if version_of(tensor) != version:
            raise self._modified(f"{tensor.dtype} tensor of shape {list(tensor.shape)}", tensor, version)
        return tensor

    def _regather(self, saved: _SavedWeight) -> torch.Tensor:
        call = self._call
        if count_modes():
            with hidden_from_modes():
                return self._regather(saved)
        if not in_backward():
            self._runtime.residency.need(call.unit, False)
        else:
            self._runtime.backward.begin(call)
        if saved.witness and version_of(saved.witness[0]) != saved.witness[1]:
            raise self._modified(f"weight of shape {list(saved.geometry[0])}", *saved.witness)
        weight = call.unit.buffers[saved.bucket].as_strided(*saved.geometry)
        return weight if saved.spec is None else make_dtensor(weight, saved.spec)

    def _modified(self, what: str, tensor: torch.Tensor, version: int) -> HSDPError:
        # People and programs search for autograd's own phrase.
        return HSDPError(
            f"A {what} that '{self._call.unit.name}' saved for backward has been modified by an inplace "
            f"operation (version {version} then, {version_of(tensor)} now). Edit a clone instead."
        )
