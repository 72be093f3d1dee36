"""What rank 0 prints."""

import os
import platform
import textwrap
from collections import Counter
from contextlib import suppress
from importlib import metadata

import torch

from ..comm.cpu.copies import has_native_copies
from ..statistics import format_table
from .outcome import BY_SEVERITY, PASSED, SKIPPED, Outcome

#: Each check's outcomes, by rank.
Results = dict[str, list[Outcome]]


def versions() -> str:
    found = {"hsdp_runtime": "not installed", "torch": str(torch.__version__)}
    for package in ("hsdp_runtime", "torch-npu"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    found["Python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    found["C++ extension"] = "in use for CPU tensors" if has_native_copies() else "not in use"
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("HSDP_")]
    return ", ".join([*(f"{name} {version}" for name, version in found.items()), *settings])


def by_rank(texts: list[str]) -> str:
    """Each different text once, after the ranks that gave it."""
    ranks: dict[str, list[int]] = {}
    for rank, text in enumerate(texts):
        ranks.setdefault(text, []).append(rank)
    return "\n".join(f"{_name(some, len(texts))}: {text}" for text, some in ranks.items())


def worst(outcomes: list[Outcome]) -> Outcome:
    return max(outcomes, key=lambda outcome: BY_SEVERITY.index(outcome.status))


def summary(results: Results) -> str:
    verdicts = {name: worst(outcomes) for name, outcomes in results.items()}
    failures = [
        f"{name}:\n" + textwrap.indent(by_rank([" ".join(outcome) for outcome in results[name]]), "  ")
        for name, verdict in verdicts.items()
        if verdict.failed
    ]
    rows = [["check", "result"], *([name, verdict.status] for name, verdict in verdicts.items())]
    notes = ["", *("" if verdict.failed else verdict.detail for verdict in verdicts.values())]
    lines = zip(format_table(rows).splitlines(), notes, strict=True)
    table = "\n".join(f"{line}  {note}".rstrip() for line, note in lines)
    counts = Counter(verdict.status for verdict in verdicts.values())
    total = f"{counts[PASSED]} passed, {len(failures)} failed, {counts[SKIPPED]} skipped"
    advice = (
        "Please report this whole output with standard error, the command that you ran, and the versions of "
        "your driver and of CANN or CUDA.\nTo run one check again, add --only and its name. "
        "ASCEND_LAUNCH_BLOCKING=1 or CUDA_LAUNCH_BLOCKING=1 makes a device's traceback exact."
    )
    if any(verdict.failed and "all-to-all" in name for name, verdict in verdicts.items()):
        advice = f"The all-to-all failed. Set HSDP_STANDARD_COLLECTIVES=1 to train without it.\n{advice}"
    return "\n\n".join([*failures, table, total, *([advice] if failures else [])])


def _name(ranks: list[int], size: int) -> str:
    if len(ranks) == size > 1:
        return f"all {size} ranks"
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
