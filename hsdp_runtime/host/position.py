"""How far a rank has come: in the program's text, and in the collectives that it has issued."""

import inspect
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ..compat.distributed import collectives_issued

_LIBRARIES = ("torch", "hsdp_runtime", "contextlib", "copy")


def program_lines(count: int) -> list[str]:
    """The line of the program that is running, such as "train.py:41", and then the calls that led to it."""
    frame, lines = inspect.currentframe(), list[str]()
    while frame is not None and len(lines) < count:
        is_library = frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES
        if not is_library and not frame.f_code.co_name.endswith(("comp>", "genexpr>")):
            lines.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
        frame = frame.f_back
    return lines


def at_program_line() -> str:
    """Such as " at train.py:41, called from train.py:80". It is empty on a thread that autograd started."""
    lines = program_lines(3)
    return f" at {', called from '.join(lines)}" if lines else ""


class Position(NamedTuple):
    """Counters that only grow. A rank that is ahead in one has gone past the point where the other is."""

    #: Of the units' collectives: how often the log has been compared, and its length since.
    logged: list[int]
    #: For each backend of each process group, its count of collectives.
    issued: dict[str, int]

    def compare(self, other: "Position", groups_in_use: Collection[str]) -> str | None:
        """What this rank has done that the rank at `other` has not.

        A background thread may use a gloo group. So its counts are taken as proof only for
        `groups_in_use`, the names of the groups that the training thread is known to need.
        """
        if self.logged[0] == other.logged[0] and self.logged[1] > other.logged[1]:
            return "has gone on to gather or reduce a unit"
        for backend, count in self.issued.items():
            group, _, kind = backend.rpartition(" ")
            if count > other.issued.get(backend, count) and (kind != "gloo" or group in groups_in_use):
                return "has gone on to a barrier or another collective of the program's own"
        return None

    @staticmethod
    def of_this_rank(comparisons: int, logged: int) -> "Position":
        return Position([comparisons, logged], collectives_issued())
