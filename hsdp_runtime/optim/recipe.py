"""Pickled optimizers name this module and this class, so neither may be renamed."""

from .spec import OptimizerSpec


class Recipe(OptimizerSpec):
    """An `OptimizerSpec` inside a pickle."""
