"""Writes safetensors files a tensor at a time. The library's writer takes all of a file's at once."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save
from tqdm import tqdm  # type: ignore[import-untyped]

from ..huggingface.saved_names import SavingStep
from .export_stages import index_files

#: As in transformers 5.
_FILE_BYTES = 50 * 10**9

Read = Callable[[str], torch.Tensor]


def write_steps(steps: list[SavingStep], read: Read, stem: Path) -> None:
    """Write `<stem>.safetensors`, or several files and their index."""
    batches: list[list[SavingStep]] = [[]]
    filled = 0
    for step in steps:
        if filled and filled + _size(step) > _FILE_BYTES:
            batches, filled = [*batches, []], 0
        batches[-1].append(step)
        filled += _size(step)
    files = [stem.with_name(f"{stem.name}{number or ''}.safetensors") for number in range(len(batches))]
    with tqdm(total=sum(map(_size, steps)), desc="Exporting", unit="B", unit_scale=True) as progress:
        for file, batch in zip(files, batches, strict=True):
            _write_file(file, batch, read, progress.update)
    if len(files) > 1:
        index_files(files, stem)


def _size(step: SavingStep) -> int:
    return sum(tensor.nbytes for tensor in step.outputs.values())


def _write_file(file: Path, steps: list[SavingStep], read: Read, advance: Callable[[int], object]) -> None:
    outputs = [item for step in steps for item in step.outputs.items()]
    entries, starts, end = {}, {}, 0
    # The format allows no gaps, so the widest dtypes go first to keep every tensor aligned.
    for name, tensor in sorted(outputs, key=lambda item: -item[1].itemsize):
        starts[name], end = end, end + tensor.nbytes
        entries[name] = {
            "dtype": _code(tensor.dtype),
            "shape": tensor.shape,
            "data_offsets": [starts[name], end],
        }
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)

    def write(step: SavingStep) -> None:
        for name, tensor in step.run({key: read(key) for key in step.sources}).items():
            stream.seek(8 + len(header) + starts[name])
            stream.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            advance(tensor.nbytes)

    with open(file, "wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        for step in steps:
            write(step)


@cache
def _code(dtype: torch.dtype) -> str:
    """The format's name for a dtype."""
    sample = save({"sample": torch.zeros(1, dtype=dtype)})
    return json.loads(sample[8 : 8 + int.from_bytes(sample[:8], "little")])["sample"]["dtype"]
