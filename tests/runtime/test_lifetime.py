import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from ranks import on_ranks, rank_device, run_ranks
from torch.utils.checkpoint import checkpoint
from training import Heavy, Layer, Net, data, each, loss_of, make_mesh, sgd

from hsdp_runtime import hsdp
from hsdp_runtime.compat.autograd import wait_for_backward_thread


def census():
    gc.collect()
    storages = [item.untyped_storage() for item in gc.get_objects() if type(item) is torch.Tensor]
    # Counted second: a storage's Python object is made when first asked for, and then stays.
    return len(gc.get_objects()), sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def live_bytes():
    """On this rank's device. The CPU has no counter, so there Python's tensors are summed."""
    if rank_device() == "npu":  # its thread may still hold the last backward, and through that the model
        wait_for_backward_thread(torch.device("npu"))
    size = census()[1]
    return torch.npu.memory_allocated() if rank_device() == "npu" else size


@pytest.mark.slow
@on_ranks(2, limit=300)
def test_memory_and_objects_stay_flat_over_500_steps():
    def explode(grad):
        raise MemoryError

    gc.freeze()
    model = hsdp(Net(run=each(partial(checkpoint, use_reentrant=False)), depth=2), make_mesh())
    optimizer, counts = sgd(model), []
    for step in range(501):
        if step % 10 == 1:
            model(data(step))
            handle = model.layers[0].register_full_backward_pre_hook(lambda _, grad: explode(grad))
            with pytest.raises(MemoryError):
                loss_of(model(data(step))).backward()
            handle.remove()
        with model.join() if step % 10 == 2 else nullcontext():
            loss_of(model(data(step))).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (100, 500):
            counts.append(census())
    (objects, size), (later_objects, later_size) = counts
    assert later_size <= size
    assert later_objects <= objects + 20


class Penalised(Layer):
    def forward(self, x):
        self.penalty = self.expand(x).sum()  # a path from the module through autograd to the runtime
        return super().forward(x)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_deleting_a_model_frees_it(device):
    def check():
        gc.freeze()
        mesh = make_mesh()
        before = live_bytes()
        for level in (1, 3):
            model = hsdp(Net(Penalised), mesh, level)
            optimizer = sgd(model)
            loss_of(model(data(0))).backward()
            optimizer.step()
            with model.no_sync():
                loss_of(model(data(0))).backward()
            model(data(1))
            assert live_bytes() > before
            watched = [weakref.ref(item) for item in (*model.modules(), *model.parameters())]
            del model, optimizer
            assert live_bytes() == before
            assert not any(ref() is not None for ref in watched)

    run_ranks(check, device=device)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_what_is_kept_between_steps_does_not_grow_with_depth(device):
    models = []

    def beyond_shards_and_gradients(mesh, depth):
        before = live_bytes()
        model = hsdp(Net(Heavy, depth=depth), mesh)
        models.append(model)  # so that no memory is freed while the next one is measured
        for step in range(2):
            loss_of(model(data(step))).backward()
        return live_bytes() - before - 2 * depth * Heavy.BYTES // mesh.size()

    def check():
        gc.freeze()
        mesh = make_mesh()
        shallow, deep = (beyond_shards_and_gradients(mesh, depth) for depth in (4, 16))
        assert -Heavy.BYTES / 2 < deep < shallow + Heavy.BYTES / 2

    run_ranks(check, device=device)


@on_ranks(device="npu")
def test_a_conversion_frees_the_old_shards():
    model = hsdp(Net(Heavy), make_mesh())
    loss_of(model(data(0))).backward()
    model.zero_grad()
    before = live_bytes()
    model.half()
    assert live_bytes() < 0.6 * before
