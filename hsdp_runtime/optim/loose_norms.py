"""The gradient norm of plain parameters that are clipped together with a sharded model.

Nothing says whether such a parameter is one tensor with a copy on each rank, or each rank's own, as an expert
is. So the ranks compare them: copies count once, and different tensors all count.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from ..comm.mesh import Topology
from ..errors import HSDPError
from ..model import EXPERTS_REMEDY, is_marked_for_ddp

#: Copies may differ by this much, since not every device adds up in a fixed order.
_TOLERANCE = 1e-5


class _Summary(NamedTuple):
    """What a rank tells the others of one parameter."""

    norm_of_values: float
    norm_of_shifted_values: float
    norm_of_gradient: float


def loose_norm(params: Sequence[torch.Tensor], topology: Topology, order: float) -> float:
    """It is equal on all ranks of `topology`. The host has to wait for the device."""
    found: dict[int, list[_Summary]] = defaultdict(list)
    mine = [(index, _summary(param, order)) for index, param in enumerate(params) if param.grad is not None]
    for summaries, _ in topology.channel.distinct(mine, "calling clip_grad_norm_()"):
        for index, summary in summaries:
            found[index].append(_Summary(*summary))
    norms = [each.norm_of_gradient for summaries in found.values() for each in summaries]
    if all(map(math.isfinite, norms)):  # otherwise the step is skipped, and nothing need be told apart
        norms = [norm for index in sorted(found) for norm in _distinct_norms(found[index], params, index)]
    return torch.linalg.vector_norm(
        torch.tensor([0.0, *norms], dtype=torch.float64, device="cpu"), order
    ).item()


def _summary(param: torch.Tensor, order: float) -> list[float]:
    assert param.grad is not None
    if param.grad.is_sparse:
        raise HSDPError("clip_grad_norm_ cannot clip the sparse gradient of an unsharded parameter.")
    dtype = torch.promote_types(param.dtype, torch.float32)
    parts = (param, 2), (param.flatten()[::2] + 1, 2), (param.grad, order)
    return torch.stack([torch.linalg.vector_norm(*part, dtype=dtype) for part in parts]).tolist()


def _distinct_norms(summaries: list[_Summary], params: Sequence[torch.Tensor], index: int) -> list[float]:
    summaries.sort()
    norms = [summaries[0].norm_of_gradient]
    for earlier, later in pairwise(summaries):
        *same_values, same_gradient = (
            math.isclose(*pair, rel_tol=_TOLERANCE) for pair in zip(earlier, later, strict=True)
        )
        if all(same_values) and same_gradient:
            continue
        if all(same_values) and index < len(params) and not is_marked_for_ddp(params[index]):
            raise HSDPError(
                f"clip_grad_norm_ was given a parameter of shape {list(params[index].shape)} that hsdp() "
                "does not manage. It is equal on the ranks, but its gradient is not, so the copies would "
                "drift apart. Make it a part of the model, or all-reduce its gradient first. "
                + EXPERTS_REMEDY
            )
        norms.append(later.norm_of_gradient)
    return norms
