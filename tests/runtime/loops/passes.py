"""Mixes of forwards and backwards."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import WIDTH, Layer, Net, data, each, gradients, loss_of, sgd, weights

from .registry import loop


@loop
def graphs_alive_retained_and_dropped(t):
    model = t.net()

    def backward(step):
        first, second, _dropped = (loss_of(model(data(step + 10 * k))) for k in range(3))
        (first * second).backward(retain_graph=True)
        first.backward()
        loss_of(model(data(step + 40))).backward()

    return t.fit(model, backward)


@loop
def forces_computed_inside_forward(t):
    def run(layers, x):
        (force,) = torch.autograd.grad(layers[1](layers[0](x)).square().sum(), x, create_graph=True)
        return layers[2](force / 9)

    return t.fit(t.net(run=run))


@loop
def input_gradients_leave_grad_alone(t):
    model, x = t.net(), data(0).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x)
    model(x).sum().backward(inputs=[x])
    return gradients(model) | {"slope": slope, "x": x.grad}


@loop
def backward_for_some_parameters(t):
    model = t.net()
    chosen = [model.layers[1].expand.weight, model.last.bias]
    return t.fit(model, lambda step: loss_of(model(data(step))).backward(inputs=chosen))


@loop
def second_backward_after_stepping_one_head(t):
    model = Net()
    model.other = nn.Linear(WIDTH, WIDTH)
    model.forward = lambda x: (model.last(y := model.layers[0](x)), model.other(y))
    t.shard(model)
    first, second = map(loss_of, model(data(0)))
    first.backward(retain_graph=True)
    t.average(model)
    sgd(model.last).step()
    model.zero_grad()
    second.backward()
    t.step(model, sgd(model))
    return weights(model)


@loop
def two_models_in_one_graph(t):
    encoder, decoder = t.net(), t.net(run=each(partial(checkpoint, use_reentrant=True)))
    both = nn.ModuleList([encoder, decoder])
    return t.fit(both, lambda step: loss_of(encoder(decoder(encoder(data(step))))).backward())


@loop
def whole_model_in_a_reentrant_checkpoint(t):
    model = t.net(run=each(partial(checkpoint, use_reentrant=True)))

    def backward(step):
        loss_of(checkpoint(model, data(step).requires_grad_(), use_reentrant=True)).backward()

    return t.fit(model, backward)


@loop
def accumulation_cut_short_by_zero_grad(t):
    model = t.net()
    optimizer = sgd(model)
    clears = [optimizer.zero_grad, model.zero_grad, partial(optimizer.zero_grad, False), model.last.zero_grad]

    def backward(step):
        loss_of(model(data(step + 20))).backward()
        with t.no_sync(model):
            loss_of(model(data(step + 10))).backward()
            clears[step]()
            loss_of(model(data(step + 30))).backward()
        loss_of(model(data(step))).backward()

    return t.fit(model, backward, optimizer, len(clears))


@loop
def accumulation_whose_last_backward_reaches_no_trainable_weight(t):
    class Gated(Layer):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.tensor(0.8), requires_grad=False)

        def forward(self, x, route):
            if route == "weights":
                return self.branch(x)
            if route == "view":
                return (2 * x).t()
            y = checkpoint(lambda x: x * self.gain, x, use_reentrant=True)
            return lambda: y

    model = t.shard(Gated(), units=[])
    endings = [lambda x: model(x, "view").mul_(0.5), lambda x: model(x, "closure")()]

    def backward(step):
        with t.no_sync(model):
            loss_of(model(data(step), "weights")).backward()
        loss_of(endings[step](data(step).requires_grad_())).backward()

    return t.fit(model, backward, steps=len(endings))


@loop
def optimizer_with_a_closure(t):
    model = t.net()
    optimizer = sgd(model)

    def closure():
        optimizer.zero_grad()
        loss_of(model(data(0))).backward()
        t.average(model)

    for _ in range(2):
        optimizer.step(closure)
    return weights(model)


@loop
def optimizer_that_updates_all_parameters_at_once(t):
    model = t.net(depth=1)
    return t.fit(model, optimizer=sgd(model, foreach=True))
