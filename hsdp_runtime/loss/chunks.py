"""How tokens are cut into chunks, and how a head is run on one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..errors import HSDPError

Head = Callable[[Tensor], Tensor]

#: A chunk has about as many tokens as the model is wide, so that its logits are as large as the head's
#: weight. Each chunk adds a whole gradient of that weight to a sum, which for fewer tokens than the lower
#: limit would take about as long as its products.
FEWEST_TOKENS, MOST_TOKENS = 1024, 4096


class Chunk(NamedTuple):
    hidden: Tensor
    #: A column, with 0 in place of each target that is ignored.
    targets: Tensor


def cut(hidden: Tensor, targets: Tensor, ignored: Tensor) -> list[Chunk]:
    """Chunks of about equal length. With no tokens there is one, so that this rank still uses the head."""
    tokens, width = targets.numel(), hidden.shape[-1]
    count = max(1, -(-tokens // min(MOST_TOKENS, max(FEWEST_TOKENS, width))))
    length = max(1, -(-tokens // count))
    column = targets.long().masked_fill(ignored, 0).reshape(tokens, 1)
    rows = hidden.reshape(tokens, width)
    return [*map(Chunk, rows.split(length) if count > 1 else [rows], column.split(length))]


def logits_of(head: Head, hidden: Tensor) -> Tensor:
    logits = head(hidden)
    if isinstance(logits, DTensor):
        raise HSDPError(
            "token_log_probs() and chunk_loss need whole logits, but the head returns a DTensor. Give it "
            "output_layouts=Replicate() and use_local_output=True."
        )
    if not isinstance(logits, torch.Tensor) or logits.shape[:-1] != hidden.shape[:-1]:
        found = list(logits.shape) if isinstance(logits, torch.Tensor) else f"a {type(logits).__name__}"
        raise HSDPError(
            "For token_log_probs() and chunk_loss, the head must turn [tokens, width] into "
            f"[tokens, vocabulary], but it turned {list(hidden.shape)} into {found}."
        )
    return logits
