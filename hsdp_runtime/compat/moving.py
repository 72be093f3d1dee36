"""Gives a tensor memory on another device. It stays the same object, so all who hold it follow."""

import torch
from torch.distributed.tensor import DTensor

from .tensors import repoint, spec_of


def point_at(tensor: torch.Tensor, local: torch.Tensor) -> None:
    """`local` becomes the data of a leaf, or the local tensor of a DTensor. Hooks stay, but not `.grad`."""
    if isinstance(tensor, DTensor):
        repoint(tensor, local, spec_of(tensor))
        return
    # `.data` cannot move a tensor to every kind of device.
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    twin = local.detach().requires_grad_(tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, twin)
    tensor._backward_hooks, tensor._post_accumulate_grad_hooks = hooks
    if hasattr(local, "__tensor_flatten__"):
        vars(tensor).update(vars(twin))  # a subclass keeps its inner tensors there
