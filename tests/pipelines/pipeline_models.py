"""A model whose stages keep the names of the whole, and a job that trains it with or without a pipeline."""

import torch
import torch.distributed as dist
from ranks import rank_device
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import Schedule1F1B
from torch.distributed.pipelining.schedules import PipelineScheduleSingle
from training import WIDTH, Layer, train, weights

from hsdp_runtime import clip_grad_norm_, hsdp
from hsdp_runtime.integrations.pipelining import HSDPStage

DEPTH, MICRO_BATCHES, ROWS = 4, 4, 16


class Chain(nn.Module):
    """Stage `index` of `count`. With the defaults it is the whole model."""

    def __init__(self, index=0, count=1, seed=0, layer=Layer):
        super().__init__()
        torch.manual_seed(seed)
        first, layers, last = nn.Linear(WIDTH, WIDTH), [layer() for _ in range(DEPTH)], nn.Linear(WIDTH, 3)
        own = range(index * DEPTH // count, (index + 1) * DEPTH // count)
        self.first = first if index == 0 else None
        self.layers = nn.ModuleDict({str(at): layers[at] for at in own})
        self.last = last if index == count - 1 else None
        self.register_buffer("table", torch.linspace(0, 1, WIDTH))  # every stage has it

    def forward(self, x):
        x = self.first(x) if self.first else x
        for layer in self.layers.values():
            x = layer(x + self.table)
        return self.last(x) if self.last else x


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return [torch.randn(ROWS, width, generator=generator).to(rank_device()) for width in (WIDTH, 3)]


def adamw(params):
    params = list(params)
    groups = [[each for each in params if each.dim() == 2], [each for each in params if each.dim() == 1]]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "lr": 0.02}], lr=0.01, eps=1e-3)


def train_whole(model, optimizer, steps, norm_type=2.0):
    """The reference. Returns the norms."""
    norms = []
    for step in steps:
        x, target = batch(step)
        nn.functional.mse_loss(model(x), target).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type))
        optimizer.step()
        optimizer.zero_grad()
    return norms


def pipeline_mesh(*shape):
    names = ("stage", "replicate", "shard") if len(shape) == 3 else ("stage", "shard")
    mesh = init_device_mesh(rank_device(), shape, mesh_dim_names=names)
    return mesh["stage"], mesh[names[1:]]


def shard(module, mesh, **options):
    return hsdp(module, mesh, units=list(module.layers.values()), **options)


class Pipeline:
    def __init__(
        self, meshes, schedule=Schedule1F1B, seed=0, scale_grads=True, build=Chain, shard=shard, **options
    ):
        self.across, self.mesh = meshes
        is_single = issubclass(schedule, PipelineScheduleSingle)
        count = self.across.size() * (1 if is_single else 2)
        own = range(self.across.get_local_rank(), count, self.across.size())
        self.modules = [shard(build(index, count, seed), self.mesh, **options) for index in own]
        self.stages = [
            HSDPStage(module, index, count, module.table.device, group=self.across.get_group())
            for module, index in zip(self.modules, own, strict=True)
        ]
        stages = self.stages[0] if is_single else self.stages
        self.schedule = schedule(stages, MICRO_BATCHES, nn.functional.mse_loss, scale_grads=scale_grads)
        self.params = [param for module in self.modules for param in module.parameters()]

    def run(self, step, method="step"):
        place = self.mesh.mesh.flatten().tolist().index(dist.get_rank())
        x, target = (each.chunk(self.mesh.size())[place] for each in batch(step))
        inputs = [x] if self.stages[0].is_first else []
        return getattr(self.schedule, method)(*inputs, target=target if self.stages[-1].is_last else None)

    def train(self, optimizers, steps, norm_type=2.0):
        """Returns the norms of the gradients."""

        def backward(_, step):
            self.run(step)
            return clip_grad_norm_(self.params, 0.1, norm_type, group=self.across)

        return train(self, list(optimizers), steps, backward)

    def assert_equals(self, whole):
        actual = {name: value for module in self.modules for name, value in weights(module).items()}
        expected = weights(whole)
        torch.testing.assert_close(actual, {name: expected[name] for name in actual}, rtol=1e-4, atol=2e-6)
