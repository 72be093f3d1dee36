"""What one call of `fully_shard` has asked for."""

from dataclasses import dataclass, field
from typing import Any
from weakref import ref

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from ...config import Config
from ...model import ShardedParam
from ...model.policy import Cutting, UnitControl, move_to_host

#: A module's attributes: the request that names it, and how each of its own parameters was cut.
REQUEST, CUTTINGS = "_hsdp_request", "_hsdp_cuttings"


@dataclass(eq=False)
class Request:
    """Its modules own it. It refers to them weakly, so that dropping a model frees it at once."""

    members: list[ref[nn.Module]]
    mesh: DeviceMesh
    precision: MixedPrecisionPolicy
    offloads: bool
    config: Config
    #: None is True but for the outermost request.
    reshards_after_forward: bool | None
    #: The request that holds this one's modules.
    outer: "ref[Request] | None" = None
    inner: list["Request"] = field(default_factory=list)
    # What the methods of `FSDPModule` have set.
    reshards_after_backward: bool = True
    divisor: float | None = None
    fills_zeros: bool = False
    reduces: bool = True
    reduces_over_replicas: bool = True
    # What the start fills in.
    has_started: bool = False
    control: UnitControl | None = None
    params: list[ShardedParam] = field(default_factory=list)
    is_folded: bool = False
    #: False if it was folded into another unit, or if the config keeps it gathered.
    may_reshard: bool = True

    @property
    def modules(self) -> list[nn.Module]:
        return [module for member in self.members if (module := member()) is not None]

    @property
    def root(self) -> "Request":
        outer = self.outer and self.outer()
        return outer.root if outer else self

    def family(self) -> list["Request"]:
        """This request and all inside it, outermost first."""
        return list(dict.fromkeys([self, *(each for inner in self.inner for each in inner.family())]))

    def link(self) -> None:
        """Find the requests inside this one. Until the start, the program may add and remove modules."""
        if self.has_started:
            return
        for each in self.inner:
            each.outer = None
        found = dict.fromkeys(request_of(child) for each in self.own_modules() for child in each.children())
        self.inner = [each for each in found if each is not None and each is not self]
        for each in self.inner:
            each.outer = ref(self)
            each.link()

    def own_modules(self) -> list[nn.Module]:
        """Its modules and their descendants, less those of other requests."""
        found, left = dict[nn.Module, None](), self.modules
        while left:
            module = left.pop()
            if module not in found and request_of(module) in (None, self):
                found[module] = None
                left += module.children()
        return list(found)

    def own_params(self) -> dict[nn.Parameter, Cutting]:
        """What now stands where parameters were cut. A parameter that was added later is not among them."""
        return {
            param: cuttings_of(module)[name]
            for module in self.own_modules()
            for name, param in module.named_parameters(recurse=False, remove_duplicate=False)
            if name in cuttings_of(module)
        }

    def unit_options(self) -> dict[str, Any]:
        """The config's dtypes hold where the program has chosen none. FSDP2's own casts are in casts.py."""
        asked, added = self.precision, self.config.mixed_precision
        options: dict[str, Any] = {
            "param_dtype": asked.param_dtype,
            "reduce_dtype": asked.reduce_dtype or asked.param_dtype,
            "cast_inputs": False,
            "cpu_offload": self.offloads,
        }
        if added.enabled and asked.param_dtype is None:
            options["param_dtype"] = added.param_dtype and getattr(torch, added.param_dtype)
            options["reduce_dtype"] = asked.reduce_dtype or (
                added.reduce_dtype and getattr(torch, added.reduce_dtype)
            )
            options |= {"cast_inputs": added.cast_inputs, "uncast_inputs": added.uncast_inputs or ()}
        return options

    def keep_offloaded(self) -> None:
        """A program that knows nothing of the config's offload puts its shards on the device."""
        for param in self.own_params() if self.offloads and not self.has_started else ():
            move_to_host(param)

    def update_params(self) -> None:
        for param in self.params:
            param.divisor, param.fills_zeros = self.divisor or param.topology.size, self.fills_zeros

    def update_residency(self) -> None:
        """Where the config spends memory on gathered weights, they stay between micro-batches too."""
        spends = self.config.hsdp.shard_level != 3 or bool(self.config.hsdp.keep_gathered)
        if self.control and not (self.is_folded or spends):
            self.control.set_reshards_after_backward(self.reshards_after_backward)

    def set_reduces(self, flag: bool) -> None:
        """A unit that is switched off alone runs many short backwards, as a head does on chunks of a loss.

        It adds them up whole and reduces once. The sums of a whole model would fill the device.
        """
        self.reduces = self.reduces_over_replicas = flag
        if self.control and not (flag or self.is_folded):
            self.control.set_sums_whole(self.root.reduces)

    def update_sync(self) -> None:
        """A model finishes all its gradients together, so they wait as long as any request's must."""
        root = self.root
        if root.control is not None:
            root.control.set_sync(all(each.syncs for each in root.family()))

    @property
    def syncs(self) -> bool:
        return self.reduces and (self.reduces_over_replicas or self.mesh.ndim == 1)


def request_of(module: nn.Module) -> Request | None:
    return vars(module).get(REQUEST)


def cuttings_of(module: nn.Module) -> dict[str, Cutting]:
    return vars(module).get(CUTTINGS, {})
