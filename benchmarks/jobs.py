"""Fine-tuning jobs with transformers' Llama on devices of 64 GiB, beside FSDP2.

    python benchmarks/jobs.py                          all rows, modelled
    python benchmarks/jobs.py 8b-8k --only hsdp
    torchrun --nproc-per-node 8 benchmarks/jobs.py     on NPUs or GPUs: the rows for that many ranks

"trainer" is FSDP2 with every layer checkpointed, as trainers set it up. "expert" is FSDP2 with a loss in
chunks, and with the recompute and resharding that a search by hand found to fit. hsdp is given no number.
On its own it runs on the tests' virtual NPU, whose times are modelled, not measured.
"""

import argparse
import math
import os
import sys
from dataclasses import replace
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # before torch loads: a thread pool would not survive a fork

import torch.distributed as dist
from device_measure import Figures, on_devices, on_virtual_npu
from jobs_training import JOBS, Job, JobTraining

from hsdp_runtime.comm.mesh import default_mesh

SIDES = ("trainer", "expert", "hsdp")
HEADER = "| Job | Trainer's FSDP2 | Expert's FSDP2 | hsdp | Time / trainer's | Time / expert's | Host waits |"


def row(name: str, figures: dict[str, Figures]) -> str:
    def cell(side: str) -> str:
        each = figures.get(side)
        return f"{each.milliseconds:,.0f} ms, {each.peak_bytes / 2**30:.1f} GiB" if each else ""

    def ratio(side: str) -> str:
        both = "hsdp" in figures and side in figures
        return f"{figures['hsdp'].milliseconds / figures[side].milliseconds:.2f}" if both else ""

    waits = figures["hsdp"].host_waits if "hsdp" in figures else None
    cells = [f"`{name}`", *map(cell, SIDES), *map(ratio, SIDES[:2]), "" if waits is None else str(waits)]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="job", help="\n".join(JOBS))
    parser.add_argument("--only", choices=SIDES, action="append", help="run this side; may be repeated")
    parser.add_argument(
        "--shrink", type=int, choices=[1, 2, 4, 8, 16, 32], default=1, help="divides sizes, layers and tokens"
    )
    options = parser.parse_args()
    if unknown := set(options.jobs).difference(JOBS):
        parser.error(f"there is no job '{unknown.pop()}'; choose from {', '.join(JOBS)}")
    device_type = default_mesh().device_type if dist.is_torchelastic_launched() else None
    if device_type is None:
        sys.path.append(str(Path(__file__).resolve().parent.parent / "tests" / "virtual_npu"))

    def say(text: str) -> None:
        if device_type is None or dist.get_rank() == 0:
            print(text, flush=True)

    def measure(job: Job, side: str) -> Figures:
        mesh = job.mesh if side == "hsdp" else job.peer_mesh or job.mesh
        sizes, tokens = job.architecture.shrunk(options.shrink), job.tokens // options.shrink
        job = replace(job, side=side, mesh=mesh, architecture=sizes, tokens=tokens)
        return (
            on_devices(job, device_type, 5, JobTraining) if device_type else on_virtual_npu(job, JobTraining)
        )

    is_modelled = device_type is None or "virtual_npu" in sys.modules
    say("Modelled on a virtual NPU, not measured" if is_modelled else f"Measured on {device_type} devices")
    say(f"\n{HEADER}\n|---|{'--:|' * 6}")
    for name in options.jobs or JOBS:
        job = JOBS[name]
        if device_type is None or dist.get_world_size() == math.prod(job.mesh):
            # A real device would run out of memory.
            sides = [side for side in options.only or SIDES if is_modelled or side not in job.too_large]
            say(row(name, {side: measure(job, side) for side in sides}))


if __name__ == "__main__":
    main()
