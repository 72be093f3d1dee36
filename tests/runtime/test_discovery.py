import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

from hsdp_runtime.discovery import find_layers


class Holder(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x):
        return x


class Block(Holder):
    def __init__(self, **children):
        super().__init__(norm=nn.LayerNorm(8), fc=nn.Linear(8, 8), **children)


class Mixer(Block):
    pass


class Stage(Holder):
    pass


def blocks(count=2, kind=Block):
    return nn.ModuleList(kind() for _ in range(count))


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))


def aliased():
    layers = blocks()
    return Holder(layers=layers, h=layers, again=nn.ModuleList(layers))


def names(model):
    return " ".join(name for name, _ in find_layers(model))


STRUCTURES = {
    "list": (lambda: Holder(embed=nn.Embedding(4, 8), layers=blocks(), head=mlp()), "layers.0 layers.1"),
    "one layer": (lambda: Holder(layers=blocks(1)), "layers.0"),
    "towers": (lambda: Holder(a=Holder(h=blocks()), b=Holder(h=blocks())), "a.h.0 a.h.1 b.h.0 b.h.1"),
    "aliased": (aliased, "layers.0 layers.1"),
    "shared block": (lambda: Holder(layers=nn.ModuleList([Block()] * 3)), "layers.0"),
    "hybrid": (lambda: Holder(h=nn.ModuleList([Block(), Mixer(), Block()])), "h.0 h.1 h.2"),
    "sequential": (lambda: nn.Sequential(nn.Embedding(4, 8), Block(), Block(), nn.Linear(8, 4)), "1 2"),
    "sequential blocks": (lambda: nn.Sequential(mlp(), mlp()), "0 1"),
    "sequential towers": (
        lambda: nn.Sequential(Block(body=Holder(layers=blocks())), mlp()),
        "0.body.layers.0 0.body.layers.1 1",
    ),
    "pairs": (lambda: Holder(h=nn.ModuleList([nn.ModuleList([Block(), Mixer()])])), "h.0.0 h.0.1"),
    "stages": (
        lambda: nn.Sequential(Stage(blocks=blocks(), down=nn.Linear(8, 8)), Stage(blocks=blocks(1))),
        "0.blocks.0 0.blocks.1 1.blocks.0",
    ),
    "numbered attributes": (lambda: Holder(block1=Block(), block2=Block(), head=Block()), "block1 block2"),
    "numeric keys": (lambda: Holder(h=nn.ModuleDict({"3": Block(), "4": Block()})), "h.3 h.4"),
    "named keys": (lambda: Holder(tasks=nn.ModuleDict({"task1": Block(), "task2": Block()})), ""),
    "numbered adapters": (lambda: Holder(adapters=nn.ModuleDict({"0": Block(), "1": Block()})), ""),
    "dict of parts": (lambda: Holder(body=nn.ModuleDict({"h": blocks()})), "body.h.0 body.h.1"),
    "experts": (lambda: Holder(experts=blocks(4)), ""),
    "routed list": (lambda: Holder(router=nn.Linear(8, 3), ffns=blocks(3)), ""),
    "experts in blocks": (lambda: Holder(h=blocks(2, lambda: Block(ffns=blocks(4)))), "h.0 h.1"),
    "bare layers": (lambda: Holder(h=blocks(2, lambda: nn.Linear(8, 8))), "h.0 h.1"),
    "bare beside blocks": (lambda: Holder(h=blocks(), out=blocks(2, lambda: nn.Linear(8, 8))), "h.0 h.1"),
    "norms": (lambda: Holder(norms=blocks(2, lambda: nn.LayerNorm(8))), ""),
    "mlp": (mlp, ""),
    "one module": (Block, ""),
    "torch": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2),
        "layers.0 layers.1",
    ),
}


@pytest.mark.parametrize("structure", STRUCTURES)
def test_layers_are_found_by_structure(structure):
    build, expected = STRUCTURES[structure]
    assert names(build()) == expected


def test_hint_keeps_a_block_whole_and_finds_blocks_outside_lists():
    model = Holder(h=blocks(2, lambda: Block(layers=blocks())), first=Mixer(), last=Mixer())
    model._no_split_modules = ["Block", "Mixer"]
    assert names(model) == "h.0 h.1 first last"


def test_a_stage_is_opened_even_where_the_hint_names_it():
    model = Holder(stages=blocks(1, lambda: Stage(blocks=blocks(), down=nn.Linear(8, 8))))
    model._no_split_modules = ["Stage"]
    assert names(model) == "stages.0.blocks.0 stages.0.blocks.1"


def test_a_block_with_a_swapped_class_is_still_one_of_its_kind():
    model = Holder(block1=Block(), block2=Block())
    model.block1.__class__ = type("Block", (Block,), {})
    assert names(model) == "block1 block2"


def test_encoder_and_decoder_of_t5_under_lora():
    config = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=2, num_heads=2)
    with torch.device("meta"):
        model = transformers.T5Model(config)
    expected = [f"{tower}.block.{index}" for tower in ("encoder", "decoder") for index in range(2)]
    assert names(model).split() == expected
    model = get_peft_model(model, LoraConfig(target_modules=["q"]), adapter_name="0")
    assert names(model).split() == [f"base_model.model.{name}" for name in expected]
