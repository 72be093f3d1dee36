"""Notices what the program writes to a unit's unsharded weights, by their version counters."""

from collections.abc import Sequence

from torch.autograd.graph import increment_version

from ..compat.tensors import version_of
from ..errors import HSDPError
from .param import ShardedParam


class Edits:
    """A write reaches the shards only if it is made while the weights are shown on their modules."""

    def __init__(self, params: Sequence[ShardedParam]) -> None:
        self._params, self._counters = params, [param.counter for param in params]
        self._versions = [*map(version_of, self._counters)]
        #: How many calls and `unsharded()` blocks show the weights.
        self.shows = 0

    def take(self) -> list[ShardedParam]:
        """The parameters whose weights have been written since the last call."""
        versions, before = [*map(version_of, self._counters)], self._versions
        edited = [param for param in self._params if param.aliases and param.take_alias_writes()]
        if versions != before:
            self._versions = versions
            moved = zip(self._params, versions, before, strict=True)
            edited += [param for param, now, then in moved if now != then and param not in edited]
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
                f"'{param.name}' was written through a view that was kept from its module's forward, and "
                "such a write cannot reach the shards. Write the parameter itself, on every rank."
            )
