"""Where a model is in its training step."""

from enum import Enum, auto

from ..params.pending import Placeholders


class State(Enum):
    IDLE = auto()
    FORWARD = auto()  # from the first unit that an outermost call needs, to that call's return
    BACKWARD = auto()
    ACCUMULATING = auto()  # between calls, with gradients that are pending
    STEPPING = auto()  # inside an optimizer's step
    FAILED = auto()  # inside `join()`, this rank's gradients are spoiled, and it only serves the others


class Step:
    """States can lie inside one another, as when a forward calls `autograd.grad`. The innermost counts."""

    def __init__(self) -> None:
        #: False inside `no_sync()`.
        self.sync = True
        self.placeholders = Placeholders()
        self._entered: list[State] = []

    @property
    def state(self) -> State:
        if self._entered:
            return State.FAILED if State.FAILED in self._entered else self._entered[-1]
        return State.ACCUMULATING if self.placeholders.params else State.IDLE

    def is_in(self, state: State) -> bool:
        return state in self._entered

    def enter(self, state: State) -> None:
        self.leave(state)
        self._entered.append(state)

    def leave(self, state: State) -> None:
        if state in self._entered:
            self._entered.remove(state)
