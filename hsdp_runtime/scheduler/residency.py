"""Units, and which of them are unsharded. Anyone may ask for a unit at any time; asking twice is free."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..comm.accelerator import BufferPool
from ..comm.collectives import GATHER, Traffic
from ..compat.autograd import internal
from ..compat.tensors import get_data, storage_id, storage_users, version_of
from ..errors import HSDPError
from ..options import Options, ShardLevel
from ..params.edits import Edits
from ..params.format import compute_dtype
from ..params.group import Allocate, Gather, ParamGroup, make_groups
from ..params.param import ShardedParam
from ..tensor.origin import Origin
from .coordinator import Coordinator, Lockstep

UNIT_ID_BITS = 38
_is_written = attrgetter("written")
_is_handed_out = attrgetter("is_handed_out")


class Phase(IntEnum):
    """The part of a step that a call belongs to, or that weights are needed for."""

    FORWARD = 0
    IDLE = 1  # a forward that trains, but left no graph on this rank
    REPLAY = 2  # a forward that a checkpoint runs again during backward
    BACKWARD = 3


class Residency(IntEnum):
    SHARDED = 0
    GATHERING = 1
    UNSHARDED = 2
    STALE = 3  # good for the backward of a forward that used it, but the shards may have changed since
    FULL_PRECISION = 4  # inside `unsharded()`, from whose buffers it is cast with no communication


@dataclass(frozen=True)
class Traits:
    """What the plan knows about the way that a unit is used."""

    #: How many modules make up the unit. One gather and one reduction serve a call of each.
    members: int
    holds_units: bool
    reshards_after_forward: bool
    #: False for an embedding, whose backward needs only the indices.
    backward_reads_weights: bool


class Unit:
    """Parameters that are unsharded and resharded together. Resharding only drops references."""

    def __init__(
        self,
        name: str,
        unit_id: int,
        params: Sequence[ShardedParam],
        traits: Traits,
        options: Options,
        coordinator: Coordinator,
        pool: BufferPool,
    ) -> None:
        #: Equal on all ranks, and distinct among the units on those ranks.
        self.id = unit_id
        self.traits, self.options, self.coordinator, self.pool = traits, options, coordinator, pool
        self.is_root = False
        self.traffic = Traffic(name, unit_id, coordinator.channel)
        self.params = list(params)
        self.shards = [param.param for param in self.params]
        self._origins = [param.origin for param in self.params]
        for index, origin in enumerate(self._origins):
            origin.set_number(unit_id, index)
        self.groups: list[ParamGroup] = []
        self.regroup(flatten=True)
        self.edits = Edits(self.params)
        self.is_parallel = any(param.parallel_spec for param in self.params)
        self.is_encoded = any(group.is_encoded for group in self.groups)
        self.residency = Residency.SHARDED
        #: One flat buffer of weights for each group, while unsharded.
        self.buffers: list[torch.Tensor] = []
        #: The same in the shards' own dtypes, inside `unsharded()`.
        self.full_precision: list[torch.Tensor] = []
        #: The parameters that the program has edited there, and that `edits` has already reported.
        self.edited_wholes: set[ShardedParam] = set()
        #: The gradients that autograd has delivered since the unit's last reduction.
        self.arrived: dict[ShardedParam, torch.Tensor] = {}
        #: The `PostBackwardFunction` nodes of its calls that some graph still holds, oldest first.
        self.nodes: WeakKeyDictionary[Any, None] = WeakKeyDictionary()
        self._incoming: list[Gather] = []
        # A device's allocator caches by itself, and a pool of units that stay unsharded would never shrink.
        self._pools_weights = traits.reshards_after_forward and not pool.accelerator.asynchronous
        self._is_initialised = False
        self._stamp: list[int] = []
        #: At level 1, what was last gathered of the weights that do not show their shards' values.
        self._hooked_shards: dict[ShardedParam, torch.Tensor] = {}
        self._copies_made = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "Unit":
        self._copies_made += 1
        # Derived, not counted, so that a copy made on one rank alone leaves the ids of other models equal.
        twin_id = hash((self.id, self._copies_made)) % 2**UNIT_ID_BITS
        params, pool = copy.deepcopy((self.params, self.pool), memo)
        twin = Unit(self.name, twin_id, params, self.traits, self.options, self.coordinator, pool)
        twin.is_root = self.is_root
        return twin

    @property
    def name(self) -> str:
        return self.traffic.name

    @property
    def unsharded_bytes(self) -> int:
        incoming = (each for gather in self._incoming for each in (gather.message, gather.buffer))
        return sum(buffer.nbytes for buffer in (*self.buffers, *incoming) if buffer is not None)

    def regroup(self, flatten: bool = False) -> None:
        """Make the groups anew, as after a change of dtype or device. No gradient may be pending."""
        self.groups = make_groups(self.params, self.options, self.traffic)
        for group in self.groups if flatten else ():
            group.flatten(self.pool)
        self.is_offloaded = any(group.format.on_host for group in self.groups)
        #: Whether some of its weights keep their own precision, though it has a `param_dtype`.
        self.has_mixed_dtypes = any(
            self.options.param_dtype not in (None, group.format.compute_dtype)
            and compute_dtype(group.format.dtype, self.options.param_dtype) is self.options.param_dtype
            and not group.params[0].encoding.is_packed
            for group in self.groups
        )
        self.find_memory()

    def find_memory(self) -> None:
        self._memory = [tensor for group in self.groups for tensor, _ in group.memory]

    def notice_edits(self) -> list[ShardedParam]:
        """The shards that operators wrote since the last call. Graphs that saved them will then raise."""
        if not any(map(_is_written, self._origins)):
            return []
        written, counted = [param for param in self.params if param.origin.written], []
        for param in written:
            param.origin.written, version = False, version_of(param.param)
            if version != param.version:  # a write through `.data` does not count, as with a plain tensor
                param.version, param.uninitialised = version, False
                counted.append(param)
        self.edits.outdate(counted)
        return written

    def may_have_changed(self) -> bool:
        """Since the last gather, also through `to_local()`. Other ranks may answer otherwise."""
        return self._stamp != [Origin.exposures, *map(version_of, self._memory)] or self.is_written

    @property
    def is_written(self) -> bool:
        return any(map(_is_written, self._origins))

    @internal()
    def require_current_weights(self) -> None:
        """Compare this rank's rows of the unsharded weights with its shards."""
        for param, weight in zip(self.params, self.weights(self.buffers, as_stored=True), strict=True):
            rows = self._hooked_shards[param] if param.encoding.has_hooks else weight[param.rows].contiguous()
            if not torch.equal(*(x.view(-1).view(torch.uint8) for x in (rows, param.local.to(rows)))):
                raise HSDPError(
                    f"'{param.name}' was written through to_local() inside a level-1 accumulation, where the "
                    "other ranks cannot learn of it. Write the parameter itself, on every rank."
                )
        self._take_stamp()

    def _take_stamp(self) -> None:
        self._stamp = [Origin.exposures, *map(version_of, self._memory)]
        # A kernel may write a local tensor that the program holds, and move no counter.
        if any(map(_is_handed_out, self._origins)) and self._has_other_users():
            self._stamp = []

    def _has_other_users(self) -> bool:
        """Whether tensors other than ours share the shards' memory. Offloaded units share blocks of it."""
        units = [each.unit for each in self.coordinator.schedulers.values()] if self.is_offloaded else [self]
        ours = Counter[torch.UntypedStorage]()
        for tensor, count in (each for unit in units for group in unit.groups for each in group.memory):
            ours[tensor.untyped_storage()] += count
        # The storage object is one more user.
        found = any(
            storage_users(storage_id(each)) > ours[each.untyped_storage()] + 1 for each in self._memory
        )
        for origin in () if found else self._origins:
            origin.is_handed_out = False
        return found

    def weights(self, buffers: Sequence[torch.Tensor], as_stored: bool = False) -> list[torch.Tensor]:
        """The unsharded value of each of `params`."""
        weights: list[torch.Tensor] = []
        for group, buffer in zip(self.groups, buffers, strict=True):
            weights += group.unsharded_params(buffer, as_stored)
        return weights

    @property
    def _allocate(self) -> Allocate:
        return self.pool.take if self._pools_weights else self.pool.accelerator.empty

    def _start(self, allocate: Allocate, full_precision: bool = False) -> list[Gather]:
        if not (self._is_initialised or full_precision):
            for param in self.params:
                if param.uninitialised:
                    raise HSDPError(
                        f"'{param.name}' was built on the meta device and has no weights yet. "
                        "Call load_pretrained(), load() or init_weights() first."
                    )
            self._is_initialised = True
        gathers, size, log = [], 0, self.coordinator.channel.log
        launches = log.launches
        try:
            for group in self.groups:
                dtype = group.format.dtype if full_precision else group.format.wire_dtype
                gathers.append(group.start_gather(dtype, self.pool, allocate))
                size += gathers[-1].nbytes
        except Exception:
            serve = partial(self.serve_gather, full_precision)
            self.coordinator.mode.note_interrupted(serve, log.launches - launches)
            raise
        self.traffic.issued(GATHER, size)
        return gathers

    @internal("gather")
    def start_gather(self) -> None:
        if self.residency is not Residency.SHARDED:
            self.reshard()
        self._take_stamp()
        if self.is_encoded and self.options.level == ShardLevel.SHARD_OPT:
            self._hooked_shards = {
                each: each.local.clone() for each in self.params if each.encoding.has_hooks
            }
        self._incoming, self.residency = self._start(self._allocate), Residency.GATHERING

    @internal("unpack")
    def finish_gather(self) -> None:
        gathers, self._incoming, self.residency = self._incoming, [], Residency.SHARDED
        self.buffers = [
            group.reclaim(group.finish_gather(gather, self.pool, self._allocate))
            for group, gather in zip(self.groups, gathers, strict=True)
        ]
        self.residency = Residency.UNSHARDED
        if not self.traffic.peak_resident_bytes:
            self.traffic.peak_resident_bytes = sum(buffer.nbytes for buffer in self.buffers)

    @internal("gather")
    def gather_full_precision(self) -> list[torch.Tensor]:
        """Buffers of the caller's own, in the shards' dtypes. A collective."""
        allocate = self.pool.accelerator.empty
        gathers = zip(self.groups, self._start(allocate, full_precision=True), strict=True)
        buffers = [group.finish_gather(gather, self.pool, allocate) for group, gather in gathers]
        self.pool.accelerator.finish_host_copies()
        return buffers

    @internal()
    def refresh_full_precision(self) -> None:
        """Show the new values of the shards that have been written inside `unsharded()`."""
        written = self.notice_edits()
        if not written:
            return
        self.edited_wholes.update(self.edits.take())
        for param in filter(self.edited_wholes.__contains__, written):
            raise HSDPError(
                f"Inside unsharded(), '{param.name}' was edited, and then its shard was written, as by an "
                "optimizer's step. One would undo the other, so leave the block between the two."
            )
        shown, fresh = (
            self.weights(each, True) for each in (self.full_precision, self.gather_full_precision())
        )
        for param, weight, value in zip(self.params, shown, fresh, strict=True):
            if param in written:
                get_data(weight).copy_(value)

    @internal()
    def cast_full_precision(self) -> None:
        pairs = zip(self.groups, self.full_precision, strict=True)
        self.buffers = [buffer.to(group.format.compute_dtype) for group, buffer in pairs]

    @internal("gather")
    def serve_gather(self, full_precision: bool = False) -> None:
        """Take part in a gather that only other ranks need."""
        self._discard(self._start(self.pool.accelerator.empty, full_precision))

    def _discard(self, gathers: list[Gather]) -> None:
        for group, gather in zip(self.groups, gathers, strict=True):
            group.discard_gather(gather, self.pool)

    def reshard(self) -> None:
        buffers, gathers, self.buffers, self._incoming = self.buffers, self._incoming, [], []
        if self.residency is Residency.FULL_PRECISION:
            return
        self.residency, self._hooked_shards = Residency.SHARDED, {}
        if gathers:
            self._discard(gathers)
        for group, buffer in zip(self.groups, buffers, strict=False):
            if not (self._pools_weights and self.pool.give_back(buffer)):
                group.lend(buffer)


class ResidencyManager:
    """A unit that reshards after forward stays while it is held or expected, and goes when another comes.

    The others stay until the last of their calls has had its backward.
    """

    def __init__(self) -> None:
        #: The units expected next.
        self.ahead: list[Unit] = []
        #: False inside `no_sync()`.
        self.sync = True
        self._resident: dict[Unit, None] = {}
        self._evictable: dict[Unit, None] = {}
        self._holds: dict[Unit, int] = {}

    def hold(self, unit: Unit) -> None:
        self._holds[unit] = self._holds.get(unit, 0) + 1

    def let_go(self, unit: Unit) -> None:
        self._holds[unit] -= 1
        if not self._holds[unit]:
            del self._holds[unit]

    def unshard(self, unit: Unit, phase: Phase, prefetch: bool = False) -> None:
        """Have `unit.buffers` ready on the current stream. With `prefetch`, start on the units ahead too."""
        self.evict(unit)
        forward = phase is Phase.FORWARD
        if unit.residency is Residency.FULL_PRECISION:
            unit.refresh_full_precision()
            if forward or not unit.buffers:
                unit.cast_full_precision()
        elif (phase is not Phase.BACKWARD or unit.traits.backward_reads_weights) and self._lacks(
            unit, forward
        ):
            unit.coordinator.mode.admit_gather(unit.id, forward, self.sync)
            self._start(unit)
        # The next gathers are issued before the wait for this one, so that the link never stands idle.
        for other in self.ahead if prefetch else ():
            if self._lacks(other, forward) and other.coordinator.mode.admit_prefetch(
                other.id, forward, self.sync
            ):
                self._start(other)
        if unit.residency is Residency.GATHERING:
            unit.finish_gather()

    def _lacks(self, unit: Unit, forward: bool) -> bool:
        if not unit.params or unit.residency is Residency.FULL_PRECISION:
            return False
        residency = unit.residency
        return (
            bool(unit.notice_edits())
            or residency is Residency.SHARDED
            or (forward and residency is Residency.STALE)
        )

    def _start(self, unit: Unit) -> None:
        unit.start_gather()
        self._resident[unit] = None
        if unit.traits.reshards_after_forward:
            self._evictable[unit] = None

    def serve(self, unit: Unit) -> None:
        """Inside `join()`, take part in a gather that others asked for, and keep it if it is needed soon."""
        if unit in self.ahead and unit.residency is Residency.SHARDED:
            self._start(unit)
        else:
            unit.serve_gather()

    def reshard(self, unit: Unit) -> None:
        self._resident.pop(unit, None)
        self._evictable.pop(unit, None)
        unit.reshard()

    def allow_eviction(self, unit: Unit) -> None:
        if unit in self._resident:
            self._evictable[unit] = None

    def evict(self, *spared: Unit) -> None:
        """Reshard the units that may go and that nothing holds or expects."""
        for unit in list(self._evictable):
            if not (unit in self._holds or unit in self.ahead or unit in spared):
                self.reshard(unit)

    def reshard_idle(self) -> None:
        """Reshard every unit that nothing holds."""
        self.ahead = []
        for unit in [unit for unit in self._resident if unit not in self._holds]:
            self.reshard(unit)

    def finish_prefetches(self) -> None:
        for unit in self.ahead:
            if unit in self._evictable and unit not in self._holds:
                self.reshard(unit)
            elif unit.residency is Residency.GATHERING:
                unit.finish_gather()
        self.ahead = []

    def invalidate(self) -> None:
        """The shards may have changed unseen, so the next forward gathers anew."""
        for unit in list(self._resident):
            if unit.residency is Residency.GATHERING:
                self.reshard(unit)
            elif unit.residency is Residency.UNSHARDED:
                unit.residency = Residency.STALE

    def revalidate(self, mode: Lockstep) -> None:
        """Keep what is unsharded for the next forward, unless any rank has seen a sign of a write."""
        kept = [unit for unit in self._resident if unit.residency is not Residency.STALE]
        suspects = [unit for unit in kept if unit.may_have_changed()]
        if self.sync or not mode.finishes_gradients or any(unit.options.level > 1 for unit in kept):
            if kept and mode.any_rank(bool(suspects)):
                self.invalidate()
        # Level 1 does not communicate inside `no_sync()`, so ranks may differ in their micro-batch counts.
        elif any(unit.is_written for unit in suspects):
            self.invalidate()
        else:
            for unit in suspects:
                unit.require_current_weights()

    def is_held(self, unit: Unit) -> bool:
        return unit in self._holds

    def refresh(self) -> None:
        """The shards have changed: reshard what is idle, and bring the weights in use up to date."""
        self.reshard_idle()
        self.invalidate()
        for unit in list(self._holds):
            if unit.residency is Residency.FULL_PRECISION:
                unit.refresh_full_precision()
            elif unit.buffers:
                self.unshard(unit, Phase.FORWARD)
