"""The ways in which large tensors travel, against exact values.

Each check shards a model whose weights and gradients are known integers, so the collectives, casts and
streams are the runtime's own.
"""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ..api import hsdp
from ..model import local_part
from .collectives import with_all_to_all, with_peers
from .outcome import PASSED, Outcome, compare
from .site import Site
from .worker import Check

# Values repeat with a prime period, so that a chunk which arrives in the wrong place differs.
_PERIOD = 1021
# The second layer is prefetched, and a third large tensor makes the casts reuse one of their two buffers.
_LAYERS, _LARGE_TENSORS = 2, 3


def in_place_checks(advised_shape: tuple[int, ...]) -> Iterator[tuple[str, Check]]:
    halves = {"bfloat16": torch.bfloat16, "float16": torch.float16}
    yield "coalesced all-gather, float32", partial(with_peers, partial(_gather, torch.float32))
    for name, dtype in halves.items():
        yield f"cast and all-gather, {name}", partial(with_peers, partial(_gather, dtype))
    yield "coalesced reduce-scatter, float32", partial(with_peers, partial(_scatter, torch.float32))
    for name, dtype in halves.items():
        yield f"cast and reduce-scatter, {name}", partial(with_peers, partial(_scatter, dtype))
    for name, dtype in halves.items():
        yield f"all-to-all and sum, {name}", partial(with_all_to_all, partial(_on_nodes, dtype))
    if len(advised_shape) > 1:
        yield "sum over nodes, float32", partial(_on_nodes, torch.float32)
    yield "offload copies", partial(_scatter, torch.bfloat16, cpu_offload=True)


def _gather(dtype: torch.dtype, site: Site) -> Outcome:
    with torch.no_grad():
        return _run(site, site.mesh((site.size,)), dtype)


def _scatter(dtype: torch.dtype, site: Site, **options: Any) -> Outcome:
    # Within a node the runtime would choose the all-to-all, which has checks of its own.
    with mock.patch.dict(os.environ, HSDP_STANDARD_COLLECTIVES="1"):
        return _run(site, site.mesh((site.size,)), dtype, **options)


def _on_nodes(dtype: torch.dtype, site: Site) -> Outcome:
    return _run(site, site.mesh(site.advised_shape), dtype)


class _Known:
    """One parameter's values. They use every bit of `dtype`, so only a wider sum of them is exact."""

    def __init__(self, seed: int, numel: int, ranks: int, dtype: torch.dtype) -> None:
        limit = 256 if dtype is torch.bfloat16 else 2048
        table = torch.randint(1, limit, (1 + ranks, _PERIOD), generator=torch.Generator().manual_seed(seed))
        self._numel, self._weight, self._gradients = numel, table[0], table[1:]

    def weight(self) -> Tensor:
        return self._repeated(self._weight)

    def gradient(self, rank: int) -> Tensor:
        return self._repeated(self._gradients[rank])

    def gradient_sum(self) -> Tensor:
        return self._repeated(self._gradients.sum(0))

    def _repeated(self, period: Tensor) -> Tensor:
        return period.float().repeat(-(-self._numel // _PERIOD))[: self._numel]


class _Layer(nn.Module):
    """It notes the weights that it is shown, and gives each one its known gradient."""

    def __init__(self, known: list[_Known], site: Site, dtype: torch.dtype) -> None:
        super().__init__()
        self.weights = nn.ParameterList(each.weight() for each in known)
        self._gradients = [each.gradient(site.rank).to(dtype).to(site.device) for each in known]
        self.seen: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        self.seen = [weight.detach().clone() for weight in self.weights]
        pairs = zip(self.weights, self._gradients, strict=True)
        return x + sum((weight * gradient).sum() for weight, gradient in pairs)


def _run(site: Site, mesh: DeviceMesh, dtype: torch.dtype, **options: Any) -> Outcome:
    """Compare the gathered weights, and the gradient shards too if autograd is on."""
    sizes = [site.size * 8, *[site.large_numel] * _LARGE_TENSORS]
    known = [_Known(seed, numel, site.size, dtype) for seed, numel in enumerate(sizes * _LAYERS)]
    layers = [_Layer(known[at : at + len(sizes)], site, dtype) for at in range(0, len(known), len(sizes))]
    # This scale turns the mean into a sum, which is exact.
    model = hsdp(
        nn.Sequential(*layers), mesh, units=[_Layer], param_dtype=dtype, grad_scale=site.size, **options
    )
    loss = model(torch.zeros((), device=site.device))
    if loss.requires_grad:
        loss.backward()
    seen, shards = [weight for layer in layers for weight in layer.seen], mesh.shape[-1]
    for param, weight, values in zip(model.parameters(), seen, known, strict=True):
        outcomes = {"gathered weight": compare(weight, values.weight())}
        if loss.requires_grad:
            assert param.grad is not None
            mine = values.gradient_sum().chunk(shards)[site.rank % shards]
            outcomes["gradient"] = compare(local_part(param.grad), mine)
        for what, outcome in outcomes.items():
            if outcome.failed:
                return Outcome(outcome.status, f"In a {what}, {outcome.detail}")
    return Outcome(PASSED)
