"""`stats(model)`: what this rank's units and checkpointed layers have done."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from .autotune.planner import MemoryPlan, Planner
from .comm.collectives import GATHER, REDUCE_SCATTER, REPLICA_KINDS, SHARD_KINDS, Traffic
from .errors import HSDPError
from .model import runtimes_in, units_in
from .recompute import LayerStats, layer_stats
from .sizes import format_bytes


@dataclass(frozen=True)
class UnitStats:
    """One unit's totals on this rank.

    Attributes:
        gathers, reductions: how often its weights were gathered and its gradients reduce-scattered.
        all_reduces: its messages between replicas.
        shard_bytes, replicate_bytes: the whole size of its messages on each mesh dimension.
        wait_seconds: how long the host waited for them. On a device it is mostly the stream that waits.
        peak_resident_bytes: the size of its gathered weights.
    """

    gathers: int
    reductions: int
    all_reduces: int
    shard_bytes: int
    replicate_bytes: int
    wait_seconds: float
    peak_resident_bytes: int


@dataclass(frozen=True)
class Stats:
    """A snapshot, by module name. It prints as a table. `memory` says what "auto" chose, if that is on."""

    units: dict[str, UnitStats]
    layers: dict[str, LayerStats]
    memory: MemoryPlan | None = None

    def __str__(self) -> str:
        units = [
            [
                name,
                *map(str, (unit.gathers, unit.reductions, unit.all_reduces)),
                *map(format_bytes, (unit.shard_bytes, unit.replicate_bytes)),
                f"{1000 * unit.wait_seconds:.1f} ms",
                format_bytes(unit.peak_resident_bytes),
            ]
            for name, unit in self.units.items()
        ]
        layers = [
            [
                name,
                layer.choice,
                format_bytes(layer.held_bytes),
                format_bytes(layer.swapped_bytes),
                str(layer.recomputes),
            ]
            for name, layer in self.layers.items()
        ]
        unit_titles = [
            "unit",
            "gathers",
            "reductions",
            "all-reduces",
            "shard",
            "replicate",
            "waited",
            "resident",
        ]
        tables = [(unit_titles, units), (["layer", "checkpoint", "held", "swapped", "recomputes"], layers)]
        text = "\n\n".join(format_table([titles, *rows]) for titles, rows in tables if rows)
        text += f"\n\n{self.memory}" if self.memory else ""
        return text or "no sharded units and no checkpointed layers"


def stats(model: nn.Module, reset: bool = False) -> Stats:
    """The totals since `hsdp()`, or since the units' last `reset`. It involves no other rank."""
    if not isinstance(model, nn.Module):
        raise HSDPError(f"stats() takes an nn.Module, not {type(model).__name__}.")
    records = [unit.traffic for unit in units_in(model)]
    planners = (runtime.planner for runtime in runtimes_in(model))
    memory = next((planner.latest for planner in planners if isinstance(planner, Planner)), None)
    snapshot = Stats({traffic.name: _unit_stats(traffic) for traffic in records}, layer_stats(model), memory)
    if reset:
        for traffic in records:
            traffic.reset()
    return snapshot


def _unit_stats(traffic: Traffic) -> UnitStats:
    return UnitStats(
        gathers=traffic.counts[GATHER],
        reductions=traffic.counts[REDUCE_SCATTER],
        all_reduces=sum(traffic.counts[kind] for kind in REPLICA_KINDS),
        shard_bytes=sum(traffic.bytes[kind] for kind in SHARD_KINDS),
        replicate_bytes=sum(traffic.bytes[kind] for kind in REPLICA_KINDS),
        wait_seconds=traffic.wait_seconds,
        peak_resident_bytes=traffic.peak_resident_bytes,
    )


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
