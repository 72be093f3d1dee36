"""Where a sharded tensor comes from, and what it needs of its parameter and of the other ranks."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, ClassVar, Protocol
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..comm.mesh import Topology
from ..host.channel import HostChannel

#: A generation, and how often a tensor has changed in it.
Stamp = tuple[int, int]


class Role(IntEnum):
    PARAMETER = 0
    GRADIENT = 1
    DERIVED = 2  # computed from either, as an optimizer's state is


class Epoch:
    """Every write raises it, and no read changes it."""

    __slots__ = ("is_handed_out", "value")

    def __init__(self) -> None:
        self.value = 0
        #: `to_local()` has been called, and its result may have been written or may still be alive.
        self.is_handed_out = False


class Owner(Protocol):
    """The record that the runtime keeps of a parameter."""

    param: Any
    param_dtype: torch.dtype | None

    @property
    def is_stepping(self) -> bool: ...

    def rebind(self, local: Tensor) -> None: ...

    def expect_direct_gradient(self) -> None: ...

    def require_no_lost_write(self) -> None: ...


class Turns(Protocol):
    """How the ranks take turns, which `join()` changes."""

    #: Whether all ranks run the same backward.
    finishes_gradients: bool

    def before_read(self) -> None: ...

    def before_write(self, origin: "Origin") -> None: ...


class Peers:
    """What the sharded tensors on one set of ranks share."""

    turns: Turns

    def __init__(self, channel: HostChannel) -> None:
        self.channel = channel
        #: A generation begins whenever all ranks meet, since the runtime may then change any tensor.
        self.generation = 0
        #: The number of the exchange that began it, which is equal on all ranks.
        self.met_at = 0
        #: The origin of each parameter, by its `number`.
        self.parameters: WeakValueDictionary[tuple[int, int], Origin] = WeakValueDictionary()
        #: The whole tensors that custom autograd Functions are computing with.
        self.wholes: WeakKeyDictionary[Origin, tuple[Stamp, Tensor]] = WeakKeyDictionary()

    def begin_generation(self) -> None:
        self.generation, self.met_at = self.generation + 1, self.channel.link.entered
        self.drop_wholes()

    def drop_wholes(self) -> None:
        if self.wholes:
            self.wholes.clear()


class Origin:
    """A parameter has three. Its aliases share one, those of its gradient another, and all else the third."""

    #: For the tensors that compiled code makes, whose parameter is not known.
    by_mesh: ClassVar[dict[DeviceMesh, "Origin"]] = {}

    def __init__(
        self, name: str, topology: Topology, owner: Callable[[], Owner | None], role: Role = Role.PARAMETER
    ) -> None:
        self.name, self.topology, self.owner, self.role = name, topology, owner, role
        self.is_param, self.peers = role is Role.PARAMETER, topology.channel.shared(Peers)
        #: The parameter's unit and its index there, which are equal on all ranks.
        self.number = 0, 0
        #: A parameter shares it with those that travel with it.
        self.epoch = Epoch()
        #: The program was written for stock DTensors, which give this rank's shard to a file, and this rank's
        #: share of a sum or a norm to `item()`.
        self.acts_as_stock = False
        self._changed: Stamp = 0, 0
        self.derived: Origin = self
        self.gradient: Origin = self
        if self.is_param:
            self.derived = Origin(name, topology, owner, Role.DERIVED)
            self.gradient = Origin(name, topology, owner, Role.GRADIENT)
            self.gradient.derived = self.derived

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        """torch's asynchronous checkpoints copy a tensor's attributes."""
        return self.derived

    def __reduce__(self) -> Any:
        """An unsharded weight shares its parameter's attributes, and may be pickled."""
        return type(None), ()

    def rename(self, name: str) -> None:
        self.name = self.gradient.name = self.derived.name = name

    @property
    def is_stepping(self) -> bool:
        owner = self.owner()
        return owner is not None and owner.is_stepping

    def set_number(self, unit_id: int, index: int) -> None:
        self.number = self.gradient.number = self.derived.number = unit_id, index
        self.peers.parameters[self.number] = self

    @property
    def description(self) -> str:
        return ("'{}'", "the gradient of '{}'", "a tensor computed from '{}'")[self.role].format(self.name)

    @property
    def tensor(self) -> Any:
        """The parameter or its gradient, whichever this is the origin of. Otherwise None."""
        owner = self.owner()
        if owner is None or self.role is Role.DERIVED:
            return None
        return owner.param if self.is_param else owner.param.grad

    @property
    def stamp(self) -> Stamp:
        generation = self.peers.generation
        return self._changed if self._changed[0] == generation else (generation, 0)

    def note_change(self) -> None:
        """The values may have changed, though perhaps on this rank alone."""
        generation, count = self.stamp
        self._changed = generation, count + 1

    def note_write(self) -> None:
        self.note_change()
        self.epoch.value += 1

    def before_write(self) -> None:
        """Other ranks may not have finished with the values that this one is about to overwrite or drop."""
        if self.role is not Role.DERIVED:
            self.peers.turns.before_write(self)
        self.note_write()
