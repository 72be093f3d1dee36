"""ATen's private many-tensor operators."""

import torch


def concatenate_chunks(tensors: list[torch.Tensor], out: torch.Tensor) -> None:
    """Pad dimension 0 of each tensor to `len(out)` equal chunks, and fill row r of `out` with every r-th one.

    The tensors must be contiguous, of one dtype, and neither empty nor scalar: NPUs check none of this.
    """
    torch._chunk_cat(tensors, 0, out.shape[0], out=out)
