"""Tensors held from forward to backward, and the count of their bytes."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch

from ..compat.autograd import SavedTensorHooks
from ..compat.checkpointing import alias, is_weight, storages, version
from ..errors import HSDPError


class Saved:
    """A tensor held for backward.

    With `hooks`, they pack it. Without, it is held here and checked for in-place edits, as autograd would.
    """

    def __init__(self, tensor: torch.Tensor, hooks: SavedTensorHooks | None = None) -> None:
        hooks = None if tensor.is_inference() else hooks  # hooks do not expect inference tensors
        self.unpack = hooks[1] if hooks else None
        self.value: Any = None
        self.versions: list[tuple[torch.Tensor, int]] = []
        self.modified = self.is_copy = False
        if hooks:
            self.value = hooks[0](tensor)
        else:
            self.value = self.watch(tensor)

    def watch(self, tensor: torch.Tensor) -> torch.Tensor:
        """Count any later edit of `tensor` as an edit of the value, and return a detached alias."""
        detached = alias(tensor)
        self.versions.append((detached, version(detached)))
        return detached

    def use_copy(self, copy: torch.Tensor) -> None:
        """Hold `copy` from now on, because the layer edits the tensor itself."""
        self.value, self.unpack, self.versions, self.is_copy = copy, None, [], True

    @property
    def intact(self) -> bool:
        return not self.modified and all(version(tensor) == seen for tensor, seen in self.versions)

    def evict(self) -> None:
        """Free the device memory. The caller has copied the value to the host."""
        self.modified = not self.intact
        self.value, self.versions = None, []

    def get(self, layer: str) -> torch.Tensor:
        if not self.intact:
            raise HSDPError(
                f"A tensor that the backward of {layer} needs has been modified by an inplace operation. "
                "Edit a clone of it instead."
            )
        return self.unpack(self.value) if self.unpack else self.value


class ByteCounter:
    """Adds up the memory behind activations, each storage once, without keeping any alive."""

    def __init__(self, known: Iterable[torch.UntypedStorage] = ()) -> None:
        self.seen = WeakSet(known)
        self.bytes = 0

    def add(self, tensor: torch.Tensor) -> None:
        for storage in () if is_weight(tensor) else storages(tensor):
            if storage not in self.seen:
                self.seen.add(storage)
                self.bytes += storage.nbytes()
