"""The virtual NPU lets correct programs through and catches each kind of planted fault."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import on_ranks, run_ranks
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.utils._python_dispatch import _disable_current_modes
from training import Net, Trainer, make_mesh
from virtual_npu.timeline import pinned_bytes, state, watch
from virtual_npu.watching import DeviceError, Race

on_one_npu = on_ranks(1, device="npu")
on_two_npus = on_ranks(2, device="npu")


def ones(*size, **options):
    return torch.ones(size, device="npu", **options)


def pinned(size, dtype=torch.float32):
    return torch.empty(size, dtype=dtype, pin_memory=True)


def gather(output, shard, **options):
    collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return collective(output, shard, async_op=True, **options)


def scatter(output, message, **options):
    collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return collective(output, message, async_op=True, **options)


def transfer(side, target, source):
    """Copy on a side stream, after the compute issued so far."""
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        target.copy_(source, non_blocking=True)
    return side.record_event()


def poisoned(tensor):
    return bool(tensor.isnan().all())


# The device and its ranks


def test_ranks_get_the_device_after_a_backward_here_and_this_process_gets_none():
    def backward():
        threads, x = [], ones(2, requires_grad=True)
        x.register_hook(lambda _: threads.append(threading.get_ident()))
        x.square().sum().backward()
        return x.grad.tolist(), threads != [threading.get_ident()]

    torch.ones(1, requires_grad=True).sum().backward()
    assert run_ranks(backward, 1, device="npu") == [([2, 2], True)]
    assert not hasattr(torch, "npu")


def test_a_rank_fails_if_it_ends_with_a_collective_that_nothing_waited_for():
    with pytest.raises(pytest.fail.Exception, match="nothing waited for all_reduce"):
        run_ranks(lambda: bool(dist.all_reduce(ones(2), async_op=True)), device="npu")


@on_one_npu
def test_models_train_as_on_the_host():
    def state_after_training(model, device):
        optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.1)
        for _ in range(2):
            x = model.embed(torch.tensor([1, 3, 1], device=device))
            model.layer(model.gru(model.lstm(x)[0])[0]).sin().sum().backward()
            model.embed.weight.grad = model.embed.weight.grad.to_dense()
            optimizer.step()
            optimizer.zero_grad()
        return model.cpu().state_dict()

    model = torch.nn.Module()
    model.embed, model.layer = torch.nn.Embedding(4, 4, sparse=True), torch.nn.Linear(4, 4)
    model.lstm, model.gru = torch.nn.LSTM(4, 4), torch.nn.GRU(4, 4)
    model.gru.bias_hh_l0 = model.gru.bias_ih_l0
    torch.testing.assert_close(
        state_after_training(copy.deepcopy(model), "npu"), state_after_training(model, "cpu")
    )


@on_one_npu
def test_a_complex_product_has_the_hosts_gradient():
    def gradient(device):
        pairs = torch.arange(8.0, device=device).view(4, 2).requires_grad_()
        turns = torch.polar(torch.ones(4), torch.arange(4.0)).to(device)
        (torch.view_as_complex(pairs) * turns).conj().imag.square().sum().backward()
        return pairs.grad.cpu()

    torch.testing.assert_close(gradient("npu"), gradient("cpu"))


@on_two_npus
def test_each_shard_of_a_dtensor_gets_draws_of_its_own():
    def draw():
        return distribute_tensor(ones(8), make_mesh(), [Shard(0)]).uniform_().full_tensor().tolist()

    torch.manual_seed(0)
    first, second = draw(), draw()
    torch.manual_seed(0)
    assert draw() == first and len({*first, *second}) == 16


@on_two_npus
def test_fsdp2_offloads_and_divides_and_its_collectives_are_counted_as_its_own():
    layer = fully_shard(torch.nn.Linear(2, 2), offload_policy=CPUOffloadPolicy())
    layer.set_gradient_divide_factor(4)
    state.issuers.clear()
    layer(ones(3, 2)).sum().backward()
    dist.all_reduce(ones(1))
    assert layer.bias.grad.to_local().tolist() == [1.5]
    assert state.issuers == {"FSDP2": 2, __name__: 1}


@on_one_npu
def test_memory_starts_poisoned_and_is_counted_while_any_view_lives():
    view, host = torch.empty(8, device="npu")[:1], pinned(3, torch.bfloat16)
    torch.empty(2, device="npu")
    assert (torch.npu.memory_allocated(), torch.npu.max_memory_allocated(), pinned_bytes()) == (32, 40, 6)
    assert poisoned(view) and poisoned(host)
    del view, host
    torch.npu.reset_peak_memory_stats()
    assert (torch.npu.memory_allocated(), torch.npu.max_memory_allocated(), pinned_bytes()) == (0, 0, 0)


@on_one_npu
def test_the_hosts_waits_are_traced_to_their_line():
    value, host = ones(1), pinned(1)
    with watch() as watched:
        transfer(torch.npu.Stream(), host, value).synchronize()
        assert host.item() == 1 and len(watched.host_waits) == 1
        assert value.item() == value.tolist()[0] == bool(value) == value.cpu().numpy()[0]
    assert [wait.label.startswith(__file__) for wait in watched.host_waits] == [True] * 5


# Collectives


@on_two_npus
def test_collectives_give_their_results_and_are_traced():
    rank = dist.get_rank()
    whole, shard, message = ones(4) + rank, ones(2), torch.arange(4.0, device="npu")
    swapped, total, sent = ones(4), ones(3), ones(2) + rank
    with watch() as watched:
        works = [gather(whole, whole[2 * rank : 2 * rank + 2]), scatter(shard, message)]
        works += [dist.all_to_all_single(swapped, message, async_op=True)]
        works += [dist.all_reduce(total, async_op=True), dist.broadcast(sent, 1, async_op=True)]
        works.pop(1).wait()  # a group works in order, so this covers the gather too
        assert whole.tolist() == [1, 1, 2, 2] and shard.tolist() == [4 * rank, 4 * rank + 2]
        for work in works:
            work.wait()
    assert swapped.tolist() == [2 * rank, 2 * rank + 1] * 2
    assert total.tolist() == [2, 2, 2] and sent.tolist() == [2, 2]
    assert [(entry.action, entry.kind, entry.number) for entry in watched.trace[4:6]] == [
        ("issue", "broadcast", 4),
        ("wait", "reduce_scatter", 1),
    ]
    assert (watched.trace[0].ranks, watched.trace[0].numel, watched.trace[0].nbytes) == ((0, 1), 4, 16)


def coalesced(collective):
    def issue(group, output, source):
        with dist._coalescing_manager(group, async_ops=True) as manager:
            collective(output, source, group=group)
        return manager

    return issue


def reduced_in_place(group, output, source):
    return group.allreduce([output.copy_(source)])


FORMS = {
    "_allgather_base": (lambda group, *pair: group._allgather_base(*pair), [1, 1, 2, 2]),
    "_reduce_scatter_base": (lambda group, *pair: group._reduce_scatter_base(*pair), [3]),
    "alltoall_base": (lambda group, *pair: group.alltoall_base(*pair, [], []), [1, 2]),
    "allreduce": (reduced_in_place, [3, 3]),
    "coalesced gather": (coalesced(gather), [1, 1, 2, 2]),
    "coalesced scatter": (coalesced(scatter), [3]),
}


@pytest.mark.parametrize(("issue", "expected"), FORMS.values(), ids=FORMS)
@on_two_npus
def test_direct_and_coalesced_forms_work_and_are_checked(issue, expected):
    source, output = ones(2).bfloat16() + dist.get_rank(), ones(len(expected)).bfloat16()
    work = issue(dist.group.WORLD, output, source)
    with pytest.raises(Race, match="does not wait for"):
        output.sum()
    work.wait()
    assert output.tolist() == expected


@on_ranks(64, device="npu", fake=True)
def test_the_fake_backend_counts_and_checks_on_a_large_mesh():
    group, whole = make_mesh(8, 8).get_group("shard"), ones(16)
    with watch() as watched:
        work = group._allgather_base(whole, whole[:2])
        with pytest.raises(Race):
            whole.sum()
        work.wait()
    assert [(entry.ranks, entry.numel) for entry in watched.trace] == [(tuple(range(8)), 16)] * 2


@on_two_npus
def test_blocking_collectives_dtensor_and_fsdp2_are_let_through():
    mesh = make_mesh()
    for dtype in (torch.bool, torch.int32, torch.bfloat16):
        flag = torch.tensor(dist.get_rank()).to("npu", dtype)
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        assert flag.item() == 1
    for size in (5, 1):
        assert (distribute_tensor(ones(size), mesh, [Shard(0)]) * 2).full_tensor().tolist() == [2] * size
    assert DTensor.from_local(ones(1) + dist.get_rank(), mesh, [Partial("avg")]).full_tensor().item() == 1.5
    pair = functional.all_reduce_coalesced([ones(1), ones(2)], "sum", mesh)
    assert [tensor.tolist() for tensor in pair] == [[2], [2, 2]]

    class FullySharded(Trainer):
        def shard(self, model, units):
            for module in (*units, model):
                fully_shard(module, mesh=mesh)
            return model

        def average(self, model):
            pass

    results, model = [], Net()
    for trainer, each in ((Trainer(), copy.deepcopy(model)), (FullySharded(), model)):
        results.append(trainer.fit(trainer.shard(each, units=list(each.layers)), steps=2))
    torch.testing.assert_close(*results)


@on_two_npus
def test_ranks_may_wait_for_two_groups_in_different_orders():
    groups, values = [dist.new_group([0, 1]) for _ in range(2)], [ones(2), ones(2)]
    works = [dist.all_reduce(v, group=g, async_op=True) for v, g in zip(values, groups, strict=True)]
    first = dist.get_rank()
    works[first].wait()
    assert values[first].tolist() == [2, 2]
    with pytest.raises(Race):
        values[1 - first].tolist()
    works[1 - first].wait()


@on_ranks(4, device="npu")
def test_a_side_stream_chains_collectives_without_stalling_compute():
    mesh, side = make_mesh(2, 2), torch.npu.Stream()

    def reduce(skip_wait):
        with watch(skip_wait) as watched:
            message, shard = ones(4), ones(2)
            work = scatter(shard, message, group=mesh.get_group(1))
            with torch.npu.stream(side):
                work.wait()
                work = dist.all_reduce(shard.mul_(3), group=mesh.get_group(0), async_op=True)
            work.wait()
            assert shard.tolist() == [12, 12]
        return [wait.stream for wait in watched.waits]

    assert reduce(None) == ["side", "compute"]
    for wait in range(2):
        with pytest.raises(Race, match="does not wait for"):
            reduce(wait)


def free_after_a_wait_on_a_side_stream(held):
    with torch.npu.stream(torch.npu.Stream()):
        held.pop("work").wait()
    del held["input"]


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda held: held["input"].add_(1), "add.* does not wait for reduce_scatter"),
        (lambda held: held["output"].zero_(), "zero_ .* does not wait for reduce_scatter"),
        (lambda held: held["output"].sum(), "sum .* does not wait for reduce_scatter"),
        (lambda held: held.pop("input"), "reduce_scatter was freed or resized"),
        (lambda held: held["input"].untyped_storage().resize_(0), "reduce_scatter was freed or resized"),
        (lambda held: held["output"].untyped_storage().resize_(64), "reduce_scatter was freed or resized"),
        (free_after_a_wait_on_a_side_stream, "freed while reduce_scatter .* may still use it"),
        (lambda held: held["work"].wait(), "second time"),
        (lambda held: held.pop("work"), "nothing waited for reduce_scatter"),
        (lambda held: dist.all_reduce(held["output"], group=held["other"]), "does not wait for reduce_sc"),
    ],
)
@on_two_npus
def test_misuse_of_a_collective_in_flight_is_caught(mistake, complaint):
    held = {"input": ones(4), "output": ones(2), "other": dist.new_group([0, 1])}
    with pytest.raises(DeviceError, match=complaint), watch():
        held["work"] = scatter(held["output"], held["input"])
        mistake(held)
        if "work" in held:
            held["work"].wait()


@pytest.mark.skipif(torch.__version__ < "2.10", reason="torch 2.9 hides which reduction was asked for")
@on_two_npus
def test_what_hccl_refuses_is_refused():
    rank, four, released = dist.get_rank(), ones(4), ones(4)
    released.untyped_storage().resize_(0)
    alone = [dist.new_group([member]) for member in range(2)][rank]
    refusals = {
        "float64": lambda: dist.all_reduce(four.double()),
        "uint8": lambda: scatter(four[:2].byte(), four.byte()),
        "complex64": lambda: dist.group.WORLD.broadcast([four.cfloat()]),
        "mixed dtypes": lambda: gather(four, ones(2).half()),
        "AVG": lambda: dist.all_reduce(four, dist.ReduceOp.AVG),
        "PRODUCT": lambda: dist.all_reduce(four.bfloat16(), dist.ReduceOp.PRODUCT),
        "PREMUL_SUM": lambda: scatter(ones(2), four, op=dist._make_nccl_premul_sum(0.5)),
        "non-contiguous": lambda: scatter(ones(4)[::2], four),
        "empty": lambda: gather(ones(0), ones(0)),
        "sizes": lambda: gather(four, ones(3)),
        "sizes that": lambda: dist.all_to_all_single(four, ones(2)),
        "output inside its input": lambda: scatter(four[2 * rank : 2 * rank + 2], four),
        "inside its input": lambda: dist.all_to_all_single(four, four),
        "this rank's slice": lambda: gather(four, four[1:3]),
        "one rank": lambda: dist.all_reduce(four, group=alone),
        "host memory": lambda: gather(four, pinned(2)),
        "released": lambda: dist.all_reduce(released),
    }
    for reason, call in refusals.items():
        with pytest.raises(DeviceError, match=f"refuses .*{reason}"):
            call()
    with pytest.raises(RuntimeError, match=r"No backend .* cpu"):
        dist.all_reduce(pinned(2))


@on_ranks(3, device="npu")
def test_a_batch_of_sends_cannot_be_a_groups_first_call():
    with pytest.raises(DeviceError, match="needs all of a group's ranks"):
        dist.batch_isend_irecv([dist.P2POp(dist.isend, ones(2), (dist.get_rank() + 1) % 3)])


@on_one_npu
def test_a_thread_must_set_the_device_of_an_event():
    torch.npu.set_device(3)
    event = torch.npu.current_stream().record_event()
    with ThreadPoolExecutor(1) as thread:
        with pytest.raises(DeviceError, match="without setting that device"):
            thread.submit(event.synchronize).result()
        thread.submit(torch.npu.set_device, 3)
        thread.submit(event.synchronize).result()


# Side streams and copies


@on_one_npu
def test_side_stream_results_need_a_wait_even_with_dispatch_modes_off():
    side, source, target = torch.npu.Stream(), ones(3), ones(3) * 0
    transfer(side, target, source)
    with torch.npu.stream(side):
        doubled = target * 2 + 1
    for result in (target, doubled):
        with pytest.raises(Race, match="does not wait for"), _disable_current_modes():
            result.sum()
    torch.npu.current_stream().wait_stream(side)
    assert target.tolist() == [1, 1, 1] and doubled.tolist() == [3, 3, 3]


@pytest.mark.parametrize("on_side_stream", [True, False])
@on_one_npu
def test_host_memory_shows_only_after_the_host_synchronises(on_side_stream):
    source, host = ones(3), pinned(3).zero_()
    done = transfer(torch.npu.Stream() if on_side_stream else torch.npu.current_stream(), host, source)
    done.wait()
    back = ones(2).copy_(host[1:], non_blocking=True)
    assert poisoned(host) and not done.query()
    done.synchronize()
    assert host.tolist() == [1, 1, 1] and done.query() and back.tolist() == [1, 1]


@on_one_npu
def test_blocking_and_pageable_transfers_make_the_host_wait():
    with watch() as watched:
        assert pinned(2).copy_(ones(2)).tolist() == [1, 1]
        assert torch.empty(2).copy_(ones(2), non_blocking=True).tolist() == [1, 1]
    assert [entry.action for entry in watched.trace] == ["copy", "synchronize"] * 2


@on_one_npu
def test_dropping_any_wait_of_a_swap_fails():
    side = torch.npu.Stream()

    def run(skip_wait=None):
        with watch(skip_wait) as watched:
            host = pinned(4)
            for value in (1.0, 2.0):
                transfer(side, host, activation := ones(4) * value).wait()
                del activation
                watched.mark("between")
                ones(4).sum()
                transfer(side, back := torch.empty(4, device="npu"), host).wait()
                assert back.tolist() == [value] * 4
        return watched

    watched = run()
    steps = [(e.kind or e.label, e.nbytes) for e in watched.trace if e.action == "mark" or e.stream == "side"]
    assert steps == [("compute", 0), ("to_host", 16), ("between", 0), ("compute", 0), ("to_device", 16)] * 2
    assert len(watched.waits) == 8
    for wait in range(8):
        with pytest.raises(Race):
            run(wait)


@pytest.mark.parametrize("late_work", [lambda source, _: source.add_(1), lambda _, target: target.sum()])
@on_one_npu
def test_an_event_recorded_too_early_is_caught(late_work):
    source, target, early = ones(2), ones(2), torch.npu.current_stream().record_event()
    late_work(source, target)
    with torch.npu.stream(torch.npu.Stream()), pytest.raises(Race, match="does not wait for"):
        early.wait()
        target.copy_(source)


@on_one_npu
def test_compute_may_use_other_bytes_of_a_buffer_in_flight():
    side, buffer = torch.npu.Stream(), ones(6)
    done = transfer(side, buffer[:2], buffer[2:4])
    buffer[4:].add_(1)
    with pytest.raises(Race, match="does not wait for copy_"):
        buffer[3:].add_(1)
    done.wait()


@pytest.mark.parametrize("role", ["source", "target"])
@on_one_npu
def test_writing_a_pinned_buffer_needs_more_than_a_stream_wait(role):
    side, host, value = torch.npu.Stream(), pinned(2).zero_(), ones(2)
    pair = (value, host) if role == "source" else (host, value)
    with watch():
        transfer(side, *pair).synchronize()
        host.fill_(2)
    with pytest.raises(Race, match=f"the host wrote the {role}"), watch():
        transfer(side, *pair).wait()
        host.fill_(3)


@on_one_npu
def test_foreach_copy_stays_on_one_side():
    target = ones(2)
    torch._foreach_copy_([target], [ones(2) * 2])
    assert target.tolist() == [2, 2]
    for pair in ([pinned(2)], [target]), ([target], [pinned(2)]):
        with pytest.raises(DeviceError, match="between host and device"):
            torch._foreach_copy_(*pair)


@on_one_npu
def test_fused_attention_gives_what_the_cpu_does():
    def attend(device, mask=None, **options):
        torch.manual_seed(0)
        inputs = [torch.randn(2, heads, 6, 4).to(device).requires_grad_() for heads in (4, 2, 2)]
        mask = None if mask is None else mask.to(device)
        output = torch.nn.functional.scaled_dot_product_attention(*inputs, mask, enable_gqa=True, **options)
        return [each.cpu() for each in (output, *torch.autograd.grad(output.square().sum(), inputs))]

    for options in ({"is_causal": True}, {"mask": torch.eye(6) == 0}, {"mask": torch.eye(6), "scale": 0.3}):
        torch.testing.assert_close(attend("npu", **options), attend("cpu", **options))


@pytest.mark.slow
@on_ranks(1, device="npu")
def test_the_compiler_runs_on_it():
    doubled = torch.compile(lambda x: 2 * x, backend="aot_eager", fullgraph=True)
    assert doubled(torch.ones(2, device="npu")).tolist() == [2, 2]
