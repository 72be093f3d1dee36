"""Muon's step on Llama 3 8B's blocks, modelled: `PYTHONPATH=tests/virtual_npu python benchmarks/muon.py`.

Only rank 0 runs, on a virtual NPU with a 910B's rates. Nothing is computed, and collectives move no data.
"""

import argparse
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from virtual_npu import timeline

from hsdp_runtime import build_optimizer, hsdp

MESHES = [(8,), (64,), (8, 8)]
BLOCK = [*2 * [(4096, 4096), (1024, 4096), (14336, 4096)], (4096, 14336)]


def build(side: str, mesh: DeviceMesh, blocks: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    with torch.device("meta"):
        layers = (nn.Linear(columns, rows, bias=False) for rows, columns in blocks * BLOCK)
        model = nn.Sequential(*layers)
    fully_shard(model, mesh=mesh) if side == "FSDP2" else hsdp(model, mesh, units=())
    for param in model.to_empty(device="npu").parameters():
        param.grad = torch.empty_like(param)
    if side == "FSDP2":
        return model, torch.optim.Muon(model.parameters())
    return model, build_optimizer(model, torch.optim.Muon)


def measure(optimizer: torch.optim.Optimizer) -> str:
    optimizer.step()  # it allocates the momentum
    torch.npu.synchronize()
    torch.npu.reset_peak_memory_stats()
    timeline.state.counts.clear()
    start = timeline.HOST.time
    optimizer.step()
    torch.npu.synchronize()
    ms = 1000 * (timeline.HOST.time - start)
    gib = (torch.npu.max_memory_allocated() - torch.npu.memory_allocated()) / 2**30
    return f"{ms:.0f} | {timeline.state.counts['collectives']} | {gib:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=32)
    blocks = parser.parse_args().blocks
    timeline.state.compute_up_to = 0
    print("| Mesh | Step | ms, modelled | Collectives | Temporaries, GiB |\n|---|---|--:|--:|--:|")
    for shape in MESHES:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=torch.Size(shape).numel())
        mesh = init_device_mesh("npu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        for side in ("owners", "every rank gathers", "FSDP2"):
            standard = "1" if side == "every rank gathers" else "0"
            with mock.patch.dict(os.environ, HSDP_STANDARD_COLLECTIVES=standard):
                _model, optimizer = build(side, mesh, blocks)
                figures = measure(optimizer)
            print(f"| {'x'.join(map(str, shape))} | {side} | {figures} |", flush=True)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
