"""Asks other ranks directly what they are doing. Nothing is sent until some rank has waited a while.

A rank that waits in an exchange looks for a witness: a rank that has gone past it. A rank that has waited too
long asks the first rank that still answers for a diagnosis. The latter collects every rank's status, writes
the report, and tells all ranks, so that none asks again.
"""

import json
import math
import os
import secrets
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

from ..compat.distributed import group_of_collective
from ..errors import HSDPError
from .address import Address
from .link import Link
from .log import CollectiveLog
from .position import Position
from .report import DEAD, SILENT, Status, report

ANSWER_SECONDS = 5.0
_STACK_DEPTH = 8
_MOST_CONNECTIONS = 16
#: The frames of these say little about where a program is.
_PLUMBING = ("hsdp_runtime", "torch.nn.modules.module", "runpy")


class Contact(NamedTuple):
    host: str
    port: int
    #: A rank answers only those who know this.
    token: str


class Watched(Protocol):
    """What the watchdog reads of a host channel."""

    link: Link
    log: CollectiveLog
    place: Callable[[], str | None]


def patience() -> float:
    text = os.environ.get("HSDP_WATCHDOG_SECONDS", "").strip() or "300"
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise HSDPError(f"HSDP_WATCHDOG_SECONDS must be a number of seconds, or 0 for no reports, not {text!r}.")


class Watch:
    """The watchdog's view of one channel."""

    def __init__(self, watchdog: "Watchdog", name: str, channel: Watched) -> None:
        self._watchdog, self._name, self._channel = watchdog, name, channel
        self._link, self._log = channel.link, channel.log
        self.contacts: dict[int, Contact] = {}
        self._seen, self._since = self._link.progress, time.monotonic()
        #: The channel's `progress` at the last stall that has been dealt with.
        self._handled = -1
        #: Why a wait has failed on some rank. The first finding stands, since the others follow from it.
        self._failure: str | None = None
        self._reported_at = -math.inf
        self._diagnosing = threading.Lock()
        self._device = _DeviceProbe()
        watchdog.watches[name] = self

    @property
    def idle_seconds(self) -> float:
        if self._link.progress != self._seen:
            self._seen, self._since = self._link.progress, time.monotonic()
        return time.monotonic() - self._since

    def look(self) -> None:
        """Ask for a report if this rank's host or device has waited too long."""
        if self.idle_seconds >= self._watchdog.seconds and self._handled != self._seen and self.contacts:
            if self._link.waiting is None and self._device.first_unfinished(self._log) is None:
                return
            self._handled = self._seen
            self._ask_for("report")

    def explain_failure(self) -> str | None:
        """Why a wait of this rank has failed."""
        return self._failure or self._ask_for("explain")

    def find_witness(self, ranks: Iterable[int], exchange: int) -> str | None:
        """Why one of `ranks` will not come to the exchange that this rank waits in, if it has proof."""
        entered = {name: watch._link.entered for name, watch in self._watchdog.watches.items()}
        question = exchange, entered, Position.of_this_rank(self._log.comparisons, self._log.count)
        for rank in ranks:
            if (answer := self._ask(self.contacts[rank], "witness", question)) not in (None, DEAD, SILENT):
                return f"rank {rank} {answer}"
        return None

    def _compare_with(self, entered: dict[str, int], theirs: Position) -> str | None:
        """What keeps this rank from an exchange in which a rank at the position `theirs` waits."""
        for name, watch in list(self._watchdog.watches.items()):
            is_ahead = watch._link.entered > entered.get(name, math.inf)
            if watch is not self and is_ahead and watch._link.is_in_meeting:
                return f"waits for {watch._link.waiting}, on another mesh"
        frames, log = _training_frames(self._watchdog.training_thread), self._log
        groups = [group for frame, _ in frames if (group := group_of_collective(frame))]
        # In this order, a launch that ends meanwhile is not counted twice.
        logged = log.comparisons, log.count + (log.launching is not None)
        return Position.of_this_rank(*logged).compare(theirs, groups)

    def _ask_for(self, request: str) -> str | None:
        for contact in self.contacts.values():
            if self._ask(contact, "ping") not in (DEAD, SILENT):
                answer = self._ask(contact, request)
                if answer not in (DEAD, SILENT):
                    return answer
        return None

    def answer(self, request: str, argument: Any) -> Any:
        if request == "status":
            return self._status()
        if request == "witness":
            exchange, entered, position = argument
            return self._link.promise_void(exchange, lambda: self._compare_with(entered, Position(*position)))
        if request == "found":
            self._failure = self._failure or argument
            for watch in list(self._watchdog.watches.values()):  # one report covers all of a rank's channels
                if watch._link.waiting is not None or watch is self:
                    watch._handled = watch._link.progress
        elif request in ("report", "explain"):
            with self._diagnosing:
                return self._explain() if request == "explain" else self._report()
        return None

    def _report(self) -> None:
        if self._failure is None and time.monotonic() - self._reported_at >= self._watchdog.seconds:
            sys.stderr.write(f"hsdp_runtime watchdog: {self._diagnose()}\n")
            sys.stderr.flush()
            self._ask_all("found")
            self._reported_at = time.monotonic()

    def _explain(self) -> str | None:
        if self._failure is None:
            self._ask_all("found", self._diagnose())
        return self._failure

    def _diagnose(self) -> str:
        answers = self._ask_all("status").items()
        return report({rank: each if isinstance(each, str) else Status(*each) for rank, each in answers})

    def _status(self) -> Status:
        frames = _training_frames(self._watchdog.training_thread)
        # A wait on another channel, as for another mesh, does not make a rank late either.
        waits = [watch._link.waiting for watch in [self, *self._watchdog.watches.values()]]
        shown = [each for each in frames[:-1] if not _module_of(each).startswith(_PLUMBING)] + frames[-1:]
        return Status(
            self._log.recent(),
            self._log.comparisons,
            next(filter(None, waits), None),
            self._device.first_unfinished(self._log),
            self.idle_seconds,
            self._channel.place(),
            traceback.StackSummary.extract(iter(shown[-_STACK_DEPTH:])).format(),
            bool(frames) and _module_of(frames[-1]) == "torch.distributed.distributed_c10d",
        )

    def _ask_all(self, request: str, argument: Any = None) -> dict[int, Any]:
        with ThreadPoolExecutor(_MOST_CONNECTIONS) as threads:
            answers = threads.map(lambda each: self._ask(each, request, argument), self.contacts.values())
            return dict(zip(self.contacts, answers, strict=True))

    def _ask(self, contact: Contact, request: str, argument: Any = None) -> Any:
        # For a diagnosis, the other rank may itself have to wait for ranks that do not answer.
        seconds = ANSWER_SECONDS * (12 if request in ("report", "explain") else 1)
        try:
            with socket.create_connection(contact[:2], seconds) as connection:
                connection.sendall(f"{contact.token}{json.dumps([self._name, request, argument])}\n".encode())
                with connection.makefile("rb") as lines:
                    return json.loads(lines.readline())
        except (ConnectionError, ValueError):  # its host is up, and says that nobody listens there
            return DEAD
        except OSError:
            return SILENT


class _DeviceProbe:
    """Finds how far the device has got, on a thread that may stay blocked for as long as the device does."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._blocked_at: tuple[int, str] | None = None
        self._finished = -1

    def first_unfinished(self, log: CollectiveLog) -> tuple[int, str] | None:
        thread = self._thread
        if thread is None or not thread.is_alive():
            waits = [wait for wait in list(log.device_waits) if wait[0] > self._finished]
            if not waits:
                return None
            thread = threading.Thread(target=self._follow, args=[waits], name="hsdp-probe", daemon=True)
            thread.start()
            self._thread = thread
        thread.join(1.0)
        return self._blocked_at

    def _follow(self, waits: Iterable[tuple[int, str, Any]]) -> None:
        with suppress(RuntimeError):  # a device that has failed stays at the wait where it did
            for number, what, event in waits:
                self._blocked_at = number, what
                event.synchronize()
                self._finished = number
            self._blocked_at = None


Frame = tuple[Any, int]


def _training_frames(training_thread: int) -> list[Frame]:
    """Outermost first. A device runs backward on a thread that Python did not start, whose frames follow."""
    frames = sys._current_frames()
    stacks = {ident: list(traceback.walk_stack(frame))[::-1] for ident, frame in frames.items()}
    own = stacks.pop(training_thread, [])
    if not (own and _module_of(own[-1]).startswith("torch.autograd")):
        return own
    started_by_python = {ident for ident, stack in stacks.items() if _module_of(stack[0]) == "threading"}
    return own + [frame for ident in stacks.keys() - started_by_python for frame in stacks[ident]]


def _module_of(frame: Frame) -> str:
    return frame[0].f_globals.get("__name__", "")


class Watchdog:
    """A process has one. A thread answers other ranks, and given `seconds`, another looks for stalls."""

    def __init__(self, address: Address, seconds: float) -> None:
        self.seconds, self.training_thread = seconds, threading.get_ident()
        self.watches: WeakValueDictionary[str, Watch] = WeakValueDictionary()
        self._listener = address.listen()
        self.port, self.token = self._listener.getsockname()[1], secrets.token_hex(16)
        for work in (self._look, self._listen) if seconds else (self._listen,):
            threading.Thread(target=work, name="hsdp-watchdog", daemon=True).start()
        # A data loader's workers outlive their rank for a while, and must not make it seem alive.
        os.register_at_fork(after_in_child=self._listener.close)

    def _look(self) -> None:
        while True:
            time.sleep(min(max(self.seconds / 10, 0.01), 1.0))
            for name in list(self.watches):
                with suppress(KeyError):
                    self.watches[name].look()

    def _listen(self) -> None:
        while True:
            try:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                time.sleep(0.1)

    def _serve(self, connection: socket.socket) -> None:
        """The asker takes this rank for gone if its channel has been closed, or Python is shutting down."""
        with connection, connection.makefile("rb") as lines, suppress(OSError, KeyError, RuntimeError):
            connection.settimeout(ANSWER_SECONDS)
            if secrets.compare_digest(lines.read(len(self.token)), self.token.encode()):
                name, request, argument = json.loads(lines.readline())
                connection.sendall(json.dumps(self.watches[name].answer(request, argument)).encode() + b"\n")


watchdog_at: Callable[[Address, float], Watchdog] = cache(Watchdog)
