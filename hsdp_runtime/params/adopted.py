"""Parameters that were cut into stock DTensors before `hsdp()`, and that it takes over in place.

The program may already have given them to an optimizer, so they stay the objects that they are.
"""

from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ..comm.mesh import Topology, current_device
from ..compat import tensors
from ..compat.moving import point_at
from ..errors import HSDPError
from ..options import Options
from ..tensor.placement import part_of
from ..tensor.sharded import ShardedTensor
from .checks import encoding_for, find_problem, ranks_of
from .encoding import PLAIN, Encoding
from .param import ShardedParam
from .spec import local_part, sharded_spec


@dataclass(frozen=True)
class Cutting:
    """How a parameter was cut."""

    mesh: DeviceMesh
    dim: int
    over_replicas: bool
    encoding: Encoding
    #: Its layout before, under tensor or expert parallelism.
    parallel_spec: tensors.Spec | None

    def __deepcopy__(self, memo: dict[int, object]) -> "Cutting":
        return self

    def outline(self, param: torch.Tensor) -> torch.Tensor:
        """What `param` would be if it had not been cut, without values."""
        whole = torch.empty(param.shape, dtype=param.dtype, device="meta")
        if (before := self.parallel_spec) is None:
            return whole
        spec = tensors.make_spec(before.mesh, before.placements, param.shape, param.dtype)
        return tensors.make_dtensor(part_of(whole, spec).contiguous(), spec)

    def spec_of(self, outline: torch.Tensor) -> tensors.Spec:
        return sharded_spec(outline, self.mesh, self.over_replicas, self.dim)

    def find_problem(self, param: torch.Tensor, mesh: DeviceMesh) -> str | None:
        """Why a model on `mesh` cannot take `param` over, as the rest of a sentence."""
        wanted, found = self.spec_of(self.outline(param)), tensors.spec_of(param)
        if local_part(param).is_meta:
            return "is still on the meta device. Call to_empty() and give it values before the first forward"
        if (found.mesh, found.placements) != (wanted.mesh, wanted.placements):
            return (
                f"was sharded as {wanted.placements} on {wanted.mesh}, but a tensor that is "
                f"{found.placements} on {found.mesh} has taken its place. Distribute that like the old one"
            )
        if not ranks_of(self.mesh) <= ranks_of(mesh):
            return f"is sharded on {self.mesh}, which must lie within the outermost module's {mesh}"
        return None


def cut(
    name: str, original: nn.Parameter, mesh: DeviceMesh, dim: int, over_replicas: bool, on_host: bool
) -> tuple[nn.Parameter, Cutting]:
    """This rank's part of its own values. Only a tensor subclass needs the other ranks for it."""
    if problem := find_problem(original, mesh, None):
        raise HSDPError(f"Parameter '{name}' {problem}.")
    encoding, stored = encoding_for(original), local_part(original).detach()
    if encoding is not PLAIN:
        stored = encoding.store(local_part(original), Topology(mesh), not original.is_meta).detach()
    over_replicas &= mesh.ndim == 2 and mesh.size(0) > 1 and stored.dim() > 0 and not encoding.has_hooks
    parallel_spec = tensors.spec_of(original) if isinstance(original, DTensor) else None
    dim = 0 if encoding.is_packed or encoding.has_hooks else dim
    cutting = Cutting(mesh, dim, over_replicas, encoding, parallel_spec)
    part = part_of(stored, cutting.spec_of(stored))
    device = "meta" if part.is_meta else "cpu" if on_host else current_device(mesh.device_type)
    local = part.to(device, copy=True).contiguous()
    spec = cutting.spec_of(stored if parallel_spec is None else original)
    param = nn.Parameter(tensors.make_dtensor(local, spec), original.requires_grad)
    if encoding is not PLAIN:
        vars(param).update(encoding.attributes(original))
    return param, cutting


def move_to_host(param: nn.Parameter) -> None:
    """Offload a parameter that is cut, but that `hsdp()` has not taken over yet."""
    if type(param) is DTensor and not param.is_meta:
        point_at(param, local_part(param).cpu())


class AdoptedParam(ShardedParam):
    is_adopted = True

    def __init__(
        self,
        name: str,
        param: nn.Parameter,
        cutting: Cutting,
        topology: Topology,
        data_parallel: Topology,
        param_dtype: torch.dtype | None,
        options: Options,
    ) -> None:
        """No rank communicates, since each has its shard already."""
        outline = cutting.outline(param).requires_grad_(param.requires_grad)
        options = replace(options, shard_over_replicas=cutting.over_replicas)
        layout = topology, data_parallel, param_dtype, options
        super().__init__(name, outline, PLAIN, *layout, has_values=False, dim=cutting.dim)
        local = tensors.local_of(param)
        # On a rank with no rows, torch may have made an empty tensor of another shape.
        local = local if local.numel() else local.new_empty(self.local_shape)
        self.local = local.to("cpu" if options.cpu_offload else local.device).contiguous()
        self.encoding, self.uninitialised = cutting.encoding, False
        tensors.repoint(param, self.local, self.spec)  # type: ignore[arg-type]
        param.__class__ = ShardedTensor  # type: ignore[assignment]
        self._make_param(param.requires_grad, param)
        # What the program has taken from the stock DTensor, such as a `state_dict()`, may write the shard.
        self.origin.epoch.is_handed_out = True
        for origin in (self.origin, self.origin.gradient, self.origin.derived):
            origin.acts_as_stock = True
