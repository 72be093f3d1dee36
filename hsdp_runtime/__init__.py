"""Hybrid sharded data-parallel training for PyTorch."""

from .errors import HSDPError

__all__ = ["HSDPError"]
