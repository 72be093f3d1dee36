"""What the models on one set of ranks share: their collectives form one sequence."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

from ..compat.autograd import backward_id, in_backward
from ..errors import HSDPError
from ..host.channel import HostChannel
from ..host.figures import Figures, greatest, unions
from ..params.flat_shard import FlatShard
from ..params.gradients import Trainable
from ..tensor.origin import Origin, Peers, Role
from ..tensor.reads import serve_read


class Named(Protocol):
    """A unit."""

    id: int

    @property
    def name(self) -> str: ...


class Model(Protocol):
    """The runtime of a sharded model."""

    @property
    def place(self) -> str | None: ...

    def forget_paths(self) -> None: ...


class Lockstep:
    """How ranks take their turns unless they are inside `join()`, which puts a subclass in its place.

    All ranks run the same units in the same order, so each issues a collective as soon as it wants one.
    They meet on the host before the first collective of a forward or a backward, since the program may have
    sent some of them elsewhere.
    """

    #: Whether a synchronising backward fills `.grad` before it returns.
    finishes_gradients = True

    def __init__(self, channel: HostChannel) -> None:
        self.channel, self.peers = channel, channel.shared(Peers)
        #: What the ranks have begun, if they have yet to meet for it.
        self._begun: str | None = None
        self._latest_backward = -1
        #: For parameters and for gradients, the last generation in which one was written.
        self._offered_in: dict[Role, int] = {}

    def begin_forward(self, unit: Named) -> str:
        self._begun = f"starting a forward at '{unit.name}' (unit {unit.id})"
        return self._begun

    def begin_refresh(self) -> None:
        """The shards have changed, so weights that are still in use may be gathered next."""
        self._begun = "gathering weights that have changed"

    def begin_backward(self) -> None:
        """Each model that a backward reaches calls this, and the ranks meet only for the first."""
        if backward_id() > self._latest_backward:
            self._begun, self._latest_backward = "starting a backward", backward_id()

    def end_forward(self) -> bool:
        """Returns whether the ranks must compare their logs, before the program sees a wrong output."""
        has_met, self._begun = self._begun is None, None
        return has_met and self.channel.log.count > 0

    def admit_gather(self, unit: Named, forward: bool, sync: bool) -> None:
        """Return when it is the turn of this unit's all-gather."""
        if self._begun is not None:
            self.meet(self._begun)

    def admit_prefetch(self, unit: Named, forward: bool, sync: bool) -> bool:
        """Whether the unit may be gathered now, ahead of its use."""
        self.admit_gather(unit, forward, sync)
        return True

    def admit_reduction(self, unit: Named, trainable: Trainable, sync: bool) -> tuple[Trainable, bool]:
        """Return at this reduction's turn, with what travels and whether the replicas average it next."""
        self.admit_gather(unit, False, sync)
        return trainable, sync

    def note_order(self, earlier_id: int, later_id: int) -> None:
        """One unit has run after another."""

    def meet(self, doing: str) -> None:
        """Come together before something that all ranks must do, such as an optimizer step."""
        self._begun = None
        self.channel.meet(doing)
        self.peers.begin_generation()

    def wait_for_ranks(self, doing: str) -> bool:
        """Serve the others before a collective of the program's own. Returns whether they will come to it."""
        self.channel.offer(doing)
        return True

    def before_read(self) -> None:
        """Return when no rank needs this one for a unit's collective."""

    def before_write(self, origin: Origin) -> None:
        """A rank that is behind may want to read the old values. A generation's first write waits for it."""
        if (
            self._offered_in.get(origin.role) != self.peers.generation
            and not origin.is_stepping
            and not in_backward()
        ):
            self._offered_in[origin.role] = self.peers.generation
            self.channel.offer("changing parameters or gradients")

    def agree(self, figures: Figures) -> Figures | None:
        """The greatest of each figure over the ranks, or None if the others may be elsewhere."""
        return self.channel.reduce("agreeing on a plan", figures, greatest)

    def share_doubts(
        self, doubts: Sequence[tuple[int, int]], doing: str
    ) -> Collection[tuple[int, int]] | None:
        """Meet, and learn which shards any rank may have written. None if the others may be elsewhere."""
        self._begun = None
        shared = self.channel.reduce(doing, [list(doubts)], unions)
        self.peers.begin_generation()
        return {(unit_id, index) for unit_id, index in shared[0]}

    def note_interrupted(self, retry: Callable[[], None]) -> None:
        """An error has kept this rank from a collective that was admitted. `retry` would issue it."""

    def note_zero_grad(self, name: str) -> None:
        """The pending gradient of this parameter has been discarded."""


class Coordinator:
    def __init__(self, channel: HostChannel) -> None:
        self.channel = channel
        self.models: WeakKeyDictionary[Model, None] = WeakKeyDictionary()
        self.offloaded: WeakSet[FlatShard] = WeakSet()
        self.units_made = 0
        self._peers = channel.shared(Peers)
        self.mode = self._peers.turns = Lockstep(channel)
        channel.place, channel.serve_read = self._place, partial(serve_read, self._peers)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Coordinator":
        return self

    def switch_to(self, mode: Lockstep) -> None:
        self.mode = self._peers.turns = mode

    def agree(self, figures: Figures) -> Figures | None:
        return self.mode.agree(figures)

    def compare_logs(self, doing: str, consequence: str, flags: Sequence[bool] = ()) -> list[bool]:
        """Raise on every rank unless all have issued the same collectives. Returns the flags that any set."""
        try:
            flags = self.channel.compare_logs(doing, consequence, flags)
        except HSDPError:
            for model in list(self.models):
                model.forget_paths()
            raise
        self._peers.begin_generation()
        return flags

    def _place(self) -> str | None:
        """The watchdog calls this from another thread."""
        models = (reference() for reference in self.models.keyrefs())
        return next(filter(None, (model.place for model in models if model is not None)), None)


def coordinator_of(channel: HostChannel) -> Coordinator:
    return channel.shared(Coordinator)
