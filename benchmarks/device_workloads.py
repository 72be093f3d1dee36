"""The rows of device.py: what is trained, and how each side is set up."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from device_models import LLAMA_1B, LLAMA_8B, LLAMA_70B, MIXTRAL_8X7B, QWEN3_30B_A3B, Architecture


@dataclass(frozen=True)
class Run:
    architecture: Architecture
    mesh: tuple[int, ...]
    #: For each rank and micro-batch.
    tokens: int
    micro_batches: int = 1
    recompute: bool = True
    #: The virtual NPU's rates.
    hardware: str = "910b"
    level: int = 3
    #: Such a step is forward and backward only, since the update would time the host's CPU.
    cpu_offload: bool = False
    #: Over how many ranks the experts are spread. Each is then sharded over the rest of the mesh.
    expert_parallel: int = 1
    fsdp2: bool = False
    # Only hsdp has the rest.
    join: bool = False
    keep_gathered: int | str = 0
    shard_over_replicas: bool = False
    #: In place of `param_dtype`.
    autocast: bool = False
    #: `build_optimizer`'s default AdamW, in place of torch's with `fused=True`.
    build_optimizer: bool = False


class Workload(NamedTuple):
    ours: Run
    baseline: Run
    baseline_name: str


def _beside_fsdp2(run: Run, **only_ours: object) -> Workload:
    return Workload(replace(run, **only_ours), replace(run, fsdp2=True), "FSDP2")


_SMALL = Run(LLAMA_1B, (8,), 2048, recompute=False)
_NODE = Run(LLAMA_8B, (8,), 4096)
_SHORT = replace(_NODE, tokens=1024)
_HYBRID = Run(LLAMA_8B, (8, 8), 2048)
_ACCUMULATE = replace(_HYBRID, tokens=1024, micro_batches=4)
_NO_RECOMPUTE = replace(_NODE, recompute=False)

WORKLOADS = {
    "1b-node": _beside_fsdp2(_SMALL),
    "8b-node": _beside_fsdp2(_NODE),
    "8b-short": _beside_fsdp2(_SHORT),
    "8b-short-h100": _beside_fsdp2(replace(_SHORT, hardware="h100")),
    "8b-hybrid": _beside_fsdp2(_HYBRID),
    "8b-hybrid-join": _beside_fsdp2(_HYBRID, join=True),
    "8b-over-replicas": _beside_fsdp2(_HYBRID, shard_over_replicas=True),
    "8b-accumulate": _beside_fsdp2(_ACCUMULATE),
    "8b-keep-gathered": _beside_fsdp2(_ACCUMULATE, keep_gathered="15GiB"),
    "70b-cluster": _beside_fsdp2(Run(LLAMA_70B, (128,), 2048)),
    "8b-level-2": _beside_fsdp2(replace(_NODE, level=2)),
    "8b-offload": _beside_fsdp2(replace(_NODE, cpu_offload=True)),
    "1b-transformers": _beside_fsdp2(
        replace(_SMALL, architecture=replace(LLAMA_1B, from_transformers=True, tied=True))
    ),
    "30b-experts": _beside_fsdp2(Run(QWEN3_30B_A3B, (64,), 4096, expert_parallel=8)),
    "8x7b-fused": _beside_fsdp2(Run(MIXTRAL_8X7B, (64,), 4096)),
    "8b-autocast": Workload(replace(_NO_RECOMPUTE, autocast=True), _NO_RECOMPUTE, "hsdp, `param_dtype`"),
    "8b-optimizer": Workload(replace(_NODE, build_optimizer=True), _NODE, "hsdp, fused AdamW"),
}
