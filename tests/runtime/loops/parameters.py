"""Parameters of every kind."""

import copy
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from training import WIDTH, Layer, Net, data, each, loss_of

from .registry import loop


@loop
def odd_parameters(t):
    class Odd(Layer):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.tensor(0.8))
            self.one_row = nn.Parameter(torch.randn(1, WIDTH))
            self.no_rows = nn.Parameter(torch.empty(0, WIDTH))
            self.no_columns = nn.Parameter(torch.empty(WIDTH, 0))
            self.strided = nn.Parameter(torch.randn(WIDTH, WIDTH).t())
            self.half_precision = nn.Parameter(torch.ones(WIDTH).bfloat16(), requires_grad=False)
            self.steps = nn.Parameter(torch.arange(WIDTH, dtype=torch.int32), requires_grad=False)
            self.mask = nn.Parameter(torch.arange(WIDTH) > 0, requires_grad=False)

        def forward(self, x):
            nothing = (x @ self.no_columns) @ self.no_rows
            y = self.gain * self.branch(x) + self.one_row + x @ self.strided / 4 + nothing
            return y * self.mask * self.half_precision + self.steps / 9

    return t.fit(t.net(Odd))


@loop
def different_seeds_and_buffers(t):
    torch.manual_seed(dist.get_rank())
    model = Net()
    model.first = nn.Sequential(model.first, nn.BatchNorm1d(WIDTH))
    model.first[1].running_mean.normal_()
    return t.fit(t.shard(model)) | dict(model.named_buffers())


@loop
def unused_on_some_or_all_ranks(t):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

        def forward(self, x):
            return x + self.experts[dist.get_rank() % 2](x)

    return t.fit(t.net(Routed))


@loop
def unit_hands_back_its_input_on_one_rank(t):
    class Idle(Layer):
        def forward(self, x):
            return x if dist.get_rank() == 0 else super().forward(x)

    return t.fit(t.net(Idle))


@loop
def units_leave_no_graph_on_one_rank(t):
    class Idle(Layer):
        def forward(self, x):
            return x.detach() if dist.get_rank() == 0 else super().forward(x.detach())

    return t.fit(t.net(Idle, lambda layers, x: sum(layer(x) for layer in layers), depth=2))


@loop
def first_units_leave_no_graph_on_one_rank(t):
    class Idle(Layer):
        def forward(self, x):
            return x if dist.get_rank() == 0 else super().forward(x)

    model = Net(Idle)
    model.layers[2] = Layer()
    model.first.requires_grad_(False)
    model.last.requires_grad_(False)
    return t.fit(t.shard(model, units=list(model.layers)))


@loop
def sparse_embedding(t):
    model = Net()
    model.first = nn.Embedding(7, WIDTH, sparse=True)
    t.shard(model)
    return t.fit(model, lambda step: loss_of(model(data(step).argmax(1))).backward())


@loop
def tied_between_units(t):
    model = Net()
    model.layers[2].expand.weight = model.layers[0].expand.weight
    model.layers[1].norm = model.layers[0].norm
    return t.fit(t.shard(model, units=[model.first, *model.layers]))


@loop
def children_first_with_a_tie(t):
    model = Net()
    model.last.weight = model.first.weight
    for module in (model.first, model.layers[1], model):
        t.shard(module)
    return t.fit(model)


@loop
def nested_units(t):
    model = Net(run=each(partial(checkpoint, use_reentrant=True)))
    return t.fit(t.shard(model, units=[Layer, nn.Linear]))


@loop
def recurrent_layers(t):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.cell = nn.LSTM(WIDTH, WIDTH, 2), nn.GRUCell(WIDTH, WIDTH)

        def forward(self, x):
            self.lstm.flatten_parameters()
            return self.cell(self.lstm(x)[0], x)

    model = t.net(Recurrent)
    return t.fit(model) | {"copy": copy.deepcopy(model)(data(9)).detach()}


@loop
def parametrized_layers(t):
    model = Net()
    parametrizations.weight_norm(model.layers[0].expand)
    parametrizations.spectral_norm(model.layers[1].shrink)
    parametrizations.orthogonal(model.last)
    model._keep_in_fp32_modules_strict = ["^last"]  # torch's matrix exponential gives NaNs in bf16
    return t.fit(t.shard(model, units=list(model.layers)))


@loop
def stock_transformer(t):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 1, 8, 0.0), 2, enable_nested_tensor=False)
    trained = t.fit(t.shard(model))
    with torch.no_grad():
        return trained | {"eval": model.eval()(data(9))}
