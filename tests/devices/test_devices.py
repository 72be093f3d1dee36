"""Real CUDA or NPU ranks. Each is a fresh process, since a device runtime does not survive a fork."""

import re

import pytest
from launch import device_count, run_python, run_torchrun

pytestmark = pytest.mark.device


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_check_passes(ranks):
    if device_count() < ranks:
        pytest.skip(f"needs {ranks} devices")
    status, output = run_torchrun(ranks, "-m", "hsdp_runtime", "check", limit=600)
    assert status == 0, output
    assert re.search(r"device (cuda|npu)", output), output


@pytest.mark.parametrize("options", [[], ["--config", "examples/config.yaml"]], ids=["fp32", "config"])
def test_the_example_learns(options):
    status, output = run_python("examples/train.py", "--steps", 40, *options)
    assert status == 0, output
    assert re.search(r"\d x (cuda|npu)", output), output
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] - 1


def test_the_benchmark_measures():
    arguments = "8b-node", "--shrink", 8, "--mesh", device_count()
    status, output = run_torchrun(device_count(), "benchmarks/device.py", *arguments)
    assert status == 0, output
    assert "Measured on" in output and "`8b-node` | FSDP2" in output, output
