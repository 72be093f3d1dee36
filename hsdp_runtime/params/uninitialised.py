"""Marks memory that is waiting for its values, so that a write shows whichever way it is made."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..compat.tensors import make_dtensor, spec_of

_BYTE = 0xA5  # for dtypes that have no NaN


def _has_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize > 1)


def poison(tensor: torch.Tensor) -> torch.Tensor:
    """Mark a contiguous tensor, in place."""
    if _has_nan(tensor):
        return tensor.fill_(torch.nan)
    tensor.view(-1).view(torch.uint8).fill_(_BYTE)
    return tensor


def with_values(tensor: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    """What replaces `tensor`, which is not sharded by us, when this rank's part of it is to be `local`."""
    twin = make_dtensor(local, spec_of(tensor)) if isinstance(tensor, DTensor) else local
    if isinstance(tensor, nn.Parameter):
        twin = nn.Parameter(twin, tensor.requires_grad)
        vars(twin).update(vars(tensor) | vars(twin))
    return twin


def lacks_values(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is on the meta device, or still marked."""
    if tensor.is_meta or not tensor.numel():
        return tensor.is_meta
    if _has_nan(tensor):
        return bool(tensor.isnan().any())
    return bool((tensor.reshape(-1).view(torch.uint8) == _BYTE).all())
