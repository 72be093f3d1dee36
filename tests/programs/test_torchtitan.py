"""torchtitan's debug Llama, by its own `train` module."""

import re
from functools import partial

import pytest
from jobs import SCRIPTS, run, torchrun
from outcomes import BF16, FP32, Outcome, columns, compare

#: Its ranks and options.
JOBS = {
    "sharded": (2, "--training.global-batch-size 8"),
    "tensor-parallel": (4, "--parallelism.tensor-parallel-degree 2 --training.mixed-precision-param float32"),
}
OPTIONS = """
    --module debug_llama --config with_sdpa --parallelism.spmd-backend partial_dtensor --debug.seed 0
    --training.steps 4 --training.seq-len 16 --training.local-batch-size 2 --metrics.disable-color-printing
    --training.disable-cuda-graphs --checkpoint.enable --checkpoint.interval 2
    --comm.init-timeout-seconds 900 --comm.train-timeout-seconds 900
"""
STEP = re.compile(r"step: +(?P<step>\d+) +loss: +(?P<loss>\S+) +grad_norm: +(?P<grad_norm>\S+)")


def run_job(inputs, job, runtime, folder):
    ranks, options = JOBS[job]
    files = ["--hf-assets-path", inputs / "model", "--dataloader.dataset-path", inputs / "texts"]
    command = torchrun("-m", "torchtitan.train", *f"{OPTIONS} {options}".split(), *files, ranks=ranks)
    log = run("torchtitan", runtime, folder, command, ranks=ranks, PYTHONPATH=SCRIPTS) / "log.txt"
    steps = {match["step"]: match.groupdict() for match in STEP.finditer(log.read_text())}
    return Outcome(columns(steps.values(), "loss", "grad_norm"))


@pytest.mark.parametrize("job", JOBS)
def test_a_job_gives_the_figures_of_fsdp2(tmp_path, inputs, job):
    compare(partial(run_job, inputs, job), tmp_path, BF16 if job == "sharded" else FP32)
