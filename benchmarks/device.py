"""Step time and peak memory of full-size models on devices, beside hand-tuned FSDP2.

    python benchmarks/device.py                          all rows, modelled; redraws the docs' chart
    python benchmarks/device.py 8b-node 8b-offload
    torchrun --nproc-per-node 8 benchmarks/device.py     on NPUs or GPUs: the rows for that many ranks

On its own it runs on the tests' virtual NPU, whose times are modelled, not measured.
"""

import argparse
import math
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # before torch loads: a thread pool would not survive a fork

import device_report as report
import torch
import torch.distributed as dist
from device_measure import Figures, on_devices, on_virtual_npu
from device_workloads import WORKLOADS, Run

from hsdp_runtime.comm.mesh import default_mesh

ROOT = Path(__file__).resolve().parent.parent
PICTURE = ROOT / "docs" / "device-performance.png"
MODELLED = "Modelled on a virtual NPU, not measured"


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="workload", help="\n".join(WORKLOADS))
    parser.add_argument(
        "--mesh", type=positive, nargs="+", metavar="N", help="[REPLICATE] SHARD, in all rows"
    )
    parser.add_argument(
        "--shrink", type=int, choices=[1, 2, 4, 8, 16, 32], default=1, help="divides sizes, layers and tokens"
    )
    parser.add_argument("--steps", type=positive, default=5, help="timed steps under torchrun (default: 5)")
    parser.add_argument("--picture", type=Path, help="where to draw the chart")
    options = parser.parse_args()
    if unknown := set(options.workloads).difference(WORKLOADS):
        parser.error(f"there is no workload '{unknown.pop()}'; choose from {', '.join(WORKLOADS)}")
    if options.mesh and len(options.mesh) > 2:
        parser.error("--mesh takes one or two sizes")
    has_device = torch.accelerator.is_available()
    if dist.is_torchelastic_launched() and not has_device:
        parser.error("there is no device here; run it without torchrun to use the virtual NPU")
    if has_device and not dist.is_torchelastic_launched() and "virtual_npu" not in sys.modules:
        parser.error("this machine has a device; start the benchmark with torchrun")
    if len(sys.argv) == 1 and not dist.is_torchelastic_launched():
        options.picture = PICTURE
    return options


def adapted(run: Run, options: argparse.Namespace) -> Run:
    architecture, tokens = run.architecture.shrunk(options.shrink), run.tokens // options.shrink
    return replace(run, architecture=architecture, tokens=tokens, mesh=tuple(options.mesh or run.mesh))


def compare(measure: Callable[[Run], Figures], title: str, ranks: int | None, options: argparse.Namespace):
    """`ranks` is None where a mesh of any size can be modelled."""
    leads = ranks is None or dist.get_rank() == 0
    say = partial(print, flush=True) if leads else lambda _: None
    say(f"{title}; torch {torch.__version__}\n\n{report.HEADER}")
    measure, results, skipped = cache(measure), {}, []  # rows share baselines
    for name in options.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        ours, baseline = adapted(workload.ours, options), adapted(workload.baseline, options)
        if ranks in (None, math.prod(ours.mesh)):
            results[name] = report.Result(workload, measure(ours), measure(baseline))
            say(report.row(name, results[name]))
        else:
            skipped.append(f"- Skipped `{name}`, which needs {math.prod(ours.mesh)} ranks or another --mesh.")
    say("\n".join(["", *report.notes(results), *skipped]))
    if leads and options.picture:
        report.draw(results, title, options.picture)


def main() -> None:
    options = parse_options()
    if dist.is_torchelastic_launched():
        kind, ranks = default_mesh().device_type, dist.get_world_size()
        name = torch.get_device_module(kind).get_device_name()
        title = MODELLED if "virtual_npu" in sys.modules else f"Measured on {ranks} x {name}"
        compare(partial(on_devices, device_type=kind, steps=options.steps), title, ranks, options)
        dist.destroy_process_group()
    else:
        sys.path.append(str(ROOT / "tests" / "virtual_npu"))
        compare(on_virtual_npu, MODELLED, None, options)


if __name__ == "__main__":
    main()
