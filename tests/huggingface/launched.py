import os

import accelerate.utils
import torch.distributed as dist
import transformers.utils


def as_if_launched():
    """Give a forked rank the variables of torchrun, from which Accelerate and Lightning learn of the job."""
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_WORLD_SIZE=world)
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    # The parent process has no NPU, and these remember that.
    accelerate.utils.is_npu_available.cache_clear()
    transformers.utils.is_torch_npu_available.cache_clear()
