"""Sharded tensors in the forms that other code knows."""

import io

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor


def as_stock(tensor):
    return DTensor.from_local(
        tensor.to_local().clone(),
        tensor.device_mesh,
        tensor.placements,
        shape=tensor.shape,
        stride=tensor.stride(),
    )


def through_a_file(value, from_rank=None):
    torch.save(value, file := io.BytesIO())
    contents = [file.getvalue()]
    if from_rank is not None:
        dist.broadcast_object_list(contents, from_rank)
    return torch.load(io.BytesIO(contents[0]))
