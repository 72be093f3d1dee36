"""`unsharded(readonly=True)`."""

import pytest
import torch
import torch.distributed as dist
from ranks import host_messages, on_ranks
from torch.testing import assert_close
from training import Heavy, Net, data, gradients, loss_of, make_mesh, sgd, weights

from hsdp_runtime import HSDPError, hsdp, offload, stats


def mixed(layer=Heavy, shape=(), depth=2, **options):
    torch.manual_seed(0)
    return hsdp(Net(layer, depth=depth), make_mesh(*shape), param_dtype=torch.bfloat16, **options)


def check_rollouts(model):
    with torch.no_grad():
        expected = model(data(0))
    stats(model, reset=True)
    with torch.inference_mode(), model.unsharded(readonly=True):
        assert model.last.weight.dtype is torch.bfloat16
        for _ in range(1 + dist.get_rank()):
            assert not host_messages(lambda: assert_close(model(data(0)), expected, rtol=0, atol=0))
    assert {unit.gathers for unit in stats(model).units.values()} == {1}
    loss_of(model(data(1))).backward()


@on_ranks(2, device="npu")
def test_it_gathers_once_and_holds_little_more_than_the_model_in_the_compute_dtype():
    model = mixed(depth=12)
    torch.npu.reset_peak_memory_stats()
    idle = torch.npu.memory_allocated()
    with torch.no_grad(), model.unsharded(readonly=True):
        model(data(0))
    assert torch.npu.max_memory_allocated() - idle < 1.2 * 2 * sum(x.numel() for x in model.parameters())
    check_rollouts(model := mixed(shard_level=1))
    offload(model)
    check_rollouts(model)


@pytest.mark.slow
@on_ranks(4)
def test_over_replicas():
    check_rollouts(mixed(shape=(2, 2), shard_over_replicas=True))


@on_ranks(2)
def test_training_inside_and_what_is_refused():
    model, twin = mixed(), mixed()
    with model.unsharded(readonly=True):
        for each in (model, twin):
            loss_of(each(data(0))).backward()
    assert_close(gradients(model), gradients(twin))
    optimizer = sgd(model)
    sgd(twin).step()
    with torch.no_grad(), model.unsharded(readonly=True):
        optimizer.step()
        assert_close(model(data(1)), twin(data(1)), rtol=0, atol=0)
        with pytest.raises(HSDPError, match="Leave that block first"), model.unsharded():
            pass

    before = weights(model)
    with pytest.raises(HSDPError, match=r"'last.bias' was edited.*writeback"), model.unsharded(readonly=True):
        model.last.bias.data.add_(1)
    with torch.no_grad(), model.unsharded(writeback=False, readonly=True):
        model.last.bias.add_(1)
    assert_close(weights(model), before, rtol=0, atol=0)
    with torch.no_grad(), model.unsharded(), model.unsharded(readonly=True):
        model.last.bias.add_(1)
    assert_close(weights(model)["last.bias"], before["last.bias"] + 1)
