"""Hugging Face's `Trainer` and its subclasses, with sharded models. All use of their internals is here."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import nn

from ..checkpoint.export import write_files
from ..checkpoint.export_folder import drafted
from ..checkpoint.folder import STATE_FOLDER
from ..checkpoint.locks import lock_timeout
from ..checkpoint.ranks import ModelRanks
from ..checkpoint.resume import load, save
from ..compat.modules import without_compile_wrapper
from ..errors import HSDPError
from ..huggingface.adapters import computes_prompt, is_peft_model, prompt_encoders
from ..huggingface.base_weights import trains_adapters_on_a_base
from ..huggingface.overriding import overriding
from ..init.pretrained import load_pretrained
from ..model import HSDPModule, meet, units_in
from ..requirements import require
from .accelerate import HSDPAccelerator, check_options, without_accelerate

require("transformers")

from transformers import Seq2SeqTrainer, Trainer, TrainingArguments  # noqa: E402
from transformers.trainer import (  # noqa: E402
    OPTIMIZER_NAME,
    SCHEDULER_NAME,
    TRAINER_STATE_NAME,
    TRAINING_ARGS_NAME,
)
from transformers.training_args import OptimizerNames  # noqa: E402

from .callbacks import JoinedCallbacks  # noqa: E402

__all__ = ["HSDPSeq2SeqTrainer", "HSDPTrainer", "sharded_trainer"]

T = TypeVar("T")

#: The subfolder of a checkpoint for a reference model that follows the trained one.
_REFERENCE_FOLDER = "hsdp-reference"
#: The same for a prompt's encoder under `save_only_model`, since PEFT saves only what that computes.
_PROMPT_FOLDER = "hsdp-prompt"
#: The options that reference and reward models take from the trained model.
_INHERITED = ("param_dtype", "cast_inputs", "uncast_inputs", "prefetch", "cpu_offload")
#: TRL's methods that run a model before the loss, and in which ranks may take different paths.
_INFERENCE_METHODS = ("compute_ref_log_probs", "_get_per_token_logps_and_entropies", "_tool_call_loop")
#: TRL's settings for generation engines that would take a rank's shards for whole weights.
_OTHER_ENGINES = ("use_vllm", "use_transformers_continuous_batching", "use_transformers_paged")


def sharded_trainer(trainer_class: type[T], **hsdp_options: Any) -> type[T]:
    """A subclass of `trainer_class` that shards its models, the trained one with these options of `hsdp()`.

    It takes the same arguments. Call its methods on all ranks.
    """
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise HSDPError(f"sharded_trainer() takes a subclass of transformers.Trainer, not {trainer_class!r}.")
    if any(each.__module__.startswith("trl.") for each in trainer_class.__mro__):
        require("trl")
    members: dict[str, Any] = {"_hsdp_options": check_options(hsdp_options), "__module__": __name__}
    if issubclass(trainer_class, _Sharding):
        members["_hsdp_options"] = {**trainer_class._hsdp_options, **hsdp_options}
        return cast(type[T], type(trainer_class.__name__, (trainer_class,), members))
    for name in filter(lambda name: hasattr(trainer_class, name), _INFERENCE_METHODS):
        members[name] = _joined_before_loss(getattr(trainer_class, name))
    # Our steps enclose the class's own. Our checkpoints replace only Trainer's, so what the class adds stays.
    bases: Any = (_Sharding, *([] if trainer_class is Trainer else [trainer_class]), _Checkpoints)
    return cast(type[T], type(trainer_class.__name__, bases, members))


def _joined_before_loss(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def joined(self: "_Sharding", *args: Any, **kwargs: Any) -> Any:
        self.accelerator._shard(self.model)  # DPO precomputes while it is still being constructed
        with nullcontext() if self._in_loss else self.model.join():
            return method(self, *args, **kwargs)

    return joined


class _Sharding(Trainer):
    """When the models are sharded, and where in a step ranks may take different paths.

    Trainers run collectives of their own, and a rank that waits in one cannot serve the others' all-gathers.
    So a step is not one `join()`: each generation is a block, and the loss with its backward is another.
    """

    _hsdp_options: ClassVar[Mapping[str, Any]] = {}
    #: Opens the block for the loss, if a step is running.
    _begin_loss: Callable[[], None] | None = None
    _in_loss = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = (*args, *kwargs.values())
        if any(isinstance(each, str) for each in given):  # the name of a model
            for each in filter(lambda each: isinstance(each, TrainingArguments), given):
                _load_on_host(each)
        super().__init__(*args, **kwargs)
        # Only now, since subclasses go on changing the model after Trainer's constructor.
        self.accelerator._shard(self.model)
        JoinedCallbacks.take_over(self.callback_handler, self.accelerator._topology)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        HSDPAccelerator._take_over(self.accelerator, self._options_for)
        if self.args.n_gpu > 1:
            raise HSDPError("Start one process for each device, as torchrun does.")
        for name in _OTHER_ENGINES:
            if getattr(self.args, name, False):
                raise HSDPError(f"A sharded model generates only with its own generate(). Set {name}=False.")
        if self._hsdp_options and isinstance(self.model, HSDPModule):
            raise HSDPError(
                f"The model is already sharded, so {list(self._hsdp_options)} would have no effect. "
                "Pass options to hsdp() or to sharded_trainer(), and not to both."
            )
        _load_on_host(self.args)
        is_fused = self.args.optim == OptimizerNames.ADAMW_TORCH_FUSED
        if is_fused and self.args.fp16 and self.args.device.type == "npu":
            # This is Trainer's default, but an NPU's fused kernel does not skip a step that has overflowed.
            self.args.optim = OptimizerNames.ADAMW_TORCH

    def _options_for(self, model: nn.Module) -> Mapping[str, Any]:
        if model is without_compile_wrapper(self.model):
            return self._hsdp_options
        self.accelerator._shard(self.model)
        options = units_in(self.model)[0].options
        return {name: getattr(options, name) for name in _INHERITED}

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Do nothing, because `hsdp()` puts only the shards on the device."""

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        # As under DDP, ranks may use different parameters unless the user rules that out. A retry with
        # a smaller batch needs the block too, since only that tells all ranks when one runs out of memory.
        may_differ = self.args.ddp_find_unused_parameters is not False or self.args.auto_find_batch_size
        with self._step_scope(joins_loss=may_differ):
            return super().training_step(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step_scope(joins_loss=True):
            return super().prediction_step(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """The class saves in its own way, as under DDP. The first rank has whole weights for that."""
        stock = (_Sharding, _Checkpoints, Trainer)
        own = [vars(kind) for kind in type(self).__mro__ if kind not in stock]
        has_own_way = any("_save" in each or "save_model" in each for each in own)
        with self.accelerator._saving(self.model, "save_model()", not has_own_way), ExitStack() as stack:
            if has_own_way:  # it may run the model on one rank, as for the examples in a model card
                stack.enter_context(HSDPModule.join(self.model))
                stack.callback(meet, self.model.parameters(), "save_model()")  # also in a callback's block
            if not self.accelerator.is_main_process:
                stack.enter_context(overriding(self, _save=lambda *args, **kwargs: None))
            super().save_model(*args, **kwargs)

    def compute_loss_context_manager(self) -> Any:
        if self._begin_loss and not self._in_loss:
            self._begin_loss()
        return super().compute_loss_context_manager()

    @contextmanager
    def _step_scope(self, joins_loss: bool) -> Iterator[None]:
        model, generate = self.model, getattr(self.model, "generate", None)

        def begin_loss() -> None:
            stack.enter_context(overriding(self, _in_loss=True))
            if joins_loss:  # the block lasts to the end of the step, and so covers backward
                stack.enter_context(model.join())

        def joined_generate(*args: Any, **kwargs: Any) -> Any:
            assert generate is not None
            with model.join():  # ranks generate to different lengths
                return generate(*args, **kwargs)

        with ExitStack() as stack:
            stack.enter_context(overriding(self, _begin_loss=begin_loss))
            if generate is not None:
                stack.enter_context(overriding(model, generate=joined_generate))
            yield


def _load_on_host(arguments: Any) -> None:
    """On NPUs, TRL would spread each model that it loads over all devices of the node, on every rank."""
    if hasattr(arguments, "model_init_kwargs") and arguments.device.type != "cpu":
        arguments.model_init_kwargs = {"device_map": None} | (arguments.model_init_kwargs or {})


class _Checkpoints(Trainer):
    """Saving and resuming, with every rank taking part."""

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """With `resume_from_checkpoint=True`, a checkpoint that a crash cut short is passed over."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = self.last_checkpoint()
            if resume_from_checkpoint is None:
                raise HSDPError(
                    f"'{self.args.output_dir}' has no complete checkpoint to resume from. To start afresh in "
                    "that case, pass resume_from_checkpoint=trainer.last_checkpoint()."
                )
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def last_checkpoint(self) -> str | None:
        """The latest complete checkpoint in `output_dir`, as rank 0 sees it."""
        # Trainer writes its own state last.
        folders = [
            path.parent for path in Path(self.args.output_dir).glob(f"checkpoint-*/{TRAINER_STATE_NAME}")
        ]
        steps = {int(step): str(each) for each in folders if (step := each.name.partition("-")[2]).isdigit()}
        return ModelRanks(self.model, "last_checkpoint()").all_gather(steps[max(steps)] if steps else None)[0]

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        """On the first rank alone, with whole weights. An earlier export stays until this one is complete."""
        folder = Path(self.args.output_dir if output_dir is None else output_dir).expanduser()
        model = without_compile_wrapper(self.model)
        with drafted(folder, lock_timeout(self.args.device)) as draft:
            write_files(model, state_dict or model.state_dict(), draft)
        processor = self.processing_class
        if processor is None:
            processor = getattr(self.data_collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(folder)
        torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _save_checkpoint(self, model: nn.Module, trial: Any, *args: Any, **kwargs: Any) -> None:
        encoders = prompt_encoders(without_compile_wrapper(self.model))
        if self.args.save_only_model and any(map(computes_prompt, encoders)):
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            save(folder / _PROMPT_FOLDER, self.model, trainable_only=True)
        super()._save_checkpoint(model, trial, *args, **kwargs)
        # Any rank may read the checkpoint next, so wait until all have written their part.
        ModelRanks(self.model, "Saving a checkpoint").all_gather(None)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        is_peft = trains_adapters_on_a_base(without_compile_wrapper(self.model))
        optimizer = without_accelerate(self.optimizer)
        save(Path(output_dir, STATE_FOLDER), self.model, optimizer, trainable_only=is_peft)
        if getattr(self.args, "sync_ref_model", False):
            save(Path(output_dir, _REFERENCE_FOLDER), self.ref_model)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if Path(resume_from_checkpoint, STATE_FOLDER).exists():
            # The weights are loaded later, with the optimizer, so that a damaged checkpoint changes neither.
            return
        if any(Path(resume_from_checkpoint, name).exists() for name in (OPTIMIZER_NAME, SCHEDULER_NAME)):
            raise HSDPError(
                f"'{resume_from_checkpoint}' has no '{STATE_FOLDER}' folder, so its optimizer cannot be "
                "restored. To start from its weights, call load_pretrained() and train without resuming."
            )
        self._load_model_alone(Path(resume_from_checkpoint))  # written with save_only_model

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and Path(checkpoint, STATE_FOLDER).exists():
            with ModelRanks(self.model, "Reading the learning-rate schedule").fail_together():
                schedule = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
            load(Path(checkpoint, STATE_FOLDER), self.model, without_accelerate(self.optimizer))
            self.lr_scheduler.load_state_dict(schedule)
            if getattr(self.args, "sync_ref_model", False) and Path(checkpoint, _REFERENCE_FOLDER).exists():
                load(Path(checkpoint, _REFERENCE_FOLDER), self.ref_model)

    def _load_best_model(self) -> None:
        self._load_model_alone(Path(self.state.best_model_checkpoint))

    def _load_model_alone(self, folder: Path) -> None:
        for state in (folder / STATE_FOLDER, folder / _PROMPT_FOLDER):
            if state.exists():
                load(state, self.model)
                return
        model: Any = without_compile_wrapper(self.model)
        # PEFT saves each adapter but the default one in a subfolder.
        is_named = is_peft_model(model) and model.active_adapter != "default"
        load_pretrained(model, folder, subfolder=model.active_adapter if is_named else "")


class HSDPTrainer(_Sharding, _Checkpoints):
    """`sharded_trainer(Trainer)`, with the default options or a model that is already sharded."""


class HSDPSeq2SeqTrainer(HSDPTrainer, Seq2SeqTrainer):
    """The same for `Seq2SeqTrainer`, which can evaluate with `generate`."""
