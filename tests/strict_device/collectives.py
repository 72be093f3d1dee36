"""Collectives as HCCL runs them: each group on a stream of its own, and fussy about arguments."""

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import distributed_c10d as gloo  # The same functions, left unpatched.

from .memory import DeviceError, Region, unobserved
from .timeline import Stream

REDUCIBLE = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
ALL_REDUCIBLE = REDUCIBLE | {torch.bool, torch.uint8}
MOVABLE = ALL_REDUCIBLE | {torch.float64, torch.uint16, torch.uint32, torch.uint64}
MOVABLE |= {torch.float8_e4m3fn, torch.float8_e5m2}


class Work:
    def __init__(self, device, clock, details, output, unwaited):
        self._device, self._clock, self._details, self._unwaited = device, clock, details, unwaited
        self._output = output  # Like HCCL's, it keeps its output alive but not its input.

    def wait(self, timeout=None):
        if self._unwaited.pop(self._details["number"], None) is None:
            raise DeviceError(f"{self._details['kind']} was waited for a second time")
        if self._device.honours_wait():
            self.order_current_stream()
        return True

    def order_current_stream(self):
        self._device.log("wait", **self._details)
        self._device.timeline.wait(self._device.current_stream(), self._clock)


class Collectives:
    def __init__(self, device):
        self._device = device
        self._streams = {}
        self._issued = 0
        self._unwaited = {}

    def check_all_waited(self):
        if self._unwaited:
            raise DeviceError(f"never waited for: {', '.join(self._unwaited.values())}")

    def all_gather(self, output_tensor, input_tensor, group=None, async_op=False):
        self._check("all_gather", group, MOVABLE, output_tensor, input_tensor)
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        _refuse("all_gather", output_tensor.numel() != size * input_tensor.numel(), "sizes that do not match")
        with unobserved():
            rows = output_tensor.detach().view(size, -1)
            targets = dict(enumerate(rows))
        if Region(output_tensor).overlaps(Region(input_tensor)):
            misplaced = input_tensor.data_ptr() != targets.pop(rank).data_ptr()
            _refuse("all_gather", misplaced, "an input inside the output but not at this rank's slice")

        def start(source):
            received = [torch.empty_like(_as_bytes(source)) for _ in range(size)]
            work = gloo.all_gather(received, _as_bytes(source), group=group, async_op=True)
            return work, [(target, lambda row=row: received[row]) for row, target in targets.items()]

        written = list(targets.values())
        return self._issue("all_gather", group, async_op, input_tensor, output_tensor, written, start)

    def reduce_scatter(self, output, input, op=ReduceOp.SUM, group=None, async_op=False):
        self._check("reduce_scatter", group, REDUCIBLE, output, input)
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        _refuse("reduce_scatter", input.numel() != size * output.numel(), "sizes that do not match")
        _refuse("reduce_scatter", Region(output).overlaps(Region(input)), "an output inside its input")
        _check_reduction("reduce_scatter", op, input.dtype)

        def start(source):
            work, total = _start_reduction(source, op, group)
            return work, [(output, lambda: total().view(size, -1)[rank])]

        return self._issue("reduce_scatter", group, async_op, input, output, [output], start)

    def all_reduce(self, tensor, op=ReduceOp.SUM, group=None, async_op=False):
        self._check("all_reduce", group, ALL_REDUCIBLE, tensor)
        _check_reduction("all_reduce", op, tensor.dtype)

        def start(source):
            work, total = _start_reduction(source, op, group)
            return work, [(tensor, total)]

        return self._issue("all_reduce", group, async_op, tensor, tensor, [tensor], start)

    def broadcast(self, tensor, src=None, group=None, async_op=False, group_src=None):
        self._check("broadcast", group, MOVABLE, tensor)
        sender = src if group_src is None else _ranks(group)[group_src]
        written = [] if sender == dist.get_rank() else [tensor]

        def start(source):
            work = gloo.broadcast(_as_bytes(source), sender, group=group, async_op=True)
            return work, [(target, lambda: _as_bytes(source)) for target in written]

        return self._issue("broadcast", group, async_op, tensor, tensor, written, start)

    def _check(self, kind, group, dtypes, *tensors):
        _refuse(kind, dist.get_world_size(group) < 2, "a group of one rank")
        _refuse(kind, len({tensor.dtype for tensor in tensors}) > 1, "mixed dtypes")
        for tensor in tensors:
            _refuse(kind, tensor.dtype not in dtypes, str(tensor.dtype))
            _refuse(kind, not tensor.is_contiguous(), "a non-contiguous tensor")
            _refuse(kind, tensor.numel() == 0, "an empty tensor")
            _refuse(kind, self._device.is_host(tensor), "host memory")
            _refuse(kind, Region(tensor).released, "a tensor whose storage was released")

    def _issue(self, kind, group, async_op, source, output, written, start):
        """`start` launches gloo on a copy of `source`, and pairs each written tensor with its result."""
        device, ranks = self._device, _ranks(group)
        stream = self._streams.setdefault(group or dist.group.WORLD, Stream(f"group {ranks}"))
        stream.clock |= device.current_stream().mark()
        what, reads = f"{kind} {self._issued} on ranks {ranks}", [Region(source)]
        with device.timeline.running(what, stream, reads, [*map(Region, written)]), unobserved():
            work, results = start(source.detach().clone())
            device.timeline.launch(what, stream, reads, [(Region(t), _after(work, r)) for t, r in results])
        numel = max(source.numel(), output.numel())
        details = {
            "kind": kind,
            "ranks": ranks,
            "numel": numel,
            "dtype": source.dtype,
            "number": self._issued,
        }
        device.log("issue", **details)
        handle = Work(device, stream.mark(), details, output, self._unwaited)
        self._issued += 1
        if not async_op:
            return handle.order_current_stream()
        self._unwaited[details["number"]] = what
        return handle


def _ranks(group):
    return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))


def _refuse(kind, condition, reason):
    if condition:
        raise DeviceError(f"{kind} refuses {reason}")


def _check_reduction(kind, op, dtype):
    allowed = [ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX]
    if dtype not in (torch.bfloat16, torch.int16):
        allowed.append(ReduceOp.PRODUCT)
    _refuse(kind, not any(op == known for known in allowed), f"the operation {op} on {dtype}")


def _start_reduction(source, op, group):
    dtype = source.dtype
    total = source if dtype.is_floating_point else source.long()  # gloo lacks some integer types.
    return gloo.all_reduce(total, op, group=group, async_op=True), lambda: _as_bytes(total.to(dtype))


def _as_bytes(tensor):
    return tensor.view(-1).view(torch.uint8)


def _after(work, result):
    def finished_result():
        with unobserved():
            work.wait()
            return result()

    return finished_result
