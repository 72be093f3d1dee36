"""Check a request for checkpointing against a model, then carry it out."""

from dataclasses import dataclass
from types import EllipsisType
from typing import TypeVar

from torch import nn

from ..discovery import find_layers
from ..errors import HSDPError
from ..sizes import parse_bytes
from .budget import Agree, Budget, FixedBudget
from .config import ActivationCheckpointConfig, ModeOrConfig, as_config
from .forward import install_forward, layer_of, restore_forward
from .huggingface import GradientCheckpointingFlags, exclude_shared_attention, switch_cache_off
from .layer import Layer
from .policy import OpPolicy
from .selection import has_forward, select_layers
from .swap import Swapper
from .tracker import ActivationTracker, Choice, LayerState

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class CheckpointingPlan:
    """A checked request. `chosen` layers are checkpointed, and `others` only measured."""

    model: nn.Module
    config: ActivationCheckpointConfig
    chosen: dict[str, nn.Module]
    others: dict[str, nn.Module]

    def apply(self, agree: Agree | None = None) -> Budget | None:
        """Change the model, and return the budget of mode "auto". `hsdp()` gives `agree`."""
        config = self.config
        if config.mode == "auto" and config.memory_budget is None and agree is None:
            raise HSDPError(
                'Without hsdp(), mode "auto" needs a budget: '
                'ActivationCheckpointConfig("auto", memory_budget="12GiB").'
            )
        if not self.chosen:
            return None
        switch_cache_off(self.model)
        for module in self.model.modules():
            layer = layer_of(module)
            if layer and _overlap(module, self.chosen | self.others):
                restore_forward(layer)
        start: Choice = "selective" if self.config.mode == "selective" else "full"
        states = {name: LayerState(name or type(self.model).__name__, start, start) for name in self.chosen}
        tracker, swapper = ActivationTracker(), Swapper(shared=len(self.chosen) > 1)
        budget = Budget(list(states.values()), tracker) if config.mode == "auto" else None
        if config.memory_budget is not None:
            limit = parse_bytes(config.memory_budget, "memory_budget")
            budget = FixedBudget(list(states.values()), tracker, limit, agree)
            self.model.register_forward_hook(budget.after_model_forward)
        for name, module in (self.chosen | self.others).items():
            config = self.config if name in self.chosen else ActivationCheckpointConfig("off")
            state = states.get(name) or LayerState(name, "none", "none")
            hf_flags = GradientCheckpointingFlags(self.model, name)
            install_forward(Layer(module, config, state, hf_flags, tracker, swapper, budget))
        return budget


def plan_checkpointing(model: nn.Module, mode_or_config: ModeOrConfig) -> CheckpointingPlan:
    """Raise for anything wrong with the request, and change nothing."""
    _check_module(model)
    config = as_config(mode_or_config)
    if config.mode == "off":
        return CheckpointingPlan(model, config, {}, {})
    found = find_layers(model)
    return _plan(model, config, select_layers(model, config.layers, found), dict(found))


def apply_activation_checkpointing(model: M, mode_or_config: ModeOrConfig) -> M:
    """Checkpoint the layers of `model` in place, and return it."""
    plan_checkpointing(model, mode_or_config).apply()
    return model


def checkpoint_wrapper(
    module: M,
    mode: ModeOrConfig | EllipsisType = ...,
    *,
    op_policy: OpPolicy | None = None,
    swap_inputs: bool = False,
    memory_budget: int | float | str | None = None,
) -> M:
    """Checkpoint `module` as one layer, in place, and return it.

    `mode` is a mode or a config. By default: "auto" with a budget, "selective" with a policy, else "full".
    """
    _check_module(module)
    if isinstance(mode, EllipsisType):
        mode = "auto" if memory_budget is not None else "selective" if op_policy is not None else "full"
    if isinstance(mode, ActivationCheckpointConfig):
        if mode.layers != "all" or swap_inputs or op_policy is not None or memory_budget is not None:
            raise HSDPError(
                "checkpoint_wrapper takes either options or a config, and checkpoints the module as a whole. "
                "To choose layers, call apply_activation_checkpointing."
            )
        config = mode
    else:
        config = ActivationCheckpointConfig(mode, "all", op_policy, swap_inputs, memory_budget)
    if config.mode != "off":
        if not has_forward(module):
            raise HSDPError(
                f"{type(module).__name__} has no forward to checkpoint. Wrap its members instead."
            )
        _plan(module, config, {"": module}, {}).apply()
    return module


def _plan(
    model: nn.Module,
    config: ActivationCheckpointConfig,
    chosen: dict[str, nn.Module],
    found: dict[str, nn.Module],
) -> CheckpointingPlan:
    chosen = exclude_shared_attention(model, chosen)
    if not chosen:
        raise HSDPError(
            "The chosen layers share keys and values (num_kv_shared_layers), so their attention cannot be "
            'checkpointed. Choose other modules, such as layers=["*.mlp"].'
        )
    earlier = {
        name: module
        for name, module in model.named_modules()
        if (layer := layer_of(module)) and layer.config.mode != "off" and module not in chosen.values()
    }
    for name, module in earlier.items():
        if _overlap(module, chosen):
            raise HSDPError(
                f"{name or type(model).__name__} is already checkpointed, and lies inside or around a chosen "
                "layer, so its work would be recomputed twice. Checkpoint only one of the two."
            )
    others = {name: module for name, module in found.items() if not _overlap(module, chosen | earlier)}
    return CheckpointingPlan(model, config, chosen, others)


def _overlap(module: nn.Module, layers: dict[str, nn.Module]) -> bool:
    """Whether `module` is one of `layers`, holds one or lies in one."""
    return not set(module.modules()).isdisjoint(layers.values()) or any(
        module in layer.modules() for layer in layers.values()
    )


def _check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise HSDPError(f"Activation checkpointing takes a torch.nn.Module, not {type(model).__name__}.")
