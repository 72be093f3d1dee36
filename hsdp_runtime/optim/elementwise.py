"""torch's element-wise optimizers. They can update a shard without seeing the rest of the tensor."""

from collections.abc import Mapping
from typing import Any

from torch import optim

# Subclasses are not included, because they may compute anything.
ELEMENTWISE = (
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)

#: State that is one number for each parameter. All their other state has the parameter's shape.
COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})

SWAPPABLE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")


def swappable_keys(optimizer_class: type[optim.Optimizer], group: Mapping[str, Any]) -> tuple[str, ...]:
    """Those of `SWAPPABLE` that the parameters of `group` will have."""
    if optimizer_class in (optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam):
        return ("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group.get("amsgrad") else []))
    if optimizer_class is optim.Adamax:
        return ("exp_avg",)
    if optimizer_class in (optim.SGD, optim.RMSprop) and group.get("momentum"):
        return ("momentum_buffer",)
    return ()
