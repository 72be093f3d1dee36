"""benchmarks/device.py, with models small enough for a test."""

import re

import pytest
from launch import run_python, run_torchrun

pytestmark = pytest.mark.slow
SCRIPT = "benchmarks/device.py"


def rows(output):
    return {name: cells.split(" | ") for name, cells in re.findall(r"^\| `(\S+)` \| (.*) \|$", output, re.M)}


def test_it_models_the_rows_that_are_named(tmp_path):
    names, picture = ["8b-hybrid-join", "8b-offload"], tmp_path / "chart.png"
    status, output = run_python(SCRIPT, *names, "--shrink", 16, "--picture", picture)
    assert status == 0, output
    assert "Modelled on a virtual NPU" in output
    assert list(rows(output)) == names
    assert rows(output)["8b-hybrid-join"][-1] == "0"  # host waits
    assert re.search(r"makes [1-9]\d* exchanges", output)
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_under_torchrun_it_trains_on_the_ranks():
    arguments = "1b-node", "--shrink", 32, "--mesh", 2, "--steps", 1
    status, output = run_torchrun(2, SCRIPT, *arguments, virtual_npu=True)
    assert status == 0, output
    assert "Modelled on a virtual NPU" in output
    assert list(rows(output)) == ["1b-node"]


def test_the_jobs_run_on_all_three_sides():
    status, output = run_python("benchmarks/jobs.py", "70b-lora", "--shrink", 32)
    assert status == 0, output
    *sides, _, _, waits = rows(output)["70b-lora"]
    assert len(sides) == 3 and all("GiB" in side for side in sides) and waits == "0"
