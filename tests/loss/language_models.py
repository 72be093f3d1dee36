"""Tiny language models of transformers, and their training with and without `chunk_loss`."""

import torch
import torch.distributed as dist
import transformers as hf
from ranks import rank_device
from training import gradients

VOCAB = 67
TEXT = {"vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.3}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ROUTED = TEXT | {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_experts_per_tok": 2}
VISION = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4}
GPT2 = {"vocab_size": VOCAB, "n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "LlamaForCausalLM": TEXT,
    "Qwen2ForCausalLM": TEXT | {"tie_word_embeddings": True},
    "Qwen3ForCausalLM": TEXT,
    "Qwen3MoeForCausalLM": ROUTED | {"num_experts": 3, "moe_intermediate_size": 8},
    "Qwen3VLForConditionalGeneration": {
        "text_config": TEXT | {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        "vision_config": VISION
        | {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "deepstack_visual_indexes": []},
    },
    "MistralForCausalLM": TEXT,
    "MixtralForCausalLM": ROUTED | {"num_local_experts": 3},
    "Gemma2ForCausalLM": TEXT | {"final_logit_softcapping": 2.0},
    "Gemma3ForCausalLM": TEXT | {"final_logit_softcapping": 2.0},
    "Gemma3ForConditionalGeneration": {
        "text_config": TEXT,
        "vision_config": VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8},
        "mm_tokens_per_image": 4,
    },
    "GPT2LMHeadModel": GPT2 | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "Glm4ForCausalLM": TEXT,
    "CohereForCausalLM": TEXT | {"logit_scale": 0.5},
    "GraniteForCausalLM": TEXT | {"logits_scaling": 3.0},
    "Phi3ForCausalLM": TEXT,
    "Olmo2ForCausalLM": TEXT,
    "MambaForCausalLM": {
        "vocab_size": VOCAB,
        "hidden_size": 16,
        "num_hidden_layers": 1,
    },  # reads the head's dtype
}
#: Imported here, once, and not by each rank after the fork.
KINDS = {name: getattr(hf, name) for name in MODELS}


def build(name="LlamaForCausalLM", **settings):
    torch.manual_seed(0)
    kind = KINDS[name]
    return kind(kind.config_class(**MODELS[name] | settings))


def batch(seed=0, length=None):
    """Ranks have different lengths, and so different numbers of chunks."""
    generator = torch.Generator().manual_seed(10 * seed + dist.get_rank())
    ids = torch.randint(3, VOCAB, (2, length or 2 + 7 * dist.get_rank()), generator=generator)
    labels = ids.clone()
    labels[0, :4] = -100
    inputs = {"input_ids": ids, "labels": labels, "token_type_ids": torch.zeros_like(ids)}
    return {name: each.to(rank_device()) for name, each in inputs.items()}


def loss_and_gradients(t, model, loss_of=lambda model: model(**batch()).loss, **options):
    """A loop for `compare`."""
    model = t.shard(model, chunk_loss=True, **options)
    loss = loss_of(model)
    loss.backward()
    t.average(model)
    return loss.detach(), gradients(model)


def with_own_head(model):
    """Units as a large model gets them: the head has its own, together with a tied embedding."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    ends = [(embedding, head)] if head.weight is embedding.weight else [embedding, head]
    return [
        *ends,
        *(each for each in model.modules() if type(each).__name__.endswith(("DecoderLayer", "2Block"))),
    ]


def llama(t, loss_of=lambda model: model(**batch()).loss, change=lambda model: model, tied=False, **options):
    model = change(build(tie_word_embeddings=tied))
    return loss_and_gradients(t, model, loss_of, **{"units": with_own_head(model)} | options)
