"""Layout findings: each kind of fault is planted and found."""

import json
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from optim_support import OddShapes, backward, local, sharded, train
from ranks import on_ranks
from torch import nn, optim
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from hsdp_runtime import (
    HSDPError,
    build_optimizer,
    flatten_tensor_layouts,
    hsdp,
    snapshot_training_layout,
    tensor_layout,
    validate_optimizer_layout,
)


def trained(**options):
    model = sharded(torch.bfloat16, **options)
    optimizer = build_optimizer(model, optim.AdamW, fp32_main_params=True, swap=True)
    backward(model, 0)
    optimizer.step()
    return model, optimizer


def rebuilt(tensor, part=None, mesh=None, placement=None, shape=None):
    shape = torch.Size(shape or tensor.shape)
    return DTensor.from_local(
        local(tensor) if part is None else part,
        mesh or tensor.device_mesh,
        [placement or Shard(0)],
        shape=shape,
        stride=torch.empty(shape).stride(),
    )


def found(model, optimizer):
    findings = validate_optimizer_layout(model, optimizer)
    for finding in findings:
        assert finding.parameter in finding.message and finding.why_unsafe and finding.remedy in str(finding)
        assert json.loads(json.dumps(finding.facts)) == finding.facts
    return [(finding.parameter, finding.facts["tensor"], finding.facts["kind"]) for finding in findings]


@on_ranks(2)
def test_each_fault_is_found_in_each_tensor_under_every_tied_name():
    model, optimizer = trained()
    weight, other_mesh = model.first.weight, DeviceMesh("cpu", [1, 0])
    faults = {
        "not_dtensor": local,
        "shape": lambda good: rebuilt(good, shape=(8, 7)),
        "mesh": lambda good: rebuilt(good, mesh=other_mesh),
        "placements": lambda good: rebuilt(good, torch.zeros(7, 7), placement=Replicate()),
        "local_shape": lambda good: rebuilt(good, torch.zeros(2, 7)),
    }
    homes = {"main_param": vars(weight), "main_grad": vars(weight), "state.exp_avg": optimizer.state[weight]}
    for role, home in homes.items():
        key = role.removeprefix("state.")
        good = home[key]
        for kind, spoil in faults.items():
            home[key] = spoil(good)
            assert found(model, optimizer) == [("first.weight", role, kind), ("last.weight", role, kind)]
        home[key] = good
    assert found(model, optimizer) == []


@on_ranks(2)
def test_unreduced_gradients_and_empty_plain_shards_are_found():
    model = sharded()
    optimizer = optim.AdamW(model.parameters())
    train(model, optimizer, [0])
    bias, state = model.first.bias, optimizer.state[model.head.weight]
    bias.grad = rebuilt(bias, torch.zeros(7), placement=Partial())
    state["exp_avg"] = local(state["exp_avg"])
    kind = ["not_dtensor", "empty_shard"][dist.get_rank()]
    assert found(model, optimizer) == [
        ("first.bias", "grad", "placements"),
        ("head.weight", "state.exp_avg", kind),
    ]
    assert [finding.severity for finding in validate_optimizer_layout(model, optimizer)] == [
        "warning",
        "error",
    ]
    model.stray = nn.Parameter(torch.zeros(0, 7))
    assert ("stray", "parameter", "empty_shard") in found(model, optimizer)


@on_ranks(2)
def test_wrapped_chained_and_listed_optimizers_are_looked_through():
    model, optimizer = trained()
    optimizer.state[model.first.bias]["exp_avg"] = torch.zeros(7)
    other = optim.SGD(model.head.parameters())
    chain = SimpleNamespace(chained_optimizers=[other, SimpleNamespace(optimizer=optimizer)])
    chain.optimizer = chain
    for root in ([other, optimizer], {"a": (optimizer, optimizer)}, SimpleNamespace(inner=optimizer), chain):
        assert found(model, root) == [("first.bias", "state.exp_avg", "not_dtensor")]
    with pytest.raises(HSDPError, match="no optimizer"):
        validate_optimizer_layout(model, "AdamW")


@on_ranks(4)
def test_sound_set_ups_have_no_findings():
    model = sharded(mesh=init_device_mesh("cpu", (2, 2)))
    optimizer = build_optimizer(model, optim.Adafactor)
    assert found(model, optimizer) == [] and not optimizer.state
    train(model, optimizer, [0])
    optimizer.state[model.blocks[0][0].weight]["preconditioners"] = [torch.eye(13), torch.eye(7)]
    assert "row_var" in optimizer.state[model.head.weight] and found(model, optimizer) == []


@on_ranks(2)
def test_an_optimizer_of_the_other_model_is_found():
    model = OddShapes()
    optimizer = optim.SGD([model.gain])
    assert found(hsdp(model), optimizer) == [("gain", "parameter", "stale_parameter")]
    plain = OddShapes()
    optimizer = optim.SGD(plain.parameters())
    optimizer.state[plain.first.bias]["momentum_buffer"] = torch.zeros_like(model.first.bias)
    assert found(plain, optimizer) == [("first.bias", "state.momentum_buffer", "unexpected_dtensor")]


@on_ranks(2)
def test_facts_are_json_ready():
    model, optimizer = trained()
    layout = tensor_layout(model.head.weight)
    assert layout == {
        "is_dtensor": True,
        "shape": [1, 7],
        "local_shape": [1 - dist.get_rank(), 7],
        "dtype": "bfloat16",
        "device": "cpu",
        "mesh": {"device_type": "cpu", "shape": [2], "dim_names": ["shard"], "ranks": [0, 1]},
        "placements": ["Shard(0)"],
    }
    snapshot = snapshot_training_layout(model, optimizer)
    assert json.loads(json.dumps(snapshot)) == snapshot and snapshot["schema_version"] == 1
    flat = flatten_tensor_layouts(snapshot)
    assert flat["parameters.head.weight.state.exp_avg"] == {**layout, "dtype": "float32"}
    assert flat["parameters.gain.main_grad"]["placements"] == ["Replicate()"]
    assert flatten_tensor_layouts({"a": [3, {"b": model.head.weight}]}) == {"a.1.b": layout}


@on_ranks(4)
def test_state_that_is_sharded_over_replicas_is_told_from_state_that_is_not():
    mesh = init_device_mesh("cpu", (2, 2))
    model, optimizer = trained(mesh=mesh, shard_over_replicas=True)
    assert found(model, optimizer) == []
    other, its_optimizer = trained(mesh=mesh)
    optimizer.state[model.head.weight]["exp_avg"] = its_optimizer.state[other.head.weight]["exp_avg"]
    assert found(model, optimizer) == [("head.weight", "state.exp_avg", "placements")]
    snapshot = json.loads(json.dumps(snapshot_training_layout(model, optimizer)))
    layout = snapshot["parameters"]["first.weight"]["main_param"]
    assert "Replicate()" not in layout["placements"] and layout["local_shape"][0] <= 2
