"""The swap pipeline on the strict stand-in, where a copy takes effect only once it is waited for."""

import copy
import gc

import pytest
import torch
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
    train_both,
    unchecked_bytes,
    watch_step,
)
from strict_device import DeviceError, strict_device
from torch import nn

from hsdp_runtime import HSDPError
from hsdp_runtime.recompute import apply_activation_checkpointing, checkpoint_wrapper, layer_stats

INPUTS = Config("full", swap_inputs=True)
PRODUCTS = Config("selective", op_policy=swap_products)
BOTH = Config("selective", op_policy=swap_products, swap_inputs=True)


@pytest.mark.parametrize(("name", "config"), [("decoder", INPUTS), ("decoder", PRODUCTS), ("t5", BOTH)])
def test_gradients_survive_the_round_trip(name, config):
    model, plain = pair(MODELS[name](), config)
    with strict_device() as device:
        loss = loss_of(model)
        loss.backward(retain_graph=True)
        loss.backward()
    (2 * loss_of(plain)).backward()
    assert_same_gradients(model, plain)
    sent = sum(entry.nbytes for entry in device.trace if entry.kind == "to_host")
    assert sent == sum(layer.swapped_bytes for layer in layer_stats(model).values()) > 0
    assert {entry.stream for entry in device.trace if entry.action == "copy"} == {"transfer"}
    assert not any(entry.action == "synchronize" for entry in device.trace)


def wrapped_one_by_one(model):
    for layer in model.layers:
        checkpoint_wrapper(layer, swap_inputs=True)


@pytest.mark.parametrize(
    "wrap", [lambda model: apply_activation_checkpointing(model, INPUTS), wrapped_one_by_one]
)
def test_copies_run_one_layer_behind_forward_and_ahead_of_backward(wrap):
    model = Decoder(3)
    wrap(model)
    with strict_device() as device:
        for index, layer in enumerate(model.layers):
            layer.attn.register_forward_pre_hook(lambda *_, index=index: device.mark(f"run{index}"))
        loss_of(model).backward()
        device.trace.clear()
        loss_of(model).backward()
    steps = [
        entry.label or (entry.kind if entry.action == "copy" else "wait")
        for entry in device.trace
        if entry.action in ("copy", "mark") or entry.stream == "compute"
    ]
    # Compute waits for a copy only after the layer that hides it. The last layer's input never has to return.
    forward = "run0 to_host run1 to_host wait run2 to_host wait"
    assert " ".join(steps) == f"{forward} to_device run2 wait to_device wait run1 wait run0"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_every_wait_is_needed():
    model, plain = pair(Decoder(3), BOTH)
    loss_of(plain).backward()

    def step(skip_wait):
        fresh = copy.deepcopy(model)
        with strict_device(skip_wait) as device:
            loss_of(fresh).backward()
        assert_same_gradients(fresh, plain)
        return device.waits

    for wait in range(step(None)):
        with pytest.raises((DeviceError, AssertionError)):
            step(wait)
    gc.collect()  # the broken runs' last complaints


def test_swapped_tensors_leave_the_device():
    with strict_device():
        kept, _ = watch_step(apply_activation_checkpointing(Decoder(8), "full"))
        model = apply_activation_checkpointing(Decoder(8), INPUTS)
        swapped, _ = watch_step(model)
    assert kept - swapped == 7 * 2 * 8 * 16 * 4 and held(model) == 0


def test_host_buffers_are_reused_across_steps_and_lengths():
    model = apply_activation_checkpointing(Decoder(2), INPUTS)
    with strict_device() as device:
        loss_of(model)  # a graph that is dropped while its last copy is under way
        pooled = device.host_bytes
        for length in (8, 7, 5):
            loss_of(model, length).backward()
        assert device.host_bytes == pooled == 2 * 2 * 8 * 16 * 4
        assert device.device_bytes == 0


def test_what_layers_share_is_sent_once():
    model = apply_activation_checkpointing(MODELS["llama"](num_hidden_layers=3), INPUTS)
    loss_of(model).backward()
    first, *rest = [layer.swapped_bytes for layer in layer_stats(model).values()]
    assert first > rest[0] == rest[1] == 2 * 8 * 16 * 4


def test_strides_come_back():
    class Layer(nn.Linear):
        def forward(self, x):
            strides.append(x.stride())
            return super().forward(x).sin()

    whole = torch.randn(4, 8)
    for x in (whole[:, :4].t(), whole[1:, 2::2][:, :1].expand(3, 4), whole[:, 1::2], whole[:0, :4]):
        strides = []
        layer = checkpoint_wrapper(Layer(4, 4), swap_inputs=True)
        with strict_device():
            layer(x).sum().backward()
        assert strides == [x.stride()] * 2
        torch.testing.assert_close(layer.bias.grad, (x @ layer.weight.T + layer.bias).cos().sum(0))


def test_an_input_edited_while_it_is_sent_is_refused(mocker):
    layers = apply_activation_checkpointing(Decoder(2), INPUTS).layers
    mocker.patch("hsdp_runtime.comm.accelerator.for_device").return_value.configure_mock(
        empty=lambda size, dtype: torch.empty(size), host_empty=lambda size, dtype: torch.empty(size)
    )
    x = torch.randn(2, 8, 16)
    hidden = layers[0](x)
    x.add_(1)
    with pytest.raises(HSDPError, match="modified by an inplace"):
        layers[1](hidden).sum().backward()


def test_swapped_inputs_do_not_count_against_a_budget():
    model = Decoder()
    for budget in (1, unchecked_bytes(model) // 2):
        config = Config("auto", swap_inputs=True, memory_budget=budget)
        checked, plain = pair(copy.deepcopy(model), config)
        with strict_device(watch_compute=False):
            train_both(checked, plain, steps=3)
        assert held(checked) <= budget and (set(choices(checked)) == {"full"}) == (budget == 1)
