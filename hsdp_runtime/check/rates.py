"""How fast the collectives are on a message the size of a large weight. Slowness is no failure."""

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter

import torch
from torch import Tensor

from ..comm.collectives import Communicator, Transfer
from .collectives import with_all_to_all, with_peers
from .outcome import PASSED, Outcome
from .site import Site
from .worker import Check

_REPEATS = 4
# A smaller difference between two times may be noise.
_MARGIN = 1.05


def rate_checks() -> Iterator[tuple[str, Check]]:
    yield "rate of all-gather", partial(with_peers, _all_gather)
    yield "rate of reduce-scatter", partial(with_peers, _reduce_scatter)
    yield "rate of all-to-all", partial(with_all_to_all, _all_to_all)


def _buffers(site: Site, group: Communicator, shard_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A shard, and a whole tensor in bfloat16."""
    numel = 2**20 if site.device.type == "cpu" else 2**25
    shard = torch.ones(-(-numel // group.size // 256) * 256, dtype=shard_dtype, device=site.device)
    return shard, torch.ones(group.size * len(shard), dtype=torch.bfloat16, device=site.device)


def seconds_of(site: Site, work: Callable[[], object]) -> float:
    """For one call. The first is not timed: it opens the links, and brings the ranks into step."""
    work()
    if site.device.type == "cpu":
        began = perf_counter()
        for _ in range(_REPEATS):
            work()
        return (perf_counter() - began) / _REPEATS
    start, end = (torch.get_device_module(site.device).Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(_REPEATS):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / _REPEATS


def _rate(message: Tensor, seconds: float) -> str:
    return f"{message.nbytes / seconds / 1e9:.3g} GB/s for {message.nbytes / 2**20:.0f} MiB"


def _send(group: Communicator, total: Tensor, message: Tensor) -> Transfer:
    group.reduce_scatter(transfer := Transfer(), [total], [message])
    transfer.wait("a reduction")
    return transfer


def _all_gather(site: Site) -> Outcome:
    shard, whole = _buffers(site, site.group, torch.bfloat16)

    def gather() -> None:
        site.group.all_gather(transfer := Transfer(), [whole], [shard])
        transfer.wait("an all-gather")

    return Outcome(PASSED, _rate(whole, seconds_of(site, gather)))


def _reduce_scatter(site: Site) -> Outcome:
    total, gradient = _buffers(site, site.group, torch.float32)
    message = gradient.float()
    seconds = seconds_of(site, lambda: _send(site.group, total, message).finish_sums())
    return Outcome(PASSED, _rate(message, seconds))


def _all_to_all(site: Site) -> Outcome:
    """Both ways from a bfloat16 gradient to its sum in float32, between the same ranks."""
    group, standard = site.node.shard, Communicator(site.node.shard.process_group)
    total, gradient = _buffers(site, group, torch.float32)
    wide = gradient.float()
    seconds = seconds_of(site, lambda: _send(group, total, gradient).finish_sums())
    ratio = seconds / seconds_of(site, lambda: _send(standard, total, wide.copy_(gradient)))
    notes = [f"{_rate(gradient, seconds)} with its sum, in {ratio:.2f} of a cast and reduce-scatter's time"]
    if ratio > _MARGIN:
        notes.append("HSDP_STANDARD_COLLECTIVES=1 would be faster")
    memory = torch.get_device_module(site.device)
    if hasattr(memory, "max_memory_allocated"):
        transfer = _send(group, total, gradient)
        memory.reset_peak_memory_stats()
        before = memory.memory_allocated()
        transfer.finish_sums()
        extra = memory.max_memory_allocated() - before
        notes.append(
            f"the sum is not one kernel: it takes {extra / 2**20:.0f} MiB more"
            if extra >= gradient.nbytes
            else "the sum makes no wide copy"
        )
    return Outcome(PASSED, "; ".join(notes))
