"""Mode "auto": measure the layers, agree on a plan, and keep every step within the budget."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..compat.autograd import in_backward
from ..errors import HSDPError
from .knapsack import cheapest_plan
from .ledger import CHOICES, Account, Choice, Cost, Holding, Ledger

# The element-wise maximum over the ranks, or None while they cannot meet.
Agree = Callable[[list[int]], list[int] | None]


class Budget:
    """Plans for `accounts`. The ranks meet once, when their first training forward ends."""

    def __init__(self, limit: int, accounts: list[Account], ledger: Ledger, agree: Agree | None) -> None:
        self.limit, self.accounts, self.ledger, self.agree = limit, accounts, ledger, agree
        self.unplanned_bytes = 0
        self.settled = self.model_was_called = self.measured_late = False

    def choose(self, account: Account) -> Choice:
        # Only a first backward shows whether a layer runs inside someone else's checkpoint. That one
        # repeats the call and expects the same tensors to be saved, so such a layer never changes plan.
        if not self.settled or not account.recomputes or account.inside_checkpoint:
            return "full"
        if not account.communicates and any(call.was_shed for call in self.ledger.calls):
            return "full"
        return account.planned

    def must_measure(self, account: Account) -> bool:
        return not self.settled or account.costs is None

    def admit(self, latest: Holding) -> None:
        """Take note of a call that has just run, and make room for it."""
        calls = self.ledger.calls
        if latest.costs is not None:
            measured = [call.costs for call in calls if call.account is latest.account and call.costs]
            latest.account.costs = {
                choice: Cost(*map(sum, zip(*(costs[choice] for costs in measured), strict=True)))
                for choice in CHOICES
            }
            self.measured_late = self.settled
        excess = self.ledger.held_bytes - self.limit
        for call in reversed(calls):
            # A rank that replayed a collective alone would wait for ever.
            if excess > 0 and call.can_shed and not call.account.communicates:
                excess -= call.held_bytes
                call.shed()
                call.was_shed = True
                excess += call.held_bytes
                self.ledger.report(call)
        first_batch = not self.settled and not self.model_was_called
        if excess > 0 and not first_batch and not any(call.over_budget for call in calls):
            latest.over_budget = True
            warnings.warn(
                f"This batch does not fit in memory_budget ({self.limit} bytes) even fully checkpointed, so "
                "it holds more. Layers with collectives of their own keep their plan. Raise the budget or "
                "shorten the batch.",
                stacklevel=2,
            )

    def after_model_forward(self, *_: Any) -> None:
        if not self.settled and torch.is_grad_enabled():
            self._meet()

    def before_replay(self) -> None:
        if self.measured_late:
            # Layers that the first batch skipped. Ranks reach this point at different times, if at all.
            self.measured_late = False
            self._plan(together=False)
        elif not self.settled and not self.model_was_called:
            # The layers are called without the model's forward, the one point that all ranks pass.
            self._settle(self._figures(), together=False)

    @torch.compiler.disable
    def _meet(self) -> None:
        if in_backward():
            return
        figures = self.agree(self._figures()) if self.agree else self._figures()
        if figures is not None:
            self._settle(figures, together=self.agree is not None)
        self.model_was_called = True

    def _figures(self) -> list[int]:
        calls = self.ledger.calls
        figures = [
            self.ledger.held_bytes,
            sum(call.held_bytes for call in calls if call.account not in self.accounts),
        ]
        for account in self.accounts:
            costs = account.costs or dict.fromkeys(CHOICES, Cost(0, 0))
            figures += [int(account.costs is not None), int(account.communicates)]
            figures += [number for choice in CHOICES for number in costs[choice]]
        return figures

    def _settle(self, figures: list[int], together: bool) -> None:
        numbers = iter(figures)
        minimum, self.unplanned_bytes = next(numbers), next(numbers)
        if minimum > self.limit:
            raise HSDPError(
                f"memory_budget is {self.limit} bytes, but the minimum for this batch is {minimum} bytes "
                f"({minimum / 2**20:.1f} MiB), which the layers hold even fully checkpointed. Raise the "
                "budget, shorten the batch or set swap_inputs=True."
            )
        for account in self.accounts:
            measured, account.communicates = next(numbers), bool(next(numbers))
            costs = {choice: Cost(next(numbers), next(numbers)) for choice in CHOICES}
            account.costs = costs if measured else None
        self.settled = any(account.costs for account in self.accounts)
        self._plan(together)

    def _plan(self, together: bool) -> None:
        options = {}
        for account in self.accounts:
            if account.costs is not None:
                fixed = account.communicates and not together
                choices = [account.planned] if fixed else CHOICES
                options[account] = {choice: account.costs[choice] for choice in choices}
        plan = cheapest_plan(list(options.values()), self.limit - self.unplanned_bytes)
        for account, choice in zip(options, plan or (), strict=False):
            account.planned = choice
