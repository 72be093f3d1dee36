"""The `group=` argument: this rank, and its peers in the other stages of a pipeline."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..errors import HSDPError
from .mesh import current_device

PipelineGroup = dist.ProcessGroup | DeviceMesh


def as_process_group(group: PipelineGroup, action: str) -> dist.ProcessGroup:
    if isinstance(group, DeviceMesh) and group.ndim == 1:
        return group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise HSDPError(
            f"{action} needs as its group this rank's process group across the pipeline's stages, "
            f"or a mesh with that one dimension, not {group!r}."
        )
    return group


def device_served_by(group: dist.ProcessGroup) -> torch.device:
    """Where the group's collectives take their tensors: on the accelerator, unless its backend is gloo."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return current_device("cpu" if found is None or dist.get_backend(group) == "gloo" else found.type)
