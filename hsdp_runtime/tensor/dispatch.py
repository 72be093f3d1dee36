"""Runs ATen's operators on `ShardedTensor`s, with the result that they would give on whole tensors.

Element-wise operators, views along the cut and reductions to one number work on the local tensors. All else
follows the one rule in whole.py.
"""

import math
from collections.abc import Callable
from functools import partial
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.distributed import ReduceOp
from torch.distributed.tensor import DTensor, Partial

from ..comm.collectives import Communicator, Transfer
from ..comm.mesh import current_device
from ..compat.autograd import in_users_function
from ..compat.checkpointing import Operator
from ..compat.tensors import local_of, make_dtensor, make_spec, spec_of
from . import placement
from .functions import as_plain, on_plain
from .operators import Facts, Kind, facts_of, mapped, tensors_among
from .origin import Role
from .placement import are_alike, cuts_of, is_split, part_of, replicated_spec
from .reads import begin_read
from .recipe import recipe_for
from .sharded import REGULAR, LazyView, ShardedTensor, check_owner, spec_with
from .traced import trace
from .whole import (
    Args,
    Kwargs,
    Wholes,
    first_sharded,
    has_shards,
    in_graph,
    is_own,
    is_sharded,
    laid_out_as,
    on_whole,
    replicated,
)

aten = torch.ops.aten
_OPERAND = torch.empty(0, device="meta")


@torch.compiler.disable
def run(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    facts = facts_of(op)
    ours: list[Any] = [tensor for tensor in tensors_among(args) if type(tensor) in REGULAR]
    if ours and type(local_of(ours[0])) is not Tensor:
        return trace(op, facts, args, kwargs)
    in_function = in_users_function()
    if torch.is_grad_enabled() or in_function:
        for tensor in ours:
            tensor.expect_gradient()
    if written := [each.origin for each in facts.written(args, kwargs) if isinstance(each, ShardedTensor)]:
        first = min(written, key=attrgetter("role"))
        first.before_write()
        for origin in written:
            origin.note_write()
    # A view stays sharded, since a write to it must reach the shard.
    elif in_function and facts.kind not in (Kind.VIEW, Kind.COMPOSITE):
        return on_plain(op, facts, args, kwargs)
    return _RULES[facts.kind](op, facts, args, kwargs)


@torch.compiler.disable
def read(tensor: ShardedTensor, what: str, on_any_line: bool = False) -> Tensor:
    if in_users_function() and not on_any_line:
        return as_plain(tensor)
    return Wholes([tensor], what, on_any_line=on_any_line).of(tensor)


def _elementwise(op: Operator, facts: Facts, args: Args, kwargs: Kwargs) -> Any:
    operands, written = tensors_among([*args, *kwargs.values()]), facts.written(args, kwargs)
    lead: Any = written[0] if written else next(filter(is_sharded, operands), None)
    if not has_shards(lead):
        return on_whole(op, facts, args, kwargs)
    spec = spec_of(lead)
    others = [each for each in operands if not (type(each) in REGULAR and are_alike(spec_of(each), spec))]
    convert: Callable[[Tensor], Tensor] = local_of
    if others:
        own = [tensor for tensor in others if is_own(tensor)]
        # Outside a loss, a plain scalar is a step size or the like, and equal on all ranks.
        mixes = own and (in_graph(operands) or not (written or all(tensor.dim() == 0 for tensor in own)))
        if mixes or torch.broadcast_shapes(*(tensor.shape for tensor in operands)) != lead.shape:
            return on_whole(op, facts, args, kwargs)
        wholes = Wholes(others, f"'{facts.name}'", writes_shards=True)

        def convert(tensor: Tensor) -> Tensor:
            if type(tensor) in (*REGULAR, DTensor) and are_alike(spec_of(tensor), spec):
                check_owner(tensor, first_sharded(operands))
                return local_of(tensor)
            whole = wholes.of(tensor)
            return part_of(whole.expand(lead.shape), spec) if whole.dim() else whole

    result = op(*mapped(convert, args), **mapped(convert, kwargs))
    if not written:
        result = mapped(partial(laid_out_as, lead, memory_format=kwargs.get("memory_format")), result)
        if not others and isinstance(result, ShardedTensor):
            _note_recipe(result, op, facts, args, kwargs, operands)
        return result
    return result if result is None else lead if len(written) == 1 else tuple(written)


def _note_recipe(
    result: ShardedTensor, op: Operator, facts: Facts, args: Args, kwargs: Kwargs, operands: list[Tensor]
) -> None:
    if operands[0].origin.role is Role.DERIVED and operands[0].recipe is None:  # type: ignore[attr-defined]
        return  # an optimizer's state, most often
    outline = mapped(lambda _: _OPERAND, (args, kwargs))  # a recipe must keep no tensor alive

    def compute(*wholes: Tensor) -> Tensor:
        remaining = iter(wholes)
        args, kwargs = mapped(lambda _: next(remaining), outline)
        return op(*args, **kwargs)

    result.recipe = recipe_for(result.origin, facts.name, compute, operands)


def _on_lists(op: Operator, facts: Facts, args: Args, kwargs: Kwargs) -> Any:
    named = facts.bind(args, kwargs)
    if isinstance(named.get("scalars"), Tensor):
        return op.overloadpacket.ScalarList(*args[:-1], args[-1].tolist())
    leads = next(value for value in args if isinstance(value, list))
    if named.get("found_inf") is not None:
        _wait_for_scaler(tensors_among(args))
    local_args = _local_lists(args, leads)
    if local_args is not None and not any(isinstance(value, DTensor) for value in kwargs.values()):
        result = op(*local_args, **kwargs)
        results = result and [*map(laid_out_as, leads, result)]
    else:
        results = []
        for at in range(len(leads)):
            one = tuple(value[at : at + 1] if isinstance(value, list) else value for value in args)
            is_ours = any(isinstance(each, ShardedTensor) for each in tensors_among([*one, *kwargs.values()]))
            results += (_elementwise(op, facts, one, kwargs) if is_ours else op(*one, **kwargs)) or ()
    written: list[Any] = [each for each in facts.written(args, kwargs) if isinstance(each, ShardedTensor)]
    increment_version(written)  # autograd counts no writes to lists of tensor subclasses
    return None if facts.writes else results


def _local_lists(args: Args, leads: list[Tensor]) -> list[Any] | None:
    """The arguments for one call on local tensors, if all lists are laid out alike or hold plain scalars."""
    if not {*map(type, leads)} <= REGULAR:
        return None
    specs, converted = [*map(spec_of, leads)], []
    for value in args:
        tensors = [value] if isinstance(value, Tensor) else value if isinstance(value, list) else []
        kinds = {*map(type, tensors)}
        if kinds and kinds <= REGULAR and isinstance(value, list):
            theirs = [*map(spec_of, value)]
            if not (all(map(is_, theirs, specs)) or all(map(are_alike, theirs, specs))):
                return None
            value = [*map(local_of, value)]
        elif kinds and kinds <= REGULAR and value.dim() == 0:
            value = local_of(value)
        elif any(issubclass(kind, Tensor) for kind in kinds) and (
            kinds != {Tensor} or any(map(Tensor.dim, tensors)) or in_graph(leads)
        ):
            return None
        converted.append(value)
    return converted


def _unscale(op: Operator, facts: Facts, args: Args, kwargs: Kwargs) -> None:
    """An overflow in any rank's shard must make every rank skip the step."""
    grads, overflowed, *rest = args
    _wait_for_scaler(grads)
    op([local_of(grad) if isinstance(grad, DTensor) else grad for grad in grads], overflowed, *rest)
    meshes = {id(grad.device_mesh): grad.device_mesh for grad in grads if isinstance(grad, DTensor)}
    groups = {group: mesh.device_type for mesh in meshes.values() for group in mesh.get_all_groups()}
    for group, device_type in groups.items():
        message = overflowed.to(current_device(device_type), copy=True).view(1)
        Communicator(group).all_reduce(Transfer(), message, ReduceOp.MAX).wait("the overflow flag")
        overflowed.copy_(message.view_as(overflowed))


def _wait_for_scaler(tensors: list[Tensor]) -> None:
    """`GradScaler` sends its scale and flag to offloaded gradients without waiting for the copies."""
    accelerator = first_sharded(tensors).origin.topology.accelerator
    if accelerator.asynchronous and tensors[0].is_cpu:
        accelerator.record().synchronize()


def _reduction(op: Operator, facts: Facts, args: Args, kwargs: Kwargs) -> Any:
    named, tensor = facts.bind(args, kwargs), args[0]
    if isinstance(tensor, list):  # one collective serves all the norms of tensors that are cut alike
        batches: dict[object, list[int]] = {}
        for at, each in enumerate(tensor):
            key: object = _is_reducible(each, named) and (
                id(each.device_mesh),
                each.placements,
                each.dtype,
                each.device,
            )
            batches.setdefault(key, []).append(at)
        norm = partial(torch.linalg.vector_norm, ord=named.get("ord", 2), dtype=named.get("dtype"))
        results: dict[int, Tensor] = {}
        for key, batch in batches.items():
            some = [tensor[at] for at in batch]
            results |= zip(batch, _reduce(some, facts.name, named) if key else map(norm, some), strict=True)
        return [results[at] for at in range(len(tensor))]
    dims = named.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(tensor.dim())
    reduced = {dim % tensor.dim() for dim in dims} if tensor.dim() else set()
    is_simple = is_sharded(tensor) and len(tensors_among([*args, *kwargs.values()])) == 1
    if (
        is_simple
        and len(reduced) == tensor.dim()
        and _is_reducible(tensor, named)
        and not _has_indices(facts, named)
    ):
        is_at_home = tensor.device.type == spec_of(tensor).mesh.device_type
        if facts.name == "sum" and tensor.origin.acts_as_stock and is_at_home and not tensor.requires_grad:
            return _partial_sum(tensor, op(local_of(tensor), *args[1:], **kwargs))
        return _reduce([tensor], facts.name, named)[0]
    if is_simple and reduced.isdisjoint(cut.dim for cut in cuts_of(spec_of(tensor))):
        keeps = named.get("keepdim", False)
        local = op(local_of(tensor), *args[1:], **kwargs)
        result = mapped(partial(_without_dims, tensor, reduced, keeps), local)
        if isinstance(result, ShardedTensor):
            _note_recipe(result, op, facts, args, kwargs, [tensor])
        return result
    return on_whole(op, facts, args, kwargs)


def _partial_sum(tensor: ShardedTensor, own: Tensor) -> Tensor:
    """A stock DTensor, whose `item()` stays this rank's share also after the program has added others."""
    spec = spec_of(tensor)
    placements = [each if each.is_replicate() else Partial() for each in spec.placements]
    return make_dtensor(own, make_spec(spec.mesh, placements, own.shape, own.dtype))


def _has_indices(facts: Facts, named: Kwargs) -> bool:
    return facts.name in ("max", "min") and "dim" in named


def _without_dims(tensor: ShardedTensor, reduced: set[int], keeps: bool, local: Tensor) -> ShardedTensor:
    """The result of a reduction along dimensions that are not cut. It is still sharded."""
    spec, kept = spec_of(tensor), [dim for dim in range(tensor.dim()) if keeps or dim not in reduced]
    shape = torch.Size(1 if dim in reduced else tensor.shape[dim] for dim in kept)
    placements = placement.moved(spec, kept.index)
    return ShardedTensor.wrap(
        local.contiguous(), make_spec(spec.mesh, placements, shape, local.dtype), tensor.origin.derived
    )


def _is_reducible(tensor: Tensor, named: Kwargs) -> bool:
    is_usual = named.get("ord", 2) > 0 and not named.get("keepdim")
    return is_sharded(tensor) and is_usual and tensor.numel() > 0 and not tensor.is_meta


def _reduce(tensors: list[ShardedTensor], name: str, named: Kwargs) -> list[Tensor]:
    """Reduce each shard to one number, and then the numbers of all ranks."""
    first, order = tensors[0], named.get("ord", 2)
    dtype, spec = named.get("dtype") or first.dtype, spec_of(first)
    # Rounding each rank's number to half precision would lose more than the whole tensor's reduction does.
    is_half = (
        dtype.is_floating_point
        and dtype.itemsize == 2
        and name in ("sum", "mean", "linalg_vector_norm", "_foreach_norm")
    )
    options = {"dtype": torch.float32} if is_half else {"dtype": dtype} if named.get("dtype") else {}
    reduce: Callable[..., Tensor] = partial(torch.linalg.vector_norm, ord=order)
    if "norm" not in name:
        reduce = getattr(torch, {"mean": "sum", "max": "amax", "min": "amin"}.get(name, name))
    parts = [
        local_of(each) if local_of(each).numel() else _identity(name, local_of(each)) for each in tensors
    ]
    is_list = name == "_foreach_norm"
    numbers = torch.stack(
        aten._foreach_norm(parts, order, **options) if is_list else [reduce(parts[0], **options)]
    )

    def finished(values: Tensor, count: int) -> Tensor:
        values = values / count if name == "mean" else values
        return values.to(dtype) if is_half or (named.get("dtype") and "norm" not in name) else values

    own, served = finished(numbers, parts[0].numel()), begin_read(tensors, f"'{name}'")
    if served is None:
        for cut in cuts_of(spec):
            numbers = reduce(placement.stack_over(cut.axis, numbers, spec), dim=0)
    else:
        numbers = torch.stack([reduce(whole, **options) for whole in served])
    is_alone = served is not None and in_graph([*tensors])
    totals = finished(numbers, first.numel()).unbind()
    results = [replicated(*each, is_alone) for each in zip(totals, tensors, strict=True)]
    is_uneven = any(first.shape[cut.dim] % spec.mesh.size(cut.axis) for cut in cuts_of(spec))
    if name == "mean" and is_uneven and first.origin.acts_as_stock:  # a stock DTensor gathers for this
        return list(results)
    for result, number in zip(results, own.unbind(), strict=True):
        result.shard_number = number
    return list(results)


def _identity(name: str, empty: Tensor) -> Tensor:
    """What stands for an empty shard: one element that changes no result."""
    if empty.is_floating_point() or empty.is_complex() or empty.dtype is torch.bool:
        low, high = (0, 1) if empty.dtype is torch.bool else (-math.inf, math.inf)
    else:
        low, high = torch.iinfo(empty.dtype).min, torch.iinfo(empty.dtype).max
    return empty.new_full((1,), {"max": low, "amax": low, "min": high, "amin": high, "all": 1}.get(name, 0))


def _view(op: Operator, facts: Facts, args: Args, kwargs: Kwargs) -> Any:
    parent, *rest = args
    if torch.is_inference_mode_enabled() and not parent.is_inference():
        with torch.inference_mode(False), torch.no_grad():  # a view of a normal tensor is a normal tensor
            return _view(op, facts, args, kwargs)
    if type(parent) in REGULAR and facts.name in ("detach", "alias"):
        return ShardedTensor.wrap(local_of(parent), spec_of(parent), parent.origin, parent.recipe)
    if facts.name in ("_conj", "_neg_view"):  # a wrapper cannot carry their lazy bits
        return torch.conj_physical(parent) if facts.name == "_conj" else -parent
    local, spec, origin = local_of(parent), spec_of(parent), parent.origin
    if type(parent) is not LazyView and not is_split(spec):
        wrap = (ShardedTensor if type(parent) in REGULAR else type(parent)).wrap
        return mapped(
            lambda view: wrap(view, replicated_spec(spec, view), origin), op(local, *rest, **kwargs)
        )

    def take(index: int | None, whole: Tensor) -> Tensor:
        views = op(whole, *rest, **kwargs)
        return views if index is None else views[index]

    def make(index: int | None, view: Tensor) -> ShardedTensor:
        found = placement.local_view(local, spec, view)
        if found is not None:
            recipe = recipe_for(origin, facts.name, partial(take, index), [parent])
            return ShardedTensor.wrap(*found, origin, recipe)
        lazy = LazyView.wrap(local.new_empty(0, dtype=view.dtype), replicated_spec(spec, view), origin)
        lazy.parent, lazy.view_of = parent, partial(take, index)
        return lazy

    views = take(None, torch.empty_strided(parent.shape, parent.stride(), dtype=parent.dtype, device="meta"))
    return make(None, views) if isinstance(views, Tensor) else [make(*each) for each in enumerate(views)]


def _factory(op: Operator, facts: Facts, args: Args, kwargs: Kwargs) -> Tensor:
    source, size, *rest = args
    if is_sharded(source) and source.shape == torch.Size(size):
        local = local_of(source)
        if facts.name != "new_empty_strided":
            return laid_out_as(source, op(local, local.shape, *rest, **kwargs), torch.contiguous_format)
        if tuple(rest[0]) == spec_with(spec_of(source), source.dtype).stride:
            return laid_out_as(source, aten.new_empty(local, local.shape, **kwargs), torch.contiguous_format)
    made = op(local_of(source), size, *rest, **kwargs)
    return made if is_own(source) else replicated(made, source)


def _composite(op: Operator, facts: Facts, args: Args, kwargs: Kwargs) -> Any:
    return op.decompose(*args, **kwargs)


_RULES: dict[Kind, Callable[[Operator, Facts, Args, Kwargs], Any]] = dict.fromkeys(Kind, on_whole) | {
    Kind.COMPOSITE: _composite,
    Kind.VIEW: _view,
    Kind.FACTORY: _factory,
    Kind.ELEMENTWISE: _elementwise,
    Kind.LISTS: _on_lists,
    Kind.REDUCTION: _reduction,
    Kind.UNSCALE: _unscale,
}
ShardedTensor.run, ShardedTensor.read = staticmethod(run), staticmethod(read)
