"""What hsdp_runtime.compat assumes about torch's private parts."""

import copy
import gc
import math
import os
import weakref
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from training import make_mesh

from hsdp_runtime import hsdp
from hsdp_runtime.comm.mesh import Topology
from hsdp_runtime.compat import autograd, distributed, modules, tensors
from hsdp_runtime.host.channel import host_channel


def during_backward(look, run=lambda loss, leaves: loss.backward()):
    leaves = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    product, seen = leaves[0] * leaves[1], []
    nodes = [node for node, _ in product.grad_fn.next_functions]
    product.register_hook(lambda grad: seen.append(look(nodes)))
    run(product.sum(), leaves)
    return seen[0]


def test_the_kind_of_backward_shows():
    def look(nodes):
        return (
            autograd.in_backward(),
            autograd.backward_serves_all_leaves(),
            *map(autograd.will_accumulate, nodes),
        )

    assert not autograd.in_backward()
    assert during_backward(look) == (True, True, True, True)
    assert during_backward(look, lambda loss, x: loss.backward(inputs=x[:1])) == (True, False, True, False)
    assert during_backward(look, lambda loss, x: torch.autograd.grad(loss, x[0])) == (
        True,
        False,
        None,
        False,
    )


def test_the_running_node_shows():
    seen = []

    class Watched(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: seen.append(autograd.current_node() is ctx))

    Watched.apply(torch.ones((), requires_grad=True)).backward()
    assert (seen, autograd.current_node()) == ([True], None)


def test_a_failed_backward_drops_its_callbacks_uncalled():
    calls, refs = [], []

    def queue(fail):
        def callback():
            calls.append(fail)

        refs.append(weakref.ref(callback))
        autograd.after_backward(callback)
        if fail:
            del callback
            raise MemoryError

    for fail in (False, True):
        with pytest.raises(MemoryError) if fail else nullcontext():
            during_backward(lambda _, fail=fail: queue(fail))
    assert calls == [False]
    assert [ref() for ref in refs] == [None, None]


def test_checkpoint_passes_can_be_told_apart():
    seen = []

    def look(x):
        seen.append(
            (
                autograd.in_custom_function(),
                autograd.is_recomputation(autograd.enclosing_saved_tensor_hooks()),
            )
        )
        return x.sin()

    for reentrant in (True, False):
        checkpoint(look, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    with torch.inference_mode():
        look(torch.ones(()))
    assert seen == [(True, False), (False, False), (False, False), (False, True), (False, False)]


def test_views_of_a_buffer_are_counted():
    buffer = torch.empty(8)
    view = buffer[2:].data
    assert tensors.storage_users(tensors.storage_id(buffer)) == 2 and tensors.storage_id(
        view
    ) == tensors.storage_id(buffer)
    del view
    assert tensors.storage_users(tensors.storage_id(buffer)) == 1


@on_ranks(2)
def test_a_dtensor_wraps_a_view_as_it_is():
    local = torch.arange(5.0)[2 : 4 - dist.get_rank()]
    tensor = tensors.make_dtensor(
        local, tensors.make_spec(make_mesh(), [Shard(0)], torch.Size([3]), local.dtype)
    )
    assert tensors.local_of(tensor) is local
    assert copy.deepcopy(tensor).full_tensor().tolist() == [2, 3, 2]


@on_ranks(2)
def test_a_gloo_group_opens_with_its_own_timeout():
    group = distributed.open_gloo_group("test", dist.get_rank(), 2, timedelta(seconds=77))
    total = torch.ones(1)
    group.allreduce(total).wait()
    assert (total.item(), group.options._timeout) == (2, timedelta(seconds=77))


def may_set_scheduling_policies():
    """Only Linux has them, and some sandboxes forbid the call."""
    try:
        os.sched_setscheduler(0, os.sched_getscheduler(0), os.sched_getparam(0))
    except (AttributeError, OSError):
        return False
    return True


@pytest.mark.skipif(not may_set_scheduling_policies(), reason="scheduling policies cannot be set here")
@on_ranks(2)
def test_only_the_shortcuts_own_threads_give_way():
    def policies():
        return {thread: os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")}

    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    mesh = make_mesh()
    host_channel([0, 1], dist.group.WORLD, torch.device("cpu"))
    before = policies()
    Topology(mesh)
    after = policies()
    assert {after[thread] for thread in after.keys() - before.keys()} == {os.SCHED_BATCH}
    assert all(after[thread] == before[thread] for thread in after.keys() & before.keys())


def test_an_instance_can_take_over_a_modules_call():
    layer = nn.Identity()
    for name in (modules.CALL, modules.COMPILED_CALL):
        vars(layer)[name] = lambda x, name=name: name
        assert (layer(1), getattr(type(layer), modules.CALL)(layer, 1)) == (name, 1)


def test_an_rnn_lets_go_of_its_weights_and_finds_them_again():
    rnn, x = nn.GRU(2, 2), torch.ones(1, 2)
    with torch.no_grad():
        expected = rnn(x)[0]
        shadow = weakref.ref(vars(rnn).setdefault("weight_ih_l0", torch.zeros(6, 2)))
        assert not torch.equal(rnn(x)[0], expected)
        del vars(rnn)["weight_ih_l0"]
        modules.drop_cached_weights(rnn)
        gc.collect()
        assert shadow() is None and torch.equal(rnn(x)[0], expected)


def test_internal_work_is_hidden_from_modes():
    work = autograd.internal()(lambda self: torch.ones(2, 2) @ torch.ones(2, 2))
    with torch.inference_mode(), FlopCounterMode(display=False) as counter:
        result = work(None)
    assert counter.get_total_flops() == 0 and not result.is_inference()


@on_ranks(2)
def test_stock_dtensors_keep_their_own_rules_beside_ours():
    """In torch 2.10 both kinds pass through one dispatcher."""
    mesh = make_mesh()
    weight = hsdp(torch.nn.Linear(4, 4), mesh).weight.detach()
    stock = distribute_tensor(torch.ones(4, 4), mesh, [Shard(0)])
    assert type(stock + weight) is type(weight) and type(stock + 1) is DTensor
    assert weight.sum().placements[0].is_replicate() and stock.sum().placements[0].is_partial()
    logits = distribute_tensor(torch.zeros(2, 4), mesh, [Shard(1)])
    weight.clone()
    with loss_parallel():
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor([0, 3]))
    assert loss.full_tensor().item() == pytest.approx(math.log(4))


def test_aliases_share_memory_but_not_the_version_counter():
    flat = torch.arange(10.0)[2:]
    first, second = tensors.aliases(flat, [((2, 2), (2, 1), 0), ((3,), (1,), 4)])
    first.zero_()
    assert flat.tolist() == [0, 0, 0, 0, 6, 7, 8, 9] and second.tolist() == [6, 7, 8]
    assert (tensors.version_of(first), tensors.version_of(second)) == (1, 0)
