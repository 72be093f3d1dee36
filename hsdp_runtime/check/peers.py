"""The ranks' link through the launcher's store, which works when their collectives do not."""

import json
import os
import zlib
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..compat.distributed import launchers_store
from ..host.board import look_for, post


def _is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


class Peers:
    def __init__(self, patience: timedelta) -> None:
        store: dist.Store = dist.HashStore()
        self.rank, self.size = 0, 1
        if _is_launched():
            store, self.rank, self.size = launchers_store(patience)
        # torchrun keeps its store, and the keys in it, when it restarts a job.
        self._store = dist.PrefixStore(f"hsdp-check/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self._round = 0

    def share(self, data: Any) -> list[Any]:
        """Every rank's JSON-ready `data`. It ends a round."""
        keys, result = [f"{self._round}/{rank}" for rank in range(self.size)], f"{self._round}/all"
        self._store.set(keys[self.rank], json.dumps(data))
        self._round += 1
        # Only one rank reads every key, and most ranks say the same, so the store's load stays small.
        if self.rank == 0:
            packed: Any = zlib.compress(b"[%b]" % b",".join(map(self._store.get, keys)))
            self._store.set(result, packed)
        return json.loads(zlib.decompress(self._store.get(result)))

    def raise_alarm(self) -> None:
        post(self._store, f"{self._round}/alarm", "raised")

    def alarmed(self) -> bool:
        """Whether any rank has raised the alarm in this round."""
        return look_for(self._store, f"{self._round}/alarm") is not None

    def close(self) -> None:
        """torchrun ends all ranks once one exits with an error, and rank 0 may be hosting the store."""
        self.share(None)
        self._store.set(f"left/{self.rank}", "")
        if self.rank == 0:
            self._store.wait([f"left/{rank}" for rank in range(self.size)])
