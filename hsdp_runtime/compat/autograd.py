"""The state of autograd's engine, and of the modes that the user's code runs under."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial, wraps
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch.autograd import profiler
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from . import private_function
from .subclasses import plain_functions

Method = TypeVar("Method", bound=Callable[..., Any])
SavedTensorHooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]
HookTable = Callable[[torch.Tensor], dict[int, Callable[..., Any]] | None]
_CLAIMED = "hsdp_runtime.claimed"
#: torch_npu's profiler does not say that it is on, so its users ask for our ranges.
_ALWAYS_PROFILED = os.environ.get("HSDP_PROFILER_RANGES", "0") not in ("", "0")

#: The running backward's id, or -1 outside backward. A reentrant checkpoint's backward has its own.
backward_id: Callable[[], int] = torch._C._current_graph_task_id
#: False under `autograd.grad` and `backward(inputs=...)`.
backward_serves_all_leaves: Callable[[], bool] = torch.autograd.Variable._execution_engine.is_checkpoint_valid
#: The node that the running backward is in.
current_node: Callable[[], Any] = torch._C._current_autograd_node
#: Autograd numbers its nodes in the order in which it makes them. Each thread counts by itself.
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
push_saved_tensor_hooks = torch._C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
enclosing_saved_tensor_hooks: Callable[[], SavedTensorHooks | None] = partial(
    torch._C._autograd._top_saved_tensors_default_hooks, False
)
count_modes = torch._C._len_torch_dispatch_stack
_count_function_modes = torch._C._len_torch_function_stack
#: Whether a `torch.func` transform is running.
in_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
_outside_transforms = private_function(
    "torch.func", "torch._functorch.pyfunctorch", "temporarily_clear_interpreter_stack"
)
_in_inference_mode = torch.is_inference_mode_enabled


def internal(label: str | None = None) -> Callable[[Method], Method]:
    """Run a method unseen by modes and `torch.func` transforms, and outside inference mode.

    With a `label`, it shows in the profiler as `hsdp::<label> <self.name>`. A dispatch mode that must see
    the method all the same, as that of `estimate()` must, has a context manager named `inside_runtime`.
    """

    def decorate(method: Method) -> Method:
        @wraps(method)
        def run(*args: Any) -> Any:
            profiled = label and (profiler._is_profiler_enabled or _ALWAYS_PROFILED)
            if not (profiled or count_modes() or _in_inference_mode() or in_transform()):
                if not _count_function_modes():
                    return method(*args)
                with torch._C.DisableTorchFunction():
                    return method(*args)
            with ExitStack() as stack:
                stack.enter_context(torch._C.DisableTorchFunction())
                for mode in stack.enter_context(_disable_current_modes()) if count_modes() else ():
                    if hasattr(mode, "inside_runtime"):
                        stack.enter_context(mode.inside_runtime(label, args[0], args[1:]))
                if in_transform():
                    stack.enter_context(_outside_transforms())
                if _in_inference_mode():
                    # Buffers outlive the call, and an inference tensor could not be written later.
                    stack.enter_context(torch.inference_mode(False))
                if profiled:
                    stack.enter_context(profiler.record_function(f"hsdp::{label} {args[0].name}"))
                return method(*args)

        return cast(Method, run)

    return decorate


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its work for `torch.func`, for use inside `internal` methods.

    The engine then also calls `backward` directly, where it would look for it anew each time.
    """
    cast(Any, function)._backward_cls.apply = function.backward
    return cast(Any, super(torch.autograd.Function, function)).apply


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that ordinary autograd sees, inside the wrappers of `torch.func`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def in_backward() -> bool:
    return backward_id() != -1


def number_of(node: Any) -> int:
    return node._sequence_nr()


def running_node_number() -> int | None:
    node = current_node()
    return None if node is None else number_of(node)


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the running backward succeeds. One that fails drops it uncalled."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def wait_for_backward_thread(device: torch.device) -> None:
    """A failed backward raises before the device's own thread has let go of its gradients."""
    with torch.inference_mode(False):
        leaf = torch.empty(0, device=device, requires_grad=True)
        for _ in range(2):  # the first may overtake what is left of the failed one
            leaf.backward(leaf.detach())


@cache
def lift_hooks_for_transforms(kind: type) -> None:
    """`torch.func.grad` refuses to run under saved-tensor hooks. Have it set aside those of this `kind`."""
    engine: Any = torch._C._autograd
    disable, enable = engine._saved_tensors_hooks_disable, engine._saved_tensors_hooks_enable
    state = threading.local()

    def put_back() -> None:
        for hooks in reversed(vars(state).pop("lifted", [])):
            push_saved_tensor_hooks(*hooks)

    def lift_and_disable(message: str, fail_if_non_empty: bool = True) -> None:
        while fail_if_non_empty and (hooks := enclosing_saved_tensor_hooks()):
            if not isinstance(getattr(hooks[0], "__self__", None), kind):
                put_back()
                break
            vars(state).setdefault("lifted", []).append(hooks)
            pop_saved_tensor_hooks()
        disable(message, fail_if_non_empty)

    def enable_and_put_back() -> None:
        enable()
        put_back()

    engine._saved_tensors_hooks_disable = lift_and_disable
    engine._saved_tensors_hooks_enable = enable_and_put_back


class LastingMode(TorchFunctionMode):
    """A mode that may outlast those that were on when it started, and that a replay turns on again."""

    def start(self) -> bool:
        """Put it below all other modes. Returns False if it is on already."""
        modes = _function_modes()
        if self not in modes:
            _set_function_modes([self, *modes])
        return self not in modes

    def stop(self) -> None:
        _set_function_modes([mode for mode in _function_modes() if mode is not self])


def lasting_modes() -> list[LastingMode]:
    return [mode for mode in _function_modes() if isinstance(mode, LastingMode)]


def _function_modes() -> list[Any]:
    return [*map(torch._C._get_function_stack_at, range(_count_function_modes()))]


def _set_function_modes(modes: list[Any]) -> None:
    while _count_function_modes():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def is_recomputation(hooks: SavedTensorHooks | None) -> bool:
    """Whether `hooks` collect a non-reentrant checkpoint's replay, whose own graph is thrown away."""
    return hooks is not None and getattr(hooks[1], "__qualname__", "").startswith("_recomputation_hook.")


def claim_checkpoint(hooks: SavedTensorHooks | None) -> bool:
    """True for the first to ask, if `hooks` are a non-reentrant checkpoint's, in its first pass or replay."""
    owners = ("_checkpoint_hook.", "_recomputation_hook.")
    if hooks is None or not getattr(hooks[1], "__qualname__", "").startswith(owners):
        return False
    marks = vars(hooks[1])  # each pass of each checkpoint has functions of its own
    is_first, marks[_CLAIMED] = _CLAIMED not in marks, True
    return is_first


def in_custom_function() -> bool:
    """True in the first pass of a reentrant checkpoint, which unlike `no_grad` turns forward AD off too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_users_function() -> bool:
    """True in a custom autograd Function's forward, and in its backward unless it is torch's or ours."""
    if in_custom_function():
        return True
    kind = getattr(current_node(), "_forward_cls", None)
    return kind is not None and kind.__module__.partition(".")[0] not in ("torch", "hsdp_runtime")


def will_accumulate(node: torch.autograd.graph.Node) -> bool | None:
    """Whether this backward fills the `.grad` of a leaf; None if `autograd.grad` asks for it instead."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return None


#: The live tables behind a tensor's `register_hook` and `register_post_accumulate_grad_hook`.
gradient_hooks: HookTable = attrgetter("_backward_hooks")
accumulation_hooks: HookTable = attrgetter("_post_accumulate_grad_hooks")


def any_has_hooks(tensors: list[torch.Tensor]) -> bool:
    with plain_functions():
        for tensor in tensors:
            if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
                return True
    return False
