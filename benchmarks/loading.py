"""How much memory a rank needs while it loads a model through the meta device. CPU ranks, Linux only.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/loading.py distilbert/distilgpt2

Prints one line of JSON, in MiB, for the rank with the highest peak. The peak counts mapped pages of the
checkpoint's files too. With --whole, each rank calls from_pretrained() first, for comparison.

With --growth in place of a model, it prints the seconds that loading takes for about 200 and 2,000 small
tensors, each the least of five tries, and their ratio.
"""

import argparse
import json
import re
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from hsdp_runtime import hsdp, load_pretrained, save_pretrained
from hsdp_runtime.model import units_in

MIB = 2**20


def resident(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text()).group(1)) * 1024


def seconds_to_load(layers: int) -> float:
    """Of a Llama with nine tensors in each layer."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 32}
    model = hsdp(AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=layers, **sizes)))
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folders := [own])
        save_pretrained(model, folders[0])
        times = []
        for _ in range(5):
            start = time.perf_counter()
            load_pretrained(model, folders[0])
            times.append(time.perf_counter() - start)
        dist.barrier()
    return round(min(times), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("model", nargs="?", help="a name on the hub, or a folder")
    subject.add_argument("--growth", action="store_true")
    parser.add_argument("--whole", action="store_true")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    if args.growth:
        small, large = seconds_to_load(22), seconds_to_load(222)
        if dist.get_rank() == 0:
            print(json.dumps({"seconds": [small, large], "growth": round(large / small, 1)}))
        dist.destroy_process_group()
        return
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)

    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = resident("VmRSS")
    if args.whole:
        model = hsdp(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32), mesh)
    else:
        load_pretrained(hsdp(model, mesh), args.model)
    peak = resident("VmHWM") - before

    units = [sum(each.param.nbytes for each in unit.params) for unit in units_in(model)]
    shards = sum(param.to_local().nbytes for param in model.parameters())
    sizes = {"model": sum(units), "largest_unit": max(units), "shards": shards, "peak": peak}
    everyone = [None] * mesh.size()
    dist.all_gather_object(everyone, {name: round(size / MIB) for name, size in sizes.items()})
    if dist.get_rank() == 0:
        print(json.dumps({"ranks": mesh.size(), **max(everyone, key=lambda each: each["peak"])}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
