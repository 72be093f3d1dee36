"""`hsdp export` of modules that are no Hugging Face models. tests/huggingface/test_export.py has those."""

import json
import shutil
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from resume_models import assert_same
from safetensors.torch import load_file
from test_checkpoint_format import known_weights
from torch import nn
from training import full

from hsdp_runtime import build_optimizer, hsdp, load, load_pretrained, save, save_pretrained
from hsdp_runtime.__main__ import main
from hsdp_runtime.checkpoint.saved_weights import SavedWeights

HERE = Path(__file__).parent


def export(*arguments):
    assert main(["export", *map(str, arguments)]) == 0
    return {
        key: value
        for file in Path(arguments[1]).glob("*.safetensors")
        for key, value in load_file(file).items()
    }


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["export", *map(str, arguments)])
    return capsys.readouterr().err


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_older_formats(name, tmp_path, capsys):
    assert_same(export(HERE / name, tmp_path), known_weights() | {"count": torch.tensor(10)})
    told = capsys.readouterr().err
    assert all(part in told for part in ("100%", "Pass --config", "'count'", "'_extra_state'"))
    assert [file.name for file in tmp_path.iterdir()] == ["model.safetensors"]


def test_the_stages_of_a_pipeline_become_one_file(tmp_path):
    exported = export(HERE / "format_2_stages", tmp_path)
    assert {key: value.tolist() for key, value in exported.items()} == {
        "of_stage_0": [1, 1],
        "of_stage_1": [2, 2],
    }


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("float64", torch.float64)])
def test_dtypes_have_the_names_of_a_config_file(name, dtype, tmp_path):
    assert export(HERE / "format_2", tmp_path, "--dtype", name)["first.weight"].dtype is dtype


def test_a_config_that_cannot_be_stored_costs_no_save_and_the_export_says_why(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=8, n_positions=4)
    config.save_pretrained(tmp_path / "base")
    model = transformers.GPT2LMHeadModel(config)
    model.config.hook = object()
    model.lm_head.requires_grad_(False)
    save(tmp_path / "whole", model)
    save(tmp_path / "part", model, trainable_only=True)
    load(tmp_path / "whole", model)
    cause = "could not store the model's config: TypeError: Object of type object"

    assert "transformer.wpe.weight" in export(tmp_path / "whole", tmp_path / "bare")
    told = capsys.readouterr().err
    assert cause in told and "Pass --config" in told
    assert cause in refusal(capsys, tmp_path / "part", tmp_path / "nothing")
    export(tmp_path / "whole", tmp_path / "mended", "--config", tmp_path / "base")
    assert cause not in capsys.readouterr().err and (tmp_path / "mended/config.json").exists()


def test_main_parameters_count_only_in_another_dtype(tmp_path):
    def on_rank():
        model = hsdp(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3), nn.BatchNorm1d(3)).bfloat16())
        optimizer = build_optimizer(model, torch.optim.AdamW, fp32_main_params=True)
        model(torch.randn(4, 3).bfloat16()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        mains = [full(state["main_param"]) for state in optimizer.state_dict()["state"].values()]
        nn.init.ones_(model[0].bias)
        save(tmp_path / "run", model, optimizer)
        save_pretrained(model, tmp_path / "expected")
        return mains

    mains, expected = run_ranks(on_rank)[0], load_file(tmp_path / "expected/model.safetensors")
    assert_same(export(tmp_path / "run", tmp_path / "same"), expected)
    wide = export(tmp_path / "run", tmp_path / "wide", "--dtype", "float32")
    assert torch.equal(wide["0.weight"], mains[0]) and not torch.equal(mains[0], expected["0.weight"].float())
    assert wide["0.bias"].tolist() == [1] * 5 and wide["2.num_batches_tracked"].dtype is torch.int64


def test_holds_one_tensor_at_a_time_and_starts_new_files(tmp_path, monkeypatch):
    model, earlier, read = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), [], SavedWeights.read

    def watched(weights, name):
        assert not any(each() is not None for each in earlier)
        earlier.append(weakref.ref(tensor := read(weights, name)))
        return tensor

    save(tmp_path / "run", model)
    export(tmp_path / "run", tmp_path / "out")  # the files below must replace this one
    monkeypatch.setattr(SavedWeights, "read", watched)
    monkeypatch.setattr("hsdp_runtime.checkpoint.safetensors_stream._FILE_BYTES", 100)
    export(tmp_path / "run", tmp_path / "out")
    assert len(earlier) == 6 and len(list((tmp_path / "out").glob("*.safetensors"))) == 3
    load_pretrained(other := nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), tmp_path / "out")
    assert_same(other.state_dict(), model.state_dict())


def test_bad_input_names_its_cause_and_leaves_an_earlier_export(tmp_path, capsys):
    run, out = shutil.copytree(HERE / "format_2", tmp_path / "run"), tmp_path / "out"
    before = export(run, out)
    assert "no checkpoint at" in refusal(capsys, tmp_path / "nothing", out)
    assert "another folder" in refusal(capsys, run, run)
    assert "invalid choice" in refusal(capsys, run, out, "--dtype", "int8")
    assert "leaves out the frozen" in refusal(capsys, HERE / "format_3", out)
    assert "has no config.json" in refusal(capsys, run, out, "--config", out)
    for text, cause in (("{", "not valid JSON"), (json.dumps([]), "a JSON object")):
        (tmp_path / "config.json").write_text(text)
        assert cause in refusal(capsys, run, out, "--config", tmp_path)
    assert "exists" in refusal(capsys, run, tmp_path / "config.json")
    (file,) = run.glob("*/__1_0_0.distcp")
    file.write_bytes(file.read_bytes()[::-1])
    assert "is corrupted" in refusal(capsys, run, out)
    assert_same(load_file(out / "model.safetensors"), before)


def test_parameters_that_differ_between_ranks_are_refused(tmp_path, capsys):
    def on_rank():
        model = nn.Linear(2, 2)
        nn.init.constant_(model.bias, dist.get_rank())
        optimizer = torch.optim.Adam(hsdp(model, ignored_params=[model.bias]).parameters())
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        save(tmp_path / "run", model, optimizer)

    run_ranks(on_rank)
    assert "different values of 'bias'" in refusal(capsys, tmp_path / "run", tmp_path / "out")
