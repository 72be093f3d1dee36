"""An optimizer's state, when its parameters move between the device and the host."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ..comm.accelerator import Accelerator
from ..comm.mover import Mover
from ..compat.moving import point_at
from ..errors import HSDPError
from ..model import ShardedTensor, local_part
from ..model.moving import after_moves
from .optimizer import ShardedOptimizer

_movers: WeakKeyDictionary[Optimizer, Mover] = WeakKeyDictionary()
#: The scalars that were moved to the host. Others lie there because their optimizer wants them there.
_moved_scalars = WeakIdKeyDictionary()
#: The optimizers whose state has been seen beside its parameters since the last move.
_in_place: WeakSet[Optimizer] = WeakSet()
after_moves.append(_in_place.clear)


def _state_of(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], Tensor, Any, Tensor]]:
    """Each tensor with its group, parameter and key, but for those that swapping keeps on the host."""
    swapped = optimizer.swapped_state() if isinstance(optimizer, ShardedOptimizer) else {}
    for group in optimizer.param_groups:
        for param in group["params"]:
            state = optimizer.state.get(param, {})
            for key, value in state.items() if isinstance(state, dict) else [(None, state)]:
                for leaf in tree_leaves(value):
                    if isinstance(leaf, Tensor) and not (leaf.is_cpu and key in swapped.get(param, ())):
                        yield group, param, key, leaf


def _belongs_on_device(group: dict[str, Any], param: Tensor, key: Any, tensor: Tensor) -> bool:
    if param.is_cpu or tensor.dim() or isinstance(tensor, ShardedTensor):
        return not param.is_cpu
    # As in torch's own `load_state_dict`, which covers state that was made or loaded on the host.
    is_fused = bool(group.get("fused") or group.get("capturable"))
    return tensor in _moved_scalars or (key == "step" and is_fused) or key in ("eta", "mu")


def move_state(optimizer: Optimizer, to_host: bool, accelerator: Accelerator) -> None:
    """To the host, or back to the parameters that are on the device."""
    due = {
        id(tensor): tensor
        for group, param, key, tensor in _state_of(optimizer)
        if (not tensor.is_cpu if to_host else tensor.is_cpu and _belongs_on_device(group, param, key, tensor))
    }.values()
    _in_place.discard(optimizer)
    try:
        copies = _movers.setdefault(optimizer, Mover(accelerator)).copies_of([*map(local_part, due)], to_host)
        with torch.no_grad():
            for tensor, copy in zip(due, copies, strict=True):
                point_at(tensor, copy)
                if not tensor.dim():
                    _moved_scalars[tensor] = None
    finally:
        accelerator.finish_host_copies()


def require_state_in_place(optimizer: Optimizer) -> None:
    """torch would raise in the middle of the step, with some parameters updated."""
    if optimizer in _in_place:
        return
    for _, param, _, tensor in _state_of(optimizer):
        if isinstance(param, ShardedTensor) and tensor.dim() and tensor.device != param.device:
            raise HSDPError(
                f"'{param.origin.name}' is on {param.device}, but its optimizer's state is on "
                f"{tensor.device}. Call hsdp_runtime.reload(model, optimizer) before the step."
            )
    _in_place.add(optimizer)
