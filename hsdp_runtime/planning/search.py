"""Finds the settings that fit and cost least. From the widest mesh, it changes one thing at a time."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any

import torch

from ..errors import HSDPError
from ..optim.build import build_optimizer
from ..sizes import format_bytes
from .cluster import HOST_RATE, Cluster
from .ledger import Role
from .report import BACKEND, Estimate
from .settings import Settings
from .simulation import MOST_RANKS, simulate
from .spending import after_spending
from .workload import Workload

#: The ways to move memory to the host. Each comes after those that it includes.
_TO_HOST: list[dict[str, Any]] = [
    {"swap_inputs": inputs, "swap_optimizer": state == "swap", "cpu_offload": state == "offload"}
    for state in ("device", "swap", "offload")
    for inputs in (False, True)
][1:]
_SHORTEST_LENGTH = 128
_MOST_PADDING = 1.2


@dataclass(frozen=True)
class Candidate:
    settings: Settings
    #: The step with full recompute and nothing kept gathered, which decides whether the settings fit.
    least: Estimate
    #: The step once "auto" has spent what is spare.
    estimate: Estimate
    cost: float


class Search:
    def __init__(
        self,
        workload: Workload,
        cluster: Cluster,
        report: Callable[[str], None],
        may_swap_optimizer: bool = True,
    ) -> None:
        """`report` gets a line for each try."""
        self.workload, self.cluster, self._report = workload, cluster, report
        self._to_host = [each for each in _TO_HOST if may_swap_optimizer or not each["swap_optimizer"]]
        self._tried: dict[Settings, Candidate] = {}
        self.least = cache(self._least)

    def best(self) -> list[Candidate]:
        """The settings that fit, cheapest first."""
        start, *others = self._starts
        if not self._make_fit(start):
            self.leanest()  # it tries what seemed to free too little
            return self._fitting()
        # Sharding over the replicas saves on the trained parameters, and costs a copy of the frozen ones.
        spread = replace(start, shard_over_replicas=self.workload.lora is None)
        sizes, devices = self.cluster.shard_sizes()[:-1], self.cluster.devices
        meshes = (replace(spread, replicas=devices // size, shards=size) for size in sizes)
        # The smallest shard group that fits has the least traffic, and the next has more to spare.
        if list(islice(filter(self._make_fit, meshes), 2)):
            hybrid = next(each.settings for each in self._fitting() if each.settings.replicas > 1)
            self._try(replace(hybrid, shard_over_replicas=not spread.shard_over_replicas))
        if self.workload.micro_batches > 1:  # level 1 reduces only after the last of them
            self._try(replace(self._fitting()[0].settings, level=1))
        for other in others:
            self._try(replace(self._fitting()[0].settings, chunk_loss=other.chunk_loss))
        return self._fitting()

    @cached_property
    def _starts(self) -> list[Settings]:
        """The widest mesh without `chunk_loss`, and with it unless the model refuses. The leaner is first."""
        plain = Settings(1, self.cluster.devices)
        self.least(plain)
        with suppress(HSDPError):
            both = replace(plain, chunk_loss=True), plain
            return sorted(both, key=lambda each: self.least(each).peak_bytes)
        return [plain]

    def _make_fit(self, settings: Settings) -> bool:
        """Move memory to the host if need be, in each way that may free enough and be the cheapest."""
        on_device = self._try(settings)
        if self.cluster.holds(on_device.least):
            return True
        enough: list[int] = []
        for changes in self._to_host:
            variant = replace(settings, **changes)
            moved = _movable_bytes(on_device.least, variant)
            if on_device.least.peak_bytes - moved > self.cluster.usable or any(x <= moved for x in enough):
                continue
            # What has to go to the host leaves nothing to spare, and travels there and back.
            least_cost = on_device.cost + 2 * moved / HOST_RATE
            if all(least_cost < each.cost for each in self._fitting()):
                enough += [moved] * self.cluster.holds(self._try(variant).least)
        return bool(enough)

    def _fitting(self) -> list[Candidate]:
        fitting = (each for each in self._tried.values() if self.cluster.holds(each.least))
        return sorted(fitting, key=lambda each: (each.cost, each.least.peak_bytes))

    def leanest(self) -> Candidate:
        """When nothing fits, the settings that need least of the device, among those that fit the host."""
        for changes in reversed(self._to_host):
            if self.cluster.host_holds(self._try(replace(self._starts[0], **changes)).least):
                break
        possible = (each for each in self._tried.values() if self.cluster.host_holds(each.least))
        return min(possible, key=lambda each: each.least.peak_bytes)

    def least_host_bytes(self) -> int | None:
        """Of a node, among the settings that were tried and fit the device."""
        needs = (each.least for each in self._tried.values() if self.cluster.device_holds(each.least))
        return min((each.host_bytes * self.cluster.per_node for each in needs), default=None)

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
        fits_with = partial(self._fits_with, self.leanest().settings)
        found = (next(filter(fits_with, changes), None) for changes in (smaller_batches, shorter, more))
        return list(filter(None, found))

    def _fits_with(self, settings: Settings, changes: dict[str, Any]) -> bool:
        workload, cluster = self.workload, self.cluster
        if "devices" in changes:
            cluster, settings = replace(cluster, **changes), replace(settings, shards=changes["devices"])
        else:
            workload = replace(workload, **changes)
        changed = Search(workload, cluster, lambda line: self._report(f"with {as_flags(changes)}: {line}"))
        return cluster.holds(changed.least(settings))

    def _try(self, settings: Settings) -> Candidate:
        key = replace(settings, limit_mib=0)
        if key not in self._tried:
            least = self.least(key)
            settings = replace(key, limit_mib=(self.cluster.usable - least.parts.get(BACKEND, 0)) >> 20)
            estimate = self._with_auto(settings, least) if self.cluster.holds(least) else least
            self._tried[key] = Candidate(settings, least, estimate, self.cluster.cost(settings, estimate))
        return self._tried[key]

    def _with_auto(self, settings: Settings, least: Estimate) -> Estimate:
        if self.workload.depths is None:
            return self._simulate(self.workload, settings, settings.options())
        fastest = self._project(settings, settings.fastest_options())
        return after_spending(least, fastest, settings, self.cluster)

    def _least(self, settings: Settings) -> Estimate:
        least = self._project(settings, settings.leanest_options())
        # Swap's partitions and offload's pinned blocks are cut to the size of the whole model.
        in_blocks = replace(least, host_bytes=int(least.host_bytes * _MOST_PADDING))
        is_in_doubt = settings.swap_optimizer or (settings.cpu_offload and not self.cluster.holds(in_blocks))
        if is_in_doubt and self.workload.depths and self.cluster.holds(least):
            least = self._simulate(self.workload, settings, settings.leanest_options())
        host = f", and {format_bytes(least.host_bytes * self.cluster.per_node)} of a host"
        self._report(f"{settings}: {format_bytes(least.peak_bytes)}{host if least.host_bytes else ''}")
        return least

    def _project(self, settings: Settings, options: dict[str, Any]) -> Estimate:
        if (depths := self.workload.depths) is None:
            return self._simulate(self.workload, settings, options)
        copies = map(self.workload.with_depth, (depths.shallow, depths.deeper))
        return depths.project(*(self._simulate(each, settings, options, is_copy=True) for each in copies))

    def _simulate(
        self, workload: Workload, settings: Settings, options: dict[str, Any], is_copy: bool = False
    ) -> Estimate:
        cluster = self.cluster
        optimizer = partial(build_optimizer, optimizer_class=torch.optim.AdamW, swap=settings.swap_optimizer)
        step = workload.build, workload.run, settings.mesh_shape, optimizer, workload.micro_batches
        try:
            return simulate(*step, cluster.per_node, cluster.device_type, options, pins_blocks=not is_copy)
        except Exception as error:
            cause = error if isinstance(error, HSDPError) else f"{type(error).__name__}: {error}"
            raise HSDPError(
                f"{workload.model_class.__name__} cannot take a step on tokens: {cause}"
            ) from error


def _movable_bytes(on_device: Estimate, settings: Settings) -> int:
    """The most that these settings can take off the device."""
    roles = [Role.OPTIMIZER_STATE] * (settings.swap_optimizer or settings.cpu_offload)
    roles += [Role.SHARDS, Role.GRADIENTS, Role.OPTIMIZER_TEMPORARIES] * settings.cpu_offload
    state = sum(max(parts[role.value] for parts in on_device.peaks.values()) for role in roles)
    return state + on_device.checkpointed_bytes * settings.swap_inputs


def _halves(number: int, least: int) -> Iterator[int]:
    while (number := number // 2) >= least:
        yield number


def as_flags(changes: dict[str, int] | dict[str, str]) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in changes.items())
