"""One exchange between all ranks: values go up the tree, and their combination comes down.

An exchange waits for as long as the job's timeout allows. A rank leaves one early only when a witness proves
that it cannot end. The clock decides when to look for a witness, but never what the witness says.
"""

import json
import select
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import IntEnum
from itertools import cycle
from typing import Any, NamedTuple, Protocol

from ..errors import HSDPError
from .report import EXCHANGE
from .tree import NOTICE, Neighbour, Tree

#: How long a rank waits before it first looks for a witness, and the longest pause between two looks.
FIRST_LOOK_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 4.0
#: Only this many different parties travel, so that a message stays small whatever the ranks do.
_MOST_PARTIES = 8


class Purpose(IntEnum):
    READ = 0  # to read a sharded tensor whole
    OFFER = 1  # to serve such reads, if there are any, and then go on
    MEET = 2  # to do something that all ranks must do


class Party(NamedTuple):
    """The ranks that have come to an exchange for the same thing."""

    purpose: int
    #: Words for an error, such as "starting a forward".
    doing: str
    #: Tells apart things that are described in the same words.
    key: str
    first_rank: int
    size: int = 1
    #: For a read: whether ranks that did not come to it could serve it.
    can_be_served: bool = False

    @property
    def priority(self) -> tuple[object, ...]:
        """A read that few ranks make is most likely a log, which the others have already gone past."""
        return not self.can_be_served, self.purpose != Purpose.OFFER, self.purpose, self.size, self.first_rank


class GonePast(Exception):
    """Another rank will not come to the exchange until this one has gone on. The text says why."""


class Lookout(Protocol):
    """Asks other ranks directly, as the watchdog can."""

    def explain_failure(self) -> str | None: ...

    def find_witness(self, ranks: Iterable[int], exchange: int) -> str | None: ...


class _Exchange:
    def __init__(self, number: int, party: Party, is_void: bool) -> None:
        self.number, self.party, self.is_void = number, party, is_void
        self.received: dict[Neighbour, bytes] = {}
        self.sent: bytes | None = None
        self.is_abandoned = False


class Link:
    """With no `tree`, this rank is alone or the others are fake, and they are taken to agree with it."""

    def __init__(self, ranks: list[int], tree: Tree | None) -> None:
        self.tree, self._ranks = tree, ranks
        self.lookout: Lookout | None = None
        #: Why these ranks cannot go on together.
        self.failure: str | None = None
        #: What the host is blocked on, if that is an exchange or a collective.
        self.waiting: str | None = None
        #: Counts waits and launches, so that the watchdog can see that it has stopped.
        self.progress = 0
        #: How many exchanges this rank has entered, and the last of them if it has not ended.
        self.entered = 0
        self._open: _Exchange | None = None
        self._promised_void = 0
        self._lock = threading.Lock()
        index = ranks.index(tree.rank) if tree else 0
        self._others_in_turn = cycle(ranks[index + 1 :] + ranks[:index] if tree else ())

    @property
    def is_in_meeting(self) -> bool:
        """Whether this rank waits in an exchange that it cannot do without."""
        exchange = self._open
        return exchange is not None and not exchange.is_abandoned and exchange.party.purpose != Purpose.OFFER

    def exchange(
        self, party: Party, value: Any, combine: Callable[[Any, Any], Any]
    ) -> tuple[list[Party], Any]:
        """Who has come for what. If all are of one party, their values are combined in the ranks' order."""
        if self.tree is None:
            return [party], value
        self.require_working()
        while True:
            if self._open is None:
                with self._lock:
                    self.entered += 1
                    self._open = _Exchange(self.entered, party, self._promised_void == self.entered)
            self._open.party, self._open.is_abandoned = party, False
            is_void, parties, combined = json.loads(self._see_through(self._open, value, combine))
            self._open = None
            if not is_void:
                return [Party(*each) for each in parties], combined

    def promise_void(self, exchange: int, reason: Callable[[], str | None]) -> str | None:
        """Be the witness for a rank that waits in `exchange`, if there is a `reason` not to come to it.

        That rank then leaves, but its message may be on its way. So the exchange is marked as void here,
        and all ranks repeat it. The watchdog's thread calls this.
        """
        with self._lock:
            current = self._open
            has_left = current is not None and current.number == exchange and current.is_abandoned
            found = reason() if self.entered < exchange or has_left else None
            if found:
                self._promised_void = exchange
            return found

    def _see_through(self, exchange: _Exchange, value: Any, combine: Callable[[Any, Any], Any]) -> bytes:
        tree, start = self.tree, time.monotonic()
        assert tree is not None
        self.waiting, self.progress = EXCHANGE + exchange.party.doing, self.progress + 1
        try:
            if exchange.sent is None:
                is_void, parties = exchange.is_void, [exchange.party]
                for line in self._receive(exchange, tree.children, start):
                    theirs_is_void, their_parties, theirs = json.loads(line)
                    is_void, parties = is_void or theirs_is_void, _merged(parties, their_parties)
                    value = combine(value, theirs) if len(parties) == 1 and not is_void else None
                exchange.sent = json.dumps([is_void, parties, value]).encode() + b"\n"
                _send(tree.above, exchange.sent)
            (line,) = self._receive(exchange, tree.above, start) or [exchange.sent]
            _send(tree.children, line)
            return line
        except GonePast:
            exchange.is_void = exchange.is_abandoned = True  # the next exchange begins by ending this one
            raise
        except OSError as error:
            raise self.give_up(self.waiting, start, str(error)) from None
        except BaseException as error:  # the next exchange would read what was meant for this one
            self.hang_up(f"Rank {tree.rank} was interrupted by {type(error).__name__}.")
            raise
        finally:
            self.waiting, self.progress = None, self.progress + 1

    def _receive(self, exchange: _Exchange, senders: list[Neighbour], start: float) -> list[bytes]:
        """A line from each of `senders`. It heeds all neighbours, since any may die or give up."""
        assert self.tree is not None
        neighbours = {each.socket.fileno(): each for each in self.tree.above + self.tree.children}
        sockets, pause = select.poll(), FIRST_LOOK_SECONDS
        for descriptor in neighbours:
            sockets.register(descriptor, select.POLLIN)
        while missing := [each.rank for each in senders if each not in exchange.received]:
            left = start + self.tree.seconds - time.monotonic()
            if left <= 0:
                raise OSError(f"Nothing came from ranks {missing}, which may be waiting for others.")
            ready = sockets.poll(1000 * min(left, pause))
            for descriptor, _ in ready:
                exchange.received[neighbours[descriptor]] = _read_line(neighbours[descriptor])
            if not ready and self.lookout is not None:
                # The neighbours may be waiting for a witness too, so the other ranks are asked in turn.
                asked = dict.fromkeys([*missing, next(self._others_in_turn)])
                if reason := self.lookout.find_witness(asked, exchange.number):
                    raise GonePast(reason)
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
        return [exchange.received[sender] for sender in senders]

    def require_working(self) -> None:
        if self.failure is not None:
            raise HSDPError(f"These ranks cannot go on together, so restart the job. Earlier: {self.failure}")

    def give_up(self, what: str, start: float, cause: str) -> HSDPError:
        """The error for a wait that began at `start` and failed. Ranks that wait for this one fail too."""
        if self.tree is None:
            return HSDPError(f"This rank was waiting for {what} when the backend gave up. {cause}")
        seconds, waited = self.tree.seconds, time.monotonic() - start
        if self.lookout is not None and (found := self.lookout.explain_failure()):
            cause = found[0].upper() + found[1:]
        if waited >= 0.99 * seconds:
            cause = f"Time ran out after the job's timeout of {seconds:g} s. {cause}"
        self.hang_up(cause)
        return HSDPError(f"Rank {self.tree.rank} was waiting for {what}. {cause}")

    def hang_up(self, reason: str | None) -> None:
        if self.tree is not None and self.failure is None:
            self.failure = reason or "The link was closed."
            for neighbour in self.tree.above + self.tree.children:
                neighbour.hang_up(reason)


def _send(neighbours: list[Neighbour], line: bytes) -> None:
    for neighbour in neighbours:
        with suppress(ConnectionError):  # the next read finds out why
            neighbour.socket.sendall(line)


def _read_line(neighbour: Neighbour) -> bytes:
    line = b""
    with suppress(ConnectionError):
        line = neighbour.lines.readline()
    if not line.endswith(b"\n"):
        raise OSError(f"Rank {neighbour.rank} has died or exited.")
    if line.startswith(NOTICE):
        raise OSError(json.loads(line[1:]))
    return line


def _merged(ours: list[Party], theirs: list[list[Any]]) -> list[Party]:
    """The parties of both lists, the most urgent first."""
    parties = {party[:3]: party for party in ours}
    for party in (Party(*each) for each in theirs):
        if (same := parties.get(party[:3])) is not None:
            can_be_served = same.can_be_served and party.can_be_served
            party = Party(*party[:3], same.first_rank, same.size + party.size, can_be_served)
        parties[party[:3]] = party
    return sorted(parties.values(), key=lambda party: party.priority)[:_MOST_PARTIES]
