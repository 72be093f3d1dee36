"""What the arguments of `hsdp()` pick from a model: `units` and `param_meshes`."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .binding.calls import wrapper_of
from .discovery import find_layers, find_vocabulary_layers
from .errors import HSDPError
from .params.adopted import Cutting
from .patterns import name_matches

Selector = nn.Module | type[nn.Module] | Callable[[nn.Module], bool]
ParamMeshes = Mapping[Any, DeviceMesh]
#: The modules of one unit.
Members = tuple[nn.Module, ...]


@dataclass(frozen=True)
class GivenUnit:
    members: Members
    #: Fields of `Options` that differ from the model's.
    options: Mapping[str, Any]
    reshards_after_forward: bool


@dataclass(frozen=True)
class GivenUnits:
    """The `units` of a model whose parameters are cut already, as `fully_shard` leaves them."""

    units: list[GivenUnit]
    #: By id, the parameters to shard. One that has no `Cutting` is still whole. All others are ignored.
    cuttings: Mapping[int, Cutting | None]


Units = str | Selector | Iterable[Selector | Iterable[Selector]] | GivenUnits


def choose_units(model: nn.Module, units: Any, names: dict[nn.Module, str]) -> list[Members]:
    """The units besides the model itself."""
    if isinstance(units, str) and units == "auto":
        layers = [layer for _, layer in find_layers(model)]
        found = [*((layer,) for layer in layers), *find_vocabulary_layers(model, layers)]
        chosen = [
            unit for unit in found if not any(wrapper_of(inner) for each in unit for inner in each.modules())
        ]
    elif isinstance(units, GivenUnits):
        chosen = [unit.members for unit in units.units]
    else:
        single = callable(units) and not isinstance(units, nn.ModuleList | nn.ModuleDict)
        if isinstance(units, str) or not (single or isinstance(units, Iterable)):
            raise HSDPError(f'units must be "auto", or modules, classes or a predicate, not {units!r}.')
        chosen = []
        for entry in [units] if single else units.values() if isinstance(units, nn.ModuleDict) else units:
            if isinstance(entry, tuple | list):
                chosen.append(tuple(module for selector in entry for module in _select(selector, names)))
            else:
                chosen += [(module,) for module in _select(entry, names)]
    for module in (module for unit in chosen for module in unit if module is not model):
        if type(module).forward is nn.Module.forward and "forward" not in vars(module):
            raise HSDPError(
                f"'{names[module]}' has no forward, so it cannot be a unit. Name the modules in it."
            )
    order = {module: index for index, module in enumerate(names)}
    with_weights = (sorted(filter(_has_weights, set(unit)), key=order.__getitem__) for unit in chosen)
    distinct = [unit for unit in dict.fromkeys(map(tuple, with_weights)) if unit not in ((), (model,))]
    _check_groups(distinct, names)
    return sorted(distinct, key=lambda unit: order[unit[0]])


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _select(selector: Any, names: dict[nn.Module, str]) -> list[nn.Module]:
    if isinstance(selector, nn.Module):
        if selector not in names:
            raise HSDPError(f"units has a {type(selector).__name__} that is not a submodule of the model.")
        if wrapper_of(selector):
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
    return [module for module in matches if not wrapper_of(module)]


def _check_groups(units: list[Members], names: dict[nn.Module, str]) -> None:
    for module, count in Counter(module for unit in units for module in unit).items():
        if count > 1:
            raise HSDPError(f"units puts '{names[module]}' into {count} different units. Name it once.")
    for unit in units:
        for outer in unit if len(unit) > 1 else ():
            for inner in set(unit).intersection(outer.modules()) - {outer}:
                raise HSDPError(
                    f"units groups '{names[inner]}' with '{names[outer] or type(outer).__name__}', which "
                    "holds it. Group only modules that lie side by side."
                )


def choose_meshes(model: nn.Module, param_meshes: Any, candidates: set[int]) -> dict[int, DeviceMesh]:
    """The mesh of each parameter that has one of its own. Parameters are given by their ids."""
    if not isinstance(param_meshes, Mapping):
        raise HSDPError(
            'param_meshes must be a dict such as {"*.experts": expert_mesh}, '
            f"not a {type(param_meshes).__name__}."
        )
    chosen: dict[int, DeviceMesh] = {}
    for key, mesh in param_meshes.items():
        label = f"{key!r:.200}" if isinstance(key, str) else getattr(key, "__name__", type(key).__name__)
        if not isinstance(mesh, DeviceMesh):
            raise HSDPError(f"param_meshes must give {label} a DeviceMesh, not {type(mesh).__name__}.")
        matches = {name: id(param) for name, param in _params_under(model, key) if id(param) in candidates}
        if not matches:
            raise HSDPError(
                f"param_meshes: {label} matches no parameter that this hsdp() shards. A pattern must match a "
                'whole name from named_modules() or named_parameters(), as "*.experts" does.'
            )
        for name, param in matches.items():
            if chosen.setdefault(param, mesh) != mesh:
                raise HSDPError(f"param_meshes gives '{name}' two different meshes. Match it once.")
    return chosen


def _params_under(model: nn.Module, key: Any) -> list[tuple[str, nn.Parameter]]:
    if not isinstance(key, str | type | nn.Module | nn.Parameter):
        raise HSDPError(f"param_meshes takes name patterns, modules or classes, not {key!r:.80}.")

    def matches(name: str, value: object) -> bool:
        if isinstance(key, str):
            return name_matches(name, key)
        return isinstance(value, key) if isinstance(key, type) else value is key

    found = [each for each in model.named_parameters(remove_duplicate=False) if matches(*each)]
    for name, module in model.named_modules(remove_duplicate=False):
        found += module.named_parameters(name) if matches(name, module) else ()
    return found
