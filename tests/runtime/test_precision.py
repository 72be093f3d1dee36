import copy
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import WIDTH, Layer, Net, Trainer, compare, data, each, full, gradients, loss_of, make_mesh

from hsdp_runtime import HSDPError, hsdp

BF16 = torch.bfloat16


@pytest.mark.parametrize("level", [1, 3])
@on_ranks(2)
def test_bf16_compute_accumulates_and_reduces_in_fp32(level, collectives):
    plain = Net()
    model = Net()
    model.load_state_dict(plain.state_dict())
    hsdp(model, make_mesh(), level, param_dtype=BF16)
    narrow = Net().to(BF16)
    narrow.load_state_dict(plain.state_dict())
    for micro in range(3):
        model.set_requires_grad_sync(micro == 2)
        loss_of(model(data(micro))).backward()
        grads = torch.autograd.grad(loss_of(narrow(data(micro).to(BF16))), list(narrow.parameters()))
        for param, grad in zip(plain.parameters(), grads, strict=True):
            param.grad = grad.float() if param.grad is None else param.grad + grad
    Trainer().average(plain)
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-6, atol=1e-7)


@on_ranks(2)
def test_fp16_reduction_does_not_overflow():
    model = hsdp(nn.Linear(2, 2, bias=False), make_mesh(), reduce_dtype=torch.float16)
    (model(torch.ones(2)).sum() * 60000).backward()
    torch.testing.assert_close(full(model.weight.grad), torch.full((2, 2), 60000.0))


@on_ranks(2)
def test_wide_and_complex_parameters(collectives):
    class Spectral(Layer):
        def __init__(self):
            super().__init__()
            self.filter = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))
            self.precise = nn.Linear(WIDTH, WIDTH, dtype=torch.float64)

        def forward(self, x):
            return (torch.fft.fft(x) * self.filter).real / 4 + self.precise(x.double()).float()

    def loop(t):
        model = t.net(Spectral)
        t.fit(model)
        return model(data(9)).detach()

    compare(loop, make_mesh())


@on_ranks(2)
def test_inputs_are_cast_and_edits_to_them_reach_the_caller():
    @dataclass(frozen=True)
    class Box:
        x: torch.Tensor

    class Probe(nn.Linear):
        def forward(self, x, again, box, notes):
            assert x is again
            notes["dtypes"] = x.dtype, box.x.dtype, notes["ids"].dtype, notes["old"][0].dtype
            notes["parameters"] = next(self.parameters()).dtype
            notes["old"][0].add_(1)

    mesh, x = make_mesh(), data(0)
    for cast, seen in ((True, BF16), (False, torch.float32), (None, torch.float32)):
        old = torch.zeros(2)
        notes = {"ids": torch.arange(2), "old": [old]}
        model = hsdp(Probe(2, 2), mesh, param_dtype=BF16, cast_inputs=cast)
        model(x, x, Box(x), notes=notes)
        assert notes["dtypes"] == (seen, seen, torch.int64, seen)
        assert notes["parameters"] == BF16
        assert notes["old"][0] is old and old.tolist() == [1, 1]
        assert next(model.parameters()).dtype == torch.float32


@on_ranks(1)
def test_named_inputs_are_left_out_of_the_cast():
    class Conditioned(Layer):
        def forward(self, x, timestep, extras):
            return x.dtype, timestep, extras["step"]

    time, run = torch.tensor([937.7]), partial(hsdp, param_dtype=BF16, cast_inputs=True)
    model = run(Conditioned(), uncast_inputs=["timestep", "step"])
    assert model(data(0), time, {"step": time}) == (BF16, time, time)
    assert model.forward(data(0), timestep=time, extras={"step": time})[1] is time
    assert run(Conditioned(), uncast_inputs="timestep")(data(0), time, {"step": time})[2].item() == 936
    with pytest.raises(HSDPError, match="uncast_inputs must be a list"):
        run(Conditioned(), uncast_inputs=[1])


class Using(nn.Module):
    """`use(self, x)` applies `layers` and `weight` to an input in fp32."""

    def __init__(self, use, *layers):
        super().__init__()
        self.use, self.layers, self.weight = use, nn.ModuleList(layers), nn.Parameter(torch.randn(4, 4) / 2)

    def forward(self, x):
        return self.use(self, x)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.operands = x, weight
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.operands
        return grad @ weight.T, x.T @ grad


def first(model, x):
    return model.layers[0](x)


def in_a_checkpoint(reentrant):
    def use(model, x):
        x = checkpoint(lambda x: x + model.layers[0](x), x.requires_grad_(), use_reentrant=reentrant)
        return checkpoint(lambda x: x @ model.weight, x, use_reentrant=reentrant)

    return Using(use, nn.Linear(4, 4))


PADDED = torch.full((4, 4), torch.finfo(torch.float32).min).triu(0)
USES = {
    "lstm": lambda: Using(lambda m, x: m.layers[0](x, (x[:1], x[1:2]))[0], nn.LSTM(4, 4)),
    "packed gru": lambda: Using(lambda m, x: first(m, nn.utils.rnn.pack_sequence([x]))[1], nn.GRU(4, 4)),
    "cell": lambda: Using(lambda m, x: first(m, x)[0], nn.LSTMCell(4, 4)),
    "convolution": lambda: Using(first, nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.PReLU())),
    "norms": lambda: Using(lambda m, x: sum(each(x) for each in m.layers), nn.GroupNorm(2, 4), nn.RMSNorm(4)),
    "own norm": lambda: Using(lambda m, x: nn.functional.layer_norm(x, [4], m.weight[0], m.weight[1])),
    "einsum": lambda: Using(lambda m, x: torch.einsum("ab,cb->ac", x, m.weight) @ m.weight.T),
    "scatter": lambda: Using(lambda m, x: (x @ m.weight).index_add(0, torch.arange(4), x).lerp_(x, 0.5)),
    "loss": lambda: Using(lambda m, x: nn.functional.mse_loss(x @ m.weight, x)),
    "padded attention": lambda: Using(
        lambda m, x: m.layers[0](x, x, x, attn_mask=PADDED)[0], nn.MultiheadAttention(4, 2)
    ),
    "encoder": lambda: Using(first, nn.TransformerEncoderLayer(4, 2, 8, dropout=0)),
    "function": lambda: Using(lambda m, x: Product.apply(x, m.weight)),
    "keyword checkpoint": lambda: Using(
        lambda m, x: checkpoint(lambda h: h @ m.weight, h=x, use_reentrant=False)
    ),
    "out": lambda: Using(lambda m, x: (torch.mm(x, m.weight.detach(), out=(y := x * 0)), y @ m.weight)[1]),
    "lowest number": lambda: Using(
        lambda m, x: (x @ m.weight).masked_fill(PADDED.T < 0, torch.finfo(x.dtype).min).sigmoid()
    ),
    "checkpoint": partial(in_a_checkpoint, False),
    "reentrant checkpoint": partial(in_a_checkpoint, True),
}


@pytest.mark.parametrize("level", [1, 3])
@on_ranks(2)
def test_models_that_take_fp32_input_run_in_bf16(level):
    for name, build in USES.items():
        plain, x = build(), torch.randn(4, 4)
        model = hsdp(copy.deepcopy(plain), make_mesh(), level, units=[], param_dtype=BF16)
        outputs = [each(x.clone()).float() for each in (model, plain)]
        for output in outputs:
            loss_of(output).backward()
        close = partial(torch.testing.assert_close, atol=0.05, rtol=0.05, msg=f"{name}: ".__add__)
        close(*outputs)
        close(gradients(model), gradients(plain))
        assert not torch.overrides.has_torch_function([x]), name


@on_ranks(1)
def test_a_modules_own_batch_norm_updates_its_statistics():
    plain = Using(lambda m, x: nn.functional.batch_norm(x, m.mean, m.variance, m.weight[0], training=True))
    plain.mean, plain.variance = nn.Buffer(torch.zeros(4)), nn.Buffer(torch.ones(4))
    model, x = hsdp(copy.deepcopy(plain), param_dtype=BF16), torch.randn(8, 4) + 3
    model(x), plain(x)
    torch.testing.assert_close([*model.buffers()], [*plain.buffers()])


@on_ranks(1)
def test_a_block_that_is_given_fp32_compiles_to_one_graph():
    def use(model, x):
        y = (x + model.layers[1](model.layers[0](x))).index_add(0, torch.arange(4), x @ model.weight)
        y[torch.arange(2)] = model.layers[1](x[:2])
        return y

    plain, x = Using(use, nn.LayerNorm(4), nn.Linear(4, 4)), torch.randn(4, 4)
    model = hsdp(copy.deepcopy(plain), units=[], param_dtype=BF16)
    model.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(model(x), plain(x), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("recompute", ["off", "full", "selective", "compiled"])
@on_ranks(2)
def test_an_input_is_exact_until_it_meets_a_weight(recompute):
    class Timed(Layer):
        def forward(self, x, time):
            return super().forward(x + time.sin())

    plain = Net(Timed, each(lambda layer, x: layer(x, torch.tensor(650.3))))
    model = copy.deepcopy(plain)
    for layer in model.layers if recompute == "compiled" else ():
        layer.compile(backend="aot_eager")
    hsdp(model, param_dtype=BF16, activation_checkpoint="off" if recompute == "compiled" else recompute)
    for net in (plain, model):
        loss_of(net(data(0).to(BF16) if net is model else data(0))).backward()
    Trainer().average(plain)
    torch.testing.assert_close(gradients(model), gradients(plain), atol=0.03, rtol=0.03)


@pytest.mark.parametrize("through", ["weight", "data", "assignment"])
@on_ranks(2)
def test_a_moving_average_in_forward_is_refused_in_bf16_and_exact_once_kept_in_fp32(through):
    @torch.no_grad()
    def update(model, x):
        if through == "assignment":
            model.weight.data = model.weight.data * 0.999
        else:
            (model.weight.data if through == "data" else model.weight).mul_(0.999)
        return model.layers[0](x) @ model.weight

    plain, x = Using(update, nn.Linear(4, 4)), torch.ones(4, dtype=BF16)
    refused, kept = copy.deepcopy(plain), copy.deepcopy(plain)
    with pytest.raises(HSDPError, match=r"wrote 'weight'.*_keep_in_fp32_modules_strict"):
        hsdp(refused, param_dtype=BF16)(x)
    assert torch.equal(full(refused.weight), plain.weight)
    kept._keep_in_fp32_modules_strict = ["^weight"]
    hsdp(kept, param_dtype=BF16)
    for _ in range(5):
        kept(x), plain(x.float())
    assert torch.equal(full(kept.weight), plain.weight)


@pytest.mark.parametrize(("dtype", "in_fp32"), [(BF16, {"first"}), (torch.float16, {"first", "last"})])
@on_ranks(1)
def test_weights_that_a_model_keeps_in_fp32_compute_in_fp32(dtype, in_fp32):
    class AsInTransformers(Net):
        _keep_in_fp32_modules, _keep_in_fp32_modules_strict = ("last",), ("first",)

    class AsInDiffusers(Net):
        _keep_in_fp32_modules = ("last", "fir")

    def names_in_fp32(model):
        seen = set()
        for name in ("first", "last", "layers.0.expand"):
            hook = lambda module, _, name=name: seen.update([name] * (module.weight.itemsize == 4))  # noqa: E731
            model.get_submodule(name).register_forward_pre_hook(hook)
        hsdp(model, param_dtype=dtype)(data(0))
        return seen

    assert (names_in_fp32(AsInTransformers()), names_in_fp32(AsInDiffusers())) == (in_fp32, {"last"})


@pytest.mark.parametrize("level", [2, 3])
@on_ranks(2)
def test_repeated_calls_are_summed_in_fp32(level, collectives):
    model = hsdp(
        Using(lambda m, x: sum(m.layers[0](row) for row in x), nn.Linear(4, 4)),
        None,
        level,
        units=nn.Linear,
        param_dtype=BF16,
    )
    x = torch.ones(301, 4, dtype=BF16)  # bf16 cannot count past 256
    x[-1] = 0
    model(x).sum().backward()
    assert torch.equal(full(model.layers[0].weight.grad), torch.full((4, 4), 300.0))
