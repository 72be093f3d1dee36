"""Hugging Face's `Trainer` for a model that `hsdp()` has sharded. All use of its internals is here."""

import os
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from transformers import Seq2SeqTrainer, Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from ..checkpoint.export import save_pretrained
from ..checkpoint.ranks import ModelRanks
from ..checkpoint.resume import load, save
from ..errors import HSDPError
from ..init.pretrained import load_pretrained
from ..model import HSDPModule, topologies_in
from ..optim.clipping import clip_grad_norm_

__all__ = ["HSDPSeq2SeqTrainer", "HSDPTrainer"]

#: The folder inside `checkpoint-N` that `save()` writes.
_STATE = "hsdp"


class HSDPTrainer(Trainer):
    """Takes `Trainer`'s arguments, with a sharded model. Call its methods on all ranks."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(self.model, HSDPModule):
            raise HSDPError(
                f"{type(self).__name__} needs a model that hsdp() returned. Apply PEFT before it."
            )
        if self.args.fsdp or self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.n_gpu > 1:
            raise HSDPError(
                "The model is already sharded. Turn off FSDP and DeepSpeed, and start one process a device."
            )
        ranks = topologies_in(self.model)[0].size
        if ranks != self.args.world_size:
            raise HSDPError(
                f"The model's mesh has {ranks} ranks, but Trainer feeds {self.args.world_size}. "
                "Shard over all ranks of the job; on CPUs, also pass use_cpu=True."
            )

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        accelerator = self.accelerator
        prepare_model, prepare_optimizer = accelerator.prepare_model, accelerator.prepare_optimizer

        def clip(parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2) -> torch.Tensor:
            accelerator.unscale_gradients()
            return clip_grad_norm_(parameters, max_norm, norm_type)

        # Evaluation mode makes accelerate keep autocast and leave out DDP. `False` keeps it from moving the
        # shards and their state.
        accelerator.prepare_model = lambda model, *_, **__: prepare_model(model, False, evaluation_mode=True)
        accelerator.prepare_optimizer = lambda optimizer, *_, **__: prepare_optimizer(optimizer, False)
        accelerator.clip_grad_norm_ = clip

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Do nothing, because `hsdp()` has put the shards on their device."""

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """With `resume_from_checkpoint=True`, a checkpoint that a crash cut short is passed over."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = self.last_checkpoint()
            if resume_from_checkpoint is None:
                raise HSDPError(f"'{self.args.output_dir}' has no complete checkpoint to resume from.")
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def last_checkpoint(self) -> str | None:
        """The latest complete checkpoint in `output_dir`, as rank 0 sees it."""
        # Trainer writes its own state last.
        folders = [
            path.parent for path in Path(self.args.output_dir).glob(f"checkpoint-*/{TRAINER_STATE_NAME}")
        ]
        steps = {int(step): str(each) for each in folders if (step := each.name.partition("-")[2]).isdigit()}
        return ModelRanks(self.model, "last_checkpoint()").all_gather(steps[max(steps)] if steps else None)[0]

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        # As under DDP, ranks may use different parameters unless the user rules that out.
        with nullcontext() if self.args.ddp_find_unused_parameters is False else self.model.join():
            return super().training_step(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.model.join():  # ranks generate to different lengths
            return super().prediction_step(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = self.args.output_dir if output_dir is None else output_dir
        save_pretrained(self.model, folder)
        with ModelRanks(self.model, "save_model()").fail_together():
            if self.args.should_save:
                processor = self.processing_class
                if processor is None:
                    processor = getattr(self.data_collator, "tokenizer", None)
                if processor is not None:
                    processor.save_pretrained(folder)
                torch.save(self.args, os.path.join(folder, TRAINING_ARGS_NAME))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Save the model", revision=self.args.hub_revision)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        # Any rank may read the checkpoint next, so wait until all have written their part.
        ModelRanks(self.model, "Saving a checkpoint").all_gather(None)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save(Path(output_dir, _STATE), self.model, self._own_optimizer())
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if Path(resume_from_checkpoint, _STATE).exists():
            # The weights are loaded later, with the optimizer, so that a damaged checkpoint changes neither.
            return
        if any(Path(resume_from_checkpoint, name).exists() for name in (OPTIMIZER_NAME, SCHEDULER_NAME)):
            raise HSDPError(
                f"'{resume_from_checkpoint}' has no '{_STATE}' folder, so its optimizer cannot be restored. "
                "To start from its weights alone, call load_pretrained() and train without resuming."
            )
        load_pretrained(self.model, resume_from_checkpoint)  # written with save_only_model

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and Path(checkpoint, _STATE).exists():
            with ModelRanks(self.model, "Reading the learning-rate schedule").fail_together():
                schedule = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
            load(Path(checkpoint, _STATE), self.model, self._own_optimizer())
            self.lr_scheduler.load_state_dict(schedule)

    def _load_best_model(self) -> None:
        state = Path(self.state.best_model_checkpoint, _STATE)
        if state.exists():
            load(state, self.model)
        else:
            load_pretrained(self.model, state.parent)

    def _own_optimizer(self) -> torch.optim.Optimizer:
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer


class HSDPSeq2SeqTrainer(HSDPTrainer, Seq2SeqTrainer):
    """The same for `Seq2SeqTrainer`, which can evaluate with `generate`."""
