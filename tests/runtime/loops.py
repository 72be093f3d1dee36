"""Model code and training loops that must give the unsharded result. See training.py for the form."""

import copy
from contextlib import suppress
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from training import WIDTH, Layer, Net, data, each, full, gradients, loss_of, sgd, weights

LOOPS = {}


def loop(function):
    LOOPS[function.__name__] = function
    return function


# Parameters of every kind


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
    return t.fit(t.shard(model, units=list(model.layers)))


@loop
def stock_transformer(t):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 1, 8, 0.0), 2, enable_nested_tensor=False)
    trained = t.fit(t.shard(model))
    with torch.no_grad():
        return trained | {"eval": model.eval()(data(9))}


# Routes in and out of a unit


@loop
def inputs_edited_in_place(t):
    class Editing(Layer):
        def forward(self, x):
            x.add_(self.shrink.bias)
            return self.branch(x.clone())

    return t.fit(t.net(Editing, each(lambda layer, x: layer(x) + x)))


@loop
def view_outputs_edited_in_place(t):
    class Viewing(Layer):
        def forward(self, x):
            return self.branch(x).t()

    return t.fit(t.net(Viewing, each(lambda layer, x: layer(x).mul_(0.5).add_(x.t()).t())))


@loop
def edited_view_output_that_used_no_weight_on_one_rank(t):
    class Bypassed(Layer):
        def forward(self, x):
            return (super().forward(x) if dist.get_rank() else 2 * x).t()

    return t.fit(t.net(Bypassed, each(lambda layer, x: layer(x).mul_(0.5).t())))


@loop
def results_hidden_in_closures(t):
    class Hiding(Layer):
        def forward(self, get):
            y = checkpoint(super().forward, get(), use_reentrant=False)
            return lambda: y

    return t.fit(t.net(Hiding, each(lambda layer, x: layer(lambda: x)())))


@loop
def older_tensors_passed_through(t):
    class Passing(Layer):
        def forward(self, x, bias):
            bias = self.norm(x) if bias is None else bias
            return super().forward(x + bias / 3), bias

    def run(layers, x, bias=None):
        for layer in layers:
            x, bias = checkpoint(layer, x, bias, use_reentrant=False, early_stop=False)
        return x

    return t.fit(t.net(Passing, run))


@loop
def unit_hands_back_its_weights(t):
    class Lending(Layer):
        def forward(self, x):
            return super().forward(x), self.expand.weight, self.shrink.weight[:, :2]

    def run(layers, x):
        lent = []
        for layer in layers:
            x, *more = layer(x)
            lent += more
        return x * sum(weight.square().mean() for weight in lent)

    return t.fit(t.net(Lending, run))


@loop
def view_of_a_weight_cached_once(t):
    class Caching(Layer):
        view = None

        def forward(self, x):
            if self.view is None:
                self.view = self.expand.weight.detach()[:WIDTH]
            return super().forward(x) + x @ self.view

    return t.fit(t.net(Caching))


@loop
def weights_kept_by_a_custom_function(t):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.x, ctx.weight = x.detach(), weight
            return x @ weight.t()

        @staticmethod
        def backward(ctx, grad):
            return grad @ ctx.weight, grad.t() @ ctx.x

    class Custom(Layer):
        def forward(self, x):
            return x + self.shrink(Product.apply(x, self.expand.weight).tanh())

    return t.fit(t.net(Custom))


@loop
def hand_written_checkpoint_with_weights_as_arguments(t):
    class Replaying(torch.autograd.Function):
        @staticmethod
        def forward(ctx, run, x, *params):
            ctx.run, ctx.x, ctx.params = run, x.detach(), params
            return run(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                y = ctx.run(ctx.x.requires_grad_())
            return None, *torch.autograd.grad(y, (ctx.x, *ctx.params), grad)

    class Diffusing(Layer):
        def forward(self, x):
            return x + Replaying.apply(self.branch, x, *self.parameters())

    return t.fit(t.net(Diffusing))


@loop
def parent_reads_a_childs_weights(t):
    def run(layers, x):
        x = layers[1](layers[0](x))
        x = x + F.linear(x, layers[0].expand.weight)[:, :WIDTH] + layers[2].norm(x)
        return x * sum(param.square().mean() for param in layers.parameters()) / 9

    return t.fit(t.net(run=run))


@loop
def user_hooks_on_modules(t):
    model, penalties = t.net(), []
    for layer in model.layers:
        layer.register_forward_pre_hook(lambda module, args: args[0] * module.norm.weight, prepend=True)
        layer.register_forward_hook(lambda module, _, y: penalties.append((y @ module.shrink.weight).mean()))
        layer.expand.register_full_backward_hook(lambda module, grads, _: (grads[0] / 2,))

    def backward(step):
        penalties.clear()
        (loss_of(model(data(step))) + sum(penalties)).backward()

    return t.fit(model, backward)


@loop
def user_hooks_on_parameters(t):
    model, calls = Net(), []
    model.first.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    t.shard(model)
    model.layers[1].expand.weight.register_hook(lambda grad: grad * (torch.arange(WIDTH) > 1))
    model.last.bias.register_post_accumulate_grad_hook(lambda param: calls.append(param.grad is not None))
    return t.fit(model) | {"calls": torch.tensor(calls)}


@loop
def weights_edited_during_forward(t):
    class Clamping(Layer):
        def forward(self, x):
            self.expand.weight.data.clamp_(-0.2, 0.2)
            self.norm.weight.data = self.norm.weight.data * 0.9
            with torch.no_grad():
                self.shrink.weight.mul_(0.9)
            return super().forward(x)

    return t.fit(t.net(Clamping))


@loop
def methods_and_submodules_called_directly(t):
    class Encoder(Net):
        def encode(self, x):
            return self.layers[0](x) @ self.last.weight

    model = t.shard(Encoder())

    def backward(step):
        x = model.encode(model.first(data(step)))
        x = checkpoint(model.layers[1].branch, x, use_reentrant=False)
        loss_of(model.forward(model.layers[2].forward(x))).backward()

    return t.fit(model, backward)


@loop
def whole_step_inside_a_method(t):
    class Stepping(Net):
        def two_steps(self, x, optimizer):
            for _ in range(2):
                loss_of(self(x) + self.last(x)).backward()
                t.average(self)
                t.clip(self, 0.1)
                optimizer.step()
                self.zero_grad()

    model = t.shard(Stepping())
    model.two_steps(data(0), sgd(model))
    return weights(model)


@loop
def freezing_inside_a_method(t):
    class Adversarial(Net):
        def both_losses(self, x):
            for param in (*self.last.parameters(), *self.layers[1].parameters()):
                param.requires_grad = False
            fooling = loss_of(self.last(self.layers[1](self.first(x))))
            self.requires_grad_(True)
            return fooling + loss_of(self.last(self.layers[1](x)))

    model = t.shard(Adversarial())
    return t.fit(model, lambda step: model.both_losses(data(step)).backward())


# Mixes of forwards and backwards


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


# Between steps


@loop
def edits_between_forwards(t):
    model, seen = t.net(), {}

    def backward(step):
        seen[f"graph {step}"] = model(data(9)).detach()
        for param in model.parameters():
            param.data *= 0.9
        with torch.inference_mode():
            seen[f"inference {step}"] = model(data(9))
        model.layers[step].requires_grad_(False)
        loss_of(model(data(step))).backward()
        model.layers[step].requires_grad_(True)

    return t.fit(model, backward) | seen


@loop
def state_loaded_from_an_unsharded_model(t):
    state = Net().state_dict()
    model = t.net()
    model(data(9))
    model.load_state_dict(state)
    model.layers[0].load_state_dict(model.layers[1].state_dict(), assign=t.sharded)
    model.to("cpu").float().layers[2].to("cpu")
    return t.fit(model)


@loop
def second_model_of_the_first_ones_class(t):
    return t.fit(t.shard(type(t.net())().double().float()))


@loop
def moving_average_in_a_copy(t):
    model = t.net()
    optimizer = sgd(model)
    t.fit(model, optimizer=optimizer, steps=1)
    average, layer = copy.deepcopy(model).requires_grad_(False), copy.deepcopy(model.layers[0])
    t.fit(model, optimizer=optimizer)
    for mean, param in zip(average.parameters(), model.parameters(), strict=True):
        mean.lerp_(param.detach(), 0.3)
    return {"model": weights(model), "average": average(data(9)), "layer": t.fit(layer)}


@loop
def work_inside_unsharded(t):
    model = t.net()
    optimizer = sgd(model)
    with t.unsharded(model, writeback=True), torch.no_grad():
        model.layers[0].expand.weight[7].fill_(0.3)
    with t.unsharded(model):
        for step in range(2):
            (loss_of(model(data(step))) + model.last.weight.norm()).backward()
            t.step(model, optimizer)
        seen = {"norm": model.last.weight.detach().norm()}
    return t.fit(model, optimizer=optimizer) | seen


@loop
def penalty_on_the_dtensors(t):
    model = t.net()

    def backward(step):
        weight = model.layers[0].expand.weight
        whole = weight.full_tensor() if t.sharded else weight
        (loss_of(model(data(step))) + whole.square().sum()).backward()

    return t.fit(model, backward)


@loop
def failures_on_all_ranks(t):
    failure = {}

    def fail_in(stage):
        if stage in failure:
            raise failure[stage]

    class Fragile(Layer):
        def forward(self, x):
            y = self.expand(x)
            if self is model.layers[1]:
                fail_in("replay" if torch.is_grad_enabled() else "forward")
                if y.requires_grad:
                    y.register_hook(lambda grad: fail_in("backward"))
            return x + self.shrink(y.tanh())

    model = t.net(Fragile, each(partial(checkpoint, use_reentrant=True)))
    optimizer = sgd(model)
    cases = [("forward", KeyboardInterrupt), ("replay", MemoryError), ("backward", MemoryError)]

    def backward(step):
        with t.no_sync(model):
            loss_of(model(data(step + 20))).backward()
        failure.update([cases[step]])
        with suppress(cases[step][1]):
            loss_of(model(data(step + 9))).backward()
        failure.clear()
        optimizer.zero_grad()
        loss_of(model(data(step))).backward()

    return t.fit(model, backward, optimizer)


@loop
def autocast_and_grad_scaler(t):
    model = t.net()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=64.0)
    for step in range(3):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model(data(step))) * (float("inf") if (step, dist.get_rank()) == (1, 1) else 1)
        scaler.scale(loss).backward()
        t.average(model)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step == 0:  # later steps round to bf16 from weights that differ in the last bit
            trained = weights(model)
    return trained | {"scale": torch.tensor(scaler.get_scale())}


@loop
def clipping(t):
    model, norms = t.net(), {}
    optimizer = sgd(model)
    for step, order in enumerate((2, 1, 3.5, float("inf"))):
        loss_of(model(data(step))).backward()
        t.average(model)
        norms[f"norm {order}"] = full(t.clip(model, 0.05, order))
        optimizer.step()
        optimizer.zero_grad()
    return weights(model) | norms


# Inside join()


def joined_fit(t, model, body):
    def backward(step):
        with t.join(model):
            body(step)

    return t.fit(model, backward)


@loop
def join_with_random_paths(t):
    path = []

    def run(layers, x):
        for index in path:
            x = checkpoint(layers[index], x, use_reentrant=bool(index % 2)) / 2
        return x

    model = t.net(run=run)

    def body(step):
        generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
        path[:] = torch.randint(3, ((step + dist.get_rank()) % 4,), generator=generator).tolist()
        loss_of(model(data(step))).backward()

    trained = joined_fit(t, model, body)
    path[:] = [0, 1, 2]
    return {"joined": trained, "afterwards": t.fit(model)}


@loop
def join_with_uneven_accumulation(t):
    model = t.net()

    def body(step):
        count = (dist.get_rank() + step) % 3
        for micro in range(count - 1):
            with t.no_sync(model):
                loss_of(model(data(10 * step + micro))).backward()
        if count:
            loss_of(model(data(step + 50))).backward()

    return joined_fit(t, model, body)


@loop
def join_whose_backwards_are_all_in_no_sync(t):
    model = t.net()

    def body(step):
        with t.no_sync(model):
            for micro in range(1 + dist.get_rank() % 2):
                loss_of(model(data(10 * step + micro))).backward()

    return joined_fit(t, model, body)


@loop
def join_with_freezing_that_differs(t):
    model = t.net()

    def body(step):
        for micro in range(1 + dist.get_rank() % 2):
            layer = model.layers[1]
            frozen = (layer.norm.weight, layer.norm.bias, layer.expand.weight)[(dist.get_rank() + micro) % 3]
            frozen.requires_grad_(False)
            loss_of(model(data(10 * step + micro))).backward()
            frozen.requires_grad_(True)

    return joined_fit(t, model, body)


@loop
def join_inside_no_sync(t):
    model = t.net()

    def backward(step):
        with t.no_sync(model), t.join(model):
            for micro in range(dist.get_rank() % 2 * 2):
                loss_of(model(data(10 * step + micro))).backward()
        loss_of(model.layers[0](data(step))).backward()

    return t.fit(model, backward)


@loop
def join_for_rollouts_with_two_models(t):
    policy = t.net()
    reference = copy.deepcopy(policy).requires_grad_(False)

    def body(step):
        x = data(step)
        with torch.no_grad():
            for _ in range(1 + 2 * dist.get_rank()):
                x = policy(x)
        loss_of(policy(x) - reference(x)).backward()

    return joined_fit(t, policy, body)


@loop
def join_around_whole_steps(t):
    model = t.net(run=lambda layers, x: layers[dist.get_rank() % 2](x))
    with t.join(model):
        optimizer = sgd(model)
        for step in range(2):
            loss_of(model(data(step))).backward()
            t.average(model)
            t.clip(model, 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)
