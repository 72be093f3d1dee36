"""How long training stops for a save: blocking, and with wait=False. Beside it, torch's own calls.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/checkpoints.py runs/benchmark

The folder should be on the filesystem that real checkpoints go to. Prints one line of JSON, in seconds: for
each call the median over the repeats of the slowest rank's time. With --growth, it times the same calls for
200 and 2,000 small parameters, and prints how many times as long each takes for the larger model.

With --export, it takes a Llama with as many layers and that width instead. It prints the size of a LoRA
checkpoint beside its adapter, and the time and the growth of peak memory of `hsdp export`, in MiB.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from hsdp_runtime import hsdp, init_weights, load, save, save_pretrained
from hsdp_runtime.checkpoint.ranks import ModelRanks


def measure(folder: Path, width: int, layers: int, repeats: int) -> dict[str, Any]:
    model = hsdp(nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))))
    ranks, optimizer = ModelRanks(model, "The benchmark"), torch.optim.AdamW(model.parameters())
    model(torch.ones(1, width, device=ranks.device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    seconds: dict[str, list[float]] = {}

    def timed(name: str, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        ranks.distinct(None)
        start = time.perf_counter()
        result = call(*arguments, **options)
        seconds.setdefault(name, []).append(max(ranks.distinct(time.perf_counter() - start)))
        return result

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as own:
        path = Path(ranks.broadcast(own))
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        for _ in range(repeats):
            timed("blocking", save, path / "ours", model, optimizer)
            future = timed("stop", save, path / "ours", model, optimizer, wait=False)
            timed("background", future.result)
            timed("load", load, path / "ours", model, optimizer)
            timed("dcp_save", dcp.save, state, checkpoint_id=path / "torch")
            if ranks.device.type == "cpu":  # it needs a process group that serves the host
                timed("dcp_stop", dcp.async_save, state, checkpoint_id=path / "torch").result()
        ranks.distinct(None)

    report = {name: round(statistics.median(times), 3) for name, times in seconds.items()}
    report |= {"first_stop": round(seconds["stop"][0], 3)}
    report |= {"stop_vs_blocking": round(report["stop"] / report["blocking"], 3)}
    size = 3 * sum(param.nbytes for param in model.parameters()) >> 20
    return {"ranks": ranks.size, "device": ranks.device.type, "mib": size, **report}


#: Runs `hsdp export` in a new process, and prints its seconds and how many KiB its peak memory grew by.
EXPORT = """
import sys, time
from transformers import LlamaForCausalLM
import hsdp_runtime.checkpoint.command
from hsdp_runtime.__main__ import main

def peak():
    return int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])

before, start = peak(), time.perf_counter()
main(["export", *sys.argv[1:]])
print(time.perf_counter() - start, peak() - before)
"""


def measure_export(folder: Path, width: int, layers: int) -> dict[str, Any]:
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    def build(adapt: Callable[[nn.Module], nn.Module]) -> nn.Module:
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
        with torch.device("meta"):
            model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes))
        init_weights(model := hsdp(adapt(model)))
        return model

    def mib(path: Path) -> float:
        return round(sum(file.stat().st_size for file in path.rglob("*") if file.is_file()) / 2**20, 1)

    lora = build(lambda model: get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"])))
    ranks, optimizer = ModelRanks(lora, "The benchmark"), torch.optim.AdamW(lora.parameters())
    tokens = torch.ones(1, 2, dtype=torch.long, device=ranks.device)
    lora(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as own:
        path, report = Path(ranks.broadcast(own)), {}
        for name in ("lora_whole", "lora_trainable_only"):
            start = time.perf_counter()
            save(path / name, lora, optimizer, trainable_only=name != "lora_whole")
            report |= {
                f"{name}_seconds": round(time.perf_counter() - start, 2),
                f"{name}_mib": mib(path / name),
            }
        save_pretrained(lora, path / "adapter")
        del lora, optimizer
        save(path / "full", model := build(lambda model: model))
        report |= {"adapter_mib": mib(path / "adapter"), "model_mib": mib(path / "full")}
        report["largest_tensor_mib"] = max(param.nbytes for param in model.parameters()) >> 20
        if ranks.is_coordinator:
            printed = subprocess.check_output([sys.executable, "-c", EXPORT, path / "full", path / "export"])
            seconds, kib = map(float, printed.split()[-2:])
            report |= {"export_seconds": round(seconds, 1), "export_peak_growth_mib": round(kib / 1024)}
        ranks.distinct(None)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--growth", action="store_true")
    parser.add_argument("--export", action="store_true")
    args = parser.parse_args()
    if args.export:
        report = measure_export(args.folder, args.width, args.layers)
    elif args.growth:
        small, large = (measure(args.folder, 8, layers, args.repeats) for layers in (100, 1000))
        calls = ("blocking", "stop", "background", "load", "dcp_save")
        report = {f"{name}_growth": round(large[name] / small[name], 1) for name in calls}
    else:
        report = measure(args.folder, args.width, args.layers, args.repeats)
    if dist.get_rank() == 0:
        print(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
