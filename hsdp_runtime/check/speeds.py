"""Times each rank and each link by itself. A collective runs at the pace of the slowest, and names none."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist

from .collectives import with_peers
from .outcome import PASSED, Outcome
from .rates import seconds_of
from .site import Site
from .worker import Check

#: A rank or link is named if it takes this many times as long as the median one.
_MUCH_SLOWER = 1.5
#: Other work on a host only ever adds time, so the best of several tries counts.
_TRIES = 8
_NAMED = 8


def speed_checks() -> Iterator[tuple[str, Check]]:
    yield "rate of each rank", partial(with_peers, _ranks)
    yield "rate of each link", partial(with_peers, _links)


def _best_seconds(site: Site, work: Callable[[], object]) -> float:
    return min(seconds_of(site, work) for _ in range(_TRIES))


def _ranks(site: Site) -> Outcome:
    width = 256 if site.device.type == "cpu" else 2048
    matrix = torch.ones(width, width, dtype=torch.float32, device=site.device)
    seconds = site.channel.share(_best_seconds(site, lambda: matrix @ matrix))
    rates = {_name(site, rank): 2 * width**3 / each / 1e12 for rank, each in enumerate(seconds)}
    summary, warnings = _judge(rates, "TFLOP/s")
    return Outcome(PASSED, summary, "\n".join(warnings))


def _links(site: Site) -> Outcome:
    """Every pair within a node, and each rank with its like on the two neighbouring nodes."""
    mesh = site.open_nodes().mesh  # a group's first call needs all its ranks, and a round leaves some out
    kinds = [("between nodes", ring_rounds), ("within a node", all_pairs_rounds)][-mesh.ndim :]
    if mesh.ndim == 1 and len(set(site.hosts)) > 1:  # the ranks do not form nodes of one size
        kinds = [("between neighbouring ranks", ring_rounds)]
    summaries, warnings = [], []
    for group, (kind, rounds) in zip(mesh.get_all_groups(), kinds, strict=True):
        rates: dict[tuple[int, int], float] = {}
        for rank, measured in enumerate(site.channel.share(_time_links(site, group, rounds(group.size())))):
            for peer, rate in measured:  # a link is as slow as its slower end found it
                link = min(rank, peer), max(rank, peer)
                rates[link] = min(rate, rates.get(link, rate))
        summary, slow = _judge(
            {f"the link of {_name(site, a)} and {_name(site, b)}": rate for (a, b), rate in rates.items()},
            "GB/s",
        )
        summaries.append(f"{kind}: {summary}")
        warnings += slow
    return Outcome(PASSED, "; ".join(summaries), "\n".join(warnings))


#: In a round, no rank is in two pairs.
Rounds = list[list[tuple[int, int]]]


def all_pairs_rounds(size: int) -> Rounds:
    pairs = [(a, b) for a in range(size) for b in range(a + 1, size)]
    return [[pair for pair in pairs if sum(pair) % size == total] for total in range(size)]


def ring_rounds(size: int) -> Rounds:
    line = [(a, a + 1) for a in range(size - 1)]
    return [line[::2], line[1::2], [(0, size - 1)] if size > 2 else []]


def _time_links(site: Site, group: dist.ProcessGroup, rounds: Rounds) -> list[tuple[int, float]]:
    """This rank's peers, each with the GB/s that flow in one direction while both are busy."""
    sent = torch.ones(2**18 if site.device.type == "cpu" else 2**23, dtype=torch.float32, device=site.device)
    received, me, rates = torch.empty_like(sent), group.rank(), []

    def exchange(peer: int) -> None:
        both = [dist.P2POp(dist.isend, sent, peer, group), dist.P2POp(dist.irecv, received, peer, group)]
        # A backend that does not fuse the two runs them in order, so one end must receive first.
        for work in dist.batch_isend_irecv(both if site.rank < peer else both[::-1]):
            work.wait()

    for pairs in rounds:
        site.channel.distinct(None)  # all ranks begin the round together
        for pair in pairs:
            if me in pair:
                peer = dist.get_global_rank(group, sum(pair) - me)
                rates.append((peer, sent.nbytes / _best_seconds(site, partial(exchange, peer)) / 1e9))
    return rates


def _name(site: Site, rank: int) -> str:
    return f"rank {rank} on {site.hosts[rank]}"


def _judge(rates: dict[str, float], unit: str) -> tuple[str, list[str]]:
    """A summary, and a line for each of the slowest that is much slower than the rest."""
    median = statistics.median_high(rates.values())
    slow = sorted((rate, name) for name, rate in rates.items() if rate * _MUCH_SLOWER < median)
    lines = [f"Slow: {name} reaches {rate:.3g} {unit}; the median is {median:.3g}." for rate, name in slow]
    if len(lines) > _NAMED:
        lines[_NAMED:] = [f"Slow: {len(lines) - _NAMED} more."]
    return f"median {median:.3g} {unit}, least {min(rates.values()):.3g}", lines
