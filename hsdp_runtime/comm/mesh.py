"""From a `DeviceMesh`, or none, to the communicators and the device that the runtime works with."""

import os
import secrets
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..compat.distributed import adopt_job_timeout, launchers_store
from ..compat.tensors import Spec
from ..errors import HSDPError
from ..host import address
from ..host.channel import HostChannel, host_channel
from ..host.tree import connect
from . import accelerator
from .collectives import Communicator, Transfer, channels_of_groups
from .cpu.gloo import PointToPointCommunicator
from .hazards import name_hazards, restartable_groups

#: By device type, about what a group's first all-to-all takes on each device, outside torch's allocator.
ALL_TO_ALL_BYTES = {"cuda": 3 * 10**9}
#: For each process group, the kinds of collective whose links have been built.
_opened: WeakKeyDictionary[dist.ProcessGroup, set[str]] = WeakKeyDictionary()


class Topology:
    """This rank's place in a (replicate, shard) mesh."""

    def __init__(self, mesh: DeviceMesh, channel: HostChannel | None = None) -> None:
        """A mesh for some of a model's parameters, such as its experts, uses the model's `channel`."""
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
        name_hazards(mesh)
        self.mesh = mesh
        #: Parameters that are laid out alike share one spec, from which each step makes their gradients.
        self.specs: dict[Spec, Spec] = {}
        self.device = current_device(mesh.device_type)
        self.accelerator = accelerator.for_device(self.device)
        groups = mesh.get_all_groups()
        self.size = mesh.size()
        ranks = mesh.mesh.flatten().tolist()
        self.first_rank: int = ranks[0]
        self.channel = channel or host_channel(ranks, groups[-1], self.device)
        new = [group for group in groups if group not in channels_of_groups]
        channels_of_groups.update(dict.fromkeys(groups, self.channel))
        for group in new:
            if group.size() > 1 and dist.get_backend(group) != "fake":
                adopt_job_timeout(group, self.device)
        self.shard = self._fastest_communicator(groups[-1])
        self.replicate = Communicator(groups[0] if mesh.ndim == 2 else None)
        if self.accelerator.asynchronous:
            self._open_communicators()

    def _open_communicators(self) -> None:
        """HCCL connects at a group's first collective of each kind, and waits two minutes for a late rank."""
        # This exchange also makes all ranks begin at the same time.
        if len(self.channel.distinct(standard_collectives_only(self.device.type))) > 1:
            raise HSDPError("HSDP_STANDARD_COLLECTIVES differs between the ranks. Set it alike on all hosts.")
        for ranks in (self.replicate, self.shard):
            if ranks.size > 1 and dist.get_backend(ranks.process_group) != "fake":
                open_links(ranks, self.device)

    def _fastest_communicator(self, group: dist.ProcessGroup) -> Communicator:
        if group.size() == 1 or standard_collectives_only(self.device.type):
            return Communicator(group)
        if not self.accelerator.asynchronous:
            on_gloo = "gloo" in dist.get_backend_config(group)
            return PointToPointCommunicator(group) if on_gloo else Communicator(group)
        # Between nodes, an all-to-all is slower than a reduce-scatter of twice the bytes.
        return Communicator(group, not self.spans_nodes)

    @property
    def spans_nodes(self) -> bool:
        """Whether some shard group has ranks on several machines."""
        shard_groups = self.mesh.mesh.view(-1, self.mesh.shape[-1]).tolist()
        return any(len({*map(self._node_of, ranks)}) > 1 for ranks in shard_groups)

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


def open_links(ranks: Communicator, device: torch.device) -> None:
    """Issue a small collective of each kind that these ranks may use, and that they have not used yet."""
    what, opened = "the communicators to open", _opened.setdefault(ranks.process_group, set())
    shard, whole, other = (
        torch.zeros(128 * rows, dtype=torch.float32, device=device) for rows in (1, ranks.size, ranks.size)
    )
    transfer = Transfer()
    kinds: dict[str, Callable[[], object]] = {
        "all-reduce": lambda: ranks.all_reduce(transfer, shard),
        "broadcast": lambda: ranks.broadcast(shard, what),
        "all-gather": lambda: ranks.all_gather(transfer, [whole], [shard]),
        "reduce-scatter": lambda: ranks.reduce_scatter(transfer, [shard], [whole]),
    }
    if ranks.widens:
        kinds["all-to-all"] = lambda: ranks.all_to_all(transfer, other, whole)
    for kind, issue in kinds.items():
        if kind not in opened:
            issue()
            transfer.wait(what)
            opened.add(kind)


def standard_collectives_only(device_type: str) -> bool:
    """Whether the all-to-all and point-to-point sends are ruled out, as by default where they cost memory."""
    setting = os.environ.get("HSDP_STANDARD_COLLECTIVES", "").strip()
    return setting != "0" if setting else device_type in ALL_TO_ALL_BYTES


def current_device(device_type: str) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    return torch.device(device_type, torch.get_device_module(device_type).current_device())


def default_mesh() -> DeviceMesh:
    """One dimension over all ranks, on an NPU or GPU if there is one. Starts the process group if need be."""
    if not dist.is_initialized():
        start_process_group()
    device_type = "cpu" if dist.get_backend() == "gloo" else _available_device_type()
    return init_device_mesh(device_type, (dist.get_world_size(),), mesh_dim_names=("shard",))


def _available_device_type() -> str:
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found and found.type != "mps" else "cpu"


def start_process_group(device_type: str | None = None, timeout: timedelta | None = None) -> None:
    """From a launcher's environment variables, or for this process alone if there are none."""
    device_type = device_type or _available_device_type()
    if device_type != "cpu":
        torch.get_device_module(device_type).set_device(int(os.environ.get("LOCAL_RANK", 0)))
    backend = dist.get_default_backend_for_device(device_type)
    store: dist.Store
    store, rank, size = dist.HashStore(), 0, 1
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        patience = timeout or dist.default_pg_timeout
        store, rank, size = launchers_store(patience)
        store.set_timeout(patience)
        store = _store_for_this_attempt(store, rank, size, patience.total_seconds())
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size)
    restartable_groups.add(dist.group.WORLD)


def _store_for_this_attempt(store: dist.Store, rank: int, size: int, seconds: float) -> dist.Store:
    """torchrun keeps its store across restarts, and the backends would read the dead ranks' addresses."""
    ranks = range(size)
    tree = connect(dist.PrefixStore("hsdp/start", store), ranks, rank, seconds)
    with closing(HostChannel(ranks, tree)) as channel:
        attempt = channel.distinct(secrets.token_hex(8) if rank == 0 else None)[0][0]
        # Left to itself, gloo takes the address that the host's name stands for, which is often loopback.
        own, server = address.route_to(store) or ("127.0.0.1", "127.0.0.1")
        servers = [host for host, _ in channel.distinct(server)]
    for host in filter(None, [tree.address.host, own, *servers]):
        if not address.is_loopback(host) and (interface := address.interface_with(host)):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return dist.PrefixStore(f"hsdp/{attempt}", store)
