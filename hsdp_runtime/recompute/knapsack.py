"""Pick one choice for each layer: the fewest recomputed FLOPs that fit in a number of bytes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from .tracker import Cost

Choice = TypeVar("Choice")

# Layers that all differ can have very many good partial plans. Beyond this many, only one is kept of
# those that hold nearly the same bytes.
_MOST_PLANS = 2048


class _Plan(NamedTuple):
    bytes: int
    flops: int
    choices: Any  # a linked list of (choice, earlier choices), so that plans share their first choices


def cheapest_plan(layers: Sequence[Mapping[Choice, Cost]], budget: int) -> list[Choice] | None:
    """The best choices, or `None` if none fit. On a tie later layers keep more: backward frees them first."""
    plans = [_Plan(0, 0, None)]
    for costs in layers:
        plans = _best(
            [
                _Plan(plan.bytes + cost.bytes, plan.flops + cost.flops, (choice, plan.choices))
                for choice, cost in costs.items()
                for plan in plans
                if plan.bytes + cost.bytes <= budget
            ]
        )
    if not plans:
        return None
    choices, link = [], plans[-1].choices
    while link is not None:
        choice, link = link
        choices.append(choice)
    return choices[::-1]


def _best(plans: list[_Plan]) -> list[_Plan]:
    """The plans that no other beats in both bytes and FLOPs, smallest first."""
    best: list[_Plan] = []
    for plan in sorted(plans, key=lambda plan: plan[:2]):
        if not best or plan.flops < best[-1].flops:
            best.append(plan)
    if len(best) <= _MOST_PLANS:
        return best
    # Always keep the smallest plan, which may be the only one that leaves room for the remaining layers.
    width = (best[-1].bytes - best[0].bytes) // _MOST_PLANS + 1
    return [best[0], *{plan.bytes // width: plan for plan in best[1:]}.values()]
