"""Keeps a model's steps within `memory_limit`, and spends what they leave.

A measurement counts for batches up to its own size. Nothing is extrapolated: a larger batch is measured too.
"""

import copy
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any
from weakref import proxy, ref

import torch

from ..host.channel import HostChannel
from ..host.figures import Figures, greatest
from ..model.memory import Runtime, Unit, in_full_precision
from ..recompute.budget import Budget, FixedBudget
from ..sizes import format_bytes
from .meters import HostMeter, device_meter
from .rounds import Round, Rounds, covers, size_of
from .spending import Spending, spend

logger = logging.getLogger("hsdp_runtime")
#: This share of the limit is held back, so that small changes of the memory in use need no new plan.
_SLACK = 1 / 256
#: A run of this many rounds whose batches are all this much smaller is measured anew. The number doubles
#: each time, up to the most, so that a job with rare long batches is not measured again and again.
_FIRST_PATIENCE, _MOST_PATIENCE, _SMALLER = 4, 256, 0.8

_PLANNING = "starting a training forward"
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


class Planner:
    """Its plan follows from the figures that all ranks have heard, so all have the same.

    Outside `join()` they exchange figures before each training forward. Inside, they do so when the block
    ends, and a rank whose batch the plan does not cover falls back alone.
    """

    def __init__(self, runtime: Runtime, limit: int | float, budget: Budget | None, keeps: bool) -> None:
        self._runtime, self._units = proxy(runtime), runtime.units
        self._arguments = ref(runtime), limit, budget, keeps
        self._keeps = keeps
        # The user's own budget is not ours to spend.
        self._budget = None if isinstance(budget, FixedBudget) else budget
        self._reserved = budget.limit if isinstance(budget, FixedBudget) else 0
        accelerator = runtime.pool.accelerator
        meter = device_meter(accelerator) if accelerator.asynchronous else HostMeter(self._units, budget)
        self._rounds = Rounds(self._units, meter, limit, self._budget)
        #: What all ranks have measured, and the figures of their latest rounds.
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
        self.kept: tuple[str, ...] = ()
        self._inputs: Figures = {}
        #: The first unit of the pass, until the pass runs a unit with gradients.
        self._first: Unit | None = None
        self._trains = self._has_warned = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Planner":
        """A copy of the model measures for itself."""
        runtime, *others = self._arguments
        twin = Planner(*copy.deepcopy([runtime(), *others], memo))  # type: ignore[arg-type]
        twin.kept = self.kept
        return twin

    # The way through a pass

    def note_inputs(self, tensors: Iterable[torch.Tensor]) -> None:
        self._inputs = size_of(tensors)

    def begin_pass(self, first: Unit) -> None:
        # Inside `unsharded()` a rank may run alone, and so must change nothing that the ranks share.
        self._first, self._trains = None if in_full_precision(first) else first, False
        if self._first and not torch.is_grad_enabled() and not self._runtime.step.placeholders.params:
            self._keep(())
        self.before_unit()

    def before_unit(self) -> None:
        """A pass may begin without gradients, as with a frozen encoder, and go on with them."""
        if self._first is None or not torch.is_grad_enabled():
            return
        size = {f"{self._first.id} {name}": value for name, value in self._inputs.items()}
        accumulates, mode = bool(self._runtime.step.placeholders.params), self._runtime.coordinator.mode
        this = self._rounds.add_forward(size, accumulates)
        self._first, self._trains = None, True
        # Level 1 does not communicate while it accumulates, so ranks may differ in their micro-batch counts.
        is_silent = accumulates and not any(unit.policy.reduces_each_backward for unit in self._units)
        is_together = mode.finishes_gradients and not is_silent
        needs, is_covered = (
            self._agree(mode.channel, this) if is_together else (this.figures(), self._covers(this))
        )
        if self._spending and is_covered and self._spending.bytes <= max(0, self._room(needs)):
            self._follow_plan()
            this.spent, self.latest = max(this.spent, self._spending.bytes), self._plan
        else:
            self._fall_back(is_together)
            self._rounds.start_measuring()
            reason = _FULLER if self._spending and is_covered else _UNMEASURED
            self.latest = MemoryPlan(reason, this.limit, this.resident)

    def _covers(self, this: Round) -> bool:
        sizes = self._measured.get("sizes", {}).values()
        is_doubtful = this.measures or self._rounds.distrusts_plan
        return not is_doubtful and any(covers(size, this.size) for size in sizes)

    def end_pass(self, outputs: Sequence[torch.Tensor] | None) -> None:
        if self._trains and self._rounds.current is not None:
            self._rounds.end_forward(outputs)
        self._inputs, self._first, self._trains = {}, None, False

    # What all ranks know

    def _agree(self, channel: HostChannel, this: Round) -> tuple[Figures, bool]:
        """What the fullest rank needs for its round, and whether every rank's batch has been measured."""
        coming = {"coming": this.figures(), "is_new": int(not self._covers(this))}
        heard = self._learn(channel.reduce(_PLANNING, self.news() | coming, greatest))
        if heard["is_new"] and "measured" in heard:  # the news may cover it
            heard |= self._with_peers(
                channel.reduce(_PLANNING, {"is_new": int(not self._covers(this))}, greatest)
            )
        return heard["coming"], not heard["is_new"]

    def _with_peers(self, figures: Figures) -> Figures:
        return self._budget.with_peers(figures) if self._budget else figures

    def news(self) -> Figures:
        this = self._rounds.current
        return self._rounds.news | {"is_under_way": int(bool(this and this.graphs))}

    def hear(self, figures: Figures) -> None:
        """The ranks have met inside `join()`, where some may have fallen back."""
        self._learn(figures)
        self._follow_plan() if self._spending else self._fall_back(together=True)

    def _learn(self, heard: Figures) -> Figures:
        """Take in the greatest of every rank's news, and plan again if they call for it."""
        heard, self._rounds.news = self._with_peers(heard), {}
        self._measured = greatest(self._measured, heard.get("measured", {}))
        if "round" in heard:
            self._recent = [*self._recent, heard["round"]][-self._patience :]
        if "sizes" not in self._measured:
            return heard
        if "sizes" in heard.get("measured", {}):
            self._measured["sizes"] = _largest(self._measured["sizes"])
        recent = reduce(greatest, [*self._recent, heard.get("coming", {})])
        largest = reduce(greatest, self._measured["sizes"].values())
        has_shrunk = any(recent["size"].get(name, 0) < _SMALLER * value for name, value in largest.items())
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
            if self._keeps and unit.params and (unit.policy.reshards_after_forward or unit.name in self.kept)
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
        if names != self.kept:
            changed, self.kept = {*names} ^ {*self.kept}, names
            residency = self._runtime.residency
            for unit in self._units:
                if unit.name in changed:
                    residency.set_kept(unit, unit.name in names)
            residency.evict()


def _largest(sizes: Figures) -> Figures:
    """Those that no other covers."""
    kept: Figures = {}
    for name, size in sorted(sizes.items(), key=lambda item: -sum(item[1].values())):
        if not any(covers(other, size) for other in kept.values()):
            kept[name] = size
    return kept
