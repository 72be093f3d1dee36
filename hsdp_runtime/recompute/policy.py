"""Decide, operator by operator, what a selective checkpoint saves."""

import enum
import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.utils import checkpoint as torch_checkpoint

from ..compat.checkpointing import Operator, OperatorFamily
from ..errors import HSDPError
from . import operators


class CheckpointPolicy(enum.Enum):
    """What becomes of an operator's output. MUST and PREFER differ only under `torch.compile`."""

    MUST_SAVE = 0
    PREFER_SAVE = 1
    MUST_RECOMPUTE = 2
    PREFER_RECOMPUTE = 3
    MUST_SWAP = 4


OpPolicy = Callable[..., Any] | Collection[Any]
Decide = Callable[..., CheckpointPolicy]

# These run a different number of times in forward and in a replay, because autograd adds `detach` calls
# and autocast caches its casts. They are therefore neither counted nor saved.
_ignored: set[Any] = {torch.ops.aten.detach, torch.ops.aten._to_copy}


def ignore_sac_ops(ops: Iterable[Any]) -> None:
    """Have every selective checkpoint run these operators uncounted and unsaved. `None` is skipped."""
    if not isinstance(ops, Iterable) or isinstance(ops, (str, OperatorFamily)):
        raise HSDPError(f"ignore_sac_ops takes a list of operators, not {ops!r}.")
    _ignored.update(_checked_operators(ops, "ignore_sac_ops"))


def is_ignored(op: Operator) -> bool:
    return op in _ignored or op.overloadpacket in _ignored or op.namespace in ("profiler", "prim")


def check_op_policy(policy: object) -> None:
    if isinstance(policy, (list, tuple, set, frozenset)):
        _checked_operators(policy, "op_policy")
    elif policy is not None and (not callable(policy) or isinstance(policy, (Operator, OperatorFamily))):
        raise HSDPError(f"op_policy must be a function or a list of operators, not {policy!r}.")


def start_policy(policy: OpPolicy | None) -> Decide:
    """The decisions for one forward of one layer."""
    if policy is None:
        return _default_policy()
    if callable(policy):
        return lambda *args, **kwargs: _as_decision(policy(*args, **kwargs))
    listed = set(policy)
    return lambda _, op, /, *args, **kwargs: _as_decision(
        op in listed or getattr(op, "overloadpacket", op) in listed
    )


def _default_policy() -> Decide:
    products = itertools.count()

    def decide(_: Any, op: Any, /, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        if not isinstance(op, Operator):
            return CheckpointPolicy.PREFER_RECOMPUTE
        if operators.is_matrix_product(op):
            # Saving every product would take nearly as much memory as no checkpoint, so save every second.
            return _as_decision(next(products) % 2 == 0)
        # topk is cheap, but may break a tie differently on replay and send tokens to other experts.
        return _as_decision(
            operators.is_attention(op) or operators.is_collective(op) or operators.is_routing(op)
        )

    return decide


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
