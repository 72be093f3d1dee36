"""Checks run in a child process, which can be replaced when one hangs, crashes or ruins the process group."""

import faulthandler
import multiprocessing
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from .environment import port_advice
from .outcome import CRASHED, HUNG, PASSED, RAISED, STOPPED, Outcome
from .peers import Peers
from .site import Site

Check = Callable[[Site], Outcome]

# After one rank's failure, the others have this long to fail for reasons of their own.
_GRACE_SECONDS = 2


def start(site: Site) -> Outcome:
    return Outcome(PASSED, site.describe(), port_advice() if site.device.type == "npu" else "")


class Worker:
    def __init__(self, folder: Path | None) -> None:
        # A fork spares importing torch again, but device runtimes do not survive one.
        on_cpu = torch.accelerator.current_accelerator() is None
        context = multiprocessing.get_context("fork") if on_cpu else multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._pipe, folder), daemon=True)
        self._process.start()
        theirs.close()

    def run(self, check: Check, peers: Peers, timeout: float) -> Outcome:
        try:
            self._pipe.send(check)
            return self._wait(peers, timeout)
        except (EOFError, OSError):
            self._process.join()
            return Outcome(CRASHED, f"The process ended with exit code {self._process.exitcode}.")

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _wait(self, peers: Peers, timeout: float) -> Outcome:
        deadline = time.monotonic() + timeout
        while not self._pipe.poll(0.1):
            if peers.alarmed() and not self._pipe.poll(_GRACE_SECONDS):
                return Outcome(STOPPED, "Another rank failed, and this one had not finished.")
            if time.monotonic() > deadline and not self._pipe.poll():
                self._process.terminate()  # it prints its stack
                self._process.join(_GRACE_SECONDS)
                return Outcome(HUNG, f"No result in {timeout:g} s. Its stack is on standard error.")
        return self._pipe.recv()


def _serve(pipe: Connection, parents_end: Connection, folder: Path | None) -> None:
    parents_end.close()  # or this process would outlive a parent that is killed
    faulthandler.enable(file=2)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.register(signal.SIGTERM, file=2, chain=True)
    site = None
    with suppress(EOFError):
        while check := pipe.recv():
            try:
                site = site or Site(folder)
                outcome = check(site)
            except Exception:
                outcome = Outcome(RAISED, traceback.format_exc().rstrip())
            pipe.send(outcome)
