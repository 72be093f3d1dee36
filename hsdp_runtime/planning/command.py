"""`hsdp plan`: checks the arguments, searches, and prints the answer."""

import gc
import json
import logging
import math
import re
import sys
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from textwrap import indent
from typing import Any

from ..errors import HSDPError
from ..sizes import format_bytes, parse_bytes
from ..statistics import format_table
from .cluster import NETWORK_RATE, Cluster
from .report import Estimate
from .search import Candidate, Search, as_flags
from .simulation import MOST_RANKS
from .workload import load_workload

_LIMITS = {
    "devices": MOST_RANKS,
    "per_node": MOST_RANKS,
    "seq_len": 2**24,
    "batch": 2**16,
    "micro_batches": 2**16,
    "lora": 2**12,
    "top": 100,
}
#: In bytes a second. Letter case alone tells "Gb" from "GB".
_RATES = {
    f"{prefix}{unit}": scale / bits
    for prefix, scale in (("M", 1e6), ("G", 1e9), ("T", 1e12))
    for unit, bits in (("bit", 8), ("b", 8), ("B", 1))
}


def add_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, a folder or a config.json")
    add("--devices", type=int, required=True, metavar="N", help="the devices of the job")
    add("--per-node", type=int, default=8, metavar="N", help="the devices in a node (default: 8)")
    add("--device-type", choices=("npu", "cuda"), default="npu", help="the kind of device (default: npu)")
    add("--memory", required=True, metavar="SIZE", help="the memory of one device, such as 64GiB")
    add("--host-memory", metavar="SIZE", help="the memory of one node's host (default: no limit)")
    add("--network", metavar="RATE", help="of one node, such as 200Gbit/s (default: 20GB/s for each device)")
    add("--lora", type=int, metavar="RANK", help="freeze the model in bf16, and train adapters of this rank")
    add("--load-in-4bit", action="store_true", help="with --lora, freeze it in bitsandbytes' NF4")
    add("--seq-len", type=int, metavar="N", help="tokens in a sequence (default: 4096, or the model's limit)")
    add("--batch", type=int, default=1, metavar="N", help="sequences in a device's micro-batch (default: 1)")
    add("--micro-batches", type=int, default=1, metavar="N", help="micro-batches in a step (default: 1)")
    add("--no-optimizer-swap", action="store_true", help="for a program that builds its own optimizer")
    add("--margin", type=percent, default=10, metavar="PERCENT", help="memory to leave free (default: 10)")
    add("--top", type=int, default=5, metavar="N", help="how many settings to show (default: 5)")
    add("--yaml", type=Path, metavar="FILE", help="write the best settings for Config or hsdp run --config")
    add("--json", action="store_true", help="print the answer as JSON")


def percent(text: str) -> float:
    return float(text.removesuffix("%"))


def run(arguments: Namespace) -> int:
    """The exit status is 1 if no settings fit."""
    logging.disable(logging.WARNING)  # what libraries advise about a real run would bury the answer
    try:
        return 0 if _plan(arguments) else 1
    finally:
        gc.unfreeze()
        logging.disable(logging.NOTSET)


def _plan(arguments: Namespace) -> bool:
    for name, limit in _LIMITS.items():
        if (value := getattr(arguments, name)) is not None and not 1 <= value <= limit:
            raise HSDPError(f"--{name.replace('_', '-')} must be from 1 to {limit}, not {value}")
    cluster, output = _cluster(arguments), arguments.yaml and _output_path(arguments.yaml)
    step = arguments.seq_len, arguments.batch, arguments.micro_batches
    workload = load_workload(arguments.model, *step, arguments.lora, arguments.load_in_4bit)
    gc.freeze()  # collecting among all that has been imported would take a fifth of the time
    search = Search(
        workload, cluster, partial(print, file=sys.stderr, flush=True), not arguments.no_optimizer_swap
    )
    choices = search.best()[: arguments.top]
    answer: dict[str, Any] = {
        "model": {"class": workload.model_class.__name__, "parameters": workload.parameters},
        **{
            name: getattr(workload, name)
            for name in ("seq_len", "batch", "micro_batches", "lora", "four_bit")
        },
        "devices": cluster.devices,
        "per_node": cluster.per_node,
        "memory_bytes": cluster.memory,
        "usable_bytes": cluster.usable,
        "host_memory_bytes": cluster.host_memory,
        "network_bytes_per_second": cluster.network,
        "fits": bool(choices),
        "choices": list(map(_as_json, choices)),
    }
    if choices:
        text = _what_fits(choices, cluster)
    else:
        leanest = search.leanest()
        shortfall = leanest.estimate.peak_bytes - cluster.usable
        needs = {"memory": leanest.least.peak_bytes, "host_memory": search.least_host_bytes()}
        remedies: list[Any] = [{name: _enough(need, cluster)} for name, need in needs.items() if need]
        remedies += search.remedies()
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
    memory = _memory(arguments.memory, "--memory")
    host = None if arguments.host_memory is None else _memory(arguments.host_memory, "--host-memory")
    network = NETWORK_RATE * per_node if arguments.network is None else _rate(arguments.network)
    if not (arguments.margin == 0 or 1 <= arguments.margin <= 90):
        raise HSDPError(f"--margin is in percent, and must be 0 or from 1 to 90, not {arguments.margin:g}")
    return Cluster(devices, per_node, memory, arguments.margin / 100, arguments.device_type, network, host)


def _memory(text: str, flag: str) -> int:
    if (memory := parse_bytes(text, flag)) < 2**20:
        raise HSDPError(f"{flag} {text} is only {memory} bytes. Give it a unit, as in 64GiB")
    return memory


def _rate(text: str) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) *(\w+)(?:/s|ps)", text.strip())
    unit = match and _RATES.get(match[2].capitalize() if match[2].lower().endswith("bit") else match[2])
    if not (match and unit and float(match[1])):
        raise HSDPError(f"--network must be a rate above 0 such as 200Gbit/s or 25GB/s, not {text!r:.80}")
    return float(match[1]) * unit


def _output_path(path: Path) -> Path:
    """Checked before the search, so that a wrong one costs no time."""
    path = path.expanduser()
    if path.suffix.lower() not in (".yaml", ".yml"):  # and so the model's config.json is never overwritten
        raise HSDPError(f"--yaml {path}: the file's name must end in .yaml or .yml")
    if path.is_dir() or not path.parent.is_dir():
        raise HSDPError(f"--yaml {path}: this is not a file in a folder that exists")
    return path


def _as_json(choice: Candidate) -> dict[str, Any]:
    settings = choice.settings
    return {
        "mesh_shape": settings.mesh_shape,
        "config": settings.config(),
        "code": settings.code(),
        "cost_seconds": choice.cost,
        **_figures(choice.estimate),
        "least": _figures(choice.least),
    }


def _figures(estimate: Estimate) -> dict[str, Any]:
    figures = {name: value for name, value in vars(estimate).items() if name != "peaks"}
    return {"peak_bytes": estimate.peak_bytes, **figures}


def _heading(search: Search) -> str:
    workload, cluster = search.workload, search.cluster
    count = workload.parameters
    size = f"{count / 1e9:.2f} B" if count >= 1e9 else f"{count / 1e6:.1f} M"
    frozen = f"frozen in {'4 bits' if workload.four_bit else 'bf16'}, fp32 adapters of rank {workload.lora}"
    host = f" with {format_bytes(cluster.host_memory)} of host memory" if cluster.host_memory else ""
    network = (
        f", at {cluster.network / 1e9:g} GB/s to the others" if cluster.devices > cluster.per_node else ""
    )
    return (
        f"{workload.model_class.__name__}, {size} parameters: {frozen if workload.lora else 'fp32 shards'}, "
        "bf16 compute, AdamW.\n"
        f"In a step, each device takes {workload.micro_batches} x {workload.batch} x {workload.seq_len} "
        "tokens (micro-batches x batch x length).\n"
        f"{cluster.devices} devices of {format_bytes(cluster.memory)}, {cluster.per_node} in a node"
        f"{host}{network}.\n"
        f"A margin of {100 * cluster.margin:g}% leaves {format_bytes(cluster.usable)} of a device."
    )


def _what_fits(choices: list[Candidate], cluster: Cluster) -> str:
    rows = [
        {
            "mesh and options": str(choice.settings),
            "needs": format_bytes(choice.least.peak_bytes),
            "peak": format_bytes(choice.estimate.peak_bytes),
            "host, a node": format_bytes(choice.estimate.host_bytes * cluster.per_node),
            "shard traffic": format_bytes(choice.estimate.shard_bytes),
            "replicate traffic": format_bytes(choice.estimate.replicate_bytes),
            "cost": f"{choice.cost:.3f} s",
        }
        for choice in choices
    ]
    return (
        f"{format_table([list(rows[0]), *(list(row.values()) for row in rows)])}\n"
        'A job needs least with full recompute and nothing kept gathered. "auto" may fill it to the peak.\n'
        "The cost counts traffic and recompute at nominal rates. It is not the time of a step.\n\n"
        f"The first of these:\n\n{indent(choices[0].settings.code(), '    ')}\n\n"
        f"What it needs:\n\n{choices[0].least}"
    )


def _enough(nbytes: int, cluster: Cluster) -> str:
    needed = (nbytes + 2**20) / (1 - cluster.margin)
    return f"{math.ceil(needed / 2**30)}GiB" if needed > 2**33 else f"{math.ceil(needed / 2**20)}MiB"


def _what_is_missing(leanest: Candidate, shortfall: int, remedies: list[Any]) -> str:
    return (
        f"Nothing fits. The leanest settings need {format_bytes(shortfall)} more: {leanest.settings}.\n\n"
        f"{leanest.estimate}\n\nThe job fits with any one of these:\n"
        + "\n".join(f"    {as_flags(changes)}" for changes in remedies)
    )
