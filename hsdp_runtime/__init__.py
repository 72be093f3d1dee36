"""Hybrid sharded data-parallel training for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .compat import torch_internals
from .errors import HSDPError

with torch_internals("Sharding"):
    from .api import hsdp
    from .binding.module import HSDPModule
    from .comm.cpu.copies import has_native_copies
    from .optim.build import build_optimizer
    from .optim.clipping import clip_grad_norm_
    from .optim.findings import validate_optimizer_layout
    from .optim.layout_facts import flatten_tensor_layouts, snapshot_training_layout, tensor_layout
    from .optim.swap_config import OptimizerSwapConfig
    from .options import ShardLevel
    from .recompute import (
        ActivationCheckpointConfig,
        CheckpointPolicy,
        apply_activation_checkpointing,
        checkpoint_wrapper,
        ignore_sac_ops,
        make_selective_checkpoint_context_fn,
    )
    from .scheduler.backward import PostBackwardFunction
    from .scheduler.scheduler import HSDPScheduler
    from .statistics import stats

if TYPE_CHECKING:
    from .checkpoint.export import full_state_dict, save_pretrained
    from .checkpoint.resume import load, save
    from .config import Config
    from .init.pretrained import load_pretrained
    from .init.weights import init_weights
    from .loss.log_probs import token_log_probs
    from .planning.simulation import estimate
    from .rl.offloading import offload, reload
    from .rl.streaming import stream_weights
    from .timing import time_waits

# These names need libraries that cost every rank time and memory, so they are imported on first use.
_LAZY_MODULES = {
    "Config": ".config",
    "estimate": ".planning.simulation",
    "full_state_dict": ".checkpoint.export",
    "init_weights": ".init.weights",
    "load": ".checkpoint.resume",
    "load_pretrained": ".init.pretrained",
    "offload": ".rl.offloading",
    "reload": ".rl.offloading",
    "save": ".checkpoint.resume",
    "save_pretrained": ".checkpoint.export",
    "stream_weights": ".rl.streaming",
    "time_waits": ".timing",
    "token_log_probs": ".loss.log_probs",
}

__all__ = [
    "ActivationCheckpointConfig",
    "CheckpointPolicy",
    "Config",
    "HSDPError",
    "HSDPModule",
    "HSDPScheduler",
    "OptimizerSwapConfig",
    "PostBackwardFunction",
    "ShardLevel",
    "apply_activation_checkpointing",
    "build_optimizer",
    "checkpoint_wrapper",
    "clip_grad_norm_",
    "estimate",
    "flatten_tensor_layouts",
    "full_state_dict",
    "has_native_copies",
    "hsdp",
    "ignore_sac_ops",
    "init_weights",
    "load",
    "load_pretrained",
    "make_selective_checkpoint_context_fn",
    "offload",
    "reload",
    "save",
    "save_pretrained",
    "snapshot_training_layout",
    "stats",
    "stream_weights",
    "tensor_layout",
    "time_waits",
    "token_log_probs",
    "validate_optimizer_layout",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    with torch_internals(name):
        return getattr(import_module(_LAZY_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
