"""Finds out whether all ranks have come to the same read of a sharded tensor, or only some, as for a log.

A rank that never comes sends nothing, and may be waiting for the reader in a barrier of the program's own. So
readers count themselves in the job's store, and the first to give up records that there for all.
"""

import inspect
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zlib import crc32

import torch.distributed as dist

from ..compat.distributed import default_store
from ..errors import HSDPError

#: How long the first rank waits for the others at a line, before it takes itself for the only reader.
PATIENCE_SECONDS = 5.0
_ALL, _NOT_ALL = "all", "not all"


def calling_line() -> int:
    """Stands for the program's line that is running, together with the two calls that led to it."""
    frame, lines = inspect.currentframe(), list[tuple[str, int]]()
    while frame is not None and len(lines) < 3:
        is_library = frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "hsdp_runtime")
        if not is_library and not frame.f_code.co_name.endswith(("comp>", "genexpr>")):
            lines.append((Path(frame.f_code.co_filename).name, frame.f_lineno))
        frame = frame.f_back
    return crc32(repr(lines).encode())


class Quorum:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        # A read is named by its line, what it reads, and how often that has happened in this step. So a
        # read on one rank alone does not shift the names of the others.
        self._step, self._counts, self._gave_up = 0, Counter[str](), False
        #: For each line, whether all ranks came to it.
        self._history: dict[str, bool] = {}
        self._finished: dict[int, str] = {}

    def all_came(self, ranks: Sequence[int], what: str, step: int, trusts: bool) -> bool:
        """All ranks that come get one answer. With `trusts`, a line that all came to before is not asked."""
        if step != self._step:
            self._step, self._counts, self._gave_up = step, Counter(), False
        group = crc32(repr(ranks).encode())
        line = f"{self._prefix}/{group}/{calling_line()}"
        if line in self._history and (trusts or not self._history[line]):
            return self._history[line]
        read = f"{line}/{self._step}/{crc32(what.encode())}"
        self._counts[read] += 1
        read, store = f"{read}/{self._counts[read]}", default_store()
        if store.add(read, 1) < len(ranks):
            came = self._wait(store, line, read, ranks)
        elif not (came := self._decide(store, read, _ALL)):
            warnings.warn(
                "All ranks read a sharded tensor here, but so long after one another that each has only its "
                "own shard's number. Call torch.distributed.barrier() before this line.",
                stacklevel=1,
            )
        self._history[line] = came
        if came and dist.get_rank() == ranks[0]:
            earlier, self._finished[group] = self._finished.get(group), read
            if earlier:  # every rank has left that read, since it has come to this one
                store.delete_key(earlier)
                store.delete_key(f"{earlier}/verdict")
        return came

    def _wait(self, store: Any, line: str, read: str, ranks: Sequence[int]) -> bool:
        # Logs are mostly the first rank's, so it gives up first when ranks wait at different lines. Once it
        # has, it knows that the others are ahead, and a line that all have come to before deserves more time.
        patience = PATIENCE_SECONDS * (1 if dist.get_rank() == ranks[0] else 6)
        patience *= 12 if self._history.get(line) else 0.2 if self._gave_up else 1
        start, pause = time.monotonic(), 2e-5
        while not store.check([f"{read}/verdict"]):
            waited = time.monotonic() - start
            if waited > 0.05 and store.check([line]):  # an earlier reader has given up on this line
                return self._decide(store, read, _NOT_ALL)
            if waited > patience and 2 * store.add(read, 0) <= len(ranks):  # a majority waits for the rest
                came = self._decide(store, read, _NOT_ALL)
                if not came:
                    store.set(line, _NOT_ALL)
                    self._gave_up = True
                return came
            if waited > max(patience, store.timeout.total_seconds()):
                raise HSDPError(
                    f"Most of the ranks {ranks} read a sharded tensor here, but not all. All must."
                )
            time.sleep(pause := min(1.5 * pause, 0.02))
        return store.get(f"{read}/verdict") == _ALL.encode()

    def _decide(self, store: Any, read: str, verdict: str) -> bool:
        """The first verdict holds."""
        return store.compare_set(f"{read}/verdict", "", verdict) == _ALL.encode()
