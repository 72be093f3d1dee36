"""Copies of the tensors that a replay starts from.

A kernel can overwrite a tensor without telling torch, in any step. So a call holds a copy that the layer
never sees, and each replay gets a copy of that. Two kinds of large tensor would take too much memory so:

- One that several layers are given, such as a mask. They share a copy until the tensor is written.
- One that stays alive anyway and is seldom written, such as a quantised weight. It is copied before a write.

Both learn of a write from `before_write`.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.utils.weak import WeakIdRef

from ..compat import checkpointing as compat
from ..compat.autograd import SavedTensorHooks, number_of
from ..errors import HSDPError
from .saved import Saved

# A copy of up to this many bytes costs little more than its launch.
_SMALL_BYTES = 64 * 1024


class Geometry(NamedTuple):
    """Where a dense tensor's elements lie. Operators choose their kernels by it, so a replay keeps it."""

    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    is_pinned: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> "Geometry | None":
        if not is_dense(tensor):
            return None
        is_pinned = tensor.is_cpu and tensor.is_pinned()
        return Geometry(tensor.shape, tensor.stride(), int(tensor.storage_offset()), is_pinned)

    @property
    def end(self) -> int:
        return self.offset + span_length(self.shape, self.stride)

    def build(self, values: torch.Tensor, memory: torch.Tensor | None = None) -> torch.Tensor:
        """A new tensor of this geometry with the `values` that `_compact` gave, in `memory` if given."""
        if memory is not None:
            # `.data` keeps autograd from treating the tensors in `memory` as views of each other.
            tensor = memory.as_strided(values.shape, self.stride, self.offset).data.copy_(values)
        elif values.is_contiguous() and values.stride() == self.stride and not self.is_pinned:
            tensor = values.clone()
        else:
            tensor = values.new_empty_strided(values.shape, self.stride, pin_memory=self.is_pinned)
            tensor.copy_(values)
        return tensor if tensor.shape == self.shape else tensor.expand(self.shape)


def span_length(shape: torch.Size, strides: tuple[int, ...]) -> int:
    """The number of elements in memory from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def is_dense(tensor: torch.Tensor) -> bool:
    is_strided = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return is_strided and not (tensor.is_nested or tensor.is_quantized) and tensor.numel() > 0


def is_small(tensor: torch.Tensor) -> bool:
    return tensor.numel() * tensor.itemsize <= _SMALL_BYTES


def duplicate(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and no history."""
    geometry = Geometry.of(tensor)
    return geometry.build(_compact(tensor)) if geometry else tensor.detach().clone()


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """A detached view without the repeats of `expand`."""
    tensor = tensor.detach()
    for dim, stride in enumerate(tensor.stride() if is_dense(tensor) else ()):
        if stride == 0:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


class _Visit:
    """One tensor's way through the layers of one forward. It lives as long as one of their calls."""

    def __init__(self, identity: Hashable) -> None:
        self.identity = identity


# Both are by storage. A copy that later layers may share is here only while the tensor and its visit live.
_offers: WeakKeyDictionary[torch.UntypedStorage, WeakKeyDictionary[_Visit, torch.Tensor | None]]
_offers = WeakKeyDictionary()
_uncopied: WeakKeyDictionary[torch.UntypedStorage, "WeakSet[Held]"] = WeakKeyDictionary()
_layers_of_this_forward: set[int] = set()


def before_call(layer: object) -> None:
    """A layer that comes a second time starts another forward. Anything may have been written since."""
    if id(layer) in _layers_of_this_forward:
        _layers_of_this_forward.clear()
        _offers.clear()
    _layers_of_this_forward.add(id(layer))


def before_write(tensors: Iterable[torch.Tensor]) -> None:
    """Copy what calls hold of these tensors' memory, and let no later layer share the copies made so far."""
    for tensor in tensors:
        for storage in compat.storages(tensor):
            for held in _uncopied.pop(storage, ()):
                if held.original is not None and held.saved.intact:
                    with compat.hidden_from_checkpoints():
                        held.take_copy(held.original)
            _offers.pop(storage, None)


class Held:
    """A tensor's value as one call of a layer found it. Unless `copy`, it is copied only before a write."""

    def __init__(self, tensor: torch.Tensor, copy: bool, hooks: SavedTensorHooks | None = None) -> None:
        self.geometry, self.requires_grad = Geometry.of(tensor), tensor.requires_grad
        self.attributes = vars(tensor).copy() if type(tensor) is torch.Tensor else {}
        #: Whether an earlier layer of this forward was given the same tensor.
        self.is_shared = False
        #: The memory of the copy, for counting. Hooks or a swap may free it.
        self.storages: WeakSet[torch.UntypedStorage] = WeakSet()
        self.original: torch.Tensor | None = None
        self._visit: _Visit | None = None
        #: Equal for the tensors of one call that share memory.
        self.source = (*map(id, compat.storages(tensor)),), tensor.dtype, tensor.device
        # Layers could not share the copy of a sparse tensor, which has no storage to know it by.
        if copy and compat.storages(tensor):
            self.take_copy(tensor, hooks)
        else:
            # A tensor's history may lead back to an earlier call, which must not be kept alive.
            self.original = tensor if tensor.grad_fn is None else compat.alias(tensor)
            self.saved = Saved(tensor)
            for storage in compat.storages(tensor):
                _uncopied.setdefault(storage, WeakSet()).add(self)

    def take_copy(self, tensor: torch.Tensor, hooks: SavedTensorHooks | None = None) -> None:
        offers = _offers.setdefault(compat.storages(tensor)[0], WeakKeyDictionary())
        # A Function that overwrites its argument and returns it changes nothing but the history.
        history = None if tensor.grad_fn is None else number_of(tensor.grad_fn)
        view = (self.geometry, tensor.dtype, tensor.is_conj()) if self.geometry else WeakIdRef(tensor)
        identity = view, compat.version(tensor), history
        visit = next((visit for visit in offers if visit.identity == identity), None)
        self.is_shared, visit = visit is not None, visit or _Visit(identity)
        values, copy = _compact(tensor), offers.get(visit)
        if copy is None or not _may_share(copy, values):
            copy = values.clone()
        self._visit, offers[visit] = visit, copy
        self.saved, self.original = Saved(copy, hooks), None
        self.storages.update(compat.storages(copy))

    def withdraw(self, tensor: torch.Tensor) -> None:
        """Offer the copy of `tensor` to no later layer, so that a swap can free it."""
        for storage in compat.storages(tensor):
            if self._visit is not None and self._visit in _offers.get(storage, ()):
                _offers[storage][self._visit] = None

    def for_replay(self, name: str, memory: torch.Tensor | None = None) -> torch.Tensor:
        """The tensor for one replay of the layer `name`, which may overwrite it."""
        if self.original is not None:
            if not self.saved.intact:
                return _Lost.of(self.original, name)
            if self.original.requires_grad == self.requires_grad:
                return self.original
            return self.original.detach().requires_grad_(self.requires_grad)
        values = self.saved.get(name).detach().requires_grad_(self.requires_grad)
        tensor = self.geometry.build(values, memory) if self.geometry else values.clone()
        vars(tensor).update(self.attributes)
        return tensor


def _may_share(copy: torch.Tensor, values: torch.Tensor) -> bool:
    if is_small(values):
        return False
    # On the host, a comparison waits for nothing, and it finds even the writes that nothing announced.
    return not (values.is_cpu and is_dense(values)) or torch.equal(copy, values)


def for_replay(tensors: Iterable[Held], name: str) -> dict[int, torch.Tensor]:
    """The tensors for one replay, by the id of their `Held`. Those that shared memory share it again."""
    groups: defaultdict[Hashable, list[Held]] = defaultdict(list)
    for held in tensors:
        groups[held.source if held.geometry and held.original is None else id(held)].append(held)
    fresh: dict[int, torch.Tensor] = {}
    for group in groups.values():
        memory = None
        if len(group) > 1:
            _, dtype, device = group[0].source
            end = max(held.geometry.end for held in group if held.geometry)
            memory = torch.empty(end, dtype=dtype, device=device)
        fresh |= {id(held): held.for_replay(name, memory) for held in group}
    return fresh


class _Lost(torch.Tensor):
    """Takes the place of a tensor that was overwritten with no copy. A replay that ignores it is right."""

    message: str

    @staticmethod
    def of(tensor: torch.Tensor, layer: str) -> "_Lost":
        lost = torch.empty(0, device="cpu").as_subclass(_Lost)
        lost.message = (
            f"The replay of {layer} needs a {tensor.dtype} tensor of shape {list(tensor.shape)} that has "
            "been modified by an inplace operation before it could be copied. Assign a new tensor instead "
            "of editing this one."
        )
        return lost

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise HSDPError(compat.leaves_in((args, kwargs), _Lost)[0].message)
