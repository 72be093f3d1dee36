"""Choosing layers, and refusing bad options before the model changes."""

import pytest
from recompute_models import MODELS, Block, Config, Decoder, aten, loss_of, pair, train_both
from torch import nn

from hsdp_runtime import HSDPError
from hsdp_runtime.recompute import (
    apply_activation_checkpointing,
    checkpoint_wrapper,
    layer_stats,
    plan_checkpointing,
)


def recomputed(model):
    return [name for name, layer in layer_stats(model).items() if layer.recomputes]


@pytest.mark.parametrize(
    ("layers", "indices", "suffix"),
    [
        ("all", range(5), ""),
        (2, [0, 2, 4], ""),
        ("sqrt", [0, 3], ""),
        ("attention", range(5), ".attn"),
        ([1, -1], [1, 4], ""),
        (range(2), [0, 1], ""),
        (["*.mlp"], range(5), ".mlp"),
        (["layers.[12]", "layers.1.mlp", 2], [1, 2], ""),
        (["layers"], range(5), ""),
        (lambda index, name, count: index == count - 2 or name == "layers.0", [0, 3], ""),
    ],
)
def test_chosen_layers_are_the_ones_recomputed(layers, indices, suffix):
    model, plain = pair(Decoder(5), Config("full", layers))
    train_both(model, plain, steps=1)
    assert recomputed(model) == [f"layers.{index}{suffix}" for index in indices]


def test_a_second_request_adds_to_the_first_but_never_nests():
    model = apply_activation_checkpointing(Decoder(3), Config("full", [0]))
    apply_activation_checkpointing(model, Config("selective", ["layers.1.mlp"]))
    with pytest.raises(HSDPError, match=r"layers\.1\.mlp is already checkpointed"):
        apply_activation_checkpointing(model, "full")
    loss_of(model).backward()
    figures = {name: (layer.choice, layer.recomputes) for name, layer in layer_stats(model).items()}
    assert figures == {"layers.0": ("full", 1), "layers.1.mlp": ("selective", 1), "layers.2": ("none", 0)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "ful"}, "mode must be one of"),
        ({"mode": True}, "mode must be one of"),
        ({"memory_budget": 100}, "keeps no budget"),
        *(
            ({"mode": "auto", "memory_budget": size}, "number of bytes")
            for size in (-1, 0.5, "lots", "1XB", True)
        ),
        ({"op_policy": [aten.mm]}, "selective"),
        ({"mode": "selective", "op_policy": aten.mm.default}, "function or a list"),
        ({"mode": "selective", "op_policy": ["mm"]}, "takes operators"),
        ({"swap_inputs": "yes"}, "True or False"),
        *(({"layers": layers}, "layers must be") for layers in (0, True, "some", [], [1.5], None)),
        ({"layers": [2]}, "Found 2 layers: model.layers.0, model.layers.1"),
        ({"layers": [0, "*.ffn"]}, r"'\*.ffn' in layers matches no module.*model.layers.0.mlp"),
        ({"layers": lambda index: True}, "index, name and count"),
        ({"layers": lambda *_: False}, "chooses nothing"),
    ],
)
def test_bad_options_leave_the_model_alone(options, message):
    model = MODELS["llama"]()
    with pytest.raises(HSDPError, match=message):
        apply_activation_checkpointing(model, Config(**{"mode": "full"} | options))
    assert layer_stats(model) == {} and model.config.use_cache


def test_planning_changes_nothing():
    model = MODELS["llama"]()
    plan = plan_checkpointing(model, "full")
    assert layer_stats(model) == {} and model.config.use_cache
    plan.apply()
    assert len(layer_stats(model)) == 2


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (lambda: apply_activation_checkpointing(Block(), "full"), "no repeated blocks in Block.*norm1, attn"),
        (lambda: apply_activation_checkpointing([Block()], "full"), "takes a torch.nn.Module"),
        (lambda: checkpoint_wrapper(nn.ModuleList([Block()])), "no forward"),
        (lambda: checkpoint_wrapper(Block(), Config("full", layers=2)), "as a whole"),
    ],
)
def test_unsuitable_models_are_named(request_, message):
    with pytest.raises(HSDPError, match=message):
        request_()
