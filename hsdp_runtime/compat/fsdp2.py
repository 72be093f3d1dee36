"""The private names through which torch and other libraries know a module that `fully_shard` has sharded."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import nn

from . import private_function

#: `(function, value)` applies the function to each tensor in nested containers and dataclasses.
map_tensors = private_function("fully_shard", "torch.distributed.utils", "_apply_to_tensors")


def mark_as_managed(module: nn.Module) -> None:
    """transformers' `generate()` then keeps the ranks in step. `torch.compile` insists on the second flag."""
    vars(module).update(_is_fsdp_managed_module=True, _fsdp_use_orig_params=True)


class State:
    """What `fully_shard.state(module)` returns. It has no parameter groups for a caller to drive.

    A pipeline stage goes through those groups after its last backward, and then calls the final callback.
    """

    _fsdp_param_group, _fsdp_param_groups = None, ()

    def __init__(self, finish_gradients: Callable[[], None]) -> None:
        self._state_ctx = SimpleNamespace(all_states=())
        self._root_post_backward_final_callback = finish_gradients


def mesh_of_placement(result: Any) -> Any:
    """The mesh in a `ShardPlacementResult`."""
    return result.mesh_info.mesh


def is_checkpoint_wrapper(module: nn.Module) -> bool:
    return {"checkpoint_fn", "checkpoint_impl"} <= vars(module).keys()


def switch_wrapper_off(wrapper: nn.Module) -> None:
    """It stays in the model, so that the parameters keep their names."""
    vars(wrapper)["checkpoint_fn"] = _call


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
