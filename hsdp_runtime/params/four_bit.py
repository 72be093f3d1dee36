"""bitsandbytes' 4-bit weights. Their packed bytes are sharded, and every rank keeps the scales."""

import copy
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..comm.mesh import Topology
from ..compat.accelerate import refuse_dequantising
from ..compat.subclasses import plain_functions
from ..compat.tensors import get_data
from ..errors import HSDPError
from ..tensor.operators import mapped
from ..tensor.sharded import with_parameter_class
from .encoding import Encoding
from .param import LINK, find_sharded
from .unsharded import UnshardedParameter

# Room for the settings that bitsandbytes keeps as JSON, whose length differs between ranks.
_SETTINGS_BYTES = 1024
_NESTED_BLOCK = 256
_VIEWS = frozenset({"view", "t"})


def is_four_bit(tensor: Tensor) -> bool:
    library = sys.modules.get("bitsandbytes.nn.modules")
    return library is not None and isinstance(tensor, library.Params4bit)


def _functions() -> Any:
    return sys.modules["bitsandbytes.functional"]


class FourBit(Encoding):
    is_packed = True
    #: bitsandbytes' `QuantState`, which the module shares. `store` makes it, and it is then updated in place.
    state: Any
    #: Inside `unsharded()`, the scales that fit the shards' bytes.
    snapshot: "Scales | None" = None

    def __init__(self, original: Any) -> None:
        names = ("blocksize", "compress_statistics", "quant_type", "quant_storage")
        self._settings = {name: getattr(original, name) for name in names}
        self._is_quantised = original.quant_state is not None
        self._shape = torch.Size(original.quant_state.shape if self._is_quantised else original.shape)

    def outline(self, original: Tensor) -> Tensor:
        if self._is_quantised:
            return original.data
        dtype = self._settings["quant_storage"]
        return torch.empty((self._shape.numel() + 1) // (2 * dtype.itemsize), 1, dtype=dtype, device="meta")

    def store(self, original: Any, topology: Topology, has_values: bool) -> Tensor:
        """A weight that is not quantised yet is quantised here, as it would be on its way to the device."""
        self._device, packed = topology.device, self.outline(original)
        if original.is_meta:
            self.state = self._blank_state()
        elif self._is_quantised:
            self.state = copy.deepcopy(original.quant_state)
            self.state.to(self._device)
        else:
            packed, self.state = self._quantised(original.data)
        if has_values:  # the bytes will be the first rank's, so the scales must be too
            state = {key: self._sendable(key, value) for key, value in self.extra_state().items()}
            for value in state.values():
                topology.broadcast(value, "the scales of a 4-bit weight")
            self.load_extra_state(state)
        return packed

    def _sendable(self, key: str, value: Tensor) -> Tensor:
        if key.startswith("quant_state"):
            value = torch.nn.functional.pad(value, (0, _SETTINGS_BYTES - len(value)), value=ord(" "))
        return value.to(self._device).contiguous()

    def _quantised(self, weight: Tensor) -> tuple[Tensor, Any]:
        return _functions().quantize_4bit(weight.detach().to(self._device).contiguous(), **self._settings)

    def _blank_state(self) -> Any:
        """That of one block, with room for the scales of all."""
        size = self._settings["blocksize"]
        state, blocks = self._quantised(torch.ones(1, size, device="cpu"))[1], -(-self._shape.numel() // size)
        state.shape, state.absmax = self._shape, state.absmax.new_zeros(blocks)
        if state.nested:
            state.state2.absmax = state.state2.absmax.new_zeros(-(-blocks // _NESTED_BLOCK))
        return state

    def attributes(self, original: Tensor) -> dict[str, Any]:
        return original.__dict__ | {"quant_state": self.state, "bnb_quantized": True, "module": None}

    def adopt(self, module: Any) -> None:
        module.quant_state = self.state
        module.__class__ = _layer_class(module.__class__)
        # After `fully_shard` it is a stock DTensor, and this runs again when the runtime takes it over.
        if sharded := find_sharded(module.weight):
            sharded.own_class, sharded.param.__class__ = _Shard, with_parameter_class(_Shard)
        # On some CPUs, evaluation would repack the weight in place, into another shape.
        module.support_avx512bf16_for_cpu = False
        # transformers replaces GPT-2's layers too, whose checkpoints hold the weight the other way round.
        self.is_transposed = getattr(getattr(module, "source_cls", None), "__name__", None) == "Conv1D"

    def show(self, weight: Tensor) -> Tensor:
        weight.__class__ = Params4bit
        return weight

    def can_quantise(self, value: Tensor) -> bool:
        shape = self._shape[::-1] if self.is_transposed else self._shape
        return value.shape == shape and value.is_floating_point() and value.itemsize > 1

    def quantise(self, value: Tensor) -> Tensor:
        packed, state = self._quantised(value.T if self.is_transposed else value)
        vars(self.state).update(vars(state))
        return packed

    def extra_state(self) -> dict[str, Tensor]:
        return self.state.as_dict(packed=True)

    def load_extra_state(self, state: Mapping[str, Tensor]) -> None:
        values = {key: value.clone() for key, value in (self.extra_state() | dict(state)).items()}
        vars(self.state).update(vars(_functions().QuantState.from_dict(values, self._device)))


class Scales:
    """A snapshot of a weight's scales. They must go back if `unsharded()` drops the bytes that fit them."""

    def __init__(self, encoding: FourBit) -> None:
        self._encoding, encoding.snapshot = encoding, self
        self._kept: dict[str, Any] = {}

    def before_edit(self) -> None:
        self._kept = self._kept or dict(vars(self._encoding.state))

    def has_changed(self) -> bool:
        return bool(self._kept)

    def keep(self) -> None:
        self._kept = {}

    def restore(self) -> None:
        vars(self._encoding.state).update(self._kept)
        self._encoding.snapshot = None


class _Shard(torch.nn.Parameter):
    """The parameter between calls. It too has bitsandbytes' name, so PEFT can read it to merge an adapter."""

    @property
    def quant_state(self) -> Any:
        if not torch.compiler.is_compiling():
            refuse_dequantising(self.__dict__[LINK].name)
        return self.__dict__["quant_state"]

    @quant_state.setter
    def quant_state(self, state: Any) -> None:
        self.__dict__["quant_state"] = state


_Shard.__name__ = "Params4bit"


@cache
def _layer_class(base: Any) -> Any:
    """To merge an adapter, PEFT assigns the layer a new weight. This subclass copies that into the shard."""

    def register_parameter(layer: Any, name: str, value: Any) -> None:
        if name == "weight" and is_four_bit(value) and value.quant_state is not None:
            _assign(layer.weight, value)
        else:
            base.register_parameter(layer, name, value)

    members = {"register_parameter": register_parameter, "__module__": base.__module__}
    return base if "register_parameter" in vars(base) else type(base.__name__, (base,), members)


@torch.no_grad()
def _assign(weight: Tensor, value: Any) -> None:
    sharded = weight.__dict__[LINK].follow()
    packed, scales = value.data.to(sharded.topology.device), value.quant_state.as_dict(packed=True)
    own = sharded.shape, sharded.dtype, sharded.encoding.extra_state().keys()
    if (packed.shape, packed.dtype, scales.keys()) != own:
        raise HSDPError(
            f"'{sharded.name}' takes only a weight of its own shape and quantisation. "
            "Replace it before hsdp()."
        )
    if (snapshot := sharded.encoding.snapshot) is not None:  # an edit like any other in `unsharded()`
        snapshot.before_edit()
        weight.data.copy_(packed)
    else:
        sharded.param.copy_(packed)
        if weight is not sharded.param:  # in a forward, whose bytes must fit the new scales too
            get_data(weight).copy_(packed)
    sharded.encoding.load_extra_state(scales)
    # PEFT has edited the old weight's attributes, to make the new one from them.
    sharded.attributes.update(bnb_quantized=True)
    sharded.attributes.pop("requires_grad", None)


class Params4bit(UnshardedParameter):
    """The unsharded weight. It has the name of bitsandbytes' class, by which PEFT knows to dequantise it.

    bitsandbytes keeps a view of it for backward, but not through `save_for_backward`. A real view would keep
    every unit unsharded until then, so its views are `_DeferredView`s.
    """

    quant_state = _Shard.quant_state

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with plain_functions():
            result = func(*mapped(_resolved, args), **mapped(_resolved, kwargs or {}))
            source: Any = args[0] if getattr(func, "__name__", None) in _VIEWS else None
            if type(source) not in (Params4bit, _DeferredView) or result.dtype is not source.dtype:
                return result
            return result if torch.compiler.is_compiling() else _DeferredView.of(result, source)


class _DeferredView(Tensor):
    """It has no data. Each use finds its place in the unit's buffer, which is gathered again if need be."""

    place: tuple[Any, torch.Size, tuple[int, ...], Any]

    __torch_function__ = vars(Params4bit)["__torch_function__"]

    @staticmethod
    def of(view: Tensor, source: Any) -> Tensor:
        deferred = torch.empty(0, dtype=view.dtype, device="cpu").as_subclass(_DeferredView)
        param = source.place[0] if type(source) is _DeferredView else source.sharded
        deferred.place = param, view.shape, view.stride(), view.storage_offset()
        return deferred


def _resolved(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, _DeferredView):
        return tensor
    param, *geometry = tensor.place
    return param.scheduler().unsharded_buffer(param).as_strided(*geometry)
