"""Tensors held from forward to backward, and the count of their bytes."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch

from ..compat.autograd import SavedTensorHooks
from ..compat.checkpointing import alias, is_weight, storages, version
from ..errors import HSDPError


class Saved:
    """A tensor held for backward: by `hooks` if given, else here, with autograd's in-place check."""

    def __init__(self, tensor: torch.Tensor, hooks: SavedTensorHooks | None = None) -> None:
        hooks = None if tensor.is_inference() else hooks  # autograd would never have given them one
        self.unpack = hooks[1] if hooks else None
        self.value: Any = None
        self.versions: list[tuple[torch.Tensor, int]] = []
        self.spoiled = False
        if hooks:
            self.value = hooks[0](tensor)
        else:
            self.value = self.watch(tensor)

    def watch(self, tensor: torch.Tensor) -> torch.Tensor:
        """Take an edit of `tensor` for an edit of the value."""
        detached = alias(tensor)
        self.versions.append((detached, version(detached)))
        return detached

    @property
    def intact(self) -> bool:
        return not self.spoiled and all(version(tensor) == seen for tensor, seen in self.versions)

    def evict(self) -> None:
        """Let go of the memory, once its contents are safe elsewhere."""
        self.spoiled = not self.intact
        self.value, self.versions = None, []

    def get(self, layer: str) -> torch.Tensor:
        if not self.intact:
            raise HSDPError(
                f"A tensor that the backward of {layer} needs has been modified by an inplace operation. "
                "Edit a clone of it instead."
            )
        return self.unpack(self.value) if self.unpack else self.value


class Tally:
    """Adds up the memory behind activations, each storage once, without keeping any alive."""

    def __init__(self, known: Iterable[torch.UntypedStorage] = ()) -> None:
        self.seen = WeakSet(known)
        self.bytes = 0

    def add(self, tensor: torch.Tensor) -> None:
        for storage in () if is_weight(tensor) else storages(tensor):
            if storage not in self.seen:
                self.seen.add(storage)
                self.bytes += storage.nbytes()
