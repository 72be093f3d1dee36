"""What the models on one set of ranks share: their collectives form one sequence."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from ..comm.host import HostChannel, Topic
from ..compat.autograd import in_backward

#: For each parameter of a unit, whether its gradient travels.
Trainable = tuple[bool, ...]


class Lockstep:
    """How ranks take their turns unless they are inside `join()`, which puts a subclass in its place.

    All ranks run the same units in the same order, so each issues a collective as soon as it wants one.
    """

    #: Whether a synchronising backward fills `.grad` before it returns.
    finishes_gradients = True

    def __init__(self, channel: HostChannel) -> None:
        self.channel = channel
        #: An optimizer is stepping.
        self.is_stepping = False

    def admit_gather(self, unit_id: int, forward: bool, sync: bool) -> None:
        """Return when it is the turn of this unit's all-gather."""

    def admit_prefetch(self, unit_id: int, forward: bool, sync: bool) -> bool:
        """Whether the unit may be gathered now, ahead of its use."""
        return True

    def admit_reduction(self, unit_id: int, trainable: Trainable, sync: bool) -> tuple[Trainable, bool]:
        """Return at this reduction's turn, with what travels and whether the replicas average it next."""
        return trainable, sync

    def note_order(self, earlier_id: int, later_id: int) -> None:
        """One unit has run after another."""

    def meet(self) -> None:
        """Come together before something that all ranks must do, such as an optimizer step."""

    def maximum(self, values: list[int]) -> list[int] | None:
        """The greatest of each value over the ranks, or None if the others may be elsewhere."""
        return self.channel.maximum(values)

    def any_rank(self, flag: bool) -> bool:
        """Whether to gather again at the start of a forward, which all ranks must decide alike."""
        return bool(self.channel.extremes(Topic.STARTING_A_FORWARD, flag)[0][1])

    def agree_on_read(self, ranks: list[int], what: str, must: bool) -> bool:
        """Whether `ranks` have all come to the same operator on a sharded tensor, or `must` have."""
        quorum = self.channel.quorum
        if must or quorum is None or len(ranks) == 1:
            return True
        # Optimizers and backward repeat the same lines in every step, and would pay for each read.
        return quorum.all_came(ranks, what, self.channel.steps, self.is_stepping or in_backward())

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
        self.mode = Lockstep(channel)
        #: What `join()` has learnt in earlier blocks.
        self.joined: Lockstep | None = None
        channel.place = self._place

    def __deepcopy__(self, memo: dict[int, Any]) -> "Coordinator":
        return self

    def maximum(self, values: list[int]) -> list[int] | None:
        return self.mode.maximum(values)

    def runtimes(self) -> list[Any]:
        schedulers = (reference() for reference in self.schedulers.valuerefs())
        return list(dict.fromkeys(each.runtime for each in schedulers if each is not None))

    def _place(self) -> str | None:
        places = (runtime.place for runtime in self.runtimes())
        return next(filter(None, places), "the optimizer step" if self.mode.is_stepping else None)


def coordinator_of(channel: HostChannel) -> Coordinator:
    if channel.coordinator is None:
        channel.coordinator = Coordinator(channel)
    return channel.coordinator
