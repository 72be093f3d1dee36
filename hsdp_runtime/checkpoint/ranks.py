"""The ranks that hold one model, and how they exchange data and errors on the host."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ..comm.host import HostChannel, host_channel
from ..comm.mesh import current_device
from ..errors import HSDPError
from ..model import topologies_in


class ModelRanks:
    """All ranks that hold a part of the model. For a plain model, that is this process alone."""

    def __init__(self, model: nn.Module, action: str) -> None:
        if not isinstance(model, nn.Module):
            raise HSDPError(f"{action} needs an nn.Module as its model, not {type(model).__name__}.")
        self._action = action
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        self._channel, self.device = _connect(model, self._rank)
        self.global_ranks = self._channel.ranks
        self.index, self.size = self.global_ranks.index(self._rank), len(self.global_ranks)
        #: The first rank is the coordinator: it does whatever must be done only once.
        self.is_coordinator = self.index == 0
        #: Tensor-parallel peers have the same data-parallel rank.
        self.dp_rank = self._rank
        if topologies := topologies_in(model):
            peers = max((each.channel.ranks for each in topologies), key=len)
            self.dp_rank = peers.index(self._rank)

    def all_gather(self, data: Any) -> list[Any]:
        """The JSON-ready `data` of every rank, in the order of `global_ranks`."""
        try:
            return self._channel.share(data)
        except HSDPError as error:
            raise HSDPError(
                f"{self._action} failed: another rank has died, or has not made this call. "
                f"Call it on all {self.size} ranks of the model."
            ) from error

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        """Wait for all ranks at the end of the block, and raise on all of them if it failed on any."""
        cause, problem = None, None
        try:
            yield
        except Exception as error:
            cause, problem = error, _describe(error)
        for rank, reported in zip(self.global_ranks, self.all_gather(problem), strict=True):
            if reported is not None:
                where = f" on rank {rank}" if self.size > 1 else ""
                raise HSDPError(f"{self._action} failed{where}: {reported}") from cause


def _describe(error: BaseException) -> str:
    if isinstance(error, HSDPError):
        return str(error)
    if isinstance(error.__context__, OSError):  # torch hides a full disk behind an error of its own
        error = error.__context__
    return f"{type(error).__name__}: {error}"


def _connect(model: nn.Module, rank: int) -> tuple[HostChannel, torch.device]:
    tensors = [*model.parameters(), *model.buffers()]
    meshes = {id(each.device_mesh): each.device_mesh for each in tensors if isinstance(each, DTensor)}
    meshes |= {id(each.mesh): each.mesh for each in topologies_in(model)}
    if meshes:
        widest = max(meshes.values(), key=lambda mesh: mesh.size())
        ranks = widest.mesh.flatten().tolist()
        if not all(set(mesh.mesh.flatten().tolist()).issubset(ranks) for mesh in meshes.values()):
            ranks = list(range(dist.get_world_size()))  # meshes that cross each other
        device = current_device(widest.device_type)
        return host_channel(ranks, widest.get_group(widest.ndim - 1), device), device
    devices = (each.device for each in tensors if each.device.type not in ("cpu", "meta"))
    device = next(devices, torch.device("cpu"))
    if isinstance(model, DistributedDataParallel):
        group = model.process_group
        return host_channel(dist.get_process_group_ranks(group), group, device), device
    return HostChannel([rank], None), device
