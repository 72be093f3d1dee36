"""Checks around every optimizer's step. torch offers such hooks only for all optimizers at once."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..errors import HSDPError
from ..sharding.param import Link, ShardedParam, find_sharded
from .join import meet
from .runtime import Runtime
from .scheduler import HSDPScheduler

_SUCCESSOR = "_hsdp_successor"


def retire(original: torch.Tensor, sharded: ShardedParam) -> None:
    """Mark a parameter that `hsdp()` replaced, for whoever still holds it."""
    setattr(original, _SUCCESSOR, Link(sharded))
    if original.requires_grad and original.is_leaf:
        torch.utils.hooks.unserializable_hook(hook := partial(_refuse_gradient, sharded.name))
        original.register_hook(hook)


def successor_of(original: torch.Tensor) -> ShardedParam | None:
    successor = getattr(original, _SUCCESSOR, None)
    return successor and successor.follow()


def _refuse_gradient(name: str, grad: torch.Tensor) -> None:
    raise HSDPError(
        f"The loss depends on the tensor that '{name}' was before hsdp(), which is no longer trained. "
        "Read parameters from their module when they are used; do not keep them in lists or closures."
    )


def scheduler_of(param: ShardedParam) -> HSDPScheduler | None:
    unit = param.unit()
    return unit.topology.channel.turns.schedulers.get(unit.id) if unit else None


def runtimes_of(params: Iterable[torch.Tensor]) -> list[Runtime]:
    by_unit = {id(sharded.unit): sharded for sharded in map(find_sharded, params) if sharded}
    return list(
        dict.fromkeys(scheduler.runtime for scheduler in map(scheduler_of, by_unit.values()) if scheduler)
    )


def require_final_gradients(params: Iterable[torch.Tensor], action: str) -> None:
    """Raise if any of `params` is pending from `no_sync()`. Inside `join()`, all ranks meet here."""
    runtimes = runtimes_of(params)
    for turns in dict.fromkeys(runtime.turns for runtime in runtimes):
        meet(turns)
    for runtime in runtimes:
        runtime.require_final_gradients(action)


def weights_changed(params: Iterable[torch.Tensor]) -> None:
    """Call on every rank after writing shards in a way that version counters may miss."""
    for runtime in runtimes_of(params):
        runtime.residency.refresh()
        runtime.called_directly.clear()


def _params(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    params = _params(optimizer)
    for param in params:
        successor = param.__dict__.get(_SUCCESSOR)
        if successor:
            raise HSDPError(
                f"This optimizer was built before hsdp(): it holds the old '{successor.name}', which gets no "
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
