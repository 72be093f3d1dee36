"""Every gradient of a unit that is not in `.grad` yet."""

from collections.abc import Collection, Iterator
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm.accelerator import BufferPool
from ..comm.collectives import REDUCE_SCATTER, Traffic
from ..compat.autograd import internal
from ..compat.subclasses import plain_functions
from ..options import Policy
from .group import ParamGroup
from .param import ShardedParam
from .reduction import AVERAGED, ByParam, Reduction

#: For each parameter of a unit, whether its gradient travels.
Trainable = tuple[bool, ...]


class Hooked(NamedTuple):
    """The gradient from the model's calls, before and after the parameter's hooks."""

    before: Tensor
    after: Tensor


class Late(NamedTuple):
    """The gradient of a loss term that was computed on the parameter itself."""

    param: ShardedParam
    grad: Tensor
    earlier: Hooked | None


class Gradients:
    """A gradient arrives from autograd, may wait as a late one or in a sum, and then takes the hops of its
    `Reduction`. When it moves on is the `Reducer`'s business.
    """

    def __init__(
        self, params: list[ShardedParam], groups: list[ParamGroup], policy: Policy, traffic: Traffic
    ) -> None:
        self._params, self._groups, self._policy, self._traffic = params, groups, policy, traffic
        self._shards = [param.param for param in params]
        #: From autograd, since the unit's last reduction.
        self.arrived: dict[ShardedParam, Tensor] = {}
        #: Those that wait for the end of backward.
        self.late: list[Late] = []
        #: By backward: what a parameter's hooks wait for the rest of, and what they have seen.
        self.unhooked: dict[tuple[int, ShardedParam], Tensor] = {}
        self.hooked: dict[tuple[int, ShardedParam], Hooked] = {}
        #: The sums of the micro-batches that were not reduced, as at level 1.
        self.sums: dict[ShardedParam, Tensor | None] = {}
        #: Those of the latest plan, and older ones that still hold gradients.
        self.reductions: list[Reduction] = []
        self._plan: tuple[object, list[Reduction]] = None, []

    @property
    def name(self) -> str:
        return self._traffic.name

    @property
    def under_way(self) -> list[Reduction]:
        return [each for each in self.reductions if each.held]

    @property
    def pending(self) -> list[ShardedParam]:
        """The parameters whose gradients outlast this backward, unless it synchronises."""
        return [*self.sums, *(param for each in self.under_way for param in each.params)]

    def tensors(self) -> Iterator[Tensor]:
        yield from self.arrived.values()
        yield from (total for total in self.sums.values() if total is not None)
        yield from (total for each in self.reductions for totals in each.held.values() for total in totals)

    @property
    def trainable(self) -> Trainable:
        if self.sums:
            return tuple(param.param.requires_grad or param in self.sums for param in self._params)
        with plain_functions():
            return tuple([shard.requires_grad for shard in self._shards])

    def plan(self, trainable: Trainable) -> list[Reduction]:
        """The reductions that carry these gradients: one for each group and dtype."""
        key = trainable, self._policy.reduces_each_backward
        if key != self._plan[0]:
            trained, planned = set(compress(self._params, trainable)), []
            for group in self._groups:
                kinds: dict[torch.dtype, list[ShardedParam]] = {}
                for param in filter(trained.__contains__, group.params):
                    kinds.setdefault(param.grad_dtype, []).append(param)
                planned += [self._reduction(params, group) for params in kinds.values()]
            self.reductions, self._plan = list(dict.fromkeys(self.under_way + planned)), (key, planned)
        return self._plan[1]

    def forget_plan(self) -> None:
        """Call when the unit's groups or the dtypes of its gradients change.

        The plan would also keep the old groups alive, and so their shards.
        """
        self.reductions, self._plan = self.under_way, (None, [])

    def _reduction(self, params: list[ShardedParam], group: ParamGroup) -> Reduction:
        for old in self.under_way:
            if old.params == params and old.grad_dtype == params[0].grad_dtype:
                return old
        return Reduction(params, group, self._policy)

    def receive(self, grads: dict[ShardedParam, Tensor], are_last: bool = False) -> None:
        if torch.is_grad_enabled():  # `create_graph=True`
            for param, grad in grads.items():
                param.grad_had_history |= grad.requires_grad
                grads[param] = grad.detach()
        if self.arrived:
            # Several calls add up in the dtype of the sums. Only the total is rounded for the message.
            dtypes = {
                param: each.hops[0].dtypes.message if are_last else each.dtype
                for each in self.plan(self.trainable)
                for param in each.params
            }
            for param in self.arrived.keys() & grads.keys() & dtypes.keys():
                earlier = self.arrived[param].to_dense()
                grads[param] = earlier.to(torch.promote_types(dtypes[param], earlier.dtype)) + grads[param]
        self.arrived |= grads

    @internal("accumulate")
    def accumulate(self) -> None:
        """Add what has arrived to `sums`, with no communication."""
        grads, self.arrived = self.arrived, {}
        for group in self._groups:
            for param in (param for param in group.params if param.param.requires_grad):
                total, grad = self.sums.setdefault(param, None), grads.get(param)
                if grad is not None and total is None:
                    wide = torch.promote_types(
                        param.grad_dtype, group.options.reduce_dtype or param.grad_dtype
                    )
                    self.sums[param] = total = grad.new_zeros(grad.shape, dtype=wide, layout=torch.strided)
                if grad is not None and total is not None:
                    total.add_(grad)

    @internal("reduce_scatter")
    def start_scatter(self, trainable: Trainable, own: Trainable | None, pool: BufferPool) -> None:
        """Send the sums, or else what has arrived, for the `own` among `trainable`. The rest are zeros."""
        grads: ByParam = {}
        if own is not None:
            grads, self.sums, self.arrived = self.sums or self.arrived, {}, {}
        if own is not None and own != trainable:
            grads = {param: grads.get(param) for param in compress(self._params, own)}
        scatters, size, contents = {}, 0, 0
        for reduction in self.plan(trainable):
            scatters[reduction] = reduction.prepare_scatter(grads, pool)
        for reduction, scatter in scatters.items():
            reduction.start_scatter(scatter, grads)
            size, contents = size + scatter.hop.nbytes, contents + 1 + reduction.checksum
        self._traffic.issued(REDUCE_SCATTER, size, contents)

    @internal("finish_reduce_scatter")
    def finish_scatter(self, pool: BufferPool) -> None:
        for reduction in self.reductions:
            reduction.finish_scatter(pool)

    @internal("all_reduce")
    def start_average(self, pool: BufferPool) -> None:
        for reduction in self.reductions:
            reduction.start_average(pool)

    @internal("finish_all_reduce")
    def finish_average(self, pool: BufferPool) -> None:
        for reduction in self.reductions:
            reduction.finish_average(pool)

    @property
    def is_averaged(self) -> bool:
        return all(each.held.keys() <= {AVERAGED} for each in self.reductions)

    def discard(
        self,
        params: Collection[ShardedParam] | None = None,
        zeroed: Collection[ShardedParam] = (),
        keeps_stages: bool = False,
    ) -> None:
        """The one way to drop gradients: all that no backward has finished with, and the pending ones of
        `params`, or of all. It does not wait for what is in flight.

        The `zeroed` among them will still be tensors in `.grad`, and not None. With `keeps_stages`, this rank
        goes on taking part in their collectives, which the other ranks still issue.
        """
        params = set(self._params if params is None else params)
        self.arrived, self.late, self.unhooked, self.hooked = {}, [], {}, {}
        for param in params & self.sums.keys():
            if keeps_stages:
                self.sums[param] = None
            elif param not in zeroed:
                del self.sums[param]
            elif (total := self.sums[param]) is not None:
                total.zero_()
        for reduction in self.under_way:
            reduction.discard(params, zeroed, keeps_stages)
