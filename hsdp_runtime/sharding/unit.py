"""A unit's weights, and whether they are gathered. When that happens is the scheduler's business."""

import copy
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakMethod, ref

import torch
from torch.autograd.graph import increment_version

from ..comm.mesh import Topology
from ..compat.dispatch import internal
from ..compat.tensors import storage_id, version_of
from ..errors import HSDPError
from ..options import Options, ShardLevel
from .bucket import Bucket, Gather, Named, split_into_buckets
from .gradients import Gradients
from .param import ShardedParam
from .pool import BufferPool
from .stand_in import make_stand_ins
from .traffic import GATHER, Traffic

UNIT_ID_BITS = 38


class Unit:
    """Parameters that are gathered and freed as a whole.

    Freeing only drops references, so whoever keeps a view of a weight keeps its bytes.
    """

    #: Set by the scheduler: what gives a stand-in its history, when its parameter is thawed while gathered.
    on_thaw: WeakMethod[Callable[[ShardedParam, torch.Tensor], None]]

    def __init__(
        self,
        name: str,
        originals: Sequence[Named],
        blank: set[str],
        topology: Topology,
        options: Options,
        pool: BufferPool,
    ) -> None:
        self.topology, self.options, self.pool = topology, options, pool
        self.buckets = [
            Bucket(part, blank, topology, options) for part in split_into_buckets(originals, topology)
        ]
        self.params = [param for bucket in self.buckets for param in bucket.params]
        self.shards = [param.param for param in self.params]
        self.frees_early = options.level == ShardLevel.SHARD_OPT_GRAD_PARAM
        self._copies_made = 0
        topology.channel.units_made += 1
        self._start_life(name, topology.channel.units_made)

    def _start_life(self, name: str, unit_id: int) -> None:
        self.traffic = Traffic(name, unit_id, self.topology.channel)
        self.gradients = Gradients(self.params, self.topology, self.options, self.traffic)
        #: One flat buffer of gathered weights for each bucket, or none.
        self.buffers: list[torch.Tensor] = []
        self.bucket_by_storage: dict[int, int] = {}
        #: Gathered in the shards' own dtype by `unsharded()`. While it is set, gathers are local.
        self.pinned: list[torch.Tensor] | None = None
        # A device's allocator caches by itself, and pooling every unit's weights would never free them.
        self._pools_weights = self.frees_early and not self.topology.accelerator.asynchronous
        self.incoming: list[Gather] = []
        self._lent: dict[int, ref[torch.UntypedStorage]] = {}
        self.counters = [param.counter for param in self.params]
        self.is_parallel = any(param.parallel_spec for param in self.params)
        self._has_weights = False
        self._versions = list(map(version_of, self.shards))
        for param in self.params:
            param.unit = ref(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Unit":
        self.check()
        twin = memo[id(self)] = object.__new__(Unit)
        for name in ("topology", "options", "pool", "buckets", "params", "shards", "frees_early"):
            setattr(twin, name, copy.deepcopy(getattr(self, name), memo))
        twin._copies_made = 0
        self._copies_made += 1
        # Derived, not counted, so that a copy made on one rank alone leaves the ids of other models equal.
        twin._start_life(self.name, hash((self.id, self._copies_made)) % 2**UNIT_ID_BITS)
        return twin

    @property
    def name(self) -> str:
        return self.traffic.name

    @property
    def id(self) -> int:
        """Equal on all ranks, and distinct among the units on those ranks."""
        return self.traffic.unit_id

    def check(self) -> None:
        for param in self.params:
            param.check()

    def notice_edits(self) -> bool:
        """Whether a shard was written in place since the last call. Graphs that saved it will then raise."""
        versions = list(map(version_of, self.shards))
        if versions == self._versions:
            return False
        edited = [
            param for param, old, new in zip(self.params, self._versions, versions, strict=True) if old != new
        ]
        increment_version([param.counter for param in edited])
        for param in edited:
            param.blank = False
        self._versions = versions
        return True

    def _check_has_weights(self) -> None:
        for param in self.params:
            if param.blank:
                raise HSDPError(
                    f"'{param.name}' was built on the meta device and has no weights yet. "
                    "Call load_pretrained(), load() or init_weights() first."
                )
        self._has_weights = True

    def _start(self, full_precision: bool) -> list[Gather]:
        if not (self._has_weights or full_precision):
            self._check_has_weights()
        gathers, size = [], 0
        for bucket in self.buckets:
            gathers.append(
                bucket.start_gather(bucket.dtype if full_precision else bucket.compute_dtype, self.pool)
            )
            size += gathers[-1].traffic
        self.traffic.issued(GATHER, size)
        return gathers

    def _arrived(self, gathers: list[Gather]) -> list[Gather]:
        for gather in gathers:
            self.traffic.wait(GATHER, gather.transfer)
        return gathers

    @internal("gather")
    def start_gather(self) -> None:
        if self.incoming:
            self._drop_incoming()
        self.incoming = self._start(False)

    @internal("unpack")
    def finish_gather(self) -> None:
        gathers, self.incoming = self.incoming, []
        allocate = self.pool.take if self._pools_weights else self.topology.accelerator.empty
        targets = self.buffers or self._reclaim()
        self._set_buffers(
            [
                gather.unpack(into, allocate)
                for gather, into in zip(self._arrived(gathers), targets, strict=True)
            ]
        )

    def _reclaim(self) -> list[Any]:
        """Buffers that someone kept a view of. Gathering into them keeps those views up to date."""
        buffers: list[torch.Tensor | None] = [None] * len(self.buckets)
        for index, lent in self._lent.items():
            if (storage := lent()) is not None:
                bucket = self.buckets[index]
                empty = torch.empty(0, dtype=bucket.compute_dtype, device=storage.device)
                buffers[index] = empty.set_(storage, 0, (bucket.gathered_numel,), (1,))
        self._lent = {}
        return buffers

    def _set_buffers(self, buffers: list[torch.Tensor]) -> None:
        self.buffers = buffers
        self.bucket_by_storage = {storage_id(buffer): index for index, buffer in enumerate(buffers)}
        if not self.traffic.peak_resident_bytes:
            self.traffic.peak_resident_bytes = sum(buffer.nbytes for buffer in buffers)

    @internal()
    def use_pinned(self) -> None:
        assert self.pinned is not None
        self._set_buffers(
            [whole.to(bucket.compute_dtype) for bucket, whole in zip(self.buckets, self.pinned, strict=True)]
        )

    @internal("gather")
    def gather_full_precision(self, into: Sequence[torch.Tensor] | None = None) -> list[torch.Tensor]:
        """Buffers of the caller's own, in the shards' dtypes. A collective."""
        self.check()
        targets: Sequence[torch.Tensor | None] = into or [None] * len(self.buckets)
        gathers = self._arrived(self._start(True))
        return [
            gather.unpack(target, self.topology.accelerator.empty)
            for gather, target in zip(gathers, targets, strict=True)
        ]

    @internal("gather")
    def serve_gather(self) -> None:
        """Take part in a gather that only other ranks need."""
        for gather in self._arrived(self._start(False)):
            gather.discard()

    @internal()
    def _drop_incoming(self) -> None:
        gathers, self.incoming = self.incoming, []
        for gather in self._arrived(gathers):
            gather.discard()

    def release(self) -> None:
        if self.incoming:
            self._drop_incoming()
        buffers, self.buffers, self.bucket_by_storage = self.buffers, [], {}
        if self.pinned is None:
            for index, buffer in enumerate(buffers):
                if not (self._pools_weights and self.pool.give_back(buffer)):
                    self._lent[index] = ref(buffer.untyped_storage())

    def stand_ins(self, buffers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The gathered value of each of `params`."""
        weights: list[torch.Tensor] = []
        for bucket, buffer in zip(self.buckets, buffers, strict=True):
            weights += make_stand_ins(bucket.params, bucket.starts, buffer)
        return weights
