"""Track the activations that a model's layers hold between forward and backward."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from ..compat.checkpointing import backward_retains_graph

Choice = Literal["none", "selective", "full"]
CHOICES: tuple[Choice, ...] = ("none", "selective", "full")


class Cost(NamedTuple):
    """The bytes that a layer holds under one choice, and the FLOPs of its replay."""

    bytes: int
    flops: int


@dataclass(eq=False)
class LayerState:
    """One layer's plan and figures.

    A budget refers to the states of all layers. A state refers to no module, so that a deep copy of one
    layer does not copy the others.
    """

    name: str
    planned: Choice
    choice: Choice
    held_bytes: int = 0
    swapped_bytes: int = 0
    recomputes: int = 0
    costs: dict[Choice, Cost] | None = None
    communicates: bool = False
    #: The process groups of the layer's own collectives, by name, with the device of their tensors.
    groups: dict[str, torch.device] = field(default_factory=dict)
    inside_checkpoint: bool = False
    #: Whether a backward has been through it on some rank, which shows if it is inside a checkpoint.
    was_replayed: bool = False


class LayerCall:
    """The memory of one call of a layer. The autograd graph keeps this object alive."""

    def __init__(self, state: LayerState, choice: Choice) -> None:
        self.state, self.choice = state, choice
        self.held_bytes = self.swapped_bytes = 0
        self.inputs: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.costs: dict[Choice, Cost] | None = None
        self.can_drop = self.was_dropped = self.over_budget = self.backward_done = False

    def drop_activations(self) -> None:
        """Free whatever a replay can compute again. A call that cannot be replayed frees nothing."""

    def note_backward(self) -> None:
        # A side output that the loss ignores, such as a router's statistics, keeps the call alive into
        # the next step. Backward frees nearly all of its memory, so the call stops counting here.
        self.backward_done |= not backward_retains_graph()
        self.can_drop = False


class ActivationTracker:
    """The calls whose backward is still to come, oldest first."""

    def __init__(self) -> None:
        self._calls: list[weakref.ref[LayerCall]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return ActivationTracker, ()

    @property
    def calls(self) -> list[LayerCall]:
        return [call for reference in self._calls if (call := reference()) and not call.backward_done]

    @property
    def held_bytes(self) -> int:
        return sum(call.held_bytes for call in self.calls)

    def shared(self, storages: Iterable[torch.UntypedStorage]) -> list[torch.UntypedStorage]:
        """The storages that an earlier call took as input too, such as masks and position embeddings."""
        calls = self.calls
        return [storage for storage in storages if any(storage in call.inputs for call in calls)]

    def add(self, call: LayerCall) -> None:
        self._calls = list(map(weakref.ref, (*self.calls, call)))
        self.update_figures(call)

    def update_figures(self, latest: LayerCall) -> None:
        """Set a layer's figures to the sum over its live calls."""
        state = latest.state
        calls = [call for call in self.calls if call.state is state]
        state.choice = latest.choice
        state.held_bytes = sum(call.held_bytes for call in calls)
        state.swapped_bytes = sum(call.swapped_bytes for call in calls)
