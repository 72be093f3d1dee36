"""Tiny models, and measures of work and memory that do not rely on the library's own."""

import copy
import weakref
from collections import Counter

import torch
import torch.nn.functional as F
import transformers
from ranks import rank_device
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hsdp_runtime.recompute import ActivationCheckpointConfig as Config
from hsdp_runtime.recompute import CheckpointPolicy, apply_activation_checkpointing, layer_stats

aten = torch.ops.aten
PRODUCTS = (aten.mm.default, aten.addmm.default)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width=16, dropout=0.1):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(width), Attention(width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(dropout), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self, depth=4, block=Block):
        super().__init__()
        self.embed = nn.Embedding(32, 16)
        self.layers = nn.ModuleList(block() for _ in range(depth))

    def forward(self, input_ids):
        x = self.embed(input_ids)
        for layer in self.layers:
            x = layer(x)
        return x.sum(-1).sin().mean()


def tokens(length=8, seed=0):
    return torch.randint(2, 30, (2, length), generator=torch.Generator().manual_seed(seed)).to(rank_device())


TEXT = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "attention_dropout": 0.1,
}


def llama(**options):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT | options))


def moe():
    # Its router normalises the result of topk in place.
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**TEXT, num_local_experts=4))


def t5():
    sizes = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))


def llava():
    vision = transformers.CLIPVisionConfig(**TEXT, image_size=8, patch_size=4)
    text = transformers.LlamaConfig(**TEXT)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_id=31, vision_feature_layer=-1
    )
    return transformers.LlavaForConditionalGeneration(config)


MODELS = {"decoder": Decoder, "llama": llama, "moe": moe, "t5": t5, "llava": llava}
# Imported once here, instead of once in every forked rank.
for build in MODELS.values():
    build()


def loss_of(model, length=8, seed=0):
    torch.manual_seed(seed)
    ids = tokens(length, seed)
    if not hasattr(model, "config"):
        return model(ids)
    extra = {}
    if hasattr(model.config, "vision_config"):
        ids[:, :4] = 31
        extra["pixel_values"] = torch.randn(2, 3, 8, 8)
    return model(input_ids=ids, labels=ids, **extra).loss


def swap_products(_, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SWAP if op in PRODUCTS else CheckpointPolicy.PREFER_RECOMPUTE


def held(model):
    return sum(layer.held_bytes for layer in layer_stats(model).values())


def choices(model):
    return [layer.choice for layer in layer_stats(model).values()]


def recomputes(model):
    return [layer.recomputes for layer in layer_stats(model).values()]


def unchecked_bytes(model):
    model = apply_activation_checkpointing(copy.deepcopy(model), Config("auto", memory_budget="1GiB"))
    for _ in range(2):
        loss_of(model).backward()
    return held(model)


MODES = ("full", "selective", "swap", "auto")


def config_for(mode, model):
    if mode == "swap":
        return Config("selective", op_policy=swap_products, swap_inputs=True)
    return Config(mode, memory_budget=unchecked_bytes(model) * 2 // 3 if mode == "auto" else None)


def pair(model, config):
    """The model with checkpointing, and a plain copy."""
    plain = copy.deepcopy(model)
    return apply_activation_checkpointing(model, config), plain


def assert_same_gradients(model, plain):
    gradients = [{name: weight.grad for name, weight in each.named_parameters()} for each in (model, plain)]
    assert any(gradient is not None for gradient in gradients[1].values())
    torch.testing.assert_close(*gradients)


def train_both(model, plain, steps=2, **options):
    for step in range(steps):
        for each in (model, plain):
            each.zero_grad()
            loss_of(each, seed=step, **options).backward()
        assert_same_gradients(model, plain)


class Watcher(TorchDispatchMode):
    """Counts the operators that really run, and follows the memory that they allocate."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op] += 1
        output = op(*args, **kwargs or {})
        given = [
            leaf.untyped_storage() for leaf in tree_leaves(args) if type(leaf) in (torch.Tensor, nn.Parameter)
        ]
        made = [leaf.untyped_storage() for leaf in tree_leaves(output) if type(leaf) is torch.Tensor]
        self.storages.update(storage for storage in made if not any(storage is other for other in given))
        return output

    @property
    def products(self):
        return sum(self.counts[op] for op in PRODUCTS)

    @property
    def live_bytes(self):
        return sum(storage.nbytes() for storage in self.storages)


def watch_step(model, **options):
    """The bytes alive between forward and backward, and the watcher of that backward."""
    with Watcher() as forward:
        loss = loss_of(model, **options)
    alive = forward.live_bytes
    with Watcher() as backward:
        loss.backward()
    return alive, backward
