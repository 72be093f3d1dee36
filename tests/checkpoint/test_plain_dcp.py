"""A job that FSDP2 and `torch.distributed.checkpoint` have saved goes on here."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import run_ranks
from resume_models import assert_same, snapshot, train
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import SGD, AdamW
from training import weights

from hsdp_runtime import HSDPError, build_optimizer, hsdp, load, save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Tied(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(11, 5), nn.Linear(5, 11, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 5))
        self.frozen = nn.Parameter(torch.randn(5), requires_grad=False)
        self.register_buffer("offset", torch.randn(5))

    def forward(self, tokens):
        hidden = self.blocks(self.embed(tokens) + self.frozen + self.offset).tanh()
        return nn.functional.cross_entropy(self.head(hidden), (tokens + 1) % 11)


def groups(model, lr):
    return [{"params": model.blocks.parameters(), "lr": 2 * lr}, {"params": [model.embed.weight], "lr": lr}]


OTHER = {"step": 2, "schedule": {"rates": [0.1, 0.2]}, "loader": [torch.arange(3), "shard-7"]}
LAYOUTS = {
    "tutorial": lambda model, optimizer: {"app": {"model": model, "optim": optimizer}, "other": OTHER},
    "with_an_average": lambda model, optimizer: {
        "model": model,
        "optimizer": optimizer,
        "average": {name: value * 2 for name, value in model.items()},
        "other": OTHER,
    },
    "flat": lambda model, optimizer: {**model, "optimizer": optimizer, "other": OTHER},
}


def test_an_fsdp2_job_goes_on_as_if_it_had_not_stopped(tmp_path):
    def fsdp2_job():
        model, mesh = Tied(), init_device_mesh("cpu", (2,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
        optimizer = AdamW(groups(model, 0.01), betas=(0.8, 0.9))
        train(model, optimizer, range(2))
        for name, layout in LAYOUTS.items():
            options = StateDictOptions(flatten_optimizer_state_dict=name == "flat")
            dcp.save(
                layout(*get_state_dict(model, optimizer, options=options)), checkpoint_id=tmp_path / name
            )

    def our_job(name):
        model = hsdp(Tied(1)) if dist.is_initialized() else Tied(1)
        optimizer = (
            build_optimizer(groups(model, 5.0), AdamW) if name == "flat" else AdamW(groups(model, 5.0))
        )
        extra = load(tmp_path / name, model, optimizer)
        assert_same(extra.pop("other"), OTHER)
        if name == "with_an_average":
            assert torch.equal(extra.pop("average")["embed.weight"], 2 * model.embed.weight)
        assert extra == {}
        train(model, optimizer, [2])
        return weights(model)

    reference = Tied()
    train(reference, AdamW(groups(reference, 0.01), betas=(0.8, 0.9)), range(3))
    run_ranks(fsdp2_job, 2)
    for actual in [our_job("tutorial"), *run_ranks(lambda: list(map(our_job, LAYOUTS)), 3)[0]]:
        torch.testing.assert_close(actual, weights(reference))


def plain_job(seed=0):
    model = Tied(seed)
    optimizer = AdamW(groups(model, 0.01))
    train(model, optimizer, [0])
    return model, optimizer


def write(path, **others):
    model, optimizer = get_state_dict(*plain_job())
    dcp.save({"model": model, "optimizer": optimizer} | others, checkpoint_id=path)
    return model


def test_our_next_save_to_that_folder_wins_and_leaves_its_files(tmp_path):
    write(tmp_path)
    theirs, model = set(tmp_path.iterdir()), Tied(1)
    assert load(tmp_path, model) is None
    save(tmp_path, model, extra="ours")
    assert load(tmp_path, model) == "ours" and theirs < set(tmp_path.iterdir())


def test_what_does_not_fit_is_named_before_anything_changes(tmp_path):
    def refused(match, name, optimizer=None):
        before = snapshot(*job)
        with pytest.raises(HSDPError, match=match):
            load(tmp_path / name, job[0], optimizer or job[1])
        assert_same(snapshot(*job), before)

    job, state = plain_job(1), write(tmp_path / "good")
    refused("no option 'momentum' .* not SGD", "good", SGD(groups(job[0], 1.0)))
    refused("were saved with lr=", "good", AdamW(job[0].parameters()))
    for name, (contents, match) in enumerate(
        [
            ({"model": state}, "0 optimizer"),
            ({"model": {"other": torch.ones(1)}}, "it lacks 'frozen'.* It has 'model.other'"),
            ({"model": state | {"more": torch.ones(1)}}, "this one lacks 'more'"),
            ({"student": state, "teacher": state}, "Both 'student' and 'teacher'"),
            ({"model": state, "optimizer": plain_job()[1].state_dict()}, "saved optimizer lacks"),
        ]
    ):
        dcp.save(contents, checkpoint_id=tmp_path / str(name))
        refused(match, str(name))

    file = tmp_path / "good" / "__0_0.distcp"
    data, weight = file.read_bytes(), state["offset"].numpy().tobytes()
    for damaged in (data.replace(weight, weight[::-1]), data[:-40]):
        file.write_bytes(damaged)
        refused("distcp' is truncated or corrupted", "good")
    file.unlink()
    refused("is missing", "good")


def test_no_pickle_runs_unless_the_user_allows_its_class(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write(tmp_path / "bad", trap=MakesAFolder())
    with pytest.raises(HSDPError, match=r"'trap' is a pickled object.*add_safe_globals"):
        load(tmp_path / "bad", Tied())
    assert not (tmp_path / "made").exists()
    write(tmp_path / "timed", elapsed=timedelta(3))
    with torch.serialization.safe_globals([timedelta]):
        assert load(tmp_path / "timed", Tied()) == {"elapsed": timedelta(3)}
