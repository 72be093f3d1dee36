"""FSDP2's interface on our runtime. docs/start.md describes it.

`fully_shard` only cuts the parameters and notes the request (sharding.py). The model's first forward, when
all requests are known, makes one call of `hsdp()` from them (start.py).
"""

import os
from typing import TYPE_CHECKING

from .methods import register_fsdp_forward_method, share_comm_ctx
from .settings import use_config
from .sharding import fully_shard
from .startup.hsdp_takeover import take_over

if TYPE_CHECKING:
    from ...config import Config

__all__ = ["fully_shard", "install", "register_fsdp_forward_method", "share_comm_ctx"]


def install(config: "Config | str | os.PathLike[str] | None" = None) -> None:
    """Put our functions in the place of FSDP2's in this process, also where they are imported already.

    `config` is a `Config` or the path of its file. With None, that of `hsdp run --config` holds, if any.
    """
    use_config(config)
    take_over()
