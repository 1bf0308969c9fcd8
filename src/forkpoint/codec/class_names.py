"""Stored class names, and finding a class by name among what is already loaded.

A name is "module:Qualified.Name". A script's module has the name that an import would give it, so
that its objects are stored alike either way. Namespaces are read through `__dict__`, since a
module's `__getattr__` could import something.
"""

import os
import sys
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import Any

_MAINS = ("__main__", "__mp_main__")
_PUBLIC_MODULES = (
    "forkpoint.timeline",
    "forkpoint.workers",
    "forkpoint.migrate",
    "forkpoint.checkpoint.base",
    "forkpoint.graph.drawing",
)
"""Modules that export classes defined elsewhere. Those are stored under the public name."""


def _namespace(module: object) -> dict[str, Any]:
    if not issubclass(type(module), ModuleType):
        return {}
    names: dict[str, Any] = object.__getattribute__(module, "__dict__")  # Wakes no lazy module.
    return names


def _dotted_file(module: str) -> str:
    path = _namespace(sys.modules.get(module)).get("__file__")
    if not isinstance(path, str):
        return ""
    return os.path.splitext(os.path.abspath(path))[0].replace(os.sep, ".")


def _stored_module(module: str) -> str:
    if module not in _MAINS:
        return module
    spec = _namespace(sys.modules.get(module)).get("__spec__")
    if spec is not None and spec.name not in _MAINS:  # Run with `python -m`.
        return str(spec.name)
    path = _namespace(sys.modules.get(module)).get("__file__")
    return _import_name(os.path.abspath(path)) if isinstance(path, str) else "__main__"


@cache
def _import_name(path: str) -> str:
    folder, name = os.path.split(os.path.splitext(path)[0])
    while os.path.basename(folder) and os.path.isfile(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    return name


def _is_file_of(stored: str, module: str) -> bool:
    """Whether the module's file would be stored under this name if it were run as a script."""
    if module.rpartition(".")[2] != stored.rpartition(".")[2]:
        return False
    path = _namespace(sys.modules.get(module)).get("__file__")
    return isinstance(path, str) and _import_name(os.path.abspath(path)) == stored


def home(cls: type) -> str:
    """The module that defines a class. RootModel[int] claims the module that first used it."""
    origin: type = vars(cls).get("__pydantic_generic_metadata__", {}).get("origin") or cls
    return origin.__module__


def natural_name(cls: type) -> str:
    """The name that a class is stored under, unless `register_type` gave it another."""
    module, name = home(cls), cls.__qualname__
    if module.startswith("forkpoint."):
        # Setting `__module__` instead would break `inspect.getsource` and `get_type_hints`.
        for public in _PUBLIC_MODULES:
            exported = _namespace(sys.modules.get(public)).get("__all__", ())
            if name in exported and _attribute(public, name) is cls:
                return f"{public}:{name}"
    return f"{_stored_module(module)}:{name}"


def same_module(stored: str, module: str) -> bool:
    """Whether a stored module name means this module, as a script or as an import."""
    if stored == _stored_module(module) or _is_file_of(stored, module):
        return True
    return module in _MAINS and _dotted_file(module).endswith(f".{stored}")


def _attribute(module: str, qualname: str) -> type | None:
    found: Any = None
    names: Any = _namespace(sys.modules.get(module))
    for step in qualname.split("."):
        found = names.get(step)
        if not issubclass(type(found), type):
            return None
        names = vars(found)
    return found  # type: ignore[no-any-return]


def is_reachable(cls: type) -> bool:
    """Whether the class is its module's attribute, under its own name."""
    return _attribute(home(cls), cls.__qualname__) is cls


def _modules(stored: str) -> Iterator[str]:
    yield stored
    yield from (name for name in list(sys.modules) if name != stored and same_module(stored, name))
    if stored.startswith("forkpoint."):
        # An older release stored internal paths, which have moved. Class names are unique in the
        # package, and a renamed public class keeps an alias, so its own package is asked first.
        yield ".".join(stored.split(".")[:2])
        yield from (name for name in list(sys.modules) if name.startswith("forkpoint."))


def loaded_classes(name: str) -> Iterator[type]:
    """The classes in loaded modules that a stored name may mean, likeliest first."""
    stored, _, qualname = name.partition(":")
    origin, bracket, _ = qualname.partition("[")
    for module in _modules(stored):
        cls = _attribute(module, origin)
        if cls is None:
            continue
        if bracket:  # Pydantic makes Page[int] a subclass of Page, when it is first used.
            made: list[type] = type.__subclasses__(cls)
            yield from (sub for sub in made if sub.__qualname__ == qualname)
        yield cls
