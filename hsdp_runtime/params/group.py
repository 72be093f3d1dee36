"""The parameters of a unit that travel together: one mesh, one format, one flat shard and one route."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import groupby
from weakref import WeakSet, ref

import torch
from torch import Tensor

from ..comm.accelerator import BufferPool
from ..comm.collectives import GATHER, GATHER_OVER_REPLICAS, Communicator, Traffic
from ..compat.interpreter import warmed
from ..compat.tensors import alias
from ..options import Options
from ..routes.gather import Allocate, Gather, GatherHop
from ..routes.layout import ShardLayout, layout_for, places_of
from .encoding import PLAIN
from .flat_shard import FlatShard
from .format import Format, OffloadedFormat
from .hooked_format import HookedFormat
from .node_copy import NodeCopy
from .param import ShardedParam
from .unsharded import unsharded_class


def _kind(param: ShardedParam) -> object:
    # Frozen weights stay apart from those that each step changes, so that they cross the replicas only once.
    route = param.over_replicas and (param.started_frozen,)
    return (
        param.topology,
        route,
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


def runs_of_alike(params: Sequence[ShardedParam]) -> list[list[ShardedParam]]:
    """Each can be one group."""
    return [list(alike) for _, alike in groupby(params, _kind)]


class ParamGroup:
    """It moves bytes when it is told to. When that happens is the scheduler's business."""

    def __init__(
        self, params: list[ShardedParam], options: Options, traffic: Traffic, offloaded: WeakSet[FlatShard]
    ) -> None:
        first = params[0]
        self.params, self.topology, self.options, self.traffic = params, first.topology, options, traffic
        # Scalars are not split, so they are gathered from this rank alone.
        self.ranks = self.topology.shard if first.shape else Communicator()
        kind = OffloadedFormat if first.on_host else Format
        self.format: Format = kind(first.dtype, first.param_dtype, self.topology.accelerator)
        if first.encoding.has_hooks:
            self.format = HookedFormat(self.format, params, options)
        #: Whether some of its weights are shown as tensor subclasses.
        self.is_encoded = any(param.encoding is not PLAIN for param in params)
        dtypes = (self.format.dtype, self.format.compute_dtype)
        shapes, dims = [param.shape for param in params], [param.dim for param in params]
        self.layout = layout_for(shapes, dtypes, self.ranks.size, self.topology.device, dims)
        stored = self.layout_over_replicas(params, dtypes) if first.over_replicas else self.layout
        self.shard = FlatShard(params, self.format, stored, offloaded)
        #: For each dtype that weights are gathered in, the hops from the shard to them.
        self.routes = {dtype: self._plan_route(dtype) for dtype in dtypes}
        #: What the first of two hops has brought, in the compute dtype.
        self.node_copy = self._new_node_copy(self.format.compute_dtype)
        self._places = places_of(tuple(shapes), tuple(self.layout.starts))
        self._counters = [param.counter for param in params]
        self._attributes = [param.attributes for param in params]
        self._classes = [unsharded_class(param.own_class) for param in params]
        #: The last unsharded buffer, for as long as the program keeps a view of it.
        self._viewed: ref[torch.UntypedStorage] | None = None

    def layout_over_replicas(
        self, params: Sequence[ShardedParam], dtypes: tuple[torch.dtype, ...]
    ) -> ShardLayout:
        shapes, dims = [each.node_shape for each in params], [each.dim for each in params]
        dims = [dim * bool(shape.numel()) for shape, dim in zip(shapes, dims, strict=True)]
        return layout_for(shapes, dtypes, self.topology.replicate.size, self.topology.device, dims)

    def _plan_route(self, dtype: torch.dtype) -> list[GatherHop]:
        casts, traffic = self.format.casts_for(dtype), self.traffic
        if not self.params[0].over_replicas:
            return [GatherHop(self.ranks, self.layout, dtype, casts, traffic, GATHER)]
        return [
            GatherHop(
                self.topology.replicate, self.shard.layout, dtype, casts, traffic, GATHER_OVER_REPLICAS
            ),
            GatherHop(self.ranks, self.layout, dtype, None, traffic, GATHER),
        ]

    def _new_node_copy(self, dtype: torch.dtype) -> NodeCopy | None:
        *first, last = self.routes[dtype]
        return NodeCopy(self.shard, first[0], last.layout) if first else None

    def allocate_gather(self, pool: BufferPool, allocate: Allocate) -> Gather:
        """For the last hop. A first hop must have been started."""
        format = self.format
        hop = self.routes[format.compute_dtype][-1]
        if self.node_copy is not None:
            return Gather(hop, self.node_copy.finish(), pool, allocate)
        shard = self.shard.read(pool)
        self.shard.note_copy()
        if isinstance(format, HookedFormat):  # its hooks decide anew each time what travels
            shard, layout = format.encode(shard, self.layout)
            hop = GatherHop(self.ranks, layout, shard.dtype, [], self.traffic, GATHER)
        return Gather(hop, shard, pool, allocate)

    def allocate_gather_of_values(self, is_rounded: bool, pool: BufferPool) -> Gather:
        """The shards' present values, perhaps rounded to the compute dtype. It takes a first hop itself."""
        dtype = self.format.compute_dtype if is_rounded else self.format.dtype
        if copy := self._new_node_copy(dtype):
            copy.start(pool)
        shard = copy.finish() if copy else self.shard.read(pool)
        return Gather(self.routes[dtype][-1], shard, pool, pool.accelerator.empty)

    def free_copies(self) -> None:
        """Free what it keeps on the device between gathers."""
        if self.node_copy is not None:
            self.node_copy.free()
        for layout in (self.layout, self.shard.layout):
            for packing in layout.packings.values():
                packing.free_table()

    def write_back(self, param: ShardedParam, weight: Tensor) -> None:
        """Keep an edit that the module made to its unsharded `weight`."""
        param.write_back(weight)
        if self.node_copy is not None:
            self.node_copy.part_of(param).copy_(weight.detach()[param.node_rows])

    def release(self, buffer: Tensor) -> None:
        """Let go of an unsharded buffer. Whoever has a view of a weight keeps its bytes."""
        self._viewed = ref(buffer.untyped_storage())

    @property
    def is_viewed(self) -> bool:
        return self._viewed is not None and self._viewed() is not None

    def reclaim(self, buffer: Tensor) -> Tensor:
        """If views of the last buffer live on, bring them up to date and use that buffer again."""
        viewed, self._viewed = self._viewed() if self._viewed else None, None
        if viewed is None or viewed.nbytes() < buffer.nbytes:
            return buffer
        return buffer.new_empty(0).set_(viewed, 0, buffer.shape, (1,)).copy_(buffer)

    def _hooked(self, buffer: Tensor) -> HookedFormat | None:
        """The format, if `buffer` holds what its hooks made and not the parameters' values."""
        format = self.format
        return format if isinstance(format, HookedFormat) and buffer.dtype is torch.uint8 else None

    def counter_at(self, buffer: Tensor, offset: int) -> Tensor:
        """The version counter of the weight that an element of an unsharded buffer belongs to."""
        if self.is_encoded and (hooked := self._hooked(buffer)):
            return hooked.param_at(offset).counter
        starts, positions = self.layout.by_start
        return self._counters[positions[bisect_right(starts, offset) - 1]]

    def unsharded_params(self, buffer: Tensor, as_stored: bool = False) -> list[Tensor]:
        """A view of `buffer` for each parameter, with no autograd history yet.

        Unless `as_stored`, each has the tensor subclass that its module expects.
        """
        if self.is_encoded and (hooked := self._hooked(buffer)):
            return hooked.decode(buffer)
        weights, attributes = [*map(Tensor.detach, self._counters)], warmed(self._attributes)
        for index, (shape, strides, offset) in enumerate(self._places):
            weight = weights[index]
            weight.data = alias(buffer, shape, strides, offset)  # this keeps the version counter
            weight.__dict__, weight.__class__ = attributes[index], self._classes[index]
        if self.is_encoded and not as_stored:
            return [param.encoding.show(weight) for param, weight in zip(self.params, weights, strict=True)]
        return weights
