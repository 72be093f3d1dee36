"""Mode "auto": measure the layers, agree on a plan, and keep every step within the budget."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..compat.autograd import in_backward
from ..compat.checkpointing import group_named
from ..errors import HSDPError
from .knapsack import cheapest_plan
from .tracker import CHOICES, ActivationTracker, Choice, Cost, LayerCall, LayerState

# Returns the element-wise maximum over the ranks, or None where they may not all take part, as in `join()`.
Agree = Callable[[list[int]], list[int] | None]


class Budget:
    """Plans a choice for each layer. The ranks agree once, when their first training forward ends."""

    def __init__(
        self, limit: int, states: list[LayerState], tracker: ActivationTracker, agree: Agree | None
    ) -> None:
        self.limit, self.states, self.tracker, self.agree = limit, states, tracker, agree
        self.unplanned_bytes = 0
        self.has_plan = self.model_was_called = self.measured_late = False

    def choose(self, state: LayerState) -> Choice:
        # A checkpoint around a layer repeats its call and expects it to save the same tensors, so such a
        # layer stays "full". Only the first backward shows this, so until then every layer stays "full".
        if not self.has_plan or not state.recomputes or state.inside_checkpoint:
            return "full"
        if not state.communicates and any(call.was_dropped for call in self.tracker.calls):
            return "full"
        return state.planned

    def must_measure(self, state: LayerState) -> bool:
        return not self.has_plan or state.costs is None

    def enforce(self, latest: LayerCall) -> None:
        """After a call, record its costs and drop activations, latest first, until the budget holds."""
        calls = self.tracker.calls
        if latest.costs is not None:
            measured = [call.costs for call in calls if call.state is latest.state and call.costs]
            latest.state.costs = {
                choice: Cost(*map(sum, zip(*(costs[choice] for costs in measured), strict=True)))
                for choice in CHOICES
            }
            self.measured_late = self.has_plan
        excess = self.tracker.held_bytes - self.limit
        for call in reversed(calls):
            # A layer with collectives keeps its plan: if only this rank replayed it, the rank would hang.
            if excess > 0 and call.can_drop and not call.state.communicates:
                excess -= call.held_bytes
                call.drop_activations()
                call.was_dropped = True
                excess += call.held_bytes
                self.tracker.update_figures(call)
        first_batch = not self.has_plan and not self.model_was_called
        if excess > 0 and not first_batch and not any(call.over_budget for call in calls):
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

    def before_replay(self) -> None:
        if self.measured_late:
            # A layer that the first batch skipped has now been measured. Ranks get here at different times,
            # if at all, so each plans for itself.
            self.measured_late = False
            self._plan(together=False)
        elif not self.has_plan and not self.model_was_called:
            # The ranks agree at the end of the model's forward. These layers were called without it, so
            # each rank plans for itself.
            self._adopt_figures(self._figures(), together=False)

    @torch.compiler.disable
    def _agree_on_plan(self) -> None:
        if in_backward():
            return
        figures = self.agree(self._figures()) if self.agree else self._figures()
        if figures is not None:
            # A replay repeats a layer's collectives, so the peers in those need the same plan. They may lie
            # outside the mesh, as in tensor parallelism, and may have measured other shapes.
            groups = {name: device for state in self.states for name, device in state.groups.items()}
            for name, device in groups.items() if self.agree else ():
                figures = _maximum(figures, group_named(name), device)
            self._adopt_figures(figures, together=self.agree is not None)
        self.model_was_called = True

    def _figures(self) -> list[int]:
        calls = self.tracker.calls
        figures = [
            self.tracker.held_bytes,
            sum(call.held_bytes for call in calls if call.state not in self.states),
        ]
        for state in self.states:
            costs = state.costs or dict.fromkeys(CHOICES, Cost(0, 0))
            figures += [int(state.costs is not None), int(state.communicates)]
            figures += [number for choice in CHOICES for number in costs[choice]]
        return figures

    def _adopt_figures(self, figures: list[int], together: bool) -> None:
        numbers = iter(figures)
        minimum, self.unplanned_bytes = next(numbers), next(numbers)
        if minimum > self.limit:
            raise HSDPError(
                f"memory_budget is {self.limit} bytes, but the minimum for this batch is {minimum} bytes "
                f"({minimum / 2**20:.1f} MiB), which the layers hold even fully checkpointed. Raise the "
                "budget, shorten the batch or set swap_inputs=True."
            )
        for state in self.states:
            measured, state.communicates = next(numbers), bool(next(numbers))
            costs = {choice: Cost(next(numbers), next(numbers)) for choice in CHOICES}
            state.costs = costs if measured else None
        self.has_plan = any(state.costs for state in self.states)
        self._plan(together)

    def _plan(self, together: bool) -> None:
        options = {}
        for state in self.states:
            if state.costs is not None:
                fixed = state.communicates and not together
                choices = [state.planned] if fixed else CHOICES
                options[state] = {choice: state.costs[choice] for choice in choices}
        plan = cheapest_plan(list(options.values()), self.limit - self.unplanned_bytes)
        for state, choice in zip(options, plan or (), strict=False):
            state.planned = choice


def _maximum(figures: list[int], group: dist.ProcessGroup, device: torch.device) -> list[int]:
    """The greatest of each figure in the group. They are gathered, as not every NPU can reduce 64 bits."""
    own = torch.tensor(figures, device=device)
    gathered = [own.clone() for _ in range(group.size())]
    dist.all_gather(gathered, own, group)
    return [max(column) for column in zip(*(each.tolist() for each in gathered), strict=True)]
