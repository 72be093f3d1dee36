"""The releases of optional libraries that this package works with."""

from importlib.metadata import PackageNotFoundError, version

from packaging.specifiers import SpecifierSet

from .errors import HSDPError

#: The extra `hf` in pyproject.toml asks for the same.
RELEASES = {"accelerate": ">=1.11", "peft": ">=0.18", "transformers": ">=4.57.1,!=5.0.*", "trl": ">=0.24"}


class MissingLibrary(HSDPError, ImportError):
    """It is an `ImportError` too, since programs catch that around an optional import."""


def require(library: str) -> str:
    """The installed version of `library`. It raises unless that is one of the `RELEASES`."""
    try:
        found = version(library)
    except PackageNotFoundError:
        found = None
    if found is None or not SpecifierSet(RELEASES[library]).contains(found, prereleases=True):
        wanted = library + RELEASES[library]
        raise MissingLibrary(
            f"This needs {wanted}, but {found or 'none'} is installed. Run: pip install '{wanted}'"
        )
    return found
