"""The sum of the tokens' log-probabilities, with each chunk's logits computed only once.

Every token has the same share in a sum, so forward already knows the gradients up to one factor. It works
them out while it has a chunk's logits, and backward only scales them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import set_multithreading_enabled
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from ..compat.autograd import gradient_hooks, next_node_number
from ..errors import HSDPError
from ..model import local_part
from ..model.heads import Span
from .chunks import Head, cut, logits_of
from .graph import ChunkSum, edges_below, is_outside
from .log_probs import token_log_probs
from .softmax import Softmax, tiles, widened


def summed_log_probs(
    head: Head, weights: Callable[[], Any], hidden: Tensor, targets: Tensor, ignore_index: int
) -> Tensor:
    """`token_log_probs(...).sum()`. `weights()` yields the tensors that the head is expected to train."""
    with Span(hidden.dtype) as span:
        total = _with_early_gradients(head, weights, hidden, targets, targets == ignore_index)
        if total is None:
            total = token_log_probs(head, hidden, targets, ignore_index=ignore_index).sum()
        span.outputs.append(total)
    return total


def _with_early_gradients(
    head: Head, weights: Callable[[], Any], hidden: Tensor, targets: Tensor, ignored: Tensor
) -> Tensor | None:
    """None if the gradients have to wait for backward: the head trains some other tensor too, or a weight
    has a hook, which would run for each chunk and then again.
    """
    chunks = cut(hidden.detach(), targets, ignored)
    counted = ignored.logical_not().reshape(-1, 1)
    shares = counted.split([len(chunk.targets) for chunk in chunks])
    of_hidden = hidden.new_empty((len(counted), hidden.shape[-1])) if hidden.requires_grad else None
    trained: list[Tensor] = []
    values, start = list[Tensor](), 0
    for chunk, share in zip(chunks, shares, strict=True):
        rows, first_node = chunk.hidden.requires_grad_(), next_node_number()
        # The hooks around us would take this chunk's backward for the model's.
        with saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            logits = logits_of(head, rows)
        if not values:
            trained = [weight for weight in weights() if weight.requires_grad]
            sums, totals = [ChunkSum(len(chunks)) for _ in trained], []
        if any(map(gradient_hooks, trained)) or not _depends_only_on([rows, *trained], logits, first_node):
            return None
        with torch.no_grad():
            value, gradient = Softmax(chunk.targets).with_gradient(logits, share.to(widened(logits.dtype)))
        values.append(value)
        root = get_gradient_edge(logits)
        del logits
        # The device's own thread would let go of the gradients some time after it has returned them.
        with torch.autocast(hidden.device.type, enabled=False), set_multithreading_enabled(False):
            of_rows, *parts = torch.autograd.grad(root, [rows, *trained], gradient, allow_unused=True)
        del gradient
        if of_hidden is not None:
            of_hidden[start : start + len(rows)] = of_rows
        start += len(rows)
        totals = [each.add(part) for each, part in zip(sums, parts, strict=True)]
        del parts
    total = torch.cat(values).where(counted, 0).sum()
    gradients = [of_hidden if of_hidden is None else of_hidden.view(hidden.shape), *totals]
    return _KnownGradients.apply((total, counted.any(), gradients), hidden, *trained)


def _depends_only_on(inputs: list[Tensor], output: Tensor, first_node: int) -> bool:
    ends = {(edge.node, edge.output_nr) for edge in map(get_gradient_edge, inputs)}
    edges = (edge for _, edge in edges_below(output, first_node, ends))
    return output.requires_grad and not any(
        is_outside(edge[0], first_node) for edge in edges if edge not in ends
    )


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, known: tuple[Tensor, Tensor, list[Any]], *inputs: Tensor) -> Tensor:
        total, has_targets, gradients = known
        ctx.save_for_backward(has_targets, *gradients)
        return total.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise HSDPError(
                "With chunk_loss, the loss cannot be differentiated twice. For create_graph=True, compute it "
                "with token_log_probs(), or turn chunk_loss off."
            )
        has_targets, *gradients = ctx.saved_tensors
        # A mean over no targets makes the factor infinite, and its gradients are zero all the same.
        factor = factor.where(has_targets, 0)
        return None, *(each if each is None else _scaled(each, factor) for each in gradients)


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    result = torch.empty_like(gradient, memory_format=torch.contiguous_format)
    for tile, out in tiles(local_part(gradient).reshape(-1), local_part(result).view(-1)):
        # A factor with no dimensions would first be rounded to the gradient's dtype.
        torch.mul(tile, factor.view(1), out=out)
    return result
