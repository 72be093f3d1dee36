"""Finds a model's repeated blocks, its embedding and its head by structure, for sharding and recompute."""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from torch import nn

from .compat.modules import without_compile_wrapper

# Names of modules whose members are alternatives, so that ranks may call different ones.
_ALTERNATIVES = re.compile(r"experts|adapters|lora_|heads$|^parametrizations$", re.IGNORECASE)
_ALTERNATIVE = re.compile(r"expert|adapter", re.IGNORECASE)
_ROUTER = re.compile(r"rout|gate|gating|switch|select", re.IGNORECASE)
_DEPTH = re.compile(r"layer|block|stage", re.IGNORECASE)
_BLOCK = re.compile(r"(layer|block)$", re.IGNORECASE)
_BLOCKS = re.compile(r"(layer|block|stage)s$", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)\d+")
# A smaller embedding or head gains nothing from collectives of its own.
_LARGE_NUMEL = 2**18


def find_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The outermost repeated blocks of every tower, with their qualified names, in module order."""
    hints = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    found = set(_blocks(model, hints)) or set(_uniform_leaves(model))
    # An alias can put a block in a list of its own as well as inside another block.
    found -= {inner for block in found for inner in block.modules() if inner is not block}
    return [(name, module) for name, module in model.named_modules() if module in found]


def find_vocabulary_layers(model: nn.Module, layers: list[nn.Module]) -> list[tuple[nn.Module, ...]]:
    """The largest embedding and the head outside `layers`, if large, each with the modules tied to it."""
    outside = list(dict.fromkeys(_outside(model, set(layers))))
    large = [module for module in outside if _matrix_numel(module) >= _LARGE_NUMEL]
    embedding = max(
        (each for each in large if isinstance(each, nn.Embedding)), key=_matrix_numel, default=None
    )
    if embedding is not None:
        heads = [each for each in large if getattr(each, "out_features", 0) == embedding.num_embeddings]
    else:
        order = list(model.modules())
        heads = [each for each in large if layers and order.index(each) > order.index(layers[-1])]
    # Among several heads, ranks may choose different ones, which only the root unit allows.
    chosen = [each for each in (embedding, heads[0] if len(heads) == 1 else None) if each is not None]
    tied = (
        tuple(module for module in model.modules() if any(p is each.weight for p in module.parameters(False)))
        for each in (chosen if layers else ())
    )
    return [modules for modules in dict.fromkeys(tied) if set(large).issuperset(modules)]


def _outside(module: nn.Module, layers: set[nn.Module]) -> Iterator[nn.Module]:
    for _, child in _always_run(module):
        if child not in layers:
            yield child
            yield from _outside(child, layers)


def _matrix_numel(module: nn.Module) -> int:
    """The size of an embedding's or a linear layer's own weight."""
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    is_matrix = isinstance(module, nn.Embedding | nn.Linear)
    return weight.numel() if is_matrix and weight is not None and not nn.parameter.is_lazy(weight) else 0


def _blocks(module: nn.Module, hints: set[str]) -> Iterator[nn.Module]:
    members = [member for member in _stack_members(module) if _is_block(member)]
    kinds = Counter(map(_kind, members))
    # A short stage looks like a block, so stages are told by their class, where it is one of their own.
    stages = {
        _kind(member)
        for member in members
        if not (_kind(member) in hints and _BLOCK.search(_kind(member)))
        and _is_stage(member, unique=kinds[_kind(member)] == 1)
    }
    children = [child for _, child in _always_run(module)]
    hinted = Counter(_kind(child) for child in children if _kind(child) in hints and _is_block(child))
    for child in children:
        if child in members:
            is_stage = _is_stage(child) if isinstance(child, nn.Sequential) else _kind(child) in stages
            alone = len(members) == 1 and isinstance(module, nn.Sequential) and _kind(child) not in hints
            is_layer = not is_stage and not alone
        else:
            is_layer = hinted[_kind(child)] > 1
        yield from [child] if is_layer else _blocks(child, hints)


def _uniform_leaves(module: nn.Module) -> Iterator[nn.Module]:
    """Stacks of one kind of bare layer, such as `Linear`. They count only in a model with no blocks."""
    members = list(module.children()) if _is_stack(module) else []
    if len(members) > 1 and len(set(map(_kind, members))) == 1 and all(map(_computes, members)):
        yield from members
    else:
        for _, child in _always_run(module):
            yield from _uniform_leaves(child)


def _stack_members(module: nn.Module) -> list[nn.Module]:
    """The children that form a sequence: those of a list, or attributes like `block1` and `block2`."""
    if _is_stack(module):
        return list(module.children())
    series: dict[tuple[str, str], list[nn.Module]] = {}
    for name, child in _always_run(module):
        numbered = _NUMBERED.fullmatch(name)
        if numbered and (not numbered[1] or _DEPTH.search(name)):
            series.setdefault((numbered[1], _kind(child)), []).append(child)
    return [child for children in series.values() if len(children) > 1 for child in children]


def _is_stack(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleDict):
        return all(key.isdigit() for key in module)
    return isinstance(module, (nn.ModuleList, nn.Sequential))


def _is_stage(module: nn.Module, unique: bool = False) -> bool:
    """Whether a member of a stack only holds repeated blocks. One with no twin may be a whole tower."""
    if _repeats(module):
        return True
    bare_holder = sum(map(_has_weights, module.children())) == 1 and not _BLOCK.search(_kind(module))
    return any(
        _repeats(child) and (bare_holder or bool(_BLOCKS.search(name)))
        if _is_stack(child)
        else unique and _is_stage(child, unique)
        for name, child in _always_run(module)
    )


def _repeats(module: nn.Module) -> bool:
    kinds = Counter(_kind(member) for member in _stack_members(module) if _is_block(member))
    return _is_stack(module) and any(count > 1 for count in kinds.values())


def _always_run(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The children, less the lists of experts, adapters and heads."""
    for name, child in module.named_children():
        if not _ALTERNATIVES.search(name) and not _is_choice(name, child, module):
            yield name, child


def _is_choice(name: str, child: nn.Module, parent: nn.Module) -> bool:
    if not isinstance(child, (nn.ModuleList, nn.ModuleDict)):
        return False
    if _ALTERNATIVE.search(name):
        return True
    if _DEPTH.search(name):
        return False
    members = list(child.children())
    if members and all(_ALTERNATIVE.search(_kind(member)) for member in members):
        return True
    # A router has one score for each member.
    return any(
        _ROUTER.search(weight_name.split(".")[0]) and len(members) in weight.shape
        for weight_name, weight in parent.named_parameters()
        if not weight_name.startswith(f"{name}.")
    )


def _is_block(module: nn.Module) -> bool:
    """Whether a module is more than one of torch's bare layers, with or without an adapter around it."""
    bare = _forward(module).__module__.startswith("torch.nn.") and not any(_always_run(module))
    return _computes(module) and not bare and not hasattr(module, "base_layer")


def _computes(module: nn.Module) -> bool:
    """Whether a module can be called and has more than the vectors of a norm."""
    callable_ = _forward(module) is not nn.Module.forward
    return callable_ and any(
        nn.parameter.is_lazy(weight) or weight.ndim > 1 for weight in module.parameters()
    )


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _forward(module: nn.Module) -> Callable[..., object]:
    return type(without_compile_wrapper(module)).forward


def _kind(module: nn.Module) -> str:
    # By name: a sharded module has a class of its own, named like the original.
    return type(without_compile_wrapper(module)).__name__
