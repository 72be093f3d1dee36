"""`offload`, `reload` and `model.to("cpu")`: the device is freed, and training goes on as if it never was."""

import copy
import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist
from mixtures import mixture_net, spread
from ranks import host_messages, on_ranks
from torch import nn
from torch.testing import assert_close
from training import Heavy, Net, compare, data, gradients, loss_of, make_mesh, sgd, weights
from virtual_npu import timeline

import hsdp_runtime
from hsdp_runtime import HSDPError, OptimizerSwapConfig, build_optimizer, hsdp, offload, reload


def allocated():
    return torch.npu.memory_allocated()


def net(dtype=torch.float32):
    torch.manual_seed(0)
    model = Net(depth=2).to(dtype)
    model.last.weight = model.first.weight
    return model


def adamw(model, **options):
    return build_optimizer(model, torch.optim.AdamW, lr=0.01, **options)


def train_with_pauses(model, optimizer, pause=lambda: None, steps=2):
    """It pauses at each point of a step where a loop might."""
    dtype = next(model.parameters()).dtype
    for step in range(steps):
        pause()
        loss_of(model(data(step).to(dtype))).backward()
        pause()
        loss_of(model(data(step + 9).to(dtype))).backward()
        optimizer.step()
        pause()
        optimizer.zero_grad()
    return weights(model)


def check_round_trips(make_model, make_optimizer):
    """It frees the device without the garbage collector, and changes no bit of the result."""
    model = make_model()
    expected = {name: value.cpu() for name, value in train_with_pauses(model, make_optimizer(model)).items()}
    del model
    gc.collect()
    before, model = allocated(), make_model()
    optimizer = make_optimizer(model)

    @torch.inference_mode()
    def pause():
        assert not host_messages(partial(offload, model, optimizer))
        assert allocated() == before
        assert not host_messages(partial(reload, model, optimizer))

    assert_close(train_with_pauses(model, optimizer, pause), expected, rtol=0, atol=0, check_device=False)


def sharded(dtype=torch.float32, level=3, shape=(), **options):
    model = net(dtype)
    return hsdp(model, make_mesh(*shape), level, units=list(model.layers), **options)


SWAP = OptimizerSwapConfig(enabled=True, min_numel=20)
FAST = {
    "stock": (partial(sharded, level=1), lambda model: torch.optim.AdamW(model.parameters(), fused=True)),
    "main and swap": (partial(sharded, torch.bfloat16), partial(adamw, fp32_main_params=True, swap=SWAP)),
}
SLOW = {
    "level 2": (partial(sharded, level=2, param_dtype=torch.bfloat16), adamw),
    "cpu_offload": (partial(sharded, cpu_offload=True), adamw),
    "scalars": (sharded, lambda model: torch.optim.ASGD(model.parameters())),
    "on DTensors": (
        partial(sharded, torch.bfloat16),
        partial(build_optimizer, optimizer_class=torch.optim.Adafactor, fp32_main_params=True),
    ),
}


@pytest.mark.parametrize("case", [*FAST, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
@on_ranks(2, device="npu")
def test_nothing_stays_on_the_device_and_training_goes_on(case):
    check_round_trips(*(FAST | SLOW)[case])


@pytest.mark.slow
@on_ranks(4, device="npu")
def test_over_replicas_and_with_experts_on_their_own_mesh():
    def mixture():
        model = mixture_net()
        return hsdp(model, make_mesh(), param_meshes={"*.experts": spread(model, 2, 2)})

    check_round_trips(partial(sharded, shape=(2, 2), shard_over_replicas=True), adamw)
    check_round_trips(mixture, sgd)


@pytest.mark.slow
@torch.compiler.set_stance("force_eager")  # compiling bitsandbytes' kernels leaves garbage on the device
@on_ranks(2, device="npu")
def test_ignored_parameters_and_the_scales_of_four_bit_weights_move_too():
    bnb = pytest.importorskip("bitsandbytes")

    def make():
        model = net(torch.bfloat16).to("npu")
        return hsdp(model, make_mesh(), ignored_params=set(model.layers[0].expand.parameters()))

    check_round_trips(make, partial(adamw, fp32_main_params=True))
    frozen = bnb.nn.Linear4bit(256, 256, compress_statistics=False, quant_type="nf4").to("cpu")
    before = allocated()
    model, x = hsdp(nn.Sequential(frozen, nn.Linear(256, 2)), make_mesh()), torch.ones(2, 256)
    expected = model(x.to("npu")).detach().cpu()
    offload(model)
    assert allocated() - before <= 128  # tables of the sixteen values
    with pytest.raises(HSDPError, match=r"'0.weight' is offloaded.*reload"):
        model(x.to("npu"))
    reload(model)
    assert_close(model(x.to("npu")).cpu(), expected)


@pytest.mark.slow
@torch.compiler.set_stance("force_eager")
@on_ranks(2, device="npu")
def test_state_of_a_tensor_subclass():
    optimizers = pytest.importorskip("torchao.optim")

    def make():
        torch.manual_seed(0)
        return hsdp(Net(Heavy, depth=1), make_mesh())

    check_round_trips(make, lambda model: optimizers.AdamW8bit(model.parameters()))


@on_ranks(2, device="npu")
def test_to_cpu_frees_the_shards_that_an_optimizer_has_seen():
    before, model = allocated(), sharded(torch.bfloat16)
    optimizer = build_optimizer(model, torch.optim.SGD, lr=0.1, fp32_main_params=True)

    def pause():
        assert not host_messages(lambda: model.to("cpu", non_blocking=True))
        assert allocated() == before and all(param.to_local().is_pinned() for param in model.parameters())
        model.layers[0].expand.to("npu")  # a part of a unit
        model.to("npu")

    actual, twin = train_with_pauses(model, optimizer, pause), sharded(torch.bfloat16)
    expected = train_with_pauses(twin, build_optimizer(twin, torch.optim.SGD, lr=0.1, fp32_main_params=True))
    assert_close(actual, expected, rtol=0, atol=0)


@on_ranks(2, device="npu")
def test_an_offloaded_model_trains_and_a_graph_outlives_a_round_trip():
    def loop(trainer):
        model = trainer.net(depth=1)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3)
        away, back = (
            partial(move, model, optimizer) if trainer.sharded else lambda: None for move in (offload, reload)
        )
        away()
        trainer.fit(model, optimizer=optimizer, steps=1)  # the state is made on the host
        back()
        loss = loss_of(model(data(5)))
        away(), back()
        loss.backward()
        trainer.step(model, optimizer)
        return weights(model)

    compare(loop, make_mesh(), levels=(1, 3))


@on_ranks(2, device="npu")
def test_refusals_lose_nothing():
    model, twin = sharded(), sharded()
    optimizer = sgd(model)
    for each in (model, twin):
        with each.no_sync():
            loss_of(each(data(0))).backward()
    with pytest.raises(HSDPError, match=r"offload\(\) was called while the gradient .* is pending"):
        offload(model, optimizer)
    for each in (model, twin):
        loss_of(each(data(1))).backward()
    assert_close(gradients(model), gradients(twin))
    with model.unsharded(), pytest.raises(HSDPError, match="before or after an unsharded"):
        offload(model)
    with pytest.raises(HSDPError, match="not a plain Net"):
        offload(net())
    with pytest.raises(HSDPError, match="once for each"):
        reload(model, [optimizer])

    optimizer.step()
    stepped = weights(model)
    for moves in ([(offload, None)], [(offload, optimizer), (reload, None)]):
        for move, argument in moves:
            move(model, argument)
        with pytest.raises(HSDPError, match=r"reload\(model, optimizer\) before the step"):
            optimizer.step()
    assert_close(weights(model), stepped)

    offload(model, optimizer)
    timeline.state.capacity = allocated() + 1024
    with pytest.raises(torch.OutOfMemoryError):
        reload(model, optimizer)
    timeline.state.capacity = float("inf")
    reload(model, optimizer)
    twins = sgd(twin)
    for each in (optimizer, twins, twins):
        each.step()
    assert_close(weights(model), weights(twin))


@on_ranks(2, device="npu")
def test_pinned_memory_is_reused_unless_the_program_holds_it_and_copies_are_few():
    model = hsdp(Net(Heavy), make_mesh())
    optimizer = adamw(model)
    train_with_pauses(model, optimizer, steps=1)
    places, sizes = set(), set()
    for _ in range(2):
        with timeline.watch() as watched:
            offload(model, optimizer)
            places.add(model.last.weight.to_local().data_ptr())
            reload(model, optimizer)
        sizes.add(timeline.pinned_bytes())
        assert sum(entry.action == "copy" for entry in watched.trace) < 24  # 75 tensors, both ways
    assert len(places) == len(sizes) == 1
    offload(model)
    held = model.state_dict()["last.weight"].to_local()
    values = held.clone()
    reload(model)
    train_with_pauses(model, optimizer, partial(lambda: (offload(model), reload(model))), steps=1)
    assert torch.equal(held, values)


@pytest.mark.slow
@on_ranks(2, device="npu")
def test_saving_loading_and_copying_while_offloaded(tmp_path):
    model, other = sharded(torch.bfloat16), sharded(torch.bfloat16)
    optimizer, others = (adamw(each, fp32_main_params=True) for each in (model, other))
    trained = train_with_pauses(model, optimizer)
    offload(model, optimizer), offload(other, others)
    hsdp_runtime.save(tmp_path, model, optimizer)
    hsdp_runtime.load(tmp_path, other, others)
    assert_close(weights(copy.deepcopy(model)), trained)
    whole = hsdp_runtime.full_state_dict(model)
    assert dist.get_rank() or torch.equal(whole["first.bias"], trained["first.bias"].cpu())
    reload(model, optimizer), reload(other, others)
    assert_close(train_with_pauses(other, others), train_with_pauses(model, optimizer), rtol=0, atol=0)


@on_ranks(2)
def test_on_cpus_there_is_nothing_to_move():
    model, twin = sharded(level=1), sharded(level=1)
    optimizer = sgd(model)
    actual = train_with_pauses(
        model, optimizer, lambda: (offload(model, optimizer), reload(model, optimizer))
    )
    assert_close(actual, train_with_pauses(twin, sgd(twin)))
