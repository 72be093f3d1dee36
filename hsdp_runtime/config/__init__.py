"""Training options as a file: read, checked, and applied to a model."""

from .config import Config

__all__ = ["Config"]
