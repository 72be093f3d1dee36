"""Keeps a model's steps within `memory_limit`, and spends what they leave.

A *round* lasts from a training forward until the backward of all that it and later forwards have built.
It needs the memory that is in use at its start, such as the optimizer's state, and *working* memory on top.
The first is read in every round. The second is measured in a round that holds as little as it can, and
counts for batches up to that size. So nothing is extrapolated: a larger batch is measured in the same way.
"""

import copy
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any
from weakref import WeakSet, proxy, ref

import torch

from ..compat.autograd import after_backward
from ..host.figures import Figures, greatest
from ..model.memory import Runtime, Unit
from ..recompute.budget import Budget, FixedBudget
from ..sizes import format_bytes
from .meters import HostMeter, Peak, device_meter
from .spending import Spending, spend

logger = logging.getLogger("hsdp_runtime")
#: This share of the limit is held back, so that small changes of the memory in use need no new plan.
_SLACK = 1 / 256
#: A run of this many rounds whose batches are all this much smaller is measured anew. The number doubles
#: each time, up to the most, so that a job with rare long batches is not measured again and again.
_FIRST_PATIENCE, _MOST_PATIENCE, _SMALLER = 4, 256, 0.8

_UNMEASURED = "No batch of this size had been measured, so it held as little as it could."
_FULLER = "More memory was in use than the ranks had planned for, so it held as little as it could."


@dataclass(frozen=True)
class MemoryPlan:
    """What "auto" chose for the latest training forward. Sizes are those of the fullest rank, in bytes.

    Attributes:
        reason: why, in a sentence.
        limit: `memory_limit`, less what others hold.
        resident_bytes: what is in use before a forward: shards, optimizer state, accumulated gradients.
        working_bytes: what forward and backward add, with every layer checkpointed and no unit kept.
        activation_bytes: what is spent on recomputing less.
        gathered_bytes: what is spent on the units in `kept`, which stay gathered.
    """

    reason: str
    limit: int = 0
    resident_bytes: int = 0
    working_bytes: int = 0
    activation_bytes: int = 0
    gathered_bytes: int = 0
    kept: tuple[str, ...] = ()

    def __str__(self) -> str:
        if not self.working_bytes:
            return f"auto: {self.reason}"
        limit, resident, working, activations, gathered = (
            format_bytes(max(0, size)) for size in list(vars(self).values())[1:6]
        )
        return (
            f"auto: {self.reason} Of the limit of {limit}, {resident} is resident and a step needs "
            f"{working}. Spent: {activations} on activations, {gathered} on {len(self.kept)} gathered units."
        )


class _Graph:
    """Stands for one forward's graph, which keeps it alive."""


class _Round:
    def __init__(self, resident: int, limit: int, accumulates: bool, peak: Peak) -> None:
        self.resident, self.limit, self.accumulates, self.peak = resident, limit, accumulates, peak
        self.size: Figures = {}
        #: The graphs that backward has yet to reach.
        self.graphs: WeakSet[_Graph] = WeakSet()
        self.measures = False
        #: The most that its plans have spent.
        self.spent = 0

    def figures(self) -> Figures:
        """The limit is negated, since the ranks keep the greatest of each figure and need its least."""
        needs = {"resident": self.resident, "-limit": -self.limit, "accumulates": int(self.accumulates)}
        return needs | {"size": self.size}


class Planner:
    """Its plan follows from the figures that all ranks have heard, so all have the same.

    Outside `join()` they exchange figures before each training forward. Inside, they do so when the block
    ends, and a rank whose batch the plan does not cover falls back alone.
    """

    def __init__(self, runtime: Runtime, limit: int | float, budget: Budget | None, keeps: bool) -> None:
        self._runtime, self._units = proxy(runtime), runtime.units
        self._arguments = ref(runtime), limit, budget, keeps
        self._wanted, self._keeps = limit, keeps
        # The user's own budget is not ours to spend.
        self._budget = None if isinstance(budget, FixedBudget) else budget
        self._reserved = budget.limit if isinstance(budget, FixedBudget) else 0
        accelerator = runtime.pool.accelerator
        self._meter = (
            device_meter(accelerator) if accelerator.asynchronous else HostMeter(self._units, budget)
        )
        #: What this rank has yet to tell, what all have measured, and the figures of the latest rounds.
        self._news: Figures = {}
        self._measured: Figures = {}
        self._recent: list[Figures] = []
        self._patience = _FIRST_PATIENCE
        self._spending: Spending | None = None
        #: The spare bytes that it was planned for, and the other figures that it follows from.
        self._spare, self._basis = 0, object()
        #: What the layers hold when fully checkpointed.
        self._least = 0
        self._plan = self.latest = MemoryPlan("No training forward has run yet.")
        #: The names of the units that stay gathered because of the plan.
        self._kept: tuple[str, ...] = ()
        self._round: _Round | None = None
        self._inputs: Figures = {}
        self._is_called_with_grad = self._trains = self._has_warned = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Planner":
        """A copy of the model measures for itself."""
        runtime, *others = self._arguments
        twin = Planner(*copy.deepcopy([runtime(), *others], memo))  # type: ignore[arg-type]
        twin._kept = self._kept
        return twin

    # One rank's rounds

    def note_inputs(self, tensors: Iterable[torch.Tensor]) -> None:
        """A batch's size is its elements of each dtype, and its length, on which attention depends."""
        self._inputs, self._is_called_with_grad = {}, torch.is_grad_enabled()
        for tensor in tensors:
            elements, longest = f"{tensor.dtype}", f"{tensor.dtype} length"
            self._inputs[elements] = self._inputs.get(elements, 0) + tensor.numel()
            if not tensor.is_nested:
                self._inputs[longest] = max((self._inputs.get(longest, 0), *tensor.shape))

    def begin_pass(self, first: Unit, doing: str) -> None:
        is_accumulating, has_grad = bool(self._runtime.step.placeholders.params), torch.is_grad_enabled()
        # A method may begin without gradients, as with a frozen encoder, and go on with them.
        self._trains, inputs = has_grad or self._is_called_with_grad, self._inputs | {"no_grad": 1 - has_grad}
        self._inputs, self._is_called_with_grad = {}, False
        if not self._trains:
            if not is_accumulating:
                self._keep(())
            return
        if self._round is None or not self._round.graphs:
            resident = self._meter.in_use() - sum(unit.weights.unsharded_bytes for unit in self._units)
            limit, peak = self._meter.limit(self._wanted), self._meter.watch(exactly=False)
            self._round = _Round(resident, limit, is_accumulating, peak)
        this, mode = self._round, self._runtime.coordinator.mode
        size = {f"{first.id} {name}": value for name, value in inputs.items()}
        this.size = greatest(this.size, size | {"graphs": len(this.graphs) + 1})
        coming = this.figures() | {"measures": int(this.measures)}
        # Level 1 does not communicate while it accumulates, so ranks may differ in their micro-batch counts.
        is_together = mode.finishes_gradients and (first.policy.reduces_each_backward or not is_accumulating)
        if is_together:
            heard = mode.channel.reduce(doing, self.news() | {"coming": coming}, greatest)
            coming = self._learn(heard)["coming"]
        if (reason := self._reason_to_fall_back(coming)) is None:
            self._follow_plan()
            this.spent, self.latest = max(this.spent, self._spent), self._plan
        else:
            self._fall_back(is_together)
            self.latest = MemoryPlan(reason, this.limit, this.resident)
            if not this.measures:
                this.measures, this.spent, this.peak = True, 0, self._meter.watch(exactly=True)

    def _reason_to_fall_back(self, coming: Figures) -> str | None:
        covered = self._measured.get("size", {})
        if self._spending is None or coming["measures"] or greatest(covered, coming["size"]) != covered:
            return _UNMEASURED
        return _FULLER if self._spent > max(0, self._room(coming)) else None

    @property
    def _spent(self) -> int:
        return self._spending.bytes if self._spending else 0

    def end_pass(self, outputs: Sequence[torch.Tensor] | None) -> None:
        this, graph = self._round, _Graph()
        if outputs is None:  # what a failed forward has taken says nothing about a batch of its size
            self._round = None
        elif this is not None and self._trains:
            self._meter.read(outputs)
            for node in {output.grad_fn for output in outputs}:
                if node is not None:
                    this.graphs.add(graph)
                    node.register_prehook(partial(_reach, ref(self), graph))

    def _reach(self, graph: _Graph) -> None:
        if (this := self._round) is not None and graph in this.graphs:
            this.graphs.remove(graph)
            after_backward(partial(self._end_backward, this))

    def _end_backward(self, this: _Round) -> None:
        # A graph that the program keeps without a backward must not hold the round open past its step.
        if this is not self._round or (this.graphs and not self._runtime.step.sync):
            return
        self._round = None
        self._meter.read()
        # A round that followed the plan counts too: its memory may depend on the data, as a mixture's does.
        measured: Figures = {"working": this.peak.bytes - this.resident - this.spent}
        if this.measures:
            measured["size"] = this.size
        if self._budget is not None and self._budget.has_news:
            measured["budget"], self._budget.has_news = self._budget.figures(), False
        self._news = greatest(self._news, {"measured": measured, "round": this.figures()})

    # What all ranks know

    def news(self) -> Figures:
        return self._news | {"is_under_way": int(bool(self._round and self._round.graphs))}

    def hear(self, figures: Figures) -> None:
        """The ranks have met inside `join()`, where some may have fallen back."""
        self._learn(figures)
        self._follow_plan() if self._spending else self._fall_back(together=True)

    def _learn(self, heard: Figures) -> Figures:
        """Take in the greatest of every rank's news, and plan again if they call for it."""
        heard, self._news = self._budget.with_peers(heard) if self._budget else heard, {}
        self._measured = greatest(self._measured, heard.get("measured", {}))
        if "round" in heard:
            self._recent = [*self._recent, heard["round"]][-self._patience :]
        if "size" not in self._measured:
            return heard
        recent = reduce(greatest, [*self._recent, heard.get("coming", {})])
        has_shrunk = any(
            recent["size"].get(name, 0) < _SMALLER * value for name, value in self._measured["size"].items()
        )
        if has_shrunk and len(self._recent) == self._patience and not heard["is_under_way"]:
            self._measured, self._recent, self._spending = {}, [], None
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
            if self._budget is not None:
                self._budget.adopt({})
        else:
            self._make_plan(recent)
        return heard

    def _room(self, needs: Figures) -> int:
        """What is left of the limit in a round that holds as little as it can."""
        return -needs["-limit"] - needs["resident"] - self._measured["working"] - self._reserved

    def _make_plan(self, needs: Figures) -> None:
        limit, room, figures = -needs["-limit"], self._room(needs), self._measured.get("budget", {})
        slack = int(_SLACK * limit)
        may_keep = [
            unit
            for unit in self._units
            if self._keeps and unit.params and (unit.policy.reshards_after_forward or unit.name in self._kept)
        ]
        basis = figures, may_keep, needs["accumulates"]
        if self._spending is None or basis != self._basis or abs(room - slack - self._spare) > slack:
            if self._budget is not None:
                self._budget.adopt(figures)
                self._least = self._budget.least_bytes
            self._spare, self._basis = room - slack, basis
            layers = self._budget.costs if self._budget else {}
            self._spending = spend(self._spare, layers, self._units, may_keep, bool(needs["accumulates"]))
        spending = self._spending
        self._plan = MemoryPlan(
            "Spare memory goes where a byte saves most time.",
            limit,
            needs["resident"],
            self._measured["working"],
            spending.activation_bytes,
            spending.gathered_bytes,
            tuple(unit.name for unit in spending.kept),
        )
        if room < 0:
            self._plan = replace(self._plan, reason="Nothing is spare, even with the least that it can hold.")
            self._warn_once()

    def _warn_once(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The step exceeds memory_limit. %s To hold less, shorten the batch, or use chunk_loss=True, "
                "swap_inputs=True or the optimizer's swap.",
                self._plan,
            )

    # Carrying a plan out

    def _follow_plan(self) -> None:
        spending = self._spending
        assert spending is not None
        if self._budget is not None:
            self._budget.follow(spending.choices, self._least + max(0, self._spare) - spending.gathered_bytes)
        self._keep(self._plan.kept)

    def _fall_back(self, together: bool) -> None:
        if self._budget is not None:
            self._budget.fall_back(together)
        self._keep(())

    def _keep(self, names: tuple[str, ...]) -> None:
        if names != self._kept:
            changed, self._kept = {*names} ^ {*self._kept}, names
            self._runtime.residency.set_kept(
                {unit: unit.name in names for unit in self._units if unit.name in changed}
            )


def _reach(planner: "ref[Planner]", graph: _Graph, grads: Any) -> None:
    if (alive := planner()) is not None:
        alive._reach(graph)
