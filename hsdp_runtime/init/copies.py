"""Checks that ranks which read separate copies of a checkpoint, as on each host's disk, read the same."""

import hashlib
from pathlib import Path

from ..checkpoint.manifest import sha256_of
from ..checkpoint.ranks import ModelRanks
from ..errors import HSDPError

_BLOCK_BYTES = 2**24


def require_equal_copies(ranks: ModelRanks, files: list[Path], name: str) -> None:
    """A collective. On a shared filesystem it reads nothing; else the ranks of a copy share the reading."""
    with ranks.fail_together():
        stats = [file.stat() for file in files]
        # Copies have inodes and change times of their own. The device's number may differ between hosts.
        stamps = [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats]
    copies = ranks.all_gather(hashlib.sha256(repr(stamps).encode()).hexdigest()[:16])
    if len(set(copies)) == 1:
        return
    readers = [index for index, copy in enumerate(copies) if copy == copies[ranks.index]]
    blocks = [
        (number, start) for number, each in enumerate(stats) for start in range(0, each.st_size, _BLOCK_BYTES)
    ]
    with ranks.fail_together():
        own = 0
        for number, start in blocks[readers.index(ranks.index) :: len(readers)]:
            block = f"{number} {start} {sha256_of(files[number], start, _BLOCK_BYTES)}"
            own ^= int(hashlib.sha256(block.encode()).hexdigest()[:32], 16)
    digests = dict.fromkeys(copies, 0)
    for copy, part in zip(copies, ranks.all_gather(own), strict=True):
        digests[copy] ^= part
    with ranks.fail_together():
        if digests[copies[ranks.index]] != digests[copies[0]]:
            raise HSDPError(
                f"The weights in '{name}' differ from those that rank {ranks.global_ranks[0]} found. Copy "
                "the same files to every host, and for a model on the hub, pass a commit as `revision`."
            )
