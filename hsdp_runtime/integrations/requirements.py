"""The libraries that an integration needs. None of them is installed with this package."""

from importlib.metadata import PackageNotFoundError, version

from torch.torch_version import TorchVersion

from ..errors import HSDPError

_OLDEST = {"accelerate": "1.12", "transformers": "5.0", "trl": "1.0"}


class MissingLibrary(HSDPError, ImportError):
    """It is an `ImportError` too, since programs catch that around an optional import."""


def require(library: str) -> None:
    try:
        found = version(library)
    except PackageNotFoundError:
        found = None
    # TorchVersion compares any two versions by the rules of Python's packaging.
    if found is None or TorchVersion(found) < _OLDEST[library]:
        raise MissingLibrary(
            f"This integration needs {library} {_OLDEST[library]} or later, but {found or 'none'} is "
            f"installed. Run: pip install '{library}>={_OLDEST[library]}'"
        )
