"""torch's Muon on shards. Only the orthogonalisation needs a whole matrix, and one rank does that."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..comm.mesh import standard_collectives_only
from ..compat.optimizers import muon_parts
from ..compat.tensors import local_of, spec_of
from .main_param import laid_out_like
from .owners import Matrix
from .param_entry import ParamEntry, State

_MOMENTUM = "momentum_buffer"


def can_have_owner(entry: ParamEntry, group: dict[str, Any]) -> bool:
    """Otherwise the stock optimizer steps on the whole matrix."""
    target = entry.target
    # Without Nesterov's form, torch normalises a bf16 momentum itself, where it would copy any other.
    edits_momentum = target.dtype is torch.bfloat16 and not group["nesterov"]
    return (
        isinstance(target, DTensor)
        and isinstance(target.grad, DTensor)
        and target.grad.placements == target.placements
        and target.is_floating_point()
        and target.numel() > 0
        and not edits_momentum
        and not standard_collectives_only(target.device_mesh.device_type)
    )


class MuonStep(Matrix):
    """One matrix's step, with the same operators as torch's."""

    def __init__(self, entry: ParamEntry, group: dict[str, Any], state: State) -> None:
        self._orthogonalise, self._learning_rate = muon_parts()
        short, long = sorted(entry.target.shape[-2:])
        # Each iteration multiplies twice by the matrix, and squares the smaller of its two Gram matrices.
        cost = group["ns_steps"] * entry.target.numel() // long * short * (2 * long + short)
        super().__init__(spec_of(entry.param), cost)
        assert entry.target.grad is not None
        self._group, self._weights, self._grad = group, local_of(entry.target), local_of(entry.target.grad)
        if _MOMENTUM not in state:
            state[_MOMENTUM] = laid_out_like(entry.param, torch.zeros_like(self._grad))
        self._momentum = local_of(state[_MOMENTUM])

    def begin(self) -> None:
        self._momentum.lerp_(self._grad, 1 - self._group["momentum"])

    def shard(self) -> Tensor:
        group = self._group
        return self._grad.lerp(self._momentum, group["momentum"]) if group["nesterov"] else self._momentum

    def compute(self, whole: Tensor) -> Tensor:
        group = self._group
        return self._orthogonalise(
            whole.contiguous(), group["ns_coefficients"], group["ns_steps"], group["eps"]
        )

    def finish(self, shard: Tensor) -> None:
        group = self._group
        lr: Any = group["lr"].squeeze() if isinstance(group["lr"], Tensor) else group["lr"]
        self._weights.mul_(1 - lr * group["weight_decay"])
        step_size = self._learning_rate(lr, group["adjust_lr_fn"], self.spec.shape)
        self._weights.add_(shard.to(self._weights.device), alpha=-step_size)
