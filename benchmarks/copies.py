"""Time the C++ copies beside ATen's fused operators and a plain memcpy, on one CPU thread.

Run `python benchmarks/copies.py`. Each figure is the best of several interleaved rounds. The memcpy moves
as many bytes as the operation writes, so `add` and narrowing casts, which read twice that, cannot match it.
"""

import argparse
import ctypes
import os
import timeit
from collections.abc import Callable
from functools import partial

import torch

from hsdp_runtime.comm.cpu.copies import add, has_native_copies, packing_class
from hsdp_runtime.comm.packing import Packing

WORKLOADS = {"200 x 1 Ki": [(32, 32)] * 200, "4 x 4 Mi": [(2048, 2048)] * 4}
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
CPU = torch.device("cpu")

Shapes = list[tuple[int, int]]
Job = tuple[Callable[[], object], int]  # What to time, and the bytes that it writes.


def packing(shapes: Shapes, dtype: torch.dtype, rows: int) -> Packing:
    return packing_class(CPU)(shapes, dtype, rows, 512 // dtype.itemsize)


def unpack_job(dtype: torch.dtype, shapes: Shapes, rows: int) -> Job:
    layout = packing(shapes, dtype, rows)
    message = torch.ones(rows * layout.width, dtype=dtype)
    unpacked = torch.ones(layout.unpacked_numel, dtype=dtype)
    return partial(layout.unpack, message, unpacked), message.nbytes


def pack_job(source: torch.dtype, target: torch.dtype, shapes: Shapes, rows: int) -> Job:
    layout = packing(shapes, target, rows)
    gradients = [torch.randn(shape).to(source) for shape in shapes]
    message = torch.ones(rows * layout.width, dtype=target)
    return partial(layout.pack, gradients, message, 1 / rows), message.nbytes


def add_job(dtype: torch.dtype, shapes: Shapes, rows: int) -> Job:
    total, *parts = torch.randn(rows, packing(shapes, dtype, rows).width).to(dtype)
    return partial(add, total, parts), total.nbytes * len(parts)


OPERATIONS = {
    "unpack fp32": partial(unpack_job, F32),
    "unpack bf16": partial(unpack_job, BF16),
    "pack fp32": partial(pack_job, F32, F32),
    "pack bf16": partial(pack_job, BF16, BF16),
    "pack fp16": partial(pack_job, F16, F16),
    "pack bf16 to fp32": partial(pack_job, BF16, F32),
    "pack fp16 to fp32": partial(pack_job, F16, F32),
    "pack fp32 to bf16": partial(pack_job, F32, BF16),
    "add fp32": partial(add_job, F32),
    "add bf16": partial(add_job, BF16),
    "add fp16": partial(add_job, F16),
}


def microseconds(make_job: Callable[[], Job], rounds: int) -> list[float]:
    """The extension's time, ATen's and memcpy's."""
    jobs = []
    for native in "10":
        os.environ["HSDP_NATIVE_COPIES"] = native
        run, nbytes = make_job()
        jobs.append((native, run))
    source, target = torch.ones(2, nbytes, dtype=torch.uint8)
    jobs.append(("0", partial(ctypes.memmove, target.data_ptr(), source.data_ptr(), nbytes)))
    calls = max(1, 2**23 // nbytes)
    best = [float("inf")] * len(jobs)
    for _ in range(rounds):
        for index, (native, run) in enumerate(jobs):
            os.environ["HSDP_NATIVE_COPIES"] = native
            best[index] = min(best[index], timeit.timeit(run, number=calls) / calls * 1e6)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4, help="rows of the message")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if options.ranks < 2 or options.rounds < 1:
        parser.error("needs at least two ranks and one round")
    if not has_native_copies():
        parser.error("the extension is not in use: build it, and leave HSDP_NATIVE_COPIES unset")
    torch.set_num_threads(1)
    print("| Tensors x elements | Operation | C++ µs | ATen µs | memcpy µs | vs ATen | of memcpy |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for workload, shapes in WORKLOADS.items():
        for name, job in OPERATIONS.items():
            native, aten, memcpy = microseconds(partial(job, shapes, options.ranks), options.rounds)
            times = f"{native:.0f} | {aten:.0f} | {memcpy:.0f}"
            print(f"| {workload} | {name} | {times} | {aten / native:.1f}x | {memcpy / native:.0%} |")


if __name__ == "__main__":
    main()
