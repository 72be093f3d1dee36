"""Each row of the FSDP2 table in docs/migrating.md, with both of its sides run on the same ranks."""

import math
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from launch import ROOT
from packaging.version import Version
from ranks import run_ranks
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from training import Net, Trainer, data, gradients, loss_of, make_mesh, sgd, weights

import hsdp_runtime
from hsdp_runtime import hsdp, stats

ROWS = {}
WHOLE = helpers.StateDictOptions(full_state_dict=True)


def row(start):
    """The function tries the row whose first cell starts so."""
    return lambda function: ROWS.setdefault(start, function)


def build(kind=Net):
    torch.manual_seed(0)
    return kind()


def theirs(model=None, mesh=None, **options):
    model, mesh = model or build(), mesh or make_mesh()
    for module in (*model.layers, model):
        fsdp.fully_shard(module, mesh=mesh, **options)
    return model


def ours(model=None, mesh=None, **options):
    return hsdp(model or build(), mesh or make_mesh(), **options)


def same_training(*models, **tolerance):
    first, second = (Trainer.fit(WithoutAveraging(), model) for model in models)
    assert_close(list(first.values()), list(second.values()), **tolerance)


class WithoutAveraging(Trainer):
    def average(self, model):
        pass


def counts(model, field):
    return [getattr(stats(model).units[f"layers.{index}"], field) for index in range(3)]


def accumulate(model, switch):
    for step in range(2):
        switch(step == 1)
        loss_of(model(data(step))).backward()
    return gradients(model)


@row("`fully_shard` on each block")
def blocks(_):
    model, nested = ours(), build()
    assert list(stats(model).units)[1:] == ["layers.0", "layers.1", "layers.2"]
    same_training(theirs(), model)
    for layer in nested.layers:
        ours(layer)
    same_training(theirs(), ours(nested))


@row("a 1-D or 2-D `mesh`")
def meshes(_):
    mesh = make_mesh(2, 2)
    first, second = theirs(mesh=mesh), ours(mesh=mesh)
    assert first.first.weight.placements == second.first.weight.placements
    same_training(first, second)


@row("`reshard_after_forward=True`")
def level_3(_):
    model = ours(shard_level=3)
    same_training(theirs(reshard_after_forward=True), model)
    assert counts(model, "gathers")[0] == 6


@row("`reshard_after_forward=False` |")
def level_2(_):
    model = ours(shard_level=2)
    same_training(theirs(reshard_after_forward=False), model)
    assert counts(model, "gathers") == [3, 3, 3]


@row("`reshard_after_forward=False` on some")
def some_stay_gathered(_):
    first = theirs()
    first.layers[1].set_reshard_after_forward(False)
    second = ours(keep_gathered=sum(param.nbytes for param in build().layers[1].parameters()))
    same_training(first, second)
    assert counts(second, "gathers") == [6, 3, 3]  # backward starts with the last block anyway


@row("`set_reshard_after_backward(False)`")
def gathered_while_accumulating(_):
    first = theirs(reshard_after_forward=False)
    expected = accumulate(first, first.set_reshard_after_backward)
    for model in (ours(shard_level=2), ours(keep_gathered="1MiB")):
        assert_close(accumulate(model, model.set_requires_gradient_sync), expected)
        assert counts(model, "gathers") == [1, 1, 1]


@row("`MixedPrecisionPolicy(param_dtype")
def precision(_):
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    same_training(theirs(mp_policy=policy), ours(param_dtype=torch.bfloat16))
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16)
    low = ours(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
    same_training(theirs(mp_policy=policy), low, rtol=0, atol=2e-3)


@row("`MixedPrecisionPolicy(cast_forward_inputs)`")
def casting(_):
    seen = []

    class Noting(Net):
        def forward(self, x):
            seen.append(x.dtype)
            return super().forward(x.bfloat16())

    for cast in (True, False):
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=cast)
        theirs(build(Noting), mp_policy=policy)(data(0))
        ours(build(Noting), param_dtype=torch.bfloat16, cast_inputs=cast)(data(0))
    assert seen == [torch.bfloat16] * 2 + [torch.float32] * 2


@row("`fully_shard([norm, head])`")
def grouped(_):
    first, second, mesh = build(), build(), make_mesh()
    fsdp.fully_shard([first.layers[2], first.last], mesh=mesh)
    ours(second, units=[(second.layers[2], second.last)])
    same_training(fsdp.fully_shard(first, mesh=mesh), second)
    assert [unit.reductions for unit in stats(second).units.values()] == [3, 3]


@row("`ignored_params`")
def ignored(_):
    first, second = build(), build()
    theirs(first, ignored_params={first.last.bias})
    ours(second, ignored_params={second.last.bias})
    same_training(first, second)
    assert type(second.last.bias) is nn.Parameter


@row("`CPUOffloadPolicy()`")
def offload(_):
    same_training(theirs(offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False)), ours(cpu_offload=True))


@row("`set_requires_gradient_sync(False)`")
def without_synchronising(_):
    first, second = theirs(), ours(shard_level=1)
    assert_close(*(accumulate(model, model.set_requires_gradient_sync) for model in (first, second)))
    assert counts(second, "reductions") == [1, 1, 1]


@row("`set_requires_all_reduce(False)`")
def without_all_reduce(_):
    mesh = make_mesh(2, 2)
    first, second, once = theirs(mesh=mesh), ours(mesh=mesh), ours(mesh=mesh)
    for step in range(2):
        with nullcontext() if step else second.no_sync():
            loss_of(second(data(step))).backward()
    assert_close(accumulate(first, first.set_requires_all_reduce), gradients(second))
    loss_of(once(data(0))).backward()
    assert counts(second, "reductions") == [2, 2, 2]
    assert counts(second, "all_reduces") == counts(once, "all_reduces")


@row("`set_modules_to_forward_prefetch`")
def prefetching(_):
    first, second, seen = theirs(), ours(prefetch=2), []
    first.layers[0].set_modules_to_forward_prefetch(list(first.layers[1:]))
    first.layers[2].set_modules_to_backward_prefetch(list(first.layers[:2]))
    same_training(first, second)
    stats(second, reset=True)
    second.layers[0].register_forward_hook(lambda *_: seen.extend(counts(second, "gathers")))
    second(data(0))
    assert seen == [1, 1, 1]


@row("`set_gradient_divide_factor(f)`")
def dividing(_):
    first = theirs()
    for module in (*first.layers, first):
        module.set_gradient_divide_factor(3.0)
        module.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
    same_training(first, ours(grad_scale=dist.get_world_size() / 3))


@row("`unshard()`")
def unsharding(_):
    first, second = theirs(), ours()
    first.unshard()
    with second.unsharded():
        assert not isinstance(second.first.weight, DTensor)
        assert torch.equal(first.first.weight, second.first.weight)
    first.reshard()
    assert isinstance(first.first.weight, DTensor) and isinstance(second.first.weight, DTensor)


@row("`register_fsdp_forward_method")
def methods(_):
    class Generating(Net):
        def generate(self, x):
            return self.layers[0](x @ self.first.weight)

    first, second = theirs(build(Generating)), ours(build(Generating))
    fsdp.register_fsdp_forward_method(first, "generate")
    assert_close(first.generate(data(0)), second.generate(data(0)))


@row("`torch.nn.utils.clip_grad_norm_`")
def clipping(_):
    stock, results = nn.utils.clip_grad_norm_, []
    for model, clip in ((theirs(), stock), (ours(), stock), (ours(), hsdp_runtime.clip_grad_norm_)):
        loss_of(model(data(0))).backward()
        norm = clip(model.parameters(), 0.01)
        results.append((norm.full_tensor() if isinstance(norm, DTensor) else norm, gradients(model)))
    assert type(norm) is torch.Tensor and norm > 0.01
    assert_close(results[1:], results[:1] * 2)


@row("`checkpoint_wrapper`")
def recomputing(_):
    first, calls = build(), []
    first.layers = nn.ModuleList(map(checkpoint_wrapper, first.layers))
    second = ours(activation_checkpoint="full")
    second.layers[0].norm.register_forward_hook(lambda *_: calls.append(None))
    same_training(theirs(first), second)
    assert len(calls) == 6


@row("`to_empty()`")
def from_the_meta_device(_):
    def init(module):
        for param in module.parameters(recurse=False):
            nn.init.constant_(param, math.sin(param.numel()) / 5)

    with torch.device("meta"):
        models = [Net() for _ in range(4)]
    same_training(
        theirs(models[0]).to_empty(device="cpu").apply(init),
        ours(models[1]).to_empty(device="cpu").apply(init),
    )
    hsdp_runtime.init_weights(ours(models[2]), init)
    same_training(theirs(models[3]).to_empty(device="cpu").apply(init), models[2])


@row("`set_model_state_dict`")
def loading_whole_weights(folder):
    source = Net()
    models = [theirs(), *(ours() for _ in range(4))]
    for model in models[:2]:
        helpers.set_model_state_dict(model, source.state_dict(), options=WHOLE)
    models[2].load_state_dict(source.state_dict())
    hsdp_runtime.save_pretrained(models[2], folder)
    hsdp_runtime.load_pretrained(models[3], folder)
    from_first = helpers.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    helpers.set_model_state_dict(
        models[4], {} if dist.get_rank() else source.state_dict(), options=from_first
    )
    for model in models:
        assert_close(weights(model), weights(source), rtol=0, atol=0)


@row("`get_model_state_dict`")
def collecting_whole_weights(_):
    options = helpers.StateDictOptions(full_state_dict=True, cpu_offload=True)
    expected = helpers.get_model_state_dict(theirs(), options=options)
    assert bool(expected) == (dist.get_rank() == 0)
    assert_close(helpers.get_model_state_dict(ours(), options=options), expected, rtol=0, atol=0)
    assert_close(dict(hsdp_runtime.full_state_dict(ours())), expected, rtol=0, atol=0)


def trained(model):
    optimizer = sgd(model)
    WithoutAveraging().fit(model, optimizer=optimizer)
    return model, optimizer


def go_on(model, optimizer):
    return WithoutAveraging().fit(model, optimizer=optimizer)


@row("`get_optimizer_state_dict`")
def whole_optimizer_state(_):
    first, second = trained(theirs()), trained(ours())
    expected, actual = (helpers.get_optimizer_state_dict(*each, options=WHOLE) for each in (first, second))
    assert_close(actual["state"], expected["state"])
    model = ours()
    optimizer = sgd(model)
    helpers.set_model_state_dict(model, helpers.get_model_state_dict(first[0], options=WHOLE), options=WHOLE)
    helpers.set_optimizer_state_dict(model, optimizer, expected, options=WHOLE)
    assert_close(go_on(model, optimizer), go_on(*first))


@row("`dcp.save`")
def checkpoints(folder):
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), helpers.get_state_dict(model, optimizer), strict=True))

    def loaded(model, name):
        optimizer = sgd(model)
        if name == "own":
            hsdp_runtime.load(folder / name, model, optimizer)
        else:
            dcp.load(state := state_of(model, optimizer), checkpoint_id=folder / name)
            helpers.set_state_dict(
                model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
        return go_on(model, optimizer)

    first, second = trained(theirs()), trained(ours())
    dcp.save(state_of(*first), checkpoint_id=folder / "theirs")
    dcp.save(state_of(*second), checkpoint_id=folder / "ours")
    hsdp_runtime.save(folder / "own", *second)
    results = [loaded(ours(), "theirs"), loaded(theirs(), "ours"), loaded(ours(), "own")]
    assert_close(results, [go_on(*first)] * 3)


@pytest.mark.slow
@pytest.mark.parametrize("start", ROWS)
def test_row(start, tmp_path):
    run_ranks(lambda: ROWS[start](tmp_path), 4 if ROWS[start] in (meshes, without_all_reduce) else 2)


def test_every_row_is_tried():
    page = (ROOT / "docs/migrating.md").read_text()
    table = page[page.index("| FSDP2 | Here |") :].partition("\n\n")[0].splitlines()[2:]
    assert [[start for start in ROWS if line.startswith(f"| {start}")] for line in table] == [
        [start] for start in ROWS
    ]


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="the page describes FSDP2 as of torch 2.13")
def test_every_method_of_fsdp2_is_mentioned():
    page = (ROOT / "docs/migrating.md").read_text()
    names = [name for name in vars(fsdp.FSDPModule) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []


def test_every_fsdp_key_of_accelerate_is_mentioned():
    accelerate = pytest.importorskip("accelerate")
    if Version(accelerate.__version__).release[:2] != (1, 16):
        pytest.skip("the page describes Accelerate 1.16")
    launcher = (Path(accelerate.__file__).parent / "utils/launch.py").read_text()
    shown = re.findall(r"`(fsdp_\w+)`", (ROOT / "docs/migrating.md").read_text())
    assert set(shown) - {"fsdp_config"} == set(re.findall(r"args\.(fsdp_\w+)", launcher))


def test_the_advice_for_accelerate_and_hyperparallel():
    def on_rank():
        def gradient(*arguments, **options):
            model = ours(None, *arguments, **options)
            loss_of(model(data(0))).backward()
            return gradients(model)

        mean = gradient()
        assert_close(gradient(make_mesh(2, 1)), mean)  # NO_SHARD
        assert_close(gradient(grad_scale=2), {name: 2 * each for name, each in mean.items()})  # their sum
        assert len(stats(ours(units=())).units) == 1  # NO_WRAP
        by_size = ours(units=lambda module: sum(each.numel() for each in module.parameters(False)) > 1)
        assert len(stats(by_size).units) > 4

    run_ranks(on_rank)
