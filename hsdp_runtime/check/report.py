"""What rank 0 prints."""

import textwrap
from collections import Counter

from ..host.report import rank_list
from ..statistics import format_table
from .outcome import BY_SEVERITY, PASSED, SKIPPED, Outcome

#: Each check's outcomes, by rank.
Results = dict[str, list[Outcome]]


def by_rank(texts: list[str]) -> str:
    """Each different text once, after the ranks that gave it."""
    ranks: dict[str, list[int]] = {}
    for rank, text in enumerate(texts):
        ranks.setdefault(text, []).append(rank)
    return "\n".join(f"{_name(some, len(texts))}: {text}" for text, some in ranks.items())


def line_by_line(descriptions: list[list[str]]) -> str:
    """`by_rank` for each line of the ranks' descriptions."""
    return "\n".join(by_rank(list(lines)) for lines in zip(*descriptions, strict=True))


def worst(outcomes: list[Outcome]) -> Outcome:
    return max(outcomes, key=lambda outcome: BY_SEVERITY.index(outcome.status))


def summary(results: Results) -> str:
    verdicts = {name: worst(outcomes) for name, outcomes in results.items()}
    failures = [
        f"{name}:\n"
        + textwrap.indent(by_rank([f"{each.status} {each.detail}" for each in results[name]]), "  ")
        for name, verdict in verdicts.items()
        if verdict.failed
    ]
    rows = [["check", "result"], *([name, verdict.status] for name, verdict in verdicts.items())]
    notes = [
        "",
        *("" if verdict.failed else verdict.detail.partition("\n")[0] for verdict in verdicts.values()),
    ]
    lines = zip(format_table(rows).splitlines(), notes, strict=True)
    table = "\n".join(f"{line}  {note}".rstrip() for line, note in lines)
    counts = Counter(verdict.status for verdict in verdicts.values())
    total = f"{counts[PASSED]} passed, {len(failures)} failed, {counts[SKIPPED]} skipped"
    advice = (
        "Please report this whole output with standard error, the command that you ran, and the version of "
        "your driver.\nTo run one check again, add --only and its name. "
        "ASCEND_LAUNCH_BLOCKING=1 or CUDA_LAUNCH_BLOCKING=1 makes a device's traceback exact."
    )
    if any(verdict.failed and "all-to-all" in name for name, verdict in verdicts.items()):
        advice = f"The all-to-all failed. Set HSDP_STANDARD_COLLECTIVES=1 to train without it.\n{advice}"
    warnings = [verdict.warning for verdict in verdicts.values() if verdict.warning]
    return "\n\n".join([*failures, table, *warnings, total, *([advice] if failures else [])])


def _name(ranks: list[int], size: int) -> str:
    if len(ranks) == size > 1:
        return f"all {size} ranks"
    return f"rank{'s' * (len(ranks) > 1)} {rank_list(ranks)[1:-1]}"
