"""Decide, operator by operator, what a selective checkpoint saves."""

import enum
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import Any

import torch
from torch.utils import checkpoint as torch_checkpoint

from ..compat.checkpointing import Arguments, Keywords, Operator, OperatorFamily, overloads
from ..errors import HSDPError
from .operators import OperatorFacts, traits_of


class CheckpointPolicy(enum.Enum):
    """What becomes of an operator's output. MUST and PREFER differ only under `torch.compile`."""

    MUST_SAVE = 0
    PREFER_SAVE = 1
    MUST_RECOMPUTE = 2
    PREFER_RECOMPUTE = 3
    MUST_SWAP = 4


OpPolicy = Callable[..., Any] | Collection[Any]

# These run a different number of times in forward and in a replay, because autograd adds `detach` calls
# and autocast caches its casts. They are therefore neither counted nor saved.
_ignored: set[Any] = {torch.ops.aten.detach, torch.ops.aten._to_copy}


def ignore_sac_ops(ops: Iterable[Any]) -> None:
    """Have every selective checkpoint run these operators uncounted and unsaved. `None` is skipped."""
    if not isinstance(ops, Iterable) or isinstance(ops, (str, OperatorFamily)):
        raise HSDPError(f"ignore_sac_ops takes a list of operators, not {ops!r}.")
    _ignored.update(_checked_operators(ops, "ignore_sac_ops"))


def is_ignored(op: Operator) -> bool:
    return op in _ignored or op.overloadpacket in _ignored


def ignores_products() -> bool:
    return _has_products(frozenset(_ignored))


@lru_cache(maxsize=1)
def _has_products(ops: frozenset[Any]) -> bool:
    return any(traits_of(op).is_matrix_product for family in ops for op in overloads(family))


def check_op_policy(policy: object) -> None:
    if isinstance(policy, (list, tuple, set, frozenset)):
        _checked_operators(policy, "op_policy")
    elif policy is not None and (not callable(policy) or isinstance(policy, (Operator, OperatorFamily))):
        raise HSDPError(f"op_policy must be a function or a list of operators, not {policy!r}.")


class DefaultPolicy:
    """Saves attention, collectives, `topk` and every second matrix product."""

    def __init__(self) -> None:
        self.products = 0

    def may_save(self, traits: OperatorFacts) -> bool:
        # topk is cheap, but may break a tie differently on replay and send tokens to other experts.
        return traits.is_matrix_product or traits.is_attention or traits.is_collective or traits.is_routing

    def decide(self, op: Any, args: Arguments, kwargs: Keywords, output: Any) -> CheckpointPolicy:
        if not isinstance(op, Operator):
            return CheckpointPolicy.PREFER_RECOMPUTE
        traits = traits_of(op)
        if not traits.is_matrix_product:
            return _as_decision(self.may_save(traits))
        # Saving every product would take nearly as much memory as no checkpoint, so save every second.
        self.products += 1
        return _as_decision(self.products % 2 == 1)


class ListPolicy:
    """Saves the operators that the user listed."""

    def __init__(self, operators: Collection[Any]) -> None:
        self.operators = set(operators)

    def may_save(self, traits: OperatorFacts) -> bool:
        return self._lists(traits.op)

    def decide(self, op: Any, args: Arguments, kwargs: Keywords, output: Any) -> CheckpointPolicy:
        return _as_decision(self._lists(op))

    def _lists(self, op: Any) -> bool:
        return op in self.operators or getattr(op, "overloadpacket", op) in self.operators


class FunctionPolicy:
    """Asks the user's function about every operator."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def may_save(self, traits: OperatorFacts) -> bool:
        return True

    def decide(self, op: Any, args: Arguments, kwargs: Keywords, output: Any) -> CheckpointPolicy:
        context = torch_checkpoint.SelectiveCheckpointContext(is_recompute=False)
        context.op_output = output
        return self.ask(context, op, args, kwargs)

    def ask(self, context: Any, op: Any, args: Arguments, kwargs: Keywords) -> CheckpointPolicy:
        return _as_decision(self.function(context, op, *args, **kwargs))


def start_policy(policy: OpPolicy | None) -> DefaultPolicy | ListPolicy | FunctionPolicy:
    """The decisions for one forward of one layer."""
    if policy is None:
        return DefaultPolicy()
    return FunctionPolicy(policy) if callable(policy) else ListPolicy(policy)


def _as_decision(answer: object) -> CheckpointPolicy:
    if isinstance(answer, CheckpointPolicy):
        return answer
    if isinstance(answer, bool):
        return CheckpointPolicy.MUST_SAVE if answer else CheckpointPolicy.PREFER_RECOMPUTE
    if isinstance(answer, torch_checkpoint.CheckpointPolicy):
        return CheckpointPolicy.MUST_SWAP if "OFFLOAD" in answer.name else CheckpointPolicy[answer.name]
    raise HSDPError(f"op_policy must return a CheckpointPolicy or a bool, not {answer!r}.")


def _checked_operators(ops: Iterable[Any], argument: str) -> list[Any]:
    present = [op for op in ops if op is not None]
    for op in present:
        if not isinstance(op, (Operator, OperatorFamily)):
            raise HSDPError(f"{argument} takes operators such as torch.ops.aten.mm.default, not {op!r}.")
    return present
