"""What one rank measures. A *round* lasts from a training forward to the backward of every graph since.

A round needs the memory that is *resident* at its start, such as the optimizer's state, and *working* memory
on top. The first is read in every round. The second is measured in a round that holds as little as it can.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet, ref

import torch

from ..compat.autograd import after_backward
from ..compat.checkpointing import backward_retains_graph
from ..compat.tensors import base_of
from ..host.figures import Figures, greatest
from ..model import count_writes
from ..model.memory import Unit
from ..recompute.budget import Budget
from .meters import DeviceMeter, HostMeter, Peak


def size_of(inputs: Iterable[torch.Tensor]) -> Figures:
    """A batch's elements of each dtype, and its length, on which attention depends.

    A call with another number of tensors, as one without labels, may do something else and so is never alike.
    """
    tensors, size = list(inputs), dict[str, int]()
    for tensor in tensors:
        elements, longest = f"{tensor.dtype}", f"{tensor.dtype} length"
        size[elements] = size.get(elements, 0) + tensor.numel()
        if not tensor.is_nested:
            size[longest] = max((size.get(longest, 0), *tensor.shape))
    return size | {f"{len(tensors)} tensors": 1}


def covers(size: Figures, other: Figures) -> bool:
    return greatest(size, other) == size


class _Graph:
    """Stands for one forward's graph, which keeps it alive."""


class Round:
    def __init__(self, resident: int, limit: int, accumulates: bool, peak: Peak, writes: int) -> None:
        self.resident, self.limit, self.accumulates, self.peak = resident, limit, accumulates, peak
        #: How often the model's shards had been written at its start.
        self.writes = writes
        self.size: Figures = {}
        #: The graphs that backward has yet to reach.
        self.graphs: WeakSet[_Graph] = WeakSet()
        self.measures = False
        #: The most that its plans have spent.
        self.spent = 0
        #: What it had needed beyond that when its latest backward ended.
        self.working: int | None = None
        self.is_in_backward = False

    def figures(self) -> Figures:
        """The limit is negated, since the ranks keep the greatest of each figure and need its least."""
        needs = {"resident": self.resident, "-limit": -self.limit, "accumulates": int(self.accumulates)}
        return needs | {"size": self.size}


class Rounds:
    def __init__(
        self, units: list[Unit], meter: DeviceMeter | HostMeter, limit: int | float, budget: Budget | None
    ) -> None:
        self._units, self._meter, self._limit, self._budget = units, meter, limit, budget
        self.current: Round | None = None
        #: What the rounds have shown since the ranks last met.
        self.news: Figures = {}
        #: A round has failed while it followed a plan, perhaps for lack of memory.
        self.distrusts_plan = False
        self._costs_before: Figures = {}

    def add_forward(self, size: Figures, accumulates: bool) -> Round:
        """The round that a training forward belongs to."""
        # The parameters of a group share one count of writes, so its first stands for all.
        firsts = (group.params[0].param for unit in self._units for group in unit.groups)
        this, writes = self.current, count_writes(firsts)
        # A graph that the program keeps without a backward must not hold the round open past its step.
        if this is not None and (this.is_in_backward or not this.graphs or this.writes != writes):
            self._close(this, has_failed=this.is_in_backward)
        if self.current is None:
            resident = self._meter.in_use() - sum(unit.weights.unsharded_bytes for unit in self._units)
            limit, peak = self._meter.limit(self._limit), self._meter.watch(exactly=False)
            self.current = Round(resident, limit, accumulates, peak, writes)
        this = self.current
        this.size = greatest(this.size, size | {"graphs": len(this.graphs) + 1})
        return this

    def start_measuring(self) -> None:
        this = self.current
        assert this is not None
        if not this.measures:
            this.measures, this.spent, this.peak = True, 0, self._meter.watch(exactly=True)
            self.distrusts_plan = False
            self._costs_before = self._budget.figures() if self._budget else {}

    def end_forward(self, outputs: Sequence[torch.Tensor] | None) -> None:
        """`outputs` is None if it has raised."""
        this, graph = self.current, _Graph()
        assert this is not None
        if outputs is None:
            return self._close(this, has_failed=True)
        self._meter.read(outputs)
        # An in-place edit of a view drops the view's node from the graph, but keeps that of its base.
        for node in {each.grad_fn for each in (*outputs, *map(base_of, outputs)) if each is not None}:
            if node is not None:
                this.graphs.add(graph)
                node.register_prehook(partial(_reach, ref(self), graph))

    def reach(self, graph: _Graph) -> None:
        if (this := self.current) is not None and graph in this.graphs:
            if not backward_retains_graph():  # as for a gradient penalty, after which more comes
                this.graphs.remove(graph)
            this.is_in_backward = True
            after_backward(partial(self._end_backward, this))

    def _end_backward(self, this: Round) -> None:
        self._meter.read()
        this.working, this.is_in_backward = this.peak.bytes - this.resident - this.spent, False
        if this is self.current and not this.graphs:
            self._close(this, has_failed=False)

    def _close(self, this: Round, has_failed: bool) -> None:
        self.current, budget = None, self._budget
        if has_failed or this.working is None:  # it says nothing about what a batch of its size needs
            self.distrusts_plan |= has_failed and this.spent > 0
            if this.measures and budget is not None:
                budget.adopt(self._costs_before)
            return
        # A round that followed the plan counts too: its memory may depend on the data, as a mixture's does.
        measured: Figures = {"working": this.working}
        if this.measures:
            measured["sizes"] = {str(sorted(this.size.items())): this.size}
        if budget is not None and budget.has_news:
            measured["budget"], budget.has_news = budget.figures(), False
        self.news = greatest(self.news, {"measured": measured, "round": this.figures()})


def _reach(rounds: "ref[Rounds]", graph: _Graph, grads: Any) -> None:
    if (alive := rounds()) is not None:
        alive.reach(graph)
