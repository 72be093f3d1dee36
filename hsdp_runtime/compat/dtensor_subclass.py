"""Makes torch 2.10 call a DTensor subclass's own `__torch_dispatch__`, as releases before and after it do.

That release runs the operators of every instance of DTensor in C++, with DTensor's rules. On the way it
fetches the tensor's `__torch_dispatch__` without calling it, and then looks the operator up among the
dispatcher's custom handlers. So the first step notes the tensor's class, and the second then finds a table
of our own. Stock DTensors keep their rules.

After a graph break, `torch.compile` would compile these steps as if they were the program's, and the class
that it notes would be wrong. So they are marked `never_compile`.
"""

import sys
import threading
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from .checkpointing import never_compile
from .tensors import make_spec

_HANDLERS = "_custom_op_handlers"
_our_handlers: dict[Any, Any] = {}
_listed: set[str] = set()


class _Fetched(threading.local):
    #: The class of the last tensor whose method was fetched, and whether no look-up has followed yet.
    kind: Any = None
    is_new = False


_fetched = _Fetched()


def honour_dispatch(subclass: type[DTensor]) -> None:
    """Call before making tensors of `subclass` or its subclasses. It covers the operators known by then."""
    if not _torch_ignores_subclasses():
        return
    _add_second_table()
    for kind in (subclass, *subclass.__subclasses__()):
        if isinstance(method := vars(kind).get("__torch_dispatch__"), classmethod):
            kind.__torch_dispatch__ = _Noticing(method)  # type: ignore[assignment]
    for name in set(torch._C._dispatch_get_all_op_names()) - _listed:
        _listed.add(name)
        space, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        with suppress(AttributeError):  # it has a kernel but no schema
            _our_handlers[getattr(getattr(getattr(torch.ops, space), packet), overload or "default")] = _run


@cache
def _torch_ignores_subclasses() -> bool:
    class Probe(DTensor):
        @classmethod
        def __torch_dispatch__(cls, *_: Any) -> bool:
            return False

    local = torch.empty(0, device="cpu")
    spec = make_spec(None, (), local.shape, local.dtype)  # type: ignore[arg-type]
    probe = DTensor.__new__(Probe, local, spec, requires_grad=False)
    return torch.ops.aten.is_same_size.default(probe, probe)


@cache
def _add_second_table() -> None:
    kind = type(DTensor._op_dispatcher)
    table = property(_handlers, lambda self, value: vars(self).update({_HANDLERS: value}))
    DTensor._op_dispatcher.__class__ = type(kind.__name__, (kind,), {_HANDLERS: table})


class _Noticing:
    def __init__(self, method: Any) -> None:
        self._method = method

    @never_compile
    def __get__(self, tensor: Any, owner: Any = None) -> Any:
        if tensor is not None:
            _fetched.kind, _fetched.is_new = type(tensor), True
        return self._method.__get__(tensor, owner)


@never_compile
def _handlers(dispatcher: Any) -> dict[Any, Any]:
    is_ours, _fetched.is_new = _fetched.is_new, False
    # Python code that names the attribute, as `loss_parallel` does, means torch's own table.
    if is_ours and (caller := sys._getframe().f_back):
        is_ours = _HANDLERS not in caller.f_code.co_names
    return _our_handlers if is_ours else vars(dispatcher)[_HANDLERS]


@never_compile
def _run(op: Any, args: Any, kwargs: Any) -> Any:
    kind = _fetched.kind
    if (args and type(args[0]) is kind) or kind in map(type, tree_leaves((args, kwargs))):
        return kind.__torch_dispatch__(op, (kind,), args, kwargs)
    return op(*args, **kwargs)  # the method had been fetched for another reason
