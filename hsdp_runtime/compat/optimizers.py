"""Optimizer hooks, gradients wider than their parameter, and the parts of Muon."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils import _foreach_utils

from . import torch_internals
from .tensors import local_of, make_dtensor, set_data, set_grad, spec_of

#: torch 2.10 added the official way to let a gradient's dtype differ from its parameter's.
HAS_GRAD_DTYPE = hasattr(torch.Tensor, "grad_dtype")

_HOOK_RUNNER = Optimizer.profile_hook_step(lambda: None).__code__


def muon_parts() -> tuple[Callable[..., torch.Tensor], Callable[..., Any]]:
    """The parts of Muon's step that depend on the whole matrix: orthogonalisation and learning rate."""
    with torch_internals("Muon"):
        from torch.optim._muon import _adjust_lr, _zeropower_via_newtonschulz
    return _zeropower_via_newtonschulz, _adjust_lr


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
        set_grad(param, grad)
    else:
        # Only the assignment checks the dtype, so the gradient borrows the parameter's data during it.
        real: torch.Tensor
        borrowed: torch.Tensor
        if isinstance(grad, DTensor):
            real, borrowed = (make_dtensor(local_of(each), spec_of(each)) for each in (grad, param))
        else:
            real, borrowed = grad.data, param.data
        set_data(grad, borrowed)
        set_grad(param, grad)
        set_data(grad, real)


def allow_in_foreach(kind: type[torch.Tensor]) -> None:
    """Optimizers and clipping choose their many-tensor kernels only for exact types that they know."""
    _optimizer_foreach_types.append(kind)
    _foreach_utils._foreach_supported_types.append(kind)
