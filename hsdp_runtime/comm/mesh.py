"""From a `DeviceMesh`, or none, to the communicators and the device that the runtime works with."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..errors import HSDPError
from . import accelerator
from .collectives import Communicator
from .cpu.gloo import PointToPointCommunicator
from .host import host_channel


class Topology:
    """This rank's place in a (replicate, shard) mesh."""

    def __init__(self, mesh: DeviceMesh) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise HSDPError(f"mesh must be a DeviceMesh or None, not {type(mesh).__name__}.")
        if mesh.ndim > 2:
            raise HSDPError(
                f"mesh has {mesh.ndim} dimensions. Pass a slice with one (shard) or two (replicate, shard), "
                "such as mesh['replicate', 'shard']."
            )
        if mesh.get_coordinate() is None:
            raise HSDPError(f"Rank {dist.get_rank()} is not in {mesh}. Call hsdp() only on the mesh's ranks.")
        if any((mesh.mesh.diff(dim=dim) < 0).any() for dim in range(mesh.ndim)):
            raise HSDPError(
                f"The ranks of the mesh {mesh.mesh.tolist()} must ascend along each dimension, since DTensor "
                "gathers in the order of ranks but saves in the order of the mesh. Sort them."
            )
        self.mesh = mesh
        self.device = current_device(mesh.device_type)
        self.accelerator = accelerator.for_device(self.device)
        groups = mesh.get_all_groups()
        self.size = mesh.size()
        ranks = mesh.mesh.flatten().tolist()
        self.first_rank: int = ranks[0]
        self.channel = host_channel(ranks, groups[-1], self.device)
        self.shard = self._fastest_communicator(groups[-1])
        self.replicate = Communicator(groups[0] if mesh.ndim == 2 else None)

    def _fastest_communicator(self, group: dist.ProcessGroup) -> Communicator:
        if group.size() == 1 or os.environ.get("HSDP_STANDARD_COLLECTIVES", "0") not in ("", "0"):
            return Communicator(group)
        if not self.accelerator.asynchronous:
            on_gloo = "gloo" in dist.get_backend_config(group)
            return PointToPointCommunicator(group, self.channel) if on_gloo else Communicator(group)
        # Between nodes, an all-to-all is slower than a reduce-scatter of twice the bytes.
        shard_groups = self.mesh.mesh.view(-1, group.size()).tolist()
        return Communicator(group, all(len({*map(self._node_of, ranks)}) == 1 for ranks in shard_groups))

    def _node_of(self, rank: int) -> object:
        # The ranks of a fake group run nowhere, so they are taken to fill nodes like this one.
        return self.channel.host_names.get(rank) or rank // self.accelerator.module.device_count()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Topology":
        memo[id(self.mesh)] = self.mesh
        return self

    def broadcast(self, tensor: torch.Tensor, what: str) -> None:
        """Give a contiguous tensor on the device the value that the mesh's first rank has."""
        self.shard.broadcast(tensor, what)
        self.replicate.broadcast(tensor, what)

    def can_reduce(self, dtype: torch.dtype) -> bool:
        return self.device.type != "npu" or self.size == 1 or dtype.to_real() != torch.float64


def current_device(device_type: str) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    return torch.device(device_type, torch.get_device_module(device_type).current_device())


def default_mesh() -> DeviceMesh:
    """One dimension over all ranks, on an NPU or GPU if there is one. Starts the process group if need be."""
    found = torch.accelerator.current_accelerator(check_available=True)
    device_type = found.type if found and found.type != "mps" else "cpu"
    if not dist.is_initialized():
        if device_type != "cpu":
            torch.get_device_module(device_type).set_device(int(os.environ.get("LOCAL_RANK", 0)))
        backend = dist.get_default_backend_for_device(device_type)
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            dist.init_process_group(backend)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    elif dist.get_backend() == "gloo":
        device_type = "cpu"
    return init_device_mesh(device_type, (dist.get_world_size(),), mesh_dim_names=("shard",))
