"""Steps torch's optimizers that need unsharded matrices, one matrix at a time.

Every rank gathers the matrix and does exactly the unsharded arithmetic. That serves Adafactor, and Muon where
a matrix cannot have an owner.
"""

from typing import Any

from torch import optim
from torch.distributed.tensor import DTensor

from ..compat.optimizers import step_without_hooks
from ..compat.tensors import local_of
from .param_entry import ParamEntry

MATRIXWISE = (optim.Adafactor, optim.Muon)


def step_unsharded(stock: optim.Optimizer, entry: ParamEntry) -> None:
    """Gather one parameter and step on it. It is the only one in `stock`'s groups. All ranks must call."""
    target = entry.target
    if not isinstance(target, DTensor):
        step_without_hooks(stock)()
        return
    full = _gathered(target)
    full.grad = _gathered(target.grad)
    for group in stock.param_groups:
        group["params"] = [full for _ in group["params"]]
    stock.state[full] = {key: _gathered(value) for key, value in stock.state[target].items()}
    try:
        step_without_hooks(stock)()
    finally:
        state = stock.state.pop(full)
    local_of(target).copy_(local_of(entry.shard_of(full)))
    for key, value in state.items():
        if key != "step" and value.shape == full.shape:
            value = entry.shard_of(value).clone()
        # Adafactor's factors are small, so every rank keeps them unsharded.
        stock.state[target][key] = value


def _gathered(value: Any) -> Any:
    if not isinstance(value, DTensor):
        return value
    return value.full_tensor().detach().contiguous()
