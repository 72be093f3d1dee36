"""HSDPTrainer with expert parallelism and with QLoRA, against Trainer with DDP on the same ranks."""

import pytest
import torch
import transformers as hf
from architectures import LLAMA, VOCAB, Architecture
from ranks import on_ranks
from test_hf_trainer import logged, make
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

from hsdp_runtime import hsdp, load_pretrained
from hsdp_runtime.integrations.trainer import HSDPTrainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
TOKENS = torch.arange(3, 15).view(2, 6)


def compare_with_ddp(plain_model, build, folder):
    """Trains, resumes in the middle, and exports to `folder / "export"`."""
    plain = make(hf.Trainer, plain_model, folder / "ddp", max_grad_norm=0.05)
    plain.train()
    make(HSDPTrainer, build(first=True), folder / "ours", max_grad_norm=0.05).train()
    resumed = make(HSDPTrainer, build(first=False), folder / "resumed", max_grad_norm=0.05)
    resumed.train(str(folder / "ours" / "checkpoint-2"))
    assert len(logged(plain, "loss")) == 4 and min(logged(plain, "grad_norm")) > 0.05
    assert logged(resumed, "loss", "grad_norm") == pytest.approx(logged(plain, "loss", "grad_norm"), rel=1e-3)
    resumed.save_model(str(folder / "export"))


def test_the_expert_parallelism_of_transformers(tmp_path):
    dispatch = pytest.importorskip("transformers.distributed.expert_parallel")
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = hf.Qwen3MoeConfig(vocab_size=VOCAB, num_experts=4, num_experts_per_tok=2, **sizes)
    hf.Qwen3MoeForCausalLM(config).save_pretrained(tmp_path / "base")

    def build(first):
        shape = (2, 2, 1) if first else (1, 4, 1)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("expert_shard", "ep", "tp"))
        with torch.device("meta"):
            model = hf.Qwen3MoeForCausalLM(config)
        for layer in model.model.layers:
            plan = {"gate_up_proj": "grouped_gemm", "down_proj": "grouped_gemm", "": "ep_dispatch_experts"}
            dispatch.apply_expert_parallelism(layer.mlp.experts, mesh["ep"], mesh["tp"], plan)
        hsdp(model, param_meshes={"*.experts": mesh["expert_shard"]}, activation_checkpoint="full")
        load_pretrained(model, tmp_path / "base")
        return model

    @on_ranks(4, limit=400)
    def check():
        plain = hf.Qwen3MoeForCausalLM.from_pretrained(tmp_path / "base")
        compare_with_ddp(plain, build, tmp_path)
        exported = hf.Qwen3MoeForCausalLM.from_pretrained(tmp_path / "export")
        assert_close(exported(TOKENS).logits, plain(TOKENS).logits, atol=1e-3, rtol=0)

    check()


def test_qlora(tmp_path):
    pytest.importorskip("bitsandbytes")
    import peft

    sizes = {"hidden_size": 64, "intermediate_size": 64}
    Architecture(LLAMA.kind, LLAMA.settings | sizes).write(tmp_path / "base")

    def quantised():
        four_bits = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return LLAMA.kind.from_pretrained(tmp_path / "base", quantization_config=four_bits)

    def build(first):
        torch.manual_seed(first)
        model = peft.prepare_model_for_kbit_training(quantised(), use_gradient_checkpointing=False)
        return peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules="all-linear"))

    @on_ranks(2, limit=400)
    def check():
        compare_with_ddp(plain := build(first=True), build, tmp_path)
        exported = peft.PeftModel.from_pretrained(quantised(), tmp_path / "export").train()
        assert_close(exported(TOKENS).logits, plain(TOKENS).logits, atol=1e-3, rtol=0)

    check()
