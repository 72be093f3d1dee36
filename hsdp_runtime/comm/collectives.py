"""Asynchronous collectives on flat buffers, within what HCCL, NCCL and gloo all accept."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .accelerator import Accelerator
from .host import HostChannel, waited_in_vain

# torch 2.13 renamed both.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_REDUCE_SCATTER = (
    "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
)
_SENT_AS_THEY_ARE = (torch.float32, torch.bfloat16, torch.float16)

Add = Callable[[torch.Tensor, Sequence[torch.Tensor]], None]


class Transfer:
    """Collectives in flight. Their buffers must stay untouched until `wait` returns."""

    def __init__(
        self,
        works: Sequence[Any] = (),
        orphans: list[Any] | None = None,
        then: Callable[[], None] | None = None,
    ) -> None:
        self._works, self._orphans, self._then = works, orphans, then

    def __del__(self) -> None:
        # If a message's buffer dies first, gloo stops reading from that peer for good.
        if self._works and self._orphans is not None:
            self._orphans.extend(self._works)

    def wait(self, what: str) -> None:
        """Make the current stream wait; on a CPU that is the host."""
        # On HCCL a second wait, or a Work kept alive, affects later collectives on the same storage.
        works, then, self._works, self._then = self._works, self._then, (), None
        try:
            for work in works:
                work.wait()
        except RuntimeError as error:
            raise waited_in_vain(what) from error
        if then:
            then()


class Group:
    """One dimension of a mesh. With one member it has no collectives to issue."""

    def __init__(
        self, process_group: dist.ProcessGroup | None = None, orphans: list[Any] | None = None
    ) -> None:
        self._orphans = orphans
        self.size = process_group.size() if process_group else 1
        self.rank = process_group.rank() if process_group else 0
        self.process_group: Any = process_group if self.size > 1 else None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    def all_gather(self, message: torch.Tensor, mine: torch.Tensor) -> Transfer:
        """Fill `message` with every rank's row. `mine` is either exactly this rank's row of it, or apart."""
        if message.dtype not in _SENT_AS_THEY_ARE:
            message, mine = message.view(torch.uint8), mine.view(torch.uint8)
        return self._issue(getattr(dist, _ALL_GATHER), message, mine)

    def reduce_scatter(self, total: torch.Tensor, message: torch.Tensor, add: Add) -> Transfer:
        """Sum this rank's row of every rank's `message` into `total`."""
        return self._issue(getattr(dist, _REDUCE_SCATTER), _real(total), _real(message))

    def all_reduce(self, tensor: torch.Tensor, operation: Any = dist.ReduceOp.SUM) -> Transfer:
        return self._issue(dist.all_reduce, _real(tensor), operation) if self.size > 1 else Transfer()

    def broadcast(self, tensor: torch.Tensor, what: str) -> None:
        """Give a contiguous `tensor` the value that the group's first rank has."""
        if self.size > 1 and tensor.numel():
            source = dist.get_global_rank(self.process_group, 0)
            self._issue(dist.broadcast, tensor.view(-1).view(torch.uint8), source).wait(what)

    def _issue(self, collective: Callable[..., Any], *args: Any) -> Transfer:
        return Transfer([collective(*args, group=self.process_group, async_op=True)], self._orphans)


class PointToPointGroup(Group):
    """gloo's own gather and reduce-scatter copy through temporaries; sends straight into place do not.

    They go over the host channel, whose network thread does not stall them.
    """

    def __init__(self, process_group: dist.ProcessGroup, channel: HostChannel) -> None:
        super().__init__(process_group, channel.orphans)
        self._link = channel.group
        self._addresses = [channel.ranks.index(rank) for rank in dist.get_process_group_ranks(process_group)]

    def all_gather(self, message: torch.Tensor, mine: torch.Tensor) -> Transfer:
        rows = message.view(self.size, -1).unbind()
        works = self._swap([mine] * self.size, [rows[peer] for peer in self._peers()], kind=0)
        if rows[self.rank].data_ptr() != mine.data_ptr():
            rows[self.rank].copy_(mine)
        return Transfer(works, self._orphans)

    def reduce_scatter(self, total: torch.Tensor, message: torch.Tensor, add: Add) -> Transfer:
        rows = message.view(self.size, -1).unbind()
        others = [torch.empty_like(total) for _ in range(self.size - 2)]
        works = self._swap(rows, [total, *others], kind=1)
        return Transfer(works, self._orphans, lambda: add(total, [*others, rows[self.rank]]))

    def _peers(self) -> list[int]:
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    def _swap(
        self, outgoing: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor], kind: int
    ) -> list[Any]:
        # gloo aborts the process on a message of the wrong size, so the size is part of the tag.
        tag = 2**30 + 2 * (incoming[0].nbytes % (2**29 - 3)) + kind
        link, addresses, peers = self._link, self._addresses, self._peers()
        try:
            works = [
                link.recv([into], addresses[peer], tag) for peer, into in zip(peers, incoming, strict=True)
            ]
            return works + [link.send([outgoing[peer]], addresses[peer], tag) for peer in peers]
        except RuntimeError as error:
            return [_Refused(error)]


class _Refused:
    """A connection that is already closed fails at once. The wait can say which unit it was for."""

    def __init__(self, error: RuntimeError) -> None:
        self._error = error

    def wait(self) -> None:
        raise self._error


def group_for(process_group: dist.ProcessGroup, device: Accelerator, channel: HostChannel) -> Group:
    standard = os.environ.get("HSDP_STANDARD_COLLECTIVES", "0") not in ("", "0")
    on_gloo = not device.asynchronous and "gloo" in dist.get_backend_config(process_group)
    if on_gloo and not standard:
        return PointToPointGroup(process_group, channel)
    return Group(process_group, channel.orphans)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor
