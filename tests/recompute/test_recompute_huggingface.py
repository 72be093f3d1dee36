"""Caches, shared keys and values, LoRA, and the models' own checkpointing."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from recompute_models import (
    TEXT,
    Config,
    assert_same_gradients,
    choices,
    llama,
    llava,
    loss_of,
    pair,
    recomputes,
    t5,
    tokens,
    train_both,
    watch_step,
)

from hsdp_runtime import HSDPError
from hsdp_runtime.recompute import apply_activation_checkpointing, layer_stats


def test_every_tower_is_checkpointed_and_every_cache_is_off():
    model = apply_activation_checkpointing(llava(), "full")
    assert [name.split(".")[1] for name in layer_stats(model)] == ["vision_tower"] * 2 + [
        "language_model"
    ] * 2
    assert model.config.text_config.use_cache is False
    model = apply_activation_checkpointing(t5(), "full")
    assert [name.split(".")[0] for name in layer_stats(model)] == ["encoder"] * 2 + ["decoder"] * 2
    assert not model.config.use_cache and not model.decoder.config.use_cache


def test_generate_still_uses_its_cache():
    model, plain = pair(llama().eval(), "selective")
    results = [
        each.generate(tokens(), max_new_tokens=3, return_dict_in_generate=True) for each in (model, plain)
    ]
    assert torch.equal(results[0].sequences, results[1].sequences)
    assert results[0].past_key_values is not None and recomputes(model) == [0, 0]


def test_a_cache_asked_for_in_training_is_written_once():
    model, plain = pair(llama().eval(), "full")
    with pytest.warns(UserWarning, match="key-value cache"):
        output = model(tokens(), labels=tokens(), use_cache=True)
    output.loss.backward()
    loss_of(plain).backward()
    assert_same_gradients(model, plain)
    assert output.past_key_values.get_seq_length() == 8 and choices(model) == ["none"] * 2


@pytest.mark.parametrize("mode", ["full", "selective"])
def test_lora_needs_no_input_gradients(mode):
    lora = LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.1, init_lora_weights=False)
    model, plain = pair(get_peft_model(llama(), lora), mode)
    train_both(model, plain)
    assert recomputes(model) == [2, 2]


@pytest.mark.parametrize("layers", ["all", [1], ["*.mlp"]])
@pytest.mark.parametrize("own_first", [True, False])
def test_the_models_own_checkpointing_does_not_double_the_work(layers, own_first):
    model = llama()
    if own_first:
        model.gradient_checkpointing_enable()
    model, plain = pair(model, Config("full", layers))
    for each in (model, plain):
        each.gradient_checkpointing_enable()
    assert watch_step(model)[1].products == watch_step(plain)[1].products
    assert_same_gradients(model, plain)
    assert recomputes(model) == [1, 1] and model.is_gradient_checkpointing


def test_the_requested_mode_replaces_the_models_own():
    model = llama()
    model.gradient_checkpointing_enable()
    model, own = pair(model, "selective")
    assert watch_step(model)[1].products < watch_step(own)[1].products


def test_shared_keys_and_values_keep_cache_and_attention(caplog):
    sizes = TEXT | {"num_hidden_layers": 3, "head_dim": 8, "laurel_rank": 2, "hidden_size_per_layer_input": 4}
    config = transformers.Gemma3nTextConfig(
        **sizes,
        vocab_size_per_layer_input=32,
        num_kv_shared_layers=1,
        layer_types=["full_attention"] * 3,
        activation_sparsity_pattern=[0.0] * 3,
    )
    model = transformers.Gemma3nForCausalLM(config)
    with pytest.raises(HSDPError, match="share keys and values"):
        apply_activation_checkpointing(model, Config("full", ["*.self_attn"]))
    model, plain = pair(model, "full")
    train_both(model, plain, steps=1)
    wrapped = {name.split(".", 3)[3] for name, layer in layer_stats(model).items() if layer.recomputes}
    assert {"mlp", "input_layernorm", "post_attention_layernorm"} <= wrapped
    assert not any("self_attn" in name for name in wrapped)
    assert model.config.use_cache and "num_kv_shared_layers" in caplog.text
