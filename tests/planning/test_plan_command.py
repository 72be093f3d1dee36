"""`python -m hsdp_runtime plan`."""

import json
import resource
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as hf
from planning_models import on_virtual_npu, with_adapters

import hsdp_runtime
from hsdp_runtime import Config
from hsdp_runtime.__main__ import main
from hsdp_runtime.integrations.fsdp2.settings import read_config
from hsdp_runtime.planning import command, limits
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

    def build():
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**settings))
        return with_adapters(model, answer["four_bit"]) if answer["lora"] else model

    def run(model):
        tokens = torch.ones(answer["batch"], answer["seq_len"], dtype=torch.int64, device="npu")
        return model(tokens, labels=tokens, use_cache=False).loss

    step = build, run, answer["choices"][0]["mesh_shape"]
    return on_virtual_npu(*step, config.build_optimizer, answer["micro_batches"], capacity, config.shard)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options", "saves_with"),
    [
        (SMALL | {"vocab_size": 32768}, "--memory 1500MiB --seq-len 4096", "chunk_loss"),
        (
            SMALL | {"num_hidden_layers": 8, "intermediate_size": 1024},
            "--memory 1950MiB --batch 8",
            "swap_inputs",
        ),
        (SMALL, "--memory 350MiB --seq-len 256", "swap=True"),
        (SMALL, "--memory 350MiB --seq-len 256 --no-optimizer-swap", "cpu_offload"),
        (TINY, "--memory 1GiB --seq-len 256 --devices 16 --micro-batches 2", "shard_over_replicas"),
        (TINY, "--memory 300MiB --seq-len 1024 --lora 16 --load-in-4bit", "auto"),
    ],
)
def test_the_first_choice_trains_within_that_memory(plan, tmp_path, model, options, saves_with):
    status, output, _ = plan(model, f"{options} --json --yaml {tmp_path}/plan.yaml")
    answer = json.loads(output)
    choices = answer["choices"]
    assert status == 0 and saves_with in choices[0]["code"]
    assert [choice["cost_seconds"] for choice in choices] == sorted(each["cost_seconds"] for each in choices)
    assert all(choice["peak_bytes"] <= 0.9 * answer["memory_bytes"] for choice in choices)
    peak = train_first_choice(model, answer, tmp_path / "plan.yaml", answer["usable_bytes"])
    assert peak == pytest.approx(choices[0]["peak_bytes"], rel=0.01)


@pytest.mark.slow
def test_llama_3_8b_takes_128k_tokens_on_a_node(plan, tmp_path):
    status, output, _ = plan(HERE / "llama-3-8b", f"--seq-len 131072 --json --yaml {tmp_path}/plan.yaml")
    answer, settings = json.loads(output), json.loads((HERE / "llama-3-8b/config.json").read_text())
    assert status == 0 and answer["model"]["parameters"] == 8_030_261_248
    assert "cpu_offload" not in answer["choices"][0]["code"]
    peak = train_first_choice(settings, answer, tmp_path / "plan.yaml", answer["usable_bytes"])
    first = answer["choices"][0]
    assert 0.99 * first["least"]["peak_bytes"] <= peak <= first["peak_bytes"]  # a projected peak is a bound


@pytest.mark.slow
@pytest.mark.parametrize(("model", "options"), [("8b", "--seq-len 32768"), ("70b", "--lora 16")])
def test_common_jobs_need_nothing_of_the_host(plan, model, options):
    status, output, _ = plan(HERE / f"llama-3-{model}", f"{options} --host-memory 1GiB --json")
    assert status == 0 and json.loads(output)["choices"][0]["host_bytes"] == 0


@pytest.mark.slow
def test_a_slow_network_keeps_the_gathers_inside_a_node(plan):
    output = plan(TINY, "--devices 16 --seq-len 256 --micro-batches 2 --network 8Gbit/s --top 9 --json")[1]
    first, *_, last = json.loads(output)["choices"]
    assert (first["mesh_shape"], last["mesh_shape"]) == ([2, 8], [16])
    # Half of each message comes from the other node, at 1 GB/s.
    assert last["cost_seconds"] == pytest.approx(last["shard_bytes"] / 2 / 1e9, rel=0.05)


@pytest.mark.parametrize("rate", ["200Gbit/s", "200 gbit/s", "200Gbps", "200Gb/s", "25GB/s", "0.025 TB/s"])
def test_a_rate_may_be_given_in_bits_or_bytes(rate):
    assert command._rate(rate) == 25e9


@pytest.mark.slow
def test_what_the_host_cannot_hold_is_not_advised(plan):
    options = "--memory 350MiB --seq-len 256 --json"
    status, output, _ = plan(SMALL, f"{options} --host-memory 256MiB")
    answer = json.loads(output)
    assert status == 1 and answer["leanest"]["host_bytes"] * 8 < 2**28
    assert plan(SMALL, f"{options} --host-memory {answer['remedies'][1]['host_memory']}")[0] == 0


def test_hsdp_run_takes_the_file_unless_it_swaps_the_programs_optimizer(tmp_path):
    file = tmp_path / "plan.yaml"
    settings = Settings(2, 8, shard_over_replicas=True, chunk_loss=True, swap_inputs=True, limit_mib=300)
    file.write_text(settings.as_yaml())
    assert Config.from_dict(json.loads(read_config(file))) == Config.from_yaml(file)
    file.write_text(replace(settings, swap_optimizer=True).as_yaml())
    with pytest.raises(hsdp_runtime.HSDPError, match="--no-optimizer-swap"):
        read_config(file)


def test_an_unknown_type_falls_back_on_the_architectures(tmp_path):
    own = TINY | {"model_type": "own", "architectures": ["OwnForCausalLM", "Qwen2ForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(own | {"num_key_value_heads": 8}))
    workload = load_workload(str(tmp_path), None, 1, 1)
    assert workload.model_class is hf.Qwen2ForCausalLM and workload.config.hidden_size == 1024


def test_a_model_that_refuses_chunk_loss_is_planned_without(plan, mocker):
    mocker.patch.object(hf.LlamaForCausalLM, "get_output_embeddings", return_value=None)
    status, output, _ = plan(TINY, "--seq-len 16")
    assert status == 0 and "chunk_loss" not in output


@pytest.mark.slow
def test_what_it_advises_when_nothing_fits_does_fit(plan, tmp_path):
    options = "--memory 300MiB --seq-len 1024 --batch 4 --json"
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
    assert status == 0 and "margin of 10%" in output and "(8,) chunk_loss" in progress
    assert 'activation_checkpoint="auto"' in output and "\n  logits " in output
    # Neither the checkpoint's dtype counts, nor a kernel that would have to be downloaded.
    saved = TINY | {"dtype": "bfloat16", "attn_implementation": "someone/kernel", "use_cache": True}
    assert plan(json.dumps(saved, indent=2).replace("\n", "\r\n"), "--seq-len 256", "utf-16")[1] == output


@pytest.mark.parametrize(
    "settings",
    [
        Settings(1, 8, level=1, cpu_offload=True, limit_mib=300),
        Settings(2, 8, shard_over_replicas=True, chunk_loss=True, limit_mib=300),
        Settings(1, 8, swap_inputs=True, swap_optimizer=True, limit_mib=300),
    ],
)
def test_the_code_and_the_file_give_the_options_that_were_estimated(settings, tmp_path, mocker):
    shard = mocker.patch("hsdp_runtime.config.config.hsdp")
    build = mocker.patch("hsdp_runtime.config.config.build_optimizer")
    names = {
        "torch": torch,
        "model": None,
        "device_type": "npu",
        "init_device_mesh": lambda _, shape, **__: shape,
    }
    names |= {
        "hsdp": shard,
        "build_optimizer": build,
        "ActivationCheckpointConfig": hsdp_runtime.ActivationCheckpointConfig,
    }
    exec(settings.code(), names)
    assert shard.call_args == ((None, settings.mesh_shape), settings.options())
    assert build.call_args.kwargs.get("swap", False) == settings.swap_optimizer
    (tmp_path / "plan.yaml").write_text(settings.as_yaml())
    config = Config.from_yaml(tmp_path / "plan.yaml")
    config.shard(None)
    assert config.optimizer.swap.enabled == settings.swap_optimizer
    read, expected = shard.call_args.kwargs, settings.options()
    recompute = expected.pop("activation_checkpoint", "off")
    assert recompute in (read["activation_checkpoint"], read["activation_checkpoint"].mode)
    assert expected.items() <= read.items()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (TINY, "--memory 64GIGS", "--memory must be"),
        (TINY, "--memory 64", "Give it a unit"),
        (TINY, "--host-memory 512", "--host-memory 512 is only 512 bytes"),
        *((TINY, f"--network {rate}", "--network must be a rate") for rate in ("200", "0GB/s", "25gb/s")),
        (TINY, "--lora 0", "--lora must be from 1"),
        (TINY, "--load-in-4bit", "Add --lora RANK"),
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
        ({"model_type": "own", "architectures": ["Own", "logging", 7]}, "", 'none of its "architectures"'),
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
