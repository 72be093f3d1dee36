"""Where a check runs: this rank's device, process group and meshes."""

import os
from functools import cached_property
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..comm.collectives import Communicator
from ..comm.cpu.gloo import PointToPointCommunicator
from ..comm.mesh import Topology, current_device
from ..errors import HSDPError
from ..model import layout_for
from .peers import is_launched, scoped


class Site:
    """Starts the process group. `name` keeps its keys apart from those of the groups before it."""

    def __init__(self, name: str, folder: Path | None) -> None:
        self.folder = folder
        self.device = _claim_device()
        store: dist.Store = dist.HashStore()
        self.rank, self.size = 0, 1
        if is_launched():
            self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        backend = dist.get_default_backend_for_device(self.device.type)
        dist.init_process_group(backend, store=scoped(store, name), rank=self.rank, world_size=self.size)
        self._meshes: dict[tuple[int, ...], DeviceMesh] = {}
        everyone = self.mesh((self.size,))
        # A device's collectives can be checked even where the host channel does not open.
        self.group = (
            Topology(everyone).shard if self.device.type == "cpu" else Communicator(everyone.get_group())
        )

    def mesh(self, shape: tuple[int, ...]) -> DeviceMesh:
        """Made once, as each communicator holds device memory."""
        if shape not in self._meshes:
            names = ("replicate", "shard")[-len(shape) :]
            self._meshes[shape] = init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        return self._meshes[shape]

    @cached_property
    def node(self) -> Topology:
        """A mesh whose shard groups are whole nodes, which is where the runtime uses an all-to-all."""
        everyone = Topology(self.mesh((self.size,)))
        nodes = len(set(everyone.channel.host_names.values()))
        divides = nodes > 1 and self.size % nodes == 0
        return Topology(self.mesh((nodes, self.size // nodes))) if divides else everyone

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
        return f"device {kind}{name}, backend {dist.get_backend()}, {collectives} collectives"


def _claim_device() -> torch.device:
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or found.type == "mps":
        return torch.device("cpu")
    module, index = torch.get_device_module(found.type), int(os.environ.get("LOCAL_RANK", 0))
    if index >= (count := module.device_count()):
        raise HSDPError(f"This machine has {count} {found.type} devices. Start at most one rank for each.")
    module.set_device(index)
    return current_device(found.type)
