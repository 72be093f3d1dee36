"""Keeps a unit's weights out of the autograd graph, and unshards them again when backward reads one."""

from bisect import bisect_right
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.distributed.tensor import DTensor

from ..compat.autograd import SavedTensorHooks, in_backward, internal
from ..compat.checkpointing import Operator, OperatorMode
from ..compat.tensors import Spec, base_of, local_of, make_dtensor, spec_of, storage_id, version_of
from ..errors import HSDPError
from ..params.layout import ShardLayout
from .backward import Call
from .residency import Phase
from .runtime import Runtime

#: The shape, strides and offset of a view.
Geometry = tuple[torch.Size, tuple[int, ...], Any]


class _SavedWeight(NamedTuple):
    """Where a weight, or a view of one, lies in its unit's buffers."""

    group: int
    geometry: Geometry
    #: For a cast of the weight: its dtype, and the view of the cast that was saved.
    cast: tuple[torch.dtype, Geometry] | None
    spec: Spec | None
    #: A tensor with the parameter's version counter, and the version when it was saved.
    counter: torch.Tensor
    version: int


class SavedWeightHooks:
    """Other tensors go to the enclosing hooks. Hooks switch off autograd's in-place check, so it is here."""

    __slots__ = ("_call", "_groups", "_outer", "_runtime", "casts")

    def __init__(self, runtime: Runtime, call: Call, outer: SavedTensorHooks | None) -> None:
        self._runtime, self._call = runtime, call
        self._groups = {storage_id(buffer): index for index, buffer in enumerate(call.unit.buffers)}
        parent = outer and getattr(outer[0], "__self__", None)
        self._outer: Any = parent._outer if isinstance(parent, SavedWeightHooks) else outer
        #: The weights behind the casts that a `CastWatcher` has seen.
        self.casts: WeakKeyDictionary[torch.UntypedStorage, tuple[int, Geometry]] | None = None

    def locate(self, tensor: torch.Tensor) -> tuple[int, Geometry] | None:
        """The group and the place of a weight or a view of one."""
        group = self._groups.get(storage_id(tensor))
        # A complex view may be conjugated lazily, which its geometry does not tell.
        if group is None or tensor.dtype is not self._call.unit.buffers[group].dtype or tensor.is_complex():
            return None
        return group, (tensor.shape, tensor.stride(), tensor.storage_offset())

    def pack(self, tensor: torch.Tensor) -> Any:
        unit, cast = self._call.unit, None
        local = local_of(tensor) if unit.is_parallel and type(tensor) is DTensor else tensor
        try:
            place = self.locate(local)
        except RuntimeError:  # it has no storage
            place = None
        else:
            if place is None and local.itemsize == 2 and (place := self._source_of_cast(local)):
                cast = local.dtype, (local.shape, local.stride(), local.storage_offset())
        if place is None:
            # Detached, since an output that is saved as it is would keep its own node alive.
            return self._outer[0](tensor) if self._outer else (tensor.detach(), version_of(tensor))
        group = unit.groups[place[0]]
        starts, positions = _by_start(group.layout)
        counter = group.params[positions[bisect_right(starts, place[1][2]) - 1]].counter
        spec = None if local is tensor else spec_of(tensor)
        return _SavedWeight(*place, cast, spec, counter, version_of(counter))

    def _source_of_cast(self, tensor: torch.Tensor) -> tuple[int, Geometry] | None:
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
        return place if place and is_intact and (cast.shape, cast.stride()) == place[1][:2] else None

    def unpack(self, saved: Any) -> torch.Tensor:
        if type(saved) is _SavedWeight:
            return self._regather(saved)
        if self._outer:
            return self._outer[1](saved)
        tensor, version = saved
        if version_of(tensor) != version:
            raise self._modified(f"{tensor.dtype} tensor of shape {list(tensor.shape)}", tensor, version)
        return tensor

    @internal()
    def _regather(self, saved: _SavedWeight) -> torch.Tensor:
        unit, is_backward = self._call.unit, in_backward()
        if is_backward:
            self._runtime.backward.open(self._call)
        if not (is_backward and unit.buffers):
            self._runtime.residency.unshard(unit, Phase.REPLAY)
        if version_of(saved.counter) != saved.version and not self._outer:
            raise self._modified(f"weight of shape {list(saved.geometry[0])}", saved.counter, saved.version)
        weight = unit.buffers[saved.group].as_strided(*saved.geometry)
        if saved.cast is not None:
            weight = weight.to(saved.cast[0]).as_strided(*saved.cast[1])
        return weight if saved.spec is None else make_dtensor(weight, saved.spec)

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


@lru_cache(maxsize=256)
def _by_start(layout: ShardLayout) -> tuple[list[int], list[int]]:
    """The starts in ascending order, and the parameter at each. Empty ones come before their neighbours."""
    positions = sorted(range(len(layout.starts)), key=lambda at: (layout.starts[at], layout.chunks[at]))
    return [layout.starts[at] for at in positions], positions
