"""fp32 main copies of half-precision parameters, and their fp32 gradients.

The fp32 gradient is the parameter's `.grad` itself, so whatever reads, scales or clears gradients works.
"""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..compat.autograd import accumulation_hooks
from ..compat.optimizers import allow_wide_grad, assign_grad
from ..compat.tensors import make_dtensor, make_spec, spec_of
from ..model import ShardedTensor, find_sharded, local_part

HALF = (torch.bfloat16, torch.float16)


def laid_out_like(param: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    """`local` as this rank's part of a tensor with the layout of `param`."""
    if not isinstance(param, DTensor):
        return local
    spec = spec_of(param)
    if local.dtype != param.dtype:
        spec = make_spec(spec.mesh, spec.placements, spec.shape, local.dtype)
    if isinstance(param, ShardedTensor):
        return ShardedTensor.wrap(local, spec, param.origin.derived)
    return make_dtensor(local, spec)


def layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A value that is equal for two tensors when their local parts cover the same elements."""
    split = (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None
    return tensor.shape, local_part(tensor).shape, split


def main_copy_of(param: torch.Tensor) -> torch.Tensor:
    """A new fp32 copy of `param`, or the one that an earlier optimizer left, which is more precise."""
    main = getattr(param, "main_param", None)
    if main is not None and layout_of(main) == layout_of(param) and main.device == param.device:
        return main
    return laid_out_like(param, local_part(param).detach().float())


def apply_weight_edits(main: torch.Tensor, weights: torch.Tensor) -> None:
    """Copy into `main` the elements of `weights` that were edited since the last step.

    Version counters miss some writes, so an element counts as edited when `main` does not round to it.
    """
    torch.where(main.to(weights.dtype) == weights, main, weights, out=main)


def attach(param: Any, main: torch.Tensor) -> None:
    param.main_param = main
    allow_wide_grad(param)
    sharded = find_sharded(param)
    if sharded:
        sharded.keep_gradients_in(main.dtype)
        sharded.set_grad(param.grad)
    if _widen not in (accumulation_hooks(param) or {}).values():
        # A frozen parameter refuses hooks, but needs this one if it is unfrozen later.
        trainable = param.requires_grad
        param.requires_grad_().register_post_accumulate_grad_hook(_widen)
        param.requires_grad_(trainable)
    _widen(param)


def detach(param: Any) -> None:
    """Undo `attach`, if an earlier optimizer did that."""
    if vars(param).pop("main_param", None) is not None:
        vars(param).pop("main_grad", None)
        if sharded := find_sharded(param):
            sharded.keep_gradients_in(param.dtype)


def sync_main_grad(param: Any) -> None:
    """Make `main_grad` follow `.grad` after that was dropped or replaced."""
    if "main_grad" in vars(param):
        param.main_grad = param.grad


def _widen(param: Any) -> None:
    """Cast a gradient that autograd accumulated to fp32, so that later ones are added to it in fp32."""
    if "main_param" in vars(param) and param.grad is not None and param.grad.dtype in HALF:
        assign_grad(param, param.grad.detach().float())
        sync_main_grad(param)
