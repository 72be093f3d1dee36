"""All-gather and reduce-scatter as point-to-point sends, which need none of gloo's temporary copies."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ..collectives import Communicator, Transfer
from ..host import HostChannel
from .copies import add


class PointToPointCommunicator(Communicator):
    """It sends over the host channel, whose network thread does not stall a sender."""

    def __init__(self, process_group: dist.ProcessGroup, channel: HostChannel) -> None:
        super().__init__(process_group, exchanges=True)
        self._link = channel.group
        self._addresses = [channel.ranks.index(rank) for rank in dist.get_process_group_ranks(process_group)]
        self._peers = [(self.rank + step) % self.size for step in range(1, self.size)]

    def all_gather(self, transfer: Transfer, outputs: Sequence[Tensor], shards: Sequence[Tensor]) -> None:
        for output, shard in zip(outputs, shards, strict=True):
            rows = output.view(self.size, -1).unbind()
            self._swap(transfer, [shard] * self.size, [rows[peer] for peer in self._peers], kind=0)
            rows[self.rank].copy_(shard)

    def reduce_scatter(
        self, transfer: Transfer, totals: Sequence[Tensor], messages: Sequence[Tensor]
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
        link, addresses, works = self._link, self._addresses, transfer.works
        try:
            for peer, into in zip(self._peers, incoming, strict=True):
                works.append(link.recv([into], addresses[peer], tag))
            for peer in self._peers:
                works.append(link.send([outgoing[peer]], addresses[peer], tag))
        except RuntimeError as error:
            works.insert(0, _Refused(error))


class _Refused:
    """A closed connection fails at once. Raising in the wait instead lets the error name the unit."""

    def __init__(self, error: RuntimeError) -> None:
        self._error = error

    def wait(self) -> None:
        raise self._error
