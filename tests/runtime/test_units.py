"""Units of several modules, the embedding and the head, and `keep_gathered`."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from training import WIDTH, Heavy, Layer, Net, compare, data, full, loss_of, make_mesh, sgd

from hsdp_runtime import Config, HSDPError, hsdp, stats

VOCABULARY = 2**16


class LanguageModel(nn.Module):
    def __init__(self, finish=lambda model, x: model.head(model.norm(x)), tied=False, vocabulary=VOCABULARY):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary, bias=False)
        self.finish = finish
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, x):
        x = self.embed(x.argmax(1))
        for layer in self.layers:
            x = layer(x)
        return self.finish(self, x)


def counts(model, run):
    """Each unit's gathers and reductions in a step after the first."""
    for step in range(2):
        stats(model, reset=True)
        run(model, step)
    return {name: (unit.gathers, unit.reductions) for name, unit in stats(model).units.items()}


def plain_step(model, step):
    loss_of(model(data(step))).backward()


def chunked(model, x, call=lambda head, rows: head(rows)):
    return torch.cat([call(model.head, rows) for rows in model.norm(x).chunk(4)])


def head_after_the_model(model, step):
    sum(loss_of(model.head(rows)) for rows in model(data(step)).chunk(4)).backward()


ENDINGS = {
    "once": (lambda model, x: model.head(model.norm(x)), plain_step),
    "chunks": (chunked, plain_step),
    "checkpointed chunks": (partial(chunked, call=partial(checkpoint, use_reentrant=False)), plain_step),
    "reentrant chunks": (partial(chunked, call=partial(checkpoint, use_reentrant=True)), plain_step),
    "chunks outside": (lambda model, x: model.norm(x), head_after_the_model),
}


@pytest.mark.parametrize(("finish", "run"), ENDINGS.values(), ids=ENDINGS)
@on_ranks(2)
def test_a_group_of_modules_costs_one_gather_and_one_reduction(finish, run):
    def build(shard):
        model = LanguageModel(finish, vocabulary=11)
        return shard(model, units=[Layer, (model.norm, model.head)])

    def loop(t):
        model = build(t.shard)
        return t.fit(model, partial(run, model))

    compare(loop, make_mesh())
    assert counts(build(hsdp), run)["norm+head"] == (1, 1)


@on_ranks(2)
def test_groups_of_layers_are_still_resharded_and_may_lie_apart():
    def build(shard):
        model = Net(depth=6)
        layers = model.layers
        return shard(model, units=[(layers[0], layers[2]), layers[1], [layers[3], layers[4]], layers[5]])

    compare(lambda t: t.fit(build(t.shard)), make_mesh())
    found = counts(build(hsdp), plain_step)
    assert found["layers.0+layers.2"] == found["layers.3+layers.4"] == (2, 1)


@on_ranks(1)
def test_groups_that_make_no_sense_are_refused():
    model = Net()
    for units, message in (
        ([Layer, (model.layers[0], model.last)], "'layers.0' into 2 different units"),
        ([(model.layers[0], model.layers[0].norm)], "'layers.0.norm' with 'layers.0', which holds it"),
        ([(model, model.last)], "'last' with 'Net'"),
        ([(model.first, "last")], "not 'last'"),
    ):
        with pytest.raises(HSDPError, match=message):
            hsdp(model, units=units)


@pytest.mark.parametrize("tied", [False, True])
@on_ranks(2)
def test_auto_gives_a_large_embedding_and_head_units_of_their_own(tied):
    compare(lambda t: t.fit(t.shard(LanguageModel(tied=tied)), steps=2), make_mesh(), levels=[2, 3])
    found = counts(hsdp(LanguageModel(tied=tied)), plain_step)
    own = {name: count for name, count in found.items() if not name.startswith(("layers", "Language"))}
    assert own == ({"embed+head": (1, 1)} if tied else {"embed": (1, 1), "head": (1, 1)})


@on_ranks(2)
def test_a_head_that_is_only_read_trains_and_is_gathered_once():
    build = partial(LanguageModel, lambda model, x: x @ model.head.weight.T + model.embed.weight[0, 0])
    compare(lambda t: t.fit(t.shard(build()), steps=2), make_mesh(), levels=[3])
    assert counts(hsdp(build()), plain_step)["head"] == (1, 1)


@on_ranks(1)
def test_auto_leaves_small_layers_and_alternative_heads_in_the_root():
    assert {"embed", "head"}.isdisjoint(stats(hsdp(LanguageModel(vocabulary=100))).units)
    model = LanguageModel()
    model.other = nn.Linear(WIDTH, VOCABULARY)
    assert {"embed", "head", "other"} & stats(hsdp(model)).units.keys() == {"embed"}


@on_ranks(2)
def test_wrong_ignored_params_and_sizes_are_refused():
    model = Net()
    for wrong in ("last.weight", model.last.weight, [model.last], [nn.Parameter(torch.ones(1))], 3):
        with pytest.raises(HSDPError, match="ignored_params"):
            hsdp(model, ignored_params=wrong)
    for wrong in ("lots", "12 GiBs", -1, True, 0.5, None):
        with pytest.raises(HSDPError, match=r"keep_gathered must be .*12GiB"):
            hsdp(model, keep_gathered=wrong)
    with pytest.raises(HSDPError, match="option keep_gathered is 0 on rank 0 but 1024 on rank 1"):
        hsdp(model, keep_gathered=f"{dist.get_rank()}KiB")


def accumulate(model, step, no_sync=None):
    for micro in range(3):
        with (no_sync or model.no_sync)() if micro < 2 else nullcontext():
            loss_of(model(data(10 * step + micro))).backward()


@pytest.mark.parametrize(("budget", "kept"), [(0, 0), ("1.1MiB", 2), ("1GiB", 4)])
@on_ranks(2)
def test_kept_units_are_gathered_once_a_step(budget, kept):
    def loop(t):
        model = t.shard(Net(Heavy, depth=4), keep_gathered=budget)
        return t.fit(model, partial(accumulate, model, no_sync=partial(t.no_sync, model)))

    compare(loop, make_mesh(), levels=[3])
    found = counts(hsdp(Net(Heavy, depth=4), keep_gathered=budget), accumulate)
    gathers = [found[f"layers.{index}"][0] for index in range(4)]
    # The last layer saves least, since backward starts with it anyway.
    assert gathers == {0: [6, 6, 6, 3], 2: [6, 1, 1, 3], 4: [1, 1, 1, 1]}[kept]


@on_ranks(2)
def test_a_configuration_passes_the_new_options_on():
    sharding = {"units": ["Layer", ["first", "last"]], "ignored_params": ["*.bias"], "keep_gathered": "1MiB"}
    model = Config.from_dict({"hsdp": sharding}).shard(Net())
    assert not isinstance(model.last.bias, DTensor) and isinstance(model.layers[0].norm.bias, DTensor)
    found = counts(model, plain_step)
    assert found["first+last"] == found["layers.0"] == (1, 1)


@on_ranks(2)
def test_fsdp2s_spelling_defers_the_sync():
    model = hsdp(Net())
    model.set_requires_gradient_sync(False)
    plain_step(model, 0)
    with pytest.raises(HSDPError, match="pending from no_sync"):
        sgd(model).step()


@on_ranks(4)
def test_units_on_different_meshes_share_one_step():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = Net()
    plain = copy.deepcopy(model)
    hsdp(model.layers[1], mesh["shard"])
    hsdp(model, mesh)
    with model.no_sync():
        plain_step(model, 0)
    plain_step(model, 1)
    for step in range(2):
        plain_step(plain, step)
    for (name, param), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
        group = mesh.get_group("shard") if name.startswith("layers.1") else None
        dist.all_reduce(expected.grad, group=group)
        torch.testing.assert_close(full(param.grad), expected.grad / dist.get_world_size(group))
    seen = []
    model.layers[0].register_forward_hook(lambda *_: seen.append(stats(model).units["layers.1"].gathers))
    stats(model, reset=True)
    model(data(2))
    assert seen == [1]  # prefetched across the meshes
