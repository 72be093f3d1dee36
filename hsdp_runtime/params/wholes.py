"""Gathers any choice of parameters, in any dtype, apart from the weights that their units compute with."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..comm.accelerator import BufferPool
from ..comm.collectives import GATHER, GATHER_OVER_REPLICAS, Communicator, Traffic
from ..compat.tensors import copy_all
from ..routes.gather import Gather, GatherHop
from ..routes.layout import layout_for
from .param import ShardedParam


def by_message(
    dtypes: Mapping[ShardedParam, torch.dtype],
) -> list[tuple[list[ShardedParam], torch.dtype]]:
    """The parameters of a unit that can travel together, each in the dtype that it is wanted in."""
    kinds: dict[object, tuple[list[ShardedParam], torch.dtype]] = {}
    for param, dtype in dtypes.items():
        kind = param.topology, param.over_replicas, bool(param.shape), param.on_host, param.dtype, dtype
        kinds.setdefault(kind, ([], dtype))[0].append(param)
    return list(kinds.values())


class WholeGather:
    """Making one starts it, and is a collective. The shards are cast before they travel."""

    def __init__(self, params: list[ShardedParam], dtype: torch.dtype, traffic: Traffic, pool: BufferPool):
        self._params, self._dtype, self._traffic, self._pool = params, dtype, traffic, pool
        first, parts = params[0], [param.local for param in params]
        pool.accelerator.has_host_copies |= first.on_host
        if first.over_replicas:
            shapes = [param.node_shape for param in params]
            self._start(first.topology.replicate, GATHER_OVER_REPLICAS, parts, shapes)
            parts = self.finish()
        ranks = first.topology.shard if first.shape else Communicator()
        self._start(ranks, GATHER, parts, [param.shape for param in params])

    def _start(self, ranks: Communicator, kind: str, parts: list[Tensor], shapes: list[torch.Size]) -> None:
        accelerator, dtype = self._pool.accelerator, self._dtype
        dims = [param.dim * bool(shape.numel()) for param, shape in zip(self._params, shapes, strict=True)]
        layout = layout_for(shapes, (dtype,), ranks.size, accelerator.device, dims)
        hop = GatherHop(ranks, layout, dtype, [], self._traffic, kind)
        shard = accelerator.empty(layout.width, dtype)
        targets = layout.parts(shard, [part.shape for part in parts])
        # A direct copy from the host cannot cast, so each part first lands in this.
        needs_landing = parts[0].device != shard.device and parts[0].dtype is not dtype
        landing = accelerator.empty(max(part.numel() for part in parts) * needs_landing, parts[0].dtype)
        self._gather = Gather(hop, shard, self._pool, accelerator.empty)
        self._shapes, self._in_use = shapes, (parts, landing)
        if layout.width:
            accelerator.gather_stream.run(_fill, targets, parts, landing)
        self._gather.launch()
        self._traffic.issued(kind, hop.nbytes)

    def finish(self) -> list[Tensor]:
        """Make the compute stream wait. The whole tensors are views of one new buffer."""
        return self._gather.hop.layout.wholes(self._gather.finish(), self._shapes)

    def discard(self) -> None:
        self._gather.discard()


def _fill(targets: list[Tensor], parts: list[Tensor], landing: Tensor) -> None:
    if parts[0].device == landing.device:
        copy_all(targets, parts)
        return
    for target, part in zip(targets, parts, strict=True):
        if len(landing):
            part = landing[: part.numel()].view(part.shape).copy_(part, non_blocking=True)
        target.copy_(part, non_blocking=True)
