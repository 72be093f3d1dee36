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
        self.value: Any = hooks[0](tensor) if hooks else alias(tensor)
        self._version = None if hooks else version(tensor)

    @property
    def intact(self) -> bool:
        return self._version is None or version(self.value) == self._version

    def replace(self, tensor: torch.Tensor) -> None:
        self.value, self._version = tensor, version(tensor)

    def evict(self) -> None:
        """Free the device memory. The caller has copied the value to the host."""
        self.value = self._version = None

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
        self.add_storages(() if is_weight(tensor) else storages(tensor))

    def add_storages(self, memory: Iterable[torch.UntypedStorage]) -> None:
        for storage in memory:
            if storage not in self.seen:
                self.seen.add(storage)
                self.bytes += storage.nbytes()
