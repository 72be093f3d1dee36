from functools import partial

import pytest
import torch
from ranks import on_ranks
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from training import Net, compare, each, make_mesh


def in_place(model, backend):
    for layer in model.layers:
        layer.compile(backend=backend)
    return model


def wrapped(model, backend):
    for index, layer in enumerate(model.layers):
        model.layers[index] = torch.compile(layer, backend=backend)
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
