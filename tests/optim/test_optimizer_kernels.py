"""The kernels that `build_optimizer` chooses on a device, on the virtual NPU."""

import copy

import pytest
import torch
import torch.distributed as dist
from optim_support import OddShapes, assert_same_weights, batch, local_state
from ranks import on_ranks, run_ranks
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode
from training import EXACT, full

from hsdp_runtime import HSDPError, OptimizerSwapConfig, build_optimizer, hsdp, load, save


class FusedUpdates(TorchDispatchMode):
    """Counts the tensors that fused kernels update, and refuses what an NPU's kernel lacks."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.__name__.startswith("_fused_"):
            place = args[0][0].device.type
            assert op is torch.ops.aten._fused_adamw_.default or place == "cpu"
            assert kwargs.get("grad_scale") is None and kwargs.get("found_inf") is None
            assert all(tensor.device.type == place and tensor.numel() for tensor in (*args[0], *args[5]))
            self.count += len(args[0])
        return op(*args, **kwargs)


def parameters(device="npu"):
    """Only the first two fit the fused kernel."""
    torch.manual_seed(0)
    values = [torch.randn(5, 3), torch.randn(()), torch.randn(0, 3), torch.randn(3, 5).t()]
    values += [torch.randn(4, dtype=dtype) for dtype in (torch.bfloat16, torch.complex64)]
    return [nn.Parameter(value.to(device)) for value in values]


def fused_in_step(optimizer, params, seed):
    """Step on seeded gradients. The second parameter has none in step 1, so its counter falls behind."""
    torch.manual_seed(seed)
    for index, param in enumerate(params):
        grad = torch.empty_like(param).copy_(torch.randn(param.shape, dtype=param.dtype, device="cpu"))
        param.grad = None if (index, seed) == (1, 1) else grad
    with FusedUpdates() as updates:
        optimizer.step()
    return updates.count


def assert_same_as_stock(optimizer, params, stock, expected):
    torch.testing.assert_close([param.detach().cpu() for param in params], expected)
    for param, twin in zip(params, expected, strict=True):
        # This compares the counters' devices too.
        torch.testing.assert_close(optimizer.state[param]["step"], stock.state[twin]["step"], **EXACT)


@on_ranks(1, device="npu")
def test_adamw_is_fused_where_the_kernel_fits_and_the_user_has_not_chosen():
    cases = [
        (optim.AdamW, {}, 2),
        (optim.AdamW, {"amsgrad": True, "maximize": True}, 2),
        (optim.AdamW, {"fused": False}, 0),
        (optim.AdamW, {"foreach": False}, 0),
        (optim.AdamW, {"foreach": True}, 0),
        (optim.AdamW, {"lr": torch.tensor(1e-3)}, 0),
        (optim.Adam, {}, 0),
    ]
    for optimizer_class, options, fused in cases:
        params, expected = parameters(), parameters("cpu")
        optimizer = build_optimizer(params, optimizer_class, **options)
        stock = optimizer_class(expected, **options)
        for seed in range(4):
            fused_in_step(stock, expected, seed)
            count = fused_in_step(optimizer, params, seed)
        assert count == fused, options
        assert_same_as_stock(optimizer, params, stock, expected)
        assert optimizer.state_dict()["param_groups"] == stock.state_dict()["param_groups"]


@on_ranks(1, device="npu")
def test_state_passes_between_the_kernels():
    params, expected = parameters(), parameters("cpu")
    stock, optimizer = optim.AdamW(expected), build_optimizer(params, optim.AdamW)
    counts = []
    for seed in range(6):
        if seed in (2, 3):  # to a stock optimizer, and back
            saved = copy.deepcopy(optimizer.state_dict())
            optimizer = optim.AdamW(params) if seed == 2 else build_optimizer(params, optim.AdamW)
            optimizer.load_state_dict(saved)
        optimizer.param_groups[0]["lr"] = torch.tensor(1e-3) if seed == 4 else 1e-3
        fused_in_step(stock, expected, seed)
        counts.append(fused_in_step(optimizer, params, seed))
        assert_same_as_stock(optimizer, params, stock, expected)
    assert counts == [2, 1, 0, 2, 0, 2]


def test_cpu_ranks_get_torchs_default_kernel():
    params, expected = parameters("cpu"), parameters("cpu")
    optimizer, stock = build_optimizer(params, optim.AdamW), optim.AdamW(expected)
    for seed in range(3):
        assert fused_in_step(optimizer, params, seed) == fused_in_step(stock, expected, seed) == 0
    torch.testing.assert_close(params, expected, **EXACT)


@on_ranks(1, device="npu")
def test_a_step_allocates_little_and_never_waits_for_the_device():
    from virtual_npu.timeline import state

    state.compute_up_to = 0
    params = [nn.Parameter(torch.empty(2**24, device="npu")) for _ in range(32)]
    for param in params:
        param.grad = torch.empty_like(param)
    for optimizer_class, share in ((optim.AdamW, 0.001), (optim.Adam, 0.2)):
        optimizer = build_optimizer(params, optimizer_class)
        optimizer.step()
        torch.npu.reset_peak_memory_stats()
        state.counts.clear()
        optimizer.step()
        assert not state.counts.get("host waits")
        temporaries = torch.npu.max_memory_allocated() - torch.npu.memory_allocated()
        assert temporaries < share * sum(param.nbytes for param in params)


def fused_updates_in_training(model, optimizer, steps, device="npu"):
    """On the host, this is the unsharded reference: it takes the batches of all ranks."""
    ranks = [None] if device == "npu" else range(dist.get_world_size())
    for step in steps:
        for rank in ranks:
            (model(batch(step, rank).to(device), use_spare=step == 2) / len(ranks)).backward()
        with FusedUpdates() as updates:
            optimizer.step()
        optimizer.zero_grad()
    return updates.count


def test_sharded_training_with_swap_offload_main_parameters_and_a_checkpoint(tmp_path):
    def build(dtype=torch.float32, cpu_offload=False, **options):
        torch.manual_seed(0)
        model = hsdp(OddShapes().to(dtype), cpu_offload=cpu_offload)
        return model, build_optimizer(model, optim.AdamW, **options)

    def check():
        torch.manual_seed(0)
        plain = OddShapes()
        fused_updates_in_training(plain, optim.AdamW(plain.parameters()), range(4), "cpu")
        for offload in (False, True):
            model, optimizer = build(cpu_offload=offload)
            assert fused_updates_in_training(model, optimizer, range(4))
            with model.unsharded():
                assert_same_weights(model, plain, check_device=False)

        for options in ({}, {"dtype": torch.bfloat16, "fp32_main_params": True}):
            model, optimizer = build(**options)
            fused_updates_in_training(model, optimizer, range(2))
            save(tmp_path, model, optimizer)
            assert fused_updates_in_training(model, optimizer, range(2, 4))
            for packed in (True, False):
                resumed, swapped = build(swap=OptimizerSwapConfig(True, 3, 0, packed_swap=packed), **options)
                load(tmp_path, resumed, swapped)
                assert fused_updates_in_training(resumed, swapped, range(2, 4))
                assert_same_weights(resumed, model, **EXACT)
                states = local_state(swapped), local_state(optimizer)
                torch.testing.assert_close(*states, check_device=False, **EXACT)

    run_ranks(check, 2, device="npu")


@on_ranks(2, device="npu")
def test_offloaded_shards_are_fused_where_that_gives_the_default_kernels_result():
    cases = [
        (optim.AdamW, {"amsgrad": True, "maximize": True}, torch.float32, True),
        (optim.Adam, {"weight_decay": 0.1}, torch.float32, True),
        (optim.Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True}, torch.float32, True),
        (optim.AdamW, {"fp32_main_params": True}, torch.bfloat16, True),
        (optim.AdamW, {}, torch.bfloat16, False),  # the fused kernel would round only once
        (optim.SGD, {"lr": 0.1, "momentum": 0.9}, torch.float32, False),
    ]
    for optimizer_class, options, dtype, is_fused in cases:
        results = []
        for choice in ({}, {"foreach": False}):
            torch.manual_seed(0)
            model = hsdp(OddShapes().to(dtype), cpu_offload=True)
            optimizer = build_optimizer(model, optimizer_class, **options, **choice)
            assert bool(fused_updates_in_training(model, optimizer, range(3))) == (is_fused and not choice)
            results.append((local_state(optimizer), [*map(full, model.parameters())]))
        torch.testing.assert_close(*results)


@on_ranks(2, device="npu")
def test_grad_scaler_unscales_and_skips_around_the_fused_kernel():
    plain = OddShapes()
    model = hsdp(copy.deepcopy(plain))
    optimizer, scaler = build_optimizer(model, optim.AdamW, eps=1e-3), torch.amp.GradScaler("npu")
    for step in range(3):
        scaler.scale(model(batch(step).to("npu"), use_spare=step == 2)).backward()
        if step == 1 and dist.get_rank() == 0:
            model.head.bias.grad.to_local().fill_(torch.inf)
        scaler.unscale_(optimizer)
        with FusedUpdates() as updates:
            scaler.step(optimizer)
        assert bool(updates.count) == (step != 1)
        scaler.update()
        optimizer.zero_grad()
    fused_updates_in_training(plain, optim.AdamW(plain.parameters(), eps=1e-3), (0, 2), "cpu")
    torch.testing.assert_close([full(param).cpu() for param in model.parameters()], list(plain.parameters()))


@on_ranks(2)
def test_the_fused_optimizers_of_torch_npu_are_refused_by_name():
    kind = type("Mine", (type("NpuFusedAdamW", (torch.optim.AdamW,), {}),), {})
    model = hsdp(nn.Linear(2, 2))
    with pytest.raises(HSDPError, match="Mine moves the storage"):
        build_optimizer(model, kind)
    with pytest.raises(HSDPError, match=r"Mine moves the storage.*torch\.optim\.AdamW"):
        kind(model.parameters()).step()
    kind(nn.Linear(2, 2).parameters()).step()  # an unsharded model may use one
