"""torch's 1F1B pipelines, with each stage sharded over two ranks. Each rank saves its losses and weights."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

WIDTH, MICRO_BATCHES = 6, 4


def make_stage(index, count, mesh, device):
    torch.manual_seed(index)
    module = nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, WIDTH)) for _ in range(2))
    )
    for unit in [*module, module]:
        fully_shard(unit, mesh=mesh["data"], reshard_after_forward=False)
    return PipelineStage(module, index, count, device, group=mesh["stages"].get_group())


def run_schedule(mesh, device, interleaved):
    count, place = 4 if interleaved else 2, mesh["stages"].get_local_rank()
    stages = [make_stage(index, count, mesh, device) for index in range(place, count, 2)]
    kind, mine = (ScheduleInterleaved1F1B, stages) if interleaved else (Schedule1F1B, stages[0])
    schedule = kind(mine, MICRO_BATCHES, loss_fn=nn.functional.mse_loss)
    parameters = [parameter for stage in stages for parameter in stage.submod.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=0.5)  # Adam would hide a wrong divisor
    draws, losses = torch.Generator().manual_seed(mesh["data"].get_local_rank()), []
    for _ in range(3):
        inputs, targets = torch.randn(2, 2 * MICRO_BATCHES, WIDTH, generator=draws).to(device)
        if place == 0:
            schedule.step(inputs)
        else:
            schedule.step(target=targets, losses=(step_losses := []))
            losses += [loss.item() for loss in step_losses]
        optimizer.step()
        optimizer.zero_grad()
    return {"losses": losses, "weights": [each.detach().full_tensor().cpu() for each in parameters]}


if __name__ == "__main__":
    device = torch.device("npu", int(os.environ["LOCAL_RANK"]))
    torch.npu.set_device(device)
    mesh = init_device_mesh("npu", (2, 2), mesh_dim_names=("stages", "data"))
    torch.save(
        [run_schedule(mesh, device, interleaved) for interleaved in (False, True)], f"{dist.get_rank()}.pt"
    )
    dist.destroy_process_group()
