"""Every mode gives the plain model's gradients, and leaves an ordinary module."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from ranks import run_ranks
from recompute_models import (
    MODELS,
    MODES,
    Block,
    Config,
    Decoder,
    assert_same_gradients,
    config_for,
    held,
    loss_of,
    pair,
    recomputes,
    train_both,
    watch_step,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from hsdp_runtime import HSDPError
from hsdp_runtime.recompute import apply_activation_checkpointing, checkpoint_wrapper, layer_stats

every_mode = pytest.mark.parametrize("mode", MODES)


def prepared(mode, model=None):
    model = model or Decoder()
    return pair(model, config_for(mode, model))


@every_mode
@pytest.mark.parametrize("name", MODELS)
def test_gradients_and_names_match_the_plain_model(name, mode):
    model, plain = prepared(mode, MODELS[name]())
    train_both(model, plain)
    assert list(model.state_dict()) == list(plain.state_dict())
    assert len(recomputes(model)) >= 2 and all(recomputes(model))


@pytest.mark.parametrize("off", ["off", None, Config()])
def test_off_changes_nothing(off):
    model = MODELS["llama"]()
    before = [dict(vars(module)) for module in model.modules()]
    assert apply_activation_checkpointing(model, off) is model
    assert [vars(module) for module in model.modules()] == before
    assert model.config.use_cache and layer_stats(model) == {}


def test_modes_trade_memory_for_matrix_products():
    figures = {}
    for mode in ("off", "selective", "full"):
        alive, backward = watch_step(apply_activation_checkpointing(Decoder(), mode))
        figures[mode] = alive, backward.products
    assert figures["off"][0] > figures["selective"][0] > figures["full"][0]
    # Of a block's four products the replay never needs the last, and "selective" saved two.
    assert [products - figures["off"][1] for _, products in figures.values()] == [0, 4, 12]


@pytest.mark.parametrize("config", ["full", "selective", Config("full", layers=2)])
def test_held_bytes_are_the_memory_that_is_alive(config):
    model = apply_activation_checkpointing(Decoder(), config)
    alive, _ = watch_step(model)
    assert alive - held(model) == 2 * 8 * (8 + 4) + 4  # the tokens, the input of sin, and the loss


@every_mode
def test_frozen_inputs_and_frozen_layers(mode):
    model = Decoder()
    for frozen in (model.embed, model.layers[0], model.layers[2]):
        frozen.requires_grad_(False)
    model, plain = prepared(mode, model)
    train_both(model, plain)
    assert layer_stats(model)["layers.0"].held_bytes == 0 == recomputes(model)[0]


@every_mode
@pytest.mark.filterwarnings("ignore:This batch does not fit")
def test_live_graphs_retained_graphs_and_autocast(mode):
    model, plain = prepared(mode)
    for each in (model, plain, model, plain):
        with torch.autocast("cpu", torch.bfloat16):
            first, second = loss_of(each, seed=1), loss_of(each, seed=2)
        first.backward(retain_graph=True)
        second.backward()
        first.backward()
    assert_same_gradients(model, plain)


@every_mode
def test_second_derivatives(mode):
    def block():
        return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16), nn.Tanh())

    model, plain = prepared(mode, Decoder(3, block))
    for each in (model, plain, model, plain):
        (gradient,) = torch.autograd.grad(loss_of(each), each.embed.weight, create_graph=True)
        gradient.square().sum().backward()
    assert_same_gradients(model, plain)


@every_mode
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_layer_that_runs_a_backward_of_its_own(mode, create_graph):
    class Descending(nn.Linear):
        def forward(self, x):
            energy = super().forward(x).sin().sum()
            (slope,) = torch.autograd.grad(energy, x, create_graph=create_graph)
            return super().forward(super().forward(x - slope).tanh()).tanh()

    train_both(*prepared(mode, Decoder(3, lambda: Descending(16, 16))), steps=3)


@every_mode
@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint_of_the_user(mode, reentrant):
    class Outer(Decoder):
        def forward(self, ids):
            x = self.layers[0](self.embed(ids))
            return checkpoint(nn.Sequential(*self.layers[1:]), x, use_reentrant=reentrant).square().mean()

    train_both(*pair(Outer(), config_for(mode, Decoder())), steps=3)


@every_mode
def test_copies_run_their_own_weights(mode):
    model, plain = prepared(mode)
    train_both(model, plain)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for weight in model.parameters():
        weight.data.zero_()
    for twin in copies:
        train_both(twin, plain)
        assert sum(recomputes(twin)) > sum(recomputes(model))


@every_mode
def test_activations_go_with_backward_and_weights_with_the_model(mode):
    model, _ = prepared(mode)
    inputs = []
    model.layers[1].register_forward_pre_hook(
        lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
    )
    gc.disable()
    try:
        loss = loss_of(model)
        loss.backward()
        loss_of(model)
        assert [reference() for reference in inputs] == [None, None]
    finally:
        gc.enable()
    weight = weakref.ref(model.layers[0].attn.qkv.weight)
    del model, loss
    gc.collect()
    assert weight() is None


@every_mode
def test_training_goes_on_after_errors_and_inference(mode):
    model, plain = prepared(mode)
    for failing_call in (1, 2):  # in forward, then in the replay
        calls = iter(range(failing_call - 1, -1, -1))
        hook = model.layers[2].attn.register_forward_pre_hook(
            lambda *_, calls=calls: 1 / next(calls) and None
        )
        with pytest.raises(ZeroDivisionError):
            loss_of(model).backward()
        hook.remove()
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert loss_of(model) == loss_of(plain)
    train_both(model, plain)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))
        self.norm = nn.BatchNorm1d(8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return self.norm(self.fc(x.mul_(0.5))).sin() * self.calls + x


@every_mode
def test_a_layer_that_edits_its_input_and_buffers(mode):
    model, plain = prepared(mode, Decoder(3, Stateful))
    train_both(model, plain, steps=3)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_arguments_keep_their_identity_and_containers():
    class Layer(nn.Linear):
        def forward(self, query, *, key, notes, scale):
            notes["seen"].append(scale)
            return super().forward(query).sin() * scale.item() if query is key else query

    layer, x, notes = checkpoint_wrapper(Layer(4, 4)), torch.randn(4), {"seen": []}
    with torch.inference_mode():
        scale = torch.ones(())
    layer(x, key=x, notes=notes, scale=scale).sum().backward()
    assert len(notes["seen"]) == 1
    torch.testing.assert_close(layer.bias.grad, (layer.weight @ x + layer.bias).cos())
    assert list(inspect.signature(layer.forward).parameters) == ["query", "key", "notes", "scale"]


def test_a_later_edit_of_a_tensor_that_a_measured_layer_needs_is_refused():
    layer = apply_activation_checkpointing(Decoder(2), Config("full", layers=[0])).layers[1]
    x = torch.randn(2, 8, 16)
    output = layer(x)
    x.add_(1)
    with pytest.raises(HSDPError, match=r"layers\.1 needs has been modified by an inplace"):
        output.sum().backward()


def test_wrapper_infers_the_mode_and_replaces_an_earlier_one():
    block, x = Block(), torch.randn(2, 8, 16)
    for options, choice in [({}, "full"), ({"op_policy": [torch.ops.aten.addmm]}, "selective")]:
        assert checkpoint_wrapper(block, **options) is block
        block(x).sum().backward()
        assert (layer_stats(block)[""].choice, recomputes(block)) == (choice, [1])


class Noting(Block):
    """Like Hugging Face's layers, it changes a Python object and edits a router's output in place."""

    def __init__(self):
        super().__init__(dropout=0)
        self.notes = {"ran": False}

    def forward(self, x):
        self.notes["ran"] = True
        best = x.topk(2).values
        best /= 16
        return super().forward(x) * best.sum(-1, keepdim=True)


def saved_elements(model):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        loss_of(model, length=64)
    return sum(sizes)


@pytest.mark.parametrize("mode", ["full", "selective"])
def test_compiled_blocks_share_one_graph_that_recomputes(mode):
    torch.compiler.reset()
    model, plain = prepared(mode, Decoder(3, Noting))
    backend = CompileCounterWithBackend("aot_eager")
    for layer in model.layers:
        layer.compile(backend=backend, fullgraph=True)
    train_both(model, plain, length=64)
    assert backend.frame_count == 1
    assert saved_elements(model) < saved_elements(plain) * 0.7


@pytest.mark.skipif(torch.__version__ < "2.10", reason="the compiler of torch 2.9 raises")
@pytest.mark.parametrize("mode", ["full", "selective"])
def test_compiled_submodules_are_not_compiled_again_for_the_replay(mode):
    torch.compiler.reset()
    model, plain = prepared(mode, Decoder(3, lambda: Block(dropout=0)))
    backend = CompileCounterWithBackend("aot_eager")
    for layer in model.layers:
        layer.attn.compile(backend=backend, fullgraph=True)
    train_both(model, plain, steps=3)
    assert backend.frame_count == 1 and all(recomputes(model))


@pytest.mark.skipif(torch.__version__ < "2.10", reason="the compiler of torch 2.9 raises")
@pytest.mark.parametrize("mode", ["swap", "auto"])
def test_blocks_that_measure_or_swap_are_compiled_inside_their_checkpoint(mode):
    torch.compiler.reset()
    model, plain = prepared(mode, Decoder(2, lambda: Block(dropout=0)))
    backend = CompileCounterWithBackend("eager")
    for layer in model.layers:
        layer.compile(backend=backend, fullgraph=True)
    train_both(model, plain, steps=3)
    assert backend.frame_count == 1 and all(recomputes(model))


@pytest.mark.slow
def test_saved_outputs_survive_inductors_reuse_of_their_memory():
    class Sorting(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(16, 16))

        def forward(self, x):
            return (x.topk(16).values * 2 + 1) @ self.weight  # computed in the memory of `values`

    def check():
        model, plain = prepared("selective", Decoder(1, lambda: nn.Sequential(Sorting(), nn.Tanh())))
        model.layers[0][0].compile(fullgraph=True)
        train_both(model, plain)

    run_ranks(check, 1, limit=600)  # Inductor starts threads, after which this process could not fork ranks
