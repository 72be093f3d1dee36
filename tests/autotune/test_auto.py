"""With "auto", a whole step stays within `memory_limit`, spends what is spare, and trains the same weights.

The virtual NPU's capacity is set to the limit, so a step that passes it runs out of memory.
"""

import copy
import gc
import weakref
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks, rank_device, run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from training import compare, make_mesh, weights
from virtual_npu.timeline import state

from hsdp_runtime import ActivationCheckpointConfig, Config, HSDPError, hsdp, stats
from hsdp_runtime.sizes import parse_limit

AUTO = {"activation_checkpoint": "auto", "keep_gathered": "auto"}
WIDTH, WORDS, DEPTH = 32, 256, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)).tanh())


class Model(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.Sequential(*(block() for _ in range(DEPTH)))

    def forward(self, ids):
        return self.head(self.layers(self.embed(ids)))


def loss_of(model, length):
    ids = ((torch.arange(length) * (3 + dist.get_rank())) % WORDS).to(rank_device())
    return F.cross_entropy(model(ids), ids)


def choices(model):
    return [layer.choice for layer in stats(model).layers.values()]


def steps(model, lengths, micro_batches=1, join=False, optimizer=None):
    """Train, and yield after each step. A length may be a pair, with one for each rank."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), foreach=False)
    for length in lengths:
        for left in reversed(range(micro_batches)):
            model.set_requires_grad_sync(not left)
            with model.join() if join else nullcontext():
                loss_of(model, length if isinstance(length, int) else length[dist.get_rank()]).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield choices(model), stats(model).memory


def peak_of(length, mode, run=steps, block=Block, **options):
    """The memory of a job with fixed settings, on the fuller rank."""
    torch.npu.reset_peak_memory_stats()
    list(run(hsdp(Model(block), activation_checkpoint=mode), [length] * 2, **options))
    peak = torch.npu.max_memory_allocated()
    gc.collect()
    return peak if dist.get_backend() == "fake" else max(of_all_ranks(peak))


@contextmanager
def capacity(limit):
    state.capacity = limit
    try:
        yield
    finally:
        state.capacity = float("inf")


def of_all_ranks(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def assert_equal_on_all_ranks(value):
    assert all(each == value for each in of_all_ranks(value))


@pytest.mark.parametrize(("micro_batches", "join"), [(1, False), (2, True)])
@on_ranks(2, device="npu")
def test_the_whole_step_fills_the_limit_and_all_ranks_decide_alike(micro_batches, join):
    lengths, options = (100, 256), {"micro_batches": micro_batches, "join": join}
    least = peak_of(lengths, "full", **options)
    limit = int(1.4 * least)
    model = hsdp(Model(), memory_limit=limit, **AUTO)
    with capacity(limit):
        *_, (chosen, plan) = steps(model, [lengths] * 4, **options)
    assert_equal_on_all_ranks((chosen, plan))
    assert set(chosen) not in ({"full"}, {"none"})
    assert plan.limit == limit and plan.activation_bytes + plan.gathered_bytes > 0.5 * (limit - least)
    assert f"{len(plan.kept)} gathered units" in str(stats(model))


@pytest.mark.parametrize("join", [pytest.param(False, marks=pytest.mark.slow), True])
@on_ranks(2, device="npu")
def test_a_longer_batch_falls_back_and_a_run_of_shorter_ones_plans_again(join):
    limit = int(1.02 * peak_of(512, "full"))
    model = hsdp(Model(), memory_limit=limit, **AUTO)
    with capacity(limit):
        seen = list(steps(model, [32] * 3 + [(32, 512)] + [(512, 500)] + [32] * 6, join=join))
    assert seen[2][0] == seen[-1][0] == ["none"] * DEPTH and seen[2][1].kept and seen[-1][1].kept
    if dist.get_rank() == 1 or not join:
        assert seen[3][0] == ["full"] * DEPTH and "No batch of this size" in seen[3][1].reason
    assert "none" not in seen[4][0] and seen[4][1].working_bytes > 2 * seen[2][1].working_bytes


@pytest.mark.slow
@on_ranks(2, device="npu")
def test_memory_that_the_program_takes_later_is_given_back():
    least = peak_of(256, "full")
    most = 2 * least
    for join in (False, True):
        model = hsdp(Model(), memory_limit=most, **AUTO)
        with capacity(most):
            training = steps(model, [256] * 5, join=join)
            before = [next(training) for _ in range(3)][-1][0]
            cache = torch.empty(int(0.9 * (most - least)) * dist.get_rank(), dtype=torch.uint8, device="npu")
            after = list(training)[-1][0]
        assert "full" not in before and "full" in after
        assert_equal_on_all_ranks(after)
        del model, cache, training


@on_ranks(2, device="npu", fake=True)
def test_several_graphs_before_one_backward_share_the_limit():
    def pairs(model, lengths):
        for length in lengths:
            (loss_of(model, length) - loss_of(model, length - 1).sin()).backward()
            model.zero_grad()
            yield choices(model)

    limit = int(1.5 * peak_of(256, "full", pairs))
    model = hsdp(Model(), memory_limit=limit, **AUTO)
    with capacity(limit):
        for _ in range(2):  # the plan is first made for one graph
            loss_of(model, 256).backward()
            model.zero_grad()
        first, *_, last = pairs(model, [256] * 3)
    assert first == ["full"] * DEPTH != last


@on_ranks(2, device="npu")
def test_a_loop_inside_one_join_is_planned_too():
    model = hsdp(Model(), **AUTO)
    optimizer = torch.optim.Adam(model.parameters())
    with model.join():
        for _ in range(3):
            loss_of(model, 16).backward()
            optimizer.step()
    assert choices(model) == ["none"] * DEPTH


@on_ranks(2, device="npu")
def test_the_default_limit_is_nine_tenths_of_the_device_less_what_others_hold():
    model = hsdp(Model(), keep_gathered="auto")
    state.backend_bytes += 2**30 * dist.get_rank()
    *_, (_, plan) = steps(model, [16] * 2)
    assert plan.limit == int(0.9 * 2**36) - 2**30 - state.backend_bytes + 2**30 * dist.get_rank()


@pytest.mark.parametrize("join", [False, True])
@on_ranks(2, device="npu")
def test_kept_units_are_gathered_once_in_a_step_and_not_in_evaluation(join):
    model = hsdp(Model(), keep_gathered="auto")
    training = steps(model, [16] * 3, micro_batches=3, join=join)
    next(training), next(training), stats(model, reset=True), next(training)
    assert {unit.gathers for name, unit in stats(model).units.items() if "layers" in name} == {1}

    @torch.no_grad()
    def evaluation_bytes(model):
        loss_of(model, 1)  # it learns what to prefetch
        resident = torch.npu.memory_allocated()
        torch.npu.reset_peak_memory_stats()
        loss_of(model, 1)
        return torch.npu.max_memory_allocated() - resident

    assert evaluation_bytes(model) == evaluation_bytes(hsdp(Model()))


@on_ranks(1, device="npu")
def test_a_step_that_cannot_fit_holds_the_least_and_says_so_once(caplog):
    model = hsdp(Model(), memory_limit="1KiB", **AUTO)
    *_, (chosen, plan) = steps(model, [64] * 3)
    assert chosen == ["full"] * DEPTH and not plan.kept and "Nothing is spare" in plan.reason
    assert caplog.text.count("exceeds memory_limit") == 1


@on_ranks(1, device="npu")
def test_a_batch_that_ran_out_of_memory_leaves_no_mark_on_the_plan():
    limit = peak_of(64, "off") * 2
    model = hsdp(Model(), memory_limit=limit, **AUTO)
    with capacity(limit):
        list(steps(model, [64] * 2))
        with pytest.raises(torch.OutOfMemoryError):
            loss_of(model, 1024)
        assert [chosen for chosen, _ in steps(model, [64] * 3)][-1] == ["none"] * DEPTH


@on_ranks(1, device="npu")
def test_after_a_planned_step_has_run_out_of_memory_the_next_holds_the_least():
    least = peak_of(256, "full")
    model = hsdp(Model(), **AUTO)
    list(steps(model, [256] * 2))
    with capacity(least):
        with pytest.raises(torch.OutOfMemoryError):
            loss_of(model, 256).backward()
        model.zero_grad()
        loss_of(model, 256).backward()


@on_ranks(2, device="npu", fake=True)
def test_a_batch_is_covered_only_by_one_that_is_as_large_in_every_way():
    model, seen = hsdp(Model(), **AUTO), []
    for shape in [(8, 8), (1, 32), (2, 8), (2, 32), (2, 32)]:
        logits = model(torch.zeros(shape, dtype=torch.long, device="npu"))
        logits /= 0.7  # this drops the output's own node from the graph
        logits.sum().backward()
        seen.append(choices(model)[0])
    assert seen == ["full", "full", "none", "full", "none"]


class Wide(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, 512), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, WIDTH))


@on_ranks(8, device="npu", fake=True)
def test_a_longer_second_forward_frees_the_weights_that_the_first_has_kept():
    def pairs(model, lengths):
        for length in (16, 16, lengths[0]):
            (loss_of(model, 16) - loss_of(model, length)).backward()
            yield model.zero_grad()

    limit = int(1.05 * peak_of(400, "off", pairs, block=Wide))
    model = hsdp(Model(Wide), keep_gathered="auto", memory_limit=limit)
    with capacity(limit):
        kept = [stats(model).memory.kept for _ in pairs(model, [400])]
    assert kept[1] and not kept[2]


@on_ranks(2, device="npu", fake=True)
def test_a_head_with_backwards_of_its_own_is_part_of_the_step():
    model = Model()
    hsdp(model, units=[Block, model.head], **AUTO)
    seen = []
    for _ in range(6):
        hidden = model.layers(model.embed(torch.zeros(8, dtype=torch.long, device="npu")))
        cut = hidden.detach().requires_grad_()
        for chunk in cut.chunk(2):
            model.head(chunk).sum().backward()
        hidden.backward(cut.grad)
        seen.append(choices(model)[0])
    assert seen == ["full"] + ["none"] * 5


@on_ranks(2, backend_timeout=30)
def test_ranks_may_generate_alone_inside_unsharded_and_may_start_idle():
    class Generating(Model):
        @torch.no_grad()
        def generate(self, ids):
            return self(ids).argmax(-1)

    model = hsdp(Generating(), memory_limit="1GiB", **AUTO)
    with model.join():
        if dist.get_rank() == 0:
            loss_of(model, 16).backward()
    ((chosen, plan),) = steps(model, [16])
    assert chosen == ["none"] * DEPTH
    model.generate(ids := torch.zeros(64, dtype=torch.long))
    with model.unsharded():
        for _ in range(dist.get_rank()):
            model.generate(ids), model(ids)
    assert stats(model).memory == plan


class Talking(Block):
    def forward(self, x):
        dist.all_reduce(mean := x.detach().mean())
        return super().forward(x + 0 * mean)


@on_ranks(2, device="npu", limit=60)
def test_peers_outside_the_mesh_fall_back_together():
    mesh = init_device_mesh("npu", (1, 2), mesh_dim_names=("data", "tensor"))["data"]
    model = hsdp(Model(Talking), mesh, **AUTO)
    seen = [chosen for chosen, _ in steps(model, [16, (16, 8), (16, 64), 16])]
    assert seen == [[choice] * DEPTH for choice in ("full", "none", "full", "none")]


def test_the_weights_do_not_depend_on_the_choices():
    def loop(t):
        model = t.shard(Model())
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        seen = set()
        for step, lengths in enumerate([(16, 8), (16, 16), (8, 200), (200, 100), *[(8, 9)] * 4]):
            with t.join(model) if step % 2 else nullcontext():
                with t.no_sync(model):
                    loss_of(model, lengths[dist.get_rank()]).backward()
                loss_of(model, 8).backward()
            t.step(model, optimizer)
            seen.update(choices(model))
            with torch.no_grad():
                loss_of(model, 4)
        assert not t.sharded or {"full", "none"} <= seen
        return weights(model)

    run_ranks(lambda: compare(loop, make_mesh(), memory_limit="1500KiB", **AUTO))


@on_ranks(2)
def test_cpu_ranks_need_a_limit_and_spend_more_of_a_larger_one():
    for limit in (None, 0.5):
        with pytest.raises(HSDPError, match='memory_limit="8GiB"'):
            hsdp(Model(), activation_checkpoint="auto", memory_limit=limit)
    seen = []
    for limit in ("1MiB", "2.75MiB", "1GiB"):
        *_, (chosen, _) = steps(hsdp(Model(), memory_limit=limit, **AUTO), [256] * 2)
        seen.append(set(chosen))
    assert seen[0] == {"full"} != seen[1] != {"none"} == seen[2]


@on_ranks(2)
def test_a_fixed_budget_is_planned_inside_join():
    model = hsdp(Model(), activation_checkpoint=ActivationCheckpointConfig("auto", memory_budget="600KiB"))
    *_, (chosen, _) = steps(model, [(16, 256)] * 2, join=True)
    assert_equal_on_all_ranks(chosen)
    assert set(chosen) not in ({"full"}, {"none"})


@on_ranks(2)
def test_a_copy_plans_for_itself_and_a_deleted_model_is_freed():
    model = hsdp(Model(), memory_limit="1GiB", **AUTO)
    list(steps(model, [16] * 2))
    twin = copy.deepcopy(model)
    (first, measuring), (_, planned) = steps(twin, [16] * 2)
    assert first == ["full"] * DEPTH and not measuring.kept and planned.kept == stats(model).memory.kept
    model = hsdp(Model(), memory_limit="1GiB", keep_gathered="auto")
    list(steps(model, [16] * 2))
    shard = weakref.ref(model.head.weight.to_local().untyped_storage())
    del model
    gc.collect()
    assert shard() is None


@on_ranks(1)
def test_auto_belongs_to_the_outermost_call():
    model = Model()
    hsdp(model.layers[0], keep_gathered="auto", memory_limit="1GiB")
    with pytest.raises(HSDPError, match="only to the last call"):
        hsdp(model)


@on_ranks(1)
def test_a_config_file_asks_for_it():
    sections = {"hsdp": {"keep_gathered": "Auto", "memory_limit": "1GiB"}, "activation_checkpoint": "auto"}
    config = Config.from_dict(Config.from_dict(sections).to_dict())
    *_, (chosen, plan) = steps(config.shard(Model()), [16] * 2)
    assert chosen == ["none"] * DEPTH and plan.limit == 2**30


def test_limits_as_people_type_them():
    typed = ["60GiB", 2**30, 6e10, 0.8, "0.8", "80%", " 80 %", 1]
    assert list(map(parse_limit, typed)) == [60 * 2**30, 2**30, 6 * 10**10, 0.8, 0.8, 0.8, 0.8, 1.0]
    for wrong in (0, -1, 80, "80", "120%", True, "lots", float("nan"), [1]):
        with pytest.raises(HSDPError, match="memory_limit must be a size"):
            parse_limit(wrong)
