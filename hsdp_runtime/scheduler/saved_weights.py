"""Keeps a unit's weights out of the autograd graph, and unshards them again when backward reads one."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..compat.autograd import SavedTensorHooks, backward_id, internal
from ..compat.checkpointing import Operator, OperatorMode, never_compile
from ..compat.subclasses import is_wrapper, take_apart
from ..compat.tensors import alias, base_of, local_of, make_dtensor, spec_of, storage_id, version_of
from ..errors import HSDPError
from .backward import Call
from .residency import REPLAY
from .runtime import Runtime

_dtype_of = attrgetter("dtype")


class _SavedWeight(NamedTuple):
    """Where a weight, or a view of one, lies in its unit's buffers."""

    group: int
    shape: Sequence[int]
    stride: Sequence[int]
    offset: int
    #: A tensor with the parameter's version counter, and the version when it was saved.
    counter: Tensor
    version: int


class _MadeFromWeights(NamedTuple):
    """A cast, a DTensor or a quantised tensor, which `build` makes again from the saved `parts`."""

    build: Callable[..., Tensor]
    parts: list[Any]


# A named tuple's own constructor is a Python function, which takes twice as long.
_saved_weight: Callable[[tuple[Any, ...]], _SavedWeight] = partial(tuple.__new__, _SavedWeight)


class SavedWeightHooks:
    """Other tensors go to the enclosing hooks. Hooks switch off autograd's in-place check, so it is here."""

    __slots__ = ("_call", "_groups", "_is_plain", "_may_cast", "_outer", "_runtime", "casts")

    def __init__(self, runtime: Runtime, call: Call, outer: SavedTensorHooks | None) -> None:
        self._runtime, self._call, unit = runtime, call, call.unit
        #: The storage of each group's buffer.
        self._groups = [*map(storage_id, unit.weights.buffers)]
        parent = outer and getattr(outer[0], "__self__", None)
        self._outer: Any = parent._outer if isinstance(parent, SavedWeightHooks) else outer
        #: The weights behind the casts that a `CastWatcher` has seen.
        self.casts: WeakKeyDictionary[torch.UntypedStorage, _SavedWeight] | None = None
        self._is_plain = not (unit.is_parallel or unit.is_encoded)
        self._may_cast = torch.float32 in map(_dtype_of, unit.weights.buffers)

    def locate(self, tensor: Tensor) -> _SavedWeight | None:
        """The place of a weight or a view of one."""
        if (storage := storage_id(tensor)) not in self._groups:
            return None
        unit, group, dtype = self._call.unit, self._groups.index(storage), tensor.dtype
        buffer, offset = unit.weights.buffers[group], int(tensor.storage_offset())
        # A complex view may be conjugated lazily, which its geometry does not tell.
        if dtype is not buffer.dtype or dtype.is_complex:
            return None
        counter = unit.groups[group].counter_at(buffer, offset)
        return _saved_weight((group, tensor.shape, tensor.stride(), offset, counter, version_of(counter)))

    @never_compile  # inside a compiled module, the layers that the compiler skips call this hook
    def pack(self, tensor: Tensor) -> Any:
        try:
            if not self._is_plain or (self._may_cast and tensor.itemsize == 2):
                if saved := self._as_weight(tensor):
                    return saved
            elif storage_id(tensor) in self._groups and (saved := self.locate(tensor)):
                return saved
        except RuntimeError:  # it has no storage
            pass
        if self._outer:
            return self._outer[0](tensor)
        # Detached, since an output that is saved as it is would keep its own node alive. Most tensors have
        # never been edited, and for them no tuple is made, which the garbage collector would have to track.
        version = version_of(tensor)
        return (tensor.detach(), version) if version else tensor.detach()

    def _as_packed(self, tensor: Tensor) -> _MadeFromWeights | None:
        if is_wrapper(tensor):
            parts, blueprint = take_apart(tensor.detach())
            if not any(storage_id(part) in self._groups for part in parts):
                return None
            return _MadeFromWeights(lambda *parts: blueprint.build(parts), [*map(self.pack, parts)])
        if storage_id(tensor) not in self._groups:
            return None
        unit, group, size = self._call.unit, self._groups.index(storage_id(tensor)), tensor.itemsize
        if (buffer := unit.weights.buffers[group]).dtype is not torch.uint8:
            return None
        counter = unit.groups[group].counter_at(buffer, int(tensor.storage_offset()) * size)
        packed = _SavedWeight(group, buffer.shape, (1,), 0, counter, version_of(counter))
        return _MadeFromWeights(_converter(Tensor.view, tensor), [packed])

    def _as_weight(self, tensor: Tensor) -> _SavedWeight | _MadeFromWeights | None:
        if self._call.unit.is_encoded and (packed := self._as_packed(tensor)):
            return packed
        if type(tensor) is DTensor:
            local = self._as_weight(local_of(tensor))
            return local and _MadeFromWeights(partial(make_dtensor, spec=spec_of(tensor)), [local])
        saved = self.locate(tensor)
        if saved is None and tensor.itemsize == 2 and (source := self._source_of_cast(tensor)):
            return _MadeFromWeights(_converter(Tensor.to, tensor), [source])
        return saved

    def _source_of_cast(self, tensor: Tensor) -> _SavedWeight | None:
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
        is_alike = place and (cast.shape, cast.stride()) == (place.shape, place.stride)
        return place if is_intact and is_alike else None

    def unpack(self, saved: Any) -> Tensor:
        kind = type(saved)
        if kind is _SavedWeight:
            return self._regather(saved)
        if kind is _MadeFromWeights:
            return self._build(saved.build, [*map(self.unpack, saved.parts)])
        if self._outer:
            return self._outer[1](saved)
        tensor, version = saved if kind is tuple else (saved, 0)
        if version_of(tensor) != version:
            raise self._modified(f"{tensor.dtype} tensor of shape {list(tensor.shape)}", tensor, version)
        return tensor

    def _regather(self, saved: _SavedWeight) -> Tensor:
        group, shape, stride, offset, counter, version = saved
        call, backward, task = self._call, self._runtime.backward, backward_id()
        weights, is_backward = call.unit.weights, task != -1
        if is_backward and backward.open_calls.get(call) != task:
            backward.open(call)
        if not (is_backward and weights.buffers):
            self._runtime.residency.unshard(call.unit, REPLAY)
        if version_of(counter) != version and not self._outer:
            raise self._modified(f"weight of shape {list(shape)}", counter, version)
        return alias(weights.buffers[group], shape, stride, offset)

    @internal()
    def _build(self, build: Callable[..., Tensor], parts: list[Tensor]) -> Tensor:
        return build(*parts)

    def _modified(self, what: str, tensor: Tensor, version: int) -> HSDPError:
        # People and programs search for autograd's own phrase.
        return HSDPError(
            f"A {what} that '{self._call.unit.name}' saved for backward has been modified by an inplace "
            f"operation (version {version} then, {version_of(tensor)} now). Edit a clone instead."
        )


def _converter(convert: Callable[..., Tensor], like: Tensor) -> Callable[[Tensor], Tensor]:
    """What gives a weight the dtype of `like` through `convert`, and then takes the same view of it."""
    dtype, geometry = like.dtype, (like.shape, like.stride(), like.storage_offset())
    return lambda weight: convert(weight, dtype).as_strided(*geometry)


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
