"""The library's errors."""

import torch


class HSDPError(RuntimeError):
    """Base of every error that the library raises. The message names the cause and the remedy."""


class OutOfMemoryError(HSDPError, torch.OutOfMemoryError):
    """Raised on every rank when one has run out of memory inside `join()`."""
