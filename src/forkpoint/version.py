"""The installed version of forkpoint. It is empty in a source tree that is not installed."""

from importlib import metadata

__all__ = ["__version__"]

try:
    __version__ = metadata.version("forkpoint")
except metadata.PackageNotFoundError:
    __version__ = ""
