"""What a sharded model gains: `HSDPModule` is mixed into its class."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial, wraps
from typing import Any, NoReturn, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..compat.accelerate import RefusesPreparation
from ..compat.modules import buffer_table, parameter_table
from ..errors import HSDPError
from ..huggingface.merge_state import MergeState, tuner_layers
from ..join.joined import joined
from ..params.four_bit import FourBit, Scales
from ..params.spec import local_part
from ..params.uninitialised import poison, with_values
from ..scheduler.runtime import Runtime
from ..scheduler.unit import Unit
from ..scheduler.unsharded import Snapshot, unsharded_block
from .calls import bindings_in, wrap_method
from .convert import Convert, move_as_converted
from .weights import ParameterTable, UnitBinding


class _RefusesDDP:
    def __iter__(self) -> NoReturn:
        raise HSDPError(
            "A sharded model averages its gradients itself, so do not wrap it in DistributedDataParallel. "
            "For replicas, pass hsdp() a (replicate, shard) mesh."
        )


class HSDPModule(nn.Module):
    """A module that `hsdp()` has sharded. It is still an instance of its own class."""

    _ddp_params_and_buffers_to_ignore = _RefusesDDP()  # the first thing that DDP reads of a module
    _is_accelerate_prepared = RefusesPreparation()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients without finishing them. The next backward outside the block does that."""
        before = {runtime: runtime.step.sync for runtime in _runtimes(self)}
        self.set_requires_grad_sync(False)
        try:
            yield
        finally:
            for runtime, sync in before.items():
                runtime.step.sync = sync

    def set_requires_grad_sync(self, flag: bool) -> None:
        """`no_sync()` as a switch. What counts is its position when backward runs."""
        if flag not in (True, False):
            raise HSDPError(f"set_requires_grad_sync takes True or False, not {flag!r}.")
        for runtime in _runtimes(self):
            runtime.set_sync(bool(flag))

    def set_requires_gradient_sync(self, flag: bool) -> None:
        """`set_requires_grad_sync` in FSDP2's spelling, which trainers look for."""
        self.set_requires_grad_sync(flag)

    def unsharded(self, writeback: bool = True, readonly: bool = False) -> AbstractContextManager[None]:
        """Show whole weights in place of shards. Rank 0's edits are kept, unless not `writeback`.

        With `readonly` they are in the compute dtype, and each rank leaves the block in its own time.
        """
        return unsharded(bindings_in(self), writeback, readonly, self)

    def join(self) -> AbstractContextManager[None]:
        """Let ranks take different paths through the model. Gradients are final when the block ends."""
        first, *others = dict.fromkeys(binding.scheduler.unit.coordinator for binding in bindings_in(self))
        if others:
            raise HSDPError(
                "join() needs all units of the model to be sharded over the same set of ranks. Give "
                "experts their mesh with hsdp(model, mesh, param_meshes=...), not with a call of their own."
            )
        return joined(first)

    def to_empty(self, *, device: Any, recurse: bool = True) -> "HSDPModule":
        """Make room for the tensors that have no values. Running raises until each has been written."""
        schedulers = [binding.scheduler for binding in bindings_in(self)]
        home = schedulers[0].runtime.pool.accelerator.device
        if device is not None and torch.device(device).type not in (home.type, "cpu"):
            raise HSDPError(f"This model is sharded on {home} and cannot move to {device}.")
        for scheduler in schedulers:
            scheduler.unit.weights.count_writes()
            for param in scheduler.unit.params:
                param.expect_values()
        _allocate_others(self, home, recurse)
        return self

    def _apply(self, fn: Convert, recurse: bool = True) -> "HSDPModule":
        move_as_converted(self.modules() if recurse else [self], fn)
        # A model's own override may not take `recurse`.
        return super()._apply(fn) if recurse else super()._apply(fn, recurse)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for binding in bindings_in(self):
            for param in binding.scheduler.unit.params:
                param.set_grad(param.param.grad)  # `main_grad` mirrors the `.grad` that was just cleared
        for runtime in _runtimes(self):
            runtime.catch_up()

    def __deepcopy__(self, memo: dict[int, Any]) -> "HSDPModule":
        if hasattr(super(), "__deepcopy__"):
            return super().__deepcopy__(memo)  # type: ignore[misc]
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise HSDPError(
            f"A sharded {type(self).__name__} cannot be pickled. Use save() or full_state_dict()."
        )


def _runtimes(model: nn.Module) -> list[Runtime]:
    return list(dict.fromkeys(binding.scheduler.runtime for binding in bindings_in(model)))


def unsharded(
    bindings: list[UnitBinding], writeback: bool, readonly: bool = False, model: nn.Module | None = None
) -> AbstractContextManager[None]:
    """Where edits are dropped, PEFT's layers in `model` forget the merges that made them."""
    layers: dict[Unit, list[nn.Module]] = {}
    for layer in () if model is None else tuner_layers(model):
        table = parameter_table(layer.get_base_layer())
        owners = table.owners.values() if isinstance(table, ParameterTable) else ()
        for unit in {binding.scheduler.unit for binding, _ in owners}:
            layers.setdefault(unit, []).append(layer)

    def take_snapshots(unit: Unit) -> list[Snapshot]:
        encodings = (param.encoding for param in unit.params if isinstance(param.encoding, FourBit))
        return [*map(MergeState, layers.get(unit, ())), *map(Scales, encodings)]

    units = [(each.scheduler, partial(each.show, runs=False)) for each in bindings]
    return unsharded_block(units, writeback, readonly, take_snapshots)


def _allocate_others(model: nn.Module, device: torch.device, recurse: bool) -> None:
    """Give memory to buffers and ignored parameters, marked so that they still count as uninitialised."""
    made: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules() if recurse else [model]:
        tables: list[dict[str, Any]] = [buffer_table(module), parameter_table(module)]
        for table in tables:
            for name, tensor in [*dict.items(table)]:
                if tensor is not None and tensor.is_meta:
                    if tensor not in made:
                        local = torch.empty(local_part(tensor).shape, dtype=tensor.dtype, device=device)
                        made[tensor] = with_values(tensor, poison(local))
                    table[name] = made[tensor]


def check_names_are_free(model: nn.Module) -> None:
    for name in ("no_sync", "set_requires_grad_sync", "unsharded", "join"):
        own = isinstance(getattr(model, name, None), nn.Module | torch.Tensor) or name in vars(model)
        if own or (hasattr(type(model), name) and not isinstance(model, HSDPModule)):
            raise HSDPError(f"{type(model).__name__}.{name} would clash with HSDPModule.{name}. Rename it.")


def _exporter(base: type[nn.Module], method: Callable[..., Any]) -> Callable[..., Any]:
    """Hugging Face's `save_pretrained` is often called on one rank alone, so it must start no collective."""

    @wraps(method)
    def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") == {}:  # what full_state_dict() gives all ranks but the first
            return None
        state = kwargs.get("state_dict") or model.state_dict()
        if any(isinstance(value, DTensor) for value in state.values()):
            raise HSDPError(
                f"{type(model).__name__}.save_pretrained() would see only this rank's shards. "
                "Call hsdp_runtime.save_pretrained(model, folder) on all ranks, with the same options."
            )
        # It hands the state to other methods, which would run gathered.
        sharded, model.__class__ = type(model), base
        try:
            return method(model, *args, **kwargs)
        finally:
            model.__class__ = sharded

    return save_pretrained


@cache
def sharded_class(base: type[nn.Module]) -> type[HSDPModule]:
    """It keeps the name of `base`, by which libraries such as transformers look a model's class up."""
    if issubclass(base, HSDPModule):
        return base
    members: dict[str, Any] = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
    }
    for name in dir(base):
        is_own = name == "forward" or not (name.startswith("_") or hasattr(nn.Module, name))
        if is_own and inspect.isfunction(method := inspect.getattr_static(base, name)):
            exports = name == "save_pretrained"
            members[name] = _exporter(base, method) if exports else wrap_method(method, name)
    # Python takes the objects' layout from the first base. That of `class Model(ABC, nn.Module)` is not ours.
    bases = (HSDPModule,) if base is nn.Module else (type(base.__name__, (base,), {}), HSDPModule, base)
    return cast(type[HSDPModule], type(base.__name__, bases, members))
