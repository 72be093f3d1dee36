"""Checks around every optimizer's step. torch offers such hooks only for all optimizers at once."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..errors import HSDPError
from ..model import name_before_sharding, require_final_gradients, weights_changed


def _params(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    params = _params(optimizer)
    for param in params:
        if name := name_before_sharding(param):
            raise HSDPError(
                f"This optimizer was built before hsdp(): it holds the old '{name}', which gets no "
                "gradients. Build the optimizer after hsdp()."
            )
    if len(args) > 1 and callable(args[1]):
        return (args[0], partial(_run_closure, args[1], params), *args[2:]), kwargs
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": partial(_run_closure, kwargs["closure"], params)}
    require_final_gradients(params, "optimizer.step()")
    return None


def _run_closure(closure: Callable[..., Any], params: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    """A closure makes the step's gradients, so the check comes after it."""
    loss = closure(*args, **kwargs)
    require_final_gradients(params, "optimizer.step()")
    return loss


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    weights_changed(_params(optimizer))


@cache
def guard_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))
