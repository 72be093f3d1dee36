"""A model's first use: one call of `hsdp()` carries out all its requests."""

import warnings
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ...api import hsdp
from ...compat.autograd import internal
from ...compat.fsdp2 import is_checkpoint_wrapper, switch_wrapper_off
from ...discovery import find_layers
from ...errors import HSDPError
from ...loss.causal_lm import find_language_models
from ...model import find_sharded
from ...model.policy import control_of
from ...recompute.forward import layer_of
from ...recompute.selection import has_forward
from ...selection import GivenUnit, GivenUnits
from .casts import move_inputs
from .request import Request
from .settings import model_options

#: A unit with fewer elements, such as a LoRA matrix, spends its time on the latency of its collectives.
_TINY_NUMEL = 2**21
#: Many tiny units, such as experts, stay apart if together they have more.
_MOST_FOLDED = 2**26


@internal()
def start(root: Request) -> None:
    """A collective. The requests that have started by themselves stay as they are."""
    requests = [each for each in root.family() if not each.has_started]
    owned = {each: each.own_params() for each in requests}
    folded = _choose_folded(root, {each: sum(map(torch.numel, params)) for each, params in owned.items()})
    modules, units = root.modules, [each for each in requests if each not in folded]
    model = modules[0] if len(modules) == 1 else nn.ModuleList(modules)
    # A plain tensor that the program has put in a shard's place is sharded as any other would be.
    cuttings = {
        id(param): cutting if isinstance(param, DTensor) else None
        for params in owned.values()
        for param, cutting in params.items()
    }
    given = GivenUnits([_as_unit(each, each is root) for each in units], cuttings)
    kind = type(model)
    hsdp(model, root.mesh, units=given, **_options_for(model, root))
    model.__class__ = kind  # the program expects an `FSDPModule`, and not the methods of ours
    _switch_off_wrappers(model)
    move_inputs(root)
    for request in requests:
        request.has_started = True
        request.control = next(filter(None, map(control_of, request.modules)), None)
        request.params = [sharded for param in request.own_params() if (sharded := find_sharded(param))]
        request.update_params()
        stays = request.control is None or not request.control.reshards_after_forward
        request.is_folded = request in folded
        request.update_residency()
        request.may_reshard = not request.is_folded and not (stays and _reshards(request, request is root))
    root.update_sync()


def _reshards(request: Request, is_root: bool) -> bool:
    return not is_root if request.reshards_after_forward is None else request.reshards_after_forward


def _as_unit(request: Request, is_root: bool) -> GivenUnit:
    return GivenUnit(tuple(request.modules), request.unit_options(), _reshards(request, is_root))


def _choose_folded(root: Request, sizes: dict[Request, int]) -> set[Request]:
    """The requests whose parameters go to the unit around them."""
    folded = {each for each in sizes if each is not root and not all(map(has_forward, each.modules))}
    for outer in sizes:
        tiny = [
            each
            for each in outer.inner
            if sizes.get(each, _TINY_NUMEL) < _TINY_NUMEL
            and not each.inner
            and each.unit_options() == outer.unit_options()
        ]
        # A mere list of blocks has no weights of its own, and is no block.
        room = _MOST_FOLDED if sizes[outer] else 0
        if outer is root:  # it is gathered for the whole step, so it takes only single layers that add little
            tiny = [each for each in tiny if len(each.own_modules()) == 1]
            room = sizes[root] // 4
        if sum(sizes[each] for each in tiny) <= room:
            folded.update(tiny)
    return folded


def _options_for(model: nn.Module, root: Request) -> dict[str, Any]:
    """One config serves all of a program's models, such as a reward model beside the policy."""
    options = model_options(root.config) | root.unit_options()
    if options["activation_checkpoint"].mode != "off" and not find_layers(model):
        _warn(model, "repeated blocks", "activation_checkpoint")
        options["activation_checkpoint"] = "off"
    if options["chunk_loss"]:
        try:
            find_language_models(model)
        except HSDPError:
            _warn(model, "language-model head of transformers'", "chunk_loss")
            options["chunk_loss"] = False
    return options


def _warn(model: nn.Module, lacking: str, option: str) -> None:
    name = type(model).__name__
    warnings.warn(f"hsdp run: {name} has no {lacking}, so {option} does not apply to it.", stacklevel=1)


def _switch_off_wrappers(model: nn.Module) -> None:
    """Where we recompute a layer, the program's wrappers in or around it would do so a second time."""
    ours = [each for each in model.modules() if (layer := layer_of(each)) and layer.config.mode != "off"]
    covered = {inner for layer in ours for inner in layer.modules()}
    for wrapper in filter(is_checkpoint_wrapper, model.modules()):
        if not covered.isdisjoint(wrapper.modules()):
            switch_wrapper_off(wrapper)
