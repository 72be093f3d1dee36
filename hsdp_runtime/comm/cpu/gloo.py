"""All-gather and reduce-scatter as point-to-point sends, which need none of gloo's temporary copies."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ...compat.distributed import job_timeout, open_gloo_group
from ...host.channel import HostChannel
from ..collectives import Communicator, Transfer
from .copies import add

#: Each channel's gloo groups, by their ranks. Opening one costs a socket for each pair of them.
_links: WeakKeyDictionary[HostChannel, dict[tuple[int, ...], Any]] = WeakKeyDictionary()


class PointToPointCommunicator(Communicator):
    """It sends over a gloo group of its own, whose network thread does not stall a sender."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        super().__init__(process_group, exchanges=True)
        self.uses_all_to_all = False
        ranks, links = tuple(dist.get_process_group_ranks(process_group)), _links.setdefault(self.channel, {})
        if ranks not in links:
            name = f"hsdp/{self.channel.name}/{ranks[0]}/{hash(ranks)}"
            timeout = job_timeout(process_group, torch.device("cpu"))
            with _new_threads_give_way():
                links[ranks] = open_gloo_group(name, self.rank, self.size, timeout)
        self._link = links[ranks]
        self._peers = [(self.rank + step) % self.size for step in range(1, self.size)]

    def all_gather(self, transfer: Transfer, outputs: Sequence[Tensor], shards: Sequence[Tensor]) -> None:
        for output, shard in zip(outputs, shards, strict=True):
            rows = output.view(self.size, -1).unbind()
            self._swap(transfer, [shard] * self.size, [rows[peer] for peer in self._peers], kind=0)
            rows[self.rank].copy_(shard)

    def reduce_scatter(
        self,
        transfer: Transfer,
        totals: Sequence[Tensor],
        messages: Sequence[Tensor],
        received: Sequence[Tensor] = (),
    ) -> None:
        for total, message in zip(totals, messages, strict=True):
            rows = message.view(self.size, -1).unbind()
            # One peer's row can arrive straight in the total, unless the total is wider.
            first = [total] if total.dtype is message.dtype else []
            others = [torch.empty_like(rows[0]) for _ in self._peers[len(first) :]]
            self._swap(transfer, rows, first + others, kind=1)
            transfer.sums.append(partial(add, total if first else total.zero_(), [*others, rows[self.rank]]))

    def _swap(
        self, transfer: Transfer, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], kind: int
    ) -> None:
        # gloo aborts the process on a message of the wrong size, so the size is part of the tag.
        tag = 2**30 + 2 * (incoming[0].nbytes % (2**29 - 3)) + kind
        for peer, into in zip(self._peers, incoming, strict=True):
            transfer.launch(self.channel, self._link.recv, [into], peer, tag)
        for peer in self._peers:
            transfer.launch(self.channel, self._link.send, [outgoing[peer]], peer, tag)


@contextmanager
def _new_threads_give_way() -> Iterator[None]:
    """Threads started inside inherit Linux's batch policy, under which waking up preempts no other thread.

    gloo's network thread spins on a lock that a sender holds. With no core to spare, it would preempt that
    sender and then spin for a whole time slice.
    """
    changed = False
    with suppress(AttributeError, OSError):  # another system, or a sandbox that forbids it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
