"""State swap and offload on the strict stand-in for an asynchronous device."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from optim_support import EXACT, assert_same_weights, backward, batch, local, local_state, pair, train
from ranks import on_ranks, run_ranks
from strict_device import DeviceError, strict_device
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh

from hsdp_runtime import HSDPError, OptimizerSwapConfig, build_optimizer, clip_grad_norm_, load, save

SIZES = [64, 48, 32, 32, 16, 48, 24, 24]
PARTITION_BYTES = 2 * 4 * sum(SIZES) // 4  # they split into four equal parts but for 8 elements
LARGEST = PARTITION_BYTES + 2 * 4 * 8


def swapping(times=4, **options):
    return OptimizerSwapConfig(True, times, **{"min_numel": 8, **options})


def parameters(sizes=(*SIZES, 4)):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(size)) for size in sizes]


def step(optimizer, number, skip=()):
    for index, param in enumerate(optimizer.param_groups[0]["params"]):
        param.grad = None if index in skip else (param.detach() + number).cos()
    optimizer.step()


def outcome(optimizer):
    return local_state(optimizer), [param.detach() for param in optimizer.param_groups[0]["params"]]


def run(swap, steps=4):
    optimizer = build_optimizer(parameters(), optim.AdamW, swap=swap)
    for number in range(steps):
        step(optimizer, number, skip={0: (0, 3), 2: (1,)}.get(number, ()))
    return optimizer


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("times", [1, 2, 4, 100])
def test_results_are_equal_bit_for_bit(times, packed):
    expected = outcome(run(None))
    with strict_device() as device:
        optimizer = run(swapping(times, packed_swap=packed))
        torch.testing.assert_close(outcome(optimizer), expected, **EXACT)
        assert device.host_bytes == 2 * 4 * sum(SIZES) and device.device_bytes == 0
        for param, state in optimizer.state.items():
            assert device.is_host(state["exp_avg"]) == (param.numel() >= 8)


@pytest.mark.parametrize("packed", [True, False])
def test_at_most_two_partitions_are_on_the_device(packed, monkeypatch):
    saved = copy.deepcopy(run(None).state_dict())
    with strict_device() as device:
        # The state that the optimizer itself allocates has to count as well.
        monkeypatch.setattr(
            torch, "zeros_like", lambda like, **_: device.empty(like.numel(), like.dtype).zero_()
        )
        optimizer = build_optimizer(parameters(SIZES), optim.AdamW, swap=swapping(packed_swap=packed))
        for number, skip in enumerate([(0, 3), (), ()]):
            step(optimizer, number, skip)
            assert device.device_bytes == 0
        assert LARGEST < device.peak_device_bytes <= 2 * LARGEST

        device.reset_peak()
        loaded = build_optimizer(parameters(), optim.AdamW, swap=swapping(packed_swap=packed))
        for state_dict in (lambda: saved, loaded.state_dict):
            loaded.load_state_dict(state_dict())
            states = loaded.state_dict()["state"]
            assert all(device.is_host(states[index]["exp_avg_sq"]) for index in range(len(SIZES)))
            torch.testing.assert_close(states, saved["state"], **EXACT)
        assert device.peak_device_bytes == 0


@pytest.mark.parametrize(("packed", "transfers"), [(True, 4), (False, 16)])
def test_each_partition_is_fetched_one_ahead(packed, transfers):
    with strict_device() as device:
        optimizer = run(swapping(packed_swap=packed), steps=2)
        device.trace.clear()
        step(optimizer, 2)
    copies = [entry for entry in device.trace if entry.action == "copy"]
    assert {entry.stream for entry in copies} == {"transfer"}
    for kind in ("to_device", "to_host"):
        sizes = [entry.nbytes for entry in copies if entry.kind == kind]
        assert len(sizes) == transfers and sum(sizes) == 2 * 4 * sum(SIZES)
    if packed:
        assert "".join(entry.kind[3] for entry in copies) == "ddhdhdhh"


def test_the_stand_in_notices_missing_waits():
    def attempt(skip_wait):
        with strict_device(skip_wait) as device:
            torch.testing.assert_close(outcome(run(swapping(1), steps=2)), expected, **EXACT)
        return device.waits

    expected = outcome(run(None, steps=2))
    for wait in range(attempt(None)):
        with pytest.raises((AssertionError, DeviceError)):
            attempt(wait)


def test_only_the_named_state_is_swapped():
    with strict_device() as device:
        optimizer = run(swapping(state_keys=["exp_avg_sq"]))
        state = optimizer.state[optimizer.param_groups[0]["params"][0]]
        assert device.is_host(state["exp_avg_sq"]) and not device.is_host(state["exp_avg"])
        torch.testing.assert_close(outcome(optimizer), outcome(run(None)), **EXACT)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_mixed_dtypes_strides_added_groups_and_assigned_state(options):
    results = []
    for swap in (None, swapping(2), swapping(2, packed_swap=False)):
        odd = torch.arange(36.0).view(1, 4, 3, 3).contiguous(memory_format=torch.channels_last)
        params = [*parameters(), nn.Parameter(odd), nn.Parameter(torch.ones(9).bfloat16())]
        optimizer = build_optimizer(params[1:], optim.Adam, swap=swap, **options)
        for number in range(4):
            if number == 1:
                optimizer.add_param_group({"params": params[0], "amsgrad": True})
            if number == 2:
                optimizer.state[params[1]]["exp_avg"] = torch.ones(48)
                del optimizer.state[params[2]]
            params[0].grad = params[0].detach().sin()
            step(optimizer, number)
        results.append(outcome(optimizer))
        torch.testing.assert_close(results[-1], results[0], **EXACT)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: OptimizerSwapConfig(swap_times=0), "swap_times .* from 1"),
        (lambda: OptimizerSwapConfig(min_numel=-1), "min_numel .* from 0"),
        (lambda: OptimizerSwapConfig(enabled="no"), "enabled"),
        (
            lambda: OptimizerSwapConfig(state_keys=["expavg"]),
            "exp_avg, exp_avg_sq, max_exp_avg_sq, mom.*expavg",
        ),
        (lambda: OptimizerSwapConfig(state_keys="exp_avg"), "a list"),
        (lambda: run(swapping(state_keys=["max_exp_avg_sq"])), "lacks.*exp_avg, exp_avg_sq"),
        (lambda: run("yes"), "swap must be"),
        (lambda: build_optimizer(parameters(), optim.SGD, swap=True), "none of the state"),
        (lambda: build_optimizer(parameters([(2, 2)]), optim.Muon, swap=True), "Muon.*AdamW"),
    ],
)
def test_bad_swap_options_are_refused(make, complaint):
    with pytest.raises(HSDPError, match=complaint):
        make()


@on_ranks(2)
def test_swap_of_a_sharded_model():
    plain, _ = pair()
    train(plain, optim.AdamW(plain.parameters()), range(3))
    with strict_device(watch_compute=False) as device:
        _, model = pair()
        optimizer = build_optimizer(model, optim.AdamW, swap=swapping())
        train(model, optimizer, range(3))
        assert device.is_host(optimizer.state[model.first.weight]["exp_avg"])
    assert_same_weights(model, plain)


@pytest.mark.parametrize(
    ("shape", "level", "swap"), [((2,), 3, None), ((2,), 1, swapping()), ((2, 2), 2, None)]
)
def test_offload_trains_clips_and_saves_on_a_group_that_refuses_host_memory(shape, level, swap, tmp_path):
    def fit(model, optimizer, clip, no_sync):
        norms = []
        for number in (0, 2):
            optimizer.zero_grad()
            with no_sync():
                backward(model, number)
            backward(model, number + 1)
            norms.append(clip(model.parameters(), 0.05))
            optimizer.step()
        return norms

    def check():
        options = {"mesh": init_device_mesh("cpu", shape), "shard_level": level, "cpu_offload": True}
        with strict_device() as device:
            (plain, model), (_, resumed) = pair(**options), pair(**options)
            optimizer, fresh = (build_optimizer(each, optim.AdamW, swap=swap) for each in (model, resumed))
            norms = fit(model, optimizer, clip_grad_norm_, model.no_sync)
            assert device.is_host(model.first.weight) and device.is_host(model.first.weight.grad)
            save(tmp_path, model, optimizer)
            load(tmp_path, resumed, fresh)
        expected = fit(plain, optim.AdamW(plain.parameters()), nn.utils.clip_grad_norm_, nullcontext)
        torch.testing.assert_close(norms, expected)
        assert_same_weights(resumed, plain)
        torch.testing.assert_close(local_state(fresh), local_state(optimizer), **EXACT)

    run_ranks(check, math.prod(shape))


@on_ranks(2)
def test_an_offloaded_update_moves_nothing_to_the_device():
    with strict_device(watch_compute=False) as device:
        _, model = pair(cpu_offload=True)
        optimizer = build_optimizer(model, optim.AdamW, swap=swapping())
        train(model, optimizer, [0])
        backward(model, 1)
        before = local(model.first.weight).clone()
        device.trace.clear()
        optimizer.step()
        assert not device.trace and not torch.equal(local(model.first.weight), before)


@on_ranks(2)
def test_an_offloaded_overflow_reaches_the_other_ranks():
    with strict_device(watch_compute=False) as device:
        _, model = pair(cpu_offload=True, param_dtype=torch.float16)
        optimizer, scaler = build_optimizer(model, optim.AdamW), torch.amp.GradScaler("cpu", init_scale=8.0)
        scaler.scale(model(batch(0))).backward()
        if dist.get_rank() == 1:
            local(model.first.bias.grad).fill_(torch.nan)
        device.trace.clear()
        scaler.step(optimizer)
        assert not optimizer.state and [entry.kind for entry in device.trace] == ["all_reduce"] * 2


@on_ranks(2)
def test_offload_refuses_dtensor_steps_on_a_device_only_group(monkeypatch):
    class Custom(optim.SGD):
        pass

    _, model = pair(cpu_offload=True)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "npu:hccl")
    with pytest.raises(HSDPError, match="cannot send host memory"):
        build_optimizer(model, Custom)
