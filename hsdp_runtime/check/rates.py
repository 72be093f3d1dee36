"""How fast the collectives are on a message the size of a large weight. Slowness is no failure."""

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter

import torch
import torch.distributed as dist
from torch import Tensor

from ..comm.collectives import Communicator, Transfer
from ..comm.mesh import ALL_TO_ALL_BYTES, open_links
from .collectives import with_all_to_all, with_peers
from .outcome import PASSED, Outcome
from .site import Site
from .worker import Check

_REPEATS = 4
# A smaller difference between two times may be noise.
_MARGIN = 1.05
#: The runtime's largest all-to-all, and the pieces in which it sends a larger gradient.
_ALL_TO_ALL_SIZES = {"largest message": 190 * 2**20, "one piece": 64 * 2**20}
#: CPU ranks time messages that are this many times smaller.
_CPU_SCALE = 32


def rate_checks() -> Iterator[tuple[str, Check]]:
    yield "rate of all-gather", partial(with_peers, _all_gather)
    yield "rate of reduce-scatter", partial(with_peers, _reduce_scatter)
    # This comes first, since workspaces that are already there would not be counted.
    yield "memory of all-to-all", partial(with_all_to_all, _all_to_all_memory)
    for name, nbytes in _ALL_TO_ALL_SIZES.items():
        yield f"rate of all-to-all, {name}", partial(with_all_to_all, partial(_all_to_all, nbytes))


def _buffers(
    site: Site, group: Communicator, shard_dtype: torch.dtype, nbytes: int = 64 * 2**20
) -> tuple[Tensor, Tensor]:
    """A shard, and a whole tensor in bfloat16 that has about `nbytes` on a device."""
    numel = nbytes // 2 // (_CPU_SCALE if site.device.type == "cpu" else 1)
    shard = torch.ones(max(numel // group.size // 256, 1) * 256, dtype=shard_dtype, device=site.device)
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


def _all_to_all(nbytes: int, site: Site) -> Outcome:
    """Both ways from a bfloat16 gradient to its sum in float32, between the same ranks."""
    group = site.open_nodes().shard
    standard = Communicator(group.process_group)
    total, gradient = _buffers(site, group, torch.float32, nbytes)
    wide = gradient.float()
    seconds = seconds_of(site, lambda: _send(group, total, gradient).finish_sums())
    ratio = seconds / seconds_of(site, lambda: _send(standard, total, wide.copy_(gradient)))
    notes = [f"{_rate(gradient, seconds)} with its sum, in {ratio:.2f} of a cast and reduce-scatter's time"]
    if ratio > _MARGIN:
        notes.append("HSDP_STANDARD_COLLECTIVES=1 would be faster")
    elif site.device.type in ALL_TO_ALL_BYTES:
        notes.append("it is off on this device unless you set HSDP_STANDARD_COLLECTIVES=0")
    return Outcome(PASSED, "; ".join(notes))


def _all_to_all_memory(site: Site) -> Outcome:
    """What the backend keeps after a group's first all-to-all, and what the sum takes while it runs."""
    memory = torch.get_device_module(site.device)
    if not hasattr(memory, "mem_get_info"):
        return Outcome(PASSED, "CPU ranks use no memory of a device")

    def outside_the_allocator() -> int:
        memory.synchronize()
        free, capacity = memory.mem_get_info()
        return capacity - free - memory.memory_reserved()

    fresh, _ = dist.new_subgroups(site.advised_shape[-1])  # the mesh's groups have sent one already
    open_links(Communicator(fresh), site.device)
    group = Communicator(fresh, exchanges=True)
    total, gradient = _buffers(site, group, torch.float32, max(_ALL_TO_ALL_SIZES.values()))
    held = outside_the_allocator()
    transfer = _send(group, total, gradient)
    memory.reset_peak_memory_stats()
    before = memory.memory_allocated()
    transfer.finish_sums()
    extra = memory.max_memory_allocated() - before
    kept = f"it keeps {max(outside_the_allocator() - held, 0) / 2**20:.0f} MiB outside torch's allocator"
    if extra < gradient.nbytes:
        return Outcome(PASSED, f"{kept}; the sum makes no wide copy")
    return Outcome(PASSED, f"{kept}; the sum is not one kernel: it takes {extra / 2**20:.0f} MiB more")
