"""Accelerate, Trainer and TRL under `accelerate launch`. Our runtime resumes from FSDP2's checkpoints."""

import json

import pytest
from environments import NEWEST
from jobs import OURS, SCRIPTS, THEIRS, run
from outcomes import BF16, FP32, Outcome, assert_alike, columns, read_weights

JOBS = [
    "accelerate-tied-meta-whole",
    "accelerate-lora-offload",
    "trainer-meta-recompute",
    "trainer-bf16-tied",
    "sft-lora-meta",
    "dpo",
    "grpo",
]


def outcome(folder, job, part):
    logs = json.loads((folder / f"{job}.json").read_text())
    log, own_loop = logs[part], job.startswith("accelerate")
    names = ["loss"] if own_loop and "offload" in job else ["loss", "grad_norm"]
    if part == "trained":
        names += ["eval_loss", "token"] if own_loop and "offload" not in job else ["eval_loss"]
    return Outcome(columns(log, *names), read_weights(folder / job / part / "exported"))


@pytest.fixture(scope="module", params=["accelerate-1.11", NEWEST])
def folders(request, inputs, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    options = ["--config_file", SCRIPTS / "fsdp2.yaml", "--main_process_port", "{port}"]
    command = ["accelerate", "launch", *options, SCRIPTS / "hugging_face.py", inputs, *JOBS]
    theirs = run(name, THEIRS, folder / THEIRS, command)
    return run(name, OURS, folder / OURS, [*command, "--resume-from", theirs]), theirs


@pytest.mark.parametrize("job", JOBS)
def test_a_job_gives_the_figures_and_weights_of_fsdp2(folders, job):
    for part in "trained", "resumed":
        assert_alike(*(outcome(folder, job, part) for folder in folders), BF16 if "bf16" in job else FP32)
