"""Finds the settings that fit and cost least. Every figure comes from simulating that very setting."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch

from ..errors import HSDPError
from ..optim.build import build_optimizer
from ..sizes import format_bytes
from .ledger import OverLimit
from .report import Estimate
from .settings import RECOMPUTE, Settings
from .simulation import MOST_RANKS, simulate
from .workload import Workload

# Round rates for one device, in units a second. They only put traffic and recompute on one scale.
_FLOPS, _DEVICE_MEMORY, _WITHIN_NODE, _BETWEEN_NODES, _HOST = 200e12, 1e12, 150e9, 20e9, 25e9
#: For how many of the best settings it tries to put spare memory to use.
_REFINED = 2
_SHORTEST_LENGTH = 128


@dataclass(frozen=True)
class Cluster:
    devices: int
    per_node: int
    memory: int
    #: The share of `memory` that is left for what an estimate leaves out.
    margin: float
    device_type: str = "npu"

    @property
    def usable(self) -> int:
        return int(self.memory * (1 - self.margin))

    def shard_sizes(self) -> list[int]:
        """Largest first. They are whole nodes, since a part of a node has only a part of its bandwidth."""
        sizes = range(self.devices, 0, -self.per_node)
        return [size for size in sizes if self.devices % size == 0]


@dataclass(frozen=True)
class Candidate:
    settings: Settings
    estimate: Estimate
    per_node: int

    @property
    def offload_cost(self) -> float:
        return (self.estimate.copied_bytes + self.estimate.host_work_bytes) / _HOST

    @property
    def cost(self) -> float:
        """The seconds that a step's traffic and recompute would take if nothing overlapped them."""
        estimate, settings = self.estimate, self.settings
        local = min(settings.shards, self.per_node)
        nodes = settings.shards // local
        within = estimate.shard_bytes * (local - 1) / local
        # Each device of a node carries its own share between the nodes. An all-reduce sends everything twice.
        between = estimate.shard_bytes * (nodes - 1) / nodes / local
        between += 2 * estimate.replicate_bytes * (settings.replicas - 1) / settings.replicas
        recompute = estimate.recomputed_flops / _FLOPS + estimate.recomputed_bytes / _DEVICE_MEMORY
        return within / _WITHIN_NODE + between / _BETWEEN_NODES + recompute + self.offload_cost


@dataclass(frozen=True)
class Search:
    workload: Workload
    cluster: Cluster
    #: Gets a line for each simulation.
    report: Callable[[str], None]

    def best(self) -> list[Candidate]:
        """The settings that fit, cheapest first."""
        fitting: list[Candidate] = []
        too_large: list[Settings] = []
        for settings in self._candidates():
            if not any(each.is_leaner_than(settings) for each in too_large) and _may_pay(settings, fitting):
                choice = self._attempt(settings)
                fitting.append(choice) if choice else too_large.append(settings)
        fitting.sort(key=_rank)
        for choice in fitting[:_REFINED]:
            fitting += [each for each in self._using_spare_memory(choice, fitting) if each.cost < choice.cost]
        return sorted(fitting, key=_rank)

    def _candidates(self) -> Iterator[Settings]:
        # Level 1 differs from level 2 only in what it does between micro-batches.
        levels = (3, 2, 1) if self.workload.micro_batches > 1 else (3, 2)
        for offload, level, shards, mode in product(
            (False, True), levels, self.cluster.shard_sizes(), RECOMPUTE
        ):
            yield Settings(self.cluster.devices // shards, shards, level, mode, offload)

    def _using_spare_memory(self, choice: Candidate, fitting: list[Candidate]) -> list[Candidate]:
        """Keep some units gathered, or recompute only some layers."""
        settings, spare = choice.settings, self.cluster.usable - choice.estimate.peak_bytes
        variants: list[Callable[[int], Settings]] = []
        if settings.level == 3 and replace(settings, level=2) not in (each.settings for each in fitting):
            variants.append(lambda size: replace(settings, keep_mib=_in_mib(size)))
        if settings.recompute != "off":
            held = choice.estimate.checkpointed_bytes
            variants.append(lambda size: replace(settings, recompute="auto", budget_mib=_in_mib(held + size)))
        # The peak may grow by more than what is kept, as when it moves to another place in the step.
        sizes = [size for size in (spare, spare * 3 // 4) if size > max(self.cluster.usable // 20, 2**22)]
        found = (next(filter(None, map(self._attempt, map(variant, sizes))), None) for variant in variants)
        return list(filter(None, found))

    def leanest(self) -> Candidate:
        """The settings that need least, whether or not they fit."""
        choice = self._attempt(self._leanest_settings(), math.inf)
        assert choice is not None
        return choice

    def _leanest_settings(self) -> Settings:
        return Settings(1, self.cluster.devices, 3, "full", True)

    def remedies(self) -> list[dict[str, int]]:
        """Changes of the command's options, each of which makes the leanest settings fit."""
        workload, cluster = self.workload, self.cluster
        sequences = workload.batch * workload.micro_batches
        smaller_batches = (
            {"batch": batch, "micro_batches": -(-sequences // batch)} for batch in _halves(workload.batch, 1)
        )
        shorter = ({"seq_len": length} for length in _halves(workload.seq_len, _SHORTEST_LENGTH))
        nodes = -(-cluster.devices // cluster.per_node)
        more = (
            {"devices": devices}
            for factor in (2, 8)
            if (devices := factor * nodes * cluster.per_node) <= MOST_RANKS
        )
        found = (next(filter(self._fits_with, changes), None) for changes in (smaller_batches, shorter, more))
        return list(filter(None, found))

    def _fits_with(self, changes: dict[str, int]) -> bool:
        if "devices" in changes:
            changed = replace(self, cluster=replace(self.cluster, devices=changes["devices"]))
        else:
            changed = replace(self, workload=replace(self.workload, **changes))
        changed = replace(changed, report=lambda line: self.report(f"with {as_flags(changes)}: {line}"))
        return changed._attempt(changed._leanest_settings()) is not None

    def _attempt(self, settings: Settings, limit: float | None = None) -> Candidate | None:
        workload, per_node = self.workload, self.cluster.per_node
        optimizer = partial(build_optimizer, optimizer_class=torch.optim.AdamW)
        step = workload.build, workload.run, settings.mesh_shape, optimizer, workload.micro_batches
        try:
            estimate = simulate(
                *step, per_node, settings.options(), limit or self.cluster.usable, self.cluster.device_type
            )
        except OverLimit:
            self.report(f"{settings}: too large")
            return None
        except Exception as error:
            cause = error if isinstance(error, HSDPError) else f"{type(error).__name__}: {error}"
            raise HSDPError(
                f"{workload.model_class.__name__} cannot take a step on tokens: {cause}"
            ) from error
        self.report(f"{settings}: {format_bytes(estimate.peak_bytes)}")
        return Candidate(settings, estimate, per_node)


def _rank(choice: Candidate) -> tuple[float, int]:
    return choice.cost, choice.estimate.peak_bytes


def _may_pay(settings: Settings, fitting: list[Candidate]) -> bool:
    """False if it only adds recompute or offload to settings that fit, or if offload alone costs too much."""
    for other in (each.settings for each in fitting):
        if (other.shards, other.level) == (settings.shards, settings.level) and settings.is_leaner_than(
            other
        ):
            return False
    offloaded = [
        each.offload_cost
        for each in fitting
        if each.settings.offload and each.settings.shards >= settings.shards
    ]
    return not (settings.offload and offloaded and max(offloaded) > min(each.cost for each in fitting))


def _in_mib(size: int) -> int:
    """Rounded down, to a quarter of a GiB where that loses little."""
    mib = size >> 20
    return mib - mib % 256 if mib > 2048 else mib


def _halves(number: int, least: int) -> Iterator[int]:
    while (number := number // 2) >= least:
        yield number


def as_flags(changes: dict[str, int] | dict[str, str]) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in changes.items())
