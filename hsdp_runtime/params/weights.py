"""A unit's unsharded weights: whether they exist, and whether they still show what the shards hold."""

from collections.abc import Iterator, Sequence
from enum import IntEnum

import torch
from torch import Tensor

from ..comm.accelerator import BufferPool
from ..comm.collectives import GATHER, Traffic
from ..compat.autograd import internal
from ..compat.tensors import get_data, version_of
from ..errors import HSDPError
from ..options import Policy
from ..routes.gather import Gather
from .edits import Edits
from .group import ParamGroup
from .param import ShardedParam


class Residency(IntEnum):
    SHARDED = 0
    GATHERING = 1
    UNSHARDED = 2
    FULL_PRECISION = 3  # inside `unsharded()`, from whose buffers they are cast with no communication


SHARDED, GATHERING, UNSHARDED, FULL_PRECISION = Residency


class Weights:
    """They are current as long as the epochs of their shards are those at which they were gathered.

    Resharding only drops references.
    """

    def __init__(
        self,
        params: list[ShardedParam],
        groups: list[ParamGroup],
        policy: Policy,
        traffic: Traffic,
        pool: BufferPool,
    ) -> None:
        self._params, self._groups, self._policy, self._traffic = params, groups, policy, traffic
        self.pool, self.edits = pool, Edits(params)
        self.residency = SHARDED
        #: One flat buffer for each group, while unsharded.
        self.buffers: list[Tensor] = []
        #: The same in the shards' own dtypes, inside `unsharded()`.
        self.full_precision: list[Tensor] = []
        #: Inside `unsharded(readonly=True)` those are in the compute dtype, so that a call casts nothing.
        self.is_readonly = False
        #: The parameters that the program has edited there, and that `edits` has already reported.
        self.edited_wholes: set[ShardedParam] = set()
        self._incoming: list[Gather] = []
        self._gathered_at: list[int] = []
        self._counted_at: list[int] = []
        self._is_initialised = False
        #: At level 1, what was last gathered of the weights that do not show their shards' values.
        self._hooked_shards: dict[ShardedParam, Tensor] = {}

    @property
    def name(self) -> str:
        return self._traffic.name

    def tensors(self) -> Iterator[Tensor]:
        """The buffers that it holds, or that are being filled for it."""
        copies = (group.node_copy.values for group in self._groups if group.node_copy)
        incoming = (gather.buffer for gather in self._incoming)
        return (each for each in (*self.buffers, *incoming, *copies) if each is not None)

    @property
    def unsharded_bytes(self) -> int:
        """What resharding would free."""
        incoming = (each for gather in self._incoming for each in (gather.message, gather.buffer))
        return sum(buffer.nbytes for buffer in (*self.buffers, *incoming) if buffer is not None)

    def views(self, buffers: Sequence[Tensor], as_stored: bool = False) -> list[Tensor]:
        """The unsharded value of each parameter."""
        weights: list[Tensor] = []
        for index, group in enumerate(self._groups):
            weights += group.unsharded_params(buffers[index], as_stored)
        return weights

    # Whether they are current

    def count_writes(self) -> list[int]:
        """Note which parameters have been written, so that a graph which saved the old weights will raise.

        Returns the epochs of the groups.
        """
        epochs = [group.shard.epoch.value for group in self._groups]
        if epochs != self._counted_at:
            self._counted_at = epochs
            self._outdate_written()
        return self._counted_at

    def _outdate_written(self) -> None:
        # A write through `.data` does not count, as with a plain tensor.
        if written := [param for param in self._params if param.version != version_of(param.param)]:
            for param in written:
                param.version, param.uninitialised = version_of(param.param), False
            self.edits.outdate(written)

    @property
    def is_lacking(self) -> bool:
        """Whether a use needs a gather first."""
        if self.residency is SHARDED:
            return bool(self._params)
        return self.residency is not FULL_PRECISION and self.count_writes() != self._gathered_at

    def copied_groups(self, only_node_copies: bool) -> list[tuple[int, ParamGroup]]:
        """The groups, with their indices, of which the next forward would use an existing copy."""
        if self.full_precision and not only_node_copies:
            return []
        is_whole = not only_node_copies and bool(self.buffers or self._incoming)
        return [
            (index, group)
            for index, group in enumerate(self._groups)
            if (group.node_copy.is_current if group.node_copy else is_whole and not self.is_lacking)
        ]

    @internal()
    def require_current(self, index: int) -> None:
        """Where the ranks cannot ask one another, compare a group's shards with its copy of them."""
        group = self._groups[index]
        if group.node_copy is not None:
            copies = [group.node_copy.part_of(param)[param.rows_of_node] for param in group.params]
        elif group.params[0].encoding.has_hooks:
            copies = [self._hooked_shards[param] for param in group.params]
        else:
            weights = group.unsharded_params(self.buffers[index], as_stored=True)
            copies = [weight[param.rows] for param, weight in zip(group.params, weights, strict=True)]
        for param, rows in zip(group.params, copies, strict=True):
            if not torch.equal(
                *(x.reshape(-1).view(torch.uint8) for x in (rows.contiguous(), param.local.to(rows)))
            ):
                raise HSDPError(
                    f"'{param.name}' was written through to_local() inside a level-1 accumulation or join(), "
                    "where the other ranks cannot learn of it. Write the parameter itself, on every rank."
                )
        group.shard.take_stamp()

    # From shards to weights

    def require_values(self) -> None:
        if self._is_initialised:
            return
        self.count_writes()
        for param in self._params:
            if param.uninitialised:
                raise HSDPError(
                    f"'{param.name}' was built on the meta device and has no weights yet. "
                    "Call load_pretrained(), load() or init_weights() first."
                )
        self._is_initialised = True

    @property
    def bytes_to_allocate(self) -> int:
        """What the last hop of a gather takes."""
        return sum(group.routes[group.format.compute_dtype][-1].bytes_to_allocate for group in self._groups)

    @internal("gather_over_replicas")
    def start_first_hops(self) -> None:
        """Refresh the node copies that are out of date. After an error, another call goes on from there."""
        for group in self._groups:
            if group.node_copy is not None and not group.node_copy.is_current:
                group.node_copy.start(self.pool)

    @internal("unpack")
    def finish_first_hops(self) -> None:
        for group in self._groups:
            if group.node_copy is not None and group.node_copy.values is not None:
                group.node_copy.finish()

    @property
    def _is_pooled(self) -> bool:
        """A device's allocator caches by itself, and a pool of units that stay would never shrink."""
        return self._policy.reshards_after_forward and not self.pool.accelerator.asynchronous

    def _launch(self, gathers: list[Gather]) -> list[Gather]:
        size = 0
        for gather in gathers:
            gather.launch()
            size += gather.hop.nbytes
        self._traffic.issued(GATHER, size)
        return gathers

    @internal("gather")
    def start_gather(self) -> None:
        if self.residency is not SHARDED:
            self.reshard()
        if not self._policy.reduces_each_backward:
            self._hooked_shards = {
                each: each.local.clone() for each in self._params if each.encoding.has_hooks
            }
        pool, gathers = self.pool, []
        for group in self._groups:
            if group.node_copy is None:
                group.shard.note_no_copy()
            gathers.append(
                group.allocate_gather(pool, pool.take if self._is_pooled else pool.accelerator.empty)
            )
        self._incoming = self._launch(gathers)
        self._gathered_at, self.residency = self.count_writes(), GATHERING

    @internal("unpack")
    def finish_gather(self) -> None:
        gathers, self._incoming, self.residency = self._incoming, [], SHARDED
        try:
            self.buffers = [group.reclaim(gathers[at].finish()) for at, group in enumerate(self._groups)]
        except Exception:
            for gather in gathers:
                gather.discard()
            raise
        self.residency = UNSHARDED
        if not self._traffic.peak_resident_bytes:
            self._traffic.peak_resident_bytes = sum(buffer.nbytes for buffer in self.buffers)

    @internal("gather")
    def serve_gather(self) -> None:
        """Take part in a gather that only other ranks need."""
        pool = self.pool
        for gather in self._launch(
            [each.allocate_gather(pool, pool.accelerator.empty) for each in self._groups]
        ):
            gather.discard()

    def reshard(self) -> None:
        buffers, gathers, self.buffers, self._incoming = self.buffers, self._incoming, [], []
        if self.residency is FULL_PRECISION:
            return
        self.residency, self._hooked_shards = SHARDED, {}
        for gather in gathers:
            gather.discard()
        for index, buffer in enumerate(buffers):
            if not (self._is_pooled and self.pool.give_back(buffer)):
                self._groups[index].release(buffer)

    # Inside `unsharded()`

    @internal("gather")
    def gather_full_precision(self, is_rounded: bool = False) -> list[Tensor]:
        """Buffers of the caller's own, in the shards' dtypes or else in the compute dtype. A collective."""
        gathers = [group.allocate_gather_of_values(is_rounded, self.pool) for group in self._groups]
        buffers = [gather.finish() for gather in self._launch(gathers)]
        self.pool.accelerator.finish_host_copies()
        return buffers

    def enter_full_precision(self, readonly: bool) -> None:
        self.full_precision, self.residency = self.gather_full_precision(readonly), FULL_PRECISION
        self._gathered_at, self.is_readonly = self.count_writes(), readonly

    def leave_full_precision(self) -> None:
        self.edits.take()
        self.is_readonly = False
        self.full_precision, self.edited_wholes, self.residency = [], set(), SHARDED

    @internal()
    def refresh_full_precision(self) -> None:
        """Show the new values of the shards that have been written since."""
        before, self._gathered_at = self._gathered_at, self.count_writes()
        written = [index for index, epoch in enumerate(before) if epoch != self._gathered_at[index]]
        self.edited_wholes.update(self.edits.take())
        for param in (
            each for at in written for each in self._groups[at].params if each in self.edited_wholes
        ):
            raise HSDPError(
                f"Inside unsharded(), '{param.name}' was edited, and then its unit's shards were written, as "
                "by an optimizer's step. One would undo the other, so leave the block between the two."
            )
        fresh = self.gather_full_precision(self.is_readonly) if written else []
        for index in written:
            get_data(self.full_precision[index]).copy_(fresh[index])

    @internal()
    def cast_full_precision(self) -> None:
        pairs = zip(self._groups, self.full_precision, strict=True)
        self.buffers = [buffer.to(group.format.compute_dtype) for group, buffer in pairs]
