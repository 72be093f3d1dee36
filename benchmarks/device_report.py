"""The figures of device.py, as Markdown and as a picture."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from device_measure import Figures
from device_workloads import Workload

_COLUMNS = ("Time", "Baseline's", "Ratio", "Peak memory", "Baseline's", "Ratio", "Host waits")
HEADER = f"| Workload | Baseline | {' | '.join(_COLUMNS)} |\n|---|---|{'--:|' * len(_COLUMNS)}"


class Result(NamedTuple):
    workload: Workload
    ours: Figures
    baseline: Figures

    def ratio(self, figure: str) -> float:
        return getattr(self.ours, figure) / getattr(self.baseline, figure)


def _gib(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB"


def row(name: str, result: Result) -> str:
    both = result.ours, result.baseline
    cells = [f"`{name}`", result.workload.baseline_name]
    cells += [*(f"{side.milliseconds:,.0f} ms" for side in both), f"{result.ratio('milliseconds'):.2f}"]
    cells += [*(_gib(side.peak_bytes) for side in both), f"{result.ratio('peak_bytes'):.2f}"]
    cells.append("" if result.ours.host_waits is None else str(result.ours.host_waits))
    return f"| {' | '.join(cells)} |"


def notes(results: Mapping[str, Result]) -> list[str]:
    lines = []
    for name, (workload, ours, baseline) in results.items():
        if workload.ours.join:
            lines.append(f"- `{name}` makes {ours.host_exchanges} exchanges between the hosts in a step.")
        if workload.ours.cpu_offload:
            lines.append(
                f"- `{name}` leaves {_gib(ours.idle_bytes)} on the device between steps, and pins "
                f"{_gib(ours.pinned_bytes)}. FSDP2 leaves {_gib(baseline.idle_bytes)} and pins "
                f"{_gib(baseline.pinned_bytes)}."
            )
    return lines


def draw(results: Mapping[str, Result], title: str, path: Path) -> None:
    """The rows whose baseline is FSDP2."""
    from matplotlib.figure import Figure  # a cluster without it can still print the table

    shown = {name: result for name, result in results.items() if result.workload.baseline.fsdp2}
    figure = Figure(figsize=(9, 1.4 + 0.28 * len(shown)), layout="constrained")
    panels = {"milliseconds": ("step time", "#1558a6"), "peak_bytes": ("peak memory", "#6fb1e8")}
    for axes, (key, (label, colour)) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        bars = axes.barh(list(shown), [result.ratio(key) for result in shown.values()], color=colour)
        axes.bar_label(
            bars, fmt="%.2f", label_type="center", color="white" if key == "milliseconds" else "black"
        )
        axes.axvline(1, color="black", linestyle="--", linewidth=1)
        axes.set_xlabel(f"{label} / tuned FSDP2's (lower is better)")
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.suptitle(title)
    figure.savefig(path, dpi=120)
