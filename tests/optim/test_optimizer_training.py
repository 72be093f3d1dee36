"""`build_optimizer` trains to the weights of unsharded training."""

import itertools

import pytest
import torch
import torch.distributed as dist
from optim_support import assert_same_weights, batch, local_state, pair, train
from ranks import on_ranks, run_ranks
from torch import optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from training import EXACT, full

from hsdp_runtime import OptimizerSwapConfig, build_optimizer
from hsdp_runtime.optim.elementwise import ELEMENTWISE

MAIN_CASES = {
    "AdamW": (optim.AdamW, {"lr": 1e-2}),
    "amsgrad": (optim.Adam, {"lr": 1e-2, "amsgrad": True}),
    "SGD": (optim.SGD, {"lr": 1e-2, "momentum": 0.9, "dampening": 0.1}),
    "Muon": (optim.Muon, {"lr": 1e-2}),
}
SWAPS = [OptimizerSwapConfig(True, 3, 0), OptimizerSwapConfig(True, 4, 20, packed_swap=False)]


def trained_by(optimizer_class, model):
    return [param for param in model.parameters() if param.dim() == 2 or optimizer_class is not optim.Muon]


def train_with_fp32_copies(model, optimizer_class, options):
    """Mixed precision written out by hand, with the ranks' gradients averaged in fp32."""
    params, world = trained_by(optimizer_class, model), dist.get_world_size()
    mains = [param.detach().float().clone() for param in params]
    optimizer = optimizer_class(mains, **options)
    for step in range(5):
        for rank in range(world):
            loss = model(batch(step, rank), use_spare=step in (2, 4))
            for main, grad in zip(mains, torch.autograd.grad(loss, params, allow_unused=True), strict=True):
                if grad is not None:
                    main.grad = grad.float() / world + (0 if main.grad is None else main.grad)
        optimizer.step()
        optimizer.zero_grad()
        for param, main in zip(params, mains, strict=True):
            param.data.copy_(main)
    return mains


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("name", MAIN_CASES)
def test_every_option_matches_unsharded_training(name, world):
    optimizer_class, options = MAIN_CASES[name]
    is_muon = optimizer_class is optim.Muon
    # Muon orthogonalises in bf16, which can magnify the last bit of a gradient.
    tolerance = {"rtol": 0, "atol": 5e-4 if is_muon else 1e-5}

    def check():
        for dtype, offload in itertools.product((torch.float32, torch.bfloat16), (False, True)):
            results = []
            for swap in [None] if is_muon or (offload and world == 3) else [None, *SWAPS]:
                plain, model = pair(dtype, cpu_offload=offload)
                params = trained_by(optimizer_class, model)
                optimizer = build_optimizer(
                    params, optimizer_class, fp32_main_params=dtype != torch.float32, swap=swap, **options
                )
                train(model, optimizer)
                results.append((local_state(optimizer), [full(param) for param in params]))
                torch.testing.assert_close(results[-1], results[0], **EXACT)
            expected = train_with_fp32_copies(plain, optimizer_class, options)
            mains = [full(getattr(param, "main_param", param)) for param in params]
            torch.testing.assert_close(mains, expected, **tolerance)
            torch.testing.assert_close(results[0][1], [main.to(dtype) for main in mains], **EXACT)

    run_ranks(check, world)


@on_ranks(2)
def test_each_elementwise_optimizer_matches_and_shows_dtensor_state():
    variants = [(each, {}) for each in ELEMENTWISE]
    variants += [(optim.AdamW, {"foreach": True}), (optim.AdamW, {"fused": True})]
    variants += [(optim.RMSprop, {"momentum": 0.5, "centered": True})]
    for optimizer_class, options in variants:
        plain, model = pair()
        reference = optimizer_class(plain.parameters(), lr=1e-3, **options)
        optimizer = build_optimizer(model, optimizer_class, lr=1e-3, **options)
        train(plain, reference, range(3))
        train(model, optimizer, range(3))
        assert_same_weights(model, plain)
        for param, twin in zip(model.parameters(), plain.parameters(), strict=True):
            state = optimizer.state[param]
            torch.testing.assert_close({key: full(state[key]) for key in state}, reference.state[twin])
            for key in state.keys() - {"step", "mu_product", "eta", "mu"}:
                assert isinstance(state[key], DTensor) and state[key].placements == param.placements


@on_ranks(4)
def test_replicas_and_every_level():
    mesh = init_device_mesh("cpu", (2, 2))
    for level in (1, 2, 3):
        plain, model = pair(mesh=mesh, shard_level=level)
        train(plain, optim.AdamW(plain.parameters()))
        train(model, build_optimizer(model, optim.AdamW, swap=SWAPS[0]))
        assert_same_weights(model, plain)
