"""Agreement between the ranks of a mesh, on the host, so that it never waits for a device."""

import json
import os
import secrets
import socket
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ..compat.distributed import hang_up, open_host_group
from ..errors import HSDPError
from .quorum import Quorum

JOIN_REMEDY = (
    "Ranks must run the same units in the same order; where they differ on purpose, "
    "wrap forward and backward in `with model.join():` on every rank."
)
_VALUES = 4
_REMEMBERED_COLLECTIVES = 4096


class Topic(IntEnum):
    """Why a rank exchanges values. All messages have one size, so ranks that disagree on this find out."""

    SHARING_DATA = 1
    AGREEING_ON_A_PLAN = 2
    ENDING_BACKWARD = 3
    INSIDE_JOIN = 4
    STARTING_A_FORWARD = 5


class HostChannel:
    """The host-side link between some ranks, and the log of their device collectives.

    Models on the same ranks share one, since their collectives form one sequence.
    """

    def __init__(self, ranks: Sequence[int], group: Any) -> None:
        self.ranks, self.group = list(ranks), group
        self.host_names: dict[int, str] = {}
        self.quorum: Quorum | None = None
        #: The scheduler keeps here what all models on these ranks share.
        self.coordinator: Any = None
        #: Collectives in flight whose owner is gone, such as a model deleted after a failed backward.
        self.orphans: list[Any] = []
        self._unmatched: list[Any] = []
        self._log: deque[str] = deque(maxlen=_REMEMBERED_COLLECTIVES)
        self._logged = self._digest = 0
        #: How many synchronising backwards have ended.
        self.steps = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "HostChannel":
        return self

    def extremes(self, topic: Topic, *values: int) -> list[tuple[int, int]]:
        """The least and the greatest of each value over the ranks."""
        if self.group is None:
            return [(value, value) for value in values]
        mine = [topic, *values, *[0] * (_VALUES - len(values))]
        lowest = self._minimum([*mine, *(-value for value in mine)], topic)
        (first, last), *ranges = (
            (low, -high) for low, high in zip(lowest, lowest[len(mine) :], strict=False)
        )
        if first != last:
            raise HSDPError(
                f"Some ranks are {_describe(Topic(first))} while others are {_describe(Topic(last))}; "
                f"rank {dist.get_rank()} is {_describe(topic)}. {JOIN_REMEDY}"
            )
        return ranges[: len(values)]

    def maximum(self, values: list[int], topic: Topic = Topic.AGREEING_ON_A_PLAN) -> list[int]:
        """The element-wise maximum of a list of any length."""
        ((shortest, longest),) = self.extremes(topic, len(values))
        if shortest != longest:
            raise HSDPError(f"Ranks are {_describe(topic)} for different models. {JOIN_REMEDY}")
        if self.group is None or not values:
            return values
        return [-value for value in self._minimum([-value for value in values], topic)]

    def share(self, data: Any) -> list[Any]:
        """Every rank's JSON-ready `data`, in the order of `ranks`."""
        text = json.dumps(data).encode()
        ((_, length),) = self.extremes(Topic.SHARING_DATA, len(text))
        if self.group is None:
            return [json.loads(text) for _ in self.ranks]
        mine = torch.frombuffer(bytearray(text.ljust(length)), dtype=torch.uint8)
        parts = [torch.empty_like(mine) for _ in self.ranks]
        with self._waiting(Topic.SHARING_DATA):
            self.group.allgather([parts], [mine]).wait()
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def log(self, collective: str, code: int) -> None:
        """`code` stands for the collective in the digest."""
        self._log.append(collective)
        self._logged += 1
        self._digest = (self._digest * 1_000_003 + code) % (2**61 - 1)

    def compare_logs(self, flags: list[int]) -> list[int]:
        """Raise on every rank unless all have issued the same collectives since the last comparison.

        Returns each of `flags` as set if any rank has set it. That is free if one rank has set them all.
        """
        try:
            (low, high), (_, is_complete) = self.extremes(Topic.ENDING_BACKWARD, self._digest, all(flags))
            if low != high:
                logs = self.share([self._logged - len(self._log), list(self._log)])
                raise HSDPError(
                    f"Ranks issued different collectives, so this step's gradients were discarded: "
                    f"{self._first_difference(logs)}. {JOIN_REMEDY}"
                )
            while self.orphans:  # every rank has issued these, so they end
                works, _buffers = self.orphans.pop(0)
                for work in works:
                    work.wait()
        finally:
            self._log.clear()
            self._logged = self._digest = 0
            self.steps += 1
        return [True] * len(flags) if is_complete else self.maximum(flags, Topic.ENDING_BACKWARD)

    def give_up_on_orphans(self) -> None:
        """After a mismatch they may never end, so they are kept alive but not waited for."""
        self._unmatched += self.orphans
        self.orphans.clear()

    def _first_difference(self, logs: list[tuple[int, list[str]]]) -> str:
        for index in range(max(lost for lost, _ in logs), max(lost + len(log) for lost, log in logs)):
            doing: dict[str, list[int]] = {}
            for rank, (lost, log) in zip(self.ranks, logs, strict=True):
                doing.setdefault(log[index - lost] if index - lost < len(log) else "nothing", []).append(rank)
            if len(doing) > 1:
                cases = "; ".join(f"ranks {ranks} issued {what}" for what, ranks in doing.items())
                return f"as number {index + 1}, {cases}"
        return (
            f"ranks {self.ranks} froze different parameters, ran different models, "
            "or diverged too long ago to say where"
        )

    def _minimum(self, values: list[int], topic: Topic) -> list[int]:
        """Each round doubles the ranks heard from. gloo's all-reduce takes a step for every rank."""
        size, rank, distance = len(self.ranks), self.group.rank(), 1
        while distance < size:
            mine = torch.tensor(values, dtype=torch.int64, device="cpu")
            theirs = torch.empty_like(mine)
            with self._waiting(topic):
                receiving = self.group.recv([theirs], (rank - distance) % size, len(values))
                self.group.send([mine], (rank + distance) % size, len(values)).wait()
                receiving.wait()
            values, distance = list(map(min, values, theirs.tolist())), 2 * distance
        return values

    @contextmanager
    def _waiting(self, topic: Topic) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            hang_up(self.group)  # only a dead rank's neighbours notice; the others wait for this one
            last = f", after {self._log[-1]}" if self._log else ""
            raise waited_in_vain(f"the other ranks while {_describe(topic)}{last}") from error


def _describe(topic: Topic) -> str:
    return topic.name.lower().replace("_", " ")


def waited_in_vain(what: str) -> HSDPError:
    return HSDPError(
        f"Rank {dist.get_rank()} was waiting for {what} when the backend gave up. "
        f"Another rank has died or taken a different path. {JOIN_REMEDY}"
    )


# Links last as long as the job's default group: opening one costs a socket for each pair of ranks.
_channels: WeakKeyDictionary[Any, dict[tuple[int, ...], HostChannel]] = WeakKeyDictionary()


def host_channel(ranks: Sequence[int], like: dist.ProcessGroup, device: torch.device) -> HostChannel:
    """The channel between `ranks`. The first call is a collective among them."""
    members = tuple(sorted(ranks))
    known = _channels.setdefault(dist.group.WORLD, {})
    if members not in known:
        group = None
        if len(members) > 1 and dist.get_backend(like) != "fake":
            name = f"hsdp/{members[0]}/{zlib.crc32(repr(members).encode())}"
            with _new_threads_give_way():
                group = open_host_group(name, members.index(dist.get_rank()), len(members), like, device)
        channel = known[members] = HostChannel(members, group)
        if group is not None:
            names, tokens = zip(*channel.share([socket.gethostname(), secrets.token_hex(8)]), strict=True)
            channel.host_names = dict(zip(members, names, strict=True))
            channel.quorum = Quorum(f"hsdp/reads/{tokens[0]}")  # the store may hold an earlier attempt's keys
    return known[members]


@contextmanager
def _new_threads_give_way() -> Iterator[None]:
    """Threads started inside inherit Linux's batch policy, under which waking up preempts no other thread.

    gloo's network thread spins on a lock that a sender holds. With no core to spare, it would preempt that
    sender and then spin for a whole time slice.
    """
    changed = False
    with suppress(AttributeError, OSError):  # another system, or a sandbox that forbids it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
