"""Optimizer hooks, gradients wider than their parameter, and `GradScaler`'s check on DTensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .tensors import local_of, make_dtensor, spec_of

#: torch 2.10 added the official way to let a gradient's dtype differ from its parameter's.
HAS_GRAD_DTYPE = hasattr(torch.Tensor, "grad_dtype")

_HOOK_RUNNER = Optimizer.profile_hook_step(lambda: None).__code__
_UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default


def step_without_hooks(optimizer: Optimizer) -> Callable[..., Any]:
    """`optimizer.step` without the wrapper that runs the step hooks."""
    step: Any = type(optimizer).step
    return partial(step.__wrapped__ if getattr(step, "__code__", None) is _HOOK_RUNNER else step, optimizer)


def run_load_pre_hooks(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    for hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        result = hook(optimizer, state_dict)
        state_dict = state_dict if result is None else result
    return state_dict


def run_load_post_hooks(optimizer: Optimizer) -> None:
    for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
        hook(optimizer)


def allow_wide_grad(param: Any) -> None:
    if HAS_GRAD_DTYPE:
        param.grad_dtype = None


def assign_grad(param: Any, grad: torch.Tensor | None) -> None:
    """`param.grad = grad` in any dtype, after `allow_wide_grad`."""
    if HAS_GRAD_DTYPE or grad is None or grad.dtype == param.dtype:
        param.grad = grad
    else:
        # Only the assignment checks the dtype, so the gradient borrows the parameter's data during it.
        real: torch.Tensor
        borrowed: torch.Tensor
        if isinstance(grad, DTensor):
            real, borrowed = (make_dtensor(local_of(each), spec_of(each)) for each in (grad, param))
        else:
            real, borrowed = grad.data, param.data
        grad.data = borrowed
        param.grad = grad
        grad.data = real


def after_unscaling_dtensors(then: Callable[[list[torch.Tensor], torch.Tensor], None]) -> None:
    """Replace how `GradScaler` unscales DTensors: unscale the local tensors, then call `then`.

    `then` gets the gradients and the overflow flag. It does any communication that is needed.
    """

    def handle(op_call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        grads, flag, *rest = args
        op_call([local_of(grad) if isinstance(grad, DTensor) else grad for grad in grads], flag, *rest)
        then(grads, flag)

    DTensor._op_dispatcher._custom_op_handlers[_UNSCALE] = handle
