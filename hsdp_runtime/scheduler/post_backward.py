"""The autograd node between a unit's shards and its gathered weights."""

from itertools import compress
from typing import Any
from weakref import ref

import torch
from torch.autograd.function import BackwardCFunction

from ..compat.autograd import backward_serves_all_leaves, current_node, will_accumulate
from ..errors import HSDPError
from ..sharding.hooks import have_hooks, run_gradient_hooks, shield_hooks
from ..sharding.param import ShardedParam
from ..sharding.unit import Unit
from .backward import Backward
from .order import Call


class PostBackwardFunction(torch.autograd.Function):
    """Takes the trainable shards and returns their gathered values.

    It is made just before the unit computes, so autograd runs it just after the unit's backward, with all
    weight gradients at once, whichever way tensors entered or left the unit. It then starts the reduction
    and frees the weights. The unit's inputs and outputs need no wrapping.
    """

    @staticmethod
    def forward(
        ctx: Any,
        state: tuple[Backward, Call, list[ShardedParam], tuple[torch.Tensor, ...]],
        *shards: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        ctx.progress, ctx.call, ctx.params, weights = state
        ctx.weights = list(map(ref, weights))
        ctx.set_materialize_grads(False)
        return weights

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[None, ...]:
        call = ctx.call
        arrived = {param: grad for param, grad in zip(ctx.params, grads, strict=True) if grad is not None}
        if not backward_serves_all_leaves():
            for param, (node, _) in zip(ctx.params, ctx.next_functions, strict=True):
                if not _is_wanted(param, node):
                    arrived.pop(param, None)
        ctx.progress.begin(call)
        if have_hooks(call.unit.shards):
            for shard in call.unit.shards:
                shield_hooks(shard)
            arrived = {param: run_gradient_hooks(param.param, grad) for param, grad in arrived.items()}
        call.unit.gradients.receive(arrived)
        ctx.progress.end(call)
        return (None,) * (1 + len(grads))


def _is_wanted(param: ShardedParam, node: torch.autograd.graph.Node) -> bool:
    wanted = will_accumulate(node)
    if wanted is None:
        raise HSDPError(
            f"torch.autograd.grad cannot return the gradient of the sharded parameter '{param.name}', which "
            "exists only as an average over ranks. Use loss.backward(inputs=...) and read .grad."
        )
    return wanted


def connect(
    progress: Backward, call: Call, weights: list[torch.Tensor], throwaway: bool = False
) -> list[torch.Tensor]:
    """Give the stand-ins of trainable parameters their history, even under `no_grad`, as parameters have.

    In a `throwaway` graph, which no backward will run, it is enough that they require a gradient.
    """
    if not torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        with torch.enable_grad():
            return connect(progress, call, weights)
    unit = call.unit
    trainable = [shard.requires_grad for shard in unit.shards]
    if throwaway:
        for weight in compress(weights, trainable):
            torch.Tensor.requires_grad_(weight)
    elif any(trainable):
        state = (progress, call, list(compress(unit.params, trainable)), tuple(compress(weights, trainable)))
        PostBackwardFunction.apply(state, *compress(unit.shards, trainable))  # returns the same objects
        if call.is_replay:
            _reuse_arguments(unit, weights)
    if unit.is_parallel:
        return [param.as_parallel(weight) for param, weight in zip(unit.params, weights, strict=True)]
    return weights


def reconnect(progress: Backward, call: Call, param: ShardedParam, weight: torch.Tensor) -> None:
    """Give one stand-in its history, when its parameter is thawed while gathered."""
    with torch.enable_grad():
        PostBackwardFunction.apply((progress, call, [param], (weight,)), param.param)


def _reuse_arguments(unit: Unit, weights: list[torch.Tensor]) -> None:
    """A hand-written checkpoint takes the weights as arguments, and wants the gradients of those."""
    replaying = current_node()
    if isinstance(replaying, BackwardCFunction):
        for node, position in replaying.next_functions:
            call = getattr(node, "call", None)
            if (
                isinstance(call, Call)
                and call.unit is unit
                and (weight := node.weights[position]()) is not None
            ):
                weights[unit.params.index(node.params[position])] = weight
