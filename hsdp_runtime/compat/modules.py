"""The inside of an `nn.Module`."""

import sys
from typing import Any

import torch
from torch import nn
from torch.torch_version import TorchVersion

#: `module(...)` runs the first of these attributes that is set. An instance's value wins over its class's.
COMPILED_CALL, CALL = "_compiled_call_impl", "_call_impl"
#: The method behind `to`, `half`, `cuda` and their like.
CONVERT = "_apply"
#: What torch's layers call the method that initialises them. Attention and `nn.Transformer` use the second.
RESET_METHODS = "reset_parameters", "_reset_parameters"


def show_call_to_compiler(module: nn.Module) -> None:
    """Older compilers skip an instance's own `CALL`, unless the module's `__call__` is not the usual one."""
    if TorchVersion(torch.__version__) < "2.13" and type(module).__call__ is nn.Module.__call__:
        module.__dict__["__call__"] = module.__dict__[CALL].__call__


def replays_itself(module: nn.Module) -> bool:
    """Whether torch's composable checkpoint, which lives in the module's own hooks, is running it again."""
    if not module._forward_pre_hooks:
        return False
    composable = sys.modules.get("torch.distributed._composable.checkpoint_activation")
    state = composable and composable.checkpoint.state(module)
    return state is not None and not state.enable_hook


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    module.__dict__["_parameters"] = table


def buffer_table(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def set_buffer_table(module: nn.Module, table: dict[str, Any]) -> None:
    module.__dict__["_buffers"] = table


def without_compile_wrapper(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def drop_cached_weights(module: nn.RNNBase) -> None:
    """An RNN lists its weights, which would keep them alive. It lists them anew when it runs."""
    module._flat_weights = [None] * len(module._flat_weights_names)
    module._flat_weight_refs = [lambda: None] * len(module._flat_weights_names)  # type: ignore[list-item]


def transient_buffer_names(module: nn.Module) -> set[str]:
    """The module's own buffers that `state_dict()` leaves out."""
    return module._non_persistent_buffers_set
