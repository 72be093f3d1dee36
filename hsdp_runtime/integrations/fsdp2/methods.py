"""The methods of torch's `FSDPModule`, on our units."""

import inspect
import math
from collections.abc import Callable
from functools import cache, partial, wraps
from numbers import Real
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, UnshardHandle

from ...comm.mesh import current_device
from ...compat.compiler import skip_when_compiling
from ...compat.fsdp2 import State
from ...compat.modules import CONVERT
from ...errors import HSDPError
from ...model.moving import DEFERRED, Deferred
from ...model.policy import as_forward, move_as_converted
from .casts import Casts, moved
from .request import Request, request_of
from .start import start

#: They tune FSDP2's scheduling or its buffers, and have no effect on the weights.
ONLY_SPEED = (
    "set_allocate_memory_from_process_group_for_comm",
    "set_force_sum_reduction_for_comms",
    "set_is_last_backward",
    "set_modules_to_backward_prefetch",
    "set_modules_to_forward_prefetch",
    "set_post_optim_event",
    "set_reduce_scatter_max_input_buffers",
    "set_separate_reduce_scatter_group",
    "set_symm_mem_for_comm",
    "set_unshard_in_backward",
    "_set_unshard_async_op",
)
#: With what to do instead.
REFUSED = {
    "set_all_reduce_hook": "Change the gradients after backward(), or use a (replicate, shard) mesh",
    "set_custom_all_gather": "Leave the call out: the runtime issues its own collectives",
    "set_custom_reduce_scatter": "Leave the call out: the runtime issues its own collectives",
}


class Methods:
    """Each sharded module's class gets a copy of these."""

    def unshard(self: Any, async_op: bool = False) -> UnshardHandle | None:
        if control := _started(self).control:
            control.unshard()
        return UnshardHandle() if async_op else None

    def reshard(self: Any) -> None:
        if control := _request(self).control:
            control.reshard()

    def reset_iter_state(self: Any) -> None:
        if control := _request(self).control:
            control.discard_gradients()

    def set_requires_gradient_sync(self: Any, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        for request in _requests(self, recurse):
            request.set_reduces(requires_gradient_sync)
        _request(self).update_sync()

    def set_requires_all_reduce(self: Any, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        for request in _requests(self, recurse):
            request.reduces_over_replicas = requires_all_reduce
        _request(self).update_sync()

    def set_reshard_after_forward(self: Any, reshard_after_forward: bool, recurse: bool = True) -> None:
        if not isinstance(reshard_after_forward, bool):
            raise HSDPError(f"set_reshard_after_forward takes True or False, not {reshard_after_forward!r}.")
        for request in _requests(self, recurse):
            request.reshards_after_forward = reshard_after_forward
            if request.control and request.may_reshard:
                request.control.set_reshards_after_forward(reshard_after_forward)

    def set_reshard_after_backward(self: Any, reshard_after_backward: bool, *, recurse: bool = True) -> None:
        for request in _requests(self, recurse):
            request.reshards_after_backward = reshard_after_backward
            request.update_residency()

    def set_gradient_divide_factor(self: Any, factor: float | None) -> None:
        if factor is not None and not (isinstance(factor, Real) and math.isfinite(factor) and factor):
            raise HSDPError(f"The gradients' divisor must be a finite number other than 0, not {factor!r}.")
        request = _request(self)
        request.divisor = factor
        request.update_params()

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_reduce_scatter_unused_params(
        self: Any, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        for request in _requests(self, recurse):
            request.fills_zeros = reduce_scatter_unused_params
            request.update_params()

    def _get_fsdp_state(self: Any) -> State | None:
        return state_of(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise HSDPError(f"This {type(self).__name__} cannot be copied after fully_shard. Copy it before.")


def _request(module: nn.Module) -> Request:
    request = request_of(module)
    assert request is not None
    return request


def _requests(module: nn.Module, recurse: bool) -> list[Request]:
    request = _request(module)
    request.link()
    return request.family() if recurse else [request]


def _accept(*_: Any, **__: Any) -> None:
    """This changes only how FSDP2 schedules its work, which our runtime decides by itself."""


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(module: nn.Module, *_: Any, **__: Any) -> NoReturn:
        remedy = REFUSED.get(name, "It is newer than this release of hsdp_runtime, so upgrade that")
        raise HSDPError(f"{type(module).__name__}.{name}() does not work under hsdp run. {remedy}.")

    return refuse


@cache
def sharded_class(base: Any, is_root: bool = False) -> type[nn.Module]:
    """It keeps the name of `base`, by which libraries such as transformers look a model's class up."""

    def convert(module: Any, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        for request in _requests(module, recurse):
            if request.control:
                request.control.reshard()
        move_as_converted(module.modules() if recurse else [module], fn)
        # A model's own override may not take `recurse`.
        result = getattr(base, CONVERT)(module, *((fn,) if recurse else (fn, recurse)))
        _request(module).keep_offloaded()
        return result

    members: dict[str, Any] = {name: _refusal(name) for name in vars(FSDPModule) if not name.startswith("_")}
    members |= dict.fromkeys(ONLY_SPEED, _accept)
    members |= {name: member for name, member in vars(Methods).items() if callable(member)}
    members |= {"__module__": base.__module__, "__qualname__": base.__qualname__, CONVERT: convert}
    # A slice of a `Sequential` is made by calling its class, and is not sharded as a whole.
    members["__new__"] = lambda _, *args, **kwargs: base(*args, **kwargs)
    if is_root and base.forward is not nn.Module.forward:  # PEFT calls this, and not the module
        members["forward"] = as_forward(base.forward)
    # With `base` first, Python lets the module change its class whatever the layout of its objects is.
    return type(base.__name__, (base, FSDPModule), members)


@cache
def waiting_class(base: Any) -> type[nn.Module]:
    """The class of a module until its model starts, which its first call brings about."""

    def starting(name: str) -> Callable[..., Any]:
        @wraps(getattr(base, name))
        def method(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            was_own, is_root = name in vars(module), _started(module).outer is None
            if name == "forward" and name in vars(module) and not was_own:  # an option has replaced it
                return module.forward(*args, **kwargs)
            return getattr(sharded_class(base, is_root), name)(module, *args, **kwargs)

        skip_when_compiling(method, "The first call of a model shards it, so no graph can span that call.")
        return method

    members: dict[str, Any] = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    members |= {"__call__": starting("__call__"), "hsdp_base": base, DEFERRED: _deferred}
    if base.forward is not nn.Module.forward:
        members["forward"] = starting("forward")
    return type(base.__name__, (sharded_class(base),), members)


def _deferred(module: nn.Module) -> Deferred:
    request = _request(module)
    shards = [] if request.offloads else [*request.own_params()]
    return Deferred(current_device(request.mesh.device_type), shards, partial(_started, module))


@torch.compiler.disable
def _started(module: nn.Module) -> Request:
    request = _request(module)
    if not request.has_started:
        request.root.link()
        root = request.root
        waiting = {
            member: type(member)
            for each in root.family()
            for member in each.modules
            if "hsdp_base" in vars(type(member))
        }
        for member, kind in waiting.items():
            member.__class__ = sharded_class(vars(kind)["hsdp_base"], request_of(member) is root)
        try:
            start(root)
        except Exception:  # a refusal changes nothing, so the program can mend the cause and call again
            for member, kind in waiting.items():
                member.__class__ = kind
            raise
    return request


def state_of(module: nn.Module) -> State | None:
    if (request := request_of(module)) is None:
        return None
    return State(lambda: request.control.finish_gradients() if request.control else None)


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Have a method run as a forward does. It does nothing to a module that is not sharded."""
    if (request := request_of(module)) is None:
        if isinstance(module, FSDPModule):  # torch's `replicate` makes such modules too
            inspect.unwrap(torch.distributed.fsdp.register_fsdp_forward_method)(module, method_name)
        return
    if not hasattr(module, method_name):
        raise HSDPError(f"{type(module).__name__} has no method '{method_name}' to register.")
    original, casts = getattr(module, method_name), Casts(request)

    @as_forward
    def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = casts.before(module, args, kwargs)
        return casts.after(module, args, original(*args, **kwargs))

    @wraps(getattr(original, "__func__", original))
    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _started(module).outer is None:
            args, kwargs = moved(current_device(request.mesh.device_type), (args, kwargs))
        return run(module, *args, **kwargs)

    setattr(module, method_name, MethodType(method, module))


def share_comm_ctx(modules: list[FSDPModule]) -> None:
    """All models on a device share its side streams already."""
