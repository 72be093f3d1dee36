"""What a rank does when it fails inside `join()`, and how the others learn of it.

It frees what it can, serves what it has already agreed to, and says so at the next exchange. All ranks then
raise, having issued the same collectives.
"""

import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ..compat.autograd import wait_for_backward_thread
from ..errors import HSDPError, OutOfMemoryError
from ..host.channel import HostChannel
from ..host.report import rank_list
from ..scheduler.runtime import Runtime
from ..scheduler.scheduler import PLACE
from ..scheduler.step import State
from . import memory

_MOST_RANKS_NAMED = 16
#: The attribute of an out-of-memory error that says what held the memory before any was freed.
_REPORT = "hsdp_report"


class Recovery:
    def __init__(self, channel: HostChannel, runtimes: Callable[[], list[Runtime]]) -> None:
        self._channel, self._runtimes = channel, runtimes
        #: What issues an agreed collective that an error has kept this rank from.
        self.interrupted: Callable[[], None] | None = None
        #: Makes the error that has ended this block on all ranks. An error that is kept here or in a local
        #: variable would form a cycle with its traceback, whose frames hold the failed step's memory.
        self.failure: Callable[[], HSDPError] | None = None

    @property
    def has_failed(self) -> bool:
        return any(runtime.step.is_in(State.FAILED) for runtime in self._runtimes())

    def let_go(self, error: Exception) -> None:
        """Free what this rank can, so that it has room to serve what it has agreed to."""
        if isinstance(error, torch.OutOfMemoryError) and not hasattr(error, _REPORT):
            place = getattr(error, PLACE, None) or self._channel.place()
            where = f"in the {place}" if place else "outside the model's forward and backward"
            held = memory.account([unit for runtime in self._runtimes() for unit in runtime.units])
            setattr(error, _REPORT, f"Rank {dist.get_rank()} ran out of memory {where}. It held {held}.")
            for each in (error, error.__context__):  # their frames hold the activations
                traceback.clear_frames(getattr(each, "__traceback__", None))
        for runtime in self._runtimes():
            wait_for_backward_thread(runtime.pool.accelerator.device)
            runtime.backward.recover()
            runtime.reducer.fail()
            runtime.residency.reshard_idle()
        self._channel.log.wait_for_orphans()

    def resume(self) -> None:
        """Issue any collective that an error has kept this rank from, with no gradients of its own."""
        retry, self.interrupted = self.interrupted, None
        if retry is not None:
            self._free_gradients()
            retry()
            self._free_gradients()

    def _free_gradients(self) -> None:
        for runtime in self._runtimes():
            runtime.reducer.fail()

    def hear_of_failures(self, error: Exception | None) -> Callable[[], HSDPError]:
        """All ranks call this together. `error` is None if this one has not failed.

        The new error quotes the original, by whose words Accelerate decides to retry with a smaller batch.
        """
        own = getattr(error, _REPORT, "")
        mine = [(not own, dist.get_rank(), own, f"{type(error).__name__}: {error}")] if error else []
        failures = self._channel.reduce("ending join() after an error", mine, _first_few)
        ranks = [rank for _, rank, _, _ in failures]
        _, _, report, cause = mine[0] if own else failures[0]
        self.failure = partial(HSDPError, f"{raised_on(ranks)} {cause}")
        if report:
            also = f" Ranks {rank_list(ranks)} failed." if len(ranks) > 1 else ""
            remedy = "The block's gradients were discarded. Call zero_grad(), and skip or split the batch."
            self.failure = partial(OutOfMemoryError, f"{report}{also} {remedy} {cause}")
        return self.failure

    def discard(self) -> None:
        for runtime in self._runtimes():
            runtime.reducer.start_afresh()
            runtime.residency.reshard_idle()


def _first_few(ours: list[Any], theirs: list[Any]) -> list[Any]:
    return sorted(map(tuple, ours + theirs))[:_MOST_RANKS_NAMED]


def raised_on(ranks: list[int]) -> str:
    return f"Ranks {rank_list(ranks)} raised an error inside join(); its gradients were discarded."
