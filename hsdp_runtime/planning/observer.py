"""Follows the runtime through a simulated step, to tell what each allocation is for and where it happens."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..compat.autograd import in_backward, next_node_number, running_node_number
from ..compat.checkpointing import plain_parts, tensors_in
from ..model import units_in
from ..statistics import stats
from .device import SimulatedDevice
from .ledger import Ledger, Role


class ObservedDevice(SimulatedDevice):
    def __init__(self) -> None:
        super().__init__(Ledger(self._place))
        self._units: set[int] = set()
        #: By the id of a unit's `Weights` or `Gradients`, the role of the tensors that it holds.
        self._owners: dict[int, Role] = {}
        self.totals: Counter[str] = Counter()
        self.begin(Role.BUFFERS, "before the first step")

    def follow(self, model: nn.Module) -> None:
        self._units = set(map(id, units_in(model)))
        for unit in units_in(model):
            self._owners |= {id(unit.weights): Role.GATHERED, id(unit.gradients): Role.GRADIENTS}
        self.assign(Role.SHARDS, list(model.parameters()))

    def assign(self, role: Role, tensors: Any) -> None:
        self.ledger.assign(role, (part for tensor in tensors_in(tensors) for part in plain_parts(tensor)))

    def begin(self, role: Role, place: str) -> None:
        """Start a part of the step, whose allocations have `role` unless they turn out to have another."""
        self.ledger.role, self._outside_backward = role, place
        # For each call of a unit, the number of its first autograd node and the unit's name.
        self._first_nodes, self._names = [0], ["the inputs"]

    def restart(self) -> None:
        """Count from the start of a new step."""
        self.ledger.restart()
        self.totals.clear()

    def count_work(self, model: nn.Module, times: int) -> None:
        """Add the traffic and other work since the last call to `totals`, as if it happened `times` over."""
        for unit in stats(model, reset=True).units.values():
            self.work.update(shard_bytes=unit.shard_bytes, replicate_bytes=unit.replicate_bytes)
        self.totals.update({name: times * amount for name, amount in self.work.items()})
        self.work.clear()

    def _place(self) -> str:
        if not in_backward():
            return self._outside_backward
        if (number := running_node_number()) is None:
            return "at the end of backward"
        return f"in backward, at {self._names[bisect_right(self._first_nodes, number) - 1]}"

    @contextmanager
    def inside_runtime(self, label: str | None, owner: Any, args: tuple[Any, ...]) -> Iterator[None]:
        """`compat.autograd.internal` calls this around the runtime's methods, which no other mode sees."""
        role, ledger = self._owners.get(id(owner)), self.ledger
        if id(getattr(owner, "unit", None)) in self._units:  # a unit's scheduler is showing its weights
            self._first_nodes.append(next_node_number())
            self._names.append(f"'{owner.name}'")
            if not in_backward():
                self._outside_backward = f"in forward, at '{owner.name}'"
        if role is not None:
            self.assign(role, list(owner.tensors()))
        before = self.in_runtime, ledger.role
        self.in_runtime = True
        if label is not None:
            ledger.role = Role.MESSAGES
        try:
            with self:
                yield
        finally:
            self.in_runtime, ledger.role = before
        if role is not None:
            self.assign(role, list(owner.tensors()))
