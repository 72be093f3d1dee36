"""The examples for TRL and Accelerate, unchanged, on CPU ranks and on the virtual NPU."""

import contextlib
import io
import re
import runpy
import sys

import pytest
from launch import ROOT
from launched import as_if_launched
from ranks import run_ranks
from test_trl import write_model

pytestmark = pytest.mark.slow


def losses(script, *arguments, world=2, device="cpu"):
    def on_rank():
        as_if_launched()
        sys.argv = [script, *map(str, arguments)]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            # torch may deadlock when it frees a DDP model whose process group has been destroyed.
            kept.append(runpy.run_path(str(ROOT / "examples" / script)))
        return output.getvalue()

    kept = []
    output = run_ranks(on_rank, world, device=device)[0]
    assert f"{world} x {device}" in output
    return [float(loss) for loss in re.findall(r"(?:  loss |'loss': '?)([\d.]+)", output)]


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_accelerate(tmp_path, device):
    expected = losses("train_accelerate.py", "--out", tmp_path / "ddp", "--epochs", 2, "--ddp")
    assert expected[1] < expected[0] - 0.1
    runs = [losses("train_accelerate.py", "--out", tmp_path, "--epochs", n, device=device) for n in (1, 2)]
    assert runs == [[pytest.approx(loss, abs=2e-4)] for loss in expected]
    assert (tmp_path / "model/model.safetensors").exists()


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_trl(tmp_path, device):
    arguments = "finetune_trl.py", "--model", write_model(tmp_path / "base"), "--steps", 4, "--save-every", 2
    expected = losses(*arguments, "--out", tmp_path / "ddp", "--ddp")
    assert expected[-1] < expected[0] - 0.01
    assert losses(*arguments, "--out", tmp_path, device=device) == pytest.approx(expected, abs=2e-3)
    (tmp_path / "checkpoint-4/trainer_state.json").unlink()  # as if killed while saving
    resumed = losses(*arguments, "--out", tmp_path, world=3, device=device)
    assert resumed == pytest.approx(expected[2:], abs=2e-3)
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
