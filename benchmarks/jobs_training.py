"""The rows of jobs.py, and how each side trains them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import peft
import torch
import torch.nn.functional as F
from device_models import LLAMA_8B, LLAMA_70B, Architecture, Kernels, Parts, build_on_meta
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from hsdp_runtime import ActivationCheckpointConfig, clip_grad_norm_, hsdp

_EXPERTS_CHUNK = 2048


@dataclass(frozen=True)
class Job:
    architecture: Architecture
    mesh: tuple[int, ...]
    #: For each rank and micro-batch.
    tokens: int
    #: For `hsdp()`, beside `param_dtype` and `chunk_loss=True`.
    options: Mapping[str, Any] = field(default_factory=dict)
    micro_batches: int = 1
    #: Rank 16 on every linear layer, over a frozen bf16 model.
    lora: bool = False
    hardware: str = "910b"
    #: FSDP2's mesh, where it does not fit on ours.
    peer_mesh: tuple[int, ...] | None = None
    #: The expert's settings: the layers that need no checkpoint, and whether the weights stay gathered.
    unchecked: int = 0
    keeps_gathered: bool = False
    too_large: tuple[str, ...] = ()
    side: str = "hsdp"


_AUTO = {"activation_checkpoint": "auto", "keep_gathered": "auto"}
_FULL = {"activation_checkpoint": "full"}
_SWAP = {"activation_checkpoint": ActivationCheckpointConfig("full", swap_inputs=True)}
_OVER_REPLICAS = _FULL | {"shard_over_replicas": True}
_LLAMA_32B = Architecture(width=5120, hidden=27648, heads=40, layers=64)
JOBS = {
    "8b-8k": Job(LLAMA_8B, (8,), 8192, _AUTO, unchecked=26),
    "8b-accumulate": Job(LLAMA_8B, (8,), 1024, _AUTO, micro_batches=4, unchecked=32, keeps_gathered=True),
    "70b-lora": Job(LLAMA_70B, (8,), 2048, _AUTO, lora=True, unchecked=47),
    "8b-32k": Job(LLAMA_8B, (8,), 32768, _FULL, too_large=("trainer",)),
    "8b-128k": Job(LLAMA_8B, (8,), 131072, _SWAP, too_large=("trainer", "expert")),
    "8b-hybrid": Job(LLAMA_8B, (8, 8), 2048, _OVER_REPLICAS),
    "32b-slow-network": Job(
        _LLAMA_32B, (4, 8), 2048, _OVER_REPLICAS, 4, hardware="910b-slow-network", peer_mesh=(2, 16)
    ),
}


class JobTraining:
    """A step accumulates, clips and runs fused AdamW. Only attention is a fused kernel."""

    def __init__(self, job: Job, mesh: DeviceMesh, kernels: Kernels) -> None:
        self._job, self._is_ours = job, job.side == "hsdp"
        sizes = replace(job.architecture, from_transformers=True)
        parts = self._parts = build_on_meta(sizes, Kernels(), recompute=not self._is_ours)
        self.model = parts.model
        if job.lora:
            with torch.device("meta"):
                lora = peft.LoraConfig(r=16, target_modules="all-linear")
                self.model = peft.get_peft_model(parts.model.bfloat16(), lora)
        if self._is_ours:
            hsdp(self.model, mesh, param_dtype=torch.bfloat16, chunk_loss=True, **job.options)
        else:
            self._shard_with_fsdp2(parts, mesh)
        self.model.to_empty(device=mesh.device_type)
        with torch.no_grad():
            for tensor in [*(param.to_local() for param in self.model.parameters()), *self.model.buffers()]:
                kernels.initialise(tensor)
        self._trained = [param for param in self.model.parameters() if param.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, fused=True)
        self._tokens = torch.randint(sizes.vocabulary, (1, job.tokens)).to(mesh.device_type)

    def _shard_with_fsdp2(self, parts: Parts, mesh: DeviceMesh) -> None:
        job, is_expert = self._job, self._job.side == "expert"
        shard = partial(fully_shard, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        units: list[nn.Module] = [parts.embedding, *parts.blocks]
        for unit in units:
            shard(unit, reshard_after_forward=not (is_expert and job.keeps_gathered))
        if is_expert:  # the head stays in the root, so that its chunks share a gather and a reduction
            parts.model.forward = self._loss_in_chunks
            for block in parts.blocks[max(0, len(parts.blocks) - job.unchecked) :]:
                block.gradient_checkpointing = False
        else:
            shard([parts.norm, parts.head], reshard_after_forward=False)
            units.append(parts.norm)
        shard(self.model)
        for unit, following in pairwise(units):
            unit.set_modules_to_forward_prefetch([following])

    def _loss_in_chunks(self, input_ids: Tensor, labels: Tensor, **_: Any) -> tuple[Tensor]:
        def chunk_loss(hidden: Tensor, targets: Tensor) -> Tensor:
            return F.cross_entropy(self._parts.head(hidden).float(), targets, reduction="sum")

        hidden = self._parts.model.model(input_ids)[0][0]
        chunks = zip(hidden.split(_EXPERTS_CHUNK), labels[0].split(_EXPERTS_CHUNK), strict=True)
        return (sum(checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks),)

    def step(self) -> None:
        """It leaves the gradients in place."""
        job, model = self._job, self.model
        for index in range(job.micro_batches):
            is_last = index == job.micro_batches - 1
            if self._is_ours:
                model.set_requires_gradient_sync(is_last)
            else:
                model.set_requires_all_reduce(is_last)
                model.set_reshard_after_backward(is_last or not (job.side == "expert" and job.keeps_gathered))
            model(input_ids=self._tokens, labels=self._tokens)[0].backward()
        (clip_grad_norm_ if self._is_ours else torch.nn.utils.clip_grad_norm_)(self._trained, 1.0)
        self._optimizer.step()
