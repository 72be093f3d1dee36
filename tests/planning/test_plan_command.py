"""`python -m hsdp_runtime plan`."""

import json
import resource
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as hf
from planning_models import on_virtual_npu

import hsdp_runtime
from hsdp_runtime import Config
from hsdp_runtime.__main__ import main
from hsdp_runtime.planning import limits
from hsdp_runtime.planning.settings import Settings
from hsdp_runtime.planning.workload import load_workload

HERE = Path(__file__).parent
SMALL = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 8, "vocab_size": 4096}
TINY = SMALL | {"num_hidden_layers": 1}


@pytest.fixture
def plan(tmp_path, capsys):
    """Runs the command on a config, and returns its exit status, its output and its progress or error."""

    def run(model, options="", encoding="utf-8"):
        if not isinstance(model, Path):
            text, model = model if isinstance(model, str) else json.dumps(model), tmp_path / "config.json"
            model.write_text(text, encoding=encoding)
        try:
            status = main(["plan", str(model), "--devices", "8", "--memory", "64GiB", *options.split()])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def train_first_choice(settings, answer, file, capacity):
    """With the file that the command wrote. Returns the peak."""
    config = Config.from_yaml(file)

    def run(model):
        tokens = torch.ones(answer["batch"], answer["seq_len"], dtype=torch.int64, device="npu")
        return model(tokens, labels=tokens, use_cache=False).loss

    step = partial(hf.LlamaForCausalLM, hf.LlamaConfig(**settings)), run, answer["choices"][0]["mesh_shape"]
    return on_virtual_npu(*step, config.build_optimizer, answer["micro_batches"], capacity, config.shard)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "saves_with"),
    [
        ("--memory 1000MiB --seq-len 4096", "activation_checkpoint"),
        ("--memory 500MiB --seq-len 256 --devices 16 --micro-batches 4", "keep_gathered"),
        ("--memory 320MiB --seq-len 256", "cpu_offload"),
    ],
)
def test_the_first_choice_trains_within_that_memory(plan, tmp_path, options, saves_with):
    status, output, _ = plan(SMALL, f"{options} --json --yaml {tmp_path}/plan.yaml")
    answer = json.loads(output)
    choices = answer["choices"]
    assert status == 0 and any(saves_with in choice["code"] for choice in choices[:2])
    assert [choice["cost_seconds"] for choice in choices] == sorted(each["cost_seconds"] for each in choices)
    assert all(choice["peak_bytes"] <= 0.9 * answer["memory_bytes"] for choice in choices)
    peak = train_first_choice(SMALL, answer, tmp_path / "plan.yaml", answer["usable_bytes"])
    assert peak == pytest.approx(choices[0]["peak_bytes"], rel=0.01)
    with pytest.raises(pytest.fail.Exception, match="out of memory"):
        train_first_choice(SMALL, answer, tmp_path / "plan.yaml", 0.9 * peak)


@pytest.mark.slow
def test_llama_3_8b_on_a_node(plan, tmp_path):
    status, output, _ = plan(HERE / "llama-3-8b", f"--json --yaml {tmp_path}/plan.yaml")
    answer, settings = json.loads(output), json.loads((HERE / "llama-3-8b/config.json").read_text())
    assert status == 0 and answer["model"]["parameters"] == 8_030_261_248
    peak = train_first_choice(settings, answer, tmp_path / "plan.yaml", answer["usable_bytes"])
    assert peak == pytest.approx(answer["choices"][0]["peak_bytes"], rel=0.01)


@pytest.mark.slow
def test_what_it_advises_when_nothing_fits_does_fit(plan, tmp_path):
    options = "--memory 400MiB --seq-len 1024 --batch 4 --json"
    status, output, _ = plan(TINY, f"{options} --yaml {tmp_path}/plan.yaml")
    answer = json.loads(output)
    assert status == 1 and not answer["fits"] and not (tmp_path / "plan.yaml").exists()
    assert answer["shortfall_bytes"] == answer["leanest"]["peak_bytes"] - answer["usable_bytes"] > 0
    assert [next(iter(each)) for each in answer["remedies"]] == ["memory", "batch", "seq_len"]
    text = plan(TINY, options.removesuffix("--json"))[1]
    for remedy in answer["remedies"]:
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in remedy.items())
        assert plan(TINY, f"{options} {flags}")[0] == 0
        assert flags in text and "Nothing fits" in text


def test_the_answer_is_the_same_however_the_config_was_saved(plan):
    status, output, progress = plan(TINY, "--seq-len 256")
    assert status == 0 and "margin of 10%" in output and "level 3" in progress
    assert "model = hsdp(model, mesh, shard_level=" in output
    # Neither the checkpoint's dtype counts, nor a kernel that would have to be downloaded.
    saved = TINY | {"dtype": "bfloat16", "attn_implementation": "someone/kernel", "use_cache": True}
    assert plan(json.dumps(saved, indent=2).replace("\n", "\r\n"), "--seq-len 256", "utf-16")[1] == output


@pytest.mark.parametrize(
    "settings",
    [
        Settings(1, 8, 2, "off", False),
        Settings(2, 8, 3, "auto", True, 300, 10240),
        Settings(1, 8, 3, "full", False, 2304),
    ],
)
def test_the_code_and_the_file_give_the_options_that_were_estimated(settings, tmp_path, mocker):
    shard = mocker.patch("hsdp_runtime.config.config.hsdp")
    names = {
        "torch": torch,
        "model": None,
        "device_type": "npu",
        "init_device_mesh": lambda _, shape, **__: shape,
    }
    names |= {
        "hsdp": shard,
        "build_optimizer": print,
        "ActivationCheckpointConfig": hsdp_runtime.ActivationCheckpointConfig,
    }
    exec(settings.code(), names)
    assert shard.call_args == ((None, settings.mesh_shape), settings.options())
    (tmp_path / "plan.yaml").write_text(settings.as_yaml())
    Config.from_yaml(tmp_path / "plan.yaml").shard(None)
    read, expected = shard.call_args.kwargs, settings.options()
    recompute = expected.pop("activation_checkpoint", "off")
    assert recompute in (read["activation_checkpoint"], read["activation_checkpoint"].mode)
    assert expected.items() <= read.items()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (TINY, "--memory 64GIGS", "--memory must be"),
        (TINY, "--memory 64", "Give it a unit"),
        (TINY, "--devices 0", "--devices must be from 1"),
        (TINY, "--devices many", "invalid int value"),
        (TINY, "--devices 12", "whole nodes"),
        (TINY, "--seq-len 99999999999", "--seq-len must be from 1"),
        (TINY, "--margin 0.1", "--margin is in percent"),
        (TINY, "--margin nan", "--margin is in percent"),
        (TINY, "--yaml config.json", "must end in .yaml"),
        (TINY, "--yaml /no/such/folder/plan.yaml", "a folder that exists"),
        (Path("no/such/config.json"), "", "no such file"),
        (Path("someone/no-such-model"), "", "the Hub gave no config.json"),  # tests run offline
        (HERE, "", "has no config.json"),
        ("{'model_type': 'llama'}", "", "not valid JSON"),
        ("[]", "", "must be a JSON object"),
        ('{"model_type": "llama", "hidden_size": 8, "hidden_size": 16}', "", "'hidden_size' twice"),
        ({"hidden_size": 8}, "", 'no "model_type"'),
        ({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}, "", "no remote code"),
        ({"model_type": "resnet"}, "", "takes language models"),
        (TINY | {"num_hidden_layers": -1}, "", "num_hidden_layers = -1, which must be positive"),
        (TINY | {"num_hidden_layers": 0}, "", "leaves 'model' without layers"),
        ({"model_type": "t5", "num_decoder_layers": -1}, "", "leaves 'decoder' without layers"),
        ({"model_type": "gpt2", "n_layer": -1}, "", "n_layer = -1"),
        ({"model_type": "llava", "text_config": {"num_hidden_layers": -1}}, "", "num_hidden_layers = -1"),
        (TINY | {"vocab_size": 10**12}, "", "parameters, and plan takes"),
        (Path("no/such\x1b[2J\x9b.json"), "", r"no/such\x1b[2J\x9b.json"),
        (TINY, "--\x1b[2J", r"--\x1b[2J"),
        (TINY | {"hidden_size": "wide"}, "", "hidden_size"),
        ({"model_type": "gpt2", "n_layer": 1}, "--seq-len 4096", "only 1024 positions"),
    ],
)
def test_bad_input_gets_one_line(plan, model, options, message):
    status, output, error = plan(model, options)
    assert (status, output, error.count("\n")) == (2, "", 1) and message in error


@pytest.mark.parametrize(
    "model",
    [
        TINY | {"num_hidden_layers": 10**9},
        {"model_type": "gpt_neo", "attention_types": [[["global", "local"], 10**9]]},
        {"model_type": "albert", "num_hidden_groups": 10**6},
        {"model_type": "albert", "num_hidden_layers": 10**6},  # one layer, which runs that often
        {"model_type": "qwen3_next", "num_hidden_layers": 10**9},
    ],
)
def test_a_config_that_asks_for_endless_work_is_refused(plan, model, monkeypatch):
    monkeypatch.setattr(limits, "_MOST_LINES", 500_000)
    monkeypatch.setattr(limits, "_MOST_CALLS", 20)
    status, output, error = plan(model, "--seq-len 16")
    assert (status, output) == (2, "") and "Check the counts" in error


def test_the_limit_on_memory_ends_with_its_block():
    before = resource.getrlimit(resource.RLIMIT_AS)
    with pytest.raises(hsdp_runtime.HSDPError, match="Check the counts"), limits.limited_building():
        [0] * 10**9
    assert resource.getrlimit(resource.RLIMIT_AS) == before


@pytest.mark.slow
def test_a_thousand_layers_are_within_the_limit(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"num_hidden_layers": 1000, "pad_token_id": -1}))
    assert load_workload(str(tmp_path), None, 1, 1).parameters > 10**10


def test_gpus_keep_room_for_nccls_all_to_all_if_it_is_on(plan, monkeypatch):
    monkeypatch.setenv("HSDP_STANDARD_COLLECTIVES", "0")
    status, output, _ = plan(TINY, "--device-type cuda --devices 2 --seq-len 8 --top 1 --json")
    assert status == 0 and "NCCL's all-to-all" in output
