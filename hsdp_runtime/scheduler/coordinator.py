"""What the models on one set of ranks share: their collectives form one sequence."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from ..compat.autograd import backward_id, in_backward
from ..host.channel import HostChannel
from ..tensor.origin import Origin, Peers
from ..tensor.reads import serve_read

#: For each parameter of a unit, whether its gradient travels.
Trainable = tuple[bool, ...]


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
        #: An optimizer is stepping.
        self.is_stepping = False
        #: What the ranks have begun, if they have yet to meet for it.
        self._begun: str | None = None
        self._latest_backward = self._offered_in = -1

    def begin_forward(self) -> None:
        self._begun = "starting a forward"

    def begin_backward(self) -> None:
        """Each model that a backward reaches calls this, and the ranks meet only for the first."""
        if backward_id() > self._latest_backward:
            self._begun, self._latest_backward = "starting a backward", backward_id()

    def end_forward(self, failed: bool) -> None:
        """Raise unless all ranks have gathered the same units, before the program sees a wrong output."""
        has_met, self._begun = self._begun is None, None
        if has_met and self.channel.log.count and not failed:
            self.channel.compare_logs("ending a forward", "its output would be wrong")
            self.peers.begin_generation()

    def admit_gather(self, unit_id: int, forward: bool, sync: bool) -> None:
        """Return when it is the turn of this unit's all-gather."""
        if self._begun is not None:
            self.meet(f"{self._begun} at {self._describe(unit_id)}" if forward else self._begun)

    def admit_prefetch(self, unit_id: int, forward: bool, sync: bool) -> bool:
        """Whether the unit may be gathered now, ahead of its use."""
        self.admit_gather(unit_id, forward, sync)
        return True

    def admit_reduction(self, unit_id: int, trainable: Trainable, sync: bool) -> tuple[Trainable, bool]:
        """Return at this reduction's turn, with what travels and whether the replicas average it next."""
        self.admit_gather(unit_id, False, sync)
        return trainable, sync

    def _describe(self, unit_id: int) -> str:
        return f"'{coordinator_of(self.channel).schedulers[unit_id].name}' (unit {unit_id})"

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
        if self._offered_in != self.peers.generation and not self.is_stepping and not in_backward():
            self._offered_in = self.peers.generation
            self.channel.offer("changing parameters or gradients")

    def maximum(self, values: list[int]) -> list[int] | None:
        """The greatest of each value over the ranks, or None if the others may be elsewhere."""
        return self.channel.maximum(values)

    def any_rank(self, flag: bool) -> bool:
        """Whether to gather again at the start of a forward, which all ranks must decide alike."""
        self._begun = None
        return bool(self.channel.maximum([flag], "going on with a forward")[0])

    def note_failed_backward(self) -> bool:
        """Returns whether this rank can drop that backward's gradients by itself."""
        return True

    def note_interrupted(self, serve: Callable[[], None], launched: int) -> None:
        """An error has broken off a collective after so many launches. `serve` would issue it anew."""

    def note_zero_grad(self, name: str) -> None:
        """The pending gradient of this parameter has been discarded."""


class Coordinator:
    def __init__(self, channel: HostChannel) -> None:
        self.channel = channel
        #: By unit id, so that a rank inside `join()` can serve any unit that another asks for.
        self.schedulers: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.units_made = 0
        self._peers = channel.shared(Peers)
        self.mode = Lockstep(channel)
        #: What `join()` has learnt in earlier blocks.
        self.joined: Lockstep | None = None
        channel.place, channel.serve_read = self._place, partial(serve_read, self._peers)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Coordinator":
        return self

    @property
    def mode(self) -> Lockstep:
        return self._mode

    @mode.setter
    def mode(self, mode: Lockstep) -> None:
        self._mode = self._peers.turns = mode

    def maximum(self, values: list[int]) -> list[int] | None:
        return self.mode.maximum(values)

    def runtimes(self) -> list[Any]:
        schedulers = (reference() for reference in self.schedulers.valuerefs())
        return list(dict.fromkeys(each.runtime for each in schedulers if each is not None))

    def _place(self) -> str | None:
        places = (runtime.place for runtime in self.runtimes())
        return next(filter(None, places), "the optimizer step" if self.mode.is_stepping else None)


def coordinator_of(channel: HostChannel) -> Coordinator:
    return channel.shared(Coordinator)
