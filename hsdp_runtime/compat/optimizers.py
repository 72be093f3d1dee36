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
    """`optimizer.step`, less the wrapper that runs everyone's step hooks."""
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
    else:  # only the assignment checks the dtype, so the gradient poses as the parameter meanwhile
        real: torch.Tensor
        disguise: torch.Tensor
        if isinstance(grad, DTensor):
            real, disguise = (make_dtensor(local_of(each), spec_of(each)) for each in (grad, param))
        else:
            real, disguise = grad.data, param.data
        grad.data = disguise
        param.grad = grad
        grad.data = real


def after_unscaling_dtensors(then: Callable[[list[torch.Tensor], torch.Tensor], None]) -> None:
    """Have `GradScaler` unscale local tensors and call `then(gradients, overflow_flag)`, and nothing else."""

    def handle(op_call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        grads, flag, *rest = args
        op_call([local_of(grad) if isinstance(grad, DTensor) else grad for grad in grads], flag, *rest)
        then(grads, flag)

    DTensor._op_dispatcher._custom_op_handlers[_UNSCALE] = handle
