"""Pipelines of sharded stages train as the whole, unsharded model does."""

import math

import pytest
import torch
import torch.distributed as dist
from pipeline_models import MICRO_BATCHES, Chain, Pipeline, adamw, batch, pipeline_mesh, train_whole
from ranks import on_ranks, rank_device
from torch import nn
from torch.distributed import pipelining
from torch.distributed.pipelining import (
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
    ScheduleLoopedBFS,
)
from training import gradients

from hsdp_runtime import HSDPError, clip_grad_norm_, hsdp
from hsdp_runtime.integrations.pipelining import HSDPStage
from hsdp_runtime.model import units_in

slow = pytest.mark.slow


def compare(meshes, schedule, norm_type=2.0, build=Chain, **options):
    whole, pipeline = build().to(rank_device()), Pipeline(meshes, schedule, build=build, **options)
    expected = train_whole(whole, adamw(whole.parameters()), range(2), norm_type)
    torch.testing.assert_close(pipeline.train([adamw(pipeline.params)], range(2), norm_type), expected)
    assert min(expected) > 0.1  # so the gradients were clipped
    pipeline.assert_equals(whole)


@pytest.mark.parametrize(
    "recompute", [None, pytest.param("full", marks=slow), pytest.param("selective", marks=slow)]
)
@pytest.mark.parametrize(
    "schedule",
    [
        pytest.param(ScheduleGPipe, marks=slow),
        pytest.param(Schedule1F1B, marks=slow),
        ScheduleInterleaved1F1B,
    ],
)
@on_ranks(4)
def test_every_level_gives_the_unsharded_result(schedule, recompute):
    meshes = pipeline_mesh(2, 2)
    for level in (1, 2, 3):
        compare(meshes, schedule, shard_level=level, activation_checkpoint=recompute)


@slow
@on_ranks(8)
def test_stages_with_replicas():
    meshes = pipeline_mesh(2, 2, 2)
    for level in (1, 3):
        compare(meshes, ScheduleLoopedBFS, math.inf, shard_level=level, cpu_offload=level == 3)


@slow
@pytest.mark.parametrize("schedule", [ScheduleGPipe, Schedule1F1B, ScheduleInterleaved1F1B])
@on_ranks(4, device="npu")
def test_on_a_device(schedule):
    meshes = pipeline_mesh(2, 2)
    for options in ({"shard_level": 1}, {"shard_level": 2}, {"activation_checkpoint": "full"}):
        compare(meshes, schedule, **options)


@slow
@pytest.mark.parametrize("frozen", [("first", "layers.0", "layers.1"), ("layers.2", "layers.3", "last")])
@on_ranks(4)
def test_a_whole_stage_is_frozen(frozen):
    def build(*args):
        module = Chain(*args)
        for name, param in module.named_parameters():
            param.requires_grad_(not name.startswith(frozen))
        return module

    meshes = pipeline_mesh(2, 2)
    for level in (1, 2, 3):
        compare(meshes, Schedule1F1B, build=build, shard_level=level)


@slow
@on_ranks(4)
def test_weights_that_stay_gathered_follow_the_optimizer():
    compare(pipeline_mesh(2, 2), ScheduleInterleaved1F1B, keep_gathered="1MiB")


@on_ranks(4)
def test_micro_batches_travel_as_under_no_sync():
    def counts(module):
        return [dict(unit.traffic.counts) for unit in units_in(module)]

    meshes = pipeline_mesh(2, 2)
    for level in (1, 2):
        pipeline = Pipeline(meshes, ScheduleGPipe, shard_level=level)
        pipeline.train([optimizer := adamw(pipeline.params)], [0])
        before = counts(pipeline.modules[0])
        pipeline.train([optimizer], [1])
        for old, new in zip(before, counts(pipeline.modules[0]), strict=True):
            assert new["all-gather"] - old["all-gather"] == 1
            assert new["reduce-scatter"] - old["reduce-scatter"] == (1 if level == 1 else MICRO_BATCHES)


@on_ranks(4)
def test_evaluation_and_accumulation_over_steps():
    pipeline, whole = Pipeline(pipeline_mesh(2, 2), shard_level=1, scale_grads=False), Chain()
    (module,) = pipeline.modules
    with module.no_sync():
        pipeline.run(0)
    pipeline.run(1)
    for x, target in map(batch, (0, 1)):
        (nn.functional.mse_loss(whole(x), target) * MICRO_BATCHES).backward()
    actual = gradients(module)
    torch.testing.assert_close(actual, {name: gradients(whole)[name] for name in actual})
    module.zero_grad()

    with torch.no_grad():
        output = pipeline.run(2, "eval")
    if pipeline.stages[0].is_last:
        torch.testing.assert_close(output, whole(batch(2)[0]).chunk(2)[pipeline.mesh.get_local_rank()])
    module(batch(0)[0]).sum().backward()  # evaluation has not left the module inside no_sync()
    assert all(grad.isfinite().all() for grad in gradients(module).values())


@on_ranks(4)
def test_what_cannot_work_is_refused_on_every_rank():
    meshes, cpu = pipeline_mesh(2, 2), torch.device("cpu")
    with pytest.raises(HSDPError, match="ScheduleInterleavedZeroBubble computes the gradients"):
        Pipeline(meshes, pipelining.ScheduleInterleavedZeroBubble).run(0)
    with pytest.raises(HSDPError, match="not a plain Chain"):
        HSDPStage(Chain(), 0, 4, cpu)
    module = hsdp(Chain(), meshes[1])
    with pytest.raises(HSDPError, match="dw_builder"):
        HSDPStage(module, 0, 4, cpu, dw_builder=lambda: print)
    with pytest.raises(HSDPError, match="This schedule"):
        HSDPStage(module, 0, 4, cpu).backward_one_chunk(0, full_backward=False)
    with pytest.raises(HSDPError, match="process group across the pipeline's stages"):
        clip_grad_norm_(module.parameters(), 1.0, group=[0, 2])
    compare(meshes, Schedule1F1B)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_one_norm_over_all_stages(device):
    @on_ranks(4, device=device)
    def check():
        across, mesh = pipeline_mesh(2, 2)
        stage = across.get_local_rank()
        module = hsdp(nn.Linear(3, 4, bias=False), mesh)
        for group in (across, across.get_group(), dist.group.WORLD):
            for order, expected in [(2, 60**0.5), (1, 36.0), (math.inf, 2.0)]:
                module.zero_grad()
                (module(torch.ones(3, device=rank_device())).sum() * (1 + stage)).backward()
                assert clip_grad_norm_(module.parameters(), 1, order, group=group).item() == pytest.approx(
                    expected
                )
                torch.testing.assert_close(
                    gradients(module)["weight"].cpu(), torch.full((4, 3), (1 + stage) / expected)
                )
        if stage == 0:  # as if it were frozen
            module.zero_grad()
        assert clip_grad_norm_(module.parameters(), 9, math.inf, group=across).item() == pytest.approx(1.0)

    check()
