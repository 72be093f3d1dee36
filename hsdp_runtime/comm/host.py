"""Agreement between the ranks of a mesh, on the host, so that it never waits for a device."""

import json
import secrets
import select
import socket
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ..compat.distributed import default_store, job_timeout
from ..errors import HSDPError
from .accelerator import Accelerator, for_device
from .address import resolve
from .quorum import Quorum
from .report import EXCHANGE, JOIN_REMEDY, Log, first_difference, rank_list
from .tree import NOTICE, Neighbour, Tree, connect
from .watchdog import Contact, Watch, patience, watchdog_at

Value = TypeVar("Value")
_REMEMBERED_COLLECTIVES = 4096
_REMEMBERED_DEVICE_WAITS = 1024


class Topic(IntEnum):
    """Why a rank exchanges values. It travels with them, so ranks that disagree on this find out."""

    SHARING_DATA = 1
    AGREEING_ON_A_PLAN = 2
    ENDING_BACKWARD = 3
    INSIDE_JOIN = 4
    STARTING_A_FORWARD = 5
    ENDING_BACKWARD_WITH_A_LOSS_TERM_ON_WEIGHTS = 6


_DOING = {topic: topic.name.lower().replace("_", " ") for topic in Topic}


class HostChannel:
    """The host-side link between some ranks, and the record of their device collectives.

    Models on the same ranks share one, since their collectives form one sequence. With no `tree`, this rank
    is alone or the others are fake, and they are taken to agree with it.
    """

    def __init__(self, ranks: Sequence[int], tree: Tree | None, device: Accelerator | None = None) -> None:
        self.ranks, self._tree = list(ranks), tree
        #: Where this rank listens for the others.
        self.address = tree.address if tree else None
        #: Equal on all ranks, and different for each channel and each attempt of a job.
        self.name = ""
        self.host_names: dict[int, str] = {}
        self.quorum: Quorum | None = None
        self.watch: Watch | None = None
        #: The scheduler keeps here what all models on these ranks share, and how to find the running unit.
        self.coordinator: Any = None
        self.place: Callable[[], str | None] = lambda: None
        #: Collectives in flight whose owner is gone, such as a model deleted after a failed backward.
        self.orphans: list[Any] = []
        self._unmatched: list[Any] = []
        self._log: deque[str] = deque(maxlen=_REMEMBERED_COLLECTIVES)
        self._logged = self._digest = 0
        #: How many synchronising backwards have ended.
        self.steps = 0
        #: Why these ranks cannot go on together.
        self.failure: str | None = None
        #: What the host is blocked on, and the unit's collective that it is launching.
        self.waiting: str | None = None
        self.launching: str | None = None
        #: Counts waits and launches, so that the watchdog can see that it has stopped.
        self.progress = 0
        #: Counts launches of collectives, and how many of the next ones to leave out as already made.
        self.launches = self.launches_to_skip = 0
        self._device = device
        #: The device's latest waits: the number of each, what it was for, and an event recorded after it.
        self.device_waits: deque[tuple[int, str, Any]] = deque(maxlen=_REMEMBERED_DEVICE_WAITS)

    def __deepcopy__(self, memo: dict[int, Any]) -> "HostChannel":
        return self

    def twin(self) -> "HostChannel":
        """A second link between the same ranks, for another thread's use. A collective."""
        tree = self._tree
        if tree is None:
            return HostChannel(self.ranks, None)
        self.distinct(None)  # unlike the handshake, this notices a dead rank at once
        return HostChannel(self.ranks, connect(tree.store, self.ranks, tree.rank, tree.seconds))

    def close(self) -> None:
        self.hang_up(None)

    # Exchanges. Values go up the tree and their combination comes down, so a rank handles few messages.

    def reduce(self, topic: Topic, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine every rank's JSON-ready `value`, in the order of `ranks`."""
        tree = self._tree
        if tree is None:
            return value
        self.require_working()
        kinds: list[list[Any]] = [[topic, combine.__name__]]
        self.waiting, self.progress, start = EXCHANGE + _DOING[topic], self.progress + 1, time.monotonic()
        try:
            for line in self._receive(tree.children, start):
                their_kinds, theirs = json.loads(line)
                kinds += [kind for kind in their_kinds if kind not in kinds]
                value = combine(value, theirs) if len(kinds) == 1 else value
            line = json.dumps([kinds, value]).encode() + b"\n"
            self._send(tree.above, line)
            line = next(iter(self._receive(tree.above, start)), line)
            self._send(tree.children, line)
        except OSError as error:
            last = f", after {self._log[-1]}" if self._log else ""
            raise self.give_up(f"{self.waiting}{last}", start, str(error)) from None
        except BaseException as error:  # the next exchange would read what was meant for this one
            self.hang_up(f"Rank {tree.rank} was interrupted by {type(error).__name__}.")
            raise
        finally:
            self.waiting, self.progress = None, self.progress + 1
        kinds, value = json.loads(line)
        if len(kinds) > 1:
            first, last = _DOING[min(kinds)[0]], _DOING[max(kinds)[0]]
            raise self._diverged(
                f"Some ranks are {first} while others are {last}; rank {tree.rank} is {_DOING[topic]}."
            )
        return value

    def _send(self, neighbours: list[Neighbour], line: bytes) -> None:
        for neighbour in neighbours:
            with suppress(ConnectionError):  # the next read finds out why
                neighbour.socket.sendall(line)

    def _receive(self, senders: list[Neighbour], start: float) -> list[bytes]:
        """A line from each of `senders`. It heeds all neighbours, since any may die or give up."""
        assert self._tree is not None
        lines: dict[Neighbour, bytes] = {}
        neighbours = {each.socket.fileno(): each for each in self._tree.above + self._tree.children}
        sockets = select.poll()
        for descriptor in neighbours:
            sockets.register(descriptor, select.POLLIN)
        while len(lines) < len(senders):
            left = start + self._tree.seconds - time.monotonic()
            if left <= 0:
                missing = [each.rank for each in senders if each not in lines]
                raise OSError(f"Nothing came from ranks {missing}, which may be waiting for others.")
            for descriptor, _ in sockets.poll(1000 * min(left, 3600)):
                neighbour, line = neighbours[descriptor], b""
                with suppress(ConnectionError):
                    line = neighbour.lines.readline()
                if not line.endswith(b"\n"):
                    raise OSError(f"Rank {neighbour.rank} has died or exited.")
                if line.startswith(NOTICE):
                    raise OSError(json.loads(line[1:]))
                lines[neighbour] = line
        return [lines[sender] for sender in senders]

    def extremes(self, topic: Topic, *values: int) -> list[tuple[int, int]]:
        """The least and the greatest of each value over the ranks."""
        both = self.maximum([*values, *(-value for value in values)], topic)
        return [(-low, high) for high, low in zip(both, both[len(values) :], strict=False)]

    def maximum(self, values: list[int], topic: Topic = Topic.AGREEING_ON_A_PLAN) -> list[int]:
        """The element-wise maximum of a list of any length."""
        mine: list[int] | None = list(map(int, values))
        greatest = self.reduce(topic, mine, _greatest)
        if greatest is None:
            raise self._diverged(f"Ranks are {_DOING[topic]} for different models.")
        return greatest

    def distinct(self, data: Any, topic: Topic = Topic.SHARING_DATA) -> list[tuple[Any, list[int]]]:
        """Each different JSON-ready `data`, with the ranks that have it. Equal values travel only once."""
        return [(json.loads(text), ranks) for text, ranks in self._distinct_texts(data, topic).items()]

    def share(self, data: Any) -> list[Any]:
        """Every rank's JSON-ready `data`, in the order of `ranks`."""
        found = self._distinct_texts(data, Topic.SHARING_DATA)
        texts = {rank: text for text, ranks in found.items() for rank in ranks}
        return [json.loads(texts[rank]) for rank in self.ranks]

    def _distinct_texts(self, data: Any, topic: Topic) -> dict[str, list[int]]:
        index = self.ranks.index(self._tree.rank) if self._tree else 0
        mine = [index, index + 1] if self._tree else [0, len(self.ranks)]
        found = self.reduce(topic, {json.dumps(data): mine}, _merge_spans)
        return {
            text: [rank for span in zip(at[::2], at[1::2], strict=True) for rank in self.ranks[slice(*span)]]
            for text, at in found.items()
        }

    # The record of the device's collectives

    def log(self, collective: str, code: int) -> None:
        """`code` stands for the collective in the digest."""
        self._log.append(collective)
        self._logged += 1
        self._digest = (self._digest * 1_000_003 + code) % (2**61 - 1)

    def recent_log(self) -> Log:
        log, launching = list(self._log), self.launching
        return self._logged - len(log), [*log, launching] if launching else log

    def note_wait(self, what: str) -> None:
        """The host is past a wait. A device gets there later, and an event tells the watchdog when."""
        self.waiting, self.progress = None, self.progress + 1
        if self._device is not None and self.watch is not None:
            waits = self.device_waits
            event = waits[0][2] if len(waits) == waits.maxlen else self._device.module.Event()
            event.record(self._device.current_stream())
            waits.append((waits[-1][0] + 1 if waits else 0, what, event))

    def compare_logs(self, flags: list[int]) -> list[int]:
        """Raise on every rank unless all have issued the same collectives since the last comparison.

        Returns each of `flags` as set if any rank has set it.
        """
        unset = 0 if all(flags) else sum(1 << index for index, flag in enumerate(flags) if not flag)
        try:
            mine: tuple[int | None, str] = self._digest, hex(unset)
            digest, unset_on_all = self.reduce(Topic.ENDING_BACKWARD, mine, _compare)
            if digest is None:
                logs = self.distinct(self.recent_log())
                difference, _ = first_difference(logs, self.ranks) or (
                    f"ranks {rank_list(self.ranks)} froze different parameters, ran different models, "
                    "or diverged too long ago to say where",
                    [],
                )
                raise self._diverged(
                    "Ranks issued different collectives, so this step's gradients were discarded: "
                    f"{difference}."
                )
            self.wait_for_orphans()  # every rank has issued these, so they end
        finally:
            self._log.clear()
            self._logged = self._digest = 0
            self.steps += 1
        unset = int(unset_on_all, 16)
        return [not unset >> index & 1 for index in range(len(flags))] if unset else [True] * len(flags)

    def wait_for_orphans(self) -> None:
        while self.orphans:
            works, _buffers = self.orphans.pop(0)
            for work in works:
                work.wait()

    def give_up_on_orphans(self) -> None:
        """After a mismatch they may never end, so they are kept alive but not waited for."""
        self._unmatched += self.orphans
        self.orphans.clear()

    # Failures

    def require_working(self) -> None:
        if self.failure is not None:
            raise HSDPError(f"These ranks cannot go on together, so restart the job. Earlier: {self.failure}")

    def _diverged(self, what: str) -> HSDPError:
        """All ranks call this together. On a device, an extra collective would pair with the next step's."""
        if self._device is not None and len(self.distinct(self._digest)) > 1:
            self.failure = f"{what} {JOIN_REMEDY}"
            return HSDPError(f"{self.failure} The device still holds those collectives, so restart the job.")
        return HSDPError(f"{what} {JOIN_REMEDY}")

    def give_up(self, what: str, start: float, cause: str) -> HSDPError:
        """The error for a wait that began at `start` and failed. Ranks that wait for this one fail too."""
        if self._tree is None:
            return HSDPError(f"This rank was waiting for {what} when the backend gave up. {cause}")
        seconds, waited = self._tree.seconds, time.monotonic() - start
        if self.watch is not None and (found := self.watch.explain_failure()):
            cause = found[0].upper() + found[1:]
        if waited >= 0.99 * seconds:
            cause = f"Time ran out after the job's timeout of {seconds:g} s. {cause}"
        self.hang_up(cause)
        return HSDPError(f"Rank {self._tree.rank} was waiting for {what}. {cause}")

    def hang_up(self, reason: str | None) -> None:
        if self._tree is not None and self.failure is None:
            self.failure = reason or "The link was closed."
            for neighbour in self._tree.above + self._tree.children:
                neighbour.hang_up(reason)


def _greatest(ours: list[int] | None, theirs: list[int] | None) -> list[int] | None:
    if ours is None or theirs is None or len(ours) != len(theirs):
        return None
    return list(map(max, ours, theirs))


def _compare(ours: tuple[int | None, str], theirs: tuple[int | None, str]) -> tuple[int | None, str]:
    return ours[0] if ours[0] == theirs[0] else None, hex(int(ours[1], 16) & int(theirs[1], 16))


def _merge_spans(ours: dict[str, list[int]], theirs: dict[str, list[int]]) -> dict[str, list[int]]:
    """Each text comes with the starts and ends of the runs of ranks that have it."""
    for text, later in theirs.items():
        earlier = ours.get(text, [])
        ours[text] = earlier[:-1] + later[1:] if earlier[-1:] == later[:1] else earlier + later
    return ours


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
    channel = HostChannel(ranks, tree, None if device.type == "cpu" else for_device(device))
    channel.name = channel.reduce(Topic.SHARING_DATA, secrets.token_hex(8), min)
    channel.quorum = Quorum(f"hsdp/{channel.name}/reads")
    contact = None
    if seconds:
        watchdog = watchdog_at(tree.address, seconds)
        channel.watch = Watch(watchdog, channel.name, channel)
        contact = tree.address.host, watchdog.port, watchdog.token
    names, contacts = zip(*channel.share([socket.gethostname(), contact]), strict=True)
    channel.host_names = dict(zip(ranks, names, strict=True))
    if channel.watch is not None and all(contacts):
        channel.watch.contacts = {
            rank: Contact(resolve(host, store), port, token)
            for rank, (host, port, token) in zip(ranks, contacts, strict=True)
        }
    return channel
