"""The user's hooks on a parameter, run where they would see what they see unsharded.

Autograd calls them too, but with nothing to show, since a shard's gradient takes another route.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from ..compat.autograd import accumulation_hooks, backward_id, current_node, gradient_hooks, will_accumulate
from ..errors import HSDPError
from ..params.param import ShardedParam

Hook = Callable[[Any], Any]
Gradients = dict[ShardedParam, Tensor]

#: Marks the node of a parameter that a graph has used outside the model. direct.py takes its gradients.
USED_DIRECTLY = "hsdp_runtime.used_directly"
_HOOKED = "hsdp_runtime.hooked"
_CARRIED = "hsdp_runtime.carried"


class Hooked(NamedTuple):
    """The gradient from the model's calls, before and after the hooks."""

    before: Tensor
    after: Tensor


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


def run_hooks_of_call(node: Any, arrived: Gradients, nodes: Iterable[Any]) -> Gradients:
    """`node` has got the gradients of one call, and `nodes` are those of all the unit's calls.

    A hook sees the sum over all calls. So a hooked gradient is carried from node to node, and only the last
    one in this backward runs the hooks and passes it on.
    """
    task, result = backward_id(), {}
    later = [other for other in nodes if task not in other.ran_in and will_accumulate(other)]
    for param, grad in node.metadata.pop((_CARRIED, task), {}).items():
        arrived[param] = grad + arrived[param] if param in arrived else grad
    for param, (leaf, _) in zip(node.params, node.next_functions, strict=True):
        if param not in arrived:
            continue
        grad, heirs = arrived[param], [other for other in later if param in other.params]
        if not gradient_hooks(param.param):
            result[param] = grad
        elif heirs:
            carried = heirs[-1].metadata.setdefault((_CARRIED, task), {})
            carried[param] = grad.to_dense().to(param.grad_dtype) + carried.get(param, 0)
        elif USED_DIRECTLY in leaf.metadata:
            before = grad.detach().to_dense().clone()
            result[param] = run_gradient_hooks(param, grad)
            leaf.metadata[_HOOKED, task] = Hooked(before, result[param].detach().to_dense().clone())
        else:
            result[param] = run_gradient_hooks(param, grad)
    return result


def take_hooked(leaf: Any) -> Hooked | None:
    """What the hooks of a parameter that is also used directly have seen so far in this backward."""
    return leaf.metadata.pop((_HOOKED, backward_id()), None)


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
