"""Stored class names, and finding a class by name among what is already loaded.

A name is "module:Qualified.Name". A script's module is "__main__.<file name>", so that its classes
are found again when the same file is imported. Namespaces are read through `__dict__`, since a
module's `__getattr__` could import something.
"""

import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_MAINS = ("__main__", "__mp_main__")
_SCRIPT = "__main__."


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
    stem = _dotted_file(module).rpartition(".")[2]
    return _SCRIPT + stem if stem else "__main__"


def home(cls: type) -> str:
    """The module that defines a class. RootModel[int] claims the module that first used it."""
    origin: type = vars(cls).get("__pydantic_generic_metadata__", {}).get("origin") or cls
    return origin.__module__


def natural_name(cls: type) -> str:
    return f"{_stored_module(home(cls))}:{cls.__qualname__}"


def same_module(stored: str, module: str) -> bool:
    """Whether a stored module name means this module, as a script or as an import."""
    if stored == _stored_module(module):
        return True
    if stored.startswith(_SCRIPT):
        ending = stored.removeprefix("__main__")
        return f".{module}".endswith(ending) or _dotted_file(module).endswith(ending)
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
    yield from (main for main in _MAINS if same_module(stored, main))
    if stored.startswith(_SCRIPT):
        yield from (module for module in list(sys.modules) if same_module(stored, module))
        yield "__main__"  # The script may have been renamed.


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
