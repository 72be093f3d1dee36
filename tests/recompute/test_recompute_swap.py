"""The swap pipeline on the virtual NPU, where a missing wait raises."""

import copy

import pytest
import torch
from ranks import on_ranks
from recompute_models import (
    MODELS,
    Config,
    Decoder,
    assert_same_gradients,
    choices,
    held,
    loss_of,
    pair,
    swap_products,
    tokens,
    train_both,
    unchecked_bytes,
)
from torch import nn
from virtual_npu.timeline import pinned_bytes, watch
from virtual_npu.watching import Race

import hsdp_runtime
from hsdp_runtime.recompute import apply_activation_checkpointing, checkpoint_wrapper, layer_stats

INPUTS = Config("full", swap_inputs=True)
PRODUCTS = Config("selective", op_policy=swap_products)
BOTH = Config("selective", op_policy=swap_products, swap_inputs=True)
on_npu = on_ranks(1, device="npu")


@pytest.mark.parametrize(("name", "config"), [("decoder", INPUTS), ("decoder", PRODUCTS), ("t5", BOTH)])
@on_npu
def test_gradients_survive_the_round_trip(name, config):
    model, plain = pair(MODELS[name]().npu(), config)
    with watch() as device:
        loss = loss_of(model)
        loss.backward(retain_graph=True)
        loss.backward()
    (2 * loss_of(plain)).backward()
    assert_same_gradients(model, plain)
    copies = [entry for entry in device.trace if entry.action == "copy" and entry.stream == "side"]
    sent = sum(entry.nbytes for entry in copies if entry.kind == "to_host")
    assert sent == sum(layer.swapped_bytes for layer in layer_stats(model).values()) > 0
    # The model's own code sends its batch and may read values. The library makes the host wait for nothing.
    assert not any(wait.label.startswith(hsdp_runtime.__path__[0]) for wait in device.host_waits)


def wrapped_one_by_one(model):
    for layer in model.layers:
        checkpoint_wrapper(layer, swap_inputs=True)


@pytest.mark.parametrize(
    "wrap", [lambda model: apply_activation_checkpointing(model, INPUTS), wrapped_one_by_one]
)
@on_npu
def test_copies_run_one_layer_behind_forward_and_ahead_of_backward(wrap):
    model = Decoder(3).npu()
    wrap(model)
    with watch() as device:
        for index, layer in enumerate(model.layers):
            layer.attn.register_forward_pre_hook(lambda *_, index=index: device.mark(f"run{index}"))
        ids = tokens()
        model(ids).backward()
        device.trace.clear()
        model(ids).backward()
    steps = [
        entry.label or (entry.kind if entry.action == "copy" else "wait")
        for entry in device.trace
        if entry.action in ("copy", "mark") or entry.stream == "compute"
    ]
    # Compute waits for a copy only after the layer that hides it. The last layer's input never has to return.
    forward = "run0 to_host run1 to_host wait run2 to_host wait"
    assert " ".join(steps) == f"{forward} to_device run2 wait to_device wait run1 wait run0"


@on_npu
def test_every_wait_is_needed():
    model, plain = pair(Decoder(3).npu(), BOTH)
    loss_of(plain).backward()

    def step(skip_wait):
        fresh = copy.deepcopy(model)
        with watch(skip_wait) as device:
            loss_of(fresh).backward()
        assert_same_gradients(fresh, plain)
        return len(device.waits)

    for wait in range(step(None)):
        with pytest.raises(Race):
            step(wait)


@on_npu
def test_swapped_tensors_leave_the_device():
    def alive_after_forward(model):
        before, loss = torch.npu.memory_allocated(), loss_of(model)
        alive = torch.npu.memory_allocated() - before
        loss.backward()
        return alive

    # It stays alive, or the garbage collector might free it while the next model is measured.
    unswapped = apply_activation_checkpointing(Decoder(8).npu(), "full")
    kept = alive_after_forward(unswapped)
    model = apply_activation_checkpointing(Decoder(8).npu(), INPUTS)
    swapped = alive_after_forward(model)
    assert kept - swapped == 7 * 2 * 8 * 16 * 4 and held(model) == 0


@on_npu
def test_host_buffers_are_reused_across_steps_and_lengths():
    model = apply_activation_checkpointing(Decoder(2).npu(), INPUTS)
    weights = torch.npu.memory_allocated()
    loss_of(model)  # a graph that is dropped while its last copy is under way
    pooled = pinned_bytes()
    for length in (8, 7, 5):
        loss_of(model, length).backward()
    assert pinned_bytes() == pooled == 2 * 2 * 8 * 16 * 4
    model.zero_grad()
    assert torch.npu.memory_allocated() == weights


@on_npu
def test_what_layers_share_is_sent_once():
    model = apply_activation_checkpointing(MODELS["llama"](num_hidden_layers=3).npu(), INPUTS)
    loss_of(model).backward()
    first, *rest = [layer.swapped_bytes for layer in layer_stats(model).values()]
    assert first > rest[0] == rest[1] == 2 * 8 * 16 * 4


@on_npu
def test_strides_come_back():
    class Layer(nn.Linear):
        def forward(self, x):
            assert x.stride() == self.strides
            return super().forward(x).sin()

    whole = torch.randn(4, 8, device="npu")
    for x in (whole[:, :4].t(), whole[1:, 2::2][:, :1].expand(3, 4), whole[:, 1::2], whole[:0, :4]):
        layer = checkpoint_wrapper(Layer(4, 4).npu(), swap_inputs=True)
        layer.strides = x.stride()
        layer(x).sum().backward()
        assert layer_stats(layer)[""].recomputes == 1
        torch.testing.assert_close(layer.bias.grad, (x @ layer.weight.T + layer.bias).cos().sum(0))


@on_npu
def test_an_input_may_be_edited_while_its_copy_is_sent():
    model, plain = pair(Decoder(2).npu(), INPUTS)
    for each in (model, plain):
        torch.manual_seed(0)
        x = torch.randn(2, 8, 16, device="npu")
        hidden = each.layers[0](x)
        if each is model:
            x.add_(1)
        each.layers[1](hidden).sum().backward()
    assert_same_gradients(model, plain)


@on_npu
def test_swapped_inputs_do_not_count_against_a_budget():
    model = Decoder().npu()
    for budget in (1, unchecked_bytes(model) // 2):
        config = Config("auto", swap_inputs=True, memory_budget=budget)
        checked, plain = pair(copy.deepcopy(model), config)
        train_both(checked, plain, steps=3)
        assert held(checked) <= budget and (set(choices(checked)) == {"full"}) == (budget == 1)
