"""The arguments that HCCL refuses, and those that are unsafe or unconfirmed on it."""

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from .pinned import span
from .watching import DeviceError

REDUCIBLE = {torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.int16, torch.int32, torch.int64}
DTYPES = {"reduce_scatter": REDUCIBLE, "all_reduce": REDUCIBLE | {torch.bool, torch.uint8}}
#: The operators that pair each output with one input, both in one piece.
FLAT = {
    "_allgather_base_",
    "allgather_into_tensor_coalesced_",
    "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_",
    "alltoall_base_",
}


def check(name, kind, outputs, inputs, named, group, strict):
    """`named` has all the operator's arguments. Without `strict`, only what HCCL itself refuses raises."""

    def refuse(condition, reason):
        if condition:
            raise DeviceError(f"hccl: {kind} refuses {reason}")

    if kind == "barrier":
        return
    refuse(strict and group.size() == 1 < dist.get_world_size(), "a group of one rank")
    for tensor in inputs + outputs:
        refuse(tensor.device.type != "npu", "host memory")
        refuse(not tensor.is_contiguous(), "a non-contiguous tensor")
        refuse(tensor.is_complex() or tensor.dtype not in DTYPES.get(kind, [tensor.dtype]), tensor.dtype)
        refuse(strict and not tensor.numel(), "an empty tensor")
        released = tensor.numel() and tensor.untyped_storage().nbytes() < span(tensor)[1]
        refuse(released, "a tensor whose storage was released")

    if "reduce_op" in named:
        operation, dtype = ReduceOp.RedOpType(named["reduce_op"].op()), inputs[0].dtype
        allowed = [ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX]
        allowed += [] if dtype in (torch.bfloat16, torch.int16) else [ReduceOp.PRODUCT]
        allowed += [] if strict else [ReduceOp.AVG, ReduceOp.PREMUL_SUM]
        refuse(operation not in allowed, f"{operation.name} on {dtype}")

    for output, source in zip(outputs, inputs, strict=True) if name in FLAT else ():
        refuse(output.dtype != source.dtype, "mixed dtypes")
        if kind == "all_gather":
            refuse(output.numel() != group.size() * source.numel(), "sizes that do not match")
            in_place = source.data_ptr() == output.data_ptr() + group.rank() * source.nbytes
            refuse(_overlap(output, source) and not in_place, "an input that is not at this rank's slice")
            continue
        refuse(_overlap(output, source), "an output inside its input")
        if kind == "reduce_scatter":
            refuse(source.numel() != group.size() * output.numel(), "sizes that do not match")
        elif not (named["output_split_sizes"] or named["input_split_sizes"]):
            refuse(source.numel() != output.numel() or len(source) % group.size(), "sizes that do not match")


def _overlap(first, second):
    start, other = first.data_ptr(), second.data_ptr()
    return max(start, other) < min(start + first.nbytes, other + second.nbytes)
