"""How a parameter is cut: along which dimension, and with which DTensor placements."""

from math import prod

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from ..compat import tensors
from ..routes.layout import shard_dim
from .encoding import has_hooks


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank has of a tensor before we shard it: less than all under tensor or expert parallelism."""
    return tensors.local_of(tensor) if isinstance(tensor, DTensor) else tensor


def sharded_spec(
    original: torch.Tensor, mesh: DeviceMesh, over_replicas: bool = False, dim: int | None = None
) -> tensors.Spec:
    """Tensor parallelism cuts first, then the shard dimension, and with `over_replicas` the replicas last."""
    placements: list[Placement] = [Replicate()] * mesh.ndim
    dim, pieces = dim_for(original, mesh.shape[-1]) if dim is None else dim, 1
    if isinstance(original, DTensor):
        sizes = zip(original.device_mesh.shape, original.placements, strict=True)
        pieces = prod(size for size, place in sizes if place.is_shard(dim))
    if original.dim():
        placements[-1] = tensors.shard_within(pieces, dim)
    if over_replicas:
        placements[0] = tensors.shard_within(pieces * mesh.shape[-1], dim)
    if isinstance(original, DTensor):
        placements.extend(original.placements)
        mesh = tensors.join_meshes(mesh, original.device_mesh)
    return tensors.make_spec(mesh, placements, original.shape, original.dtype)


def dim_for(original: torch.Tensor, ranks: int) -> int:
    if has_hooks(local_part(original)):  # they expect to be given rows
        return 0
    if not isinstance(original, DTensor):
        return shard_dim(original.shape, ranks)
    # All ranks must choose alike, so this goes by the first rank's part, which is the largest.
    shape, taken = list(original.shape), set()
    for pieces, place in zip(original.device_mesh.shape, original.placements, strict=True):
        if (dim := getattr(place, "dim", None)) is not None:
            shape[dim] = -(-shape[dim] // pieces)
            taken.add(dim)
    return shard_dim(torch.Size(shape), ranks, taken)
