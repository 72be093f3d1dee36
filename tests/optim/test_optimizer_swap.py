"""State swap and offload, mostly on the virtual NPU."""

import copy
import io
import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from optim_support import assert_same_weights, backward, batch, local, local_state, pair, train
from ranks import on_ranks, rank_device, run_ranks
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from training import EXACT, full
from virtual_npu.timeline import pinned_bytes, watch
from virtual_npu.watching import Race

from hsdp_runtime import HSDPError, OptimizerSwapConfig, build_optimizer, clip_grad_norm_, load, save

SIZES = [64, 48, 32, 32, 16, 48, 24, 24]
PARTITION_BYTES = 2 * 4 * sum(SIZES) // 4  # they split into four equal parts but for 8 elements
LARGEST = PARTITION_BYTES + 2 * 4 * 8
on_npu = on_ranks(1, device="npu")


def swapping(times=4, **options):
    return OptimizerSwapConfig(True, times, **{"min_numel": 8, **options})


def parameters(sizes=(*SIZES, 4)):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(size).to(rank_device())) for size in sizes]


def step(optimizer, number, skip=()):
    for index, param in enumerate(optimizer.param_groups[0]["params"]):
        param.grad = None if index in skip else (param.detach() + number).cos()
    optimizer.step()


def outcome(optimizer):
    state = {key: value.cpu() for key, value in local_state(optimizer).items()}
    return state, [param.detach() for param in optimizer.param_groups[0]["params"]]


def on_host(tensor):
    return local(tensor).is_cpu


def bytes_on_device(tensors):
    return sum(tensor.nbytes for tensor in tensors if tensor is not None and not on_host(tensor))


def spare_bytes(optimizer):
    """Live device memory that is neither a parameter, nor its gradient, nor a step count."""
    params = optimizer.param_groups[0]["params"]
    counts = [state["step"] for state in optimizer.state.values()]
    return torch.npu.memory_allocated() - bytes_on_device([*params, *(p.grad for p in params), *counts])


def run(swap, steps=4):
    optimizer = build_optimizer(parameters(), optim.AdamW, swap=swap)
    for number in range(steps):
        step(optimizer, number, skip={0: (0, 3), 2: (1,)}.get(number, ()))
    return optimizer


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("times", [1, 2, 4, 100])
@on_npu
def test_results_are_equal_bit_for_bit(times, packed):
    optimizer = run(swapping(times, packed_swap=packed))
    assert 2 * 4 * sum(SIZES) <= pinned_bytes() < 2 * (2 * 4 * sum(SIZES))  # in blocks of a power of two
    assert spare_bytes(optimizer) == 2 * 4 * 4
    for param, state in optimizer.state.items():
        assert on_host(state["exp_avg"]) == (param.numel() >= 8)
    torch.testing.assert_close(outcome(optimizer), outcome(run(None)), **EXACT)


@on_npu
def test_little_pinned_memory_is_lost_to_rounding():
    sizes = [4400] * 16  # each partition is just over a power of two
    optimizer = build_optimizer(parameters(sizes), optim.AdamW, swap=swapping(16))
    step(optimizer, 0)
    storages = [state["exp_avg"].untyped_storage() for state in optimizer.state.values()]
    blocks = {storage.data_ptr(): 2 ** (storage.nbytes() - 1).bit_length() for storage in storages}
    assert 2 * 4 * sum(sizes) <= sum(blocks.values()) < 1.2 * (2 * 4 * sum(sizes))


@on_npu
def test_swapped_state_of_two_dtypes_can_be_pickled():
    params = [nn.Parameter(param.detach().bfloat16()) for param in parameters([256])] + parameters([512, 128])
    optimizer = build_optimizer(params, optim.AdamW, swap=swapping())
    step(optimizer, 0)
    saved = optimizer.state_dict()["state"]
    torch.save(saved, file := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), saved, **EXACT)


@pytest.mark.parametrize("packed", [True, False])
@on_npu
def test_at_most_two_partitions_are_on_the_device(packed):
    # The fused kernel makes no temporaries, so all that a step allocates is state.
    optimizer = build_optimizer(parameters(SIZES), optim.AdamW, swap=swapping(packed_swap=packed), fused=True)
    peaks = []
    optimizer.register_step_pre_hook(lambda *_: torch.npu.reset_peak_memory_stats())
    for number, skip in enumerate([(0, 3), (), ()]):
        step(optimizer, number, skip)
        assert spare_bytes(optimizer) == 0
        peaks.append(torch.npu.max_memory_allocated() - torch.npu.memory_allocated())
    assert LARGEST < max(peaks) <= 2 * LARGEST


@pytest.mark.parametrize("packed", [True, False])
@on_npu
def test_loading_puts_no_swapped_state_on_the_device(packed):
    saved = copy.deepcopy(run(None).state_dict())
    loaded = build_optimizer(parameters(), optim.AdamW, swap=swapping(packed_swap=packed))
    for state_dict in (lambda: saved, loaded.state_dict):
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        loaded.load_state_dict(state_dict())
        # Only the step counts and the moments of the one small parameter belong there.
        assert torch.npu.max_memory_allocated() - before <= 4 * (len(SIZES) + 1) + 2 * 4 * 4
        states = loaded.state_dict()["state"]
        assert all(on_host(states[index]["exp_avg_sq"]) for index in range(len(SIZES)))
        torch.testing.assert_close(states, saved["state"], check_device=False, **EXACT)


@pytest.mark.parametrize(("packed", "transfers"), [(True, 4), (False, 16)])
@on_npu
def test_each_partition_is_fetched_one_ahead(packed, transfers):
    optimizer = run(swapping(packed_swap=packed), steps=2)
    with watch() as device:
        step(optimizer, 2)
    copies = [entry for entry in device.trace if entry.action == "copy"]
    assert {entry.stream for entry in copies} == {"side"}
    for kind in ("to_device", "to_host"):
        sizes = [entry.nbytes for entry in copies if entry.kind == kind]
        assert len(sizes) == transfers and sum(sizes) == 2 * 4 * sum(SIZES)
    if packed:
        assert "".join(entry.kind[3] for entry in copies) == "ddhdhdhh"


@on_npu
def test_every_wait_is_needed():
    def attempt(skip_wait):
        optimizer = run(swapping(1), steps=3)
        with watch(skip_wait) as device:
            step(optimizer, 3)
            torch.testing.assert_close(outcome(optimizer), expected, **EXACT)
        return len(device.waits)

    expected = outcome(run(None))
    for wait in range(attempt(None)):
        with pytest.raises((AssertionError, Race)):
            attempt(wait)


@on_npu
def test_only_the_named_state_is_swapped():
    optimizer = run(swapping(state_keys=["exp_avg_sq"]))
    state = optimizer.state[optimizer.param_groups[0]["params"][0]]
    assert on_host(state["exp_avg_sq"]) and not on_host(state["exp_avg"])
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


@on_ranks(2, device="npu")
def test_swap_of_a_sharded_model():
    plain, model = pair()
    train(plain, optim.AdamW(plain.parameters()), range(3))
    optimizer = build_optimizer(model, optim.AdamW, swap=swapping())
    train(model, optimizer, range(3))
    assert on_host(optimizer.state[model.first.weight]["exp_avg"])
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
        options = {"mesh": init_device_mesh("npu", shape), "shard_level": level, "cpu_offload": True}
        (plain, model), (_, resumed) = pair(**options), pair(**options)
        optimizer, fresh = (build_optimizer(each, optim.AdamW, swap=swap) for each in (model, resumed))
        norms = fit(model, optimizer, clip_grad_norm_, model.no_sync)
        assert on_host(model.first.weight) and on_host(model.first.weight.grad)
        save(tmp_path, model, optimizer)
        load(tmp_path, resumed, fresh)
        expected = fit(plain, optim.AdamW(plain.parameters()), nn.utils.clip_grad_norm_, nullcontext)
        torch.testing.assert_close(norms, expected)
        assert_same_weights(resumed, plain)
        torch.testing.assert_close(local_state(fresh), local_state(optimizer), **EXACT)

    run_ranks(check, math.prod(shape), device="npu")


@on_ranks(2, device="npu")
def test_an_offloaded_update_moves_nothing_to_the_device():
    with watch() as device:
        _, model = pair(cpu_offload=True)
        optimizer = build_optimizer(model, optim.AdamW, swap=swapping())
        train(model, optimizer, [0])
        backward(model, 1)
        before = local(model.first.weight).clone()
        device.trace.clear()
        optimizer.step()
        assert not device.trace and not torch.equal(local(model.first.weight), before)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_an_offloaded_overflow_reaches_the_other_ranks(device):
    def check():
        _, model = pair(cpu_offload=True, param_dtype=torch.float16)
        optimizer, scaler = build_optimizer(model, optim.AdamW), torch.amp.GradScaler(device, init_scale=8.0)
        scaler.scale(model(batch(0))).backward()
        if dist.get_rank() == 1:
            local(model.first.bias.grad).fill_(torch.nan)
        with watch() as watched:
            scaler.step(optimizer)
        assert not optimizer.state
        return [entry.kind for entry in watched.trace if entry.action == "issue"]

    assert run_ranks(check, device=device) == [["all_reduce"] if device == "npu" else []] * 2


@on_ranks(2, device="npu")
def test_any_optimizer_steps_offloaded_shards_on_a_device_only_group():
    class Normalised(optim.SGD):
        def step(self):
            for param in self.param_groups[0]["params"]:
                if param.grad is not None:
                    param.grad.div_(param.grad.norm() + 1)
            super().step()

    plain, model = pair(cpu_offload=True)
    train(plain, Normalised(plain.parameters(), 0.1), range(2))
    train(model, build_optimizer(model, Normalised, lr=0.1), range(2))
    assert_same_weights(model, plain)


@pytest.mark.parametrize("device", ["cpu", pytest.param("npu", marks=pytest.mark.slow)])
def test_swap_and_main_parameters_are_sharded_over_replicas(device, tmp_path):
    def make(**options):
        _, model = pair(torch.bfloat16, mesh=init_device_mesh(device, (2, 2)), **options)
        swap = swapping() if options else None
        return model, build_optimizer(model, optim.AdamW, lr=0.01, fp32_main_params=True, swap=swap)

    def whole_state(optimizer):
        states = optimizer.state_dict()["state"]
        return {(index, key): full(value) for index in states for key, value in states[index].items()}

    def check():
        usual, spread, resumed = make(), make(shard_over_replicas=True), make(shard_over_replicas=True)
        train(*usual)
        train(*spread, range(3))
        save(tmp_path, *spread)
        load(tmp_path, *resumed)
        train(*resumed, range(3, 5))
        model, optimizer = resumed
        assert_same_weights(model, usual[0])
        torch.testing.assert_close(whole_state(optimizer), whole_state(usual[1]))
        weight = model.first.weight
        moment = optimizer.state[weight]["exp_avg"]
        assert on_host(moment) or local(moment).numel() < 8
        return len(local(moment)), len(local(weight.main_param))

    assert sorted(run_ranks(check, 4, device=device)) == [(1, 1), (2, 2), (2, 2), (2, 2)]
