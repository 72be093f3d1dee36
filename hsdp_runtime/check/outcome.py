"""How a check ends on one rank."""

from typing import NamedTuple

PASSED, SKIPPED = "passed", "skipped"
WRONG, RAISED, CRASHED, HUNG = "WRONG", "RAISED", "CRASHED", "HUNG"
#: Still running when another rank had failed.
STOPPED = "STOPPED"
#: Where ranks differ, the last of these is the likeliest cause of the others.
BY_SEVERITY = (PASSED, SKIPPED, STOPPED, WRONG, RAISED, HUNG, CRASHED)


class Outcome(NamedTuple):
    status: str
    detail: str = ""

    @property
    def failed(self) -> bool:
        return self.status not in (PASSED, SKIPPED)

    @property
    def finished(self) -> bool:
        """Whether the rank issued all its collectives, so that its process group is fit for more."""
        return self.status in (PASSED, SKIPPED, WRONG)
