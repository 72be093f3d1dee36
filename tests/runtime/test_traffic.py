"""What is gathered, reduced and kept, counted."""

from contextlib import nullcontext
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_ranks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from training import (
    WIDTH,
    Heavy,
    Layer,
    Net,
    ShardedTrainer,
    compare,
    data,
    each,
    gradients,
    loss_of,
    make_mesh,
    sgd,
)

from hsdp_runtime import hsdp, stats

DEPTH = 8
#: The memory, in layers, that may go to a message on its way into place and to small tensors.
STAGING = 1.5
reentrant = partial(checkpoint, use_reentrant=True)
nonreentrant = partial(checkpoint, use_reentrant=False)
selective = partial(
    nonreentrant, context_fn=partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
)
WRAPPERS = {
    "none": lambda function, x: function(x),
    "reentrant": reentrant,
    "nonreentrant": nonreentrant,
    "no early stop": partial(nonreentrant, early_stop=False),
    "selective": selective,
    "nested": lambda function, x: nonreentrant(partial(nonreentrant, function), x),
    "nested reentrant": lambda function, x: reentrant(partial(reentrant, function), x),
    "mixed": lambda function, x: reentrant(partial(nonreentrant, function), x),
}


def measured_step(build):
    """For a step after the first: each layer's gathers and reductions, and the peak memory in layers.

    The tables are frozen, so nearly all memory beside the shards is gathered weights.
    """

    def measure():
        model = build(depth=DEPTH)
        for layer in model.layers:
            layer.table.requires_grad_(False)
        hsdp(model, make_mesh())
        shards = torch.npu.memory_allocated()
        for step in range(2):
            stats(model, reset=True)
            torch.npu.reset_peak_memory_stats()
            loss_of(model(data(step))).backward()
        layers = [unit for name, unit in stats(model).units.items() if name.startswith("layers.")]
        peak = (torch.npu.max_memory_allocated() - shards) / Heavy.BYTES
        return [unit.gathers for unit in layers], [unit.reductions for unit in layers], peak

    first, second = run_ranks(measure, device="npu")
    assert first[:2] == second[:2]
    return max(first, second)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_unit_with_its_own_checkpoint_is_gathered_twice_and_reduced_once(wrap):
    class Inside(Heavy):
        def widen(self, x):
            return self.expand((x * self.norm.weight) @ self.table[:WIDTH, :WIDTH]).tanh()

        def forward(self, x):
            return wrap(self.shrink, wrap(self.widen, x))

    for build in (partial(Net, Heavy, each(wrap)), partial(Net, Inside)):
        run_ranks(lambda build=build: compare(lambda t: t.fit(t.shard(build())), make_mesh()))
        gathers, reductions, peak = measured_step(build)
        assert gathers == [2] * (DEPTH - 1) + [1]  # the last is still there when backward starts
        assert reductions == [1] * DEPTH
        assert 1 < peak < 2 + STAGING


@pytest.mark.parametrize("wrap", [reentrant, nonreentrant], ids=["reentrant", "nonreentrant"])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_checkpoint_over_many_units_keeps_few_resident(wrap, frozen):
    def build(layer=Heavy, depth=DEPTH):
        model = Net(layer, lambda layers, x: wrap(torch.nn.Sequential(*layers), x), depth)
        model.layers.requires_grad_(not frozen)
        return model

    run_ranks(lambda: compare(lambda t: t.fit(t.shard(build(Layer))), make_mesh(), levels=[3]))
    gathers, reductions, peak = measured_step(build)
    assert max(gathers) <= 3
    assert reductions == [0 if frozen else 1] * DEPTH
    # One in backward, one prefetched, one being replayed, and the first, which the replay keeps.
    assert peak < 4 + STAGING


def test_units_whose_inputs_need_no_gradient_are_reduced_and_freed_on_time():
    build = partial(Net, Heavy, lambda layers, x: sum(layer(x.detach()) for layer in layers))
    gathers, reductions, peak = measured_step(build)
    assert (max(gathers), reductions) == (2, [1] * DEPTH)
    assert peak < 2 + STAGING


def test_a_parent_that_looks_at_each_layers_weight_keeps_few_resident():
    build = partial(Net, Heavy, each(lambda layer, x: layer(x.to(layer.expand.weight.dtype))))
    gathers, reductions, peak = measured_step(build)
    assert (max(gathers), reductions) == (2, [1] * DEPTH)
    assert peak < 3 + STAGING


@on_ranks(4)
def test_the_levels_differ_as_documented():
    mesh = make_mesh(2, 2)
    # Gathers, reduce-scatters and all-reduces: after two deferred micro-batches, and after the third.
    expected = {1: [(1, 0, 0), (1, 1, 1)], 2: [(1, 2, 0), (1, 3, 1)], 3: [(4, 2, 0), (6, 3, 1)]}
    for level, counts in expected.items():
        model = hsdp(Net(), mesh, level)
        seen = []
        for micro in range(3):
            with model.no_sync() if micro < 2 else nullcontext():
                loss_of(model(data(micro))).backward()
            layer = stats(model).units["layers.0"]
            seen.append((layer.gathers, layer.reductions, layer.all_reduces))
        assert seen[1:] == counts


@pytest.mark.parametrize(("level", "weights", "gradients"), [(1, 1, 1), (2, 1, 0.5), (3, 0, 0.5)])
@on_ranks(2, device="npu")
def test_the_levels_keep_what_is_documented(level, weights, gradients):
    """`weights` and `gradients` are the share of a layer that stays, beside its shard, inside `no_sync()`."""

    def layers_held(depth):
        model = hsdp(Net(Heavy, depth=depth), mesh, level)
        models.append(model)  # so that no memory is freed while the next one is measured
        shards, held = torch.npu.memory_allocated(), []
        for context in (model.no_sync, nullcontext):
            with context():
                loss_of(model(data(0))).backward()
            held.append((torch.npu.memory_allocated() - shards) / Heavy.BYTES)
        return torch.tensor(held)

    mesh, models = make_mesh(), []
    # What two depths share, such as pooled buffers, cancels out.
    deferred, final = ((layers_held(DEPTH + 4) - layers_held(DEPTH)) / 4).tolist()
    assert deferred == pytest.approx(weights + gradients, abs=0.2)
    # The weights go, and the gradient's shard stays. At level 1 the pool may keep the whole one's buffer.
    assert 0.4 < final < 0.7 + (level == 1)


@on_ranks(2)
def test_lora_reduces_only_the_adapters(monkeypatch):
    def build():
        model = Net()
        model.layers[0].big = torch.nn.Linear(512, 512)
        config = peft.LoraConfig(r=2, target_modules=["expand"], init_lora_weights=False)
        return peft.inject_adapter_in_model(config, model)

    monkeypatch.setenv("HSDP_STANDARD_COLLECTIVES", "1")
    mesh = make_mesh()
    compare(lambda t: t.fit(t.shard(build())), mesh)
    model = hsdp(build(), mesh, 2)
    loss = loss_of(model(data(0)))
    stats(model, reset=True)
    loss.backward()
    units = stats(model).units
    assert (units["Net"].reductions, units["Net"].shard_bytes) == (0, 0)
    assert (units["layers.0"].reductions, units["layers.0"].shard_bytes) == (1, 2 * 512)


@on_ranks(4)
def test_blocking_collectives_and_any_prefetch_depth_give_the_same_bits(collectives):
    mesh, results = make_mesh(2, 2), []
    for options in ({}, {"comm_async": False}, {"prefetch": 0}, {"prefetch": 3}):
        torch.manual_seed(0)
        trainer = ShardedTrainer(mesh, 3, **options)
        results.append(trainer.fit(trainer.net(run=each(lambda layer, x: layer(layer(layer(x)) / 3)))))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("depth", [0, 1, 3])
@on_ranks(2)
def test_prefetch_follows_the_order_of_execution(depth):
    order = [3, 0, 5, 1, 4, 2]
    model = Net(run=lambda layers, x: torch.nn.Sequential(*(layers[index] for index in order))(x), depth=6)
    hsdp(model, make_mesh(), prefetch=depth)
    loss_of(model(data(0))).backward()
    seen = []

    def note(*_):
        seen.append(
            [index for index in order[:-1] if stats(model).units[f"layers.{index}"].gathers > len(seen)]
        )

    model.layers[order[0]].register_forward_hook(note)
    model.layers[order[-2]].register_full_backward_pre_hook(note)
    stats(model, reset=True)
    loss_of(model(data(0))).backward()
    assert seen == [order[: 1 + depth], order[-2 - depth : -1]]


@pytest.mark.parametrize("shape", [(1,), (3,), (3, 1), (1, 3)])
def test_meshes(shape, collectives):
    @on_ranks(max(shape))
    def check():
        compare(lambda t: t.fit(t.net()), make_mesh(*shape))

    check()


@on_ranks(2)
def test_large_parameters_are_gathered_straight_into_place(collectives):
    class Large(Layer):
        def __init__(self):
            super().__init__()
            self.even, self.odd = (torch.nn.Parameter(torch.randn(rows, 512) / 30) for rows in (1024, 1023))

        def forward(self, x):
            return super().forward(x) + (x @ self.even[-5:] @ self.odd[-5:].t())

    compare(lambda t: t.fit(t.net(Large, each(nonreentrant))), make_mesh(), atol=1e-5)


@on_ranks(2)
def test_grad_scale_multiplies_the_average():
    mesh, results = make_mesh(), []
    for scale in (1, 0.25):
        torch.manual_seed(0)
        model = hsdp(Net(), mesh, grad_scale=scale)
        loss_of(model(data(0))).backward()
        results.append({name: grad / scale for name, grad in gradients(model).items()})
    torch.testing.assert_close(*results, rtol=0, atol=0)


@on_ranks(2)
def test_ranks_that_only_skip_units_in_join_cause_no_extra_collectives():
    skipped = []
    # Run against the order of registration, which the first step has to learn.
    model = Net(
        run=lambda layers, x: each(lambda layer, x: x if layer in skipped else layer(x))(layers[::-1], x),
        depth=5,
    )
    hsdp(model, make_mesh())
    optimizer = sgd(model)
    for step, skips in enumerate([([], []), ([1, 2], []), ([4], [0]), ([0, 2, 4], [1, 3]), (range(5), [])]):
        skipped[:] = [model.layers[index] for index in skips[dist.get_rank()]]
        stats(model, reset=True)
        with model.join():
            loss_of(model(data(step))).backward()
        optimizer.step()
        assert all(unit.gathers <= 2 and unit.reductions == 1 for unit in stats(model).units.values()), skips


@on_ranks(2)
def test_ranges_can_be_switched_on_for_a_profiler_that_torch_does_not_know_of(monkeypatch):
    model, names = hsdp(Net(), make_mesh()), []
    monkeypatch.setattr(
        torch.autograd.profiler, "record_function", lambda name: nullcontext(names.append(name))
    )
    model(data(0))
    assert not names
    monkeypatch.setattr("hsdp_runtime.compat.autograd._ALWAYS_PROFILED", True)
    model(data(0))
    assert "hsdp::gather layers.1" in names


@on_ranks(2)
def test_stats_print_as_a_table_and_ranges_show_in_the_profiler():
    model = hsdp(Net(), make_mesh(), activation_checkpoint="selective")
    with torch.profiler.profile() as profile:
        loss_of(model(data(0))).backward()
    names = {event.name for event in profile.events()}
    assert {"hsdp::gather layers.1", "hsdp::reduce_scatter layers.1", "hsdp::finish gradients"} <= names
    unit = stats(model).units["layers.1"]
    assert (unit.shard_bytes, unit.replicate_bytes) == (3 * 2 * 512, 0)
    assert unit.wait_seconds > 0
    assert unit.peak_resident_bytes >= 4 * sum(param.numel() for param in model.layers[1].parameters())
    rows = [line.split()[:3] for line in str(stats(model)).splitlines()]
    assert ["layers.1", "2", "1"] in rows
    assert ["layers.1", "selective"] in [row[:2] for row in rows]
