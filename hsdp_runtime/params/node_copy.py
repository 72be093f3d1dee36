"""Under `shard_over_replicas`, this rank's copy of the shard that it would hold without that option."""

from torch import Tensor

from ..comm.accelerator import BufferPool
from ..compat.tensors import copy_all
from ..routes.gather import Gather, GatherHop
from ..routes.layout import ShardLayout
from .flat_shard import FlatShard
from .param import ShardedParam


class NodeCopy:
    """One hop across the replicas fills it. Until the shards change, every gather then starts from here."""

    def __init__(self, shard: FlatShard, hop: GatherHop, layout: ShardLayout) -> None:
        self._shard, self._hop, self._layout = shard, hop, layout
        self._shapes = [param.node_shape for param in shard.params]
        self.bytes_to_allocate = hop.bytes_to_allocate + 2 * layout.width * hop.dtype.itemsize
        self.values: Tensor | None = None
        self._gather: Gather | None = None
        self._epoch = -1

    @property
    def is_current(self) -> bool:
        """This is equal on all ranks."""
        return self._epoch == self._shard.epoch.value

    def start(self, pool: BufferPool) -> None:
        """A collective. If it raises, nothing has been issued."""
        hop, empty = self._hop, pool.accelerator.empty
        self.free()
        shard = self._shard.read(pool)
        # Before the launch, since a collective in flight would count as another user of the shard's memory.
        self._shard.note_copy()
        gather = Gather(hop, shard, pool, empty)
        self.values = empty(self._layout.width, hop.dtype)
        gather.launch()
        hop.traffic.issued(hop.kind, hop.nbytes)
        self._gather, self._epoch = gather, self._shard.epoch.value

    def free(self) -> None:
        if self._gather is not None:
            self._gather.discard()
        self._gather, self.values, self._epoch = None, None, -1

    def finish(self) -> Tensor:
        assert self.values is not None
        if self._gather is not None:
            arrived = self._hop.layout.wholes(self._gather.finish(), self._shapes)
            copy_all(self._layout.parts(self.values, self._shapes), arrived)
            self._gather = None
        return self.values

    def part_of(self, param: ShardedParam) -> Tensor:
        return self._layout.parts(self.finish(), self._shapes)[self._shard.params.index(param)]
