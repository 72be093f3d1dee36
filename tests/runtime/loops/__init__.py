"""Model code and training loops that must give the unsharded result. See training.py for the form."""

from . import between_steps, joined, parameters, passes, routes  # noqa: F401  each adds its loops
from .registry import LOOPS

__all__ = ["LOOPS"]
