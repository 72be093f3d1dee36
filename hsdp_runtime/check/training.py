"""Train the small model sharded, with one feature at a time, and compare it with an unsharded copy."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.optim import AdamW, Optimizer

from ..api import hsdp
from ..checkpoint.resume import load, save
from ..model import HSDPModule
from ..optim.build import build_optimizer
from ..optim.clipping import clip_grad_norm_
from ..optim.swap_config import OptimizerSwapConfig
from ..recompute import ActivationCheckpointConfig
from .model import VOCABULARY, WIDTH, Model, batch
from .outcome import PASSED, SKIPPED, WRONG, Outcome
from .site import Site
from .worker import Check

_STEPS = 3
# With its usual eps, Adam would hide a gradient of the wrong scale and magnify rounding errors.
_ADAM: dict[str, Any] = {"lr": 0.5, "eps": 1.0, "weight_decay": 0.0}
# Ranks take turns at this many batches, so the unsharded copy costs the same on a cluster of any size.
_BATCHES = 5


@dataclass(frozen=True)
class Feature:
    options: dict[str, Any] = field(default_factory=dict)
    swap: OptimizerSwapConfig | None = None
    micro_batches: int = 1
    max_norm: float | None = None
    resumes: bool = False
    #: Whether the embedding and the head are large enough to travel in place.
    large: bool = False
    #: The error allowed in a parameter, as a share of how far training moved it.
    tolerance: float = 1e-3


_ON_ALL_MESHES = {
    "plain": Feature(),
    "mixed precision": Feature({"param_dtype": torch.bfloat16}, tolerance=5e-2),
    "large weights": Feature({"param_dtype": torch.bfloat16}, large=True, tolerance=5e-2),
    "accumulation": Feature(micro_batches=2),
    "clipping": Feature(max_norm=0.5),
    "save and load": Feature(resumes=True),
}
_ON_ONE_MESH = {
    "full recompute": Feature({"activation_checkpoint": "full"}),
    "selective recompute": Feature({"activation_checkpoint": "selective"}),
    "input swap": Feature({"activation_checkpoint": ActivationCheckpointConfig("full", swap_inputs=True)}),
    "optimizer swap": Feature(swap=OptimizerSwapConfig(enabled=True, swap_times=4, min_numel=0)),
    "CPU offload": Feature({"cpu_offload": True}),
}


def training_checks(ranks: int) -> Iterator[tuple[str, Check]]:
    meshes: dict[tuple[int, ...], dict[str, Feature]] = {(ranks,): _ON_ALL_MESHES | _ON_ONE_MESH}
    if ranks > 1:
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
    dtype = feature.options.get("param_dtype", torch.float32)
    expected = _train_unsharded(site, vocabulary, dtype, feature.micro_batches, feature.max_norm)
    errors = {
        name: ((found[name] - expected[name]).norm() / (expected[name] - initial).norm()).item()
        for name, initial in Model(0, vocabulary).state_dict().items()
    }
    for name, error in errors.items():
        if not error <= feature.tolerance:  # NaN too
            limit = f"the limit is {feature.tolerance:.0e}"
            return Outcome(WRONG, f"'{name}' is off by {error:.1e} of its update; {limit}.")
    return Outcome(PASSED, f"error {max(errors.values()):.0e}")


def _tokens(site: Site, vocabulary: int, rank: int, step: int, micro_batch: int) -> Tensor:
    return batch(100 * step + 10 * micro_batch + rank % _BATCHES, vocabulary, site.device)


def _train_sharded(
    shape: tuple[int, ...], level: int, feature: Feature, site: Site, vocabulary: int
) -> dict[str, Tensor]:
    def build(seed: int) -> tuple[HSDPModule, Optimizer]:
        model = hsdp(Model(seed, vocabulary), site.mesh(shape), level, **feature.options)
        if feature.swap:
            return model, build_optimizer(model, AdamW, swap=feature.swap, **_ADAM)
        return model, AdamW(model.parameters(), **_ADAM)

    model, optimizer = build(seed=site.rank)  # all ranks must take rank 0's weights
    for step in range(_STEPS):
        if feature.resumes and site.folder and step == _STEPS - 1:
            save(site.folder / "checkpoint", model, optimizer)
            model, optimizer = build(seed=1)
            load(site.folder / "checkpoint", model, optimizer)
        for micro_batch in range(feature.micro_batches):
            model.set_requires_grad_sync(micro_batch == feature.micro_batches - 1)
            model(_tokens(site, vocabulary, site.rank, step, micro_batch)).backward()
        if feature.max_norm:
            clip_grad_norm_(model.parameters(), feature.max_norm)
        optimizer.step()
        optimizer.zero_grad()
    with model.unsharded():
        return {name: param.detach().to("cpu", copy=True) for name, param in model.named_parameters()}


@cache
def _train_unsharded(
    site: Site, vocabulary: int, dtype: torch.dtype, micro_batches: int, max_norm: float | None
) -> dict[str, Tensor]:
    """It runs the other ranks' batches itself, so it trusts no collective."""
    model = Model(0, vocabulary).to(site.device)
    optimizer = AdamW(model.parameters(), **_ADAM)
    for step in range(_STEPS):
        for rank, count in Counter(rank % _BATCHES for rank in range(site.size)).items():
            for micro_batch in range(micro_batches):
                weights = {name: param.to(dtype) for name, param in model.named_parameters()}
                loss = functional_call(model, weights, _tokens(site, vocabulary, rank, step, micro_batch))
                (loss * count / site.size).backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()
    return {name: param.detach().cpu() for name, param in model.named_parameters()}
