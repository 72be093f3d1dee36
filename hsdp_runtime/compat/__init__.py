"""Every use of a private torch API, one file a topic, so that a torch upgrade has one place to look."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from ..errors import HSDPError

TESTED_TORCH = "2.9 to 2.14"


class UnsupportedTorch(HSDPError, ImportError):
    """The installed torch lacks a name that this package uses."""


@contextmanager
def torch_internals(feature: str) -> Iterator[None]:
    """Look up the private names that `feature` needs in this block, when the feature is used."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if _origin(error).partition(".")[0] != "torch":
            raise
        raise UnsupportedTorch(
            f"{feature} needs a part of torch that {torch.__version__} lacks: {error}. This release of "
            f"hsdp_runtime is tested with torch {TESTED_TORCH}. Install one of those."
        ) from error


def private_function(feature: str, module: str, name: str) -> Callable[..., Any]:
    """The function itself, since `torch.compile` knows some by identity. If torch lacks it, a call raises."""

    def look_up(*_: Any) -> Any:
        with torch_internals(feature):
            return getattr(import_module(module), name)

    try:
        return look_up()
    except UnsupportedTorch:
        return look_up


def _origin(error: ImportError | AttributeError) -> str:
    """The module in which a name was missing."""
    if isinstance(error, ImportError):
        return error.name or ""
    return str(getattr(error.obj, "__module__", None) or getattr(error.obj, "__name__", ""))
