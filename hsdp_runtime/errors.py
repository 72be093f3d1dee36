"""The library's errors."""

import re

import torch


def printable(text: str) -> str:
    """`text` with its control characters spelt out, since a terminal would obey them. Lines and tabs stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


class HSDPError(RuntimeError):
    """Base of every error that the library raises. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


class OutOfMemoryError(HSDPError, torch.OutOfMemoryError):
    """Raised on every rank when one has run out of memory inside `join()`."""
