"""The rule for every operator that cannot work on shards: gather, compute, and keep this rank's part.

A result is a plain tensor if one of the rank's own tensors went into it. Otherwise it is equal on all ranks,
and is a replicated `ShardedTensor`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..comm.collectives import Transfer
from ..compat.autograd import current_node
from ..compat.checkpointing import Operator
from ..compat.tensors import base_of, local_of, make_spec, repoint, spec_of
from ..errors import HSDPError
from . import placement
from .operators import Facts, Kind, mapped, tensors_among
from .placement import is_split, part_of, replicated_spec
from .reads import begin_read
from .sharded import REGULAR, LazyView, OwnTensor, ShardedTensor, spec_with

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def is_sharded(tensor: Any) -> bool:
    return type(tensor) in REGULAR and is_split(spec_of(tensor))


def has_shards(tensor: Any) -> bool:
    """Like `is_sharded`, for stock DTensors too, such as those that were read from a file."""
    is_stock = type(tensor) is DTensor and not any(each.is_partial() for each in tensor.placements)
    return (is_stock or type(tensor) in REGULAR) and is_split(spec_of(tensor))


def is_own(tensor: Tensor) -> bool:
    """Whether its values may differ between ranks."""
    return not isinstance(tensor, DTensor) or type(tensor) is OwnTensor


def in_graph(operands: list[Tensor]) -> bool:
    """Whether the operator is a part of a loss, in forward or in backward."""
    builds = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
    return builds or current_node() is not None


def first_sharded(operands: list[Tensor]) -> ShardedTensor:
    return next(tensor for tensor in operands if isinstance(tensor, ShardedTensor))


def replicated(whole: Tensor, source: ShardedTensor, is_own: bool = False) -> ShardedTensor:
    kind = OwnTensor if is_own else ShardedTensor
    return kind.wrap(whole, replicated_spec(spec_of(source), whole), source.origin.derived)


def laid_out_as(
    lead: ShardedTensor, local: Tensor, memory_format: torch.memory_format | None = None
) -> ShardedTensor:
    """A result that is sharded as `lead` is, with the strides that `empty_like` would give the whole."""
    spec = spec_of(lead)
    keeps_order = memory_format in (None, torch.preserve_format)
    if lead.is_contiguous() if keeps_order else memory_format is torch.contiguous_format:
        return ShardedTensor.wrap(local.contiguous(), spec_with(spec, local.dtype), lead.origin.derived)
    outline = torch.empty_strided(lead.shape, lead.stride(), device="meta")
    strides = torch.empty_like(outline, memory_format=memory_format).stride()
    order = sorted(range(lead.dim()), key=lambda dim: -strides[dim])
    dense = torch.empty_permuted(local.shape, order, dtype=local.dtype, device=local.device)
    local = local if local.stride() == dense.stride() else dense.copy_(local)
    spec = make_spec(spec.mesh, spec.placements, spec.shape, local.dtype, strides)
    return ShardedTensor.wrap(local, spec, lead.origin.derived)


def cast_for_product(
    facts: Facts, args: Args, whole: Callable[[Tensor], Tensor]
) -> Callable[[Tensor], Tensor]:
    """Like `whole`, but a weight that is multiplied with an activation is rounded as the model rounds it."""
    if not facts.is_product:
        return whole
    dtypes = {tensor.dtype for tensor in tensors_among(args) if is_own(tensor)}

    def convert(tensor: Tensor) -> Tensor:
        owner = tensor.origin.owner() if isinstance(tensor, ShardedTensor) and not is_own(tensor) else None
        return whole(tensor).to(
            owner.param_dtype if owner and {owner.param_dtype} == dtypes else tensor.dtype
        )

    return convert


class Wholes:
    """The whole values of an operator's operands. Views of one tensor share its memory, as they would."""

    def __init__(
        self, read: list[Tensor], what: str, writes_shards: bool = False, on_any_line: bool = False
    ) -> None:
        self._values: dict[int, Tensor] = {}
        split = [
            *{id(root): root for root in map(_root, read) if is_sharded(root) and not root.is_meta}.values()
        ]
        served = begin_read(split, what, needs_all=writes_shards, on_any_line=on_any_line) if split else None
        #: The other ranks do not run this operator.
        self.is_alone = served is not None
        wholes = served or (placement.gather(local_of(root), spec_of(root)) for root in split)
        for root, whole in zip(split, wholes, strict=True):
            self._values[id(root)] = whole if whole.stride() == root.stride() else _filled(root, whole, None)

    def of(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._values:
            if isinstance(tensor, LazyView):
                whole = tensor.view_of(self.of(tensor.parent))
            elif is_sharded(tensor):  # nothing needs the other ranks' parts
                whole = _filled(tensor, local_of(tensor), spec_of(tensor))
            elif isinstance(tensor, ShardedTensor):
                whole = local_of(tensor).detach()  # an operator may reshape it in place
            else:
                whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            self._values[id(tensor)] = whole
        return self._values[id(tensor)]


def _root(tensor: Any) -> Any:
    while isinstance(tensor, LazyView):
        tensor = tensor.parent
    return tensor


def _filled(tensor: Tensor, values: Tensor, spec: Any) -> Tensor:
    """A plain tensor with the strides of `tensor`: `values` in this rank's part of `spec`, or else in all."""
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    whole = values.new_zeros(span if tensor.numel() else 0).as_strided(tensor.shape, tensor.stride())
    target = whole if spec is None else part_of(whole, spec)
    # An expanded dimension has one place for all its elements.
    once = tuple(slice(None) if step else slice(1) for step in target.stride())
    target[once].copy_(values[once])
    return whole


def on_whole(op: Operator, facts: Facts, args: Args, kwargs: Kwargs) -> Any:
    operands, written = tensors_among([*args, *kwargs.values()]), facts.written(args, kwargs)
    source, mixes = first_sharded(operands), any(map(is_own, operands))
    if (op.namespace == "c10d" or facts.name == "set") and any(is_sharded(_root(each)) for each in operands):
        raise HSDPError(
            f"{op} needs the memory of '{source.origin.name}' or of its gradient, which is sharded. hsdp() "
            "has broadcast the weights and averages the gradients already. To assign values, use copy_()."
        )
    # Where each written element depends on no other element of its tensor, that tensor need not be gathered.
    if facts.kind is Kind.RANDOM:
        read = [tensor for tensor in operands[1:] if not any(tensor is each for each in written)]
        read += [] if written or facts.name.endswith("_like") else operands[:1]
    elif facts.kind in (Kind.ELEMENTWISE, Kind.LISTS, Kind.SCATTER) and written:
        read = operands.copy()
        del read[[tensor is written[0] for tensor in read].index(True)]
    else:
        read = operands
    targets = (
        [each for each in written if isinstance(each, ShardedTensor) and not is_own(each)] if mixes else []
    )
    if not in_graph(operands):  # there, a shard takes its part of a plain tensor, and a scalar is shared
        takes_data = any(is_own(each) and each.dim() for each in operands)
        targets = [
            each for each in targets if takes_data and not (is_sharded(_root(each)) or each.origin.is_param)
        ]
    becomes_own = targets
    writes_shards = any(has_shards(_root(tensor)) for tensor in written if not is_own(tensor))
    wholes = Wholes(read + becomes_own, f"'{facts.name}'", writes_shards and not becomes_own)
    if mixes and torch.is_grad_enabled():
        for tensor in operands:
            _average_gradient_early(tensor)
    convert = wholes.of if written else cast_for_product(facts, args, wholes.of)
    result = op(*mapped(convert, args), **mapped(convert, kwargs))
    matches = facts.is_random and not mixes and not wholes.is_alone
    for tensor in written:
        if isinstance(tensor, ShardedTensor):
            _write_back(tensor, wholes, any(tensor is each for each in becomes_own), matches)
        elif isinstance(tensor, DTensor):
            local_of(tensor).copy_(part_of(wholes.of(tensor), spec_of(tensor)))
    originals = {id(wholes.of(tensor)): tensor for tensor in written}

    def wrap(output: Tensor) -> Tensor:
        if id(output) in originals or mixes:
            return originals.get(id(output), output)
        if facts.kind is Kind.RANDOM and is_sharded(source) and output.shape == source.shape:
            part = part_of(output, spec_of(source)).clone()
            tensor = laid_out_as(source, part, torch.contiguous_format if output.is_contiguous() else None)
        else:
            tensor = replicated(output, source, wholes.is_alone and in_graph(operands))
        if matches:
            _match_replicas(tensor)
        return tensor

    return mapped(wrap, result)


def _write_back(tensor: ShardedTensor, wholes: Wholes, becomes_own: bool, matches: bool) -> None:
    root, whole = _root(tensor), wholes.of(tensor)
    is_reshaped = whole.shape != tensor.shape or (not is_sharded(root) and whole.stride() != tensor.stride())
    if is_reshaped or becomes_own:
        base = base_of(tensor)
        is_view_of_shards = root is not tensor or (base is not None and is_sharded(base))
        if tensor.origin.is_param or is_view_of_shards:
            raise HSDPError(
                f"An in-place operator would give '{tensor.origin.name}', or a view of a tensor computed "
                "from it, another shape or other values on each rank. Work on a full_tensor() instead."
            )
        repoint(tensor, whole, replicated_spec(spec_of(tensor), whole))
        for each in (tensor, base) if becomes_own else ():
            if each is not None:
                each.__class__ = OwnTensor
    elif is_sharded(root):
        local_of(root).copy_(part_of(wholes.of(root), spec_of(root)))
    if root.shard_number is not None:
        root.shard_number = None
    if matches:
        _match_replicas(root)


def _match_replicas(tensor: ShardedTensor) -> None:
    """Ranks may have different seeds, and replicas must not drift apart."""
    spec = spec_of(tensor)
    has_replicas = any(
        each.is_replicate() and n > 1 for each, n in zip(spec.placements, spec.mesh.shape, strict=True)
    )
    if has_replicas and not tensor.is_meta:
        begin_read([tensor], "A random operator", needs_all=True, on_any_line=True)
        placement.match_replicas(local_of(tensor), spec)


def _average_gradient_early(tensor: Tensor) -> None:
    """A penalty on the weights meets a rank's own loss as one number. Averaging its gradient right there
    keeps the rest of its backward sharded, where each rank would else hold whole gradients of all weights.
    """
    if type(tensor) is ShardedTensor and tensor.grad_fn is not None and tensor.dim() == 0:
        origin, spec = tensor.origin.derived, spec_of(tensor)
        topology = origin.topology

        def average(grad: Tensor | None) -> Tensor | None:
            if grad is None or not is_own(grad) or grad.requires_grad or not topology.can_reduce(grad.dtype):
                return None
            topology.channel.meet(f"finding the gradient of a loss term on '{origin.name}'")
            total = grad.to(topology.device, copy=True).div_(topology.size).view(1)
            for ranks in (topology.shard, topology.replicate):
                ranks.all_reduce(Transfer(), total).wait(f"the gradient of a loss term on '{origin.name}'")
            return ShardedTensor.wrap(total.to(grad.device).view(()), spec, origin)

        # Inside `join()`, ranks may not all get here.
        if origin.peers.turns.finishes_gradients:
            tensor.register_hook(average)
