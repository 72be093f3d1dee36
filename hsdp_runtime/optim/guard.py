"""What happens around every optimizer's step. torch offers such hooks only for all optimizers at once."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..errors import HSDPError
from ..model import ShardedTensor, begin_step, name_before_sharding, weights_changed
from ..provenance import note_trained
from .elementwise import ELEMENTWISE
from .kernels import refuse_npu_fused
from .moving import require_state_in_place

# Below this mean size, a CPU's step is spent on calling operators and not on running them.
_SMALL_NUMEL = 2**15
#: The `state` that each optimizer had when it was last checked. Loading replaces that object.
_checked: WeakKeyDictionary[Optimizer, object] = WeakKeyDictionary()
#: The groups that step with `foreach` this once.
_batched: WeakKeyDictionary[Optimizer, list[dict[str, Any]]] = WeakKeyDictionary()


def _params(optimizer: Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    params = _params(optimizer)
    for param in params:
        if name := name_before_sharding(param):
            raise HSDPError(
                f"This optimizer was built before hsdp(): it holds the old '{name}', which gets no "
                "gradients. Build the optimizer after hsdp()."
            )
    sharded = [param for param in params if isinstance(param, ShardedTensor)]
    if not sharded:
        return None
    _refuse_raw_kernels(optimizer, sharded[0])
    if _checked.get(optimizer) is not optimizer.state:
        _adopt_loaded_state(optimizer, sharded)
    require_state_in_place(optimizer)
    note_trained(param for param in params if param.requires_grad)
    if len(args) > 1 and callable(args[1]):
        return (args[0], partial(_run_closure, args[1], params), *args[2:]), kwargs
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": partial(_run_closure, kwargs["closure"], params)}
    begin_step(params)
    if type(optimizer) in ELEMENTWISE:
        _batch_small_tensors(optimizer)
    return None


def _refuse_raw_kernels(optimizer: Optimizer, param: ShardedTensor) -> None:
    refuse_npu_fused(type(optimizer))
    name = type(optimizer).__name__
    # Its later releases step through torch operators, which see a sharded tensor as they would a whole one.
    of_bitsandbytes = any(kind.__module__.startswith("bitsandbytes.") for kind in type(optimizer).__mro__)
    if of_bitsandbytes and not hasattr(torch.ops.bitsandbytes, "optimizer_update_32bit"):
        raise HSDPError(
            f"In this release of bitsandbytes, {name} works on raw memory, which a sharded parameter does "
            "not show. Upgrade bitsandbytes, or save memory with build_optimizer(..., swap=True)."
        )
    is_fused = any(group.get("fused") for group in optimizer.param_groups)
    if is_fused and param.device.type == "npu" and vars(optimizer).get("found_inf") is not None:
        raise HSDPError(
            f"On an NPU, {name} with fused=True ignores GradScaler's scale and overflows. "
            "Use build_optimizer(), or leave fused out."
        )


def _adopt_loaded_state(optimizer: Optimizer, params: list[ShardedTensor]) -> None:
    """State from a file is made of whole tensors, or of stock DTensors that may be another rank's shards."""
    for param in params:
        state = optimizer.state.get(param, {})
        for key, value in state.items() if isinstance(state, dict) else ():
            is_alike = type(value) is DTensor and value.placements == param.placements
            is_whole = type(value) is torch.Tensor and value.dim() > 0
            if (is_alike or is_whole) and value.shape == param.shape:
                state[key] = param.like(value)
    _checked[optimizer] = optimizer.state


def _batch_small_tensors(optimizer: Optimizer) -> None:
    """torch steps CPU tensors one by one, and each operator on a sharded tensor passes through Python."""
    for group in optimizer.param_groups:
        params = group["params"]
        is_open = group.get("foreach", True) is None and not (
            group.get("fused") or group.get("differentiable")
        )
        has_tensors = any(map(torch.is_tensor, (group["lr"], *group.get("betas", ()))))
        on_cpu = all(isinstance(param, ShardedTensor) and param.is_cpu for param in params)
        # The whole size decides, since every rank must take the same path.
        are_small = on_cpu and sum(param.numel() for param in params) < _SMALL_NUMEL * len(params)
        if is_open and are_small and not has_tensors:
            group["foreach"] = True
            _batched.setdefault(optimizer, []).append(group)


def _run_closure(closure: Callable[..., Any], params: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    """A closure makes the step's gradients, so the check comes after it."""
    loss = closure(*args, **kwargs)
    begin_step(params)
    return loss


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for group in _batched.pop(optimizer, ()):
        group["foreach"] = None
    weights_changed(_params(optimizer), frozen_too=False)


@cache
def guard_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))
