"""Accelerate's `Accelerator`, with `hsdp()` in the place of DDP. All use of its internals is here."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.optim import Optimizer

from ..api import hsdp
from ..checkpoint.export import full_state_dict, whole_on_first_rank
from ..checkpoint.folder import STATE_FOLDER
from ..checkpoint.ranks import ModelRanks
from ..checkpoint.resume import load, save
from ..comm.mesh import Topology
from ..compat.modules import without_compile_wrapper
from ..errors import HSDPError
from ..huggingface.base_weights import trains_adapters_on_a_base
from ..huggingface.overriding import overriding
from ..model import HSDPModule, meet, topologies_in, wait_for_ranks
from ..optim.clipping import clip_grad_norm_
from ..optim.rebind import rebind
from ..optim.wrappers import unwrapped
from ..requirements import require

require("accelerate")

from accelerate import Accelerator, DistributedType  # noqa: E402
from accelerate.optimizer import AcceleratedOptimizer  # noqa: E402

__all__ = ["HSDPAccelerator"]

#: Arguments of `hsdp()`, or a function that gives those for a model.
HSDPOptions = Mapping[str, Any] | Callable[[nn.Module], Mapping[str, Any]]


def _after_all_ranks_came(name: str) -> Callable[..., Any]:
    """Other ranks may still need this rank's shards before they get to this collective."""

    def collective(self: "HSDPAccelerator", *args: Any, **kwargs: Any) -> Any:
        if self._topology and not wait_for_ranks(self._topology, f"{name}()"):
            raise HSDPError(
                f"This rank called {name}() inside join(), but another has failed or gone elsewhere. "
                "See that rank's error, or make the call on every rank."
            )
        return getattr(super(HSDPAccelerator, self), name)(*args, **kwargs)

    return collective


class HSDPAccelerator(Accelerator):
    """Takes `Accelerator`'s arguments. `prepare` shards each model, with `hsdp_options` for `hsdp()`."""

    def __init__(self, *args: Any, hsdp_options: HSDPOptions | None = None, **kwargs: Any) -> None:
        check_options({} if hsdp_options is None or callable(hsdp_options) else hsdp_options)
        super().__init__(*args, **kwargs)
        self._set_up(hsdp_options or {})

    @classmethod
    def _take_over(cls, accelerator: Accelerator, options: HSDPOptions) -> None:
        """Turn an `Accelerator` that a trainer has just built into one of this class."""
        accelerator.__class__ = cls
        accelerator._set_up(options)

    def _set_up(self, options: HSDPOptions) -> None:
        rivals = (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM)
        layout = self.parallelism_config
        if self.distributed_type in rivals or (layout and layout.non_data_parallel_size > 1):
            raise HSDPError(
                "hsdp() shards the model. Turn off FSDP, DeepSpeed, Megatron and parallelism_config in the "
                "arguments and in `accelerate config`."
            )
        self._hsdp_options = options
        #: That of the first sharded model. Later ones share its mesh.
        self._topology: Topology | None = None
        #: The modules whose `state_dict()` is whole on the main process, while a library saves them.
        self._whole: set[nn.Module] = set()

    def _shard(self, model: nn.Module) -> None:
        model = without_compile_wrapper(model)
        if not isinstance(model, HSDPModule):
            given = self._hsdp_options(model) if callable(self._hsdp_options) else self._hsdp_options
            options: dict[str, Any] = {"mesh": self._topology and self._topology.mesh}
            if self.mixed_precision == "bf16" and "param_dtype" not in given:
                options["param_dtype"] = torch.bfloat16
            options |= check_options(given)
            if options["mesh"] is None and self.device.type == "cpu":  # also on a machine with devices
                options["mesh"] = _cpu_mesh()
            hsdp(model, **options)
        topology = topologies_in(model)[0]
        if topology.size != self.num_processes:
            raise HSDPError(
                f"The model's mesh has {topology.size} ranks, but the data goes to {self.num_processes}. "
                "Shard over all ranks of the job. On CPUs, also pass use_cpu=True to a trainer's arguments, "
                "or cpu=True to HSDPAccelerator."
            )
        self._topology = self._topology or topology
        for optimizer in self._optimizers:
            rebind(without_accelerate(optimizer))

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        self._shard(model)
        # Evaluation mode makes Accelerate keep autocast and leave out DDP. `False` keeps it from moving the
        # shards, which may be offloaded.
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Optimizer:
        rebind(without_accelerate(optimizer))
        return super().prepare_optimizer(optimizer, device_placement=False)

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        self.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)

    @staticmethod
    @contextmanager
    def trigger_sync_in_backward(model: HSDPModule) -> Iterator[None]:
        with model.no_sync():  # it puts the switch back at the end
            model.set_requires_grad_sync(True)
            yield

    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> Any:
        raise HSDPError(
            "join_uneven_inputs() works only with DDP. Keep even_batches=True, or run each step's "
            "micro-batches inside `with model.join():`."
        )

    gather = _after_all_ranks_came("gather")
    reduce = _after_all_ranks_came("reduce")
    pad_across_processes = _after_all_ranks_came("pad_across_processes")
    wait_for_everyone = _after_all_ranks_came("wait_for_everyone")

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """The unsharded state on the main process, and `{}` on the others. Call it on all ranks."""
        if not topologies_in(model):
            return super().get_state_dict(model, unwrap)
        if (model := without_compile_wrapper(model)) in self._whole:
            return model.state_dict() if self.is_main_process else {}
        return full_state_dict(model)

    @contextmanager
    def _saving(self, model: nn.Module, action: str, adapters_only: bool = False) -> Iterator[None]:
        """A block for code that saves as it would under DDP, on the main process or on all."""
        whole = self._whole.union(() if adapters_only else model.modules())
        with whole_on_first_rank(model, action, adapters_only), overriding(self, _whole=whole):
            yield

    def save_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        with ModelRanks(model, "save_model()").fail_together():
            super().save_model(model, *args, **kwargs)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        if not self._models:
            return super().save_state(*args, **kwargs)
        meet(self._models[0].parameters(), "save_state()")  # before Accelerate removes older checkpoints
        models, optimizers = self._models, list(map(without_accelerate, self._optimizers))
        hooks = list(self._save_model_state_pre_hook.values())

        def write(_: Any, weights: list[Any], folder: str | os.PathLike[str]) -> None:
            is_peft = all(trains_adapters_on_a_base(without_compile_wrapper(model)) for model in models)
            extra = {"step": self.step}
            save(Path(folder, STATE_FOLDER), _as_one(models), optimizers, extra, trainable_only=is_peft)
            with ExitStack() as stack:
                for model in models if hooks else ():
                    stack.enter_context(self._saving(model, "save_state()"))
                    weights.append(without_compile_wrapper(model).state_dict())
                for hook in hooks:
                    hook(list(models), weights, folder)
            if not self.is_main_process:  # Accelerate writes what the hooks have left, and these are shards
                weights.clear()

        # Accelerate would save only the main process's shards, so the sharded objects are hidden from it.
        with overriding(self, _models=[], _optimizers=[], _save_model_state_pre_hook={0: write}):
            folder = super().save_state(*args, **kwargs)
        self.wait_for_everyone()  # any rank may read the folder next
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        if not self._models:
            return super().load_state(*args, **kwargs)
        models, optimizers = self._models, list(map(without_accelerate, self._optimizers))
        hooks = list(self._load_model_state_pre_hook.values())

        def read(_: Any, folder: str | os.PathLike[str]) -> None:
            if not Path(folder, STATE_FOLDER).exists():
                raise HSDPError(
                    f"'{folder}' has no '{STATE_FOLDER}' folder, so HSDPAccelerator did not write it. "
                    "To start from its weights alone, call load_pretrained()."
                )
            # Accelerate keeps the step in a file for each rank, which a new rank would not find.
            self.step = load(Path(folder, STATE_FOLDER), _as_one(models), optimizers)["step"]
            left_to_load = list(models)
            for hook in hooks:
                hook(left_to_load, folder)

        with overriding(self, _models=[], _optimizers=[], _load_model_state_pre_hook={0: read}):
            super().load_state(*args, **kwargs)


def check_options(options: Any) -> Mapping[str, Any]:
    """Refuse a misspelt name now, before a large model is loaded."""
    names = list(inspect.signature(hsdp).parameters)[1:]
    if not isinstance(options, Mapping):
        raise HSDPError(f"hsdp_options must be a dict of hsdp()'s arguments, not {options!r}.")
    if unknown := [name for name in options if name not in names]:
        raise HSDPError(f"hsdp() has no option {unknown[0]!r}. It takes {', '.join(names)}.")
    return options


def without_accelerate(optimizer: Optimizer) -> Optimizer:
    """Other wrappers stay, since they may have state of their own to save."""
    return unwrapped(optimizer, AcceleratedOptimizer)


def _as_one(models: list[nn.Module]) -> nn.Module:
    return models[0] if len(models) == 1 else nn.ModuleList(models)


def _cpu_mesh() -> DeviceMesh:
    if not dist.is_initialized():  # Accelerate starts no process group for a single process
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("shard",))
