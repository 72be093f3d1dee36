"""Notices what the program writes to a unit's unsharded weights, by their version counters."""

from collections.abc import Sequence
from weakref import WeakMethod, ref

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..compat.tensors import version_of, versions_of
from ..errors import HSDPError
from .param import ShardedParam


class Edits:
    """A write reaches the shards only if it is made while the weights are shown on their modules."""

    def __init__(self, params: Sequence[ShardedParam]) -> None:
        self._params, self._counters = params, [param.counter for param in params]
        self._versions = versions_of(self._counters)
        for param in params:
            param.watch_alias = WeakMethod(self.watch)
        #: The parameters whose weight's `.data` has been taken, and may be written with no counter moving.
        self.exposed: set[ShardedParam] = set()
        #: For each such alias: its parameter, a tensor with its counter, its last version, and itself.
        self._aliases: list[tuple[ShardedParam, Tensor, int, ref[Tensor]]] = []
        #: How many calls and `unsharded()` blocks show the weights.
        self.shows = 0

    def watch(self, param: ShardedParam, alias: Tensor) -> None:
        """`alias` is the `.data` of the parameter's weight, which has a version counter of its own."""
        self.exposed.add(param)
        if not (torch.compiler.is_compiling() or alias.is_inference()):
            counter = alias.detach()
            counter.data = param.counter  # this keeps the version counter, and lets go of the memory
            self._aliases.append((param, counter, version_of(counter), ref(alias)))

    def take(self) -> list[ShardedParam]:
        """The parameters whose weights have been written since the last call."""
        versions, before, aliases = versions_of(self._counters), self._versions, self._aliases
        if versions == before and not aliases:
            return []
        edited = [
            param for param, now, then in zip(self._params, versions, before, strict=True) if now != then
        ]
        edited += [param for param, counter, version, _ in aliases if version_of(counter) != version]
        self._versions = versions
        self._aliases = [
            (param, each, version_of(each), link) for param, each, _, link in aliases if link() is not None
        ]
        return edited

    def outdate(self, params: Sequence[ShardedParam]) -> None:
        """Their shards have changed, so a graph that saved their weights must raise. This is no edit."""
        increment_version([param.counter for param in params])
        changed = set(params)
        self._versions = [
            version + (param in changed) for param, version in zip(self._params, self._versions, strict=True)
        ]

    def require_none_lost(self) -> None:
        for param in () if self.shows else self.take():
            raise HSDPError(
                f"'{param.name}' was written through a view that was kept from its module's forward or from "
                "unsharded(), and such a write cannot reach the shards. Write the parameter itself, on every "
                "rank, or keep a clone() in place of the view."
            )
