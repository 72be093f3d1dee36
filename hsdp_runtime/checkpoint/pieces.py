"""Finds the slice of a tensor that this rank holds. A plain tensor counts as held by this rank alone."""

import hashlib
import zlib
from math import prod

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate

from ..compat.dcp import Piece
from ..compat.tensors import local_of, make_dtensor, make_spec, pieces_cut_first, spec_of
from ..errors import HSDPError
from ..model import cuts_of


def _shard_dim(placement: Placement) -> int | None:
    return getattr(placement, "dim", None)


def piece_of(tensor: torch.Tensor, key: str) -> Piece:
    if not isinstance(tensor, DTensor):
        return Piece(tensor.detach(), [0] * tensor.dim(), list(tensor.shape))
    mesh, placements = tensor.device_mesh, tensor.placements
    offset, size = [0] * tensor.dim(), list(tensor.shape)
    is_slice = True
    for axis, dim, _, start, stop in cuts_of(spec_of(tensor)):
        offset[dim], size[dim] = offset[dim] + start, stop - start
        later = [
            mesh.size(each) for each in range(axis + 1, mesh.ndim) if _shard_dim(placements[each]) == dim
        ]
        is_slice &= pieces_cut_first(placements[axis]) in (1, prod(later))
    local = local_of(tensor).detach()
    if not is_slice or (list(local.shape) != size and (local.numel() or prod(size))):
        raise HSDPError(
            f"'{key}' has the placements {placements}, whose local part is not a slice of the whole. "
            "Redistribute it to Shard and Replicate."
        )
    return Piece(local, offset, list(tensor.shape))


def fingerprint(piece: Piece) -> str:
    """A digest that is equal for equal pieces."""
    local, offset, shape = piece
    flat = torch.empty(local.shape, dtype=local.dtype, device="cpu").copy_(local).view(-1)
    digest = hashlib.sha256(f"{offset}{shape}{local.dtype}".encode())
    digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def is_writer(tensor: torch.Tensor, key: str) -> bool:
    """Whether this rank writes its piece. The key picks one of the replicas, so that all share the work."""
    if not isinstance(tensor, DTensor):
        return True
    mesh, key_hash = tensor.device_mesh, zlib.crc32(key.encode(errors="replace"))
    replicated = (axis for axis, placement in enumerate(tensor.placements) if placement.is_replicate())
    return all(mesh.get_local_rank(axis) == key_hash % mesh.size(axis) for axis in replicated)


def empty_on_host(shape: torch.Size, dtype: torch.dtype, like: torch.Tensor | None) -> torch.Tensor:
    """An empty host tensor on the mesh of `like`, if any: sharded alike if shapes match, else replicated."""
    if not isinstance(like, DTensor):
        return torch.empty(shape, dtype=dtype, device="cpu")
    mesh, is_sharded = like.device_mesh, shape == like.shape
    local = torch.empty(local_of(like).shape if is_sharded else shape, dtype=dtype, device="cpu")
    placements = like.placements if is_sharded else [Replicate()] * mesh.ndim
    return make_dtensor(local, make_spec(mesh, placements, shape, dtype))
