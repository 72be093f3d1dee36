"""`time_waits(model)`: how much of a step the device spent waiting for other ranks, and what to try.

The compute stream gets an event before and after each of its waits. The methods that wait are replaced only
for the length of the block, so a step outside it runs no code of this file.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from .comm.accelerator import Accelerator
from .comm.collectives import GATHER, GATHER_OVER_REPLICAS, REDUCE_SCATTER, Transfer
from .errors import HSDPError
from .huggingface.overriding import overriding
from .model import topologies_in, units_in
from .scheduler.unit import Unit
from .statistics import format_table

#: The waits that are for no collective of a unit.
LATE_RANK, GRADIENT_WORK = "a late rank", "sums and copies of gradients"
#: Below this share of the time, a setting is not worth changing.
_WORTH_TRYING = 0.03
_UNITS_SHOWN = 3
_MORE_TOKENS = "more tokens in each micro-batch, which hides the same traffic behind more compute"
_NODE_MESH = "a (replicate, shard) mesh whose shard groups are single nodes, with shard_over_replicas=True"
#: What was waited for, and the name of its unit if it has one.
Cause = tuple[str, str | None]


@dataclass
class Waits:
    """This rank's timing. It is filled when the block ends, and prints as a report."""

    #: The length of the block.
    seconds: float = 0.0
    #: The seconds that compute waited, for each kind of collective and each unit.
    causes: dict[Cause, float] = field(default_factory=dict)
    #: For each kind that is worth it, the settings to try, the likeliest first.
    advice: dict[str, list[str]] = field(default_factory=dict)

    @property
    def share(self) -> float:
        """The part of the block in which compute waited, from 0 to 1."""
        return sum(self.causes.values()) / self.seconds if self.seconds else 0.0

    @property
    def by_kind(self) -> dict[str, float]:
        """Seconds, the longest first."""
        totals: dict[str, float] = {}
        for (kind, _), seconds in self.causes.items():
            totals[kind] = totals.get(kind, 0.0) + seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def __str__(self) -> str:
        if not self.seconds:
            return "Nothing has been timed. Print this after the time_waits() block has ended."
        lines = [f"Compute waited for {self.share:.1%} of {1000 * self.seconds:,.1f} ms."]
        rows = [
            [kind, f"{1000 * seconds:,.1f} ms", f"{seconds / self.seconds:.1%}"]
            for kind, seconds in self.by_kind.items()
        ]
        if rows:
            table = format_table([["waited for", "time", "share"], *rows]).splitlines()
            units = ["most at", *map(self._worst_units, self.by_kind)]
            lines += ["", *(f"{row}  {at}".rstrip() for row, at in zip(table, units, strict=True))]
        for kind, settings in self.advice.items():
            lines += ["", f"To wait less for {kind}, try:", *(f"- {each}" for each in settings)]
        return "\n".join(lines if self.advice else [*lines, "", "No setting would gain much."])

    def _worst_units(self, kind: str) -> str:
        units = Counter({unit: time for (each, unit), time in self.causes.items() if each == kind and unit})
        worst = [f"'{unit}' {1000 * seconds:,.1f} ms" for unit, seconds in units.most_common(_UNITS_SHOWN)]
        return ", ".join(worst + [f"{len(units) - _UNITS_SHOWN} more"] * (len(units) > _UNITS_SHOWN))


@contextmanager
def time_waits(model: nn.Module) -> Iterator[Waits]:
    """Time the steps in the block. It involves no other rank, and waits for the device when it ends.

    Leave out the first two steps, which open links and learn what to prefetch.
    """
    units = units_in(model) if isinstance(model, nn.Module) else []
    if not units:
        raise HSDPError(f"time_waits() takes a model that hsdp() has sharded, not a {type(model).__name__}.")
    accelerator, waits = topologies_in(model)[0].accelerator, Waits()
    watch, stream = _Stopwatch(accelerator), accelerator.reduce_stream
    with ExitStack() as stack:
        for traffic in (unit.traffic for unit in units):
            stack.enter_context(overriding(traffic, wait=partial(watch.wait, traffic.name, traffic.wait)))
        for link in {unit.coordinator.channel.link for unit in units}:
            stack.enter_context(
                overriding(link, exchange=partial(watch.time, (LATE_RANK, None), link.exchange))
            )
        stack.enter_context(overriding(stream, join=partial(watch.join, stream.join)))
        start = watch.mark()
        yield waits
    end = watch.mark()
    if accelerator.asynchronous:
        end.synchronize()
    waits.seconds = watch.between(start, end)
    for cause, before, after in watch.spans:
        if (seconds := watch.between(before, after)) > 0:
            waits.causes[cause] = waits.causes.get(cause, 0.0) + seconds
    long = (kind for kind, seconds in waits.by_kind.items() if seconds >= _WORTH_TRYING * waits.seconds)
    waits.advice = {kind: list(_settings_to_try(kind, units)) for kind in long}


class _Stopwatch:
    """A mark is an event on a device. On a CPU the host computes and waits, so it is the host's time."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self.spans: list[tuple[Cause, Any, Any]] = []
        #: What the reduce stream is busy with. It waits for the pieces of a large reduction itself.
        self._on_reduce_stream: Cause = GRADIENT_WORK, None

    def mark(self) -> Any:
        if not self._accelerator.asynchronous:
            return time.perf_counter()
        event = self._accelerator.module.Event(enable_timing=True)
        event.record(self._accelerator.current_stream())
        return event

    def between(self, first: Any, last: Any) -> float:
        return first.elapsed_time(last) / 1000 if self._accelerator.asynchronous else last - first

    def time(self, cause: Cause, wait: Callable[..., Any], *args: Any) -> Any:
        before, result = self.mark(), wait(*args)
        self.spans.append((cause, before, self.mark()))
        return result

    def wait(self, unit: str, wait: Callable[[str, Transfer], None], kind: str, transfer: Transfer) -> None:
        if self._accelerator.reduce_stream.is_current:
            self._on_reduce_stream = kind, unit
            wait(kind, transfer)
        else:
            self.time((kind, unit), wait, kind, transfer)

    def join(self, join: Callable[[], None]) -> None:
        cause, self._on_reduce_stream = self._on_reduce_stream, (GRADIENT_WORK, None)
        self.time(cause, join)


def _settings_to_try(kind: str, units: Sequence[Unit]) -> Iterator[str]:
    """Only those that the model does not have already."""
    groups = [group for unit in units for group in unit.groups]
    is_gather = kind in (GATHER, GATHER_OVER_REPLICAS)
    if kind == LATE_RANK:
        yield "giving each rank as many tokens, and timing the data loader of the rank that waits least"
        return
    if is_gather and not any(unit.policy.prefetch for unit in units):
        yield "prefetch=1"
    if not is_gather and not all(unit.options.comm_async for unit in units):
        yield "comm_async=True"
    if any(unit.is_offloaded for unit in units):
        yield "keeping the shards on the device, with build_optimizer(..., swap=True) to make room"
    if kind in (GATHER, REDUCE_SCATTER) and any(each.spans_nodes for each in {x.topology for x in groups}):
        yield _NODE_MESH
    if all(group.format.compute_dtype.itemsize > 2 for group in groups):
        yield "param_dtype=torch.bfloat16"
    if kind == GATHER and any(unit.policy.reshards_after_forward for unit in units):
        yield "keep_gathered, or shard_level=2 if the whole model fits, which spares backward's gathers"
    if kind not in (GATHER, REDUCE_SCATTER, GRADIENT_WORK):
        if not any(param.over_replicas for unit in units for param in unit.params):
            yield "shard_over_replicas=True, which sends a quarter less between the replicas"
        if not any(unit.is_offloaded for unit in units):
            yield "more micro-batches under no_sync(), since the replicas talk only once in a step"
    reductions = [each for unit in units for each in unit.gradients.reductions]
    hops = (each.hops[0].dtypes.message if kind == REDUCE_SCATTER else each.dtype for each in reductions)
    if not is_gather and any(dtype.itemsize > 2 for dtype in hops):
        yield "reduce_dtype=torch.bfloat16, if sums in that precision will do"
    yield _MORE_TOKENS
