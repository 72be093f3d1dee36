"""One parameter: the DTensor that users see, this rank's shard of it, and its `.grad`."""

import copy
from collections.abc import Callable
from typing import Any, Protocol
from weakref import ref

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..comm.collectives import Communicator, Transfer
from ..comm.mesh import Topology
from ..compat import tensors
from ..compat.autograd import accumulation_hooks, gradient_hooks
from ..compat.optimizers import allow_wide_grad, assign_grad
from ..errors import HSDPError
from ..options import Options
from ..provenance import note_base, note_conversion, notes_on
from ..tensor import dispatch  # noqa: F401  it gives ShardedTensor its operators
from ..tensor.origin import Origin, Role
from ..tensor.placement import part_of, shard_range
from ..tensor.sharded import ShardedTensor, spec_with, with_parameter_class
from .encoding import PLAIN, Encoding
from .spec import dim_for, local_part, sharded_spec
from .uninitialised import lacks_values, poison

LINK = "_hsdp_link"


class ParamRef:
    """A weak way from a tensor's attributes to a record. Copied or pickled, it becomes None."""

    def __init__(self, sharded: "ShardedParam") -> None:
        self.name, self.follow = sharded.name, ref(sharded)

    def __reduce__(self) -> Any:
        return type(None), ()


def find_sharded(tensor: torch.Tensor) -> "ShardedParam | None":
    """The record of a sharded parameter."""
    sharded: Any = tensor.origin.owner() if isinstance(tensor, ShardedTensor) else None
    return sharded if sharded is not None and sharded.param is tensor else None


def _is_parameter_subclass(original: torch.Tensor) -> bool:
    return issubclass(type(original), nn.Parameter) and type(original) is not nn.Parameter


class Scheduler(Protocol):
    """What a parameter needs of the scheduler of its unit."""

    @property
    def is_stepping(self) -> bool: ...

    def expect_direct_gradient(self, param: "ShardedParam") -> None: ...

    def require_no_lost_write(self) -> None: ...

    def arrived_gradients(self) -> dict["ShardedParam", torch.Tensor]: ...

    def unfreeze(self, param: "ShardedParam", weight: torch.Tensor) -> None: ...

    def unsharded_buffer(self, param: "ShardedParam") -> torch.Tensor: ...

    def before_rebind(self, param: "ShardedParam", converts: bool) -> None: ...

    def after_rebind(self, param: "ShardedParam", converts: bool) -> None: ...

    def plan_reductions_anew(self) -> None: ...


class ShardedParam:
    """`param` is the DTensor that users see, and `local` its part on this rank, a view of a flat shard."""

    # Each step reads these. CPython also looks up all attributes slowly once an object has more than thirty.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "divisor",
        "fills_zeros",
        "grad_had_history",
        "grad_spec",
        "origin",
        "param",
        "spec",
    )

    #: The scheduler of its unit, which sets this. It is weak, so that dropping a model frees it at once.
    scheduler: ref[Scheduler]
    #: Leads to what notices writes through the `.data` of its weights.
    watch_alias: ref[Callable[["ShardedParam", torch.Tensor], None]]
    #: The model's mesh, if an earlier `hsdp()` sharded this parameter over only some of its ranks. The other
    #: ranks then have their own tensor under the same name, and nothing keeps the two equal.
    wider_topology: Topology | None = None
    #: The program had its shard before `hsdp()`, and may still hold tensors that share its memory.
    is_adopted = False

    def __init__(
        self,
        name: str,
        original: torch.Tensor,
        encoding: Encoding,
        topology: Topology,
        data_parallel: Topology,
        param_dtype: torch.dtype | None,
        options: Options,
        has_values: bool,
        dim: int | None = None,
    ) -> None:
        """A collective, in which every rank takes its part of the first rank's values."""
        self.name, self.topology, self.param_dtype = name, topology, param_dtype
        #: The unit's mesh, over which gradients are averaged. It is `topology` but for `param_meshes`.
        self.data_parallel = data_parallel
        self._stays_offloaded, self.started_frozen = options.cpu_offload, not original.requires_grad
        self.encoding, outline = encoding, encoding.outline(original)
        stored = encoding.store(local_part(original), topology, has_values)
        #: The unsharded shape.
        self.shape = stored.shape
        self.stride = torch.empty(self.shape, device="meta").stride()
        ranks = topology.shard
        self.dim = dim_for(outline, ranks.size) if dim is None else dim
        #: Whether the replicas divide the shard group's part once more. A subclass's hooks expect one cut.
        self.over_replicas = (
            options.shard_over_replicas
            and topology.replicate.size > 1
            and bool(self.shape)
            and not encoding.has_hooks
        )
        #: The indices of the shard group's part in the whole, of this rank's part in that, and in the whole.
        self.node_rows = self.rows_of_node = self.rows = self._along(
            0, self.shape[self.dim] if self.shape else 0
        )
        if self.shape:
            start, stop = shard_range(self.shape[self.dim], ranks.size, ranks.rank)
            replicas = topology.replicate if self.over_replicas else Communicator()
            first, last = shard_range(stop - start, replicas.size, replicas.rank)
            self.node_rows, self.rows_of_node = self._along(start, stop), self._along(first, last)
            self.rows = self._along(start + first, start + last)
        self.node_shape = torch.empty(self.shape, device="meta")[self.node_rows].shape
        self.local_shape = torch.empty(self.shape, device="meta")[self.rows].shape
        home = "cpu" if options.cpu_offload else topology.device
        if has_values:
            value = torch.empty(self.shape, dtype=stored.dtype, device=topology.device)
            if not stored.is_meta:
                value.copy_(stored.detach())
            topology.broadcast(value, f"the first value of '{name}'")
            self.local = value[self.rows].to(home, copy=True).contiguous()
        else:
            self.local = torch.zeros((), dtype=stored.dtype, device=home).expand(self.local_shape)
        spec = sharded_spec(outline, topology.mesh, self.over_replicas, self.dim)
        self.spec = topology.specs.setdefault(spec, spec)
        self.parallel_spec = tensors.spec_of(original) if isinstance(original, DTensor) else None
        #: The subclass of `nn.Parameter` that the program gave it, if any.
        self.own_class = type(original) if encoding is PLAIN and _is_parameter_subclass(original) else None
        self._make_param(original.requires_grad)
        self.attributes.update(encoding.attributes(original), **{LINK: ParamRef(self)})
        note_conversion(self.param, local_part(original), self.local)
        for hook in (gradient_hooks(original) or {}).values():
            self.param.register_hook(hook)
        for hook in (accumulation_hooks(original) or {}).values():
            self.param.register_post_accumulate_grad_hook(hook)
        #: The dtype in which gradients are kept: fp32 for a half-precision parameter with a main copy.
        self.grad_spec, self.grad_dtype = self.spec, stored.dtype
        self._poisoned, self.uninitialised = False, not has_values
        self.grad_had_history = False
        #: What the sum of the ranks' gradients is divided by, if not by their number.
        self.divisor: float | None = None
        #: Its gradient is zeros, and not None, where its unit has run but no rank has used it.
        self.fills_zeros = False
        #: Every unsharded weight shares this tensor's version counter, as if all were one parameter.
        self.counter = torch.empty(0, device=topology.device)

    def _along(self, start: int, stop: int) -> tuple[Any, ...]:
        return (*[slice(None)] * self.dim, slice(start, stop)) if self.shape else (...,)

    def rename(self, name: str) -> None:
        self.name = self.attributes[LINK].name = name
        self.origin.rename(name)

    def _make_param(self, requires_grad: bool, made: Any = None) -> None:
        self.origin = Origin(self.name, self.data_parallel, ref(self))
        Origin.by_mesh[self.spec.mesh] = Origin(
            "a compiled result", self.data_parallel, lambda: None, Role.DERIVED
        )
        fresh = ShardedTensor.wrap(self.local, self.spec, self.origin)
        notes = notes_on(self.param) if hasattr(self, "param") else {}  # of the one that this replaces
        self.param: Any = made
        if made is None:
            self.param = nn.Parameter(fresh, requires_grad)
        if self.own_class is not None:
            self.param.__class__ = with_parameter_class(self.own_class)
        self.param.origin, self.version = self.origin, tensors.version_of(self.param)
        #: The unsharded weights share these.
        self.attributes = self.param.__dict__
        self.attributes.update(notes | notes_on(self.param), **{LINK: ParamRef(self)})

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedParam":
        """As with a plain parameter, the gradient, hooks and attributes stay behind."""
        twin = copy.copy(self)  # its new group copies the shard
        twin._make_param(self.param.requires_grad, memo.get(id(self.param)))
        memo[id(self.param)], twin.counter = twin.param, self.counter.clone()
        twin.grad_spec, twin.grad_dtype = self.spec, self.local.dtype
        if self.encoding is not PLAIN:
            twin.encoding = copy.deepcopy(self.encoding, memo)
            twin.attributes.update(twin.encoding.attributes(self.param), **{LINK: ParamRef(twin)})
        return twin

    @property
    def dtype(self) -> torch.dtype:
        return self.local.dtype

    @property
    def on_host(self) -> bool:
        """Whether the shard is offloaded from the mesh's device."""
        return self.local.device.type != self.topology.device.type

    @property
    def is_stepping(self) -> bool:
        scheduler = self.scheduler()
        return scheduler is not None and scheduler.is_stepping

    def expect_direct_gradient(self) -> None:
        if scheduler := self.scheduler():
            scheduler.expect_direct_gradient(self)

    def require_no_lost_write(self) -> None:
        if scheduler := self.scheduler():
            scheduler.require_no_lost_write()

    def move_into(self, memory: torch.Tensor) -> None:
        """Keep the shard at the start of `memory` from now on."""
        self.local = memory[: self.local_shape.numel()].view(self.local_shape).copy_(self.local)
        tensors.repoint(self.param, self.local, self.spec)

    def can_move(self, to_host: bool) -> bool:
        """Whether the shard lies on the other side of the host link, and may cross it."""
        return (
            self.topology.accelerator.asynchronous and self.on_host != to_host and not self._stays_offloaded
        )

    def move_to(self, local: torch.Tensor, grad_local: torch.Tensor | None) -> None:
        """Take copies of the shard and its gradient on another device. The unit must then be regrouped."""
        grad = tensors.get_grad(self.param)
        tensors.set_grad(self.param, None)
        tensors.repoint(self.param, local, self.spec)
        self.local, self.version = local, tensors.version_of(self.param)
        if self.grad_dtype is not self.dtype:
            allow_wide_grad(self.param)
        if grad is not None and grad_local is not None:
            tensors.repoint(grad, grad_local, tensors.spec_of(grad))
            self.set_grad(grad)

    def convert(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Do to the shard what `Module.to` and its like do to a parameter."""
        with torch.no_grad():
            probe = convert(self.local.new_empty(0))
            # Frameworks move a model to its device out of habit, which must not undo `cpu_offload`.
            is_habit = self._stays_offloaded and probe.device == self.topology.device
            if self.encoding.is_packed:
                local = self.local if is_habit else self.local.to(probe.device)
            else:
                local = self.local.to(probe.dtype) if is_habit else convert(self.local)
        if local.dtype is not self.dtype:
            note_conversion(self.param, self.local, local)
        if local is not self.local:
            self.rebind(local.contiguous())

    def rebind(self, local: torch.Tensor) -> None:
        """Make `local` the shard. It may have another dtype, and lie on the mesh's device or on the host."""
        if local is self.local:
            return
        if local.device not in (self.topology.device, torch.device("cpu")):
            raise HSDPError(
                f"'{self.name}' is sharded on {self.topology.device} and cannot move to {local.device}."
            )
        if self.encoding.is_packed and local.dtype is not self.dtype:
            raise HSDPError(
                f"'{self.name}' holds packed bytes, which a cast to {local.dtype} would destroy. "
                "Leave it out, and call PEFT's prepare_model_for_kbit_training() before hsdp()."
            )
        scheduler, grad = self.scheduler(), self.param.grad
        converts = (local.dtype, local.device) != (self.local.dtype, self.local.device)
        if scheduler is not None:
            scheduler.before_rebind(self, converts)
        has_wide_grad = self.grad_dtype is not self.local.dtype
        self.local, self.spec = local, spec_with(self.spec, local.dtype)
        self.origin.note_write()
        if converts:
            tensors.set_grad(self.param, None)
        tensors.repoint(self.param, local, self.spec)
        if converts:
            self.keep_gradients_in(self.grad_dtype if has_wide_grad else local.dtype)
            if has_wide_grad:
                allow_wide_grad(self.param)
            if self.parallel_spec is not None:
                self.parallel_spec = spec_with(self.parallel_spec, local.dtype)
            if grad is not None:
                grad.data = grad.to(local.device, self.grad_dtype)
                grad.origin = self.origin.gradient
                self.set_grad(grad)
        if scheduler is not None:
            scheduler.after_rebind(self, converts)

    @property
    def uninitialised(self) -> bool:
        """Built on the meta device and not written since."""
        if self._poisoned:
            self.uninitialised = self._poisoned = lacks_values(self._markable)
        return self._uninitialised

    @uninitialised.setter
    def uninitialised(self, value: bool) -> None:
        self._uninitialised = value
        if not value:
            note_base(self.param, self.local)

    def expect_values(self) -> None:
        """The user's own code will fill the shard, perhaps through `.data`, which no counter sees."""
        if self.uninitialised:
            self._poisoned = True
            poison(self._markable)

    @property
    def _markable(self) -> torch.Tensor:
        """Packed bytes that are kept in a float dtype may look like NaNs."""
        return self.local.view(-1).view(torch.uint8) if self.encoding.is_packed else self.local

    def keep_gradients_in(self, dtype: torch.dtype) -> None:
        self.grad_spec, self.grad_dtype = spec_with(self.spec, dtype), dtype
        if scheduler := self.scheduler():
            scheduler.plan_reductions_anew()

    def set_grad(self, grad: torch.Tensor | None) -> None:
        if self.grad_spec is self.spec:
            tensors.set_grad(self.param, grad)
        else:
            assign_grad(self.param, grad)
            self.param.main_grad = grad

    def add_to_grad(self, local: torch.Tensor) -> None:
        """Take in this rank's shard of an averaged gradient."""
        grad = tensors.get_grad(self.param)
        if grad is None:
            grad = ShardedTensor.wrap(local, self.grad_spec, self.origin.gradient)
        else:
            grad = self.param.like(grad)
            tensors.local_of(grad).add_(local)
        if self.grad_had_history:
            self.grad_had_history = False
            with torch.enable_grad():
                grad = _LostHistory.apply(grad.detach().requires_grad_(), self.name)
        self.set_grad(grad)

    def as_parallel(self, weight: torch.Tensor) -> torch.Tensor:
        """An unsharded weight laid out as it was before `hsdp()`: a DTensor under tensor parallelism."""
        spec = self.parallel_spec
        if spec is None:
            return weight
        local = weight.view_as(weight)  # a plain tensor
        return DTensor.from_local(local, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)

    def unsharded_part(self, grad: torch.Tensor) -> torch.Tensor:
        """Turn this rank's gradient of the whole parameter into that of its unsharded weight."""
        spec, senders = self.parallel_spec, self.data_parallel.size / self.topology.size
        if spec is None:
            return grad
        if senders > 1:  # the ranks that hold other experts have gradients for this rank's too
            grad = grad.to(self.topology.device).mul(senders / spec.mesh.size()).contiguous()
            for group in spec.mesh.get_all_groups():
                Communicator(group).all_reduce(Transfer(), grad).wait(f"the gradient of '{self.name}'")
        return part_of(grad, spec)

    def write_back(self, weight: torch.Tensor) -> None:
        """Take this rank's rows of an edited weight, keeping full precision where nothing changed."""
        rows = weight.detach()[self.rows].to(self.local.device)
        self.local.copy_(torch.where(rows == self.local.to(rows.dtype), self.local, rows))
        self.origin.note_change()


class _LostHistory(torch.autograd.Function):
    """After `backward(create_graph=True)`, a reduced gradient must not pass for a constant."""

    @staticmethod
    def forward(ctx: Any, grad: torch.Tensor, name: str) -> torch.Tensor:
        ctx.name_of_parameter = name
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> None:
        raise HSDPError(
            f"The gradient of '{ctx.name_of_parameter}' cannot be differentiated, since it was averaged over "
            "ranks. Take torch.autograd.grad of the weights that `with model.unsharded():` shows."
        )
