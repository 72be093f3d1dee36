"""The optimizers' part of a checkpoint: their `state_dict()`, with parameters by name instead of position."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..errors import HSDPError
from ..optim.elementwise import COUNTERS
from ..optim.loading import MAIN_KEY
from ..optim.optimizer import ShardedOptimizer
from .names import listed
from .reader import Reader
from .regrouping import Regrouper
from .values import Node, decode
from .writer import OPTIMIZERS_KEY, Writer

Params = Mapping[str, torch.Tensor]

# These keys choose kernels or label parameters. They are not saved, so the job that loads keeps its own.
_SET_UP_OPTIONS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def _without_set_up(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _SET_UP_OPTIONS}


def as_optimizers(optimizer: Any) -> list[Optimizer]:
    if optimizer is None:
        return []
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for each in optimizers:
        if not all(hasattr(each, name) for name in ("param_groups", "state_dict", "load_state_dict")):
            raise HSDPError(f"optimizer must be an Optimizer or a list of them, not {type(each).__name__}.")
    return optimizers


def _positions(optimizer: Optimizer, packed: dict[str, Any], params: Params) -> list[dict[str, int]]:
    """For each group, the name of each parameter and the number that `state_dict()` gives it."""
    names = {id(param): name for name, param in reversed(list(params.items()))}
    groups = []
    for group, numbered in zip(optimizer.param_groups, packed["param_groups"], strict=True):
        for param in group["params"]:
            if id(param) not in names:
                raise HSDPError(
                    f"The optimizer holds a parameter of shape {list(param.shape)} that is not in the model. "
                    "Build the optimizer after hsdp(), and pass a module that contains all that it trains."
                )
        pairs = zip(group["params"], numbered["params"], strict=True)
        groups.append({names[id(param)]: number for param, number in pairs})
    return groups


def _algorithm(optimizer: Optimizer) -> str:
    """The name of the class that does the arithmetic, whatever wraps or extends it."""
    if isinstance(optimizer, ShardedOptimizer):
        kind = optimizer.optimizer_class
    elif isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        return _algorithm(inner)
    else:
        kind = type(optimizer)
    stock = (
        base for base in kind.__mro__ if base is not Optimizer and base.__module__.startswith("torch.optim")
    )
    return next(stock, kind).__name__


def save_optimizers(writer: Writer, optimizers: list[Optimizer], params: Params) -> None:
    saved = [
        _encode(writer, optimizer, params, f"optimizer{index or ''}")
        for index, optimizer in enumerate(optimizers)
    ]
    writer.add_structure(saved, OPTIMIZERS_KEY)


def _encode(writer: Writer, optimizer: Optimizer, params: Params, key: str) -> dict[str, Any]:
    packed = dict(optimizer.state_dict())
    positions = _positions(optimizer, packed, params)
    unclaimed, state, groups = dict(packed.pop("state")), {}, []
    for index, (group, numbers) in enumerate(zip(packed.pop("param_groups"), positions, strict=True)):
        options = _without_set_up(group)
        groups.append({"params": list(numbers), "options": writer.encode(options, f"{key}.groups.{index}")})
        for name, number in numbers.items():
            if entries := unclaimed.pop(number, None):
                state[name] = writer.encode(dict(entries), f"{key}.state.{name}")
    return {
        "class": _algorithm(optimizer),
        "groups": groups,
        "state": state,
        "whole": [name for name in state if not isinstance(params[name], DTensor)],
        "other_state": writer.encode(unclaimed, f"{key}.other_state"),
        "other": writer.encode(packed, f"{key}.other"),
    }


def stage_optimizers(reader: Reader, optimizers: list[Optimizer], params: Params) -> list[Callable[[], None]]:
    """Check and read everything, and return the functions that put it into the optimizers."""
    if not optimizers:
        return []
    saved = [each for stage in reader.json_of_each_stage(OPTIMIZERS_KEY) for each in stage]
    if saved and reader.may_regroup:
        regrouper = Regrouper(reader, saved, params)
        saved = [
            regrouper.take(_algorithm(each), list(map(list, _positions(each, each.state_dict(), params))))
            for each in optimizers
        ]
        regrouper.require_all_taken()
    if len(saved) != len(optimizers):
        raise HSDPError(
            f"The checkpoint holds the state of {len(saved)} optimizer(s), not of {len(optimizers)}. "
            "Leave the optimizer out to load the model alone."
        )
    return [_stage(reader, *pair, params) for pair in zip(saved, optimizers, strict=True)]


def _stage(reader: Reader, saved: dict[str, Any], optimizer: Optimizer, params: Params) -> Callable[[], None]:
    current = optimizer.state_dict()
    positions = _positions(optimizer, current, params)
    _check_fit(saved, optimizer, positions, params)
    groups, state, scalars = [], reader.decode(saved["other_state"]), []
    unsharded = set(saved["whole"])
    for group, saved_group, numbers in zip(current["param_groups"], saved["groups"], positions, strict=True):
        options = _without_set_up(reader.decode(saved_group["options"]))
        if reader.is_plain_dcp and options:
            _check_options_fit(options, optimizer)
        for option, value in options.items():
            if isinstance(value, torch.Tensor) and isinstance(group.get(option), torch.Tensor):
                options[option] = value.to(group[option].device)
        groups.append(group | options)
        for name in filter(saved["state"].get, numbers):
            number, param = numbers[name], params[name]
            for key_node, node in saved["state"][name]["items"]:
                key = reader.decode(key_node)
                # An optimizer without main parameters would keep a loaded one and later save it stale, so it
                # is not given one.
                if key != MAIN_KEY or MAIN_KEY in current["state"].get(number, ()):
                    value = decode(node, partial(_read_state, reader, param, key, name in unsharded))
                    state.setdefault(number, {})[key] = value
                    if key in COUNTERS and type(value) is torch.Tensor and value.dim() == 0:
                        scalars.append((param, key, value))
    packed = {**reader.decode(saved["other"]), "state": state, "param_groups": groups}
    return partial(_apply, optimizer, packed, scalars)


def _read_state(
    reader: Reader, param: torch.Tensor, key: Any, was_unsharded: bool, node: Node
) -> torch.Tensor:
    # The saved parameter was not sharded, so the checkpoint does not say which state follows its layout.
    # Decide by the state's shape.
    if was_unsharded:
        follows = bool(reader.describe(node)[1]) or (param.dim() == 0 and key not in COUNTERS)
    else:
        follows = node.get("distributed", False)
    return reader.tensor(node, param if follows else None)


def _apply(
    optimizer: Optimizer, packed: dict[str, Any], scalars: list[tuple[Any, str, torch.Tensor]]
) -> None:
    optimizer.load_state_dict(packed)
    # torch casts every state but "step" to its parameter's dtype, which would round these.
    for param, key, value in scalars:
        loaded = optimizer.state.get(param, {}).get(key)
        if isinstance(loaded, torch.Tensor) and loaded.dtype != value.dtype:
            optimizer.state[param][key] = value.to(loaded.device)


def _check_options_fit(options: dict[str, Any], optimizer: Optimizer) -> None:
    """A plain DCP folder does not name the optimizer's class, but the names of the options tell."""
    # Later releases of torch have added flags, which an older checkpoint lacks.
    needed = (name for name, value in optimizer.defaults.items() if not isinstance(value, bool | None))
    if missing := [name for name in needed if name not in options]:
        raise HSDPError(
            f"The saved optimizer has no option {listed(missing)}, so it is not {_algorithm(optimizer)}. "
            "Leave the optimizer out to load the model alone."
        )


def _check_fit(
    saved: dict[str, Any], optimizer: Optimizer, positions: list[dict[str, int]], params: Params
) -> None:
    if saved["class"] != _algorithm(optimizer):
        raise HSDPError(
            f"The checkpoint's optimizer is {saved['class']}, but this one is {_algorithm(optimizer)}. "
            "Leave the optimizer out to load the model alone."
        )
    if len(saved["groups"]) != len(positions):
        raise HSDPError(
            f"The saved optimizer has {len(saved['groups'])} param_groups, but this one has {len(positions)}."
        )
    for index, (group, numbers) in enumerate(zip(saved["groups"], positions, strict=True)):
        # Whether an optimizer lists the frozen parameters makes no difference.
        saved_names = set(group["params"])
        if lost := [name for name in group["params"] if name in saved["state"] and name not in numbers]:
            raise HSDPError(
                f"Group {index} of this optimizer lacks {listed(lost)}, which the saved one trained."
            )
        if added := [name for name in numbers if name not in saved_names and params[name].requires_grad]:
            raise HSDPError(
                f"Group {index} of the saved optimizer lacks {listed(added)}, which this one trains."
            )
