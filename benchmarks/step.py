"""Step time, host cost and peak memory beside FSDP2, FSDP1 and an unsharded model.

    python benchmarks/step.py                       the tables and the picture of docs/performance.md
    python benchmarks/step.py time --level 2 --mesh 2 2 --workloads deep
    torchrun --nproc-per-node 8 benchmarks/step.py --widen 8        on NPUs or GPUs

On its own it starts CPU ranks on loopback. Runtimes take turns, and ratios are medians of paired steps.

parts:
  time      each workload, on CPUs with gloo's shortcut and with its standard collectives
  levels    levels 1 and 2
  mesh      a (replicate, shard) mesh with two replicas
  join      the cost of join() when all ranks take the same path
  memory    a rank's peak memory
  host      the runtime's own cost, in one CPU process whose collectives do nothing
  profile   that cost, stage by stage
  scaling   that cost with ten times the layers, and on 8, 64 and 1,024 ranks
"""

import argparse
import math
import os
import platform
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

os.environ.setdefault("OMP_NUM_THREADS", "1")  # before torch loads: a thread pool would not survive a fork

import step_report as report
import torch
import torch.distributed as dist
from step_measure import Case, Measure, Steps, on_cpu_ranks, peak_bytes, time_steps
from step_profile import profile_stages
from step_workloads import FSDP1, FSDP2, JOINED, OURS, STANDARD, UNSHARDED, WORKLOADS, Workload

from hsdp_runtime import has_native_copies
from hsdp_runtime.comm.mesh import default_mesh

# Those that need one process come last, so that under torchrun no rank has to wait for them.
PARTS = ("time", "levels", "mesh", "join", "memory", "host", "profile", "scaling")
PICTURE = Path(__file__).parent.parent / "docs" / "performance.png"
PEERS = (UNSHARDED, FSDP2, FSDP1)
Rows = Iterator[dict[str, str]]


class Benchmark:
    """Each part is a method that yields the rows of its table."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.launched = "RANK" in os.environ
        if self.launched:
            self.device_type = default_mesh().device_type
            self.rank, ranks = dist.get_rank(), dist.get_world_size()
        else:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
            self.device_type, self.rank, ranks = "cpu", 0, 2
        self.shape = tuple(options.mesh or [ranks])
        if self.launched and math.prod(self.shape) != ranks:
            raise SystemExit(f"--mesh needs {math.prod(self.shape)} ranks, but torchrun started {ranks}")
        self.runtimes = (*PEERS, OURS, *([STANDARD] if self.device_type == "cpu" else []))
        self.timings: dict[str, Steps] = {}

    def setting(self) -> str:
        kind = self.device_type
        device = "CPU ranks" if kind == "cpu" else torch.get_device_module(kind).get_device_name()
        return f"{_name(self.shape)} {device}, level {self.options.level}, torch {torch.__version__}"

    def time(self) -> Rows:
        for name in self.options.workloads or ("deep", "wide", "busy"):
            self.timings[name] = self._measure(time_steps, self._case(name))
            yield {"workload": name} | report.time_cells(self.timings[name])

    def levels(self) -> Rows:
        for name in self.options.workloads or ("deep", "wide"):
            for level in (1, 2):
                steps = self._measure(time_steps, replace(self._case(name, brief=True), level=level))
                yield {"workload": name, "level": str(level)} | report.time_cells(steps)

    def mesh(self) -> Rows:
        ranks = math.prod(self.shape) if self.launched else 4
        if ranks < 4 or ranks % 2:
            return
        shape = (2, ranks // 2)
        for name in self.options.workloads or ("deep", "wide"):
            steps = self._measure(time_steps, replace(self._case(name, brief=True), mesh=shape))
            yield {"workload": name, "mesh": _name(shape)} | report.time_cells(steps)

    def join(self) -> Rows:
        for name in self.options.workloads or ("deep", "wide"):
            steps = self._measure(time_steps, replace(self._case(name), runtimes=(OURS, JOINED)))
            cells = {runtime: f"{report.milliseconds(steps, runtime):.0f} ms" for runtime in steps}
            yield {"workload": name, **cells, "ratio": f"{report.ratio(steps, JOINED, OURS):.2f}"}

    def memory(self) -> Rows:
        if self.launched and self.device_type == "cpu":  # a process's peak cannot be reset
            return
        case = self._case("large")
        peaks = {name: self._measure(peak_bytes, replace(case, runtimes=(name,))) for name in (*PEERS, OURS)}
        cells = {name: f"{peak / 2**20:.0f} MiB" for name, peak in peaks.items()}
        yield {"workload": "large", **cells, f"{OURS} / {FSDP2}": f"{peaks[OURS] / peaks[FSDP2]:.2f}"}

    def host(self) -> Rows:
        yield from self._host_row(self._workload("host"), ranks=8, updates=True)

    def profile(self) -> Rows:
        if self.rank == 0:
            workload = self._workload("host")
            case = Case(workload, (OURS,), self.options.level, (8,), fake=True, updates=False)
            stages = on_cpu_ranks(profile_stages, case)
            for stage, seconds in sorted(stages.items(), key=lambda entry: -entry[1]):
                yield {"stage": stage, "share": f"{seconds / sum(stages.values()):.0%}"}

    def scaling(self) -> Rows:
        base = self._workload("host", brief=True)
        longer = replace(base, layers=10 * base.layers, rounds=self.options.rounds or 5)
        for workload, ranks in ((base, 8), (longer, 8), (base, 64), (base, 1024)):
            yield from self._host_row(workload, ranks, updates=False)

    def _host_row(self, workload: Workload, ranks: int, updates: bool) -> Rows:
        if self.rank == 0:
            case = Case(workload, (*PEERS, OURS), self.options.level, (ranks,), fake=True, updates=updates)
            cells = report.host_cells(on_cpu_ranks(time_steps, case), workload.layers)
            yield {"layers": str(workload.layers), "ranks": f"{ranks:,}"} | cells

    def _workload(self, name: str, brief: bool = False) -> Workload:
        usual = WORKLOADS[name].rounds
        return replace(WORKLOADS[name], rounds=self.options.rounds or (usual // 2 + 1 if brief else usual))

    def _case(self, name: str, brief: bool = False) -> Case:
        workload = self._workload(name, brief)
        widened = replace(workload, width=self.options.widen * workload.width)
        return Case(widened, self.runtimes, self.options.level, self.shape)

    def _measure(self, measure: Measure, case: Case) -> Any:
        return measure(case, self.device_type) if self.launched else on_cpu_ranks(measure, case)


def _name(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help="by default, all")
    parser.add_argument("--workloads", nargs="+", choices=["deep", "wide", "busy"])
    parser.add_argument("--level", type=int, choices=[1, 2, 3], default=3)
    parser.add_argument("--mesh", type=positive, nargs="+", metavar="N", help="[REPLICATE] SHARD")
    parser.add_argument("--rounds", type=positive, help="timed steps for each runtime")
    parser.add_argument("--widen", type=positive, default=1, help="a factor on the width, to fill a device")
    parser.add_argument(
        "--picture", type=Path, help="for `time`; a run with no options redraws the docs' own"
    )
    options = parser.parse_args()
    if unknown := set(options.parts).difference(PARTS):
        parser.error(f"there is no part '{unknown.pop()}'; choose from {', '.join(PARTS)}")
    if options.mesh and len(options.mesh) > 2:
        parser.error("--mesh takes one or two sizes")
    if len(sys.argv) == 1 and "RANK" not in os.environ:
        options.picture = PICTURE
    return options


def main() -> None:
    options = parse_options()
    benchmark = Benchmark(options)
    leads = benchmark.rank == 0
    if leads:
        host = f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"
        print(f"{benchmark.setting()}; {host}, C++ copies {'on' if has_native_copies() else 'off'}\n")
    for part in (part for part in PARTS if part in (options.parts or PARTS)):
        rows = list(getattr(benchmark, part)())
        if leads:
            print(report.markdown(part, rows) if rows else f"Skipped {part} on these ranks.\n", flush=True)
        if leads and part == "time" and options.picture:
            report.draw(benchmark.timings, benchmark.setting(), options.picture)
    if benchmark.launched:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
