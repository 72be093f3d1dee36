"""PEFT models through the meta device."""

import peft
import pytest
import torch
import torch.distributed as dist
from architectures import ARCHITECTURES, CLASSIFIER, LLAMA, fine_tune, with_lora
from ranks import run_ranks

from hsdp_runtime import HSDPError, full_state_dict, hsdp, load_pretrained, save_pretrained

QUERIES = {"target_modules": ["q_proj"]}
CONFIGS = {
    "lora": lambda: peft.LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM"),
    "dora": lambda: peft.LoraConfig(r=3, use_dora=True, **QUERIES),
    "embedding": lambda: peft.LoraConfig(r=3, target_modules=["embed_tokens", "v_proj"]),
    "copies": lambda: peft.LoraConfig(r=3, modules_to_save=["lm_head", "norm"], **QUERIES),
    "ia3": lambda: peft.IA3Config(feedforward_modules=[], target_modules=["v_proj"]),
    "prompt": lambda: peft.PromptEncoderConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CONFIGS)
def test_load_train_and_export(name, tmp_path):
    base, out, batch = tmp_path / "base", tmp_path / "adapter", LLAMA.batch(99)
    original = LLAMA.write(base, max_shard_size="4KB")

    def build():
        model = hsdp(peft.get_peft_model(LLAMA.build("meta"), CONFIGS[name]())).eval()
        load_pretrained(model, base)
        return model

    def on_rank():
        model = build()
        if name != "prompt":  # a new adapter changes nothing
            torch.testing.assert_close(model(**batch).logits, original(**batch).logits)
        start = full_state_dict(model)
        fine_tune(model, LLAMA, [dist.get_rank()])
        save_pretrained(model, out)
        if name != "prompt":
            again = build()
            load_pretrained(again, out)
            assert torch.equal(again(**batch).logits, model(**batch).logits)
        return start

    start = run_ranks(on_rank)[0]
    reference = peft.get_peft_model(LLAMA.kind.from_pretrained(base), CONFIGS[name]()).eval()
    reference.load_state_dict(start)
    before = reference(**batch).logits
    fine_tune(reference, LLAMA, [0, 1])
    after = reference(**batch).logits
    assert not torch.allclose(before, after, atol=1e-5)
    exported = peft.PeftModel.from_pretrained(LLAMA.kind.from_pretrained(base), out)
    torch.testing.assert_close(exported(**batch).logits, after, rtol=0, atol=2e-6)
    assert exported.active_peft_config.base_model_name_or_path == str(base)
    assert not list(out.glob("model*"))


@pytest.mark.parametrize("recompute", ["off", "full"])
def test_lora_on_fused_experts(recompute, tmp_path):
    """PEFT parametrises these weights anew in each forward."""
    mixtral = ARCHITECTURES["mixtral"]
    mixtral.write(tmp_path)

    def adapt(model):
        return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=64, target_modules="all-linear"))

    def on_rank():
        model = hsdp(adapt(mixtral.build("meta")), activation_checkpoint=recompute)
        load_pretrained(model, tmp_path)
        start = full_state_dict(model)
        fine_tune(model, mixtral, [dist.get_rank()])
        return start, full_state_dict(model)

    start, end = run_ranks(on_rank)[0]
    assert any(value.any() for key, value in end.items() if "experts" in key and "lora_B" in key)
    reference = adapt(mixtral.build())
    reference.load_state_dict(start)
    fine_tune(reference, mixtral, [0, 1])
    torch.testing.assert_close(end, reference.state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["lora", "prompt", "add_adapter"])
def test_weights_trained_beside_an_adapter_are_exported(name, tmp_path):
    base, out, batch = tmp_path / "base", tmp_path / "adapter", LLAMA.batch(99)
    LLAMA.write(base)

    def build():
        model = LLAMA.kind.from_pretrained(base)
        if name == "add_adapter":
            model.add_adapter(peft.LoraConfig(r=3, **QUERIES))
            return model
        return peft.get_peft_model(model, CONFIGS[name]()).eval()

    def on_rank():
        model = build()
        for key, param in model.named_parameters():
            if any(part in key for part in ("norm", "layers.0.mlp", "q_proj", "embed_tokens")):
                param.requires_grad_()
        fine_tune(hsdp(model), LLAMA, [dist.get_rank()])
        save_pretrained(model, out)
        logits = model(**batch).logits
        if name == "lora":
            load_pretrained(again := hsdp(build()), out)
            assert torch.equal(again(**batch).logits, logits)
        return logits

    logits = run_ranks(on_rank)[0]
    exported = peft.PeftModel.from_pretrained(LLAMA.kind.from_pretrained(base), out)
    torch.testing.assert_close(exported(**batch).logits, logits, rtol=0, atol=2e-6)
    if name != "prompt":
        torch.testing.assert_close(LLAMA.kind.from_pretrained(out)(**batch).logits, logits, rtol=0, atol=2e-6)


def test_running_statistics_beside_an_adapter_are_exported(tmp_path):
    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))

    model = peft.get_peft_model(build(), peft.LoraConfig(r=2, target_modules=["0"]))
    model(x := torch.randn(8, 3))
    save_pretrained(model, tmp_path)
    assert torch.equal(peft.PeftModel.from_pretrained(build(), tmp_path)(x), model.eval()(x))


def test_new_head_under_an_adapter(tmp_path):
    LLAMA.write(tmp_path)

    def on_rank():
        model = hsdp(with_lora(CLASSIFIER.build("meta"), task_type="SEQ_CLS"))
        load_pretrained(model, tmp_path, ignore="score.*")
        return full_state_dict(model)

    state = run_ranks(on_rank)[0]
    head = state["base_model.model.score.modules_to_save.default.weight"]
    assert torch.equal(head, state["base_model.model.score.original_module.weight"])
    assert head.std().item() == pytest.approx(0.02, rel=0.5)


def test_refusals(tmp_path):
    with_lora(LLAMA.write(tmp_path / "base")).save_pretrained(tmp_path / "adapter")

    def on_rank():
        with pytest.raises(HSDPError, match="is a PEFT adapter"):
            load_pretrained(hsdp(LLAMA.build("meta")), tmp_path / "adapter")
        with pytest.raises(HSDPError, match="cannot be initialised after the meta device"):
            load_pretrained(hsdp(with_lora(LLAMA.build("meta"), init_lora_weights="eva")), tmp_path / "base")
        model = hsdp(with_lora(LLAMA.build("meta")))
        load_pretrained(model, tmp_path / "adapter")
        with pytest.raises(HSDPError, match="has no weights yet"):
            model(**LLAMA.batch(0))

    run_ranks(on_rank)
