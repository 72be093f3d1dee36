"""One rank runs out of memory inside `join()`, and all ranks go on."""

import gc
import itertools
import os
from contextlib import contextmanager, nullcontext
from functools import partial
from math import inf
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_ranks
from torch.utils.checkpoint import checkpoint
from training import Heavy, Net, compare, data, each, loss_of, make_mesh
from virtual_npu import timeline

from hsdp_runtime import HSDPError, hsdp

BF16 = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
SETUPS = {
    "level 3": {"activation_checkpoint": "full", **BF16},
    "level 2, in fp16 messages": {"shard_level": 2, "reduce_dtype": torch.float16},
    "level 1": {"shard_level": 1, **BF16},
    "over replicas": {"shard_over_replicas": True, **BF16},
    "offload": {"cpu_offload": True, **BF16},
    "blocking": {"comm_async": False, "activation_checkpoint": "selective"},
}
#: Set this to 1 to fail every allocation in every set-up.
STRIDE = int(os.environ.get("HSDP_TEST_ALLOCATION_STRIDE", 29))


@contextmanager
def allocation_fails(number, stays_full):
    """With `stays_full`, the device then has only as much memory as is known to have fitted."""
    levels, allocated = [0], timeline.allocated

    def counted(tensor):
        if tensor.untyped_storage().nbytes():
            levels.append(torch.npu.memory_allocated())
            if len(levels) == number + 2:
                timeline.state.capacity = max(*levels[:-1], levels[-1] - 1) if stays_full else inf
                raise torch.OutOfMemoryError("NPU out of memory")
        return allocated(tensor)

    with patch.object(timeline, "allocated", counted), patch.object(timeline.state, "capacity", inf):
        yield


def block(model, batches):
    """The loss stays in this frame, and with it the graph."""
    with model.join():
        for index, batch in enumerate(batches):
            with model.no_sync() if index < len(batches) - 1 else nullcontext():
                loss = loss_of(model(batch))
                loss.backward()


def gradients_of(model, batches):
    block(model, batches)
    found = [param.grad.to_local().cpu() for param in model.parameters()]
    model.zero_grad()
    return found


def fail_in_turn(model, batches, stride, stays_full=True):
    """Returns the messages. After each failure, a step must give what it gave before there was any."""
    expected, messages = gradients_of(model, batches), []
    for number in itertools.count(0, stride):
        with allocation_fails(number if dist.get_rank() == 1 else inf, stays_full):
            try:
                block(model, batches)
                return messages
            except torch.OutOfMemoryError as error:
                assert isinstance(error, HSDPError) and str(error).startswith("Rank 1 ran out of memory")
                messages.append(str(error))
        model.zero_grad()
        # After this step the ranks agree on whole runs of collectives again.
        torch.testing.assert_close(gradients_of(model, batches), expected, msg=f"allocation {number}")


@pytest.mark.slow
@pytest.mark.parametrize("stays_full", [False, True])
@on_ranks(2, device="npu", limit=900)
def test_every_allocation_of_a_step_may_fail(stays_full):
    model = hsdp(Net(run=each(partial(checkpoint, use_reentrant=False)), depth=2), make_mesh(), **BF16)
    messages = "\n".join(fail_in_turn(model, [data(0)], 1 if stays_full else 3, stays_full))
    for place in ("forward of 'layers.1'", "backward of 'layers.0'", "replay of 'layers.1'"):
        assert f"in the {place}." in messages


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
@on_ranks(4, device="npu", limit=900)
def test_allocations_may_fail_in_every_setup(setup, monkeypatch):
    monkeypatch.setattr("hsdp_runtime.routes.layout._large_bytes", lambda *_: 2**16)
    monkeypatch.setattr("hsdp_runtime.routes.reduce._LARGEST_EXCHANGE_BYTES", 2**17)
    monkeypatch.setattr("hsdp_runtime.routes.reduce._EXCHANGE_PIECE_BYTES", 2**16)
    model = hsdp(Net(Heavy, depth=2), make_mesh(2, 2), **SETUPS[setup])
    assert len(fail_in_turn(model, [data(0), data(1)], STRIDE)) > 5


@pytest.mark.slow
@on_ranks(3, device="npu", limit=900)
def test_a_rank_may_fail_while_it_serves_the_others():
    def run(layers, x):
        for index in [(0, 1), (1,), (1, 0, 0)][dist.get_rank()]:
            x = layers[index](x)
        return x

    model = hsdp(Net(run=run, depth=2), make_mesh(), **BF16)
    assert len(fail_in_turn(model, [data(0), data(1)][: 2 - dist.get_rank() % 2], STRIDE // 2 + 1)) > 5


@on_ranks(2, device="npu")
def test_the_error_says_what_held_the_memory():
    messages = fail_in_turn(hsdp(Net(depth=1), make_mesh()), [data(0)], stride=23)
    for part in ("of parameter shards", "of gradients", "of gathered weights", "of activations"):
        assert messages and all(part in message for message in messages)


def test_training_goes_on_to_the_weights_of_a_run_that_skipped_the_batch():
    class Full(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, grad):
            raise torch.OutOfMemoryError("out of memory")

    def loop(t):
        failing = []
        model = t.net(run=each(lambda layer, x: Full.apply(layer(x)) if layer in failing else layer(x)))

        def backward(step):
            if step == 2 and hasattr(model, "join"):
                failing[:] = [model.layers[1]] if dist.get_rank() else []
                with pytest.raises(torch.OutOfMemoryError, match=r"Rank 1 .* backward of 'layers.[12]'"):
                    block(model, [data(99)])
                failing.clear()
                model.zero_grad()
            with t.join(model):
                loss_of(model(data(step))).backward()

        return t.fit(model, backward, steps=4)

    run_ranks(lambda: compare(loop, make_mesh()))


@on_ranks(2, device="npu")
def test_a_batch_that_does_not_fit_on_one_rank_can_be_split():
    model, batch = hsdp(Net(depth=2), make_mesh()), data(0, rows=4096 if dist.get_rank() else 8)
    torch.npu.reset_peak_memory_stats()
    expected = gradients_of(model, [batch])
    gc.disable()  # a failed attempt's memory must be free as soon as its error is
    capacity = 0.8 * torch.npu.max_memory_allocated() if dist.get_rank() else inf
    with patch.object(timeline.state, "capacity", capacity):
        for parts in (1, 2, 4):
            try:
                with model.join():
                    for part in batch.chunk(parts):
                        (loss_of(model(part)) * len(part) / len(batch)).backward()
            except torch.OutOfMemoryError:
                model.zero_grad()
            else:
                break
    assert parts == 2
    torch.testing.assert_close([param.grad.to_local().cpu() for param in model.parameters()], expected)
