"""The options of a config add to those of the program."""

from unittest import mock

import pytest
import torch
from both_runtimes import OURS, THEIRS, fit, run, shard_by_layer
from ranks import on_ranks
from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from training import Net, data, each, loss_of, make_mesh, sgd

from hsdp_runtime import Config, HSDPError
from hsdp_runtime.integrations.fsdp2 import install
from hsdp_runtime.integrations.fsdp2.settings import read_config, use_config
from hsdp_runtime.model import units_in


def configured(**sections):
    use_config(Config.from_dict(sections))


@pytest.mark.slow
@on_ranks(4)
def test_sharding_options():
    mesh, made = make_mesh(2, 2), []

    def program(runtime):
        made.append(model := shard_by_layer(runtime, mesh, reshard_after_forward=True))
        model.set_reshard_after_forward(True)
        return fit(model)

    expected = run(program, THEIRS)
    for options in (
        {"shard_over_replicas": True},
        {"keep_gathered": 1000},
        {"shard_level": 1, "prefetch": 2},
    ):
        configured(hsdp=options)
        torch.testing.assert_close(run(program, OURS), expected)
        made[-1].set_reshard_after_forward(True)
    _, over_replicas, keeping, first_level = made
    assert over_replicas.layers[0].expand.weight.to_local().numel() <= 3 * 5
    assert [unit.policy.reshards_after_forward for unit in units_in(keeping)] == [True, False, False, True]
    assert {(unit.policy.reduces_each_backward, unit.policy.prefetch) for unit in units_in(first_level)} == {
        (False, 2)
    }
    configured(hsdp={"shard_over_replicas": True})  # one dimension shards over all ranks as it is
    torch.testing.assert_close(run(lambda ours: fit(shard_by_layer(ours, make_mesh())), OURS), expected)


@pytest.mark.slow
@on_ranks(device="npu")
def test_offload_and_precision():
    mesh = make_mesh()

    def resuming(runtime):
        model = shard_by_layer(runtime, mesh).to("npu")
        optimizer = sgd(model)
        for param in model.parameters():
            optimizer.state[param]["momentum_buffer"] = torch.ones_like(param)
        return fit(model, optimizer=optimizer), model.first.weight.is_cpu

    expected, _ = run(resuming, THEIRS)
    configured(hsdp={"cpu_offload": True})
    torch.testing.assert_close(run(resuming, OURS), (expected, True))
    configured(mixed_precision={"param_dtype": "bf16"})
    assert shard_by_layer(OURS, mesh)(data(0)).dtype is torch.bfloat16
    own = MixedPrecisionPolicy(torch.float16)
    assert shard_by_layer(OURS, mesh, mp_policy=own)(data(0)).dtype is torch.float16


def wrapped_layers():
    model = Net()
    model.layers = nn.ModuleList(checkpoint_wrapper(each, CheckpointImpl.REENTRANT) for each in model.layers)
    return model


def wrapped_children():
    model = Net()
    for layer in model.layers:
        layer.branch = checkpoint_wrapper(layer.branch)
    return model


def composed():
    model = Net()
    for layer in model.layers:
        composable_checkpoint(layer)
    return model


def called():
    return Net(run=each(lambda layer, x: checkpoint(layer, x, use_reentrant=False)))


@on_ranks()
def test_nothing_is_recomputed_twice():
    mesh = make_mesh()
    expected = run(lambda theirs: fit(shard_by_layer(theirs, mesh), steps=[0]), THEIRS)
    builders = [Net, wrapped_layers, wrapped_children, composed, called]
    configured(activation_checkpoint="full")
    runs = []
    for build in builders:
        with mock.patch("torch.tanh", wraps=torch.tanh) as tanh:
            actual = run(lambda ours, build=build: fit(shard_by_layer(ours, mesh, build()), steps=[0]), OURS)
        torch.testing.assert_close([*actual.values()], [*expected.values()])
        runs.append(tanh.call_count)
    assert runs == [2 * 3] * len(builders), runs
    with pytest.warns(UserWarning, match="Linear has no repeated blocks"):
        loss_of(OURS.fully_shard(nn.Linear(5, 1), mesh=mesh)(data(0))).backward()


@on_ranks(1)
def test_install_reaches_names_that_are_imported_already(tmp_path):
    from torch.distributed._composable import fsdp as composable

    (path := tmp_path / "fast.yaml").write_text("hsdp: {prefetch: 3}")
    install(path)
    install()
    assert fully_shard is fsdp.fully_shard is composable.fully_shard is not THEIRS.fully_shard
    model = fully_shard(Net(), mesh=make_mesh())
    fsdp.register_fsdp_forward_method(model, "forward")
    fit(model)
    assert units_in(model)[0].policy.prefetch == 3
    assert fully_shard.state(model) is not None and fully_shard.state(model.first) is None


@pytest.mark.parametrize(
    "sections",
    [{"hsdp": {"units": "Layer"}}, {"hsdp": {"ignored_params": ["x"]}}, {"optimizer": {"swap": True}}],
)
def test_a_key_that_could_have_no_effect_is_refused(sections):
    with pytest.raises(HSDPError, match="the program"):
        read_config(Config.from_dict(sections))
    assert read_config(Config.from_dict(dict.fromkeys(sections, None)))  # without the key
