"""Parameters and gradients between calls. test_random_operators.py tries the operators themselves."""

import copy
import io
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks, rank_device, run_ranks
from safetensors.torch import save as to_safetensors
from torch import nn
from torch.distributed.tensor import DTensor
from training import WIDTH, Net, compare, data, full, loss_of, make_mesh, sgd, weights
from transformers.optimization import Adafactor
from virtual_npu.timeline import watch

from hsdp_runtime import HSDPError, build_optimizer, hsdp, stats


def with_gradients(**options):
    plain = Net()
    model = hsdp(copy.deepcopy(plain), make_mesh(), **options)
    loss_of(model(data(0))).backward()
    return plain, model


def as_stock(tensor):
    return DTensor.from_local(
        tensor.to_local().clone(),
        tensor.device_mesh,
        tensor.placements,
        shape=tensor.shape,
        stride=tensor.stride(),
    )


@on_ranks(2)
def test_code_that_was_written_for_stock_dtensors():
    plain, model = with_gradients()
    weight, expected = model.last.weight.detach(), plain.last.weight.detach()
    dist.all_reduce(total := weight.square().sum().to_local())
    torch.testing.assert_close(total, expected.square().sum())
    rows = weight.norm(dim=1, keepdim=True).to_local()
    torch.testing.assert_close(rows, weight.to_local().norm(dim=1, keepdim=True))
    average = as_stock(weight)
    average.mul_(2).add_(weight)
    torch._foreach_add_([average], [weight])
    average.addmm_(weight, torch.eye(WIDTH))
    torch.testing.assert_close(average.full_tensor(), 5 * expected)
    torch.testing.assert_close(
        torch.tensor([weight.norm(), weight[3, 1]]), torch.tensor([expected.norm(), expected[3, 1]])
    )
    with pytest.raises(HSDPError, match="averages the gradients already"):
        dist.all_reduce(model.last.weight.grad)


@on_ranks(2, device="npu")
def test_elementwise_work_and_row_edits_do_not_communicate():
    _, model = with_gradients()
    weight, mask = model.last.weight, torch.ones(WIDTH, 1, device="npu")
    with watch() as device, torch.no_grad():
        weight[3].zero_()
        weight[:2] = 1
        weight.grad.mul_(mask).add_(weight.t().t())
        torch.optim.AdamW(model.parameters()).step()
    assert not [entry for entry in device.trace if entry.action == "issue"]


@on_ranks(2, device="npu")
def test_a_penalty_on_the_weights_gathers_none_of_them():
    model = hsdp(nn.Linear(256, 256), make_mesh())
    with watch() as device:
        (data(0).sum() * sum(param.square().sum() for param in model.parameters())).backward()
    assert 0 < max(entry.numel for entry in device.trace if entry.action == "issue") <= 2


# Writes


@pytest.mark.parametrize(
    "initialise", [nn.init.eye_, nn.init.orthogonal_, nn.init.trunc_normal_, nn.init.uniform_]
)
@on_ranks(3)
def test_initialisers_give_what_they_give_unsharded(initialise):
    plain, model = with_gradients()
    for each in (plain, model):
        torch.manual_seed(1)
        initialise(each.first.weight)
    torch.testing.assert_close(weights(model), weights(plain))
    torch.testing.assert_close(model(data(0)), plain(data(0)))


@on_ranks(4)
def test_random_rows_differ_and_replicas_agree_whatever_the_seeds():
    model = hsdp(nn.Linear(3, 8), make_mesh(2, 2))
    torch.manual_seed(dist.get_rank() // 2)
    model.reset_parameters()
    for tensor in (model.weight, torch.randn_like(model.weight)):
        everyones = [None] * 4
        dist.all_gather_object(everyones, full(tensor))
        assert len(everyones[0].unique()) == 24 and all(torch.equal(each, everyones[0]) for each in everyones)


def swapping_in_an_average(t):
    model, seen = t.net(), []
    optimizer = sgd(model)
    averages = [param.detach().clone() for param in model.parameters()]
    for step in range(3):
        loss_of(model(data(step))).backward()
        t.step(model, optimizer)
        backups = [param.data for param in model.parameters()]
        for average, param in zip(averages, model.parameters(), strict=True):
            average.data = 0.5 * average.data + 0.5 * param.data
            param.data = average
        seen.append(model(data(9)).detach())
        for backup, param in zip(backups, model.parameters(), strict=True):
            param.data = backup
    return weights(model), seen


def flattening_all_weights(t):
    model = t.net()
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector.detach().flip(0) / 2, model.parameters())
    optimizer = (
        partial(build_optimizer, model, torch.optim.SGD)
        if t.sharded
        else partial(torch.optim.SGD, model.parameters())
    )(lr=0.1)
    t.fit(model, optimizer=optimizer, steps=1)
    model.last.weight.data = model.last.weight.data * 2
    return t.fit(model, optimizer=optimizer)


def adafactor(t):
    model = t.net()
    return t.fit(model, optimizer=Adafactor(model.parameters(), lr=0.01, beta1=0.9, relative_step=False))


def lbfgs(t):
    model = t.net()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model(data(0)))
        loss.backward()
        t.average(model)
        dist.all_reduce(loss := loss.detach())
        return loss

    optimizer.step(closure)
    return weights(model)


def bulk_writes_during_an_accumulation(t):
    model = t.net()
    optimizer = sgd(model, foreach=True)

    def backward(step):
        for micro in range(2):
            with t.no_sync(model):
                loss_of(model(data(10 * step + micro))).backward()
            with torch.no_grad():
                torch._foreach_mul_(list(model.parameters()), 0.9)
            if not micro:
                optimizer.zero_grad(set_to_none=False) if step else model.last.weight.grad.data.zero_()
        loss_of(model(data(step))).backward()

    return t.fit(model, backward, optimizer)


def a_write_through_to_local_on_one_rank(t):
    model = t.shard(Net(), keep_gathered="1GiB")

    def backward(step):
        with t.no_sync(model):
            loss_of(model(data(step + 9))).backward()
        weight = model.layers[0].expand.weight
        if not t.sharded:
            weight.data[0] = step
        elif dist.get_rank() == 0:
            weight.data.to_local().data[0] = step
        loss_of(model(data(step))).backward()

    return t.fit(model, backward)


def a_raw_write_to_a_local_tensor_taken_earlier(t):
    model = t.shard(Net(), keep_gathered="1GiB")
    weight = model.layers[0].expand.weight.detach()

    def backward(step):
        held = (weight.to_local() if t.sharded else weight).data  # `.data` has a version counter of its own
        with t.no_sync(model):
            loss_of(model(data(step + 9))).backward()
        held.mul_(0.5)
        del held
        loss_of(model(data(step))).backward()

    return t.fit(model, backward)


@pytest.mark.parametrize("offload", [False, True])
@on_ranks(2, device="npu")
def test_only_a_local_tensor_that_is_still_held_costs_a_gather(offload):
    compare(a_raw_write_to_a_local_tensor_taken_earlier, make_mesh(), [2, 3], cpu_offload=offload)
    model = hsdp(Net(), make_mesh(), 2, cpu_offload=offload)

    def gathers_in_a_step():
        before = stats(model).units["layers.0"].gathers
        with model.no_sync():
            loss_of(model(data(0))).backward()
        loss_of(model(data(1))).backward()
        return stats(model).units["layers.0"].gathers - before

    with torch.no_grad():
        held = [param.to_local() for param in model.parameters()]
    assert gathers_in_a_step() == 2
    held.clear()
    assert gathers_in_a_step() == 1


def converting_after_sharding(t):
    model = t.net()
    optimizer, params = sgd(model), list(model.parameters())
    loss_of(model(data(0))).backward()
    t.average(model)
    model.to(torch.bfloat16).float()
    t.step(model, optimizer)
    model.layers[1].expand.half().float()
    model.to("cpu").to(rank_device())
    assert all(old is new for old, new in zip(params, model.parameters(), strict=True))
    return t.fit(copy.deepcopy(model)), t.fit(model, optimizer=optimizer)


def a_jacobian_vector_product(t):
    model = t.net()

    def backward(step):
        output, slope = torch.func.jvp(model, (data(step),), (data(step + 9),))
        loss_of(output + slope).backward()

    return t.fit(model, backward)


def reading_in_inference_mode(t):
    weight = t.net().last.weight
    with torch.inference_mode():
        weight[1:3].mul_(2)
        return [full(each) for each in (weight.reshape(-1), weight.to(torch.float16), weight.T @ weight)]


def a_compiled_step(t):
    model = t.net(depth=1)
    optimizer = sgd(model)
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    square = torch.compile(lambda weight: (weight @ weight.T).tanh(), backend="aot_eager")
    return t.fit(model, optimizer=optimizer, steps=2), full(square(model.last.weight.detach()))


def unequal_numbers_of_micro_batches(t):
    model = t.net()

    def backward(step):
        with t.no_sync(model):
            for micro in range(1 + dist.get_rank()):
                loss_of(model(data(10 * step + micro))).backward()
                if t.sharded:
                    model.last.weight.to_local().norm()
        loss_of(model(data(step))).backward()

    return t.fit(model, backward)


@pytest.mark.slow
@pytest.mark.parametrize(("loop", "level"), [(a_compiled_step, 3), (unequal_numbers_of_micro_batches, 1)])
@on_ranks(2, backend_timeout=60)
def test_habits_at_one_level(loop, level):
    compare(loop, make_mesh(), [level])


@pytest.mark.parametrize("taken_earlier", [False, True])
@on_ranks(2)
def test_a_local_write_that_level_1_cannot_pass_on_is_refused(taken_earlier):
    model = hsdp(Net(), make_mesh(), 1)
    held = model.last.weight.data.to_local() if taken_earlier else None
    with model.no_sync():
        loss_of(model(data(0))).backward()
        (held if taken_earlier else model.last.weight.data.to_local()).data.mul_(2)
        with pytest.raises(HSDPError, match=r"'last\.weight' was written through to_local"):
            model(data(1))


@on_ranks(2, backend_timeout=20)
def test_a_hook_on_one_rank_sees_a_penalty_whole():
    def loop(t):
        model, seen = t.net(), []
        if dist.get_rank() == 0:
            model.last.weight.register_hook(seen.append)
        penalties = lambda: sum(param.square().sum() for param in model.parameters()) / 20  # noqa: E731
        return t.fit(model, lambda step: (loss_of(model(data(step))) + penalties()).backward()), seen[-1:]

    compare(loop, make_mesh())


def temporaries_made_from_weights(t):
    model = t.net()
    weight = model.last.weight

    def backward(step):
        batch = weight.new_zeros(4, WIDTH).copy_(data(step))
        scale = weight.detach().norm(dim=0).unsqueeze_(0).t_()
        (loss_of(batch @ (weight * scale).T) + loss_of(model(data(step)))).backward()

    model.first.weight.data = weight
    model.first.weight.data = model.first.weight.data.clone()
    return t.fit(model, backward)


def results_keep_their_strides(t):
    model = t.shard(nn.Conv2d(3, 5, 2))
    weight, seen = model.weight.detach(), []
    for view in (weight.transpose(0, 3), weight.transpose(1, 2)[:, 1], weight.flatten(1).T[::2]):
        results = [view * 2, view.clone(), view.half(), torch.zeros_like(view), view.new_ones(view.shape)]
        results += [view.contiguous(), *torch._foreach_neg([view]), torch.rand_like(view).mul_(0)]
        seen += [(result.stride(), full(result), full(result[1:, 1].neg())) for result in results]
    doubled = weight.transpose(0, 3) * 2
    doubled.transpose(0, 3).flatten()[7:40].zero_()  # a view only if the product is transposed too
    last = weight.contiguous(memory_format=torch.channels_last)
    model.weight.data = last * 2
    return seen, full(doubled), last.stride(), full(last.permute(0, 2, 3, 1).view(5, -1)), full(model.weight)


HABITS = [
    results_keep_their_strides,
    temporaries_made_from_weights,
    swapping_in_an_average,
    flattening_all_weights,
    adafactor,
    lbfgs,
    bulk_writes_during_an_accumulation,
    a_write_through_to_local_on_one_rank,
    converting_after_sharding,
    a_jacobian_vector_product,
    reading_in_inference_mode,
]


@pytest.mark.parametrize(
    ("device", "levels"),
    [("cpu", [1, 2, 3]), pytest.param("npu", [3], marks=pytest.mark.slow)],
    ids=["cpu", "npu"],
)
@pytest.mark.parametrize("loop", HABITS)
def test_habits_give_the_unsharded_result(loop, device, levels):
    run_ranks(lambda: compare(loop, make_mesh(), levels, atol=1e-5), backend_timeout=30, device=device)


@on_ranks(2, device="npu")
def test_moving_to_the_host_frees_the_device():
    before = torch.npu.memory_allocated()
    model = hsdp(nn.Linear(512, 512), make_mesh())
    calls = []
    model.weight.register_hook(lambda grad: calls.append(grad.shape))
    model.to("cpu")
    assert torch.npu.memory_allocated() == before and model.weight.is_cpu
    model.to("npu")(torch.ones(512, device="npu")).sum().backward()
    assert calls == [(512, 512)] and model.weight.grad.device.type == "npu"


@on_ranks(2, device="npu")
def test_offloaded_shards_may_be_written_as_soon_as_a_call_returns():
    plain = nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, 4).bfloat16())
    model, x = (
        hsdp(nn.Sequential(*copy.deepcopy(plain)[:1], Net().last), cpu_offload=True, units=nn.Linear),
        data(0),
    )
    with model.unsharded():
        pass
    model[0].weight.data.add_(1)
    torch.autograd.grad(model[0](x.requires_grad_()).sum(), x)
    model[0].weight.data.add_(1)
    torch.npu.synchronize()  # which reports a write to memory that a copy was still reading
    torch.testing.assert_close(full(model[0].weight).cpu(), plain[0].weight.detach() + 2)
    assert through_a_file(hsdp(plain, cpu_offload=True).state_dict())["1.bias"].dtype is torch.bfloat16


@on_ranks(2)
def test_a_head_may_keep_another_dtype():
    model = hsdp(Net().bfloat16(), make_mesh())
    model.last.float().register_forward_pre_hook(lambda _, args: args[0].float())
    loss_of(model(data(0).bfloat16())).backward()
    assert (model.last.weight.grad.dtype, model.first.weight.grad.dtype) == (torch.float32, torch.bfloat16)


# Files


def through_a_file(value, from_rank=None):
    torch.save(value, file := io.BytesIO())
    contents = [file.getvalue()]
    if from_rank is not None:
        dist.broadcast_object_list(contents, from_rank)
    return torch.load(io.BytesIO(contents[0]))


@pytest.mark.parametrize("build", [sgd, lambda model: build_optimizer(model, torch.optim.SGD, momentum=0.8)])
@on_ranks(2)
def test_a_state_dict_from_one_ranks_file_loads_on_all(build):
    def make():
        model = hsdp(nn.Linear(WIDTH, 4), make_mesh())
        return model, build(model)

    def step(model, optimizer):
        loss_of(model(data(0))).backward()
        optimizer.step()
        optimizer.zero_grad()
        return weights(model)

    saved, resumed = make(), make()
    step(*saved)
    states = [through_a_file(each.state_dict(), from_rank=0) for each in saved]
    assert type(states[0]["weight"]) is torch.Tensor
    for each, state in zip(resumed, states, strict=True):
        each.load_state_dict(state)
    torch.testing.assert_close(step(*resumed), step(*saved), rtol=0, atol=0)
    with pytest.raises(HSDPError, match="full_state_dict"):
        to_safetensors(saved[0].state_dict())


@on_ranks(2)
def test_a_file_of_shards_loads_only_on_the_rank_that_saved_it():
    model = hsdp(nn.Linear(WIDTH, 4), make_mesh())
    before, shards = weights(model), {name: as_stock(value) for name, value in model.state_dict().items()}
    model.reset_parameters()
    model.load_state_dict(through_a_file(shards))
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)
    first_ranks = through_a_file(shards, from_rank=0)
    refusal = pytest.raises(HSDPError, match=r"another rank's shard.*save\(\).*full_state_dict")
    with refusal if dist.get_rank() else nullcontext():
        model.load_state_dict(first_ranks)


@on_ranks(2)
def test_torchs_own_checkpoints_load_into_weights_that_are_still_unsharded(tmp_path):
    plain, model = with_gradients(shard_level=2)
    dcp.async_save(model.state_dict(), checkpoint_id=tmp_path).result()
    sgd(model).step()
    with model.no_sync():
        loss_of(model(data(0))).backward()
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
        torch.testing.assert_close(model(data(0)), plain(data(0)))


# Models and optimizers


@on_ranks(2)
def test_auto_finds_blocks_inside_torch_compile():
    model = Net()
    model.layers = nn.ModuleList(torch.compile(layer, backend="eager") for layer in model.layers)
    assert list(stats(hsdp(model)).units) == ["Net", "layers.0", "layers.1", "layers.2"]


@on_ranks(2)
def test_batch_norm_keeps_the_dtype_of_its_statistics():
    plain = nn.Sequential(nn.Linear(WIDTH, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    model = hsdp(copy.deepcopy(plain), param_dtype=torch.bfloat16)
    output = model(data(0))
    loss_of(output).backward()
    torch.testing.assert_close(output.float(), plain(data(0)), atol=0.05, rtol=0.05)
    torch.testing.assert_close(model[1].running_mean, plain[1].running_mean, atol=0.01, rtol=0.05)
    assert output.dtype is torch.bfloat16 and model[1].weight.grad is not None


@on_ranks(2, device="npu")
def test_a_fused_optimizer_with_a_scaler_is_refused_on_an_npu():
    model, scaler = hsdp(Net(), make_mesh()), torch.amp.GradScaler("npu")
    scaler.scale(loss_of(model(data(0)))).backward()
    with pytest.raises(HSDPError, match="ignores GradScaler"):
        scaler.step(torch.optim.AdamW(model.parameters(), fused=True))


@on_ranks(2)
def test_a_stock_optimizer_keeps_its_settings():
    _, model = with_gradients()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step()
    assert optimizer.param_groups[0]["foreach"] is None
    assert isinstance(optimizer.state[model.last.weight]["exp_avg"], DTensor)
