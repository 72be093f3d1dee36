"""Gradients of loss terms that were computed on a parameter itself, outside the model.

Autograd would add them to `.grad` as they are, with no average and no regard for what is pending. Ranks may
come to them at different points of backward, so they are collected, and dealt with when it ends.
"""

from functools import partial
from itertools import groupby
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch.distributed.tensor import DTensor

from ..compat.autograd import accumulation_hooks, current_node, gradient_hooks, internal
from ..params.param import ShardedParam, local_part
from ..params.pending import PendingGradient
from ..tensor.sharded import OwnTensor
from .coordinator import Lockstep
from .hooks import (
    USED_DIRECTLY,
    Hooked,
    run_accumulation_hooks,
    run_gradient_hooks,
    shield_hooks,
    take_hooked,
)
from .reducer import Reducer
from .residency import Unit


class DirectGradient(NamedTuple):
    unit: Unit
    param: ShardedParam
    grad: torch.Tensor
    earlier: Hooked | None

    @property
    def is_shared(self) -> bool:
        """It came from sharded tensors alone, so it is equal on all ranks and needs no average."""
        return isinstance(self.grad, DTensor) and type(self.grad) is not OwnTensor


class _Probe(torch.autograd.Function):
    """Leads to a leaf's node. Unlike an operator, it makes a graph even from inside `__torch_dispatch__`."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, device="cpu")


@internal()
@torch.enable_grad()
def route_direct_gradient(param: ShardedParam) -> None:
    """Call while a graph holds the parameter's node. The hook lasts as long as that node does."""
    # Keep `probe` in a variable: older torch frees its `grad_fn` together with it.
    probe = _Probe.apply(param.param)
    node: Any = probe.grad_fn.next_functions[0][0]
    shield_hooks(param.param)
    if USED_DIRECTLY not in node.metadata:
        node.metadata[USED_DIRECTLY] = True
        node.register_prehook(partial(_receive, ref(param)))


def _receive(link: ref[ShardedParam], grads: tuple[Any]) -> tuple[None] | None:
    param, (grad,), earlier = link(), grads, take_hooked(current_node())
    if param is None or grad is None or (scheduler := param.scheduler()) is None:
        return None
    param.grad_had_history |= grad.requires_grad
    scheduler.runtime.backward.receive_directly(DirectGradient(scheduler.unit, param, grad.detach(), earlier))
    return (None,)


@torch.no_grad()
def finish_direct_gradients(
    direct: list[DirectGradient], reducer: Reducer, mode: Lockstep, sync: bool
) -> bool:
    """Returns whether any of them had to be reduced."""
    direct = sorted(direct, key=lambda each: (-each.unit.id, each.param.name))
    shared = [each for each in direct if each.is_shared]
    if shared and not (mode.finishes_gradients and _any_rank_has_hooks(shared, mode)):
        direct = [each for each in direct if not each.is_shared]
        for each in shared:
            _add_to_shard(each, reducer)
    for unit, its_own in groupby(direct, lambda each: each.unit):
        for each in its_own:
            whole = each.grad.full_tensor() if each.is_shared else local_part(each.grad)  # type: ignore[attr-defined]
            part = each.param.unsharded_part(whole).to(each.param.topology.device)
            # Autograd may have given one tensor to several parameters, and a hook may write it.
            part = part.clone() if gradient_hooks(each.param.param) else part
            reducer.receive(unit, {each.param: run_gradient_hooks(each.param, part, each.earlier)})
        reducer.reduce(unit, sync)
    return bool(direct)


def _any_rank_has_hooks(shared: list[DirectGradient], mode: Lockstep) -> bool:
    """Hooks need whole gradients, and a hook for a log is often on one rank alone."""
    mine = any(gradient_hooks(each.param.param) for each in shared)
    return bool(mode.channel.maximum([mine], "ending a backward with a loss term on weights")[0])


def _add_to_shard(direct: DirectGradient, reducer: Reducer) -> None:
    unit, param, grad, _ = direct
    grad = run_gradient_hooks(param, grad)
    local = local_part(param.param.like(grad)).to(param.grad_dtype) * unit.options.grad_scale
    current = param.param.grad
    current.add_finished(local) if isinstance(current, PendingGradient) else param.add_to_grad(local)
    if accumulation_hooks(param.param) and unit not in reducer.pending:
        run_accumulation_hooks(param.param)
