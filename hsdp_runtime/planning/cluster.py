"""The hardware that `plan` is told of, and what a step's traffic and recompute cost on it."""

import math
from dataclasses import dataclass

from .report import Estimate
from .settings import Settings

# Round rates for one device, in units a second. They only put traffic and recompute on one scale.
_FLOPS, _DEVICE_MEMORY, _WITHIN_NODE, HOST_RATE, NETWORK_RATE = 200e12, 1e12, 150e9, 25e9, 20e9


@dataclass(frozen=True)
class Cluster:
    devices: int
    per_node: int
    memory: int
    #: The share of each memory that is left for what an estimate leaves out.
    margin: float
    device_type: str
    #: A node's bytes a second to the other nodes, in one direction.
    network: float
    #: Of a node. None is as much as it takes.
    host_memory: int | None

    @property
    def usable(self) -> int:
        """In whole MiB, as the settings state it."""
        return int(self.memory * (1 - self.margin)) >> 20 << 20

    def device_holds(self, estimate: Estimate) -> bool:
        return estimate.peak_bytes <= self.usable

    def host_holds(self, estimate: Estimate) -> bool:
        usable = math.inf if self.host_memory is None else self.host_memory * (1 - self.margin)
        return estimate.host_bytes * self.per_node <= usable

    def holds(self, estimate: Estimate) -> bool:
        return self.device_holds(estimate) and self.host_holds(estimate)

    def shard_sizes(self) -> list[int]:
        """Smallest first. They are whole nodes, since a part of a node has only a part of its bandwidth."""
        sizes = range(self.per_node, self.devices + 1, self.per_node)
        return [size for size in sizes if self.devices % size == 0]

    def cost(self, settings: Settings, estimate: Estimate) -> float:
        """The seconds that a step's traffic and recompute would take if nothing overlapped them."""
        return self.traffic_cost(settings, estimate) + recompute_cost(estimate)

    def traffic_cost(self, settings: Settings, estimate: Estimate) -> float:
        local = min(settings.shards, self.per_node)
        nodes = settings.shards // local
        within = estimate.shard_bytes * (local - 1) / local
        # A node receives each part of a gather once. Each of its devices has replicas of its own, and their
        # all-reduce sends everything twice.
        between = estimate.shard_bytes * (nodes - 1) / nodes
        passes = 1 if settings.shard_over_replicas else 2
        between += local * passes * estimate.replicate_bytes * (settings.replicas - 1) / settings.replicas
        host = estimate.copied_bytes + estimate.host_work_bytes
        return within / _WITHIN_NODE + between / self.network + host / HOST_RATE


def recompute_cost(estimate: Estimate) -> float:
    return estimate.recomputed_flops / _FLOPS + estimate.recomputed_bytes / _DEVICE_MEMORY
