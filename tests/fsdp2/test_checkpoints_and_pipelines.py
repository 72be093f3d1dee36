"""A job that one runtime has saved resumes on the other, and torch's own pipeline stages drive both."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from both_runtimes import OURS, THEIRS, fit, run, same_on_both, shard_by_layer
from ranks import on_ranks
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from training import WIDTH, Net, data, loss_of, make_mesh, sgd

from hsdp_runtime.integrations.fsdp2 import install


class Distributed:
    @staticmethod
    def state(model, optimizer):
        return dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))

    def save(self, model, optimizer, path):
        dcp.async_save(self.state(model, optimizer), checkpoint_id=path).result()

    def load(self, model, optimizer, path):
        dcp.load(state := self.state(model, optimizer), checkpoint_id=path)
        states.set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


class Whole:
    options = states.StateDictOptions(full_state_dict=True)

    def save(self, model, optimizer, path):
        torch.save(states.get_state_dict(model, optimizer, options=self.options), f"{path}{dist.get_rank()}")

    def load(self, model, optimizer, path):
        weights, moments = torch.load(f"{path}{dist.get_rank()}")
        states.set_state_dict(
            model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=self.options
        )


class FileForEachRank:
    """As verl saves."""

    def save(self, model, optimizer, path):
        torch.save((model.state_dict(), optimizer.state_dict()), f"{path}{dist.get_rank()}")

    def load(self, model, optimizer, path):
        weights, moments = torch.load(f"{path}{dist.get_rank()}", weights_only=False)
        assert {type(value) for value in weights.values()} == {DTensor}
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)


@on_ranks()
def test_checkpoints_go_both_ways(tmp_path):
    mesh = make_mesh()
    expected = run(lambda theirs: fit(shard_by_layer(theirs, mesh), steps=range(2)), THEIRS)
    for format in (Distributed(), Whole(), FileForEachRank()):
        for index, (saver, loader) in enumerate([(OURS, THEIRS), (THEIRS, OURS)]):
            path = tmp_path / f"{type(format).__name__}{index}"
            torch.manual_seed(0)
            model = shard_by_layer(saver, mesh)
            fit(model, optimizer=(optimizer := sgd(model)), steps=[0])
            format.save(model, optimizer, path)
            model = shard_by_layer(loader, mesh)
            optimizer = sgd(model)
            for _ in range(1 + (loader is OURS)):  # before its first forward, and after
                format.load(model, optimizer, path)
                torch.testing.assert_close(fit(model, optimizer=optimizer, steps=[1]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["Schedule1F1B", "ScheduleInterleaved1F1B"])
@on_ranks(4)
def test_pipelines(schedule):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    rank, count = mesh.get_local_rank("pp"), 2 if schedule == "Schedule1F1B" else 4

    def program(runtime):
        if runtime is OURS:
            install()  # a stage asks torch's own `fully_shard` for the module's state
        parts = [Net(depth=1) for _ in range(count)]
        own = {index: shard_by_layer(runtime, mesh["dp"], parts[index]) for index in range(rank, count, 2)}
        stages = [
            pipelining.PipelineStage(part, index, count, torch.device("cpu"), group=mesh.get_group("pp"))
            for index, part in own.items()
        ]
        kind, losses = getattr(pipelining, schedule), []
        driver = kind(stages[0] if count == 2 else stages, 4, loss_fn=lambda output, _: loss_of(output))

        def backward(step):
            found = []
            driver.step(target=torch.zeros(8, WIDTH), losses=found) if rank else driver.step(data(step, 8))
            losses.extend(found)

        return fit(nn.ModuleList(own.values()), backward, steps=range(2)), losses

    same_on_both(program)
