"""What `join()` costs. tests/runtime/loops/joined.py checks what it computes."""

import random
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from ranks import host_messages, on_ranks
from training import Net, compare, data, each, loss_of, make_mesh
from virtual_npu.timeline import watch

from hsdp_runtime import hsdp, stats


@on_ranks(2)
def test_ranks_that_keep_agreeing_exchange_a_few_messages_whatever_the_depth(monkeypatch):
    monkeypatch.setenv("HSDP_STANDARD_COLLECTIVES", "1")

    def step():
        for sync in (False, True):
            model.set_requires_grad_sync(sync)
            with model.join():
                loss_of(model(data(0))).backward()
        with model.join(), torch.no_grad():
            model(data(0))

    model = hsdp(Net(depth=24), make_mesh())
    first, _, third = (len(host_messages(step)) for _ in range(3))
    assert first > 100 and third <= 15
    assert stats(model).units["layers.0"].gathers == 3 * 5


@pytest.mark.parametrize("seed", range(3))
@on_ranks(4, backend_timeout=30)
def test_ranks_may_leave_a_path_that_they_had_kept_to(seed):
    def loop(t):
        path = []
        model = t.net(run=lambda layers, x: each(lambda layer, x: layer(x) / 2)([layers[i] for i in path], x))

        def backward(step):
            draw = random.Random(f"{seed} {step} {dist.get_rank()}")
            strays = step in (2, 5, 10) and draw.random() < 0.6
            path[:] = draw.choices(range(3), k=draw.randrange(5)) if strays else range(3)
            model.layers[1].norm.requires_grad_(not strays or draw.random() < 0.5)
            with t.join(model):
                for micro in range(draw.randrange(3) if strays else 1):
                    loss_of(model(data(10 * step + micro))).backward()
            model.requires_grad_(True)

        return t.fit(model, backward, steps=12)

    compare(loop, make_mesh(2, 2), atol=1e-5)


@on_ranks(4, device="npu")
def test_replicas_average_while_backward_goes_on():
    model = hsdp(Net(depth=4), make_mesh(2, 2))
    batch = data(0)
    with watch() as device, model.join():
        loss_of(model(batch)).backward()
        device.mark("end of backward")
    kinds = [entry.label or entry.kind for entry in device.trace if entry.action in ("issue", "mark")]
    assert kinds[: kinds.index("end of backward")].count("all_reduce") == 4


@on_ranks(2, backend_timeout=20)
def test_ranks_agree_on_kept_views_after_one_ran_no_forward():
    def loop(t):
        views = []
        model = t.net(run=each(lambda layer, x: views.append(layer.expand.weight.detach()) or layer(x)))

        def backward(step):
            with model.join() if t.sharded else nullcontext(), torch.no_grad():
                if dist.get_rank() == 0:
                    model(data(step + 9))
            loss_of(model(data(step))).backward()

        return t.fit(model, backward)

    compare(loop, make_mesh())


@pytest.mark.parametrize("level", [1, 2])
@on_ranks(2)
def test_weights_stay_gathered_between_blocks_until_any_rank_writes_its_shard(level):
    model = hsdp(Net(), make_mesh(), level)

    def block():
        with model.no_sync(), model.join():
            loss_of(output := model(data(0))).backward()
        return output.detach()

    before = block()
    assert torch.equal(block(), before) and stats(model).units["layers.1"].gathers == 1
    if dist.get_rank() == 0:
        model.layers[1].shrink.bias.to_local().detach().add_(1)
    assert not torch.allclose(block(), before)
