"""What `hsdp()` will do to a model: its units, and the owner of each parameter. Changes nothing."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .binding.calls import wrapper_of
from .binding.install import successor_of
from .comm.mesh import Topology
from .compat.modules import buffer_table, child_table, parameter_table
from .compat.subclasses import is_wrapper
from .errors import HSDPError
from .huggingface.precision import kept_in_fp32
from .options import Options, Policy, ShardLevel
from .params.adopted import AdoptedParam, Cutting
from .params.checks import encoding_for, find_problem
from .params.encoding import PLAIN, Encoding
from .params.format import compute_dtype
from .params.param import ShardedParam, find_sharded
from .params.spec import local_part
from .scheduler.unit import Structure
from .selection import GivenUnits, Members, choose_meshes, choose_units


@dataclass
class ParamPlan:
    name: str
    original: nn.Parameter
    #: Each module that has the parameter, with its name for it.
    holders: list[tuple[nn.Module, str]] = field(default_factory=list)
    #: From `param_meshes`.
    mesh: DeviceMesh | None = None
    encoding: Encoding = PLAIN
    #: The model asks for it to be computed in fp32.
    keeps_fp32: bool = False
    #: For a parameter that holds only this rank's shard already.
    cutting: Cutting | None = None

    @property
    def stored(self) -> torch.Tensor:
        """It has the shape and dtype of what is sharded."""
        return (self.cutting or self.encoding).outline(self.original)

    def shard(
        self, topology: Topology, data_parallel: Topology, options: Options, has_values: bool
    ) -> ShardedParam:
        layout = topology, data_parallel, self.param_dtype(options), options
        if self.cutting is not None:
            return AdoptedParam(self.name, self.original, self.cutting, *layout)
        return ShardedParam(self.name, self.original, self.encoding, *layout, has_values)

    def param_dtype(self, options: Options) -> torch.dtype | None:
        """Batch norm needs its weights in the dtype of its running statistics, and buffers are not cast. An
        embedding with `max_norm` updates its weight as it runs.
        """
        statistics = (buffer_table(module).get("running_mean") for module, _ in self.holders)
        is_bound = any(each is not None and each.dtype is self.original.dtype for each in statistics)
        is_bound |= any(getattr(module, "max_norm", None) is not None for module, _ in self.holders)
        if is_bound or self.encoding.is_packed:
            return None
        return torch.float32 if self.keeps_fp32 else options.param_dtype


@dataclass(eq=False)
class UnitPlan:
    name: str
    members: Members
    options: Options
    params: list[ParamPlan] = field(default_factory=list)
    #: The modules that belong to this unit and to none inside it.
    submodules: list[nn.Module] = field(default_factory=list)
    holds_units: bool = False

    @property
    def is_embedding(self) -> bool:
        return len(self.params) == 1 and all(isinstance(member, nn.Embedding) for member in self.members)

    @property
    def structure(self) -> Structure:
        return Structure(len(self.members), self.holds_units, not self.is_embedding)


#: Units that lie inside one another, outermost first.
Chain = tuple[UnitPlan, ...]


class Plan:
    def __init__(
        self, model: nn.Module, units: Any, ignored: Any, meshes: Any, topology: Topology, options: Options
    ) -> None:
        if not isinstance(model, nn.Module):
            raise HSDPError(f"hsdp() takes an nn.Module, not {type(model).__name__}.")
        if wrapper_of(model):
            raise HSDPError(
                f"This {type(model).__name__} is already sharded, by itself or as part of a parent. "
                "Call hsdp() once for each module, children first."
            )
        if options.shard_over_replicas and topology.mesh.ndim == 1:
            raise HSDPError(
                "shard_over_replicas needs a mesh with two dimensions, such as init_device_mesh("
                f'"{topology.device.type}", (nodes, 8), mesh_dim_names=("replicate", "shard")). '
                "A mesh with one dimension already shards over all its ranks."
            )
        self.names = {module: name for name, module in model.named_modules()}
        self.model, self._options, self._topology = model, options, topology
        self.units = [UnitPlan(type(model).__name__, (model,), options)] + [
            UnitPlan("+".join(self.names[member] for member in members), members, options)
            for members in choose_units(model, units, self.names)
        ]
        self._unit_of = {member: unit for unit in self.units for member in unit.members}
        #: The modules that no earlier `hsdp()` has claimed, each with the units around it.
        self.chains: dict[nn.Module, Chain] = {}
        self._walk(model, ())
        self.ignored: list[ParamPlan] = []
        #: Tied to a parameter that an earlier `hsdp()` has sharded, and so left to that one's unit.
        self.tied_to_earlier: list[ParamPlan] = []
        #: The tensors of which each rank has its own, as the model tells DDP.
        self.marked_for_ddp = _marked_for_ddp(self.names)
        ignored = _ignored_ids(ignored, model)
        fresh = [each for each in model.parameters() if not (find_sharded(each) or successor_of(each))]
        chosen = {} if meshes is None else choose_meshes(model, meshes, set(map(id, fresh)) - ignored)
        for name, each in model.named_parameters(remove_duplicate=False):
            if name in self.marked_for_ddp and id(each) not in chosen and not isinstance(each, DTensor):
                ignored.add(id(each))
        cuttings = units.cuttings if isinstance(units, GivenUnits) else {}
        self._asked_to_stay: set[UnitPlan] = set()
        if isinstance(units, GivenUnits):
            ignored = set(map(id, fresh)) - cuttings.keys()
            self._take_as_given(units)
        self._assign_owners(ignored)
        originals = [param for unit in self.units for param in unit.params]
        in_fp32 = kept_in_fp32(model, options.param_dtype)
        for param in originals:
            if cutting := cuttings.get(id(param.original)):
                param.cutting, param.encoding = cutting, cutting.encoding
                param.mesh = None if cutting.mesh == topology.mesh else cutting.mesh
                problem = cutting.find_problem(param.original, topology.mesh)
            else:
                param.mesh, param.keeps_fp32 = chosen.get(id(param.original)), id(param.original) in in_fp32
                problem = find_problem(param.original, topology.mesh, param.mesh)
                param.encoding = PLAIN if problem else encoding_for(param.original)
            if problem:
                raise HSDPError(f"Parameter '{param.name}' {problem}.")
        #: The distinct meshes of `param_meshes`, in an order that is equal on all ranks.
        self.meshes = list(dict.fromkeys(param.mesh for param in originals if param.mesh is not None))
        _check_no_overlap(originals)
        #: The units that stay unsharded after their forward.
        self._kept = self._asked_to_stay | self._keep_gathered()

    def _take_as_given(self, units: GivenUnits) -> None:
        """Each unit has options of its own, and each rank keeps its buffers."""
        given = {member: unit for unit in units.units for member in unit.members}
        for unit in self.units:
            if own := given.get(unit.members[0]):
                unit.options = replace(unit.options, **own.options)
                if not own.reshards_after_forward:
                    self._asked_to_stay.add(unit)
        self.marked_for_ddp = self.marked_for_ddp | set(self._buffers())

    def _walk(self, module: nn.Module, around: Chain) -> None:
        if wrapper_of(module) or module in self._unit_of:
            for unit in around:
                unit.holds_units = True
        if wrapper_of(module):
            return
        if isinstance(module, torch.jit.ScriptModule) and next(module.parameters(), None) is not None:
            raise HSDPError(
                f"'{self.names[module] or type(module).__name__}' is a TorchScript module, which reads its "
                "parameters where hsdp() cannot gather them. Shard the original module; torch.compile works."
            )
        chain = (*around, self._unit_of[module]) if module in self._unit_of else around
        self.chains[module] = _common(self.chains.get(module, chain), chain)
        for child in child_table(module).values():
            if child is not None and self._unit_of.get(child) not in chain:
                self._walk(child, chain)

    def _assign_owners(self, ignored: set[int]) -> None:
        """A parameter goes to the nearest unit that holds all its users."""
        found: dict[int, tuple[ParamPlan, Chain]] = {}
        for module, chain in self.chains.items():
            if module not in self._unit_of and any(id(param) not in ignored for param in module.parameters()):
                chain[-1].submodules.append(module)
            for name, param in parameter_table(module).items():
                if param is not None:
                    full_name = f"{self.names[module]}.{name}".removeprefix(".")
                    plan, around = found.get(id(param)) or (ParamPlan(full_name, param), chain)
                    plan.holders.append((module, name))
                    found[id(param)] = plan, _common(around, chain)
        for key, (plan, chain) in found.items():
            earlier = find_sharded(plan.original) or successor_of(plan.original)
            (
                self.tied_to_earlier if earlier else self.ignored if key in ignored else chain[-1].params
            ).append(plan)

    def _keep_gathered(self) -> set[UnitPlan]:
        """The units that the level and `keep_gathered` keep."""
        if self._options.level != ShardLevel.SHARD_OPT_GRAD_PARAM:
            return set(self.units)
        # Backward gathers neither the root, the last unit nor an embedding, so keeping those saves least.
        ends, last_first = (self.units[0], self.units[-1]), self.units[::-1]
        kept, left = set(), self._options.keep_gathered
        for unit in sorted(last_first, key=lambda unit: unit in ends or unit.is_embedding):
            size = sum(
                local_part(param.stored).numel()
                * compute_dtype(param.stored.dtype, param.param_dtype(unit.options)).itemsize
                for param in unit.params
            )
            if 0 < size <= left and unit not in self._asked_to_stay:
                kept.add(unit)
                left -= size
        return kept

    def policy(self, unit: UnitPlan) -> Policy:
        options = self._options
        return Policy(
            unit not in self._kept,
            options.level != ShardLevel.SHARD_OPT,
            options.prefetch,
            options.grad_scale,
            unit in self._asked_to_stay,
        )

    def describe(self) -> dict[str, str]:
        """What must be equal on all ranks, in words fit for an error."""
        facts = {}
        for unit in self.units:
            facts[f"unit '{unit.name}'"] = "present"
            for param in unit.params:
                state = "trainable" if param.original.requires_grad else "frozen"
                state += "" if param.mesh is None else f", on a mesh of shape {list(param.mesh.shape)}"
                facts[f"parameter '{param.name}'"] = f"{_kind(param.stored)}, {state}, in unit '{unit.name}'"
        return facts | {f"buffer '{name}'": _kind(buffer) for name, buffer in self._buffers().items()}

    def _buffers(self) -> dict[str, torch.Tensor]:
        return {
            name: buffer
            for module in self.chains
            for name, buffer in module.named_buffers(self.names[module], False, remove_duplicate=False)
            if name not in self.marked_for_ddp
        }

    def on_meta(self) -> list[str]:
        """The tensors whose values the others take from this rank, though it has none."""
        is_first = dist.get_rank() == self._topology.first_rank
        leads = {None: is_first} | {mesh: not any(mesh.get_coordinate() or ()) for mesh in self.meshes}
        tensors = {p.name: p.original for unit in self.units for p in unit.params if leads[p.mesh]}
        buffers = self._buffers() if is_first else {}
        return [name for name, tensor in (tensors | buffers).items() if tensor.is_meta]


def _marked_for_ddp(names: dict[nn.Module, str]) -> set[str]:
    return {
        f"{prefix}.{name}".removeprefix(".")
        for module, prefix in names.items()
        if isinstance(marked := getattr(module, "_ddp_params_and_buffers_to_ignore", None), Collection)
        for name in marked
    }


def _ignored_ids(ignored: Any, model: nn.Module) -> set[int]:
    if ignored is None:
        return set()
    if isinstance(ignored, torch.Tensor | str) or not isinstance(ignored, Iterable):
        raise HSDPError(
            f"ignored_params must be a list of parameters or None, not a {type(ignored).__name__}."
        )
    known, params = {id(param) for param in model.parameters()}, list(ignored)
    for param in params:
        if id(param) not in known:
            raise HSDPError(
                f"ignored_params has a {type(param).__name__} that is not a parameter of the model. "
                "Pass parameters, such as model.head.parameters()."
            )
        if sharded := find_sharded(param) or successor_of(param):
            raise HSDPError(f"ignored_params has '{sharded.name}', which an earlier hsdp() has sharded.")
    return set(map(id, params))


def _kind(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def _common(first: Chain, second: Chain) -> Chain:
    return tuple(unit for unit in first if unit in second)


def _check_no_overlap(params: list[ParamPlan]) -> None:
    """Distinct parameters over the same memory are tied, and sharding would untie them."""
    spans = sorted(
        (str(tensor.device), tensor.data_ptr(), tensor.nbytes if tensor.is_contiguous() else 1, param.name)
        for param in params
        if not is_wrapper(tensor := param.original) and not tensor.is_meta and tensor.numel()
    )
    for (device, start, size, name), (other_device, other_start, _, other) in pairwise(spans):
        if device == other_device and other_start < start + size:
            raise HSDPError(
                f"Parameters '{name}' and '{other}' share memory but are different objects. "
                "Tie them by assigning one Parameter to both, or clone one."
            )
