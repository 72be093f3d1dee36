"""Mode "auto": measure the layers, follow a plan, and keep every step within a number of bytes."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ..compat.autograd import in_backward
from ..compat.checkpointing import group_named
from ..errors import HSDPError
from ..host.channel import host_channel
from ..host.figures import Figures, greatest
from .knapsack import cheapest_plan
from .tracker import CHOICES, ActivationTracker, Choice, Cost, LayerCall, LayerState

# Returns the greatest figures of the ranks, or None where they may not all take part, as in `join()`.
Agree = Callable[[Figures], Figures | None]
#: The facts about a layer that hold for all ranks once any has found them.
_FLAGS = "communicates", "inside_checkpoint", "was_replayed"


class Budget:
    """What the layers of one model may hold. It follows the plans that it is given."""

    def __init__(self, states: list[LayerState], tracker: ActivationTracker) -> None:
        self.states, self.tracker = states, tracker
        self.limit = 0
        #: What the layers that were not chosen for checkpointing hold.
        self.unplanned_bytes = 0
        self.has_plan = self._falls_back = False
        #: Whether a layer has been measured since the ranks last heard the figures.
        self.has_news = False

    def choose(self, state: LayerState) -> Choice:
        # A checkpoint around a layer repeats its call and expects it to save the same tensors, so such a
        # layer stays "full". Only the first backward shows this, so until then every layer stays "full".
        if not self.has_plan or not state.was_replayed or state.inside_checkpoint:
            return "full"
        if not state.communicates and any(call.was_dropped for call in self.tracker.calls):
            return "full"
        return state.planned

    def must_measure(self, state: LayerState) -> bool:
        return not self.has_plan or state.costs is None or (self._falls_back and not state.communicates)

    def follow(self, plan: Mapping[LayerState, Choice], limit: int) -> None:
        self.limit, self.has_plan, self._falls_back = limit, True, False
        for state in self.states:
            state.planned = plan.get(state, "full")

    def fall_back(self, together: bool) -> None:
        """Hold as little as possible, and measure. Layers with collectives do so only if all ranks do."""
        self.limit, self._falls_back = 0, True
        self.has_plan &= not together
        self._drop_excess()

    def enforce(self, latest: LayerCall) -> None:
        """After a call, record its costs and make the budget hold."""
        calls = self.tracker.calls
        if latest.costs is not None:
            # An earlier call that was not measured is taken to be like this one.
            measured = [call.costs or latest.costs for call in calls if call.state is latest.state]
            latest.state.costs = {
                choice: Cost(*map(sum, zip(*(costs[choice] for costs in measured), strict=True)))
                for choice in CHOICES
            }
            self.has_news = True
        if self.has_news:
            self.unplanned_bytes = sum(call.held_bytes for call in calls if call.state not in self.states)
        self._drop_excess()

    def _drop_excess(self) -> None:
        """Drop activations, latest first."""
        excess = self.tracker.held_bytes - self.limit
        for call in reversed(self.tracker.calls) if excess > 0 else ():
            # A layer with collectives keeps its plan: if only this rank replayed it, the rank would hang.
            if excess > 0 and call.can_drop and not call.state.communicates:
                excess -= call.held_bytes
                call.drop_activations()
                call.was_dropped = True
                excess += call.held_bytes
                self.tracker.update_figures(call)

    def before_replay(self) -> None:
        """Backward is about to replay a layer."""

    @property
    def costs(self) -> dict[LayerState, dict[Choice, Cost]]:
        """Of the layers that have been measured."""
        return {state: state.costs for state in self.states if state.costs is not None}

    @property
    def least_bytes(self) -> int:
        """What the layers hold when all that were chosen are fully checkpointed."""
        return self.unplanned_bytes + sum(costs["full"].bytes for costs in self.costs.values())

    def figures(self) -> Figures:
        layers = {
            state.name: {choice: cost._asdict() for choice, cost in costs.items()}
            | {flag: int(getattr(state, flag)) for flag in _FLAGS}
            for state, costs in self.costs.items()
        }
        return {"layers": layers, "unplanned": self.unplanned_bytes}

    def adopt(self, figures: Figures) -> None:
        self.unplanned_bytes, self.has_news = figures.get("unplanned", 0), False
        for state in self.states:
            measured = figures.get("layers", {}).get(state.name)
            state.costs = measured and {choice: Cost(**measured[choice]) for choice in CHOICES}
            for flag in _FLAGS:
                setattr(state, flag, getattr(state, flag) or bool(measured and measured[flag]))

    def with_peers(self, figures: Figures) -> Figures:
        """A replay repeats a layer's collectives, so the peers in those need the same plan.

        They may lie outside the mesh, as in tensor parallelism, and may have measured other shapes.
        """
        groups = {name: device for state in self.states for name, device in state.groups.items()}
        for name, device in groups.items():
            group = group_named(name)
            channel = host_channel(dist.get_process_group_ranks(group), group, device)
            figures = channel.reduce("planning recompute", figures, greatest)
        return figures


class FixedBudget(Budget):
    """Plans for the user's `memory_budget`. The ranks agree once, when their first training forward ends."""

    def __init__(
        self, states: list[LayerState], tracker: ActivationTracker, limit: int, agree: Agree | None
    ) -> None:
        super().__init__(states, tracker)
        self.limit, self.agree = limit, agree
        self.model_was_called = False

    def enforce(self, latest: LayerCall) -> None:
        super().enforce(latest)
        if self.tracker.held_bytes <= self.limit or not (self.has_plan or self.model_was_called):
            return
        if not any(call.over_budget for call in self.tracker.calls):
            latest.over_budget = True
            warnings.warn(
                f"This batch does not fit in memory_budget ({self.limit} bytes) even fully checkpointed, so "
                "it holds more. Layers with collectives of their own keep their plan. Raise the budget or "
                "shorten the batch.",
                stacklevel=2,
            )

    def after_model_forward(self, *_: Any) -> None:
        if not self.has_plan and torch.is_grad_enabled():
            self._agree_on_plan()

    @torch.compiler.disable
    def _agree_on_plan(self) -> None:
        if in_backward():
            return
        if self.agree is None:
            self._plan(self.figures(), together=False)
        elif (figures := self.agree(self.news())) is not None:
            self.hear(figures)
        self.model_was_called = True

    def news(self) -> Figures:
        return self.figures() if self.has_news and not self.has_plan else {}

    def hear(self, figures: Figures) -> None:
        if figures:
            self._plan(self.with_peers(figures), together=True)

    def before_replay(self) -> None:
        # The first batch skipped a layer that has now been measured, or the layers were called without the
        # model's forward. Ranks get here at different times, if at all, so each plans for itself.
        if self.has_news and (self.has_plan or not self.model_was_called):
            self._plan(self.figures(), together=False)

    def _plan(self, figures: Figures, together: bool) -> None:
        self.adopt(figures)
        if (minimum := self.least_bytes) > self.limit and not self.has_plan:
            raise HSDPError(
                f"memory_budget is {self.limit} bytes, but the minimum for this batch is {minimum} bytes "
                f"({minimum / 2**20:.1f} MiB), which the layers hold even fully checkpointed. Raise the "
                "budget, shorten the batch or set swap_inputs=True."
            )
        options = {
            state: {state.planned: costs[state.planned]} if state.communicates and not together else costs
            for state, costs in self.costs.items()
        }
        plan = cheapest_plan(list(options.values()), self.limit - self.unplanned_bytes)
        self.has_plan = bool(options)
        for state, choice in zip(options, plan or (), strict=False):
            state.planned = choice
