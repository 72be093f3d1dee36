"""How a DTensor's local tensor relates to the whole: which part it is, gathering, and local views."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import Placement, Replicate

from ..comm.collectives import Communicator, Transfer
from ..comm.mesh import current_device
from ..compat.tensors import Spec, make_spec, pieces_cut_first, shard_within


def shard_range(length: int, ranks: int, rank: int) -> tuple[int, int]:
    """The indices along a dimension that `rank` owns, as `Shard` deals them out."""
    step = -(-length // ranks)
    return min(rank * step, length), min((rank + 1) * step, length)


class Cut(NamedTuple):
    """One mesh dimension splits `length` indices of a tensor's dimension. This rank has `start` to `stop`."""

    axis: int
    dim: int
    length: int
    start: int
    stop: int


def cuts_of(spec: Spec) -> list[Cut]:
    """In the order in which they are made. Tensor parallelism cuts first, though its axis comes last."""
    mesh, sizes, cuts = spec.mesh, list(spec.shape), []
    for axis in sorted(range(mesh.ndim), key=lambda axis: pieces_cut_first(spec.placements[axis])):
        dim = getattr(spec.placements[axis], "dim", None)
        if dim is not None:
            start, stop = shard_range(sizes[dim], mesh.size(axis), mesh.get_local_rank(axis))
            cuts.append(Cut(axis, dim, sizes[dim], start, stop))
            sizes[dim] = stop - start
    return cuts


def is_split(spec: Spec) -> bool:
    return not all(placement.is_replicate() for placement in spec.placements)


def are_alike(first: Spec, second: Spec) -> bool:
    """Whether the local tensors cover the same elements."""
    return first is second or (
        first.shape == second.shape and first.placements == second.placements and first.mesh == second.mesh
    )


def replicated_spec(like: Spec, tensor: Tensor) -> Spec:
    return make_spec(like.mesh, [Replicate()] * like.mesh.ndim, tensor.shape, tensor.dtype, tensor.stride())


def part_of(whole: Tensor, spec: Spec) -> Tensor:
    """A view of the elements that this rank holds."""
    for cut in cuts_of(spec):
        whole = whole.narrow(cut.dim, cut.start, cut.stop - cut.start)
    return whole


def box_of(spec: Spec) -> tuple[slice, ...]:
    """The indices along each dimension that this rank holds."""
    box = [slice(0, size) for size in spec.shape]
    for cut in cuts_of(spec):
        box[cut.dim] = slice(box[cut.dim].start + cut.start, box[cut.dim].start + cut.stop)
    return tuple(box)


def stack_over(axis: int, local: Tensor, spec: Spec) -> Tensor:
    """The local tensors of the ranks along a mesh dimension, which have one shape. A collective."""
    ranks = Communicator(spec.mesh.get_group(axis))
    # The group may not serve host memory, where offloaded shards are.
    mine = local.to(current_device(spec.mesh.device_type)).contiguous()
    everyones = mine.new_empty(ranks.size, *local.shape)
    if local.numel():
        ranks.all_gather(transfer := Transfer(), [everyones.view(-1)], [mine.view(-1)])
        transfer.wait("the shards of a parameter or gradient that is read whole")
    return everyones.to(local.device)


def gather(local: Tensor, spec: Spec) -> Tensor:
    """The whole tensor. A collective."""
    for cut in reversed(cuts_of(spec)):
        rows = local.movedim(cut.dim, 0)
        missing = -(-cut.length // spec.mesh.size(cut.axis)) - len(rows)
        padded = torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])]) if missing else rows
        local = stack_over(cut.axis, padded, spec).flatten(0, 1)[: cut.length].movedim(0, cut.dim)
    return local


def match_replicas(local: Tensor, spec: Spec) -> None:
    """Give all ranks that hold the same elements the first one's values. A collective."""
    for axis, placement in enumerate(spec.placements):
        if placement.is_replicate() and spec.mesh.size(axis) > 1:
            message = local.to(current_device(spec.mesh.device_type), copy=True).contiguous()
            Communicator(spec.mesh.get_group(axis)).broadcast(message, "the first replica's random numbers")
            local.copy_(message)


def moved(spec: Spec, new_dim: Callable[[int], int]) -> list[Placement]:
    """The placements of a result in which each dimension that is cut has its `new_dim`."""
    placements = list(spec.placements)
    for cut in cuts_of(spec):
        placements[cut.axis] = shard_within(pieces_cut_first(placements[cut.axis]), new_dim(cut.dim))
    return placements


def local_view(local: Tensor, spec: Spec, view: Tensor) -> tuple[Tensor, Spec] | None:
    """This rank's part of a view of the whole, if one of the view's dimensions still runs along the cut.

    `view` has no data. Its offset counts from the first element of the tensor that it was taken from.
    """
    cuts = cuts_of(spec)
    if len({cut.dim for cut in cuts}) != 1 or view.dtype is not local.dtype or not view.numel():
        return None
    (_, cut_dim, rows, _, _), sizes, strides = cuts[0], list(view.shape), view.stride()
    step, divides = spec.stride[cut_dim], rows % prod(spec.mesh.size(cut.axis) for cut in cuts) == 0
    reach = int(view.storage_offset()) + sum(
        (n - 1) * stride for n, stride in zip(sizes, strides, strict=True)
    )
    for dim, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        per_row, rest = divmod(size, rows)
        follows_cut = not rest and per_row * stride == step and (per_row == 1 or divides)
        if follows_cut and reach - (rows - 1) * step < step:
            sizes[dim] = local.shape[cut_dim] * per_row
            placements = moved(spec, {cut_dim: dim}.__getitem__)
            part = local.as_strided(sizes, strides, local.storage_offset() + view.storage_offset())
            return part, make_spec(spec.mesh, placements, view.shape, view.dtype, strides)
    return None
