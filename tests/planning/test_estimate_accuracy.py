"""`estimate()` against the same step on the virtual NPU. Run it with `-m "" -s` to see the errors."""

from functools import partial

import pytest
import torch
from planning_models import ADAPTED, ARCHITECTURES, adamw, device_of, on_virtual_npu

from hsdp_runtime import ActivationCheckpointConfig, build_optimizer, estimate

BF16 = {"param_dtype": torch.bfloat16}
AUTO = {"activation_checkpoint": "auto", "keep_gathered": "auto", "chunk_loss": True, **BF16}
#: With 512 tokens, weights and messages decide the peak. With 4096, activations do.
SETTINGS = {
    "level 3": {"tokens": 4096, **BF16},
    "level 2, fp32": {"shard_level": 2},
    "level 1, accumulation": {"shard_level": 1, "micro_batches": 2, "mesh_shape": (2, 4), **BF16},
    "full recompute, two nodes": {"activation_checkpoint": "full", "mesh_shape": (16,), **BF16},
    "selective recompute": {"activation_checkpoint": "selective", "tokens": 4096, **BF16},
    "offload": {"cpu_offload": True, "optimizer": None, **BF16},
    "keep_gathered, accumulation": {"keep_gathered": "50MiB", "micro_batches": 2, **BF16},
}
#: These do not depend on the architecture, and so run on one.
MORE_SETTINGS = {
    "many micro-batches": {"micro_batches": 5, "keep_gathered": "50MiB", "mesh_shape": (2, 8), **BF16},
    "two levels": {"shard_over_replicas": True, "micro_batches": 2, "mesh_shape": (2, 2), **BF16},
    "one rank": {"mesh_shape": (1,), **BF16},
    "replicas only": {"mesh_shape": (8, 1), **BF16},
    "no prefetch": {"prefetch": 0, "comm_async": False, **BF16},
    "autocast": {"autocast": True, "tokens": 2048},
    "torch's AdamW": {"optimizer": lambda model: torch.optim.AdamW(model.parameters()), "mesh_shape": (2,)},
    "fused AdamW": {"optimizer": lambda model: torch.optim.AdamW(model.parameters(), fused=True)},
    "offloaded update": {"cpu_offload": True, "mesh_shape": (2, 16), **BF16},
    "swapped state": {"optimizer": partial(build_optimizer, optimizer_class=torch.optim.AdamW, swap=True)},
    "swapped inputs": {
        "activation_checkpoint": ActivationCheckpointConfig("full", swap_inputs=True),
        "tokens": 8192,
    },
    "budget": {
        "activation_checkpoint": ActivationCheckpointConfig("auto", memory_budget="400MiB"),
        "tokens": 4096,
        **BF16,
    },
    "chunk_loss": {"chunk_loss": True, "activation_checkpoint": "full", "tokens": 8192, **BF16},
    "chunk_loss, all swapped": {
        "chunk_loss": True,
        "activation_checkpoint": ActivationCheckpointConfig("full", swap_inputs=True),
        "optimizer": partial(build_optimizer, optimizer_class=torch.optim.AdamW, swap=True),
        "tokens": 4096,
        **BF16,
    },
    "auto": {"memory_limit": "800MiB", "tokens": 4096, **AUTO},
    "auto, no limit": AUTO,
    "auto, two levels, accumulation": {
        "memory_limit": "500MiB",
        "shard_over_replicas": True,
        "micro_batches": 3,
        "mesh_shape": (2, 8),
        "tokens": 2048,
        **AUTO,
    },
}
QUICK = {("llama", "auto"), ("torch-encoder", "offload")}
# To save time, the others take every other setting, and each starts with another one than its neighbour.
CASES = [
    (name, setting)
    for row, name in enumerate(ARCHITECTURES)
    for column, setting in enumerate(SETTINGS)
    if name == "llama" or (row + column) % 2 == 0
]
CASES += [("llama", setting) for setting in MORE_SETTINGS]
CASES += [(name, setting) for name in ADAPTED for setting in ("full recompute, two nodes", "auto")]
CASES += [("gpt2", "chunk_loss")]  # its head is tied


def compare(name, tokens=512, mesh_shape=(8,), optimizer=adamw, autocast=False, **options):
    architecture = (ARCHITECTURES | ADAPTED)[name]

    def run(model):
        with torch.autocast(device_of(model), torch.bfloat16, enabled=autocast):
            return architecture.loss(model, tokens)

    step = architecture.build, run, mesh_shape, optimizer
    return estimate(*step, **options), on_virtual_npu(*step, **options)


@pytest.mark.parametrize(
    ("name", "setting"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES],
)
def test_the_peak_is_that_of_the_virtual_npu(name, setting):
    estimated, (peak, traffic) = compare(name, **(SETTINGS | MORE_SETTINGS)[setting])
    error = estimated.peak_bytes / peak - 1
    print(f"{name}, {setting}: {error:+.1%} of {peak / 2**20:.0f} MiB, {estimated.peak_at}")
    assert -0.05 <= error <= 0.10
    assert (estimated.shard_bytes, estimated.replicate_bytes) == traffic
