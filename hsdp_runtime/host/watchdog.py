"""Asks other ranks directly what they are doing. Nothing is sent until some rank has waited a while.

A rank that waits in an exchange looks for a witness: a rank that has gone past it. A rank that has waited too
long asks the first rank that still answers for a diagnosis. The latter collects every rank's status, writes
the report, and tells all ranks, so that none asks again.

One thread answers all questions, so no answer may wait for a device or for another rank. What does wait has a
thread of its own, of which a channel has at most one of each kind: the device's probe, and the diagnosis.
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

import torch

from ..compat.distributed import group_of_collective
from ..errors import HSDPError
from .address import Address
from .link import Link
from .lobby import Lobby
from .log import CollectiveLog
from .position import Position
from .report import DEAD, SILENT, Status, report

ANSWER_SECONDS = 5.0
#: How long a probe gets to pass the waits that its device has finished.
PROBE_SECONDS = 1.0
#: A rank whose wait has failed asks once a second, and this often, for the diagnosis.
_MOST_INQUIRIES = 60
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

    def __init__(self, watchdog: "Watchdog", name: str, channel: Watched, device: torch.device) -> None:
        self._watchdog, self._name, self._channel = watchdog, name, channel
        self._link, self._log = channel.link, channel.log
        self.contacts: dict[int, Contact] = {}
        self._seen, self._since = self._link.progress, time.monotonic()
        #: The channel's `progress` at the last stall that has been dealt with.
        self._handled = -1
        #: Why a wait has failed on some rank. The first finding stands, since the others follow from it.
        self._failure: str | None = None
        self._reported_at = -math.inf
        self._has_failure = threading.Event()
        self._diagnosis = _OneThread("hsdp-diagnosis")
        self._device = _DeviceProbe(self._log, device)
        watchdog.watches[name] = self

    @property
    def idle_seconds(self) -> float:
        if self._link.progress != self._seen:
            self._seen, self._since = self._link.progress, time.monotonic()
        return time.monotonic() - self._since

    def look(self) -> None:
        """Ask for a report if this rank's host or device has waited too long."""
        if self.idle_seconds >= self._watchdog.seconds and self._handled != self._seen and self.contacts:
            if self._link.waiting is None and self._device.start():
                self._device.thread.join(PROBE_SECONDS)
            if self._link.waiting is not None or self._device.blocked_at is not None:
                self._handled = self._seen
                self._ask_first("report")

    def explain_failure(self) -> str | None:
        """Why a wait of this rank has failed."""
        for _ in range(_MOST_INQUIRIES):
            if self._failure is not None or (answer := self._ask_first("explain")) == DEAD:
                break
            self._note_failure(answer)
            self._has_failure.wait(1.0)
        self._diagnosis.join()  # this process may end next, and must first have told the other ranks
        return self._failure

    def _note_failure(self, failure: str | None) -> None:
        if self._failure is None and failure is not None:
            self._failure = failure
            self._has_failure.set()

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

    def _ask_first(self, request: str) -> Any:
        """The answer of the first rank that gives one."""
        answers = (self._ask(contact, request) for contact in self.contacts.values())
        return next((answer for answer in answers if answer not in (DEAD, SILENT)), DEAD)

    def answer(self, request: str, argument: Any) -> Any:
        if request == "probe":
            return self._device.start()
        if request == "status":
            return self._status()
        if request == "witness":
            exchange, entered, position = argument
            return self._link.promise_void(exchange, lambda: self._compare_with(entered, Position(*position)))
        if request == "found":
            self._note_failure(argument)
            for watch in list(self._watchdog.watches.values()):  # one report covers all of a rank's channels
                if watch._link.waiting is not None or watch is self:
                    watch._handled = watch._link.progress
        elif self._failure is None:
            self._diagnosis.start(self._explain if request == "explain" else self._report)
        return self._failure

    def _report(self) -> None:
        if self._failure is None and time.monotonic() - self._reported_at >= self._watchdog.seconds:
            sys.stderr.write(f"hsdp_runtime watchdog: {self.diagnose()}\n")
            sys.stderr.flush()
            self._ask_all("found")
            self._reported_at = time.monotonic()

    def _explain(self) -> None:
        self._ask_all("found", self.diagnose())

    def diagnose(self) -> str:
        """All ranks probe their devices at the same time, so that is waited for once in a job of any size."""
        probes = self._ask_all("probe")
        if True in probes.values():
            time.sleep(PROBE_SECONDS)
        present = [rank for rank, answer in probes.items() if answer not in (DEAD, SILENT)]
        answers = (probes | self._ask_all("status", ranks=present)).items()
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
            self._device.blocked_at,
            self.idle_seconds,
            self._channel.place(),
            traceback.StackSummary.extract(iter(shown[-_STACK_DEPTH:])).format(),
            bool(frames) and _module_of(frames[-1]) == "torch.distributed.distributed_c10d",
        )

    def _ask_all(self, request: str, argument: Any = None, ranks: list[int] | None = None) -> dict[int, Any]:
        ranks = list(self.contacts) if ranks is None else ranks
        with ThreadPoolExecutor(_MOST_CONNECTIONS) as threads:
            answers = threads.map(lambda rank: self._ask(self.contacts[rank], request, argument), ranks)
            return dict(zip(ranks, answers, strict=True))

    def _ask(self, contact: Contact, request: str, argument: Any = None) -> Any:
        try:
            with socket.create_connection(contact[:2], ANSWER_SECONDS) as connection:
                connection.sendall(f"{contact.token}{json.dumps([self._name, request, argument])}\n".encode())
                with connection.makefile("rb") as lines:
                    return json.loads(lines.readline())
        except (ConnectionError, ValueError):  # its host is up, and says that nobody listens there
            return DEAD
        except OSError:
            return SILENT


class _OneThread:
    """Runs one piece of work at a time, and ignores those that come meanwhile."""

    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            with suppress(RuntimeError):  # the device has failed, or Python is shutting down
                work()

        with self._lock:
            if self._thread is None or not self._thread.is_alive():
                thread = threading.Thread(target=run, name=self._name, daemon=True)
                thread.start()
                self._thread = thread

    def join(self, seconds: float | None = None) -> None:
        if self._thread is not None:
            self._thread.join(seconds)


class _DeviceProbe:
    """Finds how far the device has got, on a thread that may stay blocked for as long as the device does."""

    def __init__(self, log: CollectiveLog, device: torch.device) -> None:
        self._log, self._device, self._finished = log, device, -1
        self.thread = _OneThread("hsdp-probe")
        #: The first wait that the device is not known to have passed. A device that fails stays at its wait.
        self.blocked_at: tuple[int, str] | None = None

    def start(self) -> bool:
        """Whether there are any waits to follow."""
        if waits := [wait for wait in list(self._log.device_waits) if wait[0] > self._finished]:
            self.thread.start(lambda: self._follow(waits))
        return bool(waits)

    def _follow(self, waits: Iterable[tuple[int, str, Any]]) -> None:
        torch.get_device_module(self._device.type).set_device(self._device)  # a new thread has none
        for number, what, event in waits:
            self.blocked_at = number, what
            event.synchronize()
            self._finished = number
        self.blocked_at = None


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
        self._lobby = Lobby(address.listen())
        self.port, self.token = self._lobby.port, secrets.token_hex(16)
        for work in (self._look, self._listen) if seconds else (self._listen,):
            threading.Thread(target=work, name="hsdp-watchdog", daemon=True).start()
        # A data loader's workers outlive their rank for a while, and must not make it seem alive.
        os.register_at_fork(after_in_child=self._lobby.close)

    def _look(self) -> None:
        while True:
            time.sleep(min(max(self.seconds / 10, 0.01), 1.0))
            for name in list(self.watches):
                with suppress(KeyError):
                    self.watches[name].look()

    def _listen(self) -> None:
        while True:
            try:
                for connection, line in self._lobby.arrivals(None):
                    self._serve(connection, line)
            except OSError:  # out of descriptors, for now
                time.sleep(0.1)

    def _serve(self, connection: socket.socket, line: bytes) -> None:
        """If there is no answer, as when the channel has been closed, the asker takes this rank for gone."""
        token, question = line[: len(self.token)], line[len(self.token) :]
        with connection, suppress(Exception):  # whatever one question raises, the next must be answered
            if secrets.compare_digest(token, self.token.encode()) and not _has_hung_up(connection):
                name, request, argument = json.loads(question)
                connection.settimeout(ANSWER_SECONDS)
                connection.sendall(json.dumps(self.watches[name].answer(request, argument)).encode() + b"\n")


def _has_hung_up(connection: socket.socket) -> bool:
    """A rank that was frozen finds questions that are out of date, and must not act on them."""
    with suppress(BlockingIOError):
        return not connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    return False


watchdog_at: Callable[[Address, float], Watchdog] = cache(Watchdog)
