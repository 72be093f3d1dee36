"""Checkpoints without frozen weights: `save(trainable_only=True)`, and torch's `ignore_frozen_params`.

format_3/ was written once, by `write_fixture` on two ranks. Leave it be: a new format gets a new folder.
"""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks, run_ranks
from resume_models import assert_same, net, snapshot, train
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from training import make_mesh, weights

from hsdp_runtime import HSDPError, hsdp, load, load_pretrained, provenance, save, save_pretrained
from hsdp_runtime.checkpoint import frozen
from hsdp_runtime.compat.dcp import Piece

FIXTURE = Path(__file__).parent / "format_3"


def partly_frozen(seed=0):
    """The frozen weights, of which two are tied, are the same for every seed."""
    model, base = net(seed), net()
    for name, param in model.named_parameters():
        if name.startswith(("embed", "blocks.0", "gain", "frozen")):
            param.requires_grad_(False).copy_(base.get_parameter(name).detach())
    return model


def job(model, *mesh, **options):
    if dist.is_initialized():
        hsdp(model, make_mesh(*mesh), **options)
    return model, torch.optim.AdamW(model.parameters(), lr=0.1)


def stored_keys(path):
    (folder,) = Path(path).glob("hsdp-0*")
    return dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.keys()


def version_of(path):
    (manifest,) = Path(path).glob("hsdp-0*/manifest.json")
    return json.loads(manifest.read_text())["format_version"]


def test_resumes_on_any_mesh_and_in_one_process(tmp_path):
    def first():
        train(*(state := job(partly_frozen(), 2, 2, shard_over_replicas=True)), range(2))
        save(tmp_path / "small", *state, trainable_only=True, wait=False).result()
        save(tmp_path / "whole", *state)
        train(*state, range(2, 4))
        return weights(state[0])

    def resumed(*mesh):
        load(tmp_path / "small", *(state := job(partly_frozen(seed=1), *mesh)))
        train(*state, range(2, 4))
        return weights(state[0])

    expected = run_ranks(first, 4)[0]
    left_out = stored_keys(tmp_path / "whole") - stored_keys(tmp_path / "small")
    assert left_out == {
        f"model.{name}" for name, p in partly_frozen().named_parameters() if not p.requires_grad
    }
    assert (version_of(tmp_path / "small"), version_of(tmp_path / "whole")) == (3, 2)
    for actual in (resumed(), *run_ranks(lambda: (resumed(), resumed(3, 1)), 3)[0]):
        torch.testing.assert_close(actual, expected)


@on_ranks(2)
def test_other_frozen_weights_are_refused_and_nothing_changes(tmp_path):
    train(*(state := job(partly_frozen())), range(1))
    save(tmp_path, *state, trainable_only=True)
    edits = {
        "blocks.0.up.weight": lambda weight: weight[-1, -1].copy_(
            weight[-1, -1].nextafter(torch.tensor(9.0))
        ),
        "blocks.0.down.weight": lambda weight: weight.copy_(weight.flip(0)),
        "embed.weight": lambda weight: weight.copy_(weight.flip(1)),
        "gain": torch.Tensor.neg_,
    }
    for name, edit in edits.items():
        edit((model := partly_frozen(seed=1)).get_parameter(name))
        before = snapshot(*(other := job(model)))
        with pytest.raises(HSDPError, match=f"other frozen weights than this model's '{name}'"):
            load(tmp_path, *other)
        assert_same(snapshot(*other), before)
    with torch.device("meta"):
        empty = net()
    with pytest.raises(HSDPError, match=r"leaves out the frozen 'gain'.*load the base model"):
        load(tmp_path, hsdp(empty))
    empty.load_state_dict(partly_frozen(seed=1).state_dict())
    load(tmp_path, empty)
    assert_same(weights(empty), weights(state[0]))
    with pytest.raises(HSDPError, match="Some ranks passed trainable_only=False"):
        save(tmp_path, *state, trainable_only=dist.get_rank() == 0)


def test_a_weight_that_was_trained_and_then_frozen_is_kept(tmp_path):
    train(*(state := job(net())), range(1))
    state[0].blocks.requires_grad_(False)
    save(tmp_path, *state, trainable_only=True)
    load(tmp_path, model := net())
    assert_same(weights(model), weights(state[0]))


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(3)))


def held(path, model):
    """Freeze and save `model`, and return the layers that the checkpoint holds."""
    save(path, model.requires_grad_(False), trainable_only=True)
    return sorted(int(key.split(".")[1]) for key in stored_keys(path) if key.startswith("model."))


@on_ranks(2)
def test_whatever_has_changed_since_the_base_is_kept(tmp_path):
    def by_sgd(model):
        model(torch.ones(3)).sum().backward()
        torch.optim.SGD(model[1].parameters(), lr=0.1).step()
        model.zero_grad()

    def while_unsharded(model):
        with model.unsharded(), torch.no_grad():
            model[1].weight.mul_(2)

    def on_one_rank(model):
        model[1].weight.detach().to_local().add_(dist.get_rank())

    for change in (by_sgd, while_unsharded, on_one_rank, lambda model: model[1].weight.data.neg_()):
        save(tmp_path, model := hsdp(layers()))
        change(model)
        assert held(tmp_path, model) == held(tmp_path, copy.deepcopy(model).double()) == [1]
        load(tmp_path, resumed := hsdp(layers()))
        assert held(tmp_path, resumed) == [1]
        save(tmp_path, model)
        load(tmp_path, resumed := hsdp(layers()))
        assert held(tmp_path, resumed) == [1]
        load(tmp_path, resumed := hsdp(layers()))
        assert_same(weights(resumed), weights(model))
    hsdp(model := layers(), ignored_params=[model[2].weight])
    model[2].weight.data.neg_()
    assert held(tmp_path, model) == [2]


@on_ranks(2)
def test_a_base_comes_from_files_or_the_program_but_not_from_a_checkpoint(tmp_path):
    def empty():
        with torch.device("meta"):
            return layers()

    save_pretrained(hsdp(layers()), tmp_path / "base")
    save(tmp_path / "whole", hsdp(layers()))
    for model in (hsdp(empty()), layers()):
        load(tmp_path / "whole", model)
        model = hsdp(model) if type(model) is nn.Sequential else model
        assert held(tmp_path / "run", model) == [0, 1, 2]
        load_pretrained(model, tmp_path / "base")
        assert held(tmp_path / "run", model) == []
    (own := hsdp(empty())).load_state_dict(layers().state_dict())
    own(torch.ones(3))
    own[2].weight.data.neg_()
    load_pretrained(plain := empty(), tmp_path / "base")
    plain[2].weight.data.neg_()
    assert held(tmp_path / "run", own) == held(tmp_path / "run", hsdp(plain)) == [2]


def test_a_plain_model_keeps_what_an_earlier_save_saw_in_training(tmp_path):
    (model := layers())[0].requires_grad_(False)
    save(tmp_path, model)
    assert held(tmp_path, model) == [1, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_a_change_shows_anywhere_in_a_large_shard(dtype, monkeypatch):
    monkeypatch.setattr(provenance, "_CHUNK_BYTES", 2 * provenance._ROW_BYTES)
    values = torch.arange(5001).remainder(97).to(dtype)[1:]  # as in a flat shard, it is not aligned
    provenance.note_base(values, values)
    assert not provenance.has_changed(values, values.clone())
    for pair in ([0, 4], [3000, 3000 + provenance._ROW_BYTES], [4998, 4999]):
        (swapped := values.clone())[pair] = values[pair[::-1]]
        assert provenance.has_changed(values, swapped)


@on_ranks(4)
def test_each_copy_of_weights_that_differ_between_ranks_is_checked(tmp_path):
    mesh, pairs = make_mesh(1, 4), make_mesh(2, 2)["shard"]

    def build(wrong=None):
        model, rank = layers().requires_grad_(False), dist.get_rank()
        model[0].weight.add_(rank // 2 + (wrong == 0 and rank > 1))
        model[1].weight.add_(rank + (wrong == 1 and rank == 3))
        hsdp(model[0], pairs)
        return hsdp(model, mesh, ignored_params=[model[1].weight])

    assert held(tmp_path, build()) == []
    load(tmp_path, build())
    for wrong in (0, 1):
        with pytest.raises(HSDPError, match=f"other frozen weights than this model's '{wrong}.weight',"):
            load(tmp_path, build(wrong))


def test_a_base_in_a_wider_dtype_is_the_same_and_a_rounded_one_is_not(tmp_path):
    save(tmp_path, partly_frozen().bfloat16(), trainable_only=True)
    load(tmp_path, partly_frozen().bfloat16().float())
    with pytest.raises(HSDPError, match="same dtype"):
        load(tmp_path, partly_frozen())


@pytest.mark.parametrize("shape", [(13,), (13, 1), (5, 9), (3, 4, 5), (2, 3, 2, 3)])
def test_the_parts_of_a_fingerprint_add_up_along_any_dimension(shape, monkeypatch):
    whole, origin = torch.randn(shape), [0] * len(shape)
    expected = frozen._weighted_sum(Piece(whole, origin, shape))
    monkeypatch.setattr(frozen, "_CHUNK_ELEMENTS", 4)
    for dim in range(len(shape)):
        first, second = whole.tensor_split([1], dim)
        pieces = Piece(first, origin, shape), Piece(second, [*origin[:dim], 1, *origin[dim + 1 :]], shape)
        assert sum(map(frozen._weighted_sum, pieces)) % 2**64 == expected


@on_ranks(2)
def test_each_stage_of_a_pipeline_checks_its_own(tmp_path):
    def stage(start):
        layer = nn.Linear(2, 2)
        layer.weight.requires_grad_(False).fill_(start)
        return nn.ModuleDict({f"layer{dist.get_rank()}": layer})

    save(tmp_path, first := stage(1), trainable_only=True, group=dist.group.WORLD)
    load(tmp_path, second := stage(1), group=dist.group.WORLD)
    assert_same(weights(second), weights(first))
    with pytest.raises(HSDPError, match=r"'layer1\.weight'"):
        load(tmp_path, stage(1 + dist.get_rank()), group=dist.group.WORLD)


def test_opens_what_torch_wrote_with_ignore_frozen_params(tmp_path, caplog):
    def build(seed):
        model = partly_frozen(seed)
        model.head.weight = nn.Parameter(model.head.weight.clone())  # torch's option cannot handle the tie
        return model

    model = build(0)
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=0.1)
    train(model, optimizer, range(2))
    states = get_state_dict(model, optimizer, options=StateDictOptions(ignore_frozen_params=True))
    assert "embed.weight" not in states[0]
    dcp.save(dict(zip(("model", "optim"), states, strict=True)), checkpoint_id=tmp_path, no_dist=True)
    train(model, optimizer, range(2, 4))

    def resumed():
        load(tmp_path, *(state := job(build(1))))
        train(*state, range(2, 4))
        return weights(state[0])

    torch.testing.assert_close([resumed(), run_ranks(resumed)[0]], [weights(model)] * 2)
    assert "own values of the frozen 'gain'" in caplog.text
    with pytest.raises(HSDPError, match="it lacks 'gain'"):
        load(tmp_path, build(1).requires_grad_())


def specimen(trained):
    base = {"table": torch.arange(-12.0, 12).view(3, 2, 4) / 4, "scale": torch.tensor(0.5)}
    base |= {"bytes": torch.arange(250, 255, dtype=torch.uint8), "rounded": torch.arange(3.0).bfloat16()}
    model = nn.ParameterDict({name: nn.Parameter(value, requires_grad=False) for name, value in base.items()})
    model["adapter"] = nn.Parameter(torch.full((3,), trained))
    return hsdp(model) if dist.is_initialized() else model


def write_fixture(path):
    save(path, specimen(7.0), extra="note", trainable_only=True)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_format_3_opens_unsharded_and_on_three_ranks(device):
    def check():
        model = specimen(0.0)
        assert load(FIXTURE, model) == "note"
        assert_same(weights(model), weights(specimen(7.0)))
        model["table"].mul_(2)
        with pytest.raises(HSDPError, match="'table'"):
            load(FIXTURE, model)

    check()
    run_ranks(check, 3, device=device)
