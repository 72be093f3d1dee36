"""Train the small model sharded, with one feature at a time, and compare it with an unsharded copy."""

import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.func import functional_call
from torch.optim import AdamW, Optimizer

from ..api import hsdp
from ..checkpoint.resume import load, save
from ..init.pretrained import load_pretrained
from ..model import HSDPModule
from ..optim.build import build_optimizer
from ..optim.clipping import clip_grad_norm_
from ..optim.swap_config import OptimizerSwapConfig
from ..recompute import ActivationCheckpointConfig
from .model import LAYERS, VOCABULARY, WIDTH, Model, batch
from .outcome import PASSED, SKIPPED, WRONG, Outcome
from .site import Site
from .worker import Check

_STEPS = 3
# With its usual eps, Adam would hide a gradient of the wrong scale and magnify rounding errors.
_ADAM: dict[str, Any] = {"lr": 0.5, "eps": 1.0, "weight_decay": 0.0}
# Ranks take turns at this many batches, so the unsharded copy costs the same on a cluster of any size.
_BATCHES = 5
_LOSS_SCALE, _OVERFLOWING_STEP = 256.0, 1


class Loop(NamedTuple):
    """The part of a feature that changes the unsharded result too."""

    micro_batches: int = 1
    max_norm: float | None = None
    #: Whether ranks run different layers and numbers of micro-batches, none included.
    is_uneven: bool = False
    #: Whether the loss is scaled. One rank's shard then overflows in one step, which all must skip.
    is_scaled: bool = False


@dataclass(frozen=True)
class Feature:
    options: dict[str, Any] = field(default_factory=dict)
    loop: Loop = field(default_factory=Loop)
    #: For `build_optimizer`. Without any, the optimizer is a stock one.
    optimizer_options: dict[str, Any] = field(default_factory=dict)
    #: Of the parameters.
    dtype: torch.dtype = torch.float32
    resumes: bool = False
    #: Whether the model is built without values, and gets them from a file.
    on_meta: bool = False
    #: Whether the embedding and the head are large enough to travel in place.
    large: bool = False
    #: The error allowed in a parameter, as a share of how far training moved it.
    tolerance: float = 1e-3


_ON_ALL_MESHES = {
    "plain": Feature(),
    "mixed precision": Feature({"param_dtype": torch.bfloat16}, tolerance=5e-2),
    "large weights": Feature({"param_dtype": torch.bfloat16}, large=True, tolerance=5e-2),
    "accumulation": Feature(loop=Loop(micro_batches=2)),
    "clipping": Feature(loop=Loop(max_norm=0.5)),
    "save and load": Feature(resumes=True),
}
_ON_THE_ADVISED_MESH = {
    "full recompute": Feature({"activation_checkpoint": "full"}),
    "selective recompute": Feature({"activation_checkpoint": "selective"}),
    "input swap": Feature({"activation_checkpoint": ActivationCheckpointConfig("full", swap_inputs=True)}),
    "optimizer swap": Feature(
        optimizer_options={"swap": OptimizerSwapConfig(enabled=True, swap_times=4, min_numel=0)}
    ),
    "CPU offload": Feature({"cpu_offload": True}),
    "join": Feature(loop=Loop(is_uneven=True)),
    "fp16 with GradScaler": Feature({"param_dtype": torch.float16}, Loop(is_scaled=True), tolerance=5e-2),
    "fp32 main parameters": Feature(
        optimizer_options={"fp32_main_params": True}, dtype=torch.bfloat16, tolerance=5e-2
    ),
    "meta model": Feature(on_meta=True),
    "meta model that resumes": Feature(on_meta=True, resumes=True),
}


def training_checks(advised_shape: tuple[int, ...]) -> Iterator[tuple[str, Check]]:
    ranks, meshes = math.prod(advised_shape), {advised_shape: _ON_ALL_MESHES | _ON_THE_ADVISED_MESH}
    if len(advised_shape) > 1:
        meshes[ranks,] = _ON_ALL_MESHES
    elif ranks > 1:
        replicas = next(count for count in range(2, ranks + 1) if ranks % count == 0)
        meshes[replicas, ranks // replicas] = _ON_ALL_MESHES
    for shape, features in meshes.items():
        for level in (1, 2, 3):
            for name, feature in features.items():
                label = f"mesh {'x'.join(map(str, shape))}, level {level}, {name}"
                yield label, partial(_check, shape, level, feature)


def _check(shape: tuple[int, ...], level: int, feature: Feature, site: Site) -> Outcome:
    if feature.resumes and site.folder is None:
        return Outcome(SKIPPED, "the ranks share no temporary folder: pass --folder")
    vocabulary = site.large_numel // WIDTH if feature.large else VOCABULARY
    found = _train_sharded(shape, level, feature, site, vocabulary)
    dtype = feature.options.get("param_dtype", feature.dtype)
    expected = _train_unsharded(site, vocabulary, dtype, feature.loop)
    errors = {
        name: ((found[name] - expected[name]).norm() / (expected[name] - initial).norm()).item()
        for name, initial in Model(0, vocabulary).state_dict().items()
    }
    for name, error in errors.items():
        if not error <= feature.tolerance:  # NaN too
            limit = f"the limit is {feature.tolerance:.0e}"
            return Outcome(WRONG, f"'{name}' is off by {error:.1e} of its update; {limit}.")
    return Outcome(PASSED, f"error {max(errors.values()):.0e}")


def _inputs(site: Site, vocabulary: int, loop: Loop, rank: int, step: int) -> list[tuple[Tensor, int | None]]:
    """The model's arguments for each of a rank's micro-batches."""
    turn = rank % _BATCHES
    return [
        (
            batch(100 * step + 10 * index + turn, vocabulary, site.device),
            (turn + step + index) % LAYERS if loop.is_uneven else None,
        )
        for index in range((turn + step + 1) % 3 if loop.is_uneven else loop.micro_batches)
    ]


def _train_sharded(
    shape: tuple[int, ...], level: int, feature: Feature, site: Site, vocabulary: int
) -> dict[str, Tensor]:
    def build(seed: int) -> tuple[HSDPModule, Optimizer]:
        with torch.device("meta") if feature.on_meta else nullcontext():
            plain = Model(seed, vocabulary).to(feature.dtype)
        model = hsdp(plain, site.mesh(shape), level, **feature.options)
        if feature.optimizer_options:
            return model, build_optimizer(model, AdamW, **feature.optimizer_options, **_ADAM)
        return model, AdamW(model.parameters(), **_ADAM)

    model, optimizer = build(seed=site.rank)  # all ranks must take rank 0's weights
    if feature.on_meta:
        with tempfile.TemporaryDirectory(prefix="hsdp-check-") as folder:  # as if each host had a copy
            save_file(Model(0, vocabulary).state_dict(), Path(folder, "model.safetensors"))
            load_pretrained(model, folder)
    loop = feature.loop
    scaler = torch.amp.GradScaler(site.device.type, init_scale=_LOSS_SCALE, enabled=loop.is_scaled)
    for step in range(_STEPS):
        if feature.resumes and site.folder and step == _STEPS - 1:
            save(site.folder / "checkpoint", model, optimizer)
            model, optimizer = build(seed=1)
            load(site.folder / "checkpoint", model, optimizer)
        inputs = _inputs(site, vocabulary, loop, site.rank, step)
        with model.join() if loop.is_uneven else nullcontext():
            for arguments in inputs:
                model.set_requires_grad_sync(loop.is_uneven or arguments is inputs[-1])
                scaler.scale(model(*arguments)).backward()
        if loop.is_scaled and step == _OVERFLOWING_STEP:
            grad = model.get_parameter("head.bias").grad
            assert grad is not None
            grad[-1:].fill_(math.inf)
        if loop.max_norm:
            clip_grad_norm_(model.parameters(), loop.max_norm)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    if feature.optimizer_options.get("fp32_main_params"):
        return {
            name: vars(param)["main_param"].full_tensor().cpu() for name, param in model.named_parameters()
        }
    with model.unsharded():
        return {name: param.detach().to("cpu", copy=True) for name, param in model.named_parameters()}


@cache
def _train_unsharded(site: Site, vocabulary: int, dtype: torch.dtype, loop: Loop) -> dict[str, Tensor]:
    """It runs the other ranks' batches itself, so it trusts no collective."""
    model = Model(0, vocabulary).to(site.device)
    optimizer = AdamW(model.parameters(), **_ADAM)
    scale = _LOSS_SCALE if loop.is_scaled else 1.0
    for step in range(_STEPS):
        if loop.is_scaled and step == _OVERFLOWING_STEP:
            continue
        for rank, count in Counter(rank % _BATCHES for rank in range(site.size)).items():
            for arguments in _inputs(site, vocabulary, loop, rank, step):
                weights = {name: param.to(dtype) for name, param in model.named_parameters()}
                (functional_call(model, weights, arguments) * (scale * count / site.size)).backward()
        for param in model.parameters():
            if param.grad is not None:
                param.grad /= scale
        if loop.max_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), loop.max_norm)
        optimizer.step()
        optimizer.zero_grad()
    return {name: param.detach().cpu() for name, param in model.named_parameters()}
