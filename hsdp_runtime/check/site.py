"""Where a check runs: this rank's device, process group and meshes."""

import os
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..comm.cpu.gloo import PointToPointCommunicator
from ..comm.mesh import Topology, current_device, start_process_group
from ..errors import HSDPError
from ..host.nodes import node_names, this_node
from ..model import layout_for


def advised_shape(hosts: Sequence[str]) -> tuple[int, ...]:
    """From each rank's host, the mesh whose shard groups are whole nodes, or else one dimension."""
    sizes = [len(list(ranks)) for _, ranks in groupby(hosts)]
    are_nodes = len(sizes) == len(set(hosts)) > 1 and min(sizes) == max(sizes) > 1
    return (len(sizes), sizes[0]) if are_nodes else (len(hosts),)


class Site:
    """Starts the process group and the host link, as `hsdp()` does in a job."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.device = _claim_device()
        # The launcher or a parent process serves the store already, so rank 0 must not start another.
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        start_process_group(self.device.type)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._meshes: dict[tuple[int, ...], DeviceMesh] = {}
        everyone = Topology(self.mesh((self.size,)))
        self.channel, self.group = everyone.channel, everyone.shard
        self.hosts = node_names(self.channel.share(this_node()))
        self.advised_shape = advised_shape(self.hosts)

    def mesh(self, shape: tuple[int, ...]) -> DeviceMesh:
        """Made once, as each communicator holds device memory."""
        if shape not in self._meshes:
            names = ("replicate", "shard")[-len(shape) :]
            self._meshes[shape] = init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        return self._meshes[shape]

    def open_nodes(self) -> Topology:
        """The advised mesh, with its groups opened. Only within its nodes do gradients go by all-to-all."""
        return Topology(self.mesh(self.advised_shape))

    @cached_property
    def large_numel(self) -> int:
        """A size at which a tensor travels in place over all ranks, even in half precision."""
        numel = self.size * 1024
        while not layout_for([torch.Size([numel])], (torch.bfloat16,), self.size, self.device).large:
            numel *= 2
        return numel

    def describe(self) -> str:
        kind = self.device.type
        name = "" if kind == "cpu" else f" ({torch.get_device_module(kind).get_device_name(self.device)})"
        collectives = "point-to-point" if isinstance(self.group, PointToPointCommunicator) else "standard"
        return (
            f"device {kind}{name}, backend {dist.get_backend()}, {collectives} collectives\n"
            f"host link at {self.channel.address or 'no address, as this rank is alone'}"
        )


def _claim_device() -> torch.device:
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or found.type == "mps":
        return torch.device("cpu")
    module, index = torch.get_device_module(found.type), int(os.environ.get("LOCAL_RANK", 0))
    if index >= (count := module.device_count()):
        raise HSDPError(f"This machine has {count} {found.type} devices. Start at most one rank for each.")
    module.set_device(index)
    return current_device(found.type)
