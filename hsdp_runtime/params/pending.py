"""What `.grad` holds while a gradient is not reduced yet: a tensor that can be discarded, but not read."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from ..compat.tensors import local_of, set_local, spec_of, version_of
from ..errors import HSDPError
from ..tensor.operators import facts_of, tensors_among
from ..tensor.sharded import ShardedTensor
from .param import ShardedParam


class PendingGradient(ShardedTensor):
    is_pending = True
    #: Whether its local tensor holds a finished gradient, which the pending one will be added to.
    has_value = False

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, operands = facts_of(op).name, tensors_among([*args, *(kwargs or {}).values()])
        pending = [tensor for tensor in operands if isinstance(tensor, PendingGradient)]
        if name in ("detach", "alias"):
            return PendingGradient.wrap(local_of(pending[0]), spec_of(pending[0]), pending[0].origin)
        if name not in ("zero", "_foreach_zero") and not (op is torch.ops.aten.fill_.Scalar and args[1] == 0):
            pending[0].refuse()
        for tensor in pending:
            tensor._discard()
        return op(*args)

    def _discard(self) -> None:
        param: Any = self.origin.owner()
        grad = param and param.param.grad
        if not isinstance(grad, PendingGradient) or local_of(grad) is not local_of(self):
            self.refuse()
        local = local_of(grad) if grad.has_value else torch.empty_like(param.local, dtype=grad.dtype)
        for tensor in (grad, self):
            set_local(tensor, local, spec_of(grad))
            tensor.__class__ = ShardedTensor  # type: ignore[assignment]

    def add_finished(self, local: torch.Tensor) -> None:
        set_local(self, local_of(self).add_(local) if self.has_value else local.clone(), spec_of(self))
        self.has_value = True

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise HSDPError(
            f"The gradient of '{self.origin.name}' is pending from no_sync() or join(), so it cannot be "
            "read, scaled or clipped yet. Do that after a backward outside the block, or use "
            "hsdp_runtime.clip_grad_norm_ inside join(). zero_grad() discards it."
        )

    to_local = full_tensor = redistribute = whole = __reduce_ex__ = refuse
    data = property(lambda self: self, refuse)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the pending gradient of '{self.origin.name}'>"


class Placeholders:
    """No optimizer reports its `zero_grad()`, but what it did to `.grad` shows."""

    def __init__(self) -> None:
        self.params: dict[ShardedParam, PendingGradient] = {}
        #: Placeholders that were zeroed in place, with their versions. Without a gradient from any rank they
        #: would have been None, which is known only at the next synchronising backward.
        self.zeroed: dict[ShardedParam, tuple[torch.Tensor, int]] = {}

    def place(self, params: Iterable[ShardedParam]) -> None:
        nothing: dict[object, torch.Tensor] = {}
        for param in params:
            if param not in self.params:
                grad = param.param.grad
                if grad is None:
                    kind = param.grad_dtype, param.local.device
                    if kind not in nothing:
                        nothing[kind] = param.local.new_empty((), dtype=param.grad_dtype)
                    local = nothing[kind].expand(param.local_shape)
                    param.set_grad(
                        grad := PendingGradient.wrap(local, param.grad_spec, param.origin.gradient)
                    )
                else:  # the program may hold this tensor, and must not take it for the whole gradient
                    param.set_grad(grad := param.param.like(grad))
                    grad.__class__, grad.has_value = PendingGradient, True
                self.params[param] = grad

    def remove(self) -> None:
        """Leave in `.grad` what is finished."""
        for param, grad in self.params.items():
            if vars(grad).pop("has_value", False):
                grad.__class__ = ShardedTensor  # type: ignore[assignment]
            elif param.param.grad is grad:
                param.set_grad(None)
        for param, (zeros, version) in self.zeroed.items():
            if param.param.grad is zeros and version_of(zeros) == version:
                param.set_grad(None)
        self.params, self.zeroed = {}, {}

    def take_cleared(self) -> dict[ShardedParam, bool]:
        """Forget the placeholders that were dropped or replaced (False) or zeroed (True), and return them."""
        cleared = {param: False for param, (grad, _) in self.zeroed.items() if param.param.grad is not grad}
        for param, grad in self.params.items():
            if param.param.grad is not grad or type(grad) is not PendingGradient:
                cleared[param] = param.param.grad is grad
        for param, in_place in cleared.items():
            grad = self.params.pop(param, param.param.grad)
            if not in_place:
                self.zeroed.pop(param, None)
            elif not vars(grad).pop("has_value", False) or param in self.zeroed:
                self.zeroed[param] = grad, version_of(grad)
        return cleared
