"""Run the project's commands as a user does, in fresh processes."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
VIRTUAL_NPU = ROOT / "tests" / "virtual_npu"


def run_python(*arguments, limit=240, virtual_npu=False):
    """The exit status, and both output streams as one text."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | ({"PYTHONPATH": f"{VIRTUAL_NPU}{os.pathsep}{ROOT}"} if virtual_npu else {})
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        try:
            output, _ = job.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            job.terminate()  # unlike a kill, this lets torchrun end its ranks
            pytest.fail(f"no end after {limit} s:\n{job.communicate()[0]}", pytrace=False)
    return job.returncode, output


def run_torchrun(ranks, *arguments, **options):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting]
    return run_python(*launcher, *arguments, **options)


@cache
def device_count():
    """Asked of another process: a device runtime started in this one would break the ranks that it forks."""
    built_for = torch.accelerator.current_accelerator()
    if built_for is None or built_for.type not in ("cuda", "npu"):
        return 0
    probe = [sys.executable, "-c", "import torch; print(torch.accelerator.device_count())"]
    return int(subprocess.check_output(probe, text=True, timeout=120).split()[-1])
