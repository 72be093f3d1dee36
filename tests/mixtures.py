"""A small mixture of experts that runs whole, or with its experts spread over ranks."""

import torch
import torch.distributed as dist
from ranks import rank_device
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from training import WIDTH, Net


class _Exchange(torch.autograd.Function):
    """Row r goes to rank r."""

    @staticmethod
    def forward(ctx, rows, group):
        ctx.group, received = group, rows.new_empty(rows.shape)
        dist.all_to_all_single(received, rows.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx, grad):
        return _Exchange.apply(grad, ctx.group), None


class Experts(nn.Module):
    def __init__(self, count, hidden):
        super().__init__()
        self.up = nn.Parameter(torch.empty(count, WIDTH, hidden))
        self.down = nn.Parameter(torch.empty(count, hidden, WIDTH))
        self.reset_parameters()
        self.group = None

    def reset_parameters(self):
        nn.init.normal_(self.up, std=0.5)
        nn.init.normal_(self.down, std=self.down.shape[1] ** -0.5)

    def forward(self, x):
        """Every expert's output for every token."""
        up, down = (each.to_local() if isinstance(each, DTensor) else each for each in (self.up, self.down))
        if self.group is None:
            return (x @ up).tanh() @ down
        everyones = _Exchange.apply(x.expand(self.group.size(), *x.shape), self.group)
        outputs = (everyones.flatten(0, 1) @ up).tanh() @ down
        return _Exchange.apply(outputs.unflatten(1, everyones.shape[:2]).transpose(0, 1), self.group).flatten(
            0, 1
        )


class Mixture(nn.Module):
    def __init__(self, count=4, hidden=6):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, count), Experts(count, hidden)

    def forward(self, x):
        return x + (self.router(x).softmax(-1).T.unsqueeze(-1) * self.experts(x)).sum(0)


def mixture_net(count=4, hidden=6, seed=0):
    torch.manual_seed(seed)
    return Net(lambda: Mixture(count, hidden), depth=2)


def spread(model, *shape, plain=False):
    """Give each rank its experts, on a ([replicate,] shard, ep) mesh. Returns the mesh to shard them over."""
    names = ("expert_replicate", "expert_shard", "ep")[-len(shape) :]
    mesh = init_device_mesh(rank_device(), shape, mesh_dim_names=names)
    for experts in (module for module in model.modules() if isinstance(module, Experts)):
        experts.group = mesh["ep"].get_group()
        for name, whole in list(experts.named_parameters()):
            mine = whole.detach().chunk(shape[-1])[mesh["ep"].get_local_rank()].clone()
            setattr(
                experts,
                name,
                nn.Parameter(mine if plain else DTensor.from_local(mine, mesh["ep"], [Shard(0)])),
            )
    return mesh[names[:-1]]
