"""Activation checkpointing: which layers recompute, what they keep, and where they keep it."""

from .config import ActivationCheckpointConfig
from .context_fn import make_selective_checkpoint_context_fn
from .forward import LayerStats, layer_stats
from .plan import apply_activation_checkpointing, checkpoint_wrapper, plan_checkpointing
from .policy import CheckpointPolicy, ignore_sac_ops

__all__ = [
    "ActivationCheckpointConfig",
    "CheckpointPolicy",
    "LayerStats",
    "apply_activation_checkpointing",
    "checkpoint_wrapper",
    "ignore_sac_ops",
    "layer_stats",
    "make_selective_checkpoint_context_fn",
    "plan_checkpointing",
]
