from functools import partial

import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch._dynamo.exc import Unsupported
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from training import WIDTH, Heavy, Layer, Net, compare, data, each, loss_of, make_mesh

from hsdp_runtime import ActivationCheckpointConfig, hsdp, stats


def in_place(model, backend):
    for layer in model.layers:
        layer.compile(backend=backend, fullgraph=True)
    return model


def wrapped(model, backend):
    for index, layer in enumerate(model.layers):
        model.layers[index] = torch.compile(layer, backend=backend, fullgraph=True)
    return model


def whole(model, backend):
    return torch.compile(model, backend=backend)


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("compile_model", [in_place, wrapped, whole])
@pytest.mark.parametrize("checkpointed", [False, True])
@on_ranks(2)
def test_compiled_blocks_train_alike_and_compile_once(compile_model, before, checkpointed):
    def loop(t):
        model = Net(run=each(partial(checkpoint, use_reentrant=False)) if checkpointed else None)
        if not t.sharded:
            return list(t.fit(t.shard(model)).values())
        backend = CompileCounterWithBackend("aot_eager")
        model = t.shard(compile_model(model, backend)) if before else compile_model(t.shard(model), backend)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        t.fit(model, optimizer=optimizer, steps=1)
        graphs = backend.frame_count
        trained = t.fit(model)
        assert backend.frame_count == graphs
        assert graphs == 1 or compile_model is whole
        return list(trained.values())

    compare(loop, make_mesh(), levels=[3])


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Layer()

    def forward(self, x):
        return self.inner(x).sin()


def submodules(model, backend):
    for layer in model.layers:
        layer.inner.compile(backend=backend, fullgraph=True)
    return model


def forwards(model, backend):
    for layer in model.layers:
        layer.forward = torch.compile(layer.forward, backend=backend, fullgraph=True)
    return model


RECOMPUTE = {
    "off": "off",
    "full": "full",
    "selective": "selective",
    "auto": ActivationCheckpointConfig("auto", memory_budget="1GiB"),
    "swap": ActivationCheckpointConfig("selective", swap_inputs=True),
}


def check_whole_graphs(compile_model, before, recompute, levels, backend="aot_eager"):
    """The layers share one graph, through training at every level."""
    backend = CompileCounterWithBackend(backend)

    def loop(t):
        model = Net(Nested)
        if t.sharded and before:
            compile_model(model, backend)
        t.shard(model, units=list(model.layers), activation_checkpoint=RECOMPUTE[recompute])
        if t.sharded and not before:
            compile_model(model, backend)
        trained = t.fit(model)
        if t.sharded:
            assert backend.frame_count == 1
        if t.sharded and recompute == "auto":
            assert {layer.choice for layer in stats(model).layers.values()} == {"none"}
        if t.sharded and recompute == "swap":
            assert all(layer.swapped_bytes and layer.recomputes for layer in stats(model).layers.values())
        return list(trained.values())

    torch.compiler.reset()
    compare(loop, make_mesh(), levels)


@on_ranks(2)
def test_a_checkpointed_block_compiles_whole_after_sharding():
    check_whole_graphs(in_place, False, "selective", [3])


@pytest.mark.slow
@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("compile_model", [in_place, submodules, forwards])
@on_ranks(2, limit=300)
def test_whole_graphs_in_every_mode_and_at_every_level(compile_model, before):
    for recompute in RECOMPUTE:
        if compile_model is forwards and not before and recompute in ("auto", "swap"):
            with pytest.raises(Unsupported, match=r"use layer.compile\(\)"):
                check_whole_graphs(compile_model, before, recompute, [3])
        else:
            check_whole_graphs(compile_model, before, recompute, [1, 2, 3])


@pytest.mark.slow
@on_ranks(2, limit=600)
def test_inductor():
    check_whole_graphs(in_place, False, "swap", [3], "inductor")


@on_ranks(2, fake=True)
def test_the_compiler_takes_none_of_the_runtimes_code():
    """It skips the frames of torch's own layers, and would then start at our saved-tensor hooks."""
    model = hsdp(Net(lambda: nn.Linear(WIDTH, WIDTH)), make_mesh())
    for layer in model.layers:
        layer.compile(backend="eager")
    torch._dynamo.utils.counters.clear()
    loss_of(model(data(0))).backward()
    assert not torch._dynamo.utils.counters["frames"]


@on_ranks(2, fake=True)
def test_a_compiled_graph_does_not_keep_the_weights():
    model = in_place(hsdp(Net(Heavy), make_mesh()), "aot_eager")
    loss_of(model(data(0))).backward()
    assert stats(model).units["layers.0"].gathers == 2


@on_ranks(2, fake=True)
def test_one_graph_over_several_units_is_refused_with_the_remedy():
    model = hsdp(Net(), make_mesh())
    model.compile(backend="eager", fullgraph=True)
    with pytest.raises(Unsupported, match="compile each block"):
        model(data(0))
