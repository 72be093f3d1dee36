"""The softmax of one chunk of logits, in fp32. It works a few rows at a time, so that nothing is large but
the logits and their gradient.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

#: A tile has at most this many elements. Kernels of that size take far longer to run than to launch.
_TILE = 2**25
#: Smaller matrices still make about this many tiles, unless those would be tiny.
_TILES, _TINY = 8, 2**22


def tiles(matrix: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same few rows of each tensor."""
    size = min(_TILE, max(_TINY, matrix.numel() // _TILES))
    rows = max(1, size // max(1, matrix.shape[1:].numel()))
    return zip(*(each.split(rows) for each in (matrix, *others)), strict=True)


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@dataclass(frozen=True)
class Softmax:
    """`targets` is a column of valid indices, with one for each row of the logits."""

    targets: Tensor
    temperature: float = 1.0

    def log_probs(self, logits: Tensor) -> Tensor:
        """A column with the log-probability of each target."""
        parts = tiles(logits, self.targets)
        return torch.cat([self._log_softmax(tile).gather(1, targets) for tile, targets in parts])

    def differentiate(self, logits: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
        """`log_probs`, and the logits' gradient if `upstream` is that of the log-probabilities."""
        values, gradient = [], torch.empty_like(logits)
        for tile, targets, factor, out in tiles(logits, self.targets, upstream / -self.temperature, gradient):
            every = self._log_softmax(tile)
            values.append(every.gather(1, targets))
            # The derivative is the target's one-hot row less the probabilities.
            torch.mul(every.exp_().scatter_(1, targets, values[-1].expm1()), factor, out=out)
            del every
        return torch.cat(values), gradient

    def _log_softmax(self, tile: Tensor) -> Tensor:
        tile = tile.to(widened(tile.dtype))
        return (tile if self.temperature == 1 else tile / self.temperature).log_softmax(1)
