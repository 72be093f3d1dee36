"""The ranks' check, before `hsdp()` changes anything, that they all plan the same."""

import hashlib
import json

import torch.distributed as dist

from .comm.host import HostChannel
from .comm.mesh import Topology
from .errors import HSDPError


def report_failure(topology: Topology, error: Exception) -> None:
    """Stand in for `agree` on a rank that could not plan, so that the others raise too."""
    topology.channel.share({"error": str(error)})


def agree(topology: Topology, facts: dict[str, str], on_meta: list[str]) -> set[str]:
    """Raise unless all ranks have the same `facts`. Returns the tensors for which rank 0 has no values."""
    channel = topology.channel
    is_first = dist.get_rank() == topology.first_rank
    digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    reports = channel.share({"digest": digest, "any_meta": is_first and bool(on_meta)})
    for rank, report in zip(channel.ranks, reports, strict=True):
        if "error" in report:
            raise HSDPError(f"hsdp() failed on rank {rank}: {report['error']}")
    digests = [report["digest"] for report in reports]
    if len(set(digests)) > 1:
        raise HSDPError(_difference(channel, facts, digests))
    if not any(report["any_meta"] for report in reports):
        return set()
    return {name for names in channel.share(on_meta if is_first else []) for name in names}


def _difference(channel: HostChannel, facts: dict[str, str], digests: list[str]) -> str:
    other = next(index for index, digest in enumerate(digests) if digest != digests[0])
    ranks = channel.ranks[0], channel.ranks[other]
    shared = channel.share(facts if dist.get_rank() in ranks else None)
    first, second = shared[0], shared[other]
    key = next((key for key in first | second if first.get(key) != second.get(key)), None)
    if key is None:
        what = f"ranks {ranks[0]} and {ranks[1]} register their parameters in different orders"
    else:
        here, there = first.get(key, "absent"), second.get(key, "absent")
        what = f"{key} is {here} on rank {ranks[0]} but {there} on rank {ranks[1]}"
    return f"The ranks differ: {what}. Build the same model and pass the same options on every rank."
