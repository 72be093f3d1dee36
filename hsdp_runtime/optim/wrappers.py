"""Optimizers that stand in front of another, as Accelerate's and Lightning's do."""

from torch.optim import Optimizer


def unwrapped(optimizer: Optimizer, wrapper: type = Optimizer) -> Optimizer:
    """The optimizer inside all wrappers of this class, which keep it in their attribute `optimizer`."""
    while isinstance(optimizer, wrapper) and isinstance(
        inner := getattr(optimizer, "optimizer", None), Optimizer
    ):
        optimizer = inner
    return optimizer
