"""Gradients of loss terms that were computed on a parameter itself, outside the model.

Autograd would add them to `.grad` as they are, with no average and no regard for what is pending. Ranks may
come to them at different points of backward, so they are collected, and dealt with when it ends.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..compat.autograd import accumulation_hooks, gradient_hooks, internal
from ..params.gradients import Late
from ..params.param import ShardedParam
from ..params.pending import PendingGradient
from ..params.spec import local_part
from ..tensor.sharded import OwnTensor
from .coordinator import Lockstep
from .hooks import USED_DIRECTLY, run_accumulation_hooks, run_gradient_hooks, shield_hooks
from .reducer import Reducer
from .unit import Unit

#: Takes a gradient that autograd has for the parameter itself.
Receive = Callable[[torch.Tensor], None]


def _is_shared(late: Late) -> bool:
    """It came from sharded tensors alone, so it is equal on all ranks and needs no average."""
    return isinstance(late.grad, DTensor) and type(late.grad) is not OwnTensor


class _Probe(torch.autograd.Function):
    """Leads to a leaf's node. Unlike an operator, it makes a graph even from inside `__torch_dispatch__`."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, device="cpu")


@internal()
@torch.enable_grad()
def route_direct_gradient(param: ShardedParam, receive: Receive) -> None:
    """Call while a graph holds the parameter's node. The hook lasts as long as that node does."""
    # Keep `probe` in a variable: older torch frees its `grad_fn` together with it.
    probe = _Probe.apply(param.param)
    node: Any = probe.grad_fn.next_functions[0][0]
    shield_hooks(param.param)
    if USED_DIRECTLY not in node.metadata:
        node.metadata[USED_DIRECTLY] = True
        node.register_prehook(partial(_divert, receive))


def _divert(receive: Receive, grads: tuple[torch.Tensor | None]) -> tuple[None] | None:
    if grads[0] is None:
        return None
    receive(grads[0])
    return (None,)


@torch.no_grad()
def finish_late_gradients(units: list[Unit], reducer: Reducer, mode: Lockstep) -> bool:
    """Returns whether any of them had to be reduced."""
    found = {unit: sorted(unit.gradients.late, key=lambda each: each.param.name) for unit in units}
    shared = [(unit, each) for unit, late in found.items() for each in late if _is_shared(each)]
    for unit in units:
        unit.gradients.late = []
    if shared and not (mode.finishes_gradients and _any_rank_has_hooks([each for _, each in shared], mode)):
        found = {unit: [each for each in late if not _is_shared(each)] for unit, late in found.items()}
        for unit, each in shared:
            _add_to_shard(unit, each, reducer)
    for unit in sorted(filter(found.get, units), key=lambda unit: -unit.id):
        for each in found[unit]:
            whole = each.grad.full_tensor() if _is_shared(each) else local_part(each.grad)  # type: ignore[attr-defined]
            part = each.param.unsharded_part(whole).to(each.param.topology.device)
            if not unit.policy.is_kept_by_program and (share := _divisor_share(each.param)) != 1:
                part = part * share
            # Autograd may have given one tensor to several parameters, and a hook may write it.
            part = part.clone() if gradient_hooks(each.param.param) else part
            unit.gradients.receive({each.param: run_gradient_hooks(each.param, part, each.earlier)})
        reducer.reduce(unit)
    return any(found.values())


def _divisor_share(param: ShardedParam) -> float:
    """The parameter's divisor over the one that would give a mean.

    As on FSDP2, a term on a shard counts once whatever the divisor. Where the program keeps the unit gathered
    after forward, the term is on the gathered weight, and so each rank's own.
    """
    ranks = param.topology if param.parallel_spec is None else param.data_parallel
    return 1 if param.divisor is None else param.divisor / ranks.size


def _any_rank_has_hooks(shared: list[Late], mode: Lockstep) -> bool:
    """Hooks need whole gradients, and a hook for a log is often on one rank alone."""
    mine = any(gradient_hooks(each.param.param) for each in shared)
    return bool(mode.channel.maximum([mine], "ending a backward with a loss term on weights")[0])


def _add_to_shard(unit: Unit, late: Late, reducer: Reducer) -> None:
    param, grad, _ = late
    grad = run_gradient_hooks(param, grad)
    scale = unit.policy.grad_scale / (_divisor_share(param) if unit.policy.is_kept_by_program else 1)
    local = local_part(param.param.like(grad)).to(param.grad_dtype) * scale
    current = param.param.grad
    current.add_finished(local) if isinstance(current, PendingGradient) else param.add_to_grad(local)
    if accumulation_hooks(param.param) and unit not in reducer.pending:
        run_accumulation_hooks(param.param)
