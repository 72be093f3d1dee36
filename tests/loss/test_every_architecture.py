"""Each causal language model of transformers that can be built tiny is right, or is refused by name."""

import copy

import pytest
import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hsdp_runtime import HSDPError
from hsdp_runtime.loss.causal_lm import chunk_losses, find_language_models

#: For each size, the settings that get it.
SIZES = {
    0: "pad_token_id num_kv_shared_layers",
    1: "bos_token_id decoder_start_token_id encoder_layers depth n_group topk_group",
    2: """eos_token_id num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head
        n_heads num_heads decoder_attention_heads encoder_attention_heads num_key_value_heads
        num_experts_per_tok moe_k linear_num_key_heads linear_num_value_heads""",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_d_state",
    8: """rotary_dim hidden_size_per_layer_input kv_lora_rank q_lora_rank qk_nope_head_dim mamba_chunk_size
        linear_key_head_dim linear_value_head_dim""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size head_dim v_head_dim
        expert_ffn_hidden_size qk_rope_head_dim mamba_d_head""",
    32: """hidden_size n_embd d_model embed_dim emb_dim intermediate_size ffn_dim n_inner d_ff dff lru_width
        decoder_ffn_dim encoder_ffn_dim ffn_hidden_size intermediate_size_mlp embedding_size
        word_embed_proj_dim attention_hidden_size""",
    64: "max_position_embeddings mamba_d_ssm",
    120: "unpadded_vocab_size",
    131: "vocab_size vocab_size_per_layer_input",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}
#: These are often None, and then stand for a value that no longer fits.
DERIVED = ("pad_token_id", "num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts")


def shrunk(config):
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in list(vars(config).items()):
        if isinstance(value, hf.PretrainedConfig):
            shrunk(value)
        elif name in TINY and (isinstance(value, int) or (value is None and name in DERIVED)):
            setattr(config, name, TINY[name])
        elif isinstance(value, list) and len(value) == depth and depth > 2:
            setattr(config, name, [value[0], value[-1]])
        elif name == "output_router_logits":
            config.output_router_logits = True
    return config


def loss_and_gradients(model):
    torch.manual_seed(1)
    ids = torch.randint(3, 100, (2, 5))
    inputs = {"input_ids": ids, "labels": ids.masked_fill(ids % 4 == 0, -100), "attention_mask": ids.sign()}
    loss = model(**inputs, use_cache=False).loss
    loss.backward()
    return loss.detach(), {name: param.grad for name, param in model.named_parameters()}


def verdict(name):
    try:
        kind = getattr(hf, name)
        config = shrunk(kind.config_class())
        with torch.device("meta"):
            if kind(copy.deepcopy(config)).num_parameters() > 8e6:
                return "not built"
        model = kind(config).train()
        expected = loss_and_gradients(copy.deepcopy(model))
    except Exception:
        return "not built"
    rows = []
    try:
        chunk_losses(find_language_models(model), None)
        head = model.get_output_embeddings()
        head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[:-1].numel()))
        found = loss_and_gradients(model)
    except HSDPError as error:
        assert "chunk_loss" in str(error), name
        return "refused"
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3, msg=f"{name}: ".__add__)
    assert max(rows) <= 3, name
    return "right"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_causal_language_model():
    verdicts = {name: verdict(name) for name in dict.fromkeys(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())}
    right, refused = ([name for name in verdicts if verdicts[name] == each] for each in ("right", "refused"))
    print(f"{len(right)} of {len(verdicts)} right; refused: {refused}")
    assert len(right) > 0.7 * len(verdicts) and len(refused) < 0.05 * len(verdicts)
