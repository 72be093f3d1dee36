"""A unit's gradients, from autograd's whole tensors to the DTensors in `.grad`."""

from collections.abc import Sequence
from typing import Any

import torch

from ..comm.mesh import Topology
from ..compat.dispatch import internal
from ..compat.tensors import local_of, make_dtensor
from ..errors import HSDPError
from ..options import Options
from .param import ShardedParam
from .pool import BufferPool
from .reduction import Reduction
from .traffic import REDUCE_SCATTER, Traffic


class Gradients:
    """A reduction covers the parameters that require a gradient now, whether or not they got one."""

    def __init__(
        self, params: Sequence[ShardedParam], topology: Topology, options: Options, traffic: Traffic
    ) -> None:
        self._params, self._topology, self._options, self._traffic = params, topology, options, traffic
        #: What autograd has delivered since the last `pack`.
        self.arrived: dict[ShardedParam, torch.Tensor] = {}
        #: Those of the trainable parameters, and older ones that still hold gradients.
        self.reductions: list[Reduction] = []
        self._current: list[Reduction] = []
        self._planned_for: list[object] = []

    @property
    def name(self) -> str:
        return self._traffic.name

    def receive(self, grads: dict[ShardedParam, torch.Tensor]) -> None:
        if torch.is_grad_enabled():  # `create_graph=True`
            for param, grad in grads.items():
                param.grad_had_history |= grad.requires_grad
                grads[param] = grad.detach()
        for param in self.arrived.keys() & grads.keys():
            grads[param] = self.arrived[param].to_dense().to(self._reduce_dtype(param)) + grads[param]
        self.arrived |= grads

    def _reduce_dtype(self, param: ShardedParam) -> torch.dtype:
        dtype = param.grad_dtype
        return dtype if dtype.is_complex else self._options.reduce_dtype or dtype

    def trainable(self) -> list[int]:
        return [param.param.requires_grad for param in self._params]

    def plan(self) -> list[Reduction]:
        """One reduction for each kind of trainable parameter."""
        return self._plan([param.param.requires_grad and param.grad_dtype for param in self._params])

    def plan_with(self, anywhere: list[int]) -> None:
        """Plan for the parameters that some rank trains. Those that are frozen here go as zeros."""
        self.arrived = {param: grad for param, grad in self.arrived.items() if param.param.requires_grad}
        self._plan([bool(on) and param.grad_dtype for param, on in zip(self._params, anywhere, strict=True)])

    def _plan(self, dtypes: list[object]) -> list[Reduction]:
        if dtypes != self._planned_for:
            kinds: dict[object, list[ShardedParam]] = {}
            for param, dtype in zip(self._params, dtypes, strict=True):
                if dtype:
                    kinds.setdefault((dtype, bool(param.shape)), []).append(param)
            self._current = [self._reduction(params) for params in kinds.values()]
            holding = [old for old in self.reductions if not old.is_empty]
            self.reductions, self._planned_for = list(dict.fromkeys(holding + self._current)), dtypes
        return self._current

    def _reduction(self, params: list[ShardedParam]) -> Reduction:
        for old in self.reductions:
            if old.params == params and old.grad_dtype == params[0].grad_dtype:
                return old
        dtype = self._reduce_dtype(params[0])
        if not self._topology.can_reduce(dtype):
            raise HSDPError(
                f"The gradient of '{params[0].name}' is {dtype}, which this device cannot reduce. "
                "Pass reduce_dtype=torch.float32."
            )
        return Reduction(params, dtype, self._topology, self._traffic)

    @internal("pack")
    def pack(self, pool: BufferPool) -> None:
        """Add what has arrived to the whole gradients of the latest `plan`."""
        arrived, self.arrived = self.arrived, {}
        scale = self._options.grad_scale / self._topology.size
        for reduction in self._current:
            reduction.pack([arrived.get(param) for param in reduction.params], scale, pool)

    @property
    def holds_whole(self) -> bool:
        return any(reduction.whole is not None for reduction in self.reductions)

    @internal("reduce_scatter")
    def start_scatter(self) -> None:
        size = contents = 0
        for reduction in self.reductions:
            if reduction.whole is not None:
                size, contents = size + reduction.start_scatter(), contents + 1 + reduction.checksum
        if contents:
            self._traffic.issued(REDUCE_SCATTER, size, contents)

    @internal("finish_reduce_scatter")
    def finish_scatter(self, pool: BufferPool) -> None:
        for reduction in self.reductions:
            reduction.finish_scatter(pool)

    @internal("all_reduce")
    def start_average(self) -> None:
        for reduction in self.reductions:
            reduction.start_average()

    def wait_for_average(self) -> None:
        for reduction in self.reductions:
            reduction.wait_for_average()

    def abandon(self) -> None:
        """Start afresh, without waiting for what is in flight."""
        for reduction in self.reductions:
            reduction.reset()
        self.arrived, self.reductions, self._current, self._planned_for = {}, [], [], []

    @internal("finish_all_reduce")
    def finish_average(self) -> None:
        to_host = self._options.cpu_offload and self._topology.accelerator.asynchronous
        for reduction in self.reductions:
            reduction.finish_average(to_host)


def publish(reductions: Sequence[Reduction]) -> list[ShardedParam]:
    """Move finished gradients into `.grad`, and return the parameters that got one."""
    updated = []
    for reduction, used in zip(reductions, _read_flags(reductions), strict=True):
        total = reduction.total().to(reduction.grad_dtype)
        for param, offset, is_used in zip(reduction.params, reduction.layout.offsets, used, strict=True):
            if is_used:
                _accumulate(param, total.as_strided(param.local_shape, param.stride, offset))
                updated.append(param)
        reduction.reset()
    return updated


def _accumulate(param: ShardedParam, local: torch.Tensor) -> None:
    grad, spec = param.param.grad, param.grad_spec
    if grad is None:
        grad = make_dtensor(local, spec)
    else:
        if grad.placements != spec.placements:  # from a loss term computed on the DTensor itself
            grad = grad.redistribute(placements=spec.placements)
        local_of(grad).add_(local)
    if param.grad_had_history:
        param.grad_had_history = False
        with torch.enable_grad():
            grad = _LostHistory.apply(grad.detach().requires_grad_(), param.name)
    param.set_grad(grad)


class _LostHistory(torch.autograd.Function):
    """After `backward(create_graph=True)`, a reduced gradient must not pass for a constant."""

    @staticmethod
    def forward(ctx: Any, grad: torch.Tensor, name: str) -> torch.Tensor:
        ctx.name_of_parameter = name
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> None:
        raise HSDPError(
            f"The gradient of '{ctx.name_of_parameter}' cannot be differentiated, since it was averaged over "
            "ranks. Take torch.autograd.grad of the weights that `with model.unsharded():` shows."
        )


def _read_flags(reductions: Sequence[Reduction]) -> list[list[bool]]:
    """Which parameters got a gradient on any rank. Reads the device once, if this rank lacks one."""
    used = [reduction.produced for reduction in reductions]
    flags: dict[torch.device, dict[int, torch.Tensor]] = {}
    for index, reduction in enumerate(reductions):
        if not all(reduction.produced):
            total = reduction.total()
            flags.setdefault(total.device, {})[index] = (
                total.narrow(0, reduction.layout.flags_offset, len(reduction.params)) != 0
            )
    for parts in flags.values():
        values = iter(torch.cat(list(parts.values())).tolist())
        for index in parts:
            used[index] = [next(values) for _ in used[index]]
    return used
