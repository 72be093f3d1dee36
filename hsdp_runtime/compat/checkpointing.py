"""The private torch APIs that activation checkpointing needs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch.utils import _pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)

Operator = torch._ops.OpOverload
OperatorFamily = torch._ops.OpOverloadPacket

#: Calls a function inside a traced checkpoint, where changing a Python object would end the graph.
call_with_side_effects = _disable_side_effect_safety_checks_for_current_subtracer
flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten


class OperatorMode(TorchDispatchMode, ABC):
    """Passes to `run` each operator that works on real, plain tensors."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # DTensor works out shapes on fake tensors, and only the first time that it meets them.
        if not isinstance(op, Operator) or is_tracing():
            return op(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass comes back with its local operators and collectives
        return self.run(op, args, kwargs)

    @abstractmethod
    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the operator's output."""


def is_tracing() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return bool(torch._C._get_dispatch_mode(keys.FAKE) or torch._C._get_dispatch_mode(keys.PROXY))


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def version(tensor: torch.Tensor) -> int:
    """A number that every in-place edit changes."""
    return 0 if tensor.is_inference() else tensor._version


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """`detach()` that shares the tensor's version, even when called from an `OperatorMode`."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


def unseen_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A clone that an enclosing selective checkpoint does not take for one of the model's."""
    with _disable_current_modes():
        return tensor.detach().clone()


def is_weight(tensor: torch.Tensor) -> bool:
    """Whether this is a parameter, gathered or not, or a view of one."""
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)


def storages(tensor: torch.Tensor) -> Iterator[torch.UntypedStorage]:
    """The memory behind a tensor. A storage is the same Python object for as long as it lives."""
    if is_traceable_wrapper_subclass(tensor):
        for inner in tensors_in([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]):
            yield from storages(inner)
    elif tensor.layout == torch.strided:
        yield tensor.untyped_storage()


def family_name(op: Operator) -> str:
    """The name that an operator's overloads share, such as `aten::mm`."""
    return op._schema.name


def is_mutating(op: Operator) -> bool:
    return op._schema.is_mutable


def written_tensors(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return tensors_in(
        [
            args[index] if index < len(args) else kwargs.get(argument.name)
            for index, argument in enumerate(op._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
    )


def wait_for_work(boxed: Any) -> None:
    """Wait for the handle that a `c10d` operator returned. A blocking call may have left it empty."""
    work = dist.Work.unbox(boxed)
    if work is not None:
        work.wait()


def finished_work() -> Any:
    """A handle like that of a `c10d` operator, with nothing to wait for."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]
