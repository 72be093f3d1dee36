"""`hsdp plan`: checks the arguments, searches, and prints the answer."""

import json
import logging
import math
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from textwrap import indent
from typing import Any

from ..errors import HSDPError
from ..sizes import format_bytes, parse_bytes
from ..statistics import format_table
from .search import Candidate, Cluster, Search, as_flags
from .simulation import MOST_RANKS
from .workload import load_workload

_LIMITS = {
    "devices": MOST_RANKS,
    "per_node": MOST_RANKS,
    "seq_len": 2**24,
    "batch": 2**16,
    "micro_batches": 2**16,
    "top": 100,
}


def add_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, a folder or a config.json")
    add("--devices", type=int, required=True, metavar="N", help="the devices of the job")
    add("--per-node", type=int, default=8, metavar="N", help="the devices in a node (default: 8)")
    add("--device-type", choices=("npu", "cuda"), default="npu", help="the kind of device (default: npu)")
    add("--memory", required=True, metavar="SIZE", help="the memory of one device, such as 64GiB")
    add("--seq-len", type=int, metavar="N", help="tokens in a sequence (default: 4096, or the model's limit)")
    add("--batch", type=int, default=1, metavar="N", help="sequences in a device's micro-batch (default: 1)")
    add("--micro-batches", type=int, default=1, metavar="N", help="micro-batches in a step (default: 1)")
    add("--margin", type=percent, default=10, metavar="PERCENT", help="memory to leave free (default: 10)")
    add("--top", type=int, default=5, metavar="N", help="how many settings to show (default: 5)")
    add("--yaml", type=Path, metavar="FILE", help="write the best settings to this file, for Config")
    add("--json", action="store_true", help="print the answer as JSON")


def percent(text: str) -> float:
    return float(text.removesuffix("%"))


def run(arguments: Namespace) -> int:
    """The exit status is 1 if no settings fit."""
    logging.disable(logging.WARNING)  # what libraries advise about a real run would bury the answer
    try:
        return 0 if _plan(arguments) else 1
    finally:
        logging.disable(logging.NOTSET)


def _plan(arguments: Namespace) -> bool:
    for name, limit in _LIMITS.items():
        if (value := getattr(arguments, name)) is not None and not 1 <= value <= limit:
            raise HSDPError(f"--{name.replace('_', '-')} must be from 1 to {limit}, not {value}")
    cluster, output = _cluster(arguments), arguments.yaml and _output_path(arguments.yaml)
    workload = load_workload(arguments.model, arguments.seq_len, arguments.batch, arguments.micro_batches)
    search = Search(workload, cluster, lambda line: print(line, file=sys.stderr, flush=True))
    choices = search.best()[: arguments.top]
    answer: dict[str, Any] = {
        "model": {"class": workload.model_class.__name__, "parameters": workload.parameters},
        **{name: getattr(workload, name) for name in ("seq_len", "batch", "micro_batches")},
        "devices": cluster.devices,
        "per_node": cluster.per_node,
        "memory_bytes": cluster.memory,
        "usable_bytes": cluster.usable,
        "fits": bool(choices),
        "choices": list(map(_as_json, choices)),
    }
    if choices:
        text = _what_fits(choices)
    else:
        leanest = search.leanest()
        shortfall = leanest.estimate.peak_bytes - cluster.usable
        remedies: list[Any] = [{"memory": _enough_memory(leanest, cluster)}, *search.remedies()]
        answer |= {"leanest": _as_json(leanest), "shortfall_bytes": shortfall, "remedies": remedies}
        text = _what_is_missing(leanest, shortfall, remedies)
    print(json.dumps(answer, indent=2) if arguments.json else f"{_heading(search)}\n\n{text}")
    if output and choices:
        try:
            output.write_text(choices[0].settings.as_yaml(), encoding="utf-8")
        except OSError as error:
            raise HSDPError(f"--yaml {output}: {error.strerror}") from error
    return bool(choices)


def _cluster(arguments: Namespace) -> Cluster:
    devices, per_node = arguments.devices, min(arguments.per_node, arguments.devices)
    if devices % per_node:
        raise HSDPError(f"--devices {devices} does not fill whole nodes of --per-node {per_node}")
    memory = parse_bytes(arguments.memory, "--memory")
    if memory < 2**20:
        raise HSDPError(f"--memory {arguments.memory} is only {memory} bytes. Give it a unit, as in 64GiB")
    if not (arguments.margin == 0 or 1 <= arguments.margin <= 90):
        raise HSDPError(f"--margin is in percent, and must be 0 or from 1 to 90, not {arguments.margin:g}")
    return Cluster(devices, per_node, memory, arguments.margin / 100, arguments.device_type)


def _output_path(path: Path) -> Path:
    """Checked before the search, so that a wrong one costs no time."""
    path = path.expanduser()
    if path.suffix.lower() not in (".yaml", ".yml"):  # and so the model's config.json is never overwritten
        raise HSDPError(f"--yaml {path}: the file's name must end in .yaml or .yml")
    if path.is_dir() or not path.parent.is_dir():
        raise HSDPError(f"--yaml {path}: this is not a file in a folder that exists")
    return path


def _as_json(choice: Candidate) -> dict[str, Any]:
    settings, estimate = choice.settings, choice.estimate
    return {
        "mesh_shape": settings.mesh_shape,
        "config": settings.config(),
        "code": settings.code(),
        "cost_seconds": choice.cost,
        "peak_bytes": estimate.peak_bytes,
        **asdict(estimate),
    }


def _heading(search: Search) -> str:
    workload, cluster = search.workload, search.cluster
    count = workload.parameters
    size = f"{count / 1e9:.2f} B" if count >= 1e9 else f"{count / 1e6:.1f} M"
    return (
        f"{workload.model_class.__name__}, {size} parameters: fp32 shards, bf16 compute, AdamW.\n"
        f"In a step, each device takes {workload.micro_batches} x {workload.batch} x {workload.seq_len} "
        "tokens (micro-batches x batch x length).\n"
        f"{cluster.devices} devices of {format_bytes(cluster.memory)}, {cluster.per_node} in a node. "
        f"A margin of {100 * cluster.margin:g}% leaves {format_bytes(cluster.usable)}."
    )


def _what_fits(choices: list[Candidate]) -> str:
    rows = [
        choice.settings.cells()
        | {
            "peak": format_bytes(choice.estimate.peak_bytes),
            "host, a node": format_bytes(choice.estimate.host_bytes * choice.per_node),
            "shard traffic": format_bytes(choice.estimate.shard_bytes),
            "replicate traffic": format_bytes(choice.estimate.replicate_bytes),
            "cost": f"{choice.cost:.3f} s",
        }
        for choice in choices
    ]
    return (
        f"{format_table([list(rows[0]), *(list(row.values()) for row in rows)])}\n"
        "The cost counts traffic and recompute at nominal rates. It is not the time of a step.\n\n"
        f"The first of these:\n\n{indent(choices[0].settings.code(), '    ')}\n\n{choices[0].estimate}"
    )


def _enough_memory(leanest: Candidate, cluster: Cluster) -> str:
    needed = (leanest.estimate.peak_bytes + 1) / (1 - cluster.margin)
    return f"{math.ceil(needed / 2**30)}GiB" if needed > 2**33 else f"{math.ceil(needed / 2**20)}MiB"


def _what_is_missing(leanest: Candidate, shortfall: int, remedies: list[Any]) -> str:
    return (
        f"Nothing fits. The leanest settings need {format_bytes(shortfall)} more: {leanest.settings}.\n\n"
        f"{leanest.estimate}\n\nThey fit with any one of these:\n"
        + "\n".join(f"    {as_flags(changes)}" for changes in remedies)
    )
