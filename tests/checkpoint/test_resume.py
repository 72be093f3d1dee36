"""Training that is saved and loaded goes on as if it had not been."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks, run_ranks
from resume_models import StatefulNet, assert_same, net, snapshot, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.optim import SGD, AdamW, NAdam
from training import full, weights

from hsdp_runtime import OptimizerSwapConfig as Swap
from hsdp_runtime import build_optimizer, hsdp, load, save

SWAP = Swap(enabled=True, min_numel=0, swap_times=2)


def stock(kind, **options):
    return lambda model: kind(model.parameters(), lr=0.01, **options)


def ours(kind, **options):
    return lambda model: build_optimizer(model, kind, lr=0.01, **options)


class Factored(torch.optim.Optimizer):
    """Its state does not have the parameter's shape."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for param in (param for param in group["params"] if param.grad is not None and param.numel() > 5):
            columns = self.state[param].setdefault("columns", param.new_ones(1, *param.shape[1:]))
            columns.add_(param.grad.square().sum(0, keepdim=True))
            param.sub_(param.grad / columns, alpha=group["lr"])


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize(
    ("make_optimizer", "dtype", "options"),
    [
        (stock(AdamW, amsgrad=True), torch.float32, {"activation_checkpoint": "full"}),
        (stock(NAdam), torch.bfloat16, {"shard_level": 1}),
        (stock(SGD, momentum=0.9), torch.float32, {"shard_level": 2, "cpu_offload": True}),
        (ours(AdamW), torch.float32, {"param_dtype": torch.bfloat16}),
        (ours(AdamW, fp32_main_params=True, swap=SWAP), torch.bfloat16, {}),
    ],
    ids=["adamw", "nadam-bf16", "sgd-offload", "ours", "ours-main-swap"],
)
@on_ranks(2)
def test_resuming_is_bit_for_bit(tmp_path, make_optimizer, dtype, options):
    def start(seed):
        model = hsdp(net(seed, dropout=0.3).to(dtype), **options)
        optimizer = make_optimizer(model)
        torch.manual_seed(seed + dist.get_rank())
        random.seed(seed + dist.get_rank())
        np.random.seed(seed + dist.get_rank())
        return model, optimizer

    # A checkpoint from before any step goes into a job that has moved on, a later one into a fresh job.
    job = start(1)
    for step in range(2):
        before = snapshot(*job)
        save(tmp_path, *job)
        assert_same(snapshot(*job), before)
        train(*job, [step])
        expected = snapshot(*job), draws()

        job = start(7) if step else job
        assert load(tmp_path, *job) is None
        assert_same(snapshot(*job), before)
        train(*job, [step])
        assert_same((snapshot(*job), draws()), expected)


def test_a_run_moves_between_set_ups(tmp_path):
    def make_optimizers(model, build):
        return [build(AdamW)(model), stock(Factored)(model)]

    def leg(first_step, make_model, build):
        model = make_model()
        optimizer = make_optimizers(model, build)
        if first_step:
            assert load(tmp_path, model, optimizer) == first_step
        train(model, optimizer, [first_step])
        save(tmp_path, model, optimizer, extra=first_step + 1)
        return weights(model)

    def hybrid():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        return hsdp(net(2), mesh, 1, activation_checkpoint="selective")

    def on_meta():
        with torch.device("meta"):
            model = StatefulNet()
        return hsdp(model, shard_level=2)

    leg(0, net, stock)
    run_ranks(partial(leg, 1, lambda: hsdp(net(1)), stock), 2)
    run_ranks(partial(leg, 2, hybrid, ours), 4)
    run_ranks(partial(leg, 3, on_meta, stock), 3)
    actual = leg(4, partial(net, 3), stock)

    reference = net()
    train(reference, make_optimizers(reference, stock), range(5))
    torch.testing.assert_close(actual, weights(reference))
    assert len(list(tmp_path.iterdir())) == 2  # the pointer and one subfolder


def test_each_rank_has_its_own_buffers_extra_and_random_state(tmp_path):
    def first_job():
        model, rank = hsdp(net()), dist.get_rank()
        model.seen.fill_(rank + 1)
        torch.manual_seed(10 + rank)
        random.seed(5)
        save(tmp_path, model, extra={"rank": rank, "mine": torch.ones(rank), f"only{rank}": True})
        return torch.rand(1), random.random()

    def second_job():
        model = hsdp(net(1))
        torch.manual_seed(99)
        extra = load(tmp_path, model)
        return model.seen[0].item(), extra, torch.rand(1), random.random()

    next_draws = run_ranks(first_job, 2)
    for rank, (seen, extra, drawn, common) in enumerate(run_ranks(second_job, 3)):
        source = rank if rank < 2 else 0
        assert seen == source + 1
        assert_same(extra, {"rank": source, "mine": torch.ones(source), f"only{source}": True})
        own = torch.rand(1, generator=torch.Generator().manual_seed(99))
        assert drawn == (next_draws[rank][0] if rank < 2 else own)
        assert common == next_draws[0][1]


@on_ranks(2, device="npu")
def test_saving_and_loading_wait_for_the_device(tmp_path):
    def run(reload):
        model = hsdp(net().bfloat16())
        optimizer = ours(AdamW, fp32_main_params=True, swap=SWAP)(model)
        for step in range(2):
            train(model, optimizer, [step])
            if reload:
                save(tmp_path, model, optimizer)
                load(tmp_path, model, optimizer)
        return snapshot(model, optimizer)

    assert_same(run(True), run(False))


@on_ranks(2)
def test_main_parameters_may_come_and_go(tmp_path):
    model = hsdp(net().bfloat16())
    optimizer = ours(AdamW, fp32_main_params=True)(model)
    train(model, optimizer, range(2))
    save(tmp_path, model, optimizer)

    plain = hsdp(net(1).bfloat16())
    plain_optimizer = stock(AdamW)(plain)
    load(tmp_path, plain, plain_optimizer)
    assert all(set(state) == {"step", "exp_avg", "exp_avg_sq"} for state in plain_optimizer.state.values())
    train(plain, plain_optimizer, [2])
    save(tmp_path, plain, plain_optimizer)

    load(tmp_path, model, optimizer)
    states = optimizer.state_dict()["state"]
    for index, param in enumerate(plain.parameters()):
        if param.requires_grad:
            assert_same(full(states[index]["main_param"]), full(param).float())


@on_ranks(2)
def test_several_optimizers_match_their_parameters_by_name(tmp_path):
    def start(seed, order):
        model = hsdp(net(seed))
        matrices = list(model.blocks.parameters())
        others = [param for name, param in model.named_parameters() if not name.startswith("blocks")]
        return model, [SGD(order(matrices), lr=0.1, momentum=0.9), AdamW(order(others), lr=0.01 * seed)]

    first = start(1, list)
    train(*first, [0])
    save(tmp_path, *first)
    second = start(2, lambda params: [param for param in reversed(params) if param.requires_grad])
    load(tmp_path, *second)
    train(*first, [1])
    train(*second, [1])
    assert_same(weights(second[0]), weights(first[0]))


def test_an_average_of_the_weights_in_extra_is_resharded(tmp_path):
    def first_job():
        model = hsdp(net())
        save(tmp_path, model, extra={name: param.detach() * 2 for name, param in model.named_parameters()})

    def second_job():
        model = hsdp(net(1)) if dist.is_initialized() else net(1)
        average = load(tmp_path, model)
        for name, param in model.named_parameters():
            assert_same(full(average[name] - param), full(param))

    run_ranks(first_job, 2)
    run_ranks(second_job, 3)
    second_job()


@on_ranks(2)
def test_wrappers_do_not_show_in_names(tmp_path):
    model = hsdp(net())
    optimizer = AdamW(model.parameters())
    train(model, optimizer, [0])
    save(tmp_path, torch.compile(model, backend="eager"), optimizer)

    plain = net(1)
    plain.blocks[0] = torch.compile(plain.blocks[0], backend="eager")
    wrapped = nn.parallel.DistributedDataParallel(plain)
    load(tmp_path, wrapped, AdamW(wrapped.parameters()))
    assert_same(list(weights(plain).values()), list(weights(model).values()))

    save(tmp_path, wrapped, extra=dist.get_rank())
    assert load(tmp_path, model) == dist.get_rank()


@on_ranks(2)
def test_loading_replaces_weights_that_are_still_gathered(tmp_path):
    source, model, tokens = hsdp(net()), hsdp(net(1), shard_level=1), torch.arange(4)
    save(tmp_path, source)
    with model.no_sync():
        model(tokens)
        load(tmp_path, model)
        assert model(tokens) == source(tokens)


def test_loads_into_an_unsharded_model_on_the_meta_device(tmp_path):
    source = net()
    source_optimizer = AdamW(source.parameters())
    train(source, source_optimizer, [0])
    save(tmp_path, source, source_optimizer)
    with torch.device("meta"):
        model = StatefulNet()
    optimizer = AdamW(model.parameters())
    load(tmp_path, model, optimizer)
    assert model.head.weight is model.embed.weight and not model.frozen.requires_grad
    train(source, source_optimizer, [1])
    train(model, optimizer, [1])
    assert_same(snapshot(model, optimizer), snapshot(source, source_optimizer))


def test_unusual_buffers_and_other_precisions(tmp_path):
    def make(value, dtype):
        model = nn.Linear(2, 2, dtype=dtype)
        model.register_buffer("sparse", (torch.eye(3) * value).to_sparse())
        model.register_buffer("expanded", torch.full((1,), value).expand(4))
        model.register_buffer("sized_later", torch.ones(int(value)))
        model.register_buffer("cache", torch.ones(int(value) + 1), persistent=False)
        return model

    source, model = make(2.0, torch.bfloat16), make(0.0, torch.float32)
    save(tmp_path, source)
    load(tmp_path, model)
    assert_same(dict(model.state_dict()), dict(source.float().state_dict()))
    assert model.cache.shape == (1,)


def test_a_computed_buffer_is_left_alone_and_a_counter_is_restored(tmp_path, caplog):
    def make(base):
        model = nn.Linear(2, 2)
        model.register_buffer("angles", base ** torch.arange(3.0), persistent=False)
        model.register_buffer("calls", torch.tensor(0), persistent=False)
        return model

    source, same, extended = make(2), make(2), make(10)
    source.calls += 5
    save(tmp_path, source)
    load(tmp_path, same)
    assert not caplog.text
    load(tmp_path, extended)
    assert (extended.angles.tolist(), extended.calls.item()) == ([1, 10, 100], 5)
    assert "'angles'" in caplog.text


@on_ranks(2)
def test_a_buffer_that_training_changed_is_restored_whatever_it_started_as(tmp_path):
    def make(rate):
        model = nn.Linear(2, 2)
        model.register_buffer("rates", torch.full((2,), rate), persistent=False)
        model.register_buffer("average", torch.ones(2), persistent=False)
        model.register_buffer("grown", torch.tensor([1.0, rate]), persistent=False)
        return hsdp(model)

    source, changed = make(0.5), make(0.0)
    source.average = source.average * (2 + dist.get_rank())
    source.grown *= 2
    save(tmp_path, source)
    load(tmp_path, changed)
    assert torch.equal(changed.average, source.average)
    assert (changed.rates.tolist(), changed.grown.tolist()) == ([0, 0], [1, 0])
    source.average += 1
    load(tmp_path, source)  # back to an earlier step
    assert torch.equal(changed.average, source.average)


@on_ranks(2)
def test_a_mesh_saves_without_the_other_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr("hsdp_runtime.checkpoint.claims._PATIENCE_SECONDS", 0.05)
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("job", "shard"))["shard"]
    if dist.get_rank() == 1:
        save(tmp_path, hsdp(net(), mesh))
    dist.barrier()
    model = net(1)
    load(tmp_path, model)
    assert_same(weights(model), weights(net()))


@on_ranks(2)
def test_the_process_group_is_not_used(tmp_path, monkeypatch):
    """On a device-only group, any collective on the host would fail."""
    model = hsdp(net(), cpu_offload=True)
    optimizer = AdamW(model.parameters())
    train(model, optimizer, [0])
    expected = snapshot(model, optimizer)
    with torch.profiler.profile() as profile:
        save(tmp_path, model, optimizer)
        load(tmp_path, model, optimizer)
    assert not [event.name for event in profile.events() if "c10d" in event.name]
    assert_same(snapshot(model, optimizer), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_reads_the_subfolder_and_each_weight_is_in_it_once(tmp_path, monkeypatch):
    def job():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        save(tmp_path, hsdp(net(), mesh))

    monkeypatch.setattr("hsdp_runtime.checkpoint.files._FILE_BYTES", 64)
    run_ranks(job, 4)
    (folder,) = (each for each in tmp_path.iterdir() if each.is_dir())
    state = {"model": weights(net(1))}
    dcp.load(state, checkpoint_id=folder)
    assert_same(state["model"], weights(net()))

    assert len(list(folder.glob("*.distcp"))) > 4
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    elements = [
        chunk.sizes.numel() for key in stored if ".model." in f".{key}" for chunk in stored[key].chunks
    ]
    assert sum(elements) == sum(each.numel() for each in (*net().parameters(), *net().buffers()))
