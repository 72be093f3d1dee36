"""`state_dict()` through torch's own ways to save and load."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks
from safetensors.torch import save as to_safetensors
from tensor_support import as_stock, through_a_file
from torch import nn
from training import WIDTH, data, loss_of, make_mesh, sgd, train, weights, with_gradients

from hsdp_runtime import HSDPError, build_optimizer, hsdp


@pytest.mark.parametrize("build", [sgd, lambda model: build_optimizer(model, torch.optim.SGD, momentum=0.8)])
@on_ranks(2)
def test_a_state_dict_from_one_ranks_file_loads_on_all(build):
    def make():
        model = hsdp(nn.Linear(WIDTH, 4), make_mesh())
        return model, build(model)

    def step(model, optimizer):
        train(model, optimizer, [0])
        return weights(model)

    saved, resumed = make(), make()
    step(*saved)
    states = [through_a_file(each.state_dict(), from_rank=0) for each in saved]
    assert type(states[0]["weight"]) is torch.Tensor
    for each, state in zip(resumed, states, strict=True):
        each.load_state_dict(state)
    torch.testing.assert_close(step(*resumed), step(*saved), rtol=0, atol=0)
    with pytest.raises(HSDPError, match="full_state_dict"):
        to_safetensors(saved[0].state_dict())


@on_ranks(2)
def test_a_file_of_shards_loads_only_on_the_rank_that_saved_it():
    model = hsdp(nn.Linear(WIDTH, 4), make_mesh())
    before, shards = weights(model), {name: as_stock(value) for name, value in model.state_dict().items()}
    model.reset_parameters()
    model.load_state_dict(through_a_file(shards))
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)
    first_ranks = through_a_file(shards, from_rank=0)
    refusal = pytest.raises(HSDPError, match=r"another rank's shard.*save\(\).*full_state_dict")
    with refusal if dist.get_rank() else nullcontext():
        model.load_state_dict(first_ranks)


@on_ranks(2)
def test_torchs_own_checkpoints_load_into_weights_that_are_still_unsharded(tmp_path):
    plain, model = with_gradients(shard_level=2)
    dcp.async_save(model.state_dict(), checkpoint_id=tmp_path).result()
    sgd(model).step()
    with model.no_sync():
        loss_of(model(data(0))).backward()
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
        torch.testing.assert_close(model(data(0)), plain(data(0)))
