"""A unit: parameters that are unsharded and resharded together."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import ref

from torch.autograd.function import BackwardCFunction

from ..comm.accelerator import BufferPool
from ..comm.collectives import Traffic
from ..options import Options, Policy
from ..params.format import compute_dtype
from ..params.gradients import Gradients
from ..params.group import ParamGroup, runs_of_alike
from ..params.param import ShardedParam
from ..params.weights import Weights
from .coordinator import Coordinator

UNIT_ID_BITS = 38


@dataclass(frozen=True)
class Structure:
    """What the plan knows about a unit's place in its model."""

    #: How many modules make up the unit. One gather and one reduction serve a call of each.
    members: int
    holds_units: bool
    #: False for an embedding, whose backward needs only the indices.
    backward_reads_weights: bool


class Unit:
    def __init__(
        self,
        name: str,
        unit_id: int,
        params: Sequence[ShardedParam],
        structure: Structure,
        options: Options,
        policy: Policy,
        coordinator: Coordinator,
        pool: BufferPool,
    ) -> None:
        #: Equal on all ranks, and distinct among the units on those ranks.
        self.id = unit_id
        self.structure, self.options, self.policy, self.coordinator = structure, options, policy, coordinator
        self.is_root = False
        self.traffic = Traffic(name, unit_id, coordinator.channel)
        self.params = list(params)
        self.shards = [param.param for param in self.params]
        for index, param in enumerate(self.params):
            param.origin.set_number(unit_id, index)
        self.groups: list[ParamGroup] = []
        self.weights = Weights(self.params, self.groups, policy, self.traffic, pool)
        self.gradients = Gradients(self.params, self.groups, policy, self.traffic)
        self.regroup()
        for group in self.groups:
            if any(param.is_adopted for param in group.params):
                group.shard.read(pool)  # it moves them into one tensor unless the program has aliases
            else:
                group.shard.flatten(pool)
        self.is_parallel = any(param.parallel_spec for param in self.params)
        self.is_encoded = any(group.is_encoded for group in self.groups)
        self._nodes: dict[ref[BackwardCFunction], None] = {}
        self._copies_made = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "Unit":
        self._copies_made += 1
        # Derived, not counted, so that a copy made on one rank alone leaves the ids of other models equal.
        twin_id = hash((self.id, self._copies_made)) % 2**UNIT_ID_BITS
        params, pool = copy.deepcopy((self.params, self.weights.pool), memo)
        policy = replace(self.policy)
        twin = Unit(self.name, twin_id, params, self.structure, self.options, policy, self.coordinator, pool)
        twin.is_root = self.is_root
        return twin

    @property
    def name(self) -> str:
        return self.traffic.name

    @property
    def nodes(self) -> list[Any]:
        """The `PostBackwardFunction` nodes of its calls that some graph still holds, oldest first."""
        return [node for link in list(self._nodes) if (node := link()) is not None]

    def add_node(self, node: BackwardCFunction) -> None:
        self._nodes[ref(node, self._nodes.pop)] = None

    def group_of(self, param: ShardedParam) -> ParamGroup:
        return next(group for group in self.groups if param in group.params)

    def regroup(self) -> None:
        """Make the groups anew, as after a change of dtype or device. No gradient may be pending."""
        offloaded, param_dtype = self.coordinator.offloaded, self.options.param_dtype
        offloaded -= {group.shard for group in self.groups}
        self.groups[:] = [
            ParamGroup(params, self.options, self.traffic, offloaded) for params in runs_of_alike(self.params)
        ]
        self.gradients.forget_plan()
        self.is_offloaded = any(group.format.on_host for group in self.groups)
        self.node_copies = [group.node_copy for group in self.groups if group.node_copy]
        #: Whether some of its weights keep their own precision, though it has a `param_dtype`.
        self.has_mixed_dtypes = any(
            compute_dtype(param.dtype, param_dtype) is not compute_dtype(param.dtype, param.param_dtype)
            for param in self.params
            if not param.encoding.is_packed
        )
