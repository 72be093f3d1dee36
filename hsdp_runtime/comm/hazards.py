"""Set-ups in which a job would go wrong later, named before it starts to train."""

import os
import re
import sys
import warnings
from weakref import WeakSet

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..compat.distributed import default_store
from ..errors import HSDPError
from ..host.address import innermost

#: The default groups that were started under keys of their own attempt.
restartable_groups: WeakSet[dist.ProcessGroup | None] = WeakSet()


def name_hazards(mesh: DeviceMesh) -> None:
    if mesh.device_type == "npu":
        _require_sound_torch_npu()
    if not any(mesh.get_coordinate() or ()):  # the mesh's first rank speaks for all
        for hazard in filter(None, [_hanging_restart(), _deadlocking_mode(mesh)]):
            warnings.warn(hazard, stacklevel=1)


def _require_sound_torch_npu() -> None:
    version = getattr(sys.modules.get("torch_npu"), "__version__", "")
    if re.match(r"2\.9\.0(?!\.post)", version):
        raise HSDPError(
            f"torch-npu {version} is not supported: its casts ignore copy=True and bypass torch's operator, "
            "and its out-of-memory error cannot be told from others. "
            "Install torch and torch-npu 2.10 or later."
        )


def _hanging_restart() -> str | None:
    """This is no error, since torchrun would answer one with the very restart that hangs."""
    restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if not restarts or dist.group.WORLD in restartable_groups or dist.get_world_size() == 1:
        return None
    store = innermost(default_store())
    is_launchers = isinstance(store, dist.TCPStore) and str(store.port) == os.environ.get("MASTER_PORT")
    if not is_launchers or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    return (
        "This job can hang when --max-restarts restarts it: torchrun keeps its store, so the program's "
        "init_process_group would read the addresses of dead ranks. Launch it again with "
        "`TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --rdzv-backend c10d ...`."
    )


def _deadlocking_mode(mesh: DeviceMesh) -> str | None:
    is_hybrid = mesh.device_type == "npu" and mesh.ndim == 2 and min(mesh.shape) > 1
    if not is_hybrid or os.environ.get("HCCL_OP_EXPANSION_MODE", "").strip().upper() != "AIV":
        return None
    return (
        "With HCCL_OP_EXPANSION_MODE=AIV, communicators that run at the same time can deadlock, and those of "
        "a (replicate, shard) mesh do. Unset the variable, or use a mesh of one dimension."
    )
