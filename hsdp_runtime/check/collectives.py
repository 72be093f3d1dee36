"""Each collective and dtype that the runtime relies on, issued as it issues them, against known values."""

import os
from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from ..comm.collectives import Transfer
from .outcome import SKIPPED, Outcome, compare
from .site import Site
from .worker import Check

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_ROW = 1024
# bfloat16 adds up this many integers below 8 exactly, in any order.
_TERMS = 32


def collective_checks() -> Iterator[tuple[str, Check]]:
    kinds = {
        "all-gather": (_all_gather, (*_FLOATS, torch.uint8)),  # all other dtypes travel as bytes
        "reduce-scatter": (_reduce_scatter, _FLOATS),
        "all-reduce sum": (_sum, _FLOATS),
        "all-reduce max": (_maximum, (torch.float32,)),
        "broadcast": (_broadcast, (torch.uint8,)),
    }
    for name, (collective, dtypes) in kinds.items():
        for dtype in dtypes:
            label = f"{name}, {str(dtype).removeprefix('torch.')}"
            yield label, partial(with_peers, partial(collective, dtype=dtype))
    yield "host channel", partial(with_peers, _host_channel)


def with_peers(check: Check, site: Site) -> Outcome:
    return check(site) if site.size > 1 else Outcome(SKIPPED, "needs two ranks")


def with_all_to_all(check: Check, site: Site) -> Outcome:
    """It also runs where the all-to-all is off by default, so that the user can decide on it."""
    setting = os.environ.get("HSDP_STANDARD_COLLECTIVES", "").strip() or "0"
    with mock.patch.dict(os.environ, HSDP_STANDARD_COLLECTIVES=setting):
        ranks = site.open_nodes().shard
        if ranks.size > 1 and ranks.widens:
            return check(site)
    return Outcome(SKIPPED, "the runtime uses no all-to-all here")


def _values(site: Site, rank: int) -> Tensor:
    """Integers that differ between ranks. Every rank adds to the sum, but only a few to each element."""
    stride = -(-site.size // _TERMS)
    values = torch.randint(1, 8, (max(_ROW, stride),), generator=torch.Generator().manual_seed(rank))
    return values * (torch.arange(len(values)) % stride == rank % stride)


def _everyones(site: Site) -> Tensor:
    return torch.stack([_values(site, rank) for rank in range(site.size)])


def _all_gather(site: Site, dtype: torch.dtype) -> Outcome:
    mine = _values(site, site.rank).to(dtype).to(site.device)
    message = mine.new_zeros(site.size * len(mine))
    site.group.all_gather(transfer := Transfer(), [message], [mine])
    transfer.wait("an all-gather")
    return compare(message, _everyones(site).flatten())


def _reduce_scatter(site: Site, dtype: torch.dtype) -> Outcome:
    # Each row is rolled by its index, so that a rank which gets another's row finds out.
    mine = _values(site, site.rank)
    message = torch.cat([mine.roll(row) for row in range(site.size)]).to(dtype).to(site.device)
    total = message.new_zeros(len(mine))
    site.group.reduce_scatter(transfer := Transfer(), [total], [message])
    transfer.wait("a reduce-scatter")
    transfer.finish_sums()
    return compare(total, _everyones(site).sum(0).roll(site.rank))


def _sum(site: Site, dtype: torch.dtype) -> Outcome:
    message = _values(site, site.rank).to(dtype).to(site.device)
    site.group.all_reduce(Transfer(), message).wait("an all-reduce")
    return compare(message, _everyones(site).sum(0))


def _maximum(site: Site, dtype: torch.dtype) -> Outcome:
    # Each rank alone has the greatest value of some element.
    places = torch.arange(max(_ROW, site.size))
    message = (places + (places - site.rank) % site.size).to(dtype).to(site.device)
    site.group.all_reduce(Transfer(), message, dist.ReduceOp.MAX).wait("an all-reduce")
    return compare(message, places + site.size - 1)


def _broadcast(site: Site, dtype: torch.dtype) -> Outcome:
    message = _values(site, site.rank).to(dtype).to(site.device)
    site.group.broadcast(message, "a broadcast")
    return compare(message, _values(site, 0))


def _host_channel(site: Site) -> Outcome:
    return compare(torch.tensor(site.channel.share(site.rank)), torch.arange(site.size))
