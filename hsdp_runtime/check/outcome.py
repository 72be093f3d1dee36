"""How a check ends on one rank."""

from typing import NamedTuple

from torch import Tensor

PASSED, SKIPPED = "passed", "skipped"
WRONG, RAISED, CRASHED, HUNG = "WRONG", "RAISED", "CRASHED", "HUNG"
#: Still running when another rank had failed.
STOPPED = "STOPPED"
#: Where ranks differ, the last of these is the likeliest cause of the others.
BY_SEVERITY = (PASSED, SKIPPED, STOPPED, WRONG, RAISED, HUNG, CRASHED)


class Outcome(NamedTuple):
    status: str
    detail: str = ""
    #: What is no failure, but should not be overlooked.
    warning: str = ""

    @property
    def failed(self) -> bool:
        return self.status not in (PASSED, SKIPPED)

    @property
    def finished(self) -> bool:
        """Whether the rank issued all its collectives, so that its process group is fit for more."""
        return self.status in (PASSED, SKIPPED, WRONG)


def compare(found: Tensor, expected: Tensor) -> Outcome:
    found = found.cpu().double()
    wrong = (found != expected).nonzero().flatten().tolist()
    if not wrong:
        return Outcome(PASSED)
    example = f"element {wrong[0]} is {found[wrong[0]].item():g}, not {expected[wrong[0]].item():g}"
    return Outcome(WRONG, f"{len(wrong)} of {len(found)} elements differ: {example}.")
