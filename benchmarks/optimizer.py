"""AdamW's step on many small parameters: `torchrun --nproc-per-node 2 benchmarks/optimizer.py`.

On a large model, modelled: `PYTHONPATH=tests/virtual_npu python benchmarks/optimizer.py --modelled`.
On the host under `cpu_offload`, measured: the same with `--offload`, which also runs on a real device.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn

from hsdp_runtime import OptimizerSwapConfig, build_optimizer, hsdp


def with_gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    params = list(parameters)
    for param in params:
        param.grad = torch.full_like(param, 0.01)
    return params


def candidates(layers: int, width: int) -> dict[str, torch.optim.Optimizer]:
    template = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))

    def sharded(dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
        return with_gradients(hsdp(copy.deepcopy(template).to(dtype), units=()).parameters())

    adamw = torch.optim.AdamW
    plain = with_gradients(nn.Parameter(param.to_local().detach().clone()) for param in sharded())
    return {
        "plain tensors": adamw(plain),
        "build_optimizer": build_optimizer(sharded(), adamw),
        "  with fp32_main_params": build_optimizer(sharded(torch.bfloat16), adamw, fp32_main_params=True),
        "  with swap": build_optimizer(sharded(), adamw, swap=OptimizerSwapConfig(enabled=True)),
        "stock AdamW on DTensors": adamw(sharded()),
    }


def step_time(optimizer: torch.optim.Optimizer, device: torch.device) -> float:
    """In ms. On a CPU this is the process's own time, which other load on the machine disturbs least."""
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    start = clock()
    optimizer.step()
    torch.get_device_module(device).synchronize()
    return 1000 * (clock() - start)


def model_large_steps() -> None:
    """One of eight ranks' shards of Llama 3 8B, on the virtual NPU. Nothing is computed."""
    from virtual_npu import timeline

    timeline.state.compute_up_to = 0
    layer = [4096 * columns for columns in (1, 1, 1024, 1024, 4096, 4096, 14336, 14336, 14336)]
    sizes = [*32 * layer, 4096, *2 * [128256 * 4096]]
    params = with_gradients(nn.Parameter(torch.empty(size // 8, device="npu")) for size in sizes)
    for optimizer_class, options in (
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.AdamW, {"foreach": True}),
        (torch.optim.Adam, {}),
        (torch.optim.Adam, {"foreach": True}),
    ):
        optimizer = build_optimizer(params, optimizer_class, **options)
        optimizer.step()
        torch.npu.synchronize()
        torch.npu.reset_peak_memory_stats()
        start = timeline.HOST.time
        optimizer.step()
        torch.npu.synchronize()
        ms = 1000 * (timeline.HOST.time - start)
        gib = (torch.npu.max_memory_allocated() - torch.npu.memory_allocated()) / 2**30
        print(
            f"{optimizer_class.__name__:6}{options!s:18}{ms:7.1f} ms (modelled){gib:6.2f} GiB of temporaries"
        )


def measure_offloaded_steps(rounds: int) -> None:
    """The update runs on the host, so its time is real even where the device is virtual."""
    template = nn.Sequential(*(nn.Linear(4096, 2048, bias=False) for _ in range(4)))
    optimizers = {}
    for options in ({"foreach": False}, {}):
        model = hsdp(copy.deepcopy(template), cpu_offload=True)
        optimizer = build_optimizer(with_gradients(model.parameters()), torch.optim.AdamW, **options)
        optimizer.step()
        optimizers["torch's default kernel" if options else "build_optimizer"] = optimizer
    host = torch.device("cpu")
    times = [{name: step_time(each, host) for name, each in optimizers.items()} for _ in range(rounds)]
    if dist.get_rank() == 0:
        count = sum(param.to_local().numel() for param in model.parameters())
        print(f"AdamW on {count:,} offloaded elements, one thread, medians")
        for name in optimizers:
            print(f"{name:26}{statistics.median(each[name] for each in times):7.1f} ms")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=145, help="each has two parameters")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--modelled", action="store_true", help="an 8 B model's shards on the virtual NPU")
    parser.add_argument("--offload", action="store_true", help="the host's step under cpu_offload")
    args = parser.parse_args()
    if args.modelled:
        model_large_steps()
        return
    torch.set_num_threads(1)
    if args.offload:
        measure_offloaded_steps(args.rounds)
        return
    optimizers = candidates(args.layers, args.width)
    for optimizer in optimizers.values():
        optimizer.step()
    device = optimizer.param_groups[0]["params"][0].device
    rounds = [
        {name: step_time(optimizer, device) for name, optimizer in optimizers.items()}
        for _ in range(args.rounds)
    ]
    if dist.get_rank() == 0:
        print(f"{2 * args.layers} parameters on {dist.get_world_size()} {device.type} ranks, medians")
        for name in optimizers:
            ratio = statistics.median(times[name] / times["plain tensors"] for times in rounds)
            print(f"{name:26}{statistics.median(times[name] for times in rounds):7.1f} ms{ratio:7.2f}x")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
