"""The calls for RL loops, modelled: `PYTHONPATH=tests/virtual_npu python benchmarks/rl.py`.

One process plays rank 0 of a fake group on the virtual NPU, and times operators without computing them.
The shards are fp32, and the model computes in bf16.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from device_models import LLAMA_8B, ModelledKernels, build_on_meta
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaForCausalLM
from virtual_npu import timeline

from hsdp_runtime import build_optimizer, hsdp, offload, reload, stream_weights
from hsdp_runtime.model import assume_initialised
from hsdp_runtime.timing import time_waits

GIB = 2**30


def sharded(model: nn.Module, **options: object) -> nn.Module:
    hsdp(model, init_device_mesh("npu", (dist.get_world_size(),)), param_dtype=torch.bfloat16, **options)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty_like(buffer, device="npu"))
    assume_initialised(model)
    return model


def llama(shrink: int, lora: bool = False) -> nn.Module:
    config = LLAMA_8B.shrunk(shrink).llama_config(eos_token_id=None)
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
        return sharded(
            get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")) if lora else model
        )


def measure(work: Callable[[], object]) -> tuple[float, int]:
    """Its seconds, and the most device memory that it adds."""
    torch.npu.synchronize()
    torch.npu.reset_peak_memory_stats()
    start, idle = timeline.HOST.time, torch.npu.memory_allocated()
    work()
    torch.npu.synchronize()
    return timeline.HOST.time - start, torch.npu.max_memory_allocated() - idle


def report_moves(name: str, model: nn.Module) -> None:
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = build_optimizer(trained, torch.optim.AdamW)
    for param in trained:
        param.grad = torch.zeros_like(param)
    optimizer.step()
    optimizer.zero_grad()
    moves = {
        "offload": partial(offload, model, optimizer),
        "reload": partial(reload, model, optimizer),
        'to("cpu")': partial(model.to, "cpu", non_blocking=True),
        'to("npu")': partial(model.to, "npu", non_blocking=True),
    }
    for label, move in moves.items():
        before = torch.npu.memory_allocated()
        seconds, _ = measure(move)
        after = torch.npu.memory_allocated()
        least = abs(after - before) / timeline.state.hardware.host_link
        print(
            f"{name}, {label}: {1000 * seconds:.0f} ms, {seconds / least:.3f} of the link's time; "
            f"{before / GIB:.2f} -> {after / GIB:.2f} GiB on the device, "
            f"{timeline.pinned_bytes() / GIB:.2f} GiB pinned"
        )


def report_streams(name: str, model: nn.Module, **options: str) -> None:
    def consume() -> None:
        for _ in stream_weights(model, torch.bfloat16, **options):
            pass

    for move, place in ((offload, "offloaded"), (reload, "on the device")):
        move(model)
        seconds, peak = measure(consume)
        print(f"{name}, stream_weights {place}: {1000 * seconds:.0f} ms, at most {peak / GIB:.2f} GiB")


def report_rollouts(model: nn.Module) -> None:
    size, prompt = 2 * sum(param.numel() for param in model.parameters()), torch.ones(1, 16, dtype=torch.long)

    def generate(readonly: bool) -> None:
        with model.unsharded(readonly=readonly):
            model.generate(prompt.to("npu"), max_new_tokens=2, do_sample=False)

    for readonly in (False, True):
        _, peak = measure(partial(generate, readonly))
        print(f"generate() in unsharded(readonly={readonly}): {peak / size:.2f} times the bf16 model")


def report_waits(shrink: int, tokens: int, **options: object) -> None:
    kernels, sizes = ModelledKernels(), LLAMA_8B.shrunk(shrink)
    model, state = sharded(build_on_meta(sizes, kernels, False).model, **options), timeline.state
    batch = torch.zeros(1, tokens, dtype=torch.long, device="npu")
    for block in (nullcontext(), time_waits(model)):
        torch.npu.synchronize()
        state.trace = []
        with block as waits:
            kernels.loss(model(batch)[0], batch).backward()
    trace, state.trace = state.trace, None
    # The trace does not show that a kernel on a side stream slows the compute stream's.
    seconds: dict[str, float] = defaultdict(float)
    for stream, _, start, end in trace:
        seconds["collectives" if stream.name.startswith("group") else stream.role] += end - start
    idle = 1 - (seconds["compute"] + state.hardware.contention * seconds["side"]) / waits.seconds
    print(f"\n{tokens} tokens, {options or 'defaults'}: the trace shows compute idle for {idle:.1%}\n{waits}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="divide Llama 3 8B's sizes by this")
    parser.add_argument("--ranks", type=int, default=8)
    args = parser.parse_args()
    timeline.state.compute_up_to = 64  # `generate()` must be able to count its tokens
    dist.init_process_group("fake", rank=0, world_size=args.ranks, store=FakeStore())
    print(f"Modelled on a virtual NPU, {args.ranks} ranks")
    model = llama(args.shrink)
    report_moves("full", model)
    report_streams("full", model)
    report_rollouts(model)
    model = llama(args.shrink, lora=True)
    report_moves("LoRA", model)
    report_streams("LoRA merged", model)
    report_streams("LoRA alone", model, adapters="only")
    del model
    report_waits(args.shrink, 4096)
    report_waits(args.shrink, 4096, prefetch=0, comm_async=False)


if __name__ == "__main__":
    main()
