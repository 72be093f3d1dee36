"""`token_log_probs`: backward computes each chunk's logits again."""

import math
from contextlib import nullcontext
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from ..compat.autograd import next_node_number
from ..errors import HSDPError
from ..model.heads import Span, as_weight
from .chunks import Head, cut, logits_of
from .graph import sum_chunks_in_fp32
from .softmax import Softmax

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


@torch.compiler.disable
def token_log_probs(
    head: Head, hidden: Tensor, targets: Tensor, *, temperature: float = 1.0, ignore_index: int = -100
) -> Tensor:
    """The log-probability of each target under `softmax(head(hidden) / temperature)`, in fp32.

    `hidden` has the shape of `targets` and one more dimension. Nothing is shifted, and a target that equals
    `ignore_index` gets 0. `head` is a module or a function, which is given [tokens, width] a chunk at a time.
    If it is sharded, call this on all ranks, with any number of tokens. See docs/memory.md.
    """
    _check(head, hidden, targets, temperature, ignore_index)
    targets = targets.to(hidden.device, torch.int64)
    ignored, parts = targets == ignore_index, []
    with Span(hidden.dtype) as span:
        chunks, first_node = cut(hidden, targets, ignored), next_node_number()
        for chunk in chunks:
            run = partial(_run_chunk, head, Softmax(chunk.targets, temperature), [])
            is_tracked = torch.is_grad_enabled()
            parts.append(
                checkpoint(run, chunk.hidden, use_reentrant=False) if is_tracked else run(chunk.hidden)
            )
        log_probs = torch.cat(parts).view(targets.shape).masked_fill(ignored, 0)
        sum_chunks_in_fp32(log_probs, first_node)
        span.outputs.append(log_probs)
    return log_probs


def _run_chunk(head: Head, softmax: Softmax, known: list[Tensor], hidden: Tensor) -> Tensor:
    with Span(hidden.dtype):  # a replay needs one of its own
        with nullcontext() if isinstance(head, nn.Module) else _WholeWeights():
            logits = logits_of(head, hidden)
        return _LogProbs.apply(logits, softmax, known)


class _WholeWeights(TorchFunctionMode):
    """A function may have kept a sharded parameter, which each operator would gather by itself."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, as_weight, (args, kwargs or {}))
        return function(*args, **kwargs)


class _LogProbs(torch.autograd.Function):
    """It saves only the logits. `known` keeps the result, so that a replay need not compute it again."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, softmax: Softmax, known: list[Tensor]) -> Tensor:
        ctx.softmax = softmax
        ctx.save_for_backward(logits)
        if not known:
            known.append(softmax.log_probs(logits))
        return known[0].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (logits,) = ctx.saved_tensors
        if torch.is_grad_enabled():  # `create_graph=True`
            return (
                torch.autograd.grad(ctx.softmax.log_probs(logits), logits, grad, create_graph=True)[0],
                None,
                None,
            )
        return ctx.softmax.with_gradient(logits, grad)[1], None, None


def _check(head: Any, hidden: Any, targets: Any, temperature: Any, ignore_index: Any) -> None:
    if not callable(head):
        raise HSDPError(
            "token_log_probs() takes a module or a function as its head, such as model.lm_head, not a "
            f"{type(head).__name__}."
        )
    if not (isinstance(hidden, Tensor) and hidden.is_floating_point() and hidden.ndim):
        raise HSDPError(
            "token_log_probs() takes the hidden states as a floating-point tensor, such as "
            f"output.last_hidden_state, not {_describe(hidden)}."
        )
    if not (
        isinstance(targets, Tensor) and targets.dtype in _INTEGERS and targets.shape == hidden.shape[:-1]
    ):
        raise HSDPError(
            f"For hidden states of shape {list(hidden.shape)}, token_log_probs() needs integer targets of "
            f"shape {list(hidden.shape[:-1])}, not {_describe(targets)}. To predict the next token, pass "
            "hidden[:, :-1] and input_ids[:, 1:]."
        )
    is_number = isinstance(temperature, Real) and not isinstance(temperature, bool)
    if not (is_number and 0 < temperature < math.inf):
        raise HSDPError(f"temperature must be a number above 0, not {temperature!r}.")
    if type(ignore_index) is not int:
        raise HSDPError(f"ignore_index must be an integer, not {ignore_index!r}.")


def _describe(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
