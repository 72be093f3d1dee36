"""A pretrained model on real text, with `chunk_loss` and "auto", by each of the three roads."""

import json
import sys

import pytest
from launch import run_python

CONFIG = """
hsdp: {chunk_loss: true, keep_gathered: auto, memory_limit: 8GiB}
activation_checkpoint: auto
"""


@pytest.mark.slow
def test_distilgpt2_follows_the_plain_models_losses(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")  # the model is downloaded once
    (config := tmp_path / "fast.yaml").write_text(CONFIG)
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting
    job = *launcher, "tests/autotune/real_job.py", tmp_path
    status, output = run_python("-m", "hsdp_runtime", "run", "--config", config, *job, limit=550)
    assert status == 0, output
    plain, results = json.loads((tmp_path / "results.json").read_text())
    expected = {"losses": pytest.approx(plain, rel=1e-3), "choices": ["none"] * 6}
    assert results == dict.fromkeys(["own_loop", "fsdp2_program", "trainer"], expected)
