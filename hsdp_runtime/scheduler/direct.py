"""Gradients of loss terms that were computed on a parameter itself, outside the model.

Autograd would add them to `.grad` as they are, with no average and no regard for what is pending.
"""

from functools import partial
from typing import Any
from weakref import ref

import torch
from torch.distributed.tensor import DTensor

from ..params.param import ShardedParam, local_part
from ..params.pending import PendingGradient
from ..params.tensor import OwnTensor

_ROUTED = "hsdp_runtime.routed"


class _Probe(torch.autograd.Function):
    """Leads to a leaf's node. Unlike an operator, it makes a graph even from inside `__torch_dispatch__`."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, device="cpu")


def route_direct_gradient(param: ShardedParam) -> None:
    """Call while a graph holds the parameter's node. The hook lasts as long as that node does."""
    probe = _Probe.apply(param.param)  # in older releases of torch, its node is gone as soon as it is
    node: Any = probe.grad_fn.next_functions[0][0]
    if _ROUTED not in node.metadata:
        node.metadata[_ROUTED] = True
        node.register_prehook(partial(_receive, ref(param)))


def _receive(link: ref[ShardedParam], grads: tuple[Any]) -> tuple[None] | None:
    param, (grad,) = link(), grads
    if param is None or grad is None or (scheduler := param.scheduler()) is None:
        return None
    if not isinstance(grad, DTensor) or type(grad) is OwnTensor:
        scheduler.runtime.backward.receive_directly(scheduler.unit, param, local_part(grad))
        return (None,)
    # It came from sharded tensors alone, so it is equal on all ranks and needs no average.
    scheduler.runtime.reducer.notice_zero_grad()
    param.grad_had_history |= grad.requires_grad
    local = local_part(param.param.like(grad)).to(param.grad_dtype) * scheduler.unit.options.grad_scale
    current = param.param.grad
    current.add_finished(local) if isinstance(current, PendingGradient) else param.add_to_grad(local)
    return (None,)
