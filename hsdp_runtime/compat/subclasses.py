"""Tensor subclasses that wrap other tensors: taking them apart, and putting them together again."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

#: Whether a tensor's class says which tensors it holds, and can be built from them.
is_wrapper: Any = is_traceable_wrapper_subclass
#: Inside this context, `__torch_function__` of subclasses is not called.
plain_functions = torch._C.DisableTorchFunctionSubclass
#: Inside this one, that of modes is not called either.
no_function_modes = torch._C.DisableTorchFunction
#: `(kind, shape, dtype=, device=, requires_grad=)` makes a tensor that has no memory. The subclass `kind`
#: must have a `__torch_dispatch__`.
make_placeholder: Any = torch.Tensor._make_wrapper_subclass


class Blueprint(NamedTuple):
    """All of a wrapper but its plain inner tensors."""

    kind: Any
    context: Any
    shape: torch.Size
    stride: tuple[int, ...]
    #: By attribute name: a wrapper's blueprint, or None for a plain tensor. Empty if the subclass wraps
    #: nothing and holds its values itself.
    parts: dict[str, Any]
    #: What the class lists beside its tensors, such as a DTensor's mesh.
    others: dict[str, Any]

    def build(self, tensors: Iterable[torch.Tensor], like: torch.Tensor | None = None) -> Any:
        """With `like`, the wrapper has that tensor's shape in place of the original's."""
        rest = iter(tensors)
        if not self.parts:
            tensor = next(rest).as_subclass(self.kind)
            vars(tensor).update(self.others)
            return tensor
        inner = {name: part.build(rest, like) if part else next(rest) for name, part in self.parts.items()}
        shape, stride = (self.shape, self.stride) if like is None else (like.shape, like.stride())
        return self.kind.__tensor_unflatten__(inner | self.others, self.context, shape, stride)


def take_apart(wrapper: Any) -> tuple[list[torch.Tensor], Blueprint]:
    """The plain tensors in `wrapper`, at any depth, and how to put such tensors together."""
    if not is_wrapper(wrapper):
        shape, stride, attributes = wrapper.shape, wrapper.stride(), dict(vars(wrapper))
        return [wrapper.as_subclass(torch.Tensor)], Blueprint(
            type(wrapper), None, shape, stride, {}, attributes
        )
    names, context = wrapper.__tensor_flatten__()
    blueprint, tensors = Blueprint(type(wrapper), context, wrapper.shape, wrapper.stride(), {}, {}), []
    for name in names:
        part = getattr(wrapper, name)
        if isinstance(part, torch.Tensor):
            inner, blueprint.parts[name] = take_apart(part) if is_wrapper(part) else ([part], None)
            tensors += inner
        else:
            blueprint.others[name] = part
    return tensors, blueprint
