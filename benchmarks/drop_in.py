"""One unchanged FSDP2 program on three runtimes: FSDP2, `hsdp run`, and `hsdp run --config`.

    python benchmarks/drop_in.py [--shrink N]

It fine-tunes transformers' 8B Llama on 8 ranks as Trainer and Accelerate do: their units and dtypes, every
layer checkpointed, and 4 micro-batches of 2,048 tokens that accumulate with synchronisation off. It runs on
the tests' virtual NPU, whose times are modelled, not measured.
"""

import argparse
import os
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # before torch loads: a thread pool would not survive a fork

import torch
import transformers.models.llama.modeling_llama  # noqa: F401  once here instead of once in every fork
from device_measure import on_virtual_npu
from device_models import LLAMA_8B, Architecture, Kernels, build_on_meta
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from hsdp_runtime import Config
from hsdp_runtime.integrations.fsdp2 import install

FAST = {"hsdp": {"chunk_loss": True, "keep_gathered": "auto"}, "activation_checkpoint": "auto"}
SIDES = {"FSDP2": None, "`hsdp run`": {}, "`hsdp run --config fast.yaml`": FAST}


@dataclass(frozen=True)
class Setup:
    architecture: Architecture
    tokens: int
    #: None stands for FSDP2 itself.
    config: dict | None
    micro_batches: int = 4
    mesh: tuple[int, ...] = (8,)
    hardware: str = "910b"


class Program:
    """It names only FSDP2."""

    def __init__(self, setup: Setup, mesh: DeviceMesh, kernels: Kernels) -> None:
        parts = build_on_meta(replace(setup.architecture, from_transformers=True), Kernels(), recompute=True)
        self.model, self._micro_batches = parts.model, setup.micro_batches
        shard = partial(fully_shard, mesh=mesh, mp_policy=MixedPrecisionPolicy(*[torch.bfloat16] * 3))
        for unit in (*parts.blocks, parts.embedding):
            shard(unit, reshard_after_forward=True)
        shard([parts.norm, parts.head], reshard_after_forward=False)
        shard(self.model).to_empty(device=mesh.device_type)
        with torch.no_grad():
            for tensor in [*(param.to_local() for param in self.model.parameters()), *self.model.buffers()]:
                kernels.initialise(tensor)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self._tokens = torch.randint(setup.architecture.vocabulary, (1, setup.tokens)).to(mesh.device_type)

    def step(self) -> None:
        for left in reversed(range(self._micro_batches)):
            self.model.set_requires_gradient_sync(not left)
            self.model(input_ids=self._tokens, labels=self._tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()


def launch(setup: Setup, mesh: DeviceMesh, kernels: Kernels) -> Program:
    if setup.config is not None:
        install(Config.from_dict(setup.config))
    return Program(setup, mesh, kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--shrink", type=int, choices=[1, 2, 4, 8, 16, 32], default=1, help="divides sizes, layers and tokens"
    )
    shrink = parser.parse_args().shrink
    sys.path.append(str(Path(__file__).resolve().parent.parent / "tests" / "virtual_npu"))
    print("Modelled on a virtual NPU, not measured\n\n| Runtime | Step | Peak memory |\n|---|--:|--:|")
    for name, config in SIDES.items():
        figures = on_virtual_npu(Setup(LLAMA_8B.shrunk(shrink), 2048 // shrink, config), launch)
        print(
            f"| {name} | {figures.milliseconds:,.0f} ms | {figures.peak_bytes / 2**30:.1f} GiB |", flush=True
        )


if __name__ == "__main__":
    main()
