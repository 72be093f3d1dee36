"""The figures of step.py, as Markdown and as a picture."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from step_measure import Steps
from step_workloads import FSDP1, FSDP2, OURS, STANDARD, UNSHARDED


def milliseconds(steps: Steps, runtime: str) -> float:
    return 1000 * median(step.whole for step in steps[runtime])


def ratio(steps: Steps, runtime: str, other: str) -> float:
    return median(
        mine.whole / theirs.whole for mine, theirs in zip(steps[runtime], steps[other], strict=True)
    )


def added_milliseconds(steps: Steps, runtime: str) -> float:
    """In forward and backward only: a sharded optimizer has less to do, which would hide the cost."""
    pairs = zip(steps[runtime], steps[UNSHARDED], strict=True)
    return 1000 * median(mine.gradients - theirs.gradients for mine, theirs in pairs)


def markdown(title: str, rows: Sequence[Mapping[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def time_cells(steps: Steps) -> dict[str, str]:
    cells = {name: f"{milliseconds(steps, name):.0f} ms" for name in steps if name != STANDARD}
    for name, label in ((OURS, OURS), (STANDARD, "standard collectives")):
        if name in steps:
            cells |= {f"{label} / {peer}": f"{ratio(steps, name, peer):.2f}" for peer in (FSDP2, FSDP1)}
    return cells


def host_cells(steps: Steps, layers: int) -> dict[str, str]:
    added = {name: added_milliseconds(steps, name) for name in steps if name != UNSHARDED}
    alone = 1000 * median(step.gradients for step in steps[UNSHARDED])
    return {
        "unsharded forward and backward": f"{alone:.0f} ms",
        **{f"{name} adds": f"{cost:.1f} ms" for name, cost in added.items()},
        f"{OURS} adds a layer": f"{added[OURS] / layers:.2f} ms",
        f"added by {OURS} / by {FSDP2}": f"{added[OURS] / added[FSDP2]:.2f}",
    }


def draw(timings: Mapping[str, Steps], subtitle: str, path: Path) -> None:
    from matplotlib.figure import Figure  # a cluster without it can still print the tables

    timed = next(iter(timings.values()))
    series = [
        (FSDP1, FSDP1, "#9aa0a6"),
        (STANDARD, STANDARD, "#6fb1e8"),
        (OURS, "hsdp, gloo shortcut" if STANDARD in timed else OURS, "#1558a6"),
        (UNSHARDED, "unsharded, no communication", "#dadce0"),
    ]
    series = [entry for entry in series if entry[0] in timed]
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(series)
    for index, (name, label, colour) in enumerate(series):
        places = [group - 0.4 + (index + 0.5) * width for group in range(len(timings))]
        heights = [ratio(steps, name, FSDP2) for steps in timings.values()]
        axes.bar_label(axes.bar(places, heights, 0.92 * width, label=label, color=colour), fmt="%.2f")
    axes.axhline(1, color="black", linestyle="--", linewidth=1, label=FSDP2, zorder=0)
    axes.set_xticks(range(len(timings)), list(timings))
    axes.set(ylabel="step time / FSDP2's (lower is better)", title=subtitle)
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=120)
