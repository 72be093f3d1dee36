"""Where a check runs: this rank's device, process group and meshes."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..comm.collectives import Communicator
from ..comm.cpu.gloo import PointToPointCommunicator
from ..comm.mesh import Topology, current_device
from ..errors import HSDPError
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
