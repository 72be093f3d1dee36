"""The user's hooks on a parameter, run where they would see what they see unsharded.

Autograd calls them too, but with nothing to show, since a shard's gradient takes another route.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..compat.autograd import accumulation_hooks, gradient_hooks
from ..errors import HSDPError
from .param import ShardedParam

Hook = Callable[[Any], Any]


class _UnlessNone:
    def __init__(self, hook: Hook) -> None:
        self.hook = hook

    def __call__(self, grad: torch.Tensor | None) -> Any:
        return None if grad is None else self.hook(grad)


class _Muted(_UnlessNone):
    def __call__(self, param: torch.Tensor | None) -> None:
        pass


def shield_hooks(param: torch.Tensor) -> None:
    for hooks, shield in ((gradient_hooks(param), _UnlessNone), (accumulation_hooks(param), _Muted)):
        if hooks:
            hooks.update({key: shield(hook) for key, hook in hooks.items() if not isinstance(hook, shield)})


def run_gradient_hooks(param: ShardedParam, grad: torch.Tensor) -> torch.Tensor:
    """`grad` is this rank's whole gradient, before any averaging."""
    hooks = gradient_hooks(param.param)
    for hook in list(hooks.values()) if hooks else ():
        result = hook(grad)
        grad = grad if result is None else result
    if grad.shape != param.shape:
        raise HSDPError(f"A hook changed the shape of the gradient of '{param.name}' to {list(grad.shape)}.")
    return grad


def run_accumulation_hooks(param: torch.Tensor) -> None:
    """Call once `.grad` is final."""
    hooks = accumulation_hooks(param)
    for hook in list(hooks.values()) if hooks else ():
        (hook.hook if isinstance(hook, _Muted) else hook)(param)
