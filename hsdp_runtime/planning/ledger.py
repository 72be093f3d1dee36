"""Every allocation of a simulated step: its size, its lifetime and what it is for."""

import weakref
from collections.abc import Callable, Iterable
from enum import Enum
from itertools import count
from math import inf
from operator import itemgetter

from torch import Tensor

from ..compat.tensors import storage_id
from .report import Parts
from .values import Contents


class Role(Enum):
    SHARDS = "shards"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer state"
    OPTIMIZER_TEMPORARIES = "optimizer temporaries"
    GATHERED = "gathered weights"
    MESSAGES = "messages"
    ACTIVATIONS = "activations"
    LOGITS = "logits"
    BUFFERS = "buffers"


class Allocation:
    __slots__ = ("born", "contents", "died", "is_used", "nbytes", "on_host", "place", "role", "watch")

    def __init__(self, nbytes: int, on_host: bool, role: Role, place: str, born: int) -> None:
        self.nbytes, self.on_host, self.role, self.place, self.born = nbytes, on_host, role, place, born
        self.died: float = inf
        #: Code that works out a shape on the meta device never uses its tensor, and so that does not count.
        self.is_used = False
        #: None if they depend on weights.
        self.contents: Contents | None = None
        self.watch: object = None


class Ledger:
    """Roles often show only after the allocation, so the peak is worked out at the end."""

    def __init__(self, place: Callable[[], str]) -> None:
        self._place = place
        #: That of new allocations.
        self.role = Role.BUFFERS
        self._now = count().__next__
        self._live: dict[int, Allocation] = {}
        self._all: list[Allocation] = []
        self._start = -1
        # It is the device's `Allocator`, from which "auto" learns what is spare.
        self.capacity = self.outside = self.allocated = self.max_allocated = 0

    def find(self, tensor: Tensor) -> Allocation | None:
        return self._live.get(storage_id(tensor))

    def add(self, tensor: Tensor, nbytes: int | None = None) -> Allocation:
        """Follow the memory of `tensor` until it is freed."""
        key, storage = storage_id(tensor), tensor.untyped_storage()
        self._free(key)  # the storage has been resized
        nbytes = storage.nbytes() if nbytes is None else nbytes
        new = Allocation(nbytes, tensor.is_cpu, self.role, self._place(), self._now())
        new.watch = weakref.ref(storage, lambda _: self._free(key))
        self._live[key] = new
        self._all.append(new)
        return new

    def use(self, allocation: Allocation) -> None:
        if not allocation.is_used:
            allocation.is_used = True
            self.allocated += 0 if allocation.on_host else allocation.nbytes
            self.max_allocated = max(self.max_allocated, self.allocated)

    def disregard_all(self) -> None:
        """What is alive now counts only once it is used again."""
        self.allocated = self.max_allocated = 0
        for allocation in list(self._live.values()):
            allocation.is_used = False

    def _free(self, key: int) -> None:
        if freed := self._live.pop(key, None):
            freed.died, freed.contents, freed.watch = self._now(), None, None
            self.allocated -= freed.nbytes if freed.is_used and not freed.on_host else 0

    def assign(self, role: Role, tensors: Iterable[Tensor]) -> None:
        for allocation in filter(None, map(self.find, tensors)):
            allocation.role, allocation.contents = role, None
            self.use(allocation)

    def reassign(self, old: Role, new: Role) -> None:
        """Of the allocations that are still alive."""
        for allocation in list(self._live.values()):
            if allocation.role is old:
                allocation.role = new

    def restart(self) -> None:
        """Forget the peaks so far."""
        self._all, self._start = list(self._live.values()), self._now()

    def peaks(self, on_host: bool) -> dict[str, Parts]:
        """For each place since `restart`, the parts when most memory was in use there."""
        used = [each for each in self._all if each.is_used and each.on_host == on_host]
        changes = [(each.born, each) for each in used] + [(each.died, each) for each in used]
        parts, total = {role.value: 0 for role in Role}, 0
        peaks: dict[str, Parts] = {}
        most: dict[str, int] = {}
        for time, each in sorted(changes, key=itemgetter(0)):
            change = each.nbytes if time == each.born else -each.nbytes
            parts[each.role.value] += change
            total += change
            place = each.place if each.born > self._start else "before forward"
            if time == each.born and total > most.get(place, -1):
                peaks[place], most[place] = dict(parts), total
        return peaks
