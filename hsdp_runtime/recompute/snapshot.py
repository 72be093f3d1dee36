"""The arguments and buffers that a layer started from, so that its replay can start from the same."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..compat import checkpointing as compat
from ..compat.checkpointing import Arguments, Keywords
from ..compat.modules import buffer_table
from .saved import Saved
from .writes import Watched, WriteGuard, WriteHistory, is_small


class Snapshot:
    """The arguments and buffers of one call. The layer runs under `guard`, and then `finish` is called."""

    def __init__(self, module: nn.Module, history: WriteHistory, args: Arguments, kwargs: Keywords) -> None:
        self.history, self.guard = history, WriteGuard(history)
        leaves, self.structure = compat.flatten((args, kwargs))
        # A tensor that is passed twice is saved once, so that `query is key` still holds in the replay.
        tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}
        self.inputs = list(tensors.values())
        self.places = [list(tensors).index(id(leaf)) if id(leaf) in tensors else None for leaf in leaves]
        self.constants = [None if id(leaf) in tensors else leaf for leaf in leaves]
        self.requires_grad = [tensor.requires_grad for tensor in self.inputs]
        self.saved: list[Saved] = []
        self._watched_inputs = {
            index: self._watch(index, tensor)
            for index, tensor in enumerate(self.inputs)
            if not compat.is_weight(tensor)
        }
        self.buffers: dict[int, _Buffer] = {}
        for path, owner in module.named_modules():
            for name, tensor in buffer_table(owner).items():
                if tensor is not None:
                    if id(tensor) not in self.buffers:
                        self.buffers[id(tensor)] = _Buffer(self._watch((path, name, owner.training), tensor))
                    self.buffers[id(tensor)].places.append((owner, name))

    def finish(self) -> list[torch.Tensor]:
        """Keep the copies of what the layer edited, and return the inputs as they are now held."""
        self.guard.finish()
        inputs = self.inputs
        for index, watched in self._watched_inputs.items():
            self._keep_first_value(watched, self.saved[index])
            if watched.copy is not None:
                inputs[index] = watched.copy
        for buffer in self.buffers.values():
            self._keep_first_value(buffer.watched, buffer.saved)
        self.inputs, self._watched_inputs = [], {}
        return inputs

    @contextmanager
    def restored(self, layer: str) -> Iterator[tuple[Arguments, Keywords]]:
        """Put the buffers back for a replay, and yield the arguments. Whatever it will edit is a copy."""
        tensors = [
            _for_replay(saved, requires_grad, layer)
            for saved, requires_grad in zip(self.saved, self.requires_grad, strict=True)
        ]
        leaves = [
            constant if place is None else tensors[place]
            for place, constant in zip(self.places, self.constants, strict=True)
        ]
        current: list[tuple[dict[str, Any], str, Any]] = []
        try:
            for buffer in self.buffers.values():
                tensor = buffer.for_replay(layer)
                for owner, name in buffer.places:
                    table = buffer_table(owner)
                    current.append((table, name, table.get(name)))
                    table[name] = tensor
            yield compat.unflatten(leaves, self.structure)
        finally:
            for table, name, tensor in current:
                table[name] = tensor

    def _watch(self, name: Hashable, tensor: torch.Tensor) -> Watched:
        watched = self.guard.watch(name, tensor)
        # The guard cannot see into compiled code, whose edits only move the version afterwards. So copy
        # the tensor now, unless earlier calls have left it alone.
        if self.history.edited.get(name, True):
            watched.take_copy()
        return watched

    def _keep_first_value(self, watched: Watched, saved: Saved) -> None:
        edited = self.history.edited
        edited[watched.name] = watched.version_moved or edited.get(watched.name, False)
        if not watched.written:
            watched.copy = None
        elif watched.copy is not None:
            saved.use_copy(watched.copy)
        else:
            saved.modified = True


class _Buffer:
    """A buffer as a call found it, and the modules that have it."""

    def __init__(self, watched: Watched) -> None:
        self.watched, self.saved = watched, Saved(watched.tensor)
        self.requires_grad = watched.tensor.requires_grad
        self.places: list[tuple[nn.Module, str]] = []
        # Counters and statistics are small. Copying them on every call covers any edit before backward.
        if is_small(watched.tensor):
            watched.take_copy()
            watched.written = True

    def for_replay(self, layer: str) -> torch.Tensor:
        original = self.watched.tensor
        # A layer that runs a backward inside its forward is replayed before `Snapshot.finish`.
        if self.watched.copy is not None:
            self.saved.use_copy(self.watched.copy)
        if not self.saved.is_copy:
            self.saved.get(layer)  # raises if the buffer has been edited since
            return original
        copy = _for_replay(self.saved, self.requires_grad, layer)
        if type(original) is torch.Tensor:
            vars(copy).update(vars(original))
        return copy


def _for_replay(saved: Saved, requires_grad: bool, layer: str) -> torch.Tensor:
    tensor = saved.get(layer).detach()
    if requires_grad:
        tensor.requires_grad_()
    # The replay repeats the edit, and a retained graph is replayed more than once.
    return tensor.clone() if saved.is_copy else tensor
