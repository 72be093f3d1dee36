"""The private torch APIs that activation checkpointing needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._dynamo import eval_frame
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    is_traceable_wrapper_subclass,
)
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

from . import private_function
from .modules import CALL, COMPILED_CALL, CONVERT
from .tensors import local_of

Operator = torch._ops.OpOverload
OperatorFamily = torch._ops.OpOverloadPacket
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Function = TypeVar("Function", bound=Callable[..., Any])
Leaf = TypeVar("Leaf")

#: Calls a function inside a traced checkpoint, where changing a Python object would end the graph.
call_with_side_effects = private_function(
    "Compiled recompute", "torch._dynamo.utils", "_disable_side_effect_safety_checks_for_current_subtracer"
)
flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten
_count_modes = torch._C._len_torch_dispatch_stack
_SCALARS = frozenset({int, float, bool, str, type(None)})
_VERSIONING = torch._C.DispatchKey.ADInplaceOrView
_TORCH_CHECKPOINT_MODES = _CachingTorchDispatchMode, _CachedTorchDispatchMode
#: The attributes of a module that belong to torch or to this package. The last two list an RNN's weights.
MODULE_INTERNALS = frozenset(
    {*vars(torch.nn.Module()), CALL, COMPILED_CALL, CONVERT, "__call__", "forward"}
    | {"_flat_weights", "_flat_weight_refs"}
) - {"training"}


def never_compile(function: Function) -> Function:
    """Keep `torch.compile` out of `function` and all that it calls, with no wrapper to pay for."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


class OperatorMode(TorchDispatchMode, ABC):
    """Passes to `run` each operator that works on real, plain tensors."""

    supports_higher_order_operators = True
    #: Whether the mode counts operators, so that a replay finds what forward saved.
    is_checkpoint = False
    _bypassed = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would wrap `__torch_dispatch__`, and `never_compile` is cheaper

    @never_compile
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # DTensor works out shapes on fake tensors, but only the first time that it meets them, so those
        # operators must not be counted.
        if self._bypassed or not isinstance(op, Operator) or (_count_modes() and is_tracing()):
            return op(*args, **kwargs)
        for kind in types:
            if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                return NotImplemented  # the subclass then runs its local operators and collectives
        return self.run(op, args, kwargs)

    @abstractmethod
    def run(self, op: Operator, args: Arguments, kwargs: Keywords) -> Any:
        """Return the operator's output."""

    def bypass(self, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        """Call `function` without passing its operators to `run`. Other modes still see them."""
        if self._bypassed:
            return function(*args, **kwargs)
        depth = _count_modes()
        is_innermost = depth and torch._C._get_dispatch_stack_at(depth - 1) is self
        if is_innermost:
            torch._C._pop_torch_dispatch_stack(None)
        self._bypassed = True
        try:
            return function(*args, **kwargs)
        finally:
            self._bypassed = False
            if is_innermost:
                torch._C._push_on_torch_dispatch_stack(self)


class FunctionMode(TorchFunctionMode):
    """Has `run(function, args, kwargs)` carry out each call of a torch function outside compiled code."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self.run = run

    @never_compile
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # The compiler traces this method, and cannot trace into `Tensor.unflatten` from here.
            function = torch.unflatten if function is torch.Tensor.unflatten else function
            return function(*args, **(kwargs or {}))
        return self.run(function, args, kwargs or {})


@contextmanager
def hidden_from_checkpoints() -> Iterator[None]:
    """Keep selective checkpoints from counting operators as the model's. Other modes still see them."""
    stack = _get_current_dispatch_mode_stack() if _count_modes() else []
    others = [
        mode
        for mode in stack
        if not (getattr(mode, "is_checkpoint", False) or isinstance(mode, _TORCH_CHECKPOINT_MODES))
    ]
    if len(others) == len(stack):
        yield
        return
    _replace_modes(others)
    try:
        yield
    finally:
        _replace_modes(stack)


def _replace_modes(modes: list[Any]) -> None:
    while _count_modes():
        torch._C._pop_torch_dispatch_stack(None)
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)


def structure_tables(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """The tables of a module's children, forward hooks and parameters, unless a unit owns the parameters."""
    hooks = module._forward_pre_hooks, module._forward_hooks
    tables: list[dict[Any, Any]] = [module._modules, *hooks]
    if any(hooks):
        tables += module._forward_pre_hooks_with_kwargs, module._forward_hooks_with_kwargs
    return [*tables, module._parameters] if type(module._parameters) is dict else tables


def is_tracing() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return bool(torch._C._get_dispatch_mode(keys.FAKE) or torch._C._get_dispatch_mode(keys.PROXY))


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return leaves_in(tree, torch.Tensor)


def leaves_in(tree: Any, kind: type[Leaf]) -> list[Leaf]:
    """The leaves of one type. Tuples, lists and dictionaries are walked here, which is faster than pytree."""
    if isinstance(tree, kind):
        return [tree]
    if type(tree) not in (tuple, list, dict):
        return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, kind)]
    leaves = []
    for item in tree.values() if type(tree) is dict else tree:
        if isinstance(item, kind):
            leaves.append(item)
        elif type(item) not in _SCALARS:
            leaves += leaves_in(item, kind)
    return leaves


def map_leaves(function: Callable[[Any], Any], kind: type, output: Any) -> Any:
    """Apply `function` to the leaves of one type in an operator's output, which nests tuples and lists."""
    if type(output) in (tuple, list):
        return type(output)([map_leaves(function, kind, item) for item in output])
    return function(output) if isinstance(output, kind) else output


def version(tensor: torch.Tensor) -> int:
    """A number that every in-place edit changes."""
    return 0 if tensor.is_inference() else tensor._version


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """`detach()` that shares the tensor's version, even when called from an `OperatorMode`."""
    with torch._C._SetExcludeDispatchKeyGuard(_VERSIONING, False):
        return tensor.detach()


def is_weight(tensor: torch.Tensor) -> bool:
    """Whether this is a parameter, gathered or not, or a view of one."""
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)


def overrides_operators(kind: type[torch.Tensor]) -> bool:
    """Whether a tensor type may run operators of its own in place of those that are called on it."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or not (
        kind is torch.Tensor or kind.__torch_function__ is torch._C._disabled_torch_function_impl
    )


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that hold a tensor's data: itself, or those inside a subclass such as `DTensor`."""
    if isinstance(tensor, DTensor):
        return plain_parts(local_of(tensor))
    if type(tensor) is not torch.Tensor and is_traceable_wrapper_subclass(tensor):
        inner = tensors_in([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
        return [part for each in inner for part in plain_parts(each)]
    return [tensor] if tensor.layout == torch.strided else []


def storages(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """The memory behind a tensor. A storage is the same Python object for as long as it lives."""
    if type(tensor) is torch.Tensor and tensor.layout is torch.strided:
        return [tensor.untyped_storage()]
    return [part.untyped_storage() for part in plain_parts(tensor)]


def overloads(function: Any) -> list[Operator]:
    """The operators that `function` may call directly. Only a member of `torch.ops` has any."""
    if isinstance(function, OperatorFamily):
        return [getattr(function, name) for name in function.overloads()]
    return [function] if isinstance(function, Operator) else []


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


def group_name(args: Arguments) -> str | None:
    """The name of a collective's process group. Operators take the group, boxed or not, or its name."""
    for value in args:
        if isinstance(value, torch.ScriptObject) and value._type().name() == "ProcessGroup":  # type: ignore[attr-defined]
            value = dist.ProcessGroup.unbox(value)
        if isinstance(value, dist.ProcessGroup):
            return value.group_name
    names = dist.distributed_c10d._world.pg_names.values()
    return next((value for value in args if isinstance(value, str) and value in names), None)


def group_named(name: Any) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)


def wait_for_work(boxed: Any) -> None:
    """Wait for the handle that a `c10d` operator returned. A blocking call may have left it empty."""
    work = dist.Work.unbox(boxed)
    if work is not None:
        work.wait()


def finished_work(outputs: Sequence[torch.Tensor] = ()) -> Any:
    """A handle like that of a `c10d` operator, with nothing to wait for."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(list(outputs))
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]
