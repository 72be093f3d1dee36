"""Asynchronous collectives on flat buffers, within what HCCL, NCCL and gloo all accept."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ..compat import distributed as backend
from ..host.channel import HostChannel

#: The kinds of a unit's collectives: within the shard group, and between the replicas.
SHARD_KINDS = GATHER, REDUCE_SCATTER = "all-gather", "reduce-scatter"
GATHER_OVER_REPLICAS, SCATTER_OVER_REPLICAS = "all-gather over replicas", "reduce-scatter over replicas"
ALL_REDUCE = "all-reduce"
REPLICA_KINDS = ALL_REDUCE, GATHER_OVER_REPLICAS, SCATTER_OVER_REPLICAS
KINDS = *SHARD_KINDS, *REPLICA_KINDS
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
#: For each process group, the channel of the mesh that it was last seen in.
channels_of_groups: WeakKeyDictionary[dist.ProcessGroup, HostChannel] = WeakKeyDictionary()
_NO_CHANNEL = HostChannel([0], None)


class Transfer:
    """Collectives in flight. Their buffers must stay alive and untouched until `wait` returns."""

    __slots__ = ("_channel", "_label", "_launched_at", "buffers", "sums", "works")

    def __init__(self, label: str | None = None) -> None:
        """`label` is the name under which a unit's collective will be logged."""
        self._label, self._channel, self._launched_at = label, _NO_CHANNEL, 0.0
        self.works: list[Any] = []
        self.buffers: list[Any] = []
        #: What is left to do after `wait`, where the backend only moved the bytes of a reduce-scatter.
        self.sums: list[Callable[[], object]] = []

    def __del__(self) -> None:
        # If a message's buffer dies first, gloo stops reading from that peer for good.
        if self.works and self._label is not None and self._channel is not _NO_CHANNEL:
            self._channel.log.orphans.append((self.works, self.buffers))

    def launch(self, channel: HostChannel, collective: Callable[..., Any], *args: Any) -> None:
        """Call `collective`, which returns a `Work`. That can block too, as when a device's queue is full."""
        link, log = channel.link, channel.log
        if link.failure is not None:
            link.require_working()
        self._channel = channel
        what, start = self._label or "a collective", monotonic()
        self._launched_at = self._launched_at or start
        link.waiting, log.launching, link.progress = what, self._label, link.progress + 1
        try:
            self.works.append(collective(*args))
        except BaseException as error:
            if _comes_from_the_network(error):
                raise link.give_up(what, start, _cause(error)) from error
            raise
        finally:
            link.waiting = log.launching = None

    def wait(self, what: str) -> float:
        """Make the current stream wait; on a CPU that is the host. Returns the host's seconds."""
        # On HCCL a second wait, or a Work kept alive, affects later collectives on the same storage.
        works, self.works, link, start = self.works, [], self._channel.link, monotonic()
        link.waiting = what
        try:
            for work in works:
                work.wait()
        except RuntimeError as error:  # the backend's timeout runs from the launch
            raise link.give_up(what, self._launched_at or start, _cause(error)) from error
        finally:
            link.waiting, link.progress = None, link.progress + 1
        self._channel.log.note_wait(what)
        self.buffers = []
        return monotonic() - start

    def finish_sums(self) -> None:
        sums, self.sums = self.sums, []
        for add in sums:
            add()


def _comes_from_the_network(error: BaseException) -> bool:
    """gloo has no class for its errors, but names its source file in each."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/" in str(error))


def _cause(error: BaseException) -> str:
    if re.search("timed out|timeout", str(error), re.IGNORECASE):
        return "Another rank did not come in time."
    return "The backend gave up, as it does when another rank has died."


class Communicator:
    """The ranks along one dimension of a mesh. With one rank, its collectives are copies.

    Each collective takes lists of contiguous tensors, and adds itself to `transfer`.
    """

    def __init__(self, process_group: dist.ProcessGroup | None = None, exchanges: bool = False) -> None:
        #: It is told of each launch and wait, and explains a failure.
        self.channel = channels_of_groups.get(process_group, _NO_CHANNEL) if process_group else _NO_CHANNEL
        self.size = process_group.size() if process_group else 1
        self.rank = process_group.rank() if process_group else 0
        self.process_group: Any = process_group if self.size > 1 else None
        #: Whether `reduce_scatter` takes messages in a narrower dtype than their sums.
        self.widens = exchanges or self.size == 1
        #: Whether it does so by an all-to-all, which needs buffers to receive into.
        self.uses_all_to_all = exchanges and self.size > 1

    def __deepcopy__(self, memo: dict[int, Any]) -> "Communicator":
        return self

    def all_gather(self, transfer: Transfer, outputs: Sequence[Tensor], shards: Sequence[Tensor]) -> None:
        """Fill each output with every rank's shard."""
        if self.size == 1:
            for output, shard in zip(outputs, shards, strict=True):
                output.copy_(shard)
            return
        if shards[0].dtype not in _FLOATS:
            outputs, shards = ([tensor.view(torch.uint8) for tensor in each] for each in (outputs, shards))
        self._issue(transfer, backend.all_gather, backend.all_gather_many, outputs, shards)

    def reduce_scatter(
        self,
        transfer: Transfer,
        totals: Sequence[Tensor],
        messages: Sequence[Tensor],
        received: Sequence[Tensor] = (),
    ) -> None:
        """Sum this rank's row of every rank's message into its total. An all-to-all fills `received`."""
        if self.size == 1:
            for total, message in zip(totals, messages, strict=True):
                total.copy_(message)
        elif totals[0].dtype is not messages[0].dtype:
            for parts in zip(totals, messages, received or map(torch.empty_like, messages), strict=False):
                self.exchange(transfer, *parts)
        else:
            if totals[0].is_complex():
                totals, messages = [*map(_real, totals)], [*map(_real, messages)]
            self._issue(transfer, backend.reduce_scatter, backend.reduce_scatter_many, totals, messages)

    def exchange(
        self, transfer: Transfer, total: Tensor, message: Tensor, received: Tensor, adds: bool = False
    ) -> None:
        """An all-to-all in half precision, summed by the receiver, moves half the bytes and casts nothing.

        The sum replaces `total`, unless it `adds` to it.
        """
        self.all_to_all(transfer, received, message)
        add_up = partial(torch.sum, received.view(self.size, -1), 0, dtype=total.dtype)
        transfer.sums.append((lambda: total.add_(add_up())) if adds else partial(add_up, out=total))

    def all_to_all(self, transfer: Transfer, received: Tensor, message: Tensor) -> None:
        """Row r of the flat `message` goes to rank r, and row r of `received` comes from it."""
        # It only moves bytes, and fp32 is the one dtype that torch_npu's documentation lists for it.
        words = received.view(torch.float32), message.view(torch.float32)
        transfer.launch(self.channel, backend.all_to_all, self.process_group, *words, [], [])
        transfer.buffers += received, message

    def _issue(
        self, transfer: Transfer, one: Any, many: Any, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> None:
        transfer.buffers += outputs, inputs
        if len(inputs) == 1:
            transfer.launch(self.channel, one, self.process_group, outputs[0], inputs[0])
        elif not inputs[0].is_cpu:  # NCCL fuses these into one launch; gloo would copy them
            transfer.launch(self.channel, many, self.process_group, outputs, inputs)
        else:
            for output, source in zip(outputs, inputs, strict=True):
                transfer.launch(self.channel, one, self.process_group, output, source)

    def all_reduce(self, transfer: Transfer, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Transfer:
        if self.size > 1:
            transfer.launch(self.channel, dist.all_reduce, _real(tensor), operation, self.process_group, True)
            transfer.buffers.append(tensor)
        return transfer

    def broadcast(self, tensor: Tensor, what: str) -> None:
        """Give a contiguous `tensor` the value that the first rank has."""
        if self.size > 1 and tensor.numel():
            source, transfer = dist.get_global_rank(self.process_group, 0), Transfer()
            raw = tensor.view(-1).view(torch.uint8)
            transfer.launch(self.channel, dist.broadcast, raw, source, self.process_group, True)
            transfer.wait(what)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor


class Traffic:
    """A unit's record of its collectives: counted for `stats`, and logged for the ranks to compare."""

    def __init__(self, name: str, unit_id: int, channel: HostChannel) -> None:
        self._channel = channel
        #: What stands for each kind of this unit's collectives in the log's digest.
        self._codes = {kind: len(KINDS) * unit_id + index for index, kind in enumerate(KINDS)}
        self.rename(name)
        self.reset()

    def rename(self, name: str) -> None:
        self.name = name
        self.labels = {kind: f"the {kind} of '{name}'" for kind in KINDS}

    def reset(self) -> None:
        self.counts = dict.fromkeys(KINDS, 0)
        self.bytes = dict.fromkeys(KINDS, 0)
        self.wait_seconds = 0.0
        self.peak_resident_bytes = 0

    def issued(self, kind: str, message_bytes: int, contents: int = 0) -> None:
        """`contents` tells apart the messages of one unit that carry different parameters."""
        self.counts[kind] += 1
        self.bytes[kind] += message_bytes
        self._channel.log.add(self.labels[kind], self._codes[kind] + contents)

    def wait(self, kind: str, transfer: Transfer) -> None:
        self.wait_seconds += transfer.wait(self.labels[kind])
