"""An error that is put into our own words keeps the text of its cause."""

import pytest
import torch

from hsdp_runtime import Config, HSDPError, estimate
from hsdp_runtime.__main__ import main


@torch.library.custom_op("test_causes::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def test_an_operator_without_a_rule_for_shapes():
    with pytest.raises(HSDPError, match="cannot tell what") as caught:
        estimate(lambda: torch.nn.Linear(4, 4), lambda model: opaque(model(torch.ones(4))), 2)
    assert str(caught.value.__cause__) in str(caught.value)


def test_a_model_that_the_hub_does_not_give(monkeypatch, capsys):
    def refuse(*_):
        raise OSError("the disk is full")

    pytest.importorskip("transformers")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(SystemExit):
        main(["plan", "someone/model", "--devices", "8", "--memory", "64GiB", "--seq-len", "8"])
    assert "OSError: the disk is full" in capsys.readouterr().err


def test_an_escape_in_a_config_file(tmp_path):
    (tmp_path / "job.yaml").write_text('a: "\\U00110000"')
    with pytest.raises(HSDPError, match=r"out of range \(chr\(\)"):
        Config.from_yaml(tmp_path / "job.yaml")
