"""An RL loop begins by generating, so the drop-in's model has not run yet."""

from functools import partial

import torch
from ranks import host_messages, on_ranks
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.testing import assert_close
from training import Net, data, loss_of, make_mesh, sgd, weights

from hsdp_runtime import offload, reload, stream_weights
from hsdp_runtime.integrations.fsdp2 import fully_shard


def build(mesh, **options):
    torch.manual_seed(0)
    model = Net(depth=2)
    whole = {name: value.cpu().clone() for name, value in model.state_dict().items()}
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model, sgd(model), whole


def step(model, optimizer):
    loss_of(model(data(0))).backward()
    optimizer.step()
    return {name: value.cpu() for name, value in weights(model).items()}


def devices(model):
    return {param.to_local().device.type for param in model.parameters()}


@on_ranks(2, device="npu")
def test_offload_reload_and_stream():
    mesh = make_mesh()
    expected = step(*build(mesh)[:2])
    for then in ("reload", "stream", "forward", "to"):
        before = torch.npu.memory_allocated()
        model, optimizer, whole = build(mesh)
        if then == "to":
            model.to("cpu")
        else:
            assert not host_messages(partial(offload, model, optimizer))
        assert torch.npu.memory_allocated() <= before
        if then == "stream":
            with torch.inference_mode():
                assert_close(dict(stream_weights(model)), whole, rtol=0, atol=0, check_device=False)
        elif then == "forward":
            with torch.no_grad():
                model(data(0))
        assert devices(model) == {"cpu"}
        assert not host_messages(partial(reload, model, optimizer))
        assert devices(model) == {"npu"}
        assert_close(step(model, optimizer), expected, rtol=0, atol=0)
        del model, optimizer

    model, optimizer, whole = build(mesh, offload_policy=CPUOffloadPolicy())
    offload(model, optimizer)
    reload(model, optimizer)
    assert devices(model) == {"cpu"}
    assert_close(dict(stream_weights(model)), whole, rtol=0, atol=0, check_device=False)
