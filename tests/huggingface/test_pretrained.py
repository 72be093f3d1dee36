"""Checkpoints that differ from the model, damaged ones, and exports."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from architectures import ARCHITECTURES, CLASSIFIER, LLAMA, Architecture
from ranks import run_ranks, vanish
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from hsdp_runtime import (
    HSDPError,
    build_optimizer,
    full_state_dict,
    hsdp,
    init_weights,
    load,
    load_pretrained,
    save,
    save_pretrained,
)
from hsdp_runtime.checkpoint import export
from hsdp_runtime.huggingface import weight_files
from hsdp_runtime.init import copies

NORM = "model.norm.weight"


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change({key: value.clone() for key, value in load_file(path).items()}), path)


def loaded(model, folder, **options):
    model = hsdp(model)
    load_pretrained(model, folder, **options)
    return full_state_dict(model)


def test_old_names_prefixes_and_buffers(tmp_path):
    bert, gpt2 = ARCHITECTURES["bert"], ARCHITECTURES["gpt2"]
    references = bert.write(tmp_path / "bert"), gpt2.write(tmp_path / "gpt2")
    rewrite(
        tmp_path / "bert",
        lambda state: (
            {key.replace("LayerNorm.weight", "LayerNorm.gamma"): value for key, value in state.items()}
            | {"bert.embeddings.position_ids": torch.arange(512)}
        ),
    )
    rewrite(
        tmp_path / "gpt2",
        lambda state: (
            {key.removeprefix("transformer."): value for key, value in state.items()}
            | {"h.0.attn.bias": torch.ones(4, 4)}
        ),
    )
    states = run_ranks(
        lambda: [loaded(bert.build("meta"), tmp_path / "bert"), loaded(gpt2.build("meta"), tmp_path / "gpt2")]
    )[0]
    torch.testing.assert_close(states, [each.state_dict() for each in references], rtol=0, atol=0)
    assert states[1]["lm_head.weight"] is states[1]["transformer.wte.weight"]


def test_another_head_and_dtype(tmp_path):
    reference = LLAMA.write(tmp_path).bfloat16()
    reference.save_pretrained(tmp_path)

    def on_rank():
        with pytest.raises(HSDPError, match=r"lacks 'score.weight'"):
            loaded(CLASSIFIER.build("meta"), tmp_path)
        with torch.device("meta"):
            bare = hf.LlamaModel(reference.config)
        return loaded(CLASSIFIER.build("meta"), tmp_path, ignore=["score.*"]), loaded(bare, tmp_path)

    classifier, bare = run_ranks(on_rank)[0]
    assert classifier["score.weight"].std().item() == pytest.approx(0.02, rel=0.5)
    assert classifier[NORM].dtype == torch.float32
    assert torch.equal(classifier[NORM], reference.model.norm.weight.float())
    assert torch.equal(bare["norm.weight"], classifier[NORM])


def test_bad_checkpoints_change_nothing(tmp_path):
    changes = {
        "no place for 'model.stray'": lambda state: state | {"model.stray": torch.ones(1)},
        f"lacks '{NORM}'": lambda state: {key: value for key, value in state.items() if key != NORM},
        r"is torch.float32 \[3\]": lambda state: state | {NORM: torch.ones(3)},
        "is torch.int8": lambda state: state | {NORM: state[NORM].to(torch.int8)},
        "twice": lambda state: state | {"norm.weight": state[NORM].clone()},
    }
    cases = {}
    for index, (message, change) in enumerate(changes.items()):
        LLAMA.write(cases.setdefault(message, tmp_path / str(index)))
        rewrite(cases[message], change)
    for message in ("damaged", "not in its folder", "not an index"):
        LLAMA.write(cases.setdefault(message, tmp_path / message.replace(" ", "")), max_shard_size="4KB")
    last = max(cases["damaged"].glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1])
    max(cases["not in its folder"].glob("*.safetensors")).unlink()
    (cases["not an index"] / "model.safetensors.index.json").write_text("[]")
    cases |= {"Only safetensors": tmp_path, "is not a folder": tmp_path / "absent", "Pass a folder": None}

    def on_rank():
        torch.manual_seed(7)
        model = hsdp(LLAMA.build())
        before = full_state_dict(model)
        for message, folder in cases.items():
            with pytest.raises(HSDPError, match=message):
                load_pretrained(model, folder)
        torch.testing.assert_close(full_state_dict(model), before, rtol=0, atol=0)

    run_ranks(on_rank)


def test_tied_weights_of_a_plain_module_must_be_equal_in_the_file(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    model[1].weight = model[0].weight
    with pytest.raises(HSDPError, match="tied in the model but differ"):
        load_pretrained(model, tmp_path)


def test_hosts_with_different_copies_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_BLOCK_BYTES", 1000)
    expected = LLAMA.write(tmp_path / "first").state_dict()
    for name in ("same", "older"):
        shutil.copytree(tmp_path / "first", tmp_path / name)
    data = bytearray((tmp_path / "older/model.safetensors").read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "older/model.safetensors").write_bytes(data)

    def on_rank():
        rank = dist.get_rank()
        with pytest.raises(HSDPError, match=r"on rank 1: .*older' differ from those that rank 0 found"):
            loaded(LLAMA.build("meta"), tmp_path / ("older" if rank else "first"))
        state = loaded(LLAMA.build("meta"), tmp_path / ("same" if rank else "first"))
        copies.sha256_of = None  # one shared copy is not read for this
        loaded(LLAMA.build("meta"), tmp_path / "first")
        return state

    torch.testing.assert_close(run_ranks(on_rank, 3)[0], expected, rtol=0, atol=0)


def test_a_file_is_not_opened_again_for_each_tensor(tmp_path, mocker):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(50)))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    opened = mocker.patch.object(weight_files, "safe_open", wraps=weight_files.safe_open)
    load_pretrained(model, tmp_path)
    assert opened.call_count <= 2


@pytest.mark.parametrize("release", ["4.56.2", "5.0.0"])
def test_an_untested_transformers_is_refused_in_one_line(tmp_path, mocker, release):
    LLAMA.write(tmp_path)
    mocker.patch("hsdp_runtime.requirements.version", return_value=release)
    with pytest.raises(
        HSDPError, match=rf"^.* but {release} is installed. Run: pip install 'transformers>=.*$"
    ):
        load_pretrained(LLAMA.build("meta"), tmp_path)


def test_a_missing_expert(tmp_path):
    mixtral = ARCHITECTURES["mixtral"]
    mixtral.write(tmp_path)
    rewrite(tmp_path, lambda state: {key: value for key, value in state.items() if "experts.4.w1" not in key})

    def on_rank():
        with pytest.raises(HSDPError, match=r"gate_up_proj' cannot be put together|lacks .*experts\.4\.w1"):
            loaded(mixtral.build("meta"), tmp_path)

    run_ranks(on_rank)


def test_loading_into_a_model_in_use(tmp_path):
    reference, batch = LLAMA.write(tmp_path), LLAMA.batch(0)

    def on_rank():
        torch.manual_seed(7)
        model = hsdp(LLAMA.build().bfloat16(), shard_level=1)
        optimizer = build_optimizer(model, torch.optim.SGD, lr=0.0, fp32_main_params=True)
        model(**batch)
        load_pretrained(model, tmp_path)
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        with model.unsharded(), pytest.raises(HSDPError, match="inside unsharded"):
            load_pretrained(model, tmp_path)
        return loss.item(), full_state_dict(model)

    loss, state = run_ranks(on_rank)[0]
    assert loss == pytest.approx(reference(**batch).loss.item(), rel=0.01)
    torch.testing.assert_close(state, reference.bfloat16().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("recompute", ["off", "full"])
def test_generation_settings_travel_along(tmp_path, recompute):
    reference = LLAMA.write(tmp_path / "in")
    reference.generation_config.update(repetition_penalty=1.5, max_new_tokens=4)
    reference.save_pretrained(tmp_path / "in")
    prompt = LLAMA.batch(0)["input_ids"]

    def on_rank():
        model = hsdp(LLAMA.build("meta"), activation_checkpoint=recompute).eval()
        load_pretrained(model, tmp_path / "in")
        assert torch.equal(model.generate(prompt), reference.generate(prompt))
        save_pretrained(model, tmp_path / "out")
        assert model.config.use_cache == (recompute == "off")

    run_ranks(on_rank)
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["repetition_penalty"] == 1.5
    assert json.loads((tmp_path / "out/config.json").read_text())["use_cache"] is True


def test_export_replaces_an_earlier_one_only_when_complete(tmp_path):
    LLAMA.write(tmp_path, max_shard_size="4KB")

    def files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def on_rank():
        before, model = files(), hsdp(LLAMA.build("meta"))
        with pytest.raises(HSDPError, match="found no values"):
            save_pretrained(model, tmp_path)
        init_weights(model)
        with pytest.raises(HSDPError, match="FileExistsError"):
            save_pretrained(model, tmp_path / "config.json")
        model.generation_config.temperature = 0.5  # invalid without sampling, and found after the first file
        with pytest.raises(HSDPError, match="temperature"):
            save_pretrained(model, tmp_path)
        assert files() == before
        model.generation_config.temperature = None
        save_pretrained(model, tmp_path)
        assert sorted(files()) == ["config.json", "generation_config.json", "model.safetensors"]

    run_ranks(on_rank)


def test_export_removes_only_what_it_replaces(tmp_path):
    LLAMA.write(tmp_path, max_shard_size="4KB")
    (tmp_path / ".partial-download").mkdir()
    others = ["diffusion_pytorch_model.safetensors", "model.fp16.safetensors", "model-1-of-99.safetensors"]
    for name in (*others, ".partial-download/data"):
        (tmp_path / name).write_text("theirs")
    save_pretrained(LLAMA.build(), tmp_path)
    assert {path.name for path in tmp_path.glob("*model*")} == {*others, "model.safetensors"}
    assert (tmp_path / ".partial-download/data").exists()


def test_what_a_killed_export_left_is_cleared_by_the_next(tmp_path):
    def killed():
        export.publish = lambda *_: vanish()
        save_pretrained(nn.Linear(2, 2), tmp_path)

    run_ranks(killed, 1)
    assert list(tmp_path.glob(".*/*/model.safetensors"))
    save_pretrained(nn.Linear(2, 2), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_load_keeps_the_rotary_table_of_a_new_base(tmp_path, device):
    def build(theta, device="cpu"):
        return Architecture(LLAMA.kind, LLAMA.settings | {"rope_theta": theta}).build(device)

    short, expected, batch = build(1e2), build(1e6), LLAMA.batch(0)
    expected.load_state_dict(short.state_dict())
    assert not torch.equal(short.model.rotary_emb.inv_freq, expected.model.rotary_emb.inv_freq)
    save(tmp_path, short)

    def on_rank():
        load(tmp_path, model := hsdp(build(1e6, device)))
        assert torch.equal(model.model.rotary_emb.inv_freq, expected.model.rotary_emb.inv_freq)
        torch.testing.assert_close(model(**batch).logits, expected(**batch).logits)

    run_ranks(on_rank)


def test_the_models_own_save_pretrained_starts_no_collective(tmp_path):
    def on_rank():
        model = hsdp(LLAMA.build())
        state = full_state_dict(model)
        if dist.get_rank() == 0:
            with pytest.raises(HSDPError, match=r"hsdp_runtime.save_pretrained"):
                model.save_pretrained(tmp_path)
            model.save_pretrained(tmp_path, state_dict=dict(state))
            torch.testing.assert_close(LLAMA.kind.from_pretrained(tmp_path).state_dict(), state)
        else:
            assert state == {}

    run_ranks(on_rank)


def test_a_mesh_without_the_jobs_first_rank(tmp_path):
    def on_rank():
        mesh = DeviceMesh("cpu", [1, 2])
        if dist.get_rank():
            model = hsdp(LLAMA.build(), mesh)
            save_pretrained(model, tmp_path)
            return full_state_dict(model)

    torch.testing.assert_close(run_ranks(on_rank, 3)[1], LLAMA.kind.from_pretrained(tmp_path).state_dict())


def test_plain_modules_with_tensor_parallelism(tmp_path):
    def build():
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(6, 12), nn.Linear(12, 6), nn.Linear(6, 6), nn.Linear(6, 6))
        model[3].weight = model[2].weight
        return model

    reference, x = build(), torch.randn(3, 6)
    init_weights(reference, seed=1)

    def on_rank():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tp"))
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        first, second = (hsdp(parallelize_module(build(), mesh["tp"], plan), mesh["shard"]) for _ in range(2))
        init_weights(first, seed=1)
        save_pretrained(first, tmp_path)
        load_pretrained(second, tmp_path)
        torch.testing.assert_close(second(x), reference(x))
        return full_state_dict(second)

    state, *others = run_ranks(on_rank, 4)
    torch.testing.assert_close(state, reference.state_dict(), rtol=0, atol=0)
    assert others == [{}] * 3
    assert "3.weight" not in load_file(tmp_path / "model.safetensors")
