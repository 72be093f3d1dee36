"""What a layer started from, so that its replay starts from the same and changes nothing outside."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..compat import checkpointing as compat
from ..compat.modules import buffer_table
from .saved import Saved


class Edits:
    """Which of its inputs and buffers a layer edits in place. Only those are worth copying beforehand."""

    def __init__(self) -> None:
        self.known: dict[Hashable, bool] = {}

    def copy(self, key: Hashable, tensor: torch.Tensor) -> torch.Tensor | None:
        return compat.unseen_copy(tensor) if self.known.get(key, True) else None

    def note(self, key: Hashable, edited: bool) -> None:
        self.known[key] = edited or self.known.get(key, False)


class Snapshot:
    """The arguments and buffers of one call. Between `__init__` and `finish`, the layer runs."""

    def __init__(
        self, module: nn.Module, edits: Edits, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.edits = edits
        leaves, self.structure = compat.flatten((args, kwargs))
        # A tensor that is passed twice is saved once, so that `query is key` still holds in the replay.
        tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}
        self.inputs = list(tensors.values())
        self.places = [list(tensors).index(id(leaf)) if id(leaf) in tensors else None for leaf in leaves]
        self.constants = [None if id(leaf) in tensors else leaf for leaf in leaves]
        self.requires_grad = [tensor.requires_grad for tensor in self.inputs]
        self.saved: list[Saved] = []
        self.edited_inputs: set[int] = set()
        self.buffers: list[tuple[nn.Module, str, torch.Tensor]] = []
        self._inputs_before = [
            (index, compat.version(tensor), edits.copy(index, tensor))
            for index, tensor in enumerate(self.inputs)
            if not compat.is_weight(tensor)
        ]
        self._buffers_before = [
            (key, owner, name, buffer, compat.version(buffer), edits.copy(key, buffer))
            for path, owner in module.named_modules()
            for key in [(path, owner.training)]
            for name, buffer in buffer_table(owner).items()
            if buffer is not None
        ]

    def finish(self) -> list[torch.Tensor]:
        """Keep the copies of what the layer edited, and return the inputs as they are now held."""
        inputs = self.inputs
        for index, version, copy in self._inputs_before:
            edited = compat.version(inputs[index]) != version
            self.edits.note(index, edited)
            if edited and copy is not None:
                inputs[index], self.saved[index] = copy, Saved(copy)
                self.edited_inputs.add(index)
        # Batch norm writes its running statistics without changing their version, but it does change
        # its counter's. So an edit of one buffer counts as an edit of all buffers of that module.
        changed = {
            key
            for key, owner, name, buffer, version, _ in self._buffers_before
            if buffer_table(owner).get(name) is not buffer or compat.version(buffer) != version
        }
        for key, owner, name, buffer, _, copy in self._buffers_before:
            self.edits.note(key, key in changed)
            if key in changed:
                self.buffers.append((owner, name, buffer if copy is None else copy))
        self.inputs, self._inputs_before, self._buffers_before = [], [], []
        return inputs

    @contextmanager
    def restored(self, layer: str) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """Yield the arguments in containers of their own, with scratch copies in place of edited buffers."""
        tensors = [self._input(index, layer) for index in range(len(self.saved))]
        leaves = [
            constant if place is None else tensors[place]
            for place, constant in zip(self.places, self.constants, strict=True)
        ]
        current = [buffer_table(owner).get(name) for owner, name, _ in self.buffers]
        try:
            for owner, name, before in self.buffers:
                buffer_table(owner)[name] = before.clone()
            yield compat.unflatten(leaves, self.structure)
        finally:
            for (owner, name, _), buffer in zip(self.buffers, current, strict=True):
                buffer_table(owner)[name] = buffer

    def _input(self, index: int, layer: str) -> torch.Tensor:
        tensor = self.saved[index].get(layer).detach()
        if self.requires_grad[index]:
            tensor.requires_grad_()
        return tensor.clone() if index in self.edited_inputs else tensor
