"""The library's errors."""


class HSDPError(RuntimeError):
    """Base of every error that the library raises. The message names the cause and the remedy."""
