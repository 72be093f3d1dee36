"""The user's hooks on a parameter, run where they would see what they see unsharded.

Autograd calls them too, but with nothing to show, since a shard's gradient takes another route.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..compat.autograd import accumulation_hooks, backward_id, current_node, gradient_hooks, will_accumulate
from ..errors import HSDPError
from ..params.gradients import Hooked
from ..params.param import ShardedParam
from .unit import Unit

Hook = Callable[[Any], Any]

#: Marks the node of a parameter that a graph has used outside the model. direct.py takes its gradients.
USED_DIRECTLY = "hsdp_runtime.used_directly"


class _GradientShield:
    def __init__(self, hook: Hook) -> None:
        self.hook = hook

    def __call__(self, grad: Tensor | None) -> Any:
        node = current_node()
        is_ours = grad is None or (node and USED_DIRECTLY in node.metadata and will_accumulate(node))
        return None if is_ours else self.hook(grad)


class _AccumulationShield(_GradientShield):
    def __call__(self, param: Tensor | None) -> None:
        pass


def shield_hooks(param: Tensor) -> None:
    for hooks, shield in (
        (gradient_hooks(param), _GradientShield),
        (accumulation_hooks(param), _AccumulationShield),
    ):
        if hooks:
            hooks.update({key: shield(hook) for key, hook in hooks.items() if not isinstance(hook, shield)})


def run_hooks_of_call(
    node: Any, arrived: dict[ShardedParam, Tensor], unit: Unit
) -> dict[ShardedParam, Tensor]:
    """`node` has got the gradients of one of the unit's calls. Returns those that go on to be reduced.

    A hook sees the sum over all calls, so a hooked gradient waits for the last call in this backward.
    """
    task, result, gradients = backward_id(), {}, unit.gradients
    later = [other for other in unit.nodes if task not in other.ran_in and will_accumulate(other)]
    for param, (leaf, _) in zip(node.params, node.next_functions, strict=True):
        grad, earlier = arrived.get(param), gradients.unhooked.pop((task, param), None)
        grad = earlier if grad is None else grad if earlier is None else earlier + grad
        if grad is None:
            continue
        if not gradient_hooks(param.param):
            result[param] = grad
        elif any(param in other.params for other in later):
            gradients.unhooked[task, param] = grad.to_dense().to(param.grad_dtype)
        elif USED_DIRECTLY in leaf.metadata:
            before = grad.detach().to_dense().clone()
            result[param] = run_gradient_hooks(param, grad)
            gradients.hooked[task, param] = Hooked(before, result[param].detach().to_dense().clone())
        else:
            result[param] = run_gradient_hooks(param, grad)
    return result


def run_gradient_hooks(param: ShardedParam, grad: Tensor, earlier: Hooked | None = None) -> Tensor:
    """`grad` is this rank's whole gradient, before any averaging.

    With `earlier`, which has been sent already, the hooks see the sum, and the result is what is missing.
    """
    shape, grad = grad.shape, grad if earlier is None else grad + earlier.before
    for shield in list((gradient_hooks(param.param) or {}).values()):
        result = shield.hook(grad) if isinstance(shield, _GradientShield) else None
        grad = grad if result is None else result
    if grad.shape != shape:
        raise HSDPError(f"A hook changed the shape of the gradient of '{param.name}' to {list(grad.shape)}.")
    return grad if earlier is None else grad - earlier.after


def run_accumulation_hooks(param: Tensor) -> None:
    """Call once `.grad` is final."""
    hooks = accumulation_hooks(param)
    for hook in list(hooks.values()) if hooks else ():
        (hook.hook if isinstance(hook, _AccumulationShield) else hook)(param)
