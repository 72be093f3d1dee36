"""The decoders that device.py trains: Llama 3's shapes and mixtures', in PyTorch and from transformers."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class Architecture:
    width: int
    hidden: int
    heads: int
    layers: int
    vocabulary: int = 128_256
    from_transformers: bool = False
    tied: bool = False
    key_heads: int = 8
    #: Of a head. By default the heads share the width.
    features: int | None = None
    #: If there are any, each has `hidden` features, and each token visits `experts_per_token`.
    experts: int = 0
    experts_per_token: int = 0

    def shrunk(self, factor: int) -> "Architecture":
        sizes = {name: getattr(self, name) // factor for name in ("width", "hidden", "vocabulary")}
        return replace(self, layers=max(2, self.layers // factor), **sizes)

    def llama_config(self, **options: object):
        """These sizes as the config of transformers' Llama."""
        from transformers import LlamaConfig

        return LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=self.hidden,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_heads,
            tie_word_embeddings=self.tied,
            **options,
        )


LLAMA_1B = Architecture(width=2048, hidden=8192, heads=32, layers=16)
LLAMA_8B = Architecture(width=4096, hidden=14336, heads=32, layers=32)
LLAMA_70B = Architecture(width=8192, hidden=28672, heads=64, layers=80)
QWEN3_30B_A3B = Architecture(
    2048, 768, 32, 48, vocabulary=151_936, key_heads=4, features=128, experts=128, experts_per_token=8
)
MIXTRAL_8X7B = Architecture(4096, 14336, 32, 32, vocabulary=32_000, experts=8, experts_per_token=2)


class Kernels:
    """The operators that a real device fuses."""

    def initialise(self, tensor: Tensor) -> None:
        tensor.normal_(std=0.02)  # a device multiplies zeros faster than real weights

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight)

    def attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """All are (batch, tokens, heads, features)."""
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class ModelledKernels(Kernels):
    """The virtual NPU has no fused kernels, so these charge it for one launch each and compute nothing."""

    def initialise(self, tensor: Tensor) -> None:
        tensor.zero_()

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return _Launch.apply(0, x.shape, x, weight)

    def attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Two matrix products, of which a causal mask skips half.
        return _Launch.apply(2 * q.shape[1] * q.numel(), q.shape, q, k, v)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return _Launch.apply(0, (), logits)


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, flops, output_shape, *operands):
        ctx.save_for_backward(*operands)
        ctx.backward_flops = flops * 5 / 2  # attention's backward has five products for the forward's two
        return _occupy_stream(flops, operands, [operands[0].new_empty(output_shape)])[0]

    @staticmethod
    def backward(ctx, grad):
        operands = ctx.saved_tensors
        grads = [operand.new_empty(operand.shape) for operand in operands]
        return None, None, *_occupy_stream(ctx.backward_flops, (grad, *operands), grads)


def _occupy_stream(flops: float, reads: tuple[Tensor, ...], writes: list[Tensor]) -> list[Tensor]:
    from virtual_npu import timeline

    rates, nbytes = timeline.state.hardware, sum(tensor.nbytes for tensor in [*reads, *writes])
    timeline.run("fused kernel", max(nbytes / rates.memory, flops / rates.flops), reads, writes)
    return writes


class Norm(nn.RMSNorm):
    def __init__(self, width: int, kernels: Kernels) -> None:
        super().__init__(width)
        self.kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.norm(x, self.weight)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, group):
        ctx.group, received = group, rows.new_empty(rows.shape)
        dist.all_to_all_single(received, rows.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx, grad):
        return _AllToAll.apply(grad, ctx.group), None


class Experts(nn.Module):
    """Fused weights. Every expert gets equally many tokens, so no size has to be read on the host."""

    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        self.gate_up = nn.Parameter(torch.empty(sizes.experts, sizes.width, 2 * sizes.hidden))
        self.down = nn.Parameter(torch.empty(sizes.experts, sizes.hidden, sizes.width))
        self.group: dist.ProcessGroup | None = None

    def spread(self, mesh: DeviceMesh) -> None:
        """Keep only this rank's experts."""
        self.group = mesh.get_group()
        for name, whole in list(self.named_parameters()):
            mine = whole.new_empty(len(whole) // mesh.size(), *whole.shape[1:])
            setattr(self, name, nn.Parameter(DTensor.from_local(mine, mesh, [Shard(0)])))

    def forward(self, rows: Tensor) -> Tensor:
        if self.group is None:
            return self._compute(rows, self.gate_up, self.down)
        received = _AllToAll.apply(rows, self.group)
        return _AllToAll.apply(
            self._compute(received, self.gate_up.to_local(), self.down.to_local()), self.group
        )

    def _compute(self, rows: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        gate, up = (rows.unflatten(0, (len(down), -1)) @ gate_up).chunk(2, -1)
        return ((F.silu(gate) * up) @ down).flatten(0, 1)


class Block(nn.Module):
    def __init__(self, sizes: Architecture, kernels: Kernels) -> None:
        super().__init__()
        width, linear = sizes.width, partial(nn.Linear, bias=False)
        self.kernels, self.features = kernels, sizes.features or width // sizes.heads
        self.first_norm, self.second_norm = Norm(width, kernels), Norm(width, kernels)
        queries, keys = sizes.heads * self.features, sizes.key_heads * self.features
        self.query, self.key, self.value = linear(width, queries), linear(width, keys), linear(width, keys)
        self.out, self.visits = linear(queries, width), sizes.experts_per_token
        if sizes.experts:
            self.router, self.experts = linear(width, sizes.experts), Experts(sizes)
        else:
            self.gate, self.up = linear(width, sizes.hidden), linear(width, sizes.hidden)
            self.down = linear(sizes.hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self._attend(self.first_norm(x))
        normed = self.second_norm(x)
        return x + (
            self._mix(normed) if self.visits else self.down(F.silu(self.gate(normed)) * self.up(normed))
        )

    def _mix(self, x: Tensor) -> Tensor:
        shares = self.router(x).softmax(-1)[..., : self.visits, None]
        rows = x.unsqueeze(2).expand(-1, -1, self.visits, -1)
        return (self.experts(rows.flatten(0, 2)).view(rows.shape) * shares).sum(2)

    def _attend(self, x: Tensor) -> Tensor:
        heads = [layer(x).unflatten(-1, (-1, self.features)) for layer in (self.query, self.key, self.value)]
        return self.out(self.kernels.attention(*heads).flatten(2))


class Llama(nn.Module):
    def __init__(self, sizes: Architecture, kernels: Kernels, recompute: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        self.blocks = nn.ModuleList(Block(sizes, kernels) for _ in range(sizes.layers))
        self.norm = Norm(sizes.width, kernels)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        self.recompute = recompute

    def forward(self, tokens: Tensor) -> tuple[Tensor]:
        """The logits come first in a tuple, as they do from transformers."""
        x = self.embedding(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recompute else block(x)
        return (self.head(self.norm(x)),)


class Parts(NamedTuple):
    """A model, and the modules that FSDP2 must be told of."""

    model: nn.Module
    embedding: nn.Module
    blocks: list[nn.Module]
    norm: nn.Module
    head: nn.Module


def build_on_meta(sizes: Architecture, kernels: Kernels, recompute: bool) -> Parts:
    with torch.device("meta"):
        if sizes.from_transformers:
            return _transformers_llama(sizes, kernels, recompute)
        model = Llama(sizes, kernels, recompute)
        return Parts(model, model.embedding, list(model.blocks), model.norm, model.head)


def _transformers_llama(sizes: Architecture, kernels: Kernels, recompute: bool) -> Parts:
    from transformers import AttentionInterface, LlamaForCausalLM

    def attention(_module, q, k, v, _mask, **_):
        return kernels.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)), None

    AttentionInterface.register("benchmark", attention)
    model = LlamaForCausalLM(sizes.llama_config(use_cache=False, attn_implementation="benchmark"))
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    body = model.model
    return Parts(model, body.embed_tokens, list(body.layers), body.norm, model.lm_head)
