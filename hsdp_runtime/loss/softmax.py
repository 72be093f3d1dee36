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
        return torch.cat([self._scaled(tile).log_softmax(1).gather(1, targets) for tile, targets in parts])

    def with_gradient(self, logits: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
        """`log_probs`, and the logits' gradient if `upstream` is that of the log-probabilities."""
        # A target's probability may be too small for fp32. The likeliest token's never is, so start there.
        largest, likeliest = logits.max(1, keepdim=True)
        margins = self._scaled(logits.gather(1, self.targets)) - self._scaled(largest)
        factors, gradient, peaks = upstream / -self.temperature, torch.empty_like(logits), []
        for tile, columns, factor, out in tiles(logits, likeliest, factors, gradient):
            probabilities = self._scaled(tile).softmax(1)
            peaks.append(probabilities.gather(1, columns))
            torch.mul(probabilities, factor, out=out)
            del probabilities
        values = margins + torch.cat(peaks).log()
        # The derivative is the target's one-hot row less the probabilities.
        return values, gradient.scatter_(1, self.targets, (values.expm1() * factors).to(gradient.dtype))

    def _scaled(self, logits: Tensor) -> Tensor:
        logits = logits.to(widened(logits.dtype))
        return logits if self.temperature == 1 else logits / self.temperature
