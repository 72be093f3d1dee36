"""The memory of a group's shards, and what tells whether it has been written."""

from collections import Counter
from weakref import WeakSet

import torch
from torch import Tensor

from ..comm.accelerator import BufferPool
from ..compat.tensors import copy_all, storage_id, storage_users, version_of, versions_of
from ..routes.layout import ShardLayout
from ..tensor.origin import Epoch
from .format import Format
from .param import ShardedParam


class FlatShard:
    """Every operator that writes one of the parameters raises the `epoch`, on all ranks alike.

    A write to a local tensor is no such operator, and may happen on some ranks only. `is_in_doubt` then
    says that the ranks have to ask one another.
    """

    def __init__(
        self, params: list[ShardedParam], format: Format, layout: ShardLayout, offloaded: WeakSet["FlatShard"]
    ) -> None:
        """The shards in `offloaded` are cut from shared blocks of pinned memory."""
        self.params, self.format, self.layout, self._offloaded = params, format, layout, offloaded
        #: The parameters' local tensors are views of this, until the program gives one of them other memory.
        self.flat: Tensor | None = None
        self.epoch = Epoch()
        for param in params:
            self.epoch.value = max(self.epoch.value, param.origin.epoch.value)
            self.epoch.is_handed_out |= param.origin.epoch.is_handed_out
            param.origin.epoch = self.epoch
        if format.on_host:
            offloaded.add(self)
        self._watched: list[Tensor] = []
        self._versions: list[int] = []
        self._stamped_at = -1

    def flatten(self, pool: BufferPool) -> None:
        flat = self.format.allocate(self.layout.width, pool).zero_()
        for param, offset in zip(self.params, self.layout.offsets, strict=True):
            param.move_into(flat[offset:])
        self.flat, self._stamped_at = flat, -1

    def read(self, pool: BufferPool) -> Tensor:
        """All shards in one tensor. The program may go on using a tensor that it assigned to `.data`, so
        such shards stay apart for as long as it holds one.
        """
        self.format.accelerator.has_host_copies |= self.format.on_host
        if self.flat is None and not self._has_other_users():
            olds = [param.local for param in self.params]
            self.flatten(pool)
            for param, old in zip(self.params, olds, strict=True):
                old.data = param.local  # aliases such as those of `state_dict()` refer to this very object
        if self.flat is not None:
            return self.flat
        flat = self.format.allocate(self.layout.width, pool)
        shards = [param.local for param in self.params]
        copy_all(self.layout.parts(flat, [shard.shape for shard in shards]), shards)
        return flat

    def note_no_copy(self) -> None:
        """No copy of the values is left, so a local tensor that the program has dropped is no doubt."""
        if self.epoch.is_handed_out:
            self._stamped_at = -1

    def note_copy(self) -> None:
        """The values are being copied. `is_in_doubt` refers to the first copy of each epoch."""
        if self._stamped_at != self.epoch.value:
            self.take_stamp()

    def take_stamp(self) -> None:
        self._watched = [param.local for param in self.params] if self.flat is None else [self.flat]
        self._stamped_at, self._versions = self.epoch.value, versions_of(self._watched)
        # A kernel may write a local tensor that the program holds, and move no counter.
        self.epoch.is_handed_out = self.epoch.is_handed_out and self._has_other_users()

    @property
    def is_in_doubt(self) -> bool:
        if self.epoch.is_handed_out or self._versions != versions_of(self._watched):
            return True
        # Compiled code writes without an operator on the parameter, but counts the write there.
        return any(param.version != version_of(param.param) for param in self.params)

    def _has_other_users(self) -> bool:
        """Whether tensors other than ours share the shards' memory."""
        ours = Counter[torch.UntypedStorage]()
        for shard in self._offloaded if self.format.on_host else [self]:
            ours.update(param.local.untyped_storage() for param in shard.params)
            ours.update([] if shard.flat is None else [shard.flat.untyped_storage()])
        # The storage object is one more user.
        locals_ = (param.local for param in self.params if param.local.numel())
        return any(storage_users(storage_id(each)) > ours[each.untyped_storage()] + 1 for each in locals_)
