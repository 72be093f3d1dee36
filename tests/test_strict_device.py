"""The stand-in device lets correct programs through and catches each kind of race."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from strict_device import DeviceError, strict_device
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils._python_dispatch import _disable_current_modes

from hsdp_runtime.comm import accelerator
from hsdp_runtime.sharding.copies import Copies
from hsdp_runtime.sharding.layout import Layout
from hsdp_runtime.sharding.pool import BufferPool

CPU = torch.device("cpu")


def gather(output, shard, **options):
    collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return collective(output, shard, async_op=True, **options)


def scatter(output, message, **options):
    collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return collective(output, message, async_op=True, **options)


def transfer(device, target, source):
    """Copy on the side stream, after the compute issued so far."""
    ready = device.record()
    with device.use(device.transfer_stream):
        device.wait(ready)
        target.copy_(source, non_blocking=True)
        return device.record()


def poisoned(tensor):
    return bool(tensor.isnan().all())


def test_patches_are_undone_even_after_an_error():
    before = (dist.all_reduce, torch.Tensor.copy_, torch._foreach_copy_)
    with pytest.raises(KeyError), strict_device() as device:
        assert accelerator.for_device(CPU) is device and device.asynchronous
        raise KeyError
    assert not accelerator.for_device(CPU).asynchronous
    assert (dist.all_reduce, torch.Tensor.copy_, torch._foreach_copy_) == before


@on_ranks(2)
def test_collectives_take_effect_when_waited_for_and_in_order():
    rank = dist.get_rank()
    with strict_device() as device:
        whole, shard = torch.full((4,), rank + 1.0), torch.zeros(2)
        message, total, sent = torch.arange(4.0), torch.ones(3), torch.full((2,), rank + 5.0)
        works = [gather(whole, whole[2 * rank : 2 * rank + 2]), scatter(shard, message)]
        works += [dist.all_reduce(total, async_op=True), dist.broadcast(sent, 1, async_op=True)]
        assert whole.isnan().tolist() == [rank == 1] * 2 + [rank == 0] * 2
        assert poisoned(shard) and poisoned(total) and poisoned(sent) == (rank == 0)
        works.pop(1).wait()
        assert whole.tolist() == [1, 1, 2, 2] and shard.tolist() == [4 * rank, 4 * rank + 2]
        assert poisoned(total)
        for work in works:
            work.wait()
        assert total.tolist() == [2, 2, 2] and sent.tolist() == [6, 6]
    assert [(entry.action, entry.kind, entry.number) for entry in device.trace[3:5]] == [
        ("issue", "broadcast", 3),
        ("wait", "reduce_scatter", 1),
    ]
    assert (device.trace[0].ranks, device.trace[0].numel, device.trace[0].nbytes) == ((0, 1), 4, 16)


@on_ranks(2)
def test_blocking_collectives_and_dtensor_work():
    mesh = init_device_mesh("cpu", (2,))
    with strict_device() as device:
        for dtype in (torch.bool, torch.int16, torch.bfloat16):
            flag = torch.tensor(dist.get_rank()).to(dtype)
            dist.all_reduce(flag, dist.ReduceOp.MAX)
            assert flag.item() == 1
        sharded = distribute_tensor(torch.arange(5.0), mesh, [Shard(0)])
        assert (sharded * 2).full_tensor().tolist() == [0, 2, 4, 6, 8]
        host = device.host_empty(2, torch.float32)
        DTensor.from_local(host, mesh).copy_(DTensor.from_local(torch.ones(2), mesh))
        assert host.tolist() == [1, 1] and device.trace[-2].kind == "to_host"


@on_ranks(2)
def test_ranks_may_wait_for_two_groups_in_different_orders():
    groups = [dist.new_group([0, 1]) for _ in range(2)]
    with strict_device():
        values = [torch.ones(2), torch.ones(2)]
        works = [dist.all_reduce(v, group=g, async_op=True) for v, g in zip(values, groups, strict=True)]
        first = dist.get_rank()
        works[first].wait()
        assert values[first].tolist() == [2, 2] and poisoned(values[1 - first])
        works[1 - first].wait()


@on_ranks(4)
def test_a_side_stream_chains_collectives_without_stalling_compute():
    mesh = init_device_mesh("cpu", (2, 2))

    def reduce(device):
        message, shard = torch.ones(4), torch.zeros(2)
        work = scatter(shard, message, group=mesh.get_group(1))
        with device.use(device.transfer_stream):
            work.wait()
            work = dist.all_reduce(shard.mul_(3), group=mesh.get_group(0), async_op=True)
        assert poisoned(shard)
        work.wait()
        return shard

    with strict_device() as device:
        assert reduce(device).tolist() == [12, 12]
    with pytest.raises(DeviceError, match="has not waited"), strict_device(skip_wait=0) as device:
        reduce(device)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda held: held["input"].add_(1), "input of reduce_scatter .* changed"),
        (lambda held: held["output"].zero_(), "output of reduce_scatter .* changed"),
        (lambda held: held.pop("input"), "input of reduce_scatter .* released"),
        (lambda held: held["input"].untyped_storage().resize_(0), "input of reduce_scatter .* released"),
        (lambda held: held["work"].wait(), "second time"),
        (lambda held: held.pop("work"), "never waited for: reduce_scatter"),
        (lambda held: dist.all_reduce(held["output"], group=held["other"]), "has not waited for the group"),
    ],
)
@on_ranks(2)
def test_misuse_of_a_collective_in_flight_is_caught(mistake, complaint):
    held = {"input": torch.ones(4), "output": torch.ones(2), "other": dist.new_group([0, 1])}
    with pytest.raises(DeviceError, match=complaint), strict_device():
        held["work"] = scatter(held["output"], held["input"])
        mistake(held)
        if "work" in held:
            held["work"].wait()
    dist.barrier()


@on_ranks(2)
def test_what_hccl_refuses_is_refused():
    rank, four = dist.get_rank(), torch.ones(4)
    alone = [dist.new_group([member]) for member in range(2)][rank]
    with strict_device() as device:
        refusals = {
            "float64": lambda: dist.all_reduce(four.double()),
            "uint8": lambda: scatter(four[:2].byte(), four.byte()),
            "complex64": lambda: dist.broadcast(four.cfloat(), 0),
            "mixed dtypes": lambda: gather(four, torch.ones(2).half()),
            "AVG": lambda: dist.all_reduce(four, dist.ReduceOp.AVG),
            "PRODUCT": lambda: dist.all_reduce(four.bfloat16(), dist.ReduceOp.PRODUCT),
            "operation": lambda: scatter(torch.ones(2), four, op=dist._make_nccl_premul_sum(0.5)),
            "non-contiguous": lambda: scatter(torch.ones(4)[::2], four),
            "empty": lambda: gather(torch.ones(0), torch.ones(0)),
            "sizes": lambda: gather(four, torch.ones(3)),
            "output inside its input": lambda: scatter(four[2 * rank : 2 * rank + 2], four),
            "this rank's slice": lambda: gather(four, four[1:3]),
            "one rank": lambda: dist.all_reduce(four, group=alone),
            "host memory": lambda: dist.all_reduce(device.host_empty(2, torch.float32)),
        }
        for reason, call in refusals.items():
            with pytest.raises(DeviceError, match=f"refuses .*{reason}"):
                call()


def test_side_stream_results_show_only_after_a_wait():
    with strict_device() as device:
        source, target = torch.ones(3), torch.zeros(3)
        transfer(device, target, source)
        with device.use(device.transfer_stream):
            doubled = target.t() * 2 + 1
            done = device.record()
        assert poisoned(target) and poisoned(doubled)
        device.wait(done)
        assert target.tolist() == [1, 1, 1] and doubled.tolist() == [3, 3, 3]


@pytest.mark.parametrize("on_side_stream", [True, False])
def test_host_memory_shows_only_after_the_host_synchronises(on_side_stream):
    with strict_device() as device:
        source, host = torch.ones(3), device.host_empty(3, torch.float32)
        if on_side_stream:
            done = transfer(device, host, source)
        else:
            host.copy_(source, non_blocking=True)
            done = device.record()
        device.wait(done)
        assert poisoned(host) and not done.query()
        assert torch.zeros(3).copy_(host, non_blocking=True).tolist() == [1, 1, 1]
        done.synchronize()
        assert host.tolist() == [1, 1, 1] and done.query()


def test_a_blocking_transfer_synchronises_the_host():
    with strict_device() as device:
        assert device.host_empty(2, torch.float32).copy_(torch.ones(2)).tolist() == [1, 1]
    assert [entry.action for entry in device.trace] == ["copy", "synchronize"]


def swap_out_and_in(device, host, value):
    activation = torch.full((4,), value) * 2
    device.wait(transfer(device, host, activation))
    del activation
    device.mark("between")
    back = device.empty(4, torch.float32)
    device.wait(transfer(device, back, host))
    assert back.tolist() == [2 * value] * 4


def test_dropping_any_wait_of_a_swap_fails():
    def run(**options):
        with strict_device(**options) as device:
            host = device.host_empty(4, torch.float32)
            for value in (1.0, 2.0):
                swap_out_and_in(device, host, value)
        return device

    device = run()
    steps = [(e.kind or e.label, e.nbytes) for e in device.trace if e.action in ("copy", "mark")]
    assert steps == [("to_host", 16), ("between", 0), ("to_device", 16)] * 2
    assert device.waits == 8
    for wait in range(device.waits):
        with pytest.raises(AssertionError):
            run(skip_wait=wait)


def test_transfers_are_seen_with_dispatch_modes_off():
    with strict_device(watch_compute=False) as device:
        source, target, ready = torch.ones(2), torch.zeros(2), device.record()
        with device.use(device.transfer_stream), _disable_current_modes():
            with pytest.raises(DeviceError, match="has not waited for the compute stream"):
                target.copy_(source)
            device.wait(ready)
            target.copy_(source)
        assert poisoned(target)
    assert target.tolist() == [1, 1]


@pytest.mark.parametrize("late_work", [lambda source, _: source.add_(1), lambda _, target: target.sum()])
def test_an_event_recorded_too_early_is_caught(late_work):
    with strict_device() as device:
        source, target, early = torch.ones(2), torch.zeros(2), device.record()
        late_work(source, target)
        with device.use(device.transfer_stream), pytest.raises(DeviceError, match="has not waited"):
            device.wait(early)
            target.copy_(source)


def test_compute_may_use_other_bytes_of_a_buffer_in_flight():
    with strict_device() as device:
        buffer, early = torch.ones(6), device.record()
        buffer[4:].add_(1)
        with device.use(device.transfer_stream):
            device.wait(early)
            buffer[:2].copy_(buffer[2:4])
            buffer[1:3].mul_(5)
        buffer[4:].add_(1)
    assert buffer.tolist() == [1, 5, 5, 1, 3, 3]


def test_overwriting_the_source_of_a_transfer_is_caught():
    with pytest.raises(DeviceError, match=r"input of copy_ .* changed"), strict_device() as device:
        source, host = torch.ones(2), device.host_empty(2, torch.float32)
        done = transfer(device, host, source)
        source.zero_()
        device.wait(done)


def test_refilling_a_host_buffer_needs_more_than_a_stream_wait():
    with pytest.raises(DeviceError, match=r"input of copy_ .* changed"), strict_device() as device:
        host, target = device.host_empty(2, torch.float32).zero_(), torch.ones(2)
        device.wait(transfer(device, target, host))
        host.fill_(1)


def test_foreach_copy_stays_on_one_side():
    with strict_device() as device:
        target = torch.zeros(2)
        torch._foreach_copy_([target], [torch.ones(2)])
        assert target.tolist() == [1, 1]
        with pytest.raises(DeviceError, match="between host and device"):
            torch._foreach_copy_([device.host_empty(2, torch.float32)], [target])


def test_buffers_start_poisoned_and_are_counted_while_any_view_lives():
    with strict_device() as device:
        view, host = device.empty(8, torch.float32)[:1], device.host_empty(3, torch.bfloat16)
        assert poisoned(view) and poisoned(host)
        assert device.is_host(host[1:]) and not device.is_host(view)
        device.empty(2, torch.float32)
        assert (device.device_bytes, device.peak_device_bytes, device.host_bytes) == (32, 40, 6)
        del view, host
        device.reset_peak()
        assert (device.device_bytes, device.peak_device_bytes, device.host_bytes) == (0, 0, 0)


def test_pooled_buffers_are_poisoned_and_must_be_idle():
    with strict_device() as device:
        pool, host = BufferPool(device), device.host_empty(2, torch.float32)
        kept, viewed = pool.take(2, torch.float32).fill_(1), pool.take(3, torch.float32).fill_(1)
        view = viewed[1:]
        done = transfer(device, host, kept)
        with pytest.raises(DeviceError, match="still in flight"):
            pool.give_back(kept)
        device.wait(done)
        assert pool.give_back(kept) and poisoned(kept)
        assert not pool.give_back(viewed) and view.tolist() == [1, 1]


def test_host_reads_of_device_values_are_counted():
    with strict_device() as device, device.counting_host_reads() as reads:
        value, host = torch.ones(1), device.host_empty(1, torch.float32)
        transfer(device, host, value).synchronize()
        assert host.item() == 1 and not reads
        assert value.item() == value.tolist()[0] == bool(value) == value.cpu().numpy()[0]
    assert [read.kind for read in reads] == ["item", "tolist", "__bool__", "cpu", "numpy"]
    assert all(read.label.startswith(__file__) for read in reads)


def test_packing_on_a_device_reads_nothing_on_the_host():
    layout = Layout([(3,), (2, 2)], torch.float32, 2, flags=True)
    with strict_device() as device, device.counting_host_reads():
        message = device.empty(2 * layout.width, torch.float32)
        Copies(layout, CPU).pack([None, torch.ones(2, 2)], message, 0.5)
    assert device.trace == []
    assert message[:7].tolist() == [0, 0, 0.5, 0.5, 0, 1, 0]


def test_training_is_unchanged_by_the_watcher():
    def train():
        torch.manual_seed(0)
        model = torch.nn.TransformerEncoderLayer(8, 2, 16)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            torch.utils.checkpoint.checkpoint(
                model, torch.randn(3, 2, 8), use_reentrant=False
            ).sum().backward()
            optimizer.step()
        return model.state_dict()

    with strict_device():
        watched = train()
    torch.testing.assert_close(watched, train(), rtol=0, atol=0)
