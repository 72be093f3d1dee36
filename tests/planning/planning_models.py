"""Models to estimate, and the same step on the virtual NPU. They are large, but nothing large is computed."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import transformers as hf
from ranks import run_ranks
from torch import nn
from training import make_mesh

import hsdp_runtime

BLOCKS = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 8}
DECODER = BLOCKS | {"vocab_size": 8192, "num_key_value_heads": 2, "use_cache": False}
MIXTURE = DECODER | {"intermediate_size": 1024, "num_local_experts": 4, "num_hidden_layers": 3}


def device_of(model):
    """Offloaded parameters are on the host, but their mesh knows the device."""
    return next(model.parameters()).device_mesh.device_type


def language_loss(model, tokens):
    ids = torch.ones(tokens // 256, 256, dtype=torch.int64, device=device_of(model))
    return model(input_ids=ids, labels=ids).loss


def image_loss(model, tokens):
    images = torch.randn(tokens // 128, 3, 224, 224, device=device_of(model))
    return model(images, labels=images.new_zeros(len(images), dtype=torch.int64)).loss


def feature_loss(model, tokens):
    return model(torch.randn(tokens // 512, 512, 1024, device=device_of(model))).float().square().mean()


def torch_encoder():
    layer = nn.TransformerEncoderLayer(1024, 8, 4096, batch_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


@dataclass
class Architecture:
    build: Callable
    loss: Callable = language_loss


def from_transformers(kind, **settings):
    kind = getattr(hf, kind)
    return lambda: kind(kind.config_class(**settings))


def with_adapters(model, four_bit=False):
    """As docs/memory.md builds it."""
    import peft
    from transformers.quantizers import AutoHfQuantizer

    model = model.bfloat16()
    if four_bit:
        nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
        AutoHfQuantizer.from_config(hf.BitsAndBytesConfig(**nf4)).preprocess_model(model, device_map=None)
        model.is_loaded_in_4bit = True
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))


llama = from_transformers("LlamaForCausalLM", **DECODER)
ARCHITECTURES = {
    "llama": Architecture(llama),
    "gpt2": Architecture(from_transformers("GPT2LMHeadModel", n_layer=4, use_cache=False)),
    "bert": Architecture(from_transformers("BertForMaskedLM", **BLOCKS)),
    "t5": Architecture(
        from_transformers(
            "T5ForConditionalGeneration", num_layers=2, decoder_start_token_id=0, use_cache=False
        )
    ),
    "mixtral": Architecture(from_transformers("MixtralForCausalLM", **MIXTURE)),
    "mixtral-loop": Architecture(
        from_transformers("MixtralForCausalLM", **MIXTURE, experts_implementation="eager")
    ),
    "vit": Architecture(from_transformers("ViTForImageClassification", **BLOCKS), image_loss),
    "torch-encoder": Architecture(torch_encoder, feature_loss),
}
ADAPTED = {
    "lora": Architecture(lambda: with_adapters(llama())),
    "4-bit": Architecture(lambda: with_adapters(llama(), four_bit=True)),
}


def adamw(model):
    return hsdp_runtime.build_optimizer(model, torch.optim.AdamW)


def on_virtual_npu(
    build, run, mesh_shape, optimizer, micro_batches=1, capacity=math.inf, shard=None, **options
):
    """The peak of the third step and that step's traffic, on rank 0 of a fake group."""

    def on_rank():
        from virtual_npu import timeline

        timeline.state.compute_up_to, timeline.state.capacity = 2**16, capacity  # positions and routing
        torch.compiler.set_stance("force_eager")  # bitsandbytes would try to compile its kernels
        with torch.device("meta"):
            model = build()
        model = (shard or hsdp_runtime.hsdp)(model, make_mesh(*mesh_shape), **options)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype).to("npu"))
        hsdp_runtime.model.assume_initialised(model)
        stepper = optimizer and optimizer(model)
        for _ in range(3):
            torch.npu.reset_peak_memory_stats()
            hsdp_runtime.stats(model, reset=True)
            for index in range(micro_batches):
                with model.no_sync() if index < micro_batches - 1 else nullcontext():
                    run(model).backward()
            if stepper:
                stepper.step()
            model.zero_grad()
        units = hsdp_runtime.stats(model).units.values()
        traffic = sum(unit.shard_bytes for unit in units), sum(unit.replicate_bytes for unit in units)
        return torch.npu.max_memory_allocated(), traffic

    return run_ranks(on_rank, math.prod(mesh_shape), limit=600, device="npu", fake=True)[0]
