"""One parameter, as users see it and as the stock optimizer sees it."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..compat.moving import point_at
from ..compat.tensors import local_of, spec_of
from ..errors import HSDPError
from ..model import find_sharded, local_part, part_of
from . import main_param
from .elementwise import COUNTERS

State = dict[Any, Any]


class ParamEntry:
    """A parameter, and the `target` that the stock optimizer updates for it.

    The target is the parameter or its fp32 main copy. An element-wise optimizer gets the local tensor of
    that, and any other gets the DTensor.
    """

    def __init__(self, param: torch.Tensor, name: str, elementwise: bool, wants_main: bool) -> None:
        self.param = param
        self.sharded = find_sharded(param)
        self.name = self.sharded.name if self.sharded else name
        #: Whether `target`, its gradient and its state are the local tensors of DTensors.
        self.is_local = elementwise and isinstance(param, DTensor)
        self._elementwise = elementwise
        self._wants_main = wants_main and param.dtype in main_param.HALF
        self.main: torch.Tensor | None = None
        self._local = local_part(param)
        self.target = self._weights() if self.is_local else param
        if self._wants_main:
            self._make_main()

    @property
    def offloaded(self) -> bool:
        return bool(self.sharded and self.sharded.on_host)

    def _weights(self) -> torch.Tensor:
        return local_part(self.param).detach()

    def _make_main(self, even_if_frozen: bool = False) -> bool:
        """Make the fp32 main copy if it is due, and return whether it was made now.

        A frozen parameter gets none until it is unfrozen. Under LoRA, copies of the frozen weights would
        triple the model's size.
        """
        if self.main is not None:
            return False
        if not (even_if_frozen or self.param.requires_grad or self.param.grad is not None):
            return False
        self.main = main_param.main_copy_of(self.param)
        self.target = local_of(self.main).detach() if self.is_local else nn.Parameter(self.main)
        return True

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.float32 if self._wants_main else self.param.dtype

    def attach(self) -> None:
        """Attach the main copy to the parameter, or remove an old one. Call it after all checks pass."""
        if self.main is None:
            main_param.detach(self.param)
        else:
            main_param.attach(self.param, self.main)

    def follow(self) -> None:
        """If the parameter has moved to another device, let go of its old memory."""
        source = local_part(self.param if self.main is None else self.main)
        if self.target.device != source.device:
            point_at(self.target, source)
        if self._local.device != self.param.device:
            self._local = local_part(self.param)

    def update_main(self) -> None:
        if self.is_local and self.main is None and self._local is not local_part(self.param):
            self._local, self.target = local_part(self.param), self._weights()  # after `.data =` or `.to()`
        if self._wants_main and self._make_main():
            self.attach()
        if self.main is not None:
            main_param.apply_weight_edits(local_part(self.main), self._weights())

    def load_main(self, local: torch.Tensor | None) -> None:
        if self._wants_main and self._make_main(even_if_frozen=local is not None):
            self.attach()
        if self.main is not None:
            local_part(self.main).copy_(self._weights() if local is None else local)

    def update_weights(self) -> None:
        if self.main is not None:
            self._weights().copy_(local_part(self.main))

    def set_target_grad(self) -> None:
        param, grad = self.param, self.param.grad
        if self.target is param:
            return
        if grad is not None and isinstance(param, DTensor):
            if not isinstance(grad, DTensor):
                raise HSDPError(
                    f"The gradient of '{self.name}' is a plain tensor, but the parameter is a DTensor. "
                    "Edit gradients in place, or build them with torch.zeros_like(param)."
                )
            if spec_of(grad).placements != spec_of(param).placements:
                grad = grad.redistribute(placements=param.placements)
            if self.is_local:
                grad = local_of(grad)
        if grad is not None and grad.dtype != self.target.dtype:
            grad = grad.to(self.target.dtype)
        self.target.grad = grad

    def clear_target_grad(self) -> None:
        if self.target is not self.param:
            self.target.grad = None

    def inner_state(self, state: State) -> State:
        if not self.is_local:
            return dict(state)
        return {key: local_of(value) if isinstance(value, DTensor) else value for key, value in state.items()}

    def outer_value(self, key: object, value: Any) -> Any:
        if self._elementwise and key not in COUNTERS and isinstance(value, torch.Tensor):
            return main_param.laid_out_like(self.param, value.to(self.state_dtype))
        return value

    def shard_of(self, full: torch.Tensor) -> torch.Tensor:
        """This rank's shard of an unsharded tensor, laid out like the parameter. It does not communicate."""
        return main_param.laid_out_like(self.param, part_of(full, spec_of(self.param)))

    def copy_of_state(self, key: object, value: torch.Tensor) -> torch.Tensor:
        """A copy of loaded state on the target's device, so that a step never writes the caller's tensor."""
        local = torch.empty_like(self.target, dtype=self.state_dtype)
        return self.outer_value(key, local.copy_(local_part(value)))
