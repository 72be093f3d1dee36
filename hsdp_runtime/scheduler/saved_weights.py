"""Keeps a unit's weights out of the autograd graph, and unshards them again when backward reads one."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.distributed.tensor import DTensor

from ..compat.autograd import SavedTensorHooks, backward_id, count_modes, internal
from ..compat.checkpointing import Operator, OperatorMode, never_compile
from ..compat.subclasses import Blueprint, is_wrapper, take_apart
from ..compat.tensors import Geometry, Spec, base_of, local_of, make_dtensor, spec_of, storage_id, version_of
from ..errors import HSDPError
from .backward import Call
from .residency import Phase
from .runtime import Runtime


class _SavedWeight:
    """Where a weight, or a view of one, lies in its unit's buffers."""

    #: For a cast of the weight: its dtype, and the view of the cast that was saved.
    cast: tuple[torch.dtype, Geometry] | None = None
    spec: Spec | None = None
    #: For a view of packed bytes: the dtype that it reads them as.
    dtype: torch.dtype | None = None

    def __init__(self, group: int, geometry: Geometry, counter: torch.Tensor) -> None:
        self.group, self.geometry = group, geometry
        #: A tensor with the parameter's version counter, and the version when it was saved.
        self.counter, self.version = counter, version_of(counter)


class _SavedSubclass(NamedTuple):
    """A quantised weight, whose inner tensors are saved one by one."""

    blueprint: Blueprint
    parts: list[Any]


class SavedWeightHooks:
    """Other tensors go to the enclosing hooks. Hooks switch off autograd's in-place check, so it is here."""

    __slots__ = ("_call", "_groups", "_is_plain", "_may_cast", "_outer", "_runtime", "casts")

    def __init__(self, runtime: Runtime, call: Call, outer: SavedTensorHooks | None) -> None:
        self._runtime, self._call = runtime, call
        self._groups = {storage_id(buffer): index for index, buffer in enumerate(call.unit.weights.buffers)}
        parent = outer and getattr(outer[0], "__self__", None)
        self._outer: Any = parent._outer if isinstance(parent, SavedWeightHooks) else outer
        #: The weights behind the casts that a `CastWatcher` has seen.
        self.casts: WeakKeyDictionary[torch.UntypedStorage, _SavedWeight] | None = None
        self._is_plain = not (call.unit.is_parallel or call.unit.is_encoded)
        self._may_cast = torch.float32 in [buffer.dtype for buffer in call.unit.weights.buffers]

    def locate(self, tensor: torch.Tensor) -> _SavedWeight | None:
        """The place of a weight or a view of one."""
        if (group := self._groups.get(storage_id(tensor))) is None:
            return None
        unit, dtype, offset = self._call.unit, tensor.dtype, int(tensor.storage_offset())
        buffer = unit.weights.buffers[group]
        # A complex view may be conjugated lazily, which its geometry does not tell.
        if dtype is not buffer.dtype or dtype.is_complex:
            return None
        counter = unit.groups[group].param_at(buffer, offset).counter
        return _SavedWeight(group, (tensor.shape, tensor.stride(), offset), counter)

    @never_compile  # inside a compiled module, the layers that the compiler skips call this hook
    def pack(self, tensor: torch.Tensor) -> Any:
        try:
            if not self._is_plain or (self._may_cast and tensor.itemsize == 2):
                saved = self._as_weight(tensor)
            else:
                saved = self.locate(tensor) if storage_id(tensor) in self._groups else None
            if saved is not None:
                return saved
        except RuntimeError:  # it has no storage
            pass
        # Detached, since an output that is saved as it is would keep its own node alive.
        return self._outer[0](tensor) if self._outer else (tensor.detach(), version_of(tensor))

    def _as_packed(self, tensor: torch.Tensor) -> _SavedWeight | _SavedSubclass | None:
        if is_wrapper(tensor):
            parts, blueprint = take_apart(tensor.detach())
            is_weight = any(storage_id(part) in self._groups for part in parts)
            return _SavedSubclass(blueprint, [*map(self.pack, parts)]) if is_weight else None
        unit, group = self._call.unit, self._groups.get(storage_id(tensor))
        if group is None or unit.weights.buffers[group].dtype is not torch.uint8:
            return None
        offset = int(tensor.storage_offset())
        param = unit.groups[group].param_at(unit.weights.buffers[group], offset * tensor.itemsize)
        saved = _SavedWeight(group, (tensor.shape, tensor.stride(), offset), param.counter)
        saved.dtype = tensor.dtype
        return saved

    def _as_weight(self, tensor: torch.Tensor) -> _SavedWeight | _SavedSubclass | None:
        unit = self._call.unit
        if unit.is_encoded and (packed := self._as_packed(tensor)):
            return packed
        local = local_of(tensor) if type(tensor) is DTensor else tensor
        saved = self.locate(local)
        if saved is None and local.itemsize == 2 and (source := self._source_of_cast(local)):
            saved = _SavedWeight(source.group, source.geometry, source.counter)
            saved.cast = local.dtype, (local.shape, local.stride(), local.storage_offset())
        if saved is not None and local is not tensor:
            saved.spec = spec_of(tensor)
        return saved

    def _source_of_cast(self, tensor: torch.Tensor) -> _SavedWeight | None:
        """Autocast saves a half-precision copy of each weight, which would keep the whole model in memory."""
        base = base_of(tensor)
        cast: Any = tensor if base is None else base
        node = cast.grad_fn
        if node is None and self.casts:
            place = self.casts.get(cast.untyped_storage())
        elif type(node).__name__ == "ToCopyBackward0":
            source, position = node.next_functions[0]
            weight = source.weights[position]() if getattr(source, "call", None) is self._call else None
            place = self.locate(weight) if weight is not None and weight.device == cast.device else None
        else:
            return None
        is_intact = version_of(cast) == 0 and cast.dtype is tensor.dtype
        return place if place and is_intact and (cast.shape, cast.stride()) == place.geometry[:2] else None

    def unpack(self, saved: Any) -> torch.Tensor:
        kind = type(saved)
        if kind is tuple and not self._outer:
            tensor, version = saved
            if version_of(tensor) != version:
                raise self._modified(f"{tensor.dtype} tensor of shape {list(tensor.shape)}", tensor, version)
            return tensor
        if kind is _SavedWeight:
            return self._regather(saved) if not count_modes() else self._regather_unseen(saved)
        if kind is _SavedSubclass:
            return saved.blueprint.build([*map(self.unpack, saved.parts)])
        return self._outer[1](saved)

    def _regather(self, saved: _SavedWeight) -> torch.Tensor:
        unit, backward, task = self._call.unit, self._runtime.backward, backward_id()
        is_backward = task != -1
        if is_backward and backward.open_calls.get(self._call) != task:
            backward.open(self._call)
        if not (is_backward and unit.weights.buffers):
            self._runtime.residency.unshard(unit, Phase.REPLAY)
        if version_of(saved.counter) != saved.version and not self._outer:
            raise self._modified(f"weight of shape {list(saved.geometry[0])}", saved.counter, saved.version)
        buffer = unit.weights.buffers[saved.group]
        weight = (buffer if saved.dtype is None else buffer.view(saved.dtype)).as_strided(*saved.geometry)
        if saved.cast is not None:
            weight = weight.to(saved.cast[0]).as_strided(*saved.cast[1])
        return weight if saved.spec is None else make_dtensor(weight, saved.spec)

    _regather_unseen = internal()(_regather)

    def _modified(self, what: str, tensor: torch.Tensor, version: int) -> HSDPError:
        # People and programs search for autograd's own phrase.
        return HSDPError(
            f"A {what} that '{self._call.unit.name}' saved for backward has been modified by an inplace "
            f"operation (version {version} then, {version_of(tensor)} now). Edit a clone instead."
        )


class CastWatcher(OperatorMode):
    """The cast of a frozen weight has no history that leads back to it, so this notes it as it is made."""

    def __init__(self, hooks: SavedWeightHooks) -> None:
        super().__init__()
        self._hooks = hooks
        self._casts = hooks.casts = WeakKeyDictionary()

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = op(*args, **kwargs)
        is_cast = op is torch.ops.aten._to_copy.default and args[0].layout is torch.strided
        if is_cast and output.device == args[0].device and (place := self._hooks.locate(args[0])):
            self._casts[output.untyped_storage()] = place
        return output
