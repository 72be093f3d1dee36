"""What `hsdp()` makes of a model."""

import copy
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from training import WIDTH, Layer, Net, data, loss_of, make_mesh, sgd, weights

from hsdp_runtime import HSDPModule, ShardLevel, hsdp, stats


def test_one_process_needs_no_launcher():
    def alone():
        plain, x = Net(), torch.randn(2, WIDTH)
        model = hsdp(copy.deepcopy(plain), shard_level=ShardLevel.SHARD_OPT_GRAD)
        for each in (plain, model):
            loss_of(each(x)).backward()
            sgd(each).step()
        torch.testing.assert_close(weights(model), weights(plain))

    process = multiprocessing.get_context("fork").Process(target=alone)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


@on_ranks(4)
def test_the_model_keeps_its_names_and_shows_dtensors():
    model = Net()
    model.gain, model.row = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(1, 3))
    model.row.no_decay = True
    keys = list(model.state_dict())
    assert hsdp(model, make_mesh(2, 2)) is model
    assert isinstance(model, HSDPModule) and isinstance(model, Net) and type(model).__name__ == "Net"
    shards = list(model.parameters())
    loss_of(model(data(0))).backward()
    model(data(0))
    assert list(model.state_dict()) == keys
    assert all(
        isinstance(new, DTensor) and new is old for old, new in zip(shards, model.parameters(), strict=True)
    )
    assert model.gain.placements == (Replicate(), Replicate()) and model.gain.grad is None
    assert model.row.placements == (Replicate(), Shard(0)) and model.row.no_decay
    assert model.row.to_local().shape == (1 - dist.get_rank() % 2, 3)


@pytest.mark.parametrize(
    ("units", "expected"),
    [
        ("auto", ["layers.0", "layers.1"]),
        ((), []),
        (Layer, ["layers.0", "layers.1"]),
        ([nn.LayerNorm], ["layers.0.norm", "layers.1.norm"]),
        (lambda module: getattr(module, "out_features", 0) == 9, ["layers.0.expand", "layers.1.expand"]),
    ],
)
@on_ranks(1)
def test_ways_to_name_units(units, expected):
    assert list(stats(hsdp(Net(depth=2), units=units)).units) == ["Net", *expected]


@on_ranks(1)
def test_auto_adds_nothing_inside_or_around_existing_units():
    model = Net()
    hsdp(model.layers[0])
    hsdp(model.layers[1].expand)
    assert list(stats(hsdp(model)).units) == ["Net", "layers.0", "layers.1.expand", "layers.2"]


@on_ranks(3)
def test_a_mesh_over_some_ranks_starts_from_its_own_first():
    mesh = DeviceMesh("cpu", [1, 2])
    if dist.get_rank():
        model = nn.Linear(2, 2, bias=False)
        nn.init.constant_(model.weight, dist.get_rank())
        hsdp(model, mesh)(torch.full((2,), 1.0 * dist.get_rank())).sum().backward()
        assert model.weight.full_tensor().unique().tolist() == [1]
        assert model.weight.grad.full_tensor().unique().tolist() == [1.5]


@on_ranks(2)
def test_a_method_that_reads_no_weight_can_run_on_one_rank():
    class Decoder(Net):
        def best(self, scores):
            return scores.argmax()

    model = hsdp(Decoder())
    for step in range(2):
        output = model(data(step))
        if dist.get_rank():
            assert model.best(output) == output.argmax()
        loss_of(output).backward()
    assert stats(model).units["Decoder"].gathers == 2


@on_ranks(2)
def test_auto_finds_blocks_inside_torch_compile():
    model = Net()
    model.layers = nn.ModuleList(torch.compile(layer, backend="eager") for layer in model.layers)
    assert list(stats(hsdp(model)).units) == ["Net", "layers.0", "layers.1", "layers.2"]
