"""`hsdp export` against `save_pretrained`, and what a PEFT model's small checkpoint must still hold."""

import json
from unittest.mock import patch

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from architectures import ARCHITECTURES, CLASSIFIER, LLAMA, VOCAB, fine_tune, with_lora
from ranks import run_ranks
from safetensors.torch import load_file
from test_adapters import CONFIGS

from hsdp_runtime import HSDPError, hsdp, load, load_pretrained, save, save_pretrained
from hsdp_runtime.__main__ import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def contents(folder):
    """PEFT writes its sets as lists, in any order."""

    def ordered(settings):
        return {
            key: sorted(map(str, each)) if isinstance(each, list) else each for key, each in settings.items()
        }

    files = {str(file.relative_to(folder)): file for file in folder.rglob("*")}
    return (
        {name: load_file(file) for name, file in files.items() if file.suffix == ".safetensors"},
        {
            name: json.loads(file.read_text(), object_hook=ordered)
            for name, file in files.items()
            if file.suffix == ".json"
        },
    )


def assert_exports_alike(folder, *options):
    """`folder` has the checkpoint "run", and in "expected" what `save_pretrained` wrote."""
    assert main(["export", str(folder / "run"), str(folder / "out"), *map(str, options)]) == 0
    (tensors, settings), (expected_tensors, expected_settings) = map(
        contents, (folder / "out", folder / "expected")
    )
    assert tensors and settings == expected_settings
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)


def save_both(folder, model, optimizer=None, **options):
    save(folder / "run", model, optimizer, **options)
    save_pretrained(model, folder / "expected")


def as_an_older_release():
    return patch("hsdp_runtime.checkpoint.model_state.describe", lambda model: None)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_sharded_job(name, tmp_path):
    architecture = ARCHITECTURES[name]
    architecture.write(tmp_path / "base")

    def on_rank():
        model = hsdp(architecture.build("meta"), activation_checkpoint="full")
        load_pretrained(model, tmp_path / "base")
        model.generation_config.max_new_tokens = 5
        fine_tune(model, architecture, [dist.get_rank()], steps=1)
        save_both(tmp_path, model)

    run_ranks(on_rank, 3)
    assert_exports_alike(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "resnet", "wav2vec2", "llava", "mamba"])
def test_other_architectures(name, tmp_path):
    save_both(tmp_path, ARCHITECTURES[name].write(tmp_path / "base"))
    assert_exports_alike(tmp_path)


def test_a_mixture_that_was_loaded_fused_stays_so(tmp_path):
    if hf.__version__ < "5":
        pytest.skip("transformers 4 fuses nothing")
    save_both(tmp_path, ARCHITECTURES["mixtral"].write(tmp_path / "base", save_original_format=False))
    assert_exports_alike(tmp_path)


def test_another_dtype(tmp_path):
    save(tmp_path / "run", model := LLAMA.build())
    save_pretrained(model.bfloat16(), tmp_path / "expected")
    assert_exports_alike(tmp_path, "--dtype", "bf16")


def test_a_subclass_keeps_its_own_tensors(tmp_path):
    class WithValueHead(LLAMA.kind):
        def __init__(self, config):
            super().__init__(config)
            self.value = torch.nn.Linear(config.hidden_size, 1)

    save_both(tmp_path, WithValueHead(LLAMA.build().config))
    assert_exports_alike(tmp_path)


@pytest.mark.slow
def test_diffusers(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 1, "attention_head_dim": 4, "norm_num_groups": 1, "sample_size": 4}
    save_both(tmp_path, diffusers.DiTTransformer2DModel(num_layers=1, num_embeds_ada_norm=2, **sizes))
    assert_exports_alike(tmp_path)


@pytest.mark.parametrize("name", [*CONFIGS, "two_adapters", "add_adapter", "pissa"])
def test_adapters_from_a_checkpoint_without_their_base(name, tmp_path):
    model = LLAMA.write(tmp_path / "base")
    if name == "add_adapter":
        model.add_adapter(CONFIGS["dora"]())
    elif name == "pissa":
        model = with_lora(model, init_lora_weights="pissa")
    else:
        model = peft.get_peft_model(model, CONFIGS.get(name, CONFIGS["dora"])()).eval()
    if name == "two_adapters":
        model.add_adapter("other", CONFIGS["lora"]())
    next(param for key, param in model.named_parameters() if "layers.0.mlp.up_proj" in key).requires_grad_()
    fine_tune(model, LLAMA, [0], steps=1)
    save_both(tmp_path, model, trainable_only=True)
    assert_exports_alike(tmp_path)


def test_weights_that_were_trained_and_then_frozen_stay_with_the_adapter(tmp_path):
    LLAMA.write(tmp_path / "base")
    names = [f"base_model.model.model.{name}.weight" for name in ("norm", "layers.0.input_layernorm")]
    names.append("base_model.model.model.layers.0.mlp.up_proj.weight")

    def build():
        base = LLAMA.kind.from_pretrained(tmp_path / "base")
        return hsdp(peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"])))

    def on_rank():
        model = build()
        thawed = [model.get_parameter(name).requires_grad_() for name in names]
        model(**LLAMA.batch(0)).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()
        for param in thawed:
            param.requires_grad_(False)
        save_pretrained(model, tmp_path / "expected")
        save(tmp_path / "run", model)
        load(tmp_path / "run", resumed := build())
        save(tmp_path / "run", resumed, trainable_only=True)
        load_pretrained(reopened := build(), tmp_path / "expected")
        save_pretrained(reopened, tmp_path / "again")

    run_ranks(on_rank)
    assert_exports_alike(tmp_path)
    for folder in ("out", "again"):
        exported = load_file(tmp_path / folder / "adapter_model.safetensors")
        assert {key for key in exported if "lora_" not in key} == set(names)


def test_an_adapter_and_a_whole_model_do_not_share_a_folder(tmp_path, capsys):
    for name, model in (("whole", LLAMA.build()), ("adapter", with_lora(LLAMA.build()))):
        save_both(tmp_path / name, model)
        other = LLAMA.build() if name == "adapter" else with_lora(LLAMA.build())
        save(tmp_path / "other", other)
        before = contents(folder := tmp_path / name / "expected")
        with pytest.raises(HSDPError, match=f"holds an? {name}.*another folder"):
            save_pretrained(other, folder)
        with pytest.raises(SystemExit):
            main(["export", str(tmp_path / "other"), str(folder)])
        assert "would mix the two" in capsys.readouterr().err
        torch.testing.assert_close(contents(folder)[0], before[0], rtol=0, atol=0)
        assert contents(folder)[1] == before[1]
    model.add_adapter("second", CONFIGS["lora"]())
    save_pretrained(model, folder, selected_adapters=["second"])
    assert set(contents(folder)[0]) == {"adapter_model.safetensors", "second/adapter_model.safetensors"}


def test_an_older_checkpoint_takes_the_config_as_an_argument(tmp_path, capsys):
    mixtral = ARCHITECTURES["mixtral"]
    with as_an_older_release():
        save_both(tmp_path, mixtral.write(tmp_path / "base"))
    assert_exports_alike(tmp_path, "--config", tmp_path / "base")
    # As an editor on Windows saves it, and without the name of the class.
    file = tmp_path / "base/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"architectures": None}), "utf-8-sig")
    assert_exports_alike(tmp_path, "--config", file)
    LLAMA.write(tmp_path / "other")
    with pytest.raises(SystemExit):
        assert_exports_alike(tmp_path, "--config", tmp_path / "other")
    assert "does not fit the checkpoint: as a LlamaForCausalLM" in capsys.readouterr().err


def test_an_older_checkpoint_of_an_adapter_under_a_new_head(tmp_path):
    LLAMA.write(tmp_path / "base")
    model = with_lora(CLASSIFIER.kind.from_pretrained(tmp_path / "base"), task_type="SEQ_CLS")
    model.get_base_model().model.norm.requires_grad_()
    optimizer = torch.optim.Adam(model.parameters())
    model(**CLASSIFIER.batch(0)).loss.backward()
    optimizer.step()
    with as_an_older_release():
        save_both(tmp_path, model, optimizer)
    assert_exports_alike(tmp_path, "--config", tmp_path / "expected")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["new_head", "from_meta", "resized", "frozen_adapter"])
def test_frozen_weights_that_were_drawn_at_random_are_saved(way, tmp_path):
    """Programs seldom seed before they build the model, so the next job could not draw them again."""
    base = tmp_path / "base"
    (ARCHITECTURES["bert"] if way in ("new_head", "from_meta") else LLAMA).write(base)

    def build(seed):
        torch.manual_seed(seed)
        lora = peft.LoraConfig(r=2, target_modules=["query"], task_type="SEQ_CLS")
        if way == "new_head":  # its pooler is new too, and stays frozen
            return hsdp(peft.get_peft_model(hf.BertForSequenceClassification.from_pretrained(base), lora))
        if way == "from_meta":
            with torch.device("meta"):
                model = hf.BertForSequenceClassification(hf.BertConfig.from_pretrained(base))
            model = hsdp(peft.get_peft_model(model, lora))
            load_pretrained(model, base, ignore=["classifier.*", "bert.pooler.*"])
            return model
        model = LLAMA.kind.from_pretrained(base)
        if way == "resized":
            model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
        model = with_lora(model)
        if way == "frozen_adapter":
            model.add_adapter("reference", CONFIGS["lora"]())
        return hsdp(model)

    def on_rank():
        save(tmp_path / "run", first := build(1), trainable_only=True)
        load(tmp_path / "run", second := build(2))
        assert all(map(torch.equal, first.parameters(), second.parameters()))

    if way == "new_head" and hf.__version__ < "5":
        pytest.skip("transformers 4 does not say which parameters it has loaded")
    run_ranks(on_rank)
    (metadata,) = (tmp_path / "run").glob("*/.metadata")
    assert b"base_layer.weight" not in metadata.read_bytes()
