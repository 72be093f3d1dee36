"""Marks memory that is waiting for its values, so that a write shows whichever way it is made."""

import torch

_BYTE = 0xA5  # for dtypes that have no NaN


def _has_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize > 1)


def poison(tensor: torch.Tensor) -> torch.Tensor:
    """Mark a contiguous tensor, in place."""
    if _has_nan(tensor):
        return tensor.fill_(torch.nan)
    tensor.view(-1).view(torch.uint8).fill_(_BYTE)
    return tensor


def lacks_values(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is on the meta device, or still marked."""
    if tensor.is_meta or not tensor.numel():
        return tensor.is_meta
    if _has_nan(tensor):
        return bool(tensor.isnan().any())
    return bool((tensor.reshape(-1).view(torch.uint8) == _BYTE).all())
