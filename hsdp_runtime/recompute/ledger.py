"""The account of what a model's layers hold between forward and backward."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from ..compat.checkpointing import backward_retains_graph

Choice = Literal["none", "selective", "full"]
CHOICES: tuple[Choice, ...] = ("none", "selective", "full")


class Cost(NamedTuple):
    bytes: int
    flops: int


@dataclass(eq=False)
class Account:
    """One layer's plan and figures. It refers to no module, so a copy of one layer copies no other."""

    name: str
    planned: Choice
    choice: Choice
    held_bytes: int = 0
    swapped_bytes: int = 0
    recomputes: int = 0
    costs: dict[Choice, Cost] | None = None
    communicates: bool = False
    inside_checkpoint: bool = False


class Holding:
    """What one call of a layer holds. It lives as long as autograd may still need any of it."""

    def __init__(self, account: Account, choice: Choice) -> None:
        self.account, self.choice = account, choice
        self.held_bytes = self.swapped_bytes = 0
        self.inputs: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.costs: dict[Choice, Cost] | None = None
        self.can_shed = self.was_shed = self.over_budget = self.spent = False

    def shed(self) -> None:
        """Drop all that a replay can bring back, which for a call that has no replay is nothing."""

    def note_backward(self) -> None:
        # A side output that the loss ignores, such as a router's statistics, keeps the call alive into
        # the next step, though backward has freed nearly all that it held.
        self.spent |= not backward_retains_graph()
        self.can_shed = False


class Ledger:
    """The calls whose backward is still to come, oldest first."""

    def __init__(self) -> None:
        self._calls: list[weakref.ref[Holding]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, ()

    @property
    def calls(self) -> list[Holding]:
        return [call for reference in self._calls if (call := reference()) and not call.spent]

    @property
    def held_bytes(self) -> int:
        return sum(call.held_bytes for call in self.calls)

    def shared(self, storages: Iterable[torch.UntypedStorage]) -> list[torch.UntypedStorage]:
        """Those that an earlier call took as input too, such as masks and position embeddings."""
        calls = self.calls
        return [storage for storage in storages if any(storage in call.inputs for call in calls)]

    def add(self, call: Holding) -> None:
        self._calls = [weakref.ref(each) for each in (*self.calls, call)]
        self.report(call)

    def report(self, latest: Holding) -> None:
        account = latest.account
        calls = [call for call in self.calls if call.account is account]
        account.choice = latest.choice
        account.held_bytes = sum(call.held_bytes for call in calls)
        account.swapped_bytes = sum(call.swapped_bytes for call in calls)
