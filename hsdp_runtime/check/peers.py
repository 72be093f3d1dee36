"""The ranks' link through the launcher's store, which works when their collectives do not."""

import json
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def scoped(store: dist.Store, name: str) -> dist.Store:
    """torchrun keeps its store, and the keys in it, when it restarts a job."""
    return dist.PrefixStore(f"hsdp-check/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}", store)


class Peers:
    def __init__(self, patience: timedelta) -> None:
        store: dist.Store = dist.HashStore()
        self.rank, self.size = 0, 1
        if is_launched():
            store, self.rank, self.size = next(dist.rendezvous("env://", timeout=patience))
        self._store = scoped(store, "peers")
        self._round = 0

    def share(self, data: Any) -> list[Any]:
        """Every rank's JSON-ready `data`. It ends a round."""
        keys = [f"{self._round}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], json.dumps(data))
        self._round += 1
        return [json.loads(text) for text in self._store.multi_get(keys)]

    def raise_alarm(self) -> None:
        self._store.set(f"{self._round}/alarm", "")

    def alarmed(self) -> bool:
        """Whether any rank has raised the alarm in this round."""
        return self._store.check([f"{self._round}/alarm"])

    def close(self) -> None:
        """torchrun ends all ranks once one exits with an error, and rank 0 may be hosting the store."""
        self.share(None)
        self._store.set(f"left/{self.rank}", "")
        if self.rank == 0:
            self._store.wait([f"left/{rank}" for rank in range(self.size)])
