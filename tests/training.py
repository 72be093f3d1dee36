"""Train the same code unsharded and sharded, on real ranks, and compare.

A loop is a function of a `Trainer`. It builds a model, calls `trainer.shard`, trains, and returns tensors.
"""

import copy
from contextlib import nullcontext

import torch
import torch.distributed as dist
from ranks import rank_device
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import hsdp_runtime
from hsdp_runtime import hsdp

WIDTH, HIDDEN = 5, 9  # odd, so that shards are uneven
EXACT = {"rtol": 0, "atol": 0}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.expand = nn.Linear(WIDTH, HIDDEN)
        self.shrink = nn.Linear(HIDDEN, WIDTH)

    def branch(self, x):
        return self.shrink(torch.tanh(self.expand(self.norm(x))))

    def forward(self, x):
        return x + self.branch(x)


class Heavy(Layer):
    """Its weights dwarf its activations and any padding, so memory can be counted in layers."""

    BYTES = 2**19

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(256, self.BYTES // 4 // 256) / 30)

    def branch(self, x):
        # The product saves a view of the table, as a Linear saves its weight.
        return super().branch(x) + (x @ self.table[:WIDTH, :WIDTH])


class Net(nn.Module):
    """`run(layers, x)` replaces the plain loop over the layers."""

    def __init__(self, layer=Layer, run=None, depth=3):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(layer() for _ in range(depth))
        self.last = nn.Linear(WIDTH, WIDTH)
        self.run = run or each(lambda layer, x: layer(x))

    def forward(self, x):
        return self.last(self.run(self.layers, self.first(x)))


def each(call):
    def run(layers, x):
        for layer in layers:
            x = call(layer, x)
        return x

    return run


def data(seed, rows=4):
    """Different on each rank."""
    generator = torch.Generator().manual_seed(97 * seed + dist.get_rank())
    return torch.randn(rows, WIDTH, generator=generator).to(rank_device())


def loss_of(output):
    return (output.float() - 0.5).square().mean()


def full(tensor):
    if tensor is None:
        return None
    tensor = tensor.detach().to(rank_device())  # an offloaded shard cannot be gathered from the host
    if not tensor.numel():  # torch 2.9 cannot gather some of these
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone()


def weights(model):
    return {name: full(param) for name, param in model.named_parameters()}


def gradients(model):
    return {name: full(param.grad) for name, param in model.named_parameters()}


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def make_mesh(*shape):
    shape = shape or (dist.get_world_size(),)
    return init_device_mesh(rank_device(), shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def sgd(model, foreach=None):
    """Momentum and weight decay tell a missing gradient from a zero one."""
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.8, weight_decay=0.02, foreach=foreach)


def plain_backward(model, step):
    loss_of(model(data(step))).backward()


def train(model, optimizer, steps, backward=plain_backward):
    """Step an optimizer, or a list of them, after each `backward(model, step)`. Returns what those return."""
    results = []
    for step in steps:
        results.append(backward(model, step))
        for one in optimizer if isinstance(optimizer, list) else [optimizer]:
            one.step()
            one.zero_grad()
    return results


def with_gradients(**options):
    """An unsharded model, and a sharded copy of it after one backward."""
    plain = Net()
    model = hsdp(copy.deepcopy(plain), make_mesh(), **options)
    plain_backward(model, 0)
    return plain, model


class Trainer:
    """The reference: rank 0's model, whole on every rank, with gradients averaged by hand."""

    sharded = False

    def shard(self, model, **options):
        model.to(rank_device())
        with torch.no_grad():
            for tensor in (*model.parameters(), *model.buffers()):
                if tensor.numel():
                    value = tensor.contiguous().clone()
                    dist.broadcast(value.view(-1).view(torch.uint8), 0)
                    tensor.copy_(value)
        return model

    def average(self, model):
        for param in model.parameters():
            if param.requires_grad or param.grad is not None:
                grad = torch.zeros_like(param) if param.grad is None else param.grad.detach().to_dense()
                message = torch.cat([grad.flatten(), grad.new_full((1,), param.grad is not None)])
                dist.all_reduce(message)
                if message[-1]:
                    param.grad = message[:-1].view(param.shape) / dist.get_world_size()

    def no_sync(self, model):
        return model.no_sync() if self.sharded else nullcontext()

    def join(self, model):
        return model.join() if self.sharded else nullcontext()

    def unsharded(self, model):
        return model.unsharded() if self.sharded else nullcontext()

    def clip(self, model, *args):
        clip = hsdp_runtime.clip_grad_norm_ if self.sharded else torch.nn.utils.clip_grad_norm_
        return clip(model.parameters(), *args)

    def step(self, model, optimizer):
        self.average(model)
        optimizer.step()
        optimizer.zero_grad()

    def accumulate(self, model, step, batch=data):
        """The averaged gradients of two micro-batches."""
        with self.no_sync(model):
            loss_of(model(batch(step))).backward()
        loss_of(model(batch(step + 9))).backward()
        self.average(model)

    def net(self, *args, **kwargs):
        model = Net(*args, **kwargs)
        return self.shard(model, units=list(model.layers))

    def fit(self, model, backward=None, optimizer=None, steps=3):
        optimizer = optimizer or sgd(model)
        for step in range(steps):
            backward(step) if backward else plain_backward(model, step)
            self.step(model, optimizer)
        return weights(model)


class ShardedTrainer(Trainer):
    sharded = True

    def __init__(self, mesh, level, **options):
        self.mesh, self.level, self.options = mesh, level, options

    def shard(self, model, **options):
        return hsdp(model, self.mesh, self.level, **self.options | options)

    def average(self, model):
        pass


def compare(loop, mesh, levels=(1, 2, 3), atol=2e-6, **options):
    """Call on every rank."""
    torch.manual_seed(0)
    expected = loop(Trainer())
    for level in levels:
        torch.manual_seed(0)
        actual = loop(ShardedTrainer(mesh, level, **options))
        label = f"level {level}, {options}: "
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=atol, msg=label.__add__)
