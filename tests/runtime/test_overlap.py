"""The order of work on the virtual NPU, on a 2 x 2 mesh."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_ranks
from training import Layer, Net, ShardedTrainer, Trainer, data, loss_of, make_mesh, sgd, weights
from virtual_npu.timeline import watch
from virtual_npu.watching import Race

from hsdp_runtime import hsdp

DEPTH = 4


def traced_step(mesh, layer=Layer, **options):
    """The second step's trace, with marks where layers compute."""
    with watch() as device:
        model = hsdp(Net(layer, depth=DEPTH), mesh, **options)
        for index, block in enumerate(model.layers):

            def mark(module, args, output, index=index):
                device.mark(f"forward {index}")
                output.register_hook(lambda grad: device.mark(f"backward {index}"))

            block.expand.register_forward_hook(mark)
        optimizer = sgd(model)
        for batch in (data(0), data(1)):
            device.trace.clear()
            loss_of(model(batch)).backward()
            optimizer.step()
        return list(device.trace)


def spans(trace, kind):
    """The positions at which each collective of this kind was issued and waited for."""
    at = {(entry.action, entry.number): index for index, entry in enumerate(trace) if entry.kind == kind}
    return [(index, at["wait", number]) for (action, number), index in at.items() if action == "issue"]


def compute_during(trace, kind):
    return [
        [entry.label for entry in trace[start:end] if entry.action == "mark"]
        for start, end in spans(trace, kind)
    ]


def device_reads(trace):
    return [entry for entry in trace if entry.action == "synchronize"]


@on_ranks(4, device="npu")
def test_collectives_overlap_compute():
    trace = traced_step(make_mesh(2, 2))
    forward = [[f"forward {index}"] for index in range(DEPTH - 1)]
    backward = [[f"backward {index}"] for index in reversed(range(DEPTH))]
    assert compute_during(trace, "all_gather") == [[], [], *forward, *backward[:-1]]
    assert compute_during(trace, "reduce_scatter")[: DEPTH - 1] == backward[1:]

    last_compute = max(index for index, entry in enumerate(trace) if entry.action == "mark")
    averages = spans(trace, "all_reduce")
    assert len(averages) == DEPTH + 1
    assert all(waited > last_compute for _, waited in averages)
    assert sum(issued < last_compute for issued, _ in averages) == DEPTH - 2

    next_gathers = spans(trace, "all_gather")[-(DEPTH - 1) :]
    assert all(
        gather[0] < scatter[0]
        for gather, scatter in zip(next_gathers, spans(trace, "reduce_scatter"), strict=False)
    )
    assert not device_reads(trace)


@on_ranks(4, device="npu")
def test_without_comm_async_no_reduction_overlaps_compute():
    trace = traced_step(make_mesh(2, 2), comm_async=False)
    assert not any(compute_during(trace, "reduce_scatter") + compute_during(trace, "all_reduce"))


def test_ranks_issue_the_same_sequence_and_none_reads_the_device_for_a_missing_gradient():
    class Partly(Layer):
        def forward(self, x):
            return self.shrink(self.expand(x)) if dist.get_rank() == 3 else super().forward(x)

    def run():
        trace = traced_step(make_mesh(2, 2), Partly)
        issued = [(entry.kind, entry.numel, entry.dtype) for entry in trace if entry.action == "issue"]
        return issued, len(device_reads(trace))

    sequences, reads = zip(*run_ranks(run, 4, device="npu"), strict=True)
    assert sequences[0] and all(sequence == sequences[0] for sequence in sequences)
    assert reads == (0, 0, 0, 0)


@on_ranks(4, device="npu")
def test_join_never_waits_for_the_device():
    model = hsdp(Net(), make_mesh(2, 2))
    batches = [data(micro) for micro in range(1 + dist.get_rank() % 2)]
    with watch() as device, model.join():
        for batch in batches:
            loss_of(model(batch)).backward()
    assert not device.host_waits


@on_ranks(4, device="npu")
def test_every_wait_for_a_collective_is_needed():
    mesh = make_mesh(2, 2)

    def watched_step(trainer, skip_wait=None):
        torch.manual_seed(0)
        model = trainer.net(depth=2)
        with watch(skip_wait) as device:
            loss_of(model(data(0))).backward()
            trainer.step(model, sgd(model))
        return model, [wait.kind for wait in device.waits]

    expected, _ = watched_step(Trainer())
    model, waits = watched_step(ShardedTrainer(mesh, 3))
    torch.testing.assert_close(weights(model), weights(expected))
    collectives = {"all_gather", "reduce_scatter", "all_reduce"}
    assert collectives <= set(waits)
    last_average = max(index for index, kind in enumerate(waits) if kind == "all_reduce")
    for skipped, kind in enumerate(waits):
        if kind not in collectives or (kind == "all_reduce" and skipped < last_average):
            continue  # a group works in order, so the wait for the last all-reduce covers the others
        with pytest.raises(Race):
            watched_step(ShardedTrainer(mesh, 3), skipped)
