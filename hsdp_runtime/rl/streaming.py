"""`stream_weights`: whole weights for an inference engine, a unit at a time."""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from ..compat.modules import without_compile_wrapper
from ..errors import HSDPError
from ..huggingface.adapters import base_of, is_peft_model
from ..huggingface.precision import kept_in_fp32
from ..huggingface.saved_names import SavingStep, saving_steps
from ..model import EXPERTS_REMEDY, ShardedParam, find_sharded
from ..model.moving import WeightStream, accelerator_of, deferred_in, weight_stream
from ..options import FLOATS
from .dequantising import dequantised, is_quantised
from .sources import Source, adapter_sources, merged_sources

_ACTION = "stream_weights()"


def stream_weights(
    model: nn.Module, dtype: torch.dtype | None = None, adapters: str = "merged"
) -> Generator[tuple[str, Tensor], None, None]:
    """Each whole weight on the device, under the name and in the shape that `save_pretrained` would write.

    Call it on every rank. Any rank may leave the loop early. A tensor keeps its unit's buffer alive, so copy
    those that you keep.

    Args:
        dtype: floating-point weights are cast to it before they travel. None keeps their own.
        adapters: "merged" gives the base model's weights with the active adapters added, and "only" gives
            what an adapter's file holds. The model does not change.
    """
    device = accelerator_of(model, _ACTION).device
    if dtype is not None and dtype not in FLOATS:
        raise HSDPError(f"dtype must be None or one of {', '.join(map(str, FLOATS))}, not {dtype!r}.")
    if adapters not in ("merged", "only"):
        raise HSDPError(f'adapters must be "merged" or "only", not {adapters!r}.')
    with torch.inference_mode(False):
        for deferred in deferred_in(model):
            deferred.start()
    plan = _Plan(without_compile_wrapper(model), dtype, adapters == "merged", device)
    items = _stream(plan, weight_stream(model, map(plan.to_gather, plan.batches), _ACTION))
    next(items)  # from here on it serves the other ranks when it is closed, even if it was never read
    return items


def _stream(plan: "_Plan", gathers: WeightStream) -> Generator[Any, None, None]:
    with closing(gathers):
        try:
            yield
            for index, batch in enumerate(plan.batches):
                items = plan.items(batch, gathers.take())
                # The consumer holds the last tensor of the batch before until it has the first of this one.
                # Starting the next batch only then keeps a third buffer from being alive.
                if index == 0:
                    gathers.prefetch()
                for item in items:
                    yield item
                    gathers.prefetch()
        except GeneratorExit:
            gathers.serve_the_rest()
            raise


class _Plan:
    """Saved tensors are made by steps from the entries of a state, and those from the model's tensors."""

    def __init__(self, model: Any, dtype: torch.dtype | None, merges: bool, device: torch.device) -> None:
        if merges and is_peft_model(model) and model.active_peft_config.is_prompt_learning:
            raise HSDPError('A learnt prompt cannot be merged into weights. Pass adapters="only".')
        base = without_compile_wrapper(base_of(model))
        self._dtype, self._device, self._kept = dtype, device, kept_in_fp32(model, dtype)
        self._sources = merged_sources(base) if merges else adapter_sources(model)
        # The outlines of tied entries are one object, unless an adapter makes them differ.
        outlines: dict[object, Tensor] = {}
        state = {
            key: outlines.setdefault(key if each.merge or not merges else id(each.like), each.outline())
            for key, each in self._sources.items()
        }
        #: Adapters are not among these, so they are merged in their own precision.
        self._saved = {each.like for each in self._sources.values()}
        batches: dict[object, list[SavingStep]] = {}
        unit = None
        for step in saving_steps(base if merges else nn.Module(), state):
            if sharded := find_sharded(self._sources[step.sources[0]].like):
                unit = sharded.scheduler
            batches.setdefault(unit, []).append(step)
        self.batches = list(batches.values())

    def _dtype_of(self, tensor: Tensor) -> torch.dtype | None:
        """What it is cast to, if anything."""
        is_float = is_quantised(tensor) or (tensor.is_floating_point() and tensor.itemsize > 1)
        return self._dtype if is_float and tensor in self._saved and id(tensor) not in self._kept else None

    def _sources_in(self, batch: list[SavingStep]) -> list[Source]:
        sources = (self._sources[key] for step in batch for key in step.sources)
        return list({each.merge or id(each): each for each in sources}.values())

    def to_gather(self, batch: list[SavingStep]) -> dict[ShardedParam, torch.dtype]:
        dtypes = {}
        for tensor in (tensor for source in self._sources_in(batch) for tensor in source.inputs):
            if (param := find_sharded(tensor)) is None:
                continue
            if param.wider_topology is not None:
                raise HSDPError(
                    f"'{param.name}' is sharded over only some of the model's ranks, so {_ACTION} cannot "
                    f"tell how it relates to the others'. {EXPERTS_REMEDY}"
                )
            wanted = self._dtype_of(tensor) or param.dtype
            is_cast_first = wanted.itemsize <= param.dtype.itemsize and not is_quantised(tensor)
            dtypes[param] = wanted if is_cast_first else param.dtype
        return dtypes

    def items(self, batch: list[SavingStep], gathered: dict[ShardedParam, Tensor]) -> Iterator[Any]:
        uses = Counter(tensor for source in self._sources_in(batch) for tensor in source.inputs)
        merged: dict[str, Tensor] = {}

        def whole(tensor: Tensor, is_overwritten: bool) -> Tensor:
            if param := find_sharded(tensor):
                value, is_shared = gathered[param], is_overwritten and uses[tensor] > 1
            else:
                value, is_shared = tensor.detach(), True
                value = value.full_tensor() if isinstance(value, DTensor) else value
                value = value.to(self._device)
            if is_quantised(tensor):
                value, is_shared = dequantised(tensor, value), False
            return value.to(self._dtype_of(tensor) or value.dtype, copy=is_shared)

        @torch.no_grad()
        def entry(key: str) -> Tensor:
            source = self._sources[key]
            if source.merge is None:
                return whole(source.like, False)
            if key not in merged:
                merged.update(source.merge({tensor: whole(tensor, True) for tensor in source.inputs}))
            value = merged.pop(key)
            return value.to(self._dtype_of(source.like) or value.dtype)

        for step in batch:
            made = {key: entry(key) for key in step.sources}
            with _KeepViews():
                made = step.run(made)
            for name in list(made):
                tensor = made.pop(name).contiguous()
                # The consumer holds the last one while the next batch arrives, and a view holds its buffer.
                is_last = step is batch[-1] and not made
                is_small = 4 * tensor.nbytes <= tensor.untyped_storage().nbytes()
                yield name, tensor.clone() if is_last and is_small else tensor


class _KeepViews(TorchFunctionMode):
    """transformers copies all experts of a layer to split them. As views, they take no memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous:
            return args[0]
        if func is Tensor.view and not args[0].is_contiguous():
            args = args[0].contiguous(), *args[1:]
        return func(*args, **kwargs or {})
