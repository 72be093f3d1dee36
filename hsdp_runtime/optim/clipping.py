"""Gradient clipping by the norm of the whole model's gradient."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from ..comm.collectives import Communicator, Transfer
from ..comm.mesh import Topology, current_device
from ..comm.pipeline import PipelineGroup, as_process_group, device_served_by
from ..compat.optimizers import assign_grad
from ..compat.tensors import local_of, norms_of, scale_all, storage_id
from ..errors import HSDPError
from ..model import EXPERTS_REMEDY, as_parameter, find_sharded, require_final_gradients
from .loose_norms import loose_norm


@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    *,
    group: PipelineGroup | None = None,
) -> torch.Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`, and return the norm before.

    The result is a plain tensor, equal on every rank. Call this on all ranks. In a pipeline, `group` joins
    this rank to its peers in the other stages, and the norm is that of all stages together.
    """
    try:
        max_norm, order = float(max_norm), float(norm_type)
    except (TypeError, ValueError):
        order = math.nan
    if not order > 0 or not max_norm >= 0:
        raise HSDPError(
            f"clip_grad_norm_ needs norm_type > 0 and max_norm >= 0, not {norm_type!r} and {max_norm!r}."
        )
    group = group if group is None else as_process_group(group, "clip_grad_norm_")
    is_many = isinstance(parameters, Iterable) and not isinstance(parameters, torch.Tensor)
    given: list[Any] = [*parameters] if is_many else [parameters]
    for wrong in (each for each in given if not isinstance(each, torch.Tensor)):
        raise HSDPError(f"clip_grad_norm_ takes tensors, as model.parameters() gives, not {type(wrong)}.")
    params = {id(param): param for param in map(as_parameter, given)}.values()
    require_final_gradients(params, "clip_grad_norm_()")
    by_split = _group_by_split(param for param in params if param.grad is not None)
    by_split = {split: _merge_neighbours(grads) for split, grads in by_split.items()}
    topology = next((sharded.data_parallel for sharded in map(find_sharded, params) if sharded), None)
    plain = (param for param in params if not isinstance(param, DTensor))
    loose = [param for param in plain if param.requires_grad or param.grad is not None]
    counts_loose = topology is not None and topology.size > 1 and bool(loose)
    norms = [
        _norm(grads, *split, order)
        for split, grads in by_split.items()
        if split[0] is not None or not counts_loose
    ]
    norms = norms or [torch.tensor(0.0)]
    if topology is not None and counts_loose:
        norms.append(norms[0].new_full((), loose_norm(loose, topology, order)))
    total = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), order)
    _require_agreement(total, params, topology)
    if group is not None:
        total = _across_stages(total, params, group, order)
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for grads in by_split.values():
        for device in {grad.device for grad in grads}:
            scale_all([grad for grad in grads if grad.device == device], factor.to(device))
    return total


def _require_agreement(norm: torch.Tensor, params: Iterable[torch.Tensor], topology: Topology | None) -> None:
    """Nothing averages the gradient of a DTensor that is ignored, or sharded over only some ranks."""
    for param in params:
        sharded = find_sharded(param)
        ranks = sharded.wider_topology if sharded else topology if isinstance(param, DTensor) else None
        if ranks and param.requires_grad:
            norms = [value for value, _ in ranks.channel.distinct(norm.item(), "calling clip_grad_norm_()")]
            if min(norms) < max(norms) * (1 - 1e-6):
                name = f"'{sharded.name}'" if sharded else f"an ignored DTensor of shape {list(param.shape)}"
                raise HSDPError(
                    f"clip_grad_norm_ cannot find the whole model's norm: {name} is sharded over "
                    f"only some of its ranks, and the others have other gradients for it. {EXPERTS_REMEDY}"
                )
            return


def _across_stages(
    norm: torch.Tensor, params: Iterable[torch.Tensor], group: dist.ProcessGroup, order: float
) -> torch.Tensor:
    """The joint norm of all stages, from `norm`, which is that of this rank's stage."""
    meshes = {id(param.device_mesh): param.device_mesh for param in params if isinstance(param, DTensor)}
    own_stage = {dist.get_rank()}.union(*(mesh.mesh.flatten().tolist() for mesh in meshes.values()))
    # A group such as the whole job has several ranks of this stage, which must count once between them.
    repeats = len(own_stage.intersection(dist.get_process_group_ranks(group)))
    # A stage may have no gradients, so the group alone decides the message's device and dtype.
    device = device_served_by(group)
    part = norm.to(device, torch.float32 if device.type == "npu" else torch.float64) / repeats ** (1 / order)
    return _norm([part], (group,), device, order).to(norm.dtype)


Split = tuple[tuple[dist.ProcessGroup, ...] | None, torch.device]


def _group_by_split(params: Iterable[torch.Tensor]) -> dict[Split, list[torch.Tensor]]:
    """Local gradients, by the groups that they are split over and the device that those groups serve.

    Plain parameters have None for their groups.
    """
    by_split: dict[Split, list[torch.Tensor]] = {}
    splits: dict[object, Split] = {}
    for param in params:
        grad = param.grad
        assert grad is not None
        if not isinstance(grad, DTensor):
            by_split.setdefault((None, grad.device), []).append(grad)
            continue
        if isinstance(param, DTensor) and grad.placements != param.placements:
            grad = grad.redistribute(placements=param.placements)
            assign_grad(param, grad)
        mesh, key = grad.device_mesh, (id(grad.device_mesh), grad.placements)
        if key not in splits:
            groups = (
                mesh.get_group(dim) for dim, place in enumerate(grad.placements) if not place.is_replicate()
            )
            splits[key] = tuple(groups), current_device(mesh.device_type)
        by_split.setdefault(splits[key], []).append(local_of(grad))
    return by_split


def _merge_neighbours(grads: list[torch.Tensor]) -> list[torch.Tensor]:
    """Merge gradients that are adjacent in memory into one tensor.

    A unit's gradients lie end to end in one buffer. An NPU launches a kernel for every few tensors, so fewer
    tensors mean fewer launches.
    """
    merged: list[torch.Tensor] = []
    for grad in grads:
        if grad.is_sparse:
            raise HSDPError("clip_grad_norm_ cannot clip the sparse gradient of an unsharded parameter.")
        last = merged[-1] if merged else None
        if (
            last is not None
            and (storage_id(last), last.dtype) == (storage_id(grad), grad.dtype)
            and last.storage_offset() + last.numel() == grad.storage_offset()
            and last.is_contiguous()
            and grad.is_contiguous()
        ):
            merged[-1] = last.as_strided((last.numel() + grad.numel(),), (1,))
        else:
            merged.append(grad)
    return merged


def _norm(
    grads: list[torch.Tensor],
    groups: tuple[dist.ProcessGroup, ...] | None,
    device: torch.device,
    order: float,
) -> torch.Tensor:
    # NPUs cannot reduce fp64, and half precision would overflow in the sum of powers.
    has_doubles = device.type != "npu" and any(grad.dtype.to_real() == torch.float64 for grad in grads)
    dtype = torch.float64 if has_doubles else torch.float32
    parts = [norm.to(device, dtype) for norm in norms_of([grad for grad in grads if grad.numel()], order)]
    norm = (
        torch.linalg.vector_norm(torch.stack(parts), order)
        if parts
        else torch.zeros((), dtype=dtype, device=device)
    )
    if not groups:
        return norm
    is_maximum = math.isinf(order)
    # A backend's MAX reduction may drop a NaN, so a second element says whether the norm is NaN.
    message = (
        torch.stack([norm.nan_to_num(0.0, math.inf), norm.isnan().to(dtype)])
        if is_maximum
        else norm.pow(order).view(1)
    )
    for group in groups:
        Communicator(group).all_reduce(
            Transfer(), message, dist.ReduceOp.MAX if is_maximum else dist.ReduceOp.SUM
        ).wait("the gradient norm")
    return message[0].masked_fill(message[1] > 0, math.nan) if is_maximum else message[0].pow(1 / order)
