"""What `hsdp()` will do to a model: its units, and the owner of each parameter. Changes nothing."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .comm.mesh import Topology
from .compat.modules import child_table, parameter_table
from .compat.tensors import torch_misplaces_rows
from .discovery import find_layers
from .errors import HSDPError
from .scheduler.entrances import entrance_of
from .scheduler.optimizer_guard import successor_of
from .sharding.param import find_sharded, sharded_spec

Chain = tuple[nn.Module, ...]


@dataclass
class ParamPlan:
    name: str
    original: nn.Parameter
    #: Each module that has the parameter, with its name for it.
    slots: list[tuple[nn.Module, str]] = field(default_factory=list)


@dataclass
class UnitPlan:
    name: str
    module: nn.Module
    params: list[ParamPlan] = field(default_factory=list)
    #: The submodules that belong to this unit and to none inside it.
    inner: list[nn.Module] = field(default_factory=list)


class Plan:
    def __init__(self, model: nn.Module, units: Any, topology: Topology) -> None:
        if not isinstance(model, nn.Module):
            raise HSDPError(f"hsdp() takes an nn.Module, not {type(model).__name__}.")
        if entrance_of(model):
            raise HSDPError(
                f"This {type(model).__name__} is already sharded, by itself or as part of a parent. "
                "Call hsdp() once for each module, children first."
            )
        self.names = {module: name for name, module in model.named_modules()}
        chosen = {model, *_choose_units(model, units, self.names)}
        self.units = {
            module: UnitPlan(name or type(model).__name__, module)
            for module, name in self.names.items()
            if module in chosen
        }
        #: The modules that no earlier `hsdp()` has claimed, each with the units around it.
        self.chains: dict[nn.Module, Chain] = {}
        self._walk(model, ())
        #: Tied to a parameter that an earlier `hsdp()` has sharded, and so left to that one's unit.
        self.tied_to_earlier: list[ParamPlan] = []
        self._assign_owners()
        originals = [param for unit in self.units.values() for param in unit.params]
        for param in originals:
            _check_parameter(param, topology)
        _check_no_overlap(originals)

    def _walk(self, module: nn.Module, around: Chain) -> None:
        if entrance_of(module):
            return
        if isinstance(module, torch.jit.ScriptModule) and next(module.parameters(), None) is not None:
            raise HSDPError(
                f"'{self.names[module] or type(module).__name__}' is a TorchScript module, which reads its "
                "parameters where hsdp() cannot gather them. Shard the original module; torch.compile works."
            )
        chain = (*around, module) if module in self.units else around
        self.chains[module] = _common(self.chains.get(module, chain), chain)
        for child in child_table(module).values():
            if child is not None and child not in chain:
                self._walk(child, chain)

    def _assign_owners(self) -> None:
        """A parameter goes to the nearest unit that holds all its users."""
        found: dict[int, tuple[ParamPlan, Chain]] = {}
        for module, chain in self.chains.items():
            if module not in self.units and next(module.parameters(), None) is not None:
                self.units[chain[-1]].inner.append(module)
            for name, param in parameter_table(module).items():
                if param is not None:
                    prefix = self.names[module]
                    plan, around = found.get(id(param)) or (
                        ParamPlan(f"{prefix}.{name}" if prefix else name, param),
                        chain,
                    )
                    plan.slots.append((module, name))
                    found[id(param)] = plan, _common(around, chain)
        for plan, chain in found.values():
            earlier = find_sharded(plan.original) or successor_of(plan.original)
            (self.tied_to_earlier if earlier else self.units[chain[-1]].params).append(plan)

    def describe(self) -> dict[str, str]:
        """What must be equal on all ranks, in words fit for an error."""
        facts = {}
        for unit in self.units.values():
            facts[f"unit '{unit.name}'"] = "present"
            for param in unit.params:
                state = "trainable" if param.original.requires_grad else "frozen"
                facts[f"parameter '{param.name}'"] = (
                    f"{_kind(param.original)}, {state}, in unit '{unit.name}'"
                )
        return facts | {f"buffer '{name}'": _kind(buffer) for name, buffer in self.buffers().items()}

    def buffers(self) -> dict[str, torch.Tensor]:
        return {
            name: buffer
            for module in self.chains
            for name, buffer in module.named_buffers(self.names[module], recurse=False)
        }

    def on_meta(self) -> list[str]:
        tensors = {param.name: param.original for unit in self.units.values() for param in unit.params}
        return [name for name, tensor in (tensors | self.buffers()).items() if tensor.is_meta]


def _kind(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def _common(first: Chain, second: Chain) -> Chain:
    return tuple(unit for unit in first if unit in second)


def _choose_units(model: nn.Module, units: Any, names: dict[nn.Module, str]) -> list[nn.Module]:
    def touches_a_unit(module: nn.Module) -> bool:
        return any(map(entrance_of, module.modules()))

    if isinstance(units, str) and units == "auto":
        chosen = [layer for _, layer in find_layers(model) if not touches_a_unit(layer)]
    else:
        containers = nn.ModuleList | nn.ModuleDict
        single = callable(units) and not isinstance(units, containers)
        if isinstance(units, str) or not (single or isinstance(units, Iterable)):
            raise HSDPError(f'units must be "auto", or modules, classes or a predicate, not {units!r}.')
        selectors = [units] if single else units.values() if isinstance(units, nn.ModuleDict) else units
        chosen = [module for selector in selectors for module in _select(selector, names)]
    for module in chosen:
        if (
            module is not model
            and type(module).forward is nn.Module.forward
            and "forward" not in vars(module)
        ):
            raise HSDPError(
                f"'{names[module]}' has no forward, so it cannot be a unit. Name the modules in it."
            )
    return [module for module in chosen if next(module.parameters(), None) is not None]


def _select(selector: Any, names: dict[nn.Module, str]) -> list[nn.Module]:
    if isinstance(selector, nn.Module):
        if selector not in names:
            raise HSDPError(f"units has a {type(selector).__name__} that is not a submodule of the model.")
        if entrance_of(selector):
            raise HSDPError(f"The unit '{names[selector]}' is already sharded. Leave it out of units.")
        return [selector]
    if not callable(selector):
        raise HSDPError(f"units takes modules, classes or a predicate, not {selector!r}.")
    matches = [
        module
        for module in names
        if (isinstance(module, selector) if isinstance(selector, type) else selector(module))
    ]
    if not matches:
        label = getattr(selector, "__name__", selector)
        raise HSDPError(f"units: {label} matches no submodule. Pass units=() to make the model one unit.")
    return [module for module in matches if not entrance_of(module)]


def _check_parameter(param: ParamPlan, topology: Topology) -> None:
    original, problem = param.original, None
    if nn.parameter.is_lazy(original):
        problem = "is lazy and has no shape yet. Run one forward before hsdp()"
    elif original.layout != torch.strided or not (type(original) is DTensor or _is_plain(original)):
        problem = f"is a {type(original).__name__} with layout {original.layout}, not a plain dense tensor. "
        problem += "Register it as a buffer, which stays whole"
    elif original.grad is not None:
        problem = (
            "already has a gradient, which sharding would lose. Step, or call zero_grad(), before hsdp()"
        )
    elif isinstance(original, DTensor):
        try:
            if torch_misplaces_rows(sharded_spec(original, topology)):
                problem = (
                    f"has {len(original)} rows, which tensor and data parallelism split unevenly. torch "
                    f"{torch.__version__} gathers those in the wrong order: pad them, or upgrade torch"
                )
        except (RuntimeError, AssertionError, KeyError, TypeError):
            problem = (
                f"is a DTensor on {original.device_mesh}, which cannot be combined with {topology.mesh}. "
                "Take both as different slices of one mesh with named dimensions"
            )
    if problem:
        raise HSDPError(f"Parameter '{param.name}' {problem}.")


def _is_plain(param: torch.Tensor) -> bool:
    kind = type(param)
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not param.is_quantized


def _check_no_overlap(params: list[ParamPlan]) -> None:
    """Distinct parameters over the same memory are tied, and sharding would untie them."""
    spans = sorted(
        (str(tensor.device), tensor.data_ptr(), tensor.nbytes if tensor.is_contiguous() else 1, param.name)
        for param in params
        if not isinstance(tensor := param.original, DTensor) and not tensor.is_meta and tensor.numel()
    )
    for (device, start, size, name), (other_device, other_start, _, other) in pairwise(spans):
        if device == other_device and other_start < start + size:
            raise HSDPError(
                f"Parameters '{name}' and '{other}' share memory but are different objects. "
                "Tie them by assigning one Parameter to both, or clone one."
            )
