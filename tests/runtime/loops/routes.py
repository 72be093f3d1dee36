"""The routes by which tensors and calls enter and leave a unit."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from training import WIDTH, Layer, Net, data, each, loss_of, sgd, weights

from .registry import loop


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
def cached_view_read_before_its_unit_runs(t):
    views = []

    def run(layers, x):
        views.extend([] if views else [layers[2].expand.weight.detach()[:WIDTH]])
        return layers[2](layers[1](layers[0](x @ views[0].clone())))

    return t.fit(t.net(run=run))


@loop
def cached_view_read_between_steps(t):
    views = []

    class Caching(Layer):
        def forward(self, x):
            views.append(self.expand.weight.detach()[:WIDTH])
            return super().forward(x)

    model = t.net(Caching)

    def backward(step):
        x = data(step)
        loss_of(model(x @ views[0].clone().to(x) if views else x)).backward()

    return t.fit(model, backward)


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

    class InPieces(Layer):
        def forward(self, x):
            for piece in self.children():
                x = Replaying.apply(piece, x, *piece.parameters())
            return x

    class Nested(InPieces):
        def forward(self, x):
            return checkpoint(lambda x: InPieces.forward(self, x).tanh(), x, use_reentrant=False)

    # A device replays on a thread of its own, which numbers its nodes apart. In a long run it falls behind.
    for _ in range(20_000):
        torch.ones(1, device="cpu", requires_grad=True).neg()
    twice = each(lambda layer, x: layer(layer(x)))
    replayed = each(lambda layer, x: checkpoint(lambda x: layer(layer(x)), x, use_reentrant=True))
    cases = [(Diffusing, twice), (InPieces, twice), (Nested, twice), (Nested, replayed)]
    return [t.fit(t.net(*case)) for case in cases]


@loop
def reentrant_checkpoint_with_a_weight_as_argument(t):
    class Scaling(Layer):
        def forward(self, x):
            return checkpoint(
                lambda x, scale: self.branch(x) * scale, x, self.norm.weight, use_reentrant=True
            )

    return t.fit(t.net(Scaling))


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
    model.layers[1].expand.weight.register_hook(
        lambda grad: grad * (torch.arange(WIDTH, device=grad.device) > 1)
    )
    model.last.bias.register_post_accumulate_grad_hook(lambda param: calls.append(param.grad is not None))
    return t.fit(model) | {"calls": torch.tensor(calls)}


def clamped(model, calls):
    for name, param in model.named_parameters():
        param.register_hook(lambda grad, name=name: calls.append(name) or grad.clamp_(-0.02, 0.02))
    return model


@loop
def parameter_hooks_see_the_sum_over_all_calls(t):
    def run(layers, x):
        for layer in (*layers, layers[0], layers[0]):
            x = layer(x)
        return checkpoint(layers[1], x, use_reentrant=False) @ layers[2].expand.weight[:WIDTH]

    calls = []
    model = clamped(t.net(run=run), calls)

    def backward(step):
        unused = model(data(step + 20))
        loss = loss_of(model(data(step)) - model(data(step + 9)))
        with t.no_sync(model):
            loss.backward(retain_graph=True)
        (loss + loss_of(unused) if step else loss).backward()

    return t.fit(model, backward) | {"calls": torch.tensor(len(calls))}


@loop
def parameter_hooks_see_loss_terms_on_the_parameter(t):
    model = clamped(t.net(), [])

    def backward(step):
        early = model.first.weight.square().sum() / 20
        loss = loss_of(model(data(step)) @ model.last.weight)
        (early + loss + sum(param.square().sum() for param in model.layers.parameters()) / 20).backward()

    return t.fit(model, backward)


@loop
def weights_edited_during_forward(t):
    class Clamping(Layer):
        _keep_in_fp32_modules_strict = ("weight",)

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
