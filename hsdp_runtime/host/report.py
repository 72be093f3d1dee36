"""Says what holds a job up, from what each of its ranks is doing."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

JOIN_REMEDY = (
    "Ranks must run the same units in the same order; where they differ on purpose, "
    "wrap forward and backward in `with model.join():` on every rank."
)
#: What stands in for the status of a rank whose process is gone, and of one that gave no answer.
DEAD, SILENT = "dead", "silent"
#: How a wait on the host link is described, before its topic.
EXCHANGE = "the other ranks while "
_MOST_CASES = 4

#: How many collectives have dropped out of a rank's log, and those that are left.
Log = tuple[int, Sequence[str]]


class Status(NamedTuple):
    #: The collectives that it has issued since the ranks last compared them, and how often they have.
    log: Log
    comparisons: int
    #: What its host is blocked on, if that is a wait of the runtime's.
    waiting: str | None
    #: The first wait that its device has not got past: how many came before it, and what it is for.
    unfinished: tuple[int, str] | None
    #: Since it last issued or waited for anything.
    seconds: float
    #: The phase and the unit that it is in, if any.
    place: str | None
    stack: list[str]
    #: Whether it is blocked in a collective that the program itself called.
    in_own_collective: bool


def report(answers: Mapping[int, Status | str]) -> str:
    """One line with the cause and where the others wait, and then the stacks of the ranks to look at."""
    alive = {rank: answer for rank, answer in answers.items() if isinstance(answer, Status)}
    causes, suspects, remedy = _causes(answers, alive)
    waits = _grouped({rank: _awaited(each) for rank, each in alive.items() if rank not in suspects})
    for what, ranks in [(what, ranks) for what, ranks in waits if what][:_MOST_CASES]:
        who = f"rank {ranks[0]} waits" if len(ranks) == 1 else f"{len(ranks)} ranks wait"
        causes.append(f"{who} for {what}")
    lines = [" ".join(["; ".join(causes).replace("'", "") + ".", *remedy])]
    stacks = _grouped({rank: "".join(alive[rank].stack) for rank in suspects})
    lines += [f"Stack of {name_ranks(ranks)}:\n{stack.rstrip()}" for stack, ranks in stacks[:_MOST_CASES]]
    return "\n".join(lines)


def _causes(
    answers: Mapping[int, Status | str], alive: dict[int, Status]
) -> tuple[list[str], list[int], list[str]]:
    """The causes, the living ranks that they name, and the remedy if there is one."""
    causes = []
    if dead := [rank for rank, answer in answers.items() if answer == DEAD]:
        causes.append(f"{_are(dead, 'has', 'have')} died or exited")
    if silent := [rank for rank, answer in answers.items() if answer == SILENT]:
        causes.append(f"{_are(silent, 'does', 'do')} not answer: frozen, cut off, or on a dead host")
    if causes:
        return causes, [], []
    late = {rank: each for rank, each in alive.items() if not _awaited(each)}
    if divergence := _divergence(alive, late):
        difference, strays = divergence
        return [f"{_are(strays, 'has', 'have')} taken another path: {difference}"], strays, [JOIN_REMEDY]
    for place, ranks in _grouped({rank: each.place for rank, each in late.items()})[:_MOST_CASES]:
        seconds = max(late[rank].seconds for rank in ranks)
        causes.append(f"{_are(ranks, 'is', 'are')} late: {place or 'outside the model'}, for {seconds:.0f} s")
    if causes:
        return causes, list(late), []
    # Every host has issued its part, so look for the device that has got least far.
    stuck = {rank: each.unfinished for rank, each in alive.items() if each.unfinished}
    least = min((count for count, _ in stuck.values()), default=0)
    behind = [rank for rank, (count, _) in stuck.items() if count == least]
    if 0 < len(behind) < len(alive):
        return [f"{_are(behind, 'is', 'are')} late on the device: not past {stuck[behind[0]][1]}"], behind, []
    return ["no rank is late, so a device or a link between them is stuck or slow"], [], []


def _divergence(alive: dict[int, Status], late: dict[int, Status]) -> tuple[str, list[int]] | None:
    """How the ranks' paths differ, and those that are in the minority."""
    latest = max(each.comparisons for each in alive.values())
    logs = [(each.log, [rank]) for rank, each in alive.items() if each.comparisons == latest]
    # A rank that is merely behind will issue more. One that has gone on to an exchange will not.
    ended = {rank for rank, each in alive.items() if (each.waiting or "").startswith(EXCHANGE)}
    if found := first_difference(logs, ended):
        return found
    if late and all(each.in_own_collective and each.place is None for each in late.values()):
        return "a collective of the program is waiting outside the model", list(late)
    return None


def first_difference(
    logs: Sequence[tuple[Log, list[int]]], ended: Iterable[int]
) -> tuple[str, list[int]] | None:
    """Where the logs part, and the ranks that differ from most. Only the logs of `ended` are complete."""
    ended = set(ended)
    for index in range(max(lost for (lost, _), _ in logs), max(lost + len(log) for (lost, log), _ in logs)):
        issued = {
            rank: log[index - lost] if index - lost < len(log) else "nothing"
            for (lost, log), ranks in logs
            for rank in ranks
            if index - lost < len(log) or rank in ended
        }
        if len(cases := _grouped(issued)) > 1:
            text = "; ".join(f"ranks {rank_list(ranks)} issued {what}" for what, ranks in cases[:_MOST_CASES])
            return f"as number {index + 1}, {text}", sorted(rank for _, ranks in cases[1:] for rank in ranks)
    return None


def _awaited(status: Status) -> str | None:
    """The host runs ahead of the device, so the device's wait is the one that matters."""
    return status.unfinished[1] if status.unfinished else status.waiting


def _grouped(values: Mapping[int, str | None]) -> list[tuple[str, list[int]]]:
    """Each value with the ranks that have it, the commonest first."""
    groups: dict[str, list[int]] = {}
    for rank, value in sorted(values.items()):
        groups.setdefault(value or "", []).append(rank)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def _are(ranks: Sequence[int], singular: str, plural: str) -> str:
    return f"{name_ranks(ranks)} {singular if len(ranks) == 1 else plural}"


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {rank_list(ranks)}"


def rank_list(ranks: Iterable[int]) -> str:
    """Such as `[0, 1, 8-15]`."""
    consecutive = groupby(enumerate(sorted(ranks)), lambda at: at[1] - at[0])
    runs = [[rank for _, rank in run] for _, run in consecutive]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 3 else ", ".join(map(str, run)) for run in runs]
    return f"[{', '.join(parts[:16])}{', ...' if len(parts) > 16 else ''}]"
