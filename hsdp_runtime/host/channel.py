"""Agreement between the ranks of a mesh. Ranks that come to different things serve one another, or raise."""

import json
import secrets
import threading
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ..compat.autograd import in_backward
from ..compat.distributed import default_store, job_timeout
from ..errors import HSDPError
from .address import resolve
from .link import GonePast, Link, Party, Purpose
from .log import CollectiveLog
from .nodes import node_names, this_node
from .position import at_program_line
from .report import JOIN_REMEDY, first_difference, rank_list
from .tree import Tree, connect
from .watchdog import Contact, Watch, patience, watchdog_at

Value = TypeVar("Value")
SHARING_DATA = "sharing data"


class Turn(Enum):
    """What a rank that has announced a read does next."""

    TOGETHER = auto()  # all ranks have come to this read
    ALONE = auto()  # the others have not, and wait to hear what it needs of them
    REFUSED = auto()  # the others have not, and could not serve it
    LATER = auto()  # something else came first, so it announces the read again


class HostChannel:
    """The link between some ranks, and the log of their collectives. Models on the same ranks share one."""

    def __init__(self, ranks: Sequence[int], tree: Tree | None, device: torch.device | None = None) -> None:
        self.ranks, self.rank = list(ranks), tree.rank if tree else ranks[0]
        self.link, self.log = Link(self.ranks, tree), CollectiveLog(device)
        #: Where this rank listens for the others.
        self.address = tree.address if tree else None
        #: Equal on all ranks, and different for each channel and each attempt of a job.
        self.name = ""
        #: For each rank, a name that it shares only with the ranks on its machine.
        self.host_names: dict[int, str] = {}
        #: Says where the models on these ranks are in their step. The scheduler sets it.
        self.place: Callable[[], str | None] = lambda: None
        #: Takes part in a read that only other ranks make. The scheduler sets this too.
        self.serve_read: Callable[[], object] = lambda: None
        self._shared: dict[object, Any] = {}
        self._is_on_devices = device is not None
        self._training_thread = threading.get_ident()

    def __deepcopy__(self, memo: dict[int, Any]) -> "HostChannel":
        return self

    def shared(self, kind: Callable[["HostChannel"], Value]) -> Value:
        """The one instance of `kind` that all models on these ranks have. It is made on first use."""
        if kind not in self._shared:
            self._shared[kind] = kind(self)
        return self._shared[kind]

    def twin(self) -> "HostChannel":
        """A second link between the same ranks, for another thread's use. A collective."""
        tree = self.link.tree
        if tree is None:
            return HostChannel(self.ranks, None)
        self.distinct(None)  # unlike the handshake, this notices a dead rank at once
        return HostChannel(self.ranks, connect(tree.store, self.ranks, tree.rank, tree.seconds))

    def close(self) -> None:
        self.link.hang_up(None)

    @property
    def is_on_training_thread(self) -> bool:
        """Exchanges from two threads would pair up by chance. Autograd's threads count as the caller's."""
        return threading.get_ident() == self._training_thread or in_backward()

    # The three reasons to come to an exchange

    def reduce(self, doing: str, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine every rank's JSON-ready `value`, in the order of `ranks`. All must be `doing` the same."""
        if self.link.tree is None:
            return value
        if not in_backward():
            self._training_thread = threading.get_ident()
        mine = Party(Purpose.MEET, doing, combine.__name__, self.rank)
        while True:
            try:
                parties, combined = self._exchange(mine, value, combine)
            except GonePast as reason:
                raise HSDPError(
                    f"Rank {self.rank} is {doing}{at_program_line()}, which needs all ranks, but {reason}. "
                    f"Make this call on every rank. {JOIN_REMEDY}"
                ) from None
            if len(parties) == 1:
                return combined
            if parties[0].purpose == Purpose.MEET:
                cases = ", while ".join(f"rank {each.first_rank} is {each.doing}" for each in parties[:3])
                raise self._diverged(
                    f"The ranks have come to different calls: {cases}. Rank {self.rank} is {doing}"
                    f"{at_program_line()}. Make this call on every rank."
                )

    def offer(self, doing: str) -> list[str]:
        """Serve the reads that other ranks make before they get here. Go on if they are somewhere else.

        Returns what the ranks have then come for, as far as this one could learn.
        """
        if self.link.tree is None or self.link.failure is not None or not self.is_on_training_thread:
            return []
        # If the link fails, the next call that needs the other ranks says so.
        with suppress(GonePast, HSDPError):
            while (parties := self._exchange(Party(Purpose.OFFER, doing, "", self.rank))[0])[0].can_be_served:
                pass
            return [party.doing for party in parties]
        return []

    def announce_read(self, doing: str, key: str, can_be_served: bool) -> Turn:
        """Wait for all ranks to come to an exchange. It raises `GonePast` if one never will."""
        mine = Party(Purpose.READ, doing, key, self.rank, 1, can_be_served)
        parties, _ = self._exchange(mine)
        if len(parties) == 1:
            return Turn.TOGETHER
        if parties[0][:3] != mine[:3]:
            return Turn.LATER
        return Turn.ALONE if parties[0].can_be_served else Turn.REFUSED

    def _exchange(
        self, mine: Party, value: Any = None, combine: Callable[[Any, Any], Any] = lambda *_: None
    ) -> tuple[list[Party], Any]:
        """If the most urgent party is another rank's read, this rank has served it on return."""
        parties, combined = self.link.exchange(mine, value, combine)
        if parties[0].can_be_served and parties[0][:3] != mine[:3]:
            self.serve_read()
        return parties, combined

    # Values that the ranks share

    def meet(self, doing: str) -> None:
        self.reduce(doing, 0, max)

    def extremes(self, doing: str, *values: int) -> list[tuple[int, int]]:
        """The least and the greatest of each value over the ranks."""
        both = self.maximum([*values, *(-value for value in values)], doing)
        return [(-low, high) for high, low in zip(both, both[len(values) :], strict=False)]

    def maximum(self, values: list[int], doing: str = "agreeing on a plan") -> list[int]:
        """The element-wise maximum of a list of any length."""
        mine: list[int] | None = list(map(int, values))
        greatest = self.reduce(doing, mine, _greatest)
        if greatest is None:
            raise self._diverged(f"Ranks are {doing} for different models.")
        return greatest

    def distinct(self, data: Any, doing: str = SHARING_DATA) -> list[tuple[Any, list[int]]]:
        """Each different JSON-ready `data`, with the ranks that have it. Equal values travel only once."""
        return [(json.loads(text), ranks) for text, ranks in self._distinct_texts(data, doing).items()]

    def share(self, data: Any) -> list[Any]:
        """Every rank's JSON-ready `data`, in the order of `ranks`."""
        found = self._distinct_texts(data, SHARING_DATA)
        texts = {rank: text for text, ranks in found.items() for rank in ranks}
        return [json.loads(texts[rank]) for rank in self.ranks]

    def _distinct_texts(self, data: Any, doing: str) -> dict[str, list[int]]:
        index = self.ranks.index(self.rank)
        mine = [index, index + 1] if self.link.tree else [0, len(self.ranks)]
        found = self.reduce(doing, {json.dumps(data): mine}, _merge_spans)
        return {
            text: [rank for span in zip(at[::2], at[1::2], strict=True) for rank in self.ranks[slice(*span)]]
            for text, at in found.items()
        }

    def compare_logs(self, doing: str, consequence: str, flags: Sequence[bool] = ()) -> list[bool]:
        """Raise on every rank unless all have issued the same collectives since the last comparison.

        Returns each of `flags` as set if any rank has set it.
        """
        unset = 0 if all(flags) else sum(1 << index for index, flag in enumerate(flags) if not flag)
        try:
            mine: tuple[int | None, str] = self.log.digest, hex(unset)
            digest, unset_on_all = self.reduce(doing, mine, _compare)
            if digest is None:
                difference, _ = first_difference(self.distinct(self.log.recent()), self.ranks) or (
                    f"ranks {rank_list(self.ranks)} froze different parameters, ran different models, "
                    "or diverged too long ago to say where",
                    [],
                )
                raise self._diverged(f"Ranks issued different collectives, so {consequence}: {difference}.")
            self.log.wait_for_orphans()  # every rank has issued these, so they end
        finally:
            self.log.restart()
        unset = int(unset_on_all, 16)
        return [not unset >> index & 1 for index in range(len(flags))] if unset else [True] * len(flags)

    def _diverged(self, what: str) -> HSDPError:
        """All ranks call this together. On a device, an extra collective would pair with the next step's."""
        if self._is_on_devices and len(self.distinct(self.log.digest)) > 1:
            self.link.failure = failure = f"{what} {JOIN_REMEDY}"
            return HSDPError(f"{failure} The device still holds those collectives, so restart the job.")
        return HSDPError(f"{what} {JOIN_REMEDY}")


def _greatest(ours: list[int] | None, theirs: list[int] | None) -> list[int] | None:
    if ours is None or theirs is None or len(ours) != len(theirs):
        return None
    return list(map(max, ours, theirs))


def _compare(ours: tuple[int | None, str], theirs: tuple[int | None, str]) -> tuple[int | None, str]:
    return ours[0] if ours[0] == theirs[0] else None, hex(int(ours[1], 16) & int(theirs[1], 16))


def _merge_spans(ours: dict[str, list[int]], theirs: dict[str, list[int]]) -> dict[str, list[int]]:
    """Each text comes with the starts and ends of the runs of ranks that have it."""
    merged = ours.copy()  # an exchange may be repeated with the same value
    for text, later in theirs.items():
        earlier = merged.get(text, [])
        merged[text] = earlier[:-1] + later[1:] if earlier[-1:] == later[:1] else earlier + later
    return merged


# Links last as long as the job's default group.
_channels: WeakKeyDictionary[Any, dict[tuple[int, ...], HostChannel]] = WeakKeyDictionary()


def host_channel(ranks: Sequence[int], like: dist.ProcessGroup, device: torch.device) -> HostChannel:
    """The channel between `ranks`. The first call is a collective among them."""
    members = tuple(sorted(ranks))
    known = _channels.setdefault(dist.group.WORLD, {})
    if members not in known:
        is_real = len(members) > 1 and dist.get_backend(like) != "fake"
        known[members] = _open(members, like, device) if is_real else HostChannel(members, None)
    return known[members]


def _open(ranks: tuple[int, ...], like: dist.ProcessGroup, device: torch.device) -> HostChannel:
    seconds = patience()
    store = dist.PrefixStore(f"hsdp/{ranks[0]}/{zlib.crc32(repr(ranks).encode())}", default_store())
    tree = connect(store, ranks, dist.get_rank(), job_timeout(like, device).total_seconds())
    channel = HostChannel(ranks, tree, None if device.type == "cpu" else device)
    channel.name = channel.reduce(SHARING_DATA, secrets.token_hex(8), min)
    watchdog = watchdog_at(tree.address, seconds)
    watch = Watch(watchdog, channel.name, channel, device)
    shared = channel.share([this_node(), tree.address.host, watchdog.port, watchdog.token])
    channel.host_names = dict(zip(ranks, node_names(node for node, *_ in shared), strict=True))
    for rank, (_, host, port, token) in zip(ranks, shared, strict=True):
        watch.contacts[rank] = Contact(resolve(host, store), port, token)
    channel.link.lookout = watch
    return channel
