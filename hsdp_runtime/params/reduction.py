"""The way of some gradients from autograd's unsharded tensors to the averaged shards in `.grad`."""

from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum
from functools import reduce
from zlib import crc32

import torch
from torch import Tensor

from ..comm.accelerator import BufferPool
from ..comm.collectives import REDUCE_SCATTER, SCATTER_OVER_REPLICAS
from ..compat.interpreter import warmed
from ..compat.tensors import aliases
from ..errors import HSDPError
from ..options import Policy
from ..routes.layout import ShardLayout, layout_for, places_of
from ..routes.reduce import AllReduce, AllReduceHop, Dtypes, Scatter, ScatterHop
from .group import ParamGroup
from .param import ShardedParam

#: Unsharded gradients. None stands for one that only other ranks have.
ByParam = Mapping[ShardedParam, Tensor | None]


class Stage(IntEnum):
    """How far a gradient has come. It may wait at a stage for those of later micro-batches."""

    SCATTERING = 0  # on the first hop, which sums it over the shard group
    SCATTERED = 1
    AVERAGING = 2  # scaled, and on the second hop, which sums it over the replicas
    AVERAGED = 3


SCATTERING, SCATTERED, AVERAGING, AVERAGED = Stage


class Reduction:
    """The compute stream allocates the buffers and waits for the collectives. All arithmetic on large
    tensors runs on the reduce stream.
    """

    def __init__(self, params: list[ShardedParam], group: ParamGroup, policy: Policy) -> None:
        first, topology = params[0], group.topology
        self.params, self.group, self._policy = params, group, policy
        self._stream = topology.accelerator.reduce_stream
        self.grad_dtype = grad_dtype = first.grad_dtype
        #: The dtype of the sums.
        self.dtype = grad_dtype if grad_dtype.is_complex else group.options.reduce_dtype or grad_dtype
        if not topology.can_reduce(self.dtype):
            raise HSDPError(
                f"The gradient of '{first.name}' is {self.dtype}, which this device cannot reduce. "
                "Pass reduce_dtype=torch.float32."
            )
        # A narrow `reduce_dtype` saves traffic. It should not cost precision between micro-batches too.
        self._sum_dtype = torch.promote_types(
            torch.float32 if self.dtype is torch.float16 else self.dtype, grad_dtype
        )
        # The mean is over all ranks that have a loss. An expert's mesh has fewer, but each of its ranks
        # brings the gradients from the tokens that others sent it.
        self._losses = first.data_parallel.size
        # The mean's divisor is applied to the shard. A sum in fp16 could overflow and a mean underflow, so
        # there the divisor's square root comes before the sums, and the rest after them.
        self._root = (
            2 ** (((self._losses - 1).bit_length() + 1) // 2) if self.dtype is torch.float16 else None
        )
        first_hop = self._plan_first_hop()
        self.hops = first_hop, self._plan_second_hop(first_hop.layout)
        shapes = tuple(param.local_shape for param in params)
        self._places = places_of(shapes, tuple(self.hops[1].layout.offsets))
        #: Equal on ranks whose messages carry the same parameters.
        self.checksum = crc32(" ".join(param.name for param in params).encode())
        #: The flat shards of gradients at each stage.
        self.held: dict[Stage, list[Tensor]] = {}
        #: The parameters for which this rank has contributed a gradient.
        self.produced: set[ShardedParam] = set()
        #: The last scale, with the tensor that an operator would otherwise make of it in every call.
        self._last_scale: tuple[float, Tensor] | None = None
        self._scatter: Scatter | None = None
        self._average: Scatter | AllReduce | None = None

    def _plan_first_hop(self) -> ScatterHop:
        group, ranks, made = self.group, self.group.ranks, self.group.format.compute_dtype
        # Level 1 adds up micro-batches before it sends them, and half precision would round that sum.
        is_narrow = (made.itemsize, self.dtype) == (2, torch.float32) and self._policy.reduces_each_backward
        dtypes = Dtypes(made, made if is_narrow and ranks.widens else self.dtype, self.dtype)
        shapes, dims = [param.shape for param in self.params], [param.dim for param in self.params]
        layout = layout_for(shapes, (dtypes.message,), ranks.size, group.topology.device, dims)
        also = None if shapes[0] else group.topology.shard
        return ScatterHop(ranks, layout, dtypes, 1 / (self._root or 1), group.traffic, REDUCE_SCATTER, also)

    def _plan_second_hop(self, scattered: ShardLayout) -> ScatterHop | AllReduceHop:
        group, replicas, dtype = self.group, self.group.topology.replicate, self.dtype
        if not self.params[0].over_replicas:
            return AllReduceHop(replicas, scattered, dtype, group.traffic)
        layout = group.layout_over_replicas(self.params, (dtype,))
        return ScatterHop(
            replicas, layout, Dtypes(dtype, dtype, dtype), 1, group.traffic, SCATTER_OVER_REPLICAS
        )

    @property
    def bytes_to_allocate(self) -> int:
        """What both hops take on a rank with no gradients."""
        first, second = self.hops
        return first.bytes_to_allocate + first.layout.width * self.dtype.itemsize + second.bytes_to_allocate

    # The first hop

    def prepare_scatter(self, grads: ByParam, pool: BufferPool) -> Scatter:
        """A missing gradient counts as zeros. Nothing has changed if this raises."""
        hop, earlier = self.hops[0], self.held.get(SCATTERED)
        # Adding to the sum of earlier micro-batches in place saves a second shard while this one travels.
        adds = hop.exchanges and self._sum_dtype is self.dtype
        tensors = [grads.get(param) for param in self.params]
        scatter = hop.allocate(tensors, pool, earlier[0] if earlier and adds else None)
        scatter.fill()
        return scatter

    def start_scatter(self, scatter: Scatter, grads: ByParam) -> None:
        scatter.launch()
        if scatter.adds:
            del self.held[SCATTERED]
        self._scatter, self.held[SCATTERING] = scatter, [scatter.total]
        for param in self.params:
            if grads.get(param) is not None:
                self.produced.add(param)

    def finish_scatter(self, pool: BufferPool) -> None:
        """Wait for the messages, and add their sum to that of earlier micro-batches."""
        if (scatter := self._scatter) is None:
            return
        scatter.wait()
        totals = [*self.held.get(SCATTERED, ()), scatter.total]
        if len(totals) > 1 or scatter.has_sums:
            self._stream.keep(totals, *(transfer.sums for transfer in scatter.transfers))
            if len(totals) > 1 and totals[0].dtype is not self._sum_dtype:
                wide = pool.accelerator.empty(len(scatter.total), self._sum_dtype)
                totals = [self._stream.run(wide.copy_, totals[0]), *totals[1:]]
            totals = [self._stream.run(self._sum_up, scatter, totals)]
        self._scatter, self.held[SCATTERED] = None, totals
        del self.held[SCATTERING]
        for position in scatter.finish():
            raise HSDPError(
                f"The gradient of '{self.params[position].name}' was overwritten while it was being sent. A "
                "backward function or hook must not reuse a tensor that it has returned. Return a clone."
            )

    def _sum_up(self, scatter: Scatter, totals: list[Tensor]) -> Tensor:
        scatter.add_up()
        return reduce(self._add, totals)

    def _add(self, total: Tensor, more: Tensor) -> Tensor:
        return total.to(self._sum_dtype).add_(more)

    # The second hop

    def start_average(self, pool: BufferPool) -> None:
        """Scale, and start the sum over the replicas. While one is under way, newer gradients wait."""
        if SCATTERED not in self.held or AVERAGING in self.held:
            return
        (first, hop), empty = self.hops, pool.accelerator.empty
        (total,) = self.held[SCATTERED] or [empty(first.layout.width, self.dtype)]
        if hop.ranks.size == 1 and not self.group.format.on_host:  # there are no replicas
            self._stream.keep(total)
            self._stream.run(self._scale_for_average, total)
            self.held.setdefault(AVERAGED, []).append(total)
            del self.held[SCATTERED]
            return
        is_too_wide = total.dtype is not self.dtype and hop.ranks.size > 1
        message = empty(len(total), self.dtype) if is_too_wide else total
        is_cut = self.params[0].over_replicas
        average = hop.allocate(first.layout.parts(message, self._node_shapes) if is_cut else [message], pool)
        self._stream.keep(total, message, average.total)
        self._stream.run(self._scale_and_launch, total, message, average)
        if hop.nbytes or is_cut:
            hop.traffic.issued(hop.kind, hop.nbytes)
        self._average, self.held[AVERAGING] = average, [average.total]
        del self.held[SCATTERED]

    @property
    def _node_shapes(self) -> list[torch.Size]:
        return [param.node_shape for param in self.params]

    def _scale_and_launch(self, total: Tensor, message: Tensor, average: Scatter | AllReduce) -> None:
        self._scale_for_average(total)
        if message is not total:
            message.copy_(total)
        average.fill()
        average.launch()

    def _scale_for_average(self, total: Tensor) -> None:
        if self._root is None:
            self._scale(total, self.hops[0].layout, self._policy.grad_scale)

    def _scale(self, total: Tensor, layout: ShardLayout, factor: float) -> None:
        """Multiply by `factor`, and divide by each parameter's divisor."""
        divisors = [param.divisor for param in self.params]
        if divisors.count(divisors[0]) < len(divisors):
            for divisor, offset, size in zip(divisors, layout.offsets, layout.chunks, strict=True):
                total.narrow(0, offset, size).mul_(factor / (divisor or self._losses))
        elif (scale := factor / (divisors[0] or self._losses)) != 1:
            if self._last_scale is None or self._last_scale[0] != scale:
                wide = torch.promote_types(self._sum_dtype, torch.float32)
                self._last_scale = scale, torch.tensor(scale, dtype=wide, device="cpu")
            total.mul_(self._last_scale[1])

    def wait_for_average(self) -> None:
        average, self._average = self._average, None
        if average is not None:
            average.wait()
            average.finish()

    def finish_average(self, pool: BufferPool) -> None:
        if AVERAGING in self.held:
            self.wait_for_average()
            totals = [self.group.format.store_gradient(total, pool) for total in self.held[AVERAGING]]
            self.held.setdefault(AVERAGED, []).extend(totals)
            del self.held[AVERAGING]

    # The end of the way

    def merge_averages(self) -> None:
        """Keep one sum of what has been averaged. The reduce stream must have finished with it."""
        if len(self.held.get(AVERAGED, ())) > 1:
            self.held[AVERAGED] = [reduce(self._add, self.held[AVERAGED])]

    def publish(self, used: Sequence[bool]) -> list[ShardedParam]:
        """Add the gradients that some rank `used` to `.grad`, and return their parameters."""
        self.merge_averages()
        (total,) = self.held[AVERAGED]
        if self._root is not None:
            total = total.to(torch.promote_types(total.dtype, self.grad_dtype))
            self._scale(total, self.hops[1].layout, self._policy.grad_scale * self._root)
        parts = aliases(total if total.dtype is self.grad_dtype else total.to(self.grad_dtype), self._places)
        self.held, self.produced, updated = {}, set(), []
        for param, part, is_used in zip(warmed(self.params), parts, used, strict=True):
            if is_used or param.fills_zeros:
                param.add_to_grad(part)
                updated.append(param)
        return updated

    def wait(self) -> None:
        """Wait for what is in flight without adding it up, which only `discard` may follow."""
        if self._scatter is not None:
            self._scatter.wait()
        if self._average is not None:
            self._average.wait()

    def discard(
        self, params: Collection[ShardedParam], zeroed: Collection[ShardedParam], keeps_stages: bool
    ) -> None:
        """See `Gradients.discard`."""
        if all(param in params and param not in zeroed for param in self.params):
            stages = [max(stage, SCATTERED) for stage in self.held] if keeps_stages else []
            self.held, self.produced = {stage: [] for stage in stages}, set()
            self._scatter = self._average = None
            return
        for index, param in enumerate(self.params):
            for stage, totals in self.held.items() if param in params else ():
                layout = self.hops[stage >= AVERAGING].layout
                for total in totals:
                    total.narrow(0, layout.offsets[index], layout.chunks[index]).zero_()
        self.produced -= {param for param in params if param not in zeroed}
