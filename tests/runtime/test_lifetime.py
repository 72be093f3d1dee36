import gc
import weakref
from contextlib import nullcontext, suppress
from functools import partial

import torch
from ranks import on_ranks
from torch.utils.checkpoint import checkpoint
from training import Layer, Net, data, each, loss_of, make_mesh, sgd

from hsdp_runtime import hsdp
from hsdp_runtime.scheduler.entrances import schedulers_in


def census():
    gc.collect()
    storages = [item.untyped_storage() for item in gc.get_objects() if type(item) is torch.Tensor]
    # Counted second: a storage's Python object is made when first asked for, and then stays.
    return len(gc.get_objects()), sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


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
            with suppress(MemoryError):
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


@on_ranks(2)
def test_deleting_a_model_frees_it():
    class Penalised(Layer):
        def forward(self, x):
            self.penalty = self.expand(x).sum()  # a path from the module through autograd to the runtime
            return super().forward(x)

    mesh = make_mesh()
    for level in (1, 3):
        model = hsdp(Net(Penalised), mesh, level)
        optimizer = sgd(model)
        loss_of(model(data(0))).backward()
        optimizer.step()
        with model.no_sync():
            loss_of(model(data(0))).backward()
        model(data(1))
        units = [scheduler.unit for scheduler in schedulers_in(model)]
        watched = [weakref.ref(item) for item in (model, *units, units[0].pool, units[0].buckets[0].shard)]
        del model, optimizer, units
        gc.collect()
        assert not any(ref() is not None for ref in watched)


@on_ranks(2)
def test_the_pool_does_not_grow_with_depth():
    mesh, idle = make_mesh(), []
    for depth in (4, 16):
        model = hsdp(Net(depth=depth), mesh)
        for step in range(3):
            loss_of(model(data(step))).backward()
        idle.append(schedulers_in(model)[0].unit.pool.idle_bytes)
    assert 0 < idle[1] <= idle[0]
