"""The small transformer that the checks train. Its odd sizes give uneven shards."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY, WIDTH, LAYERS = 61, 32, 3
_HIDDEN, _HEADS = 75, 2


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, _HIDDEN), nn.Linear(_HIDDEN, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.down(F.silu(self.up(x)))


class Model(nn.Module):
    def __init__(self, seed: int, vocabulary: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(vocabulary, WIDTH)
        self.layers = nn.ModuleList(_Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, vocabulary)
        self.bfloat16().float()  # so that a model in bfloat16 starts from the same weights

    def forward(self, tokens: Tensor, skipped_layer: int | None = None) -> Tensor:
        """The loss of predicting each next token."""
        x = self.embed(tokens[:, :-1])
        for index, layer in enumerate(self.layers):
            x = x if index == skipped_layer else layer(x)
        logits = self.head(x)
        return F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def batch(seed: int, vocabulary: int, device: torch.device) -> Tensor:
    return torch.randint(vocabulary, (2, 17), generator=torch.Generator().manual_seed(seed)).to(device)
