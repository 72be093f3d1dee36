"""Notes in the job's store that can be looked for without waiting.

The store of `torch_npu_run` has no `check`, so a counter beside each note says whether it is there.
"""

import torch.distributed as dist


def post(store: dist.Store, key: str, text: str) -> None:
    store.set(key, text)
    store.add(f"{key}/posted", 1)


def look_for(store: dist.Store, key: str) -> str | None:
    return store.get(key).decode() if store.add(f"{key}/posted", 0) else None
