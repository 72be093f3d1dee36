"""Refuses saves to one path from separate parts of a job, since each would replace the other's checkpoint.

Such parts share no host channel, so they leave their claims in the job's store.
"""

import hashlib
import json
import time
from collections.abc import Iterable
from pathlib import Path

import torch.distributed as dist

from ..compat.distributed import default_store
from ..errors import HSDPError
from .ranks import ModelRanks

# How long a part's first save waits for the other parts, which may never save.
_PATIENCE_SECONDS = 5.0


def claim_path(root: Path, ranks: ModelRanks, names: Iterable[str]) -> None:
    """Call on the coordinator. `names` are those of the model's parameters."""
    if not dist.is_initialized() or ranks.size == dist.get_world_size() or dist.get_backend() == "fake":
        return
    store = dist.PrefixStore("hsdp/saves", default_store())
    # Hosts may each have a local folder of this name, which the inode tells apart.
    key = _digest([str(root.resolve()), root.stat().st_ino])
    # Processes that each hold a copy of one plain model may all save it.
    is_plain = ranks.size == 1 and not ranks.is_sharded
    mine = {"ranks": ranks.global_ranks, "plain": _digest(sorted(names)) if is_plain else None}
    first = json.loads(store.compare_set(key, "", json.dumps(mine)))
    are_copies = is_plain and first["plain"] == mine["plain"]
    if set(first["ranks"]).isdisjoint(ranks.global_ranks) and not are_copies:
        store.set(f"{key}/clash", f"{first['ranks'][0]} and {ranks.global_ranks[0]}")
    if store.add(f"count/{_digest(ranks.global_ranks)}", 1) == 1:
        store.add("ranks", ranks.size)
        # Waiting lets the part that came first fail too, before it has replaced anything.
        deadline = time.monotonic() + (0 if is_plain else _PATIENCE_SECONDS)
        while store.add("ranks", 0) < dist.get_world_size() and time.monotonic() < deadline:
            time.sleep(0.05)
    if store.check([f"{key}/clash"]):
        raise HSDPError(
            f"Ranks {store.get(f'{key}/clash').decode()} hold different models, or different stages of one, "
            "and would overwrite each other's checkpoint. For the stages of a pipeline, pass group=. "
            "Otherwise give each model a path of its own."
        )


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:32]
