"""The ranks that hold one model, and how they exchange data and errors on the host."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ..comm.mesh import current_device
from ..comm.pipeline import PipelineGroup, as_process_group
from ..errors import HSDPError
from ..host.channel import SHARING_DATA, HostChannel, host_channel
from ..model import meet, topologies_in
from .manifest import DamagedCheckpoint

#: A module, or the several modules that a rank holds under an interleaved pipeline schedule.
Model = nn.Module | Sequence[nn.Module]

_twins: WeakKeyDictionary[HostChannel, HostChannel] = WeakKeyDictionary()


def modules_of(model: Model, action: str) -> list[nn.Module]:
    modules = list(model) if isinstance(model, list | tuple) and model else [model]
    for module in modules:
        if not isinstance(module, nn.Module):
            raise HSDPError(f"{action} needs an nn.Module as its model, not {type(module).__name__}.")
    return modules  # type: ignore[return-value]


class ModelRanks:
    """All ranks that hold a part of the model. For a plain model, that is this process alone.

    With `group`, they include the other stages of a pipeline. Here a stage is all that one set of ranks
    holds, even if the schedule runs that as several.
    """

    def __init__(self, model: Model, action: str, group: PipelineGroup | None = None) -> None:
        self.modules, self._action = modules_of(model, action), action
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        # Other ranks may be reading, or inside `join()`. Each host may have a path of its own.
        meet(self.parameters(), "".join(action.partition("()")[:2]))
        self._channel, self.device = _connect(self.modules, self._rank)
        self.global_ranks = own_stage = self._channel.ranks
        #: Tensor-parallel peers have the same data-parallel rank.
        self.dp_rank = self._rank if group is None else own_stage.index(self._rank)
        topologies = topologies_in(nn.ModuleList(self.modules))
        self.is_sharded = bool(topologies)
        if topologies:
            peers = max((each.channel.ranks for each in topologies), key=len)
            self.dp_rank = peers.index(self._rank)
        firsts = [own_stage[0]]
        if group is not None:
            group = as_process_group(group, action)
            groups = self.distinct(dist.get_process_group_ranks(group))
            self._channel = host_channel(list({rank for each in groups for rank in each}), group, self.device)
            self.global_ranks = self._channel.ranks
            firsts = sorted(self.distinct(own_stage[0]))
        self.index, self.size = self.global_ranks.index(self._rank), len(self.global_ranks)
        #: The first rank is the coordinator: it does whatever must be done only once.
        self.is_coordinator = self.index == 0
        self.stage, self.stage_count = firsts.index(own_stage[0]), len(firsts)
        self._stage_size = len(own_stage)
        #: The index of the first rank of this rank's stage.
        self.stage_start = self.global_ranks.index(own_stage[0])
        self._owners: dict[int, tuple[Any, int, bool]] = {}

    def parameters(self) -> list[nn.Parameter]:
        return [param for module in self.modules for param in module.parameters()]

    def owner_of(self, tensor: torch.Tensor | None) -> tuple[int, bool]:
        """The index of the first rank that holds this copy of `tensor`, and whether the stage has others."""
        if not isinstance(tensor, DTensor):
            return self.index, self._stage_size > 1
        mesh = tensor.device_mesh
        if id(mesh) not in self._owners:  # holding the mesh keeps Python from reusing its id
            first = self.global_ranks.index(min(mesh.mesh.flatten().tolist()))
            self._owners[id(mesh)] = mesh, first, mesh.size() < self._stage_size
        return self._owners[id(mesh)][1:]

    def for_another_thread(self) -> "ModelRanks":
        """The same ranks, on a second channel that training does not use. A collective."""
        if self.size == 1:
            return self
        if self._channel not in _twins:
            with self._exchanging():
                _twins[self._channel] = self._channel.twin()
        other = copy.copy(self)
        other._channel = _twins[self._channel]
        return other

    def all_gather(self, data: Any) -> list[Any]:
        """The JSON-ready `data` of every rank, in the order of `global_ranks`."""
        with self._exchanging():
            return self._channel.share(data)

    def distinct(self, data: Any) -> list[Any]:
        """The different values among all ranks' JSON-ready `data`. Equal ones travel only once."""
        with self._exchanging():
            return [value for value, _ in self._channel.distinct(data)]

    def totals(self, numbers: dict[str, int]) -> dict[str, int]:
        """For each key that any rank has, the sum of the ranks' numbers."""
        with self._exchanging():
            return self._channel.reduce(SHARING_DATA, numbers, _added)

    def broadcast(self, data: Any) -> Any:
        """The JSON-ready `data` that the coordinator passed."""
        return next(value for value in self.distinct([data] if self.is_coordinator else None) if value)[0]

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        try:
            yield
        except HSDPError as error:
            raise HSDPError(
                f"{self._action} failed: another rank has died, or has not made this call. "
                f"Call it on all {len(self.global_ranks)} ranks of the model. {error}"
            ) from error

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        """Wait for all ranks at the end of the block, and raise on all of them if it failed on any."""
        cause, problem = None, None
        try:
            yield
        except Exception as error:
            cause, problem = error, [_describe(error), isinstance(error, DamagedCheckpoint)]
        with self._exchanging():
            found = self._channel.distinct(problem)
        problems = [(min(ranks), value[0], value[1]) for value, ranks in found if value]
        if problems:
            rank, text, is_damage = min(problems)
            if not text.startswith(self._action):  # as it does if a block inside this one failed
                text = f"{self._action} failed{f' on rank {rank}' if self.size > 1 else ''}: {text}"
            raise (DamagedCheckpoint if is_damage else HSDPError)(text) from cause


def _added(ours: dict[str, int], theirs: dict[str, int]) -> dict[str, int]:
    return ours | {key: ours.get(key, 0) + number for key, number in theirs.items()}


def _describe(error: BaseException) -> str:
    if isinstance(error, HSDPError):
        return str(error)
    text = f"{type(error).__name__}: {error}"
    if isinstance(hidden := error.__context__, OSError):  # torch hides a full disk behind an error of its own
        return f"{type(hidden).__name__}: {hidden}, which led to {text}"
    return text


def _connect(modules: list[nn.Module], rank: int) -> tuple[HostChannel, torch.device]:
    model = nn.ModuleList(modules)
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
    if isinstance(modules[0], DistributedDataParallel):
        group = modules[0].process_group
        return host_channel(dist.get_process_group_ranks(group), group, device), device
    return HostChannel([rank], None), device
