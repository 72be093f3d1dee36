"""The save that is being written while training goes on. A process has at most one."""

import ctypes
import logging
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache

from ..errors import HSDPError

_logger = logging.getLogger(__name__)


class BackgroundSave(Future[None]):
    """A future that knows whether the program has been told how it ended."""

    def __init__(self, write: Callable[[], None]) -> None:
        super().__init__()
        self.is_reported = False
        self.set_running_or_notify_cancel()  # the other ranks count on this one, so it cannot be cancelled
        # Python waits for a thread that is no daemon before it starts to shut down.
        self.thread = threading.Thread(target=self._run, args=([write],), name="hsdp-save", daemon=False)

    def _run(self, work: list[Callable[[], None]]) -> None:
        try:
            work.pop()()  # with no reference left, the host copy is free by the time that the future is done
        except BaseException as error:
            _logger.error("%s", error)  # the program may end without asking
            _release_locals(error)
            self.set_exception(error)
        else:
            self.set_result(None)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_reported = True
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()


_latest: BackgroundSave | None = None


def start(write: Callable[[], None]) -> Future[None]:
    global _latest
    _latest = BackgroundSave(write)
    _check_at_exit(os.getpid())
    _latest.thread.start()
    return _latest


def wait() -> None:
    if _latest is not None:
        _latest.thread.join()


def _unreported_failure() -> BaseException | None:
    wait()
    # In a forked child the thread is gone, and the future may never be done.
    return _latest.exception() if _latest and _latest.done() and not _latest.is_reported else None


def raise_unreported_failure() -> None:
    if error := _unreported_failure():
        raise HSDPError(f"Nothing was saved, because the save before this one failed. {error}") from error


@cache
def _check_at_exit(process_id: int) -> None:
    """Once for each process. Unlike `atexit`, this also runs in a worker that multiprocessing has forked."""
    multiprocessing.util.Finalize(None, _fail_if_unreported, exitpriority=-sys.maxsize)


def _fail_if_unreported() -> None:
    """Turn a failure that the program never saw into exit status 1. An exception here would be ignored."""
    if _unreported_failure() is None:
        return
    _logger.error("The last background save failed, so this process exits with status 1.")
    if multiprocessing.parent_process() is not None:  # a worker has run its finalisers, and may end so too
        sys.stdout.flush()
        os._exit(1)
    # Python has yet to run other exit handlers and to flush open files, so leave the exit to the C library.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _release_locals(error: BaseException | None) -> None:
    """A traceback's frames would keep the host copy of the state alive for as long as the future."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
