"""The parameters of a unit that travel together: one mesh, one format, one flat shard, both directions."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from weakref import ref

import torch
from torch import Tensor

from ..comm.accelerator import BufferPool
from ..comm.collectives import GATHER, Communicator, Traffic, Transfer
from ..options import Options
from .encoding import PLAIN
from .format import Format, OffloadedFormat
from .hooked_format import HookedFormat
from .layout import ShardLayout, layout_for
from .param import ShardedParam
from .reduction import Reduction
from .unsharded import unsharded_class

Allocate = Callable[[int, torch.dtype], Tensor]
Gradients = Mapping[ShardedParam, Tensor | None]
_grad_dtype = attrgetter("grad_dtype")


def _kind(param: ShardedParam) -> object:
    return (
        param.topology,
        param.dtype,
        param.param_dtype,
        param.on_host,
        bool(param.shape),
        param.encoding.has_hooks,
    )


def in_group_order(params: Iterable[ShardedParam]) -> list[ShardedParam]:
    kinds: dict[object, list[ShardedParam]] = {}
    for param in params:
        kinds.setdefault(_kind(param), []).append(param)
    return [param for alike in kinds.values() for param in alike]


def make_groups(params: Sequence[ShardedParam], options: Options, traffic: Traffic) -> list["ParamGroup"]:
    """One for each run of parameters that can travel together."""
    return [ParamGroup(list(alike), options, traffic) for _, alike in groupby(params, _kind)]


class Gather:
    """A group's all-gather in flight. Small weights arrive in `message`, and large ones in `buffer`."""

    __slots__ = ("buffer", "dtype", "layout", "message", "nbytes", "transfer")

    def __init__(self, dtype: torch.dtype, layout: ShardLayout, transfer: Transfer) -> None:
        self.dtype, self.layout, self.transfer, self.nbytes = dtype, layout, transfer, 0
        self.message: Tensor | None = None
        self.buffer: Tensor | None = None


class ParamGroup:
    """It moves bytes when it is told to. When that happens is the scheduler's business."""

    def __init__(self, params: list[ShardedParam], options: Options, traffic: Traffic) -> None:
        first = params[0]
        self.params, self.topology, self._options, self._traffic = params, first.topology, options, traffic
        # Scalars are not split, so they are gathered from this rank alone.
        self._shards = self.topology.shard if first.shape else Communicator()
        kind = OffloadedFormat if first.on_host else Format
        self.format: Format = kind(first.dtype, first.param_dtype, self.topology.accelerator)
        if first.encoding.has_hooks:
            self.format = HookedFormat(self.format, params, options)
        #: Whether some of its weights are shown as tensor subclasses.
        self.is_encoded = any(param.encoding is not PLAIN for param in params)
        dtypes = (self.format.dtype, self.format.compute_dtype)
        shapes, dims = [param.shape for param in params], [param.dim for param in params]
        self.layout = layout_for(shapes, dtypes, self._shards.size, self.topology.device, dims)
        #: The parameters' shards are views of this, until the program gives one of them other memory.
        self.shard: Tensor | None = None
        self._views = [
            (param.counter, param.shape, param.stride, start, param, unsharded_class(param.own_class))
            for param, start in zip(params, self.layout.starts, strict=True)
        ]
        #: The last unsharded buffer, for as long as the program keeps a view of it.
        self._lent: ref[torch.UntypedStorage] | None = None
        #: Level 1 adds up gradients here, unsharded. None stands for one that only other ranks have.
        self.accumulated: dict[ShardedParam, Tensor | None] = {}
        #: Those of the latest plan, and older ones that still hold gradients.
        self.reductions: list[Reduction] = []
        self._plan: tuple[object, list[Reduction]] = None, []

    def flatten(self, pool: BufferPool) -> None:
        self.shard = self.format.allocate(self.layout.width, pool).zero_()
        for param, offset in zip(self.params, self.layout.offsets, strict=True):
            param.move_into(self.shard[offset:])

    @property
    def memory(self) -> list[tuple[Tensor, int]]:
        """The memory of the shards, and how many of our tensors refer to each piece."""
        return (
            [(each.local, 1) for each in self.params]
            if self.shard is None
            else [(self.shard, 1 + len(self.params))]
        )

    # From shards to weights

    def _flat_copy(self, pool: BufferPool) -> Tensor:
        """A program may go on using a tensor that it assigned to `.data`, so such shards stay apart."""
        shard = self.format.allocate(self.layout.width, pool)
        for param, offset in zip(self.params, self.layout.offsets, strict=True):
            shard.narrow(0, offset, param.local.numel()).copy_(param.local.view(-1))
        return shard

    @property
    def bytes_to_gather(self) -> int:
        """At least what `start_gather` allocates. The pool rounds its buffers up by a sixteenth at most."""
        layout, format = self.layout, self.format
        arriving = self._shards.size * layout.packed_width * 17 // 16 + layout.unsharded_numel * bool(
            layout.large
        )
        copies = layout.width * (format.on_host * format.dtype.itemsize + format.compute_dtype.itemsize)
        return arriving * format.compute_dtype.itemsize + copies

    def start_gather(self, dtype: torch.dtype, pool: BufferPool, allocate: Allocate) -> Gather:
        shard, ranks = self._flat_copy(pool) if self.shard is None else self.shard, self._shards.size
        shard, layout = self.format.prepare(shard, self.layout, dtype)
        gather, outputs = Gather(dtype, layout, Transfer(self._traffic.labels[GATHER])), []
        if layout.packed_width:
            gather.message = pool.take(ranks * layout.packed_width, dtype)
            outputs.append(gather.message)
        if layout.large:
            buffer = gather.buffer = allocate(layout.unsharded_numel, dtype)
            outputs += [buffer.narrow(0, start, length) for start, length in layout.spans]
        if outputs:
            issue = partial(self._all_gather, gather.transfer, outputs, layout.splits)
            gather.transfer.buffers.append(shard)
            self.format.send(shard, dtype, gather.transfer, issue)
            gather.nbytes = ranks * layout.width * dtype.itemsize if ranks > 1 else 0
        return gather

    def _all_gather(
        self, transfer: Transfer, outputs: list[Tensor], splits: list[int], shard: Tensor
    ) -> None:
        parts = shard.split_with_sizes(splits) if len(outputs) > 1 else [shard]
        self._shards.all_gather(transfer, outputs, parts)

    def finish_gather(self, gather: Gather, pool: BufferPool, allocate: Allocate) -> Tensor:
        """Make the compute stream wait, and return the unsharded buffer."""
        self._traffic.wait(GATHER, gather.transfer)
        layout = gather.layout
        buffer = allocate(layout.unsharded_numel, gather.dtype) if gather.buffer is None else gather.buffer
        if gather.message is not None:
            layout.packings[gather.dtype].unpack(gather.message, buffer)
            pool.give_back(gather.message)
        for index, order in layout.interleaved.items():
            order.restore(buffer[layout.starts[index] :])
        return buffer

    def discard_gather(self, gather: Gather, pool: BufferPool) -> None:
        self._traffic.wait(GATHER, gather.transfer)
        if gather.message is not None:
            pool.give_back(gather.message)

    def lend(self, buffer: Tensor) -> None:
        """Let go of an unsharded buffer. Whoever has a view of a weight keeps its bytes."""
        self._lent = ref(buffer.untyped_storage())

    @property
    def is_lent(self) -> bool:
        return self._lent is not None and self._lent() is not None

    def reclaim(self, buffer: Tensor) -> Tensor:
        """If views of the last buffer live on, bring them up to date and use that buffer again."""
        lent, self._lent = self._lent() if self._lent else None, None
        if lent is None or lent.nbytes() < buffer.nbytes:
            return buffer
        return buffer.new_empty(0).set_(lent, 0, buffer.shape, (1,)).copy_(buffer)

    def _hooked(self, buffer: Tensor) -> HookedFormat | None:
        """The format, if `buffer` holds what its hooks made and not the parameters' values."""
        format = self.format
        return format if isinstance(format, HookedFormat) and buffer.dtype is format.wire_dtype else None

    def param_at(self, buffer: Tensor, offset: int) -> ShardedParam:
        """The parameter that an element of an unsharded buffer belongs to."""
        if self.is_encoded and (hooked := self._hooked(buffer)):
            return hooked.param_at(offset)
        starts, positions = self.layout.by_start
        return self.params[positions[bisect_right(starts, offset) - 1]]

    def unsharded_params(self, buffer: Tensor, as_stored: bool = False) -> list[Tensor]:
        """A view of `buffer` for each parameter, with no autograd history yet.

        Unless `as_stored`, each has the tensor subclass that its module expects.
        """
        if self.is_encoded and (hooked := self._hooked(buffer)):
            return hooked.decode(buffer)
        weights = []
        for counter, shape, stride, start, param, kind in self._views:
            weight = counter.detach()
            weight.data = buffer.as_strided(shape, stride, start)  # this keeps the version counter
            weight.__dict__, weight.__class__ = param.attributes, kind
            weights.append(weight)
        if self.is_encoded and not as_stored:
            return [param.encoding.show(weight) for param, weight in zip(self.params, weights, strict=True)]
        return weights

    # From gradients to shards

    def plan(self, trainable: Sequence[bool]) -> list[Reduction]:
        """The reductions that carry the gradients of the `trainable` parameters, one for each dtype."""
        key = trainable, [*map(_grad_dtype, self.params)]
        if key != self._plan[0]:
            kinds: dict[torch.dtype, list[ShardedParam]] = {}
            for param, trains in zip(self.params, trainable, strict=True):
                if trains:
                    kinds.setdefault(param.grad_dtype, []).append(param)
            planned = [self._reduction(params) for params in kinds.values()]
            holding = [reduction for reduction in self.reductions if reduction.held]
            self.reductions, self._plan = list(dict.fromkeys(holding + planned)), (key, planned)
        return self._plan[1]

    def _reduction(self, params: list[ShardedParam]) -> Reduction:
        for old in self.reductions:
            if old.params == params and old.grad_dtype == params[0].grad_dtype:
                return old
        return Reduction(params, self.format, self._shards, self._options, self._traffic)

    def accumulate(self, grads: Gradients) -> None:
        """Add the gradients of this group's trainable parameters to `accumulated`, with no communication."""
        for param in self.params:
            if param.param.requires_grad:
                total, grad = self.accumulated.setdefault(param, None), grads.get(param)
                if grad is not None and total is not None:
                    total.add_(grad)
                elif grad is not None:
                    wide = torch.promote_types(
                        param.grad_dtype, self._options.reduce_dtype or param.grad_dtype
                    )
                    self.accumulated[param] = grad.new_zeros(
                        grad.shape, dtype=wide, layout=torch.strided
                    ).add_(grad)

    def forget_gradients(self) -> None:
        """Start afresh, without waiting for what is in flight."""
        self.accumulated, self.reductions, self._plan = {}, [], (None, [])
