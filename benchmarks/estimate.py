"""The CPU time and memory that `estimate()` and `hsdp plan` take for Llama 3 70B, imports included."""

import os
import subprocess
import sys
from pathlib import Path

MODEL = str(Path(__file__).parents[1] / "tests/planning/llama-3-70b")
PLANS = ["--devices 8 --lora 16", "--devices 64", "--devices 1024 --micro-batches 4"]


def estimate_on_1024_ranks() -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from hsdp_runtime import build_optimizer, estimate

    config = LlamaConfig.from_pretrained(MODEL, use_cache=False)
    tokens = torch.ones(1, 4096, dtype=torch.int64)
    estimate(
        build=lambda: LlamaForCausalLM(config),
        run=lambda model: model(tokens, labels=tokens).loss,
        mesh_shape=(8, 128),
        optimizer=lambda model: build_optimizer(model, torch.optim.AdamW),
        param_dtype=torch.bfloat16,
        activation_checkpoint="full",
    )


def measure(label: str, *arguments: str) -> None:
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    print(
        f"{label}: {usage.ru_utime + usage.ru_stime:.0f} s, {usage.ru_maxrss >> 10} MiB resident", flush=True
    )


if __name__ == "__main__" and sys.argv[1:] == ["estimate"]:
    estimate_on_1024_ranks()
elif __name__ == "__main__":
    measure("estimate()", __file__, "estimate")
    for options in PLANS:
        measure(f"plan {options}", "-m", "hsdp_runtime", "plan", MODEL, "--memory", "64GiB", *options.split())
