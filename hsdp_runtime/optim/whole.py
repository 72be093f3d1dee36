"""torch's optimizers that need whole matrices, but only one at a time.

On DTensors, Adafactor fails and Muon does for matrices with fewer rows than there are ranks. On a gathered
matrix both do exactly the unsharded arithmetic.
"""

from typing import Any

import torch
from torch import optim
from torch.distributed.tensor import DTensor

from ..comm.mesh import current_device
from ..compat.optimizers import step_without_hooks
from ..compat.tensors import local_of, make_dtensor, spec_of
from .slot import Slot

MATRIXWISE = (optim.Adafactor, optim.Muon)


def step_on_whole(stock: optim.Optimizer, slot: Slot) -> None:
    """Step `stock`, whose groups hold nothing but the target of `slot`. A collective."""
    target = slot.target
    if not isinstance(target, DTensor):
        step_without_hooks(stock)()
        return
    whole = _gathered(target)
    whole.grad = _gathered(target.grad)
    for group in stock.param_groups:
        group["params"] = [whole for _ in group["params"]]
    stock.state[whole] = {key: _gathered(value) for key, value in stock.state[target].items()}
    try:
        step_without_hooks(stock)()
    finally:
        state = stock.state.pop(whole)
    local_of(target).copy_(local_of(slot.part_of(whole)))
    for key, value in state.items():
        if key != "step" and value.shape == whole.shape:
            value = slot.part_of(value).clone()
        stock.state[target][key] = value  # factors are small, and stay whole on every rank


def _gathered(value: Any) -> Any:
    if not isinstance(value, DTensor):
        return value
    local: torch.Tensor = local_of(value).detach()
    # Offloaded shards travel by way of the device, since the group may not serve the host.
    on_device = make_dtensor(local.to(current_device(value.device_mesh.device_type)), spec_of(value))
    return on_device.full_tensor().to(local.device).contiguous()
