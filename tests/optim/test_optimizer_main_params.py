"""fp32 main parameters and their gradients."""

import pytest
import torch
import torch.distributed as dist
from optim_support import OddShapes, backward, batch, local, sharded, train
from ranks import on_ranks
from torch import nn, optim
from training import full

from hsdp_runtime import HSDPError, build_optimizer, clip_grad_norm_, hsdp
from hsdp_runtime.compat import optimizers as compat


@pytest.fixture(params=["grad_dtype", "torch 2.9"])
def either_torch(request, monkeypatch):
    if request.param == "torch 2.9":
        monkeypatch.setattr(compat, "HAS_GRAD_DTYPE", False)


def ones(dtype):
    layer = nn.Linear(1, 3, bias=False).to(dtype)
    nn.init.ones_(layer.weight)
    return layer


@on_ranks(2)
def test_small_updates_add_up():
    for dtype, prepare in (
        (torch.bfloat16, hsdp),
        (torch.float16, hsdp),
        (torch.bfloat16, lambda same: same),
    ):
        model = prepare(ones(dtype))
        optimizer = build_optimizer(model, optim.SGD, lr=1e-4, fp32_main_params=True)
        for _ in range(200 if dtype == torch.bfloat16 else 5):
            model(torch.ones(1, dtype=dtype)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        expected = torch.full((3, 1), 0.98 if dtype == torch.bfloat16 else 0.9995)
        torch.testing.assert_close(full(model.weight.main_param), expected)
        assert torch.equal(full(model.weight), expected.to(dtype))


@on_ranks(2)
def test_gradients_are_reduced_and_accumulated_in_fp32(either_torch):
    for level in (1, 2, 3, None):
        model = ones(torch.bfloat16)
        model = hsdp(model, shard_level=level) if level else model
        build_optimizer(model, optim.SGD, fp32_main_params=True)
        for value in (256.0, 1.0):
            if level:
                model.set_requires_grad_sync(value == 1)
            model(torch.full((1,), value if dist.get_rank() else 1.0).bfloat16()).sum().backward()
        model(torch.ones(1).bfloat16()).sum().backward()
        expected = 130.5 if level else [3, 258][dist.get_rank()]  # 130.5 and 257 are not bf16 numbers
        assert full(model.weight.grad).flatten().tolist() == [expected] * 3
        assert model.weight.grad.dtype == torch.float32
        assert not level or model.weight.main_grad is model.weight.grad


@on_ranks(2)
def test_clipping_sees_main_gradients_and_zero_grad_clears_them(either_torch):
    model = sharded(torch.bfloat16)
    optimizer = build_optimizer(model, optim.AdamW, fp32_main_params=True)

    def norm():
        grads = [full(p.main_grad).flatten() for p in model.parameters() if p.main_grad is not None]
        return torch.cat([*grads, torch.zeros(1)]).norm()

    for owner in (model, optimizer):
        backward(model, 0)
        before = norm()
        torch.testing.assert_close(clip_grad_norm_(model.parameters(), 0.01), before)
        torch.testing.assert_close(norm(), torch.tensor(0.01))
        owner.zero_grad(set_to_none=False)
        assert norm() == 0 and model.gain.main_grad is not None
        with model.no_sync():
            backward(model, 1)
        with pytest.raises(HSDPError, match="pending"):
            optimizer.step()
        owner.zero_grad()
        assert all(param.main_grad is None and param.grad is None for param in model.parameters())
        backward(model, 0)
        assert norm() == before
        owner.zero_grad()


@on_ranks(2)
def test_a_loss_term_on_the_shards_joins_the_main_gradient(either_torch):
    model = hsdp(ones(torch.bfloat16))
    build_optimizer(model, optim.SGD, fp32_main_params=True)
    for expected in (3, 6):
        (model(torch.ones(1).bfloat16()).sum() + model.weight.square().sum().full_tensor()).backward()
        assert model.weight.main_grad.dtype == torch.float32
        assert full(model.weight.main_grad).flatten().tolist() == [expected] * 3


@on_ranks(2)
def test_edited_weights_win_over_the_main_copy():
    def through_unsharded(model):
        with model.unsharded(writeback=True):
            model.first.bias.fill_(3)

    edits = [
        lambda model: model.first.bias.fill_(3),
        lambda model: model.first.bias.data.fill_(3),
        lambda model: model.first.bias.to_local().fill_(3),
        lambda model: model.load_state_dict(
            {"first.bias": torch.full_like(model.first.bias, 3)}, strict=False
        ),
        through_unsharded,
    ]
    for edit in edits:
        model = sharded(torch.bfloat16)
        optimizer = build_optimizer(model, optim.SGD, lr=1e-3, fp32_main_params=True)
        train(model, optimizer, [0])
        untouched = local(model.last.bias.main_param).clone()
        with torch.no_grad():
            edit(model)
        optimizer.param_groups[0]["lr"] = 0.0
        train(model, optimizer, [1])
        assert full(model.first.bias).tolist() == full(model.first.bias.main_param).tolist() == [3] * 7
        assert torch.equal(local(model.last.bias.main_param), untouched)


@on_ranks(2)
def test_a_frozen_parameter_gets_its_copy_when_it_thaws():
    for optimizer_class in (optim.AdamW, optim.Adagrad):
        model = sharded(torch.bfloat16)
        weight = model.head.weight.requires_grad_(False)
        optimizer = build_optimizer(model, optimizer_class, fp32_main_params=True, foreach=True)
        train(model, optimizer, [0])
        assert not hasattr(weight, "main_param")
        before = full(weight.requires_grad_(True)).float()
        train(model, optimizer, [1, 2])
        assert weight.main_param.dtype == torch.float32 and not torch.equal(full(weight.main_param), before)


@on_ranks(2)
def test_a_later_optimizer_keeps_or_removes_the_copies():
    model = sharded(torch.bfloat16)
    train(model, build_optimizer(model, optim.AdamW, fp32_main_params=True), [0])
    before = local(model.gain.main_param).clone()
    build_optimizer(model, optim.SGD, fp32_main_params=True)
    assert torch.equal(local(model.gain.main_param), before) and before != 1
    build_optimizer(model, optim.SGD)
    backward(model, 0)
    assert model.gain.grad.dtype == torch.bfloat16 and not hasattr(model.gain, "main_param")


@pytest.mark.parametrize(
    ("dtype", "sharding", "options"),
    [
        (torch.float32, {}, {"fused": True}),
        (torch.float32, {"cpu_offload": True}, {}),
        (torch.float16, {}, {"fp32_main_params": True, "swap": True}),
    ],
)
@on_ranks(2)
def test_an_overflow_in_one_shard_makes_all_ranks_skip(dtype, sharding, options):
    for unscale_first in (False, True):
        model = sharded(dtype, **sharding)
        optimizer = build_optimizer(model, optim.SGD, lr=0.1, momentum=0.5, **options)
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        start = full(model.first.bias).float()
        backward(model, 0)
        gradient = full(model.first.bias.grad)
        for overflow in (True, False):
            optimizer.zero_grad()
            scaler.scale(model(batch(0))).backward()
            if overflow and dist.get_rank() == 1:
                local(model.first.bias.grad)[0] = torch.inf
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            assert scaler.get_scale() == 32 and bool(optimizer.state) != overflow
            moved = start - full(getattr(model.first.bias, "main_param", model.first.bias))
            torch.testing.assert_close(moved, gradient * (0 if overflow else 0.1), atol=1e-5, rtol=1e-2)


def test_fp32_parameters_need_no_copy():
    model = OddShapes()
    build_optimizer(model, optim.AdamW, fp32_main_params=True)
    assert not any(hasattr(param, "main_param") for param in model.parameters())


def test_a_refused_optimizer_leaves_the_parameters_alone():
    model = OddShapes().bfloat16()
    with pytest.raises(HSDPError, match="learning rate"):
        build_optimizer(model, optim.AdamW, lr=-1, fp32_main_params=True)
    assert not any(vars(param) for param in model.parameters())
