"""Importing an object of the user's from `module:name` or `file.py:name`."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from forkpoint.applications import is_builder, is_graph
from forkpoint.errors import AppLoadError
from forkpoint.timeline.places import suggestion


class AppCodeError(AppLoadError):
    """The user's own code raised while it was being loaded."""

    def __init__(self, action: str, raised: BaseException) -> None:
        while isinstance(raised, BaseExceptionGroup) and len(raised.exceptions) == 1:
            raised = raised.exceptions[0]  # A task group's message does not give the cause.
        super().__init__(action, raised)
        self.action, self.raised = action, raised

    def __str__(self) -> str:
        return f"{self.action} raised {type(self.raised).__name__}: {self.raised}"


def is_file_name(source: str) -> bool:
    return source.endswith(".py") or "/" in source or os.sep in source


def load_object(target: str, folder: str) -> Any:
    """Import what `target` names. A module is looked up in `folder` first."""
    source, _, path = target.rpartition(":")
    if not source or not all(name.isidentifier() for name in path.split(".")):
        example = f"{target}:{names[0]}" if (names := _graphs_in(target)) else "agent.py:graph"
        raise AppLoadError(f"Write module:name or file.py:name, as in {example}, not {target!r}.")
    if line := line_that_runs(folder / _file_of(source), path):
        raise AppLoadError(
            f"Importing {source} would run {path}, at line {line}, with its calls and its writes. "
            'Put that under: if __name__ == "__main__":'
        )
    search_first(folder)  # As `python -m` does, and an installed command does not.
    found: Any = _import(source)
    owner = source
    for name in path.split("."):
        try:
            found = getattr(found, name)
        except AttributeError as error:
            raise AppLoadError(f"{owner} has no {name!r}.{_instead(found, name)}") from error
        except Exception as error:
            raise AppCodeError(f"Reading {target}", error) from error
        owner = repr(name)
    return found


def _file_of(source: str) -> Path:
    """Where a file, or a module of the current folder, would be."""
    is_file = source.endswith(".py")
    return Path(os.path.expanduser(source) if is_file else f"{source.replace('.', os.sep)}.py")


def _graphs_in(source: str) -> list[str]:
    return compiled_names(_file_of(source))


def _instead(owner: Any, name: str) -> str:
    members = getattr(owner, "__dict__", {})
    graphs = [key for key, v in members.items() if is_graph(v) or is_builder(v)]
    listing = f" Its graphs are: {', '.join(graphs)}." if graphs else ""
    if not graphs and isinstance(owner, ModuleType):
        listing = (
            " For a graph that is made in a function, name the function. "
            'What is made under `if __name__ == "__main__":` cannot be named.'
        )
    return suggestion(name, graphs) or suggestion(name, members) or listing


def _import(source: str) -> ModuleType:
    try:
        if is_file_name(source):
            return _import_file(source)
        return importlib.import_module(source)
    except AppLoadError:
        raise
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{source}.".startswith(f"{missing}."):
            raise AppLoadError(
                f"There is no module {missing!r}.{_near_modules(missing)}"
            ) from error
        raise AppCodeError(f"Importing {source}", error) from error


def _near_modules(missing: str) -> str:
    package, dot, _ = missing.rpartition(".")
    folders = getattr(sys.modules.get(package), "__path__", [os.getcwd()])
    names = [module.name for module in pkgutil.iter_modules(folders, package + dot)]
    return suggestion(missing, names) or " Run from its folder, or name its file: dir/file.py:name"


def _import_file(source: str) -> ModuleType:
    given = Path(os.path.expanduser(source))
    if not given.is_file() or given.suffix != ".py":
        hint = suggestion(str(given), map(str, given.parent.glob("*.py")))
        where = "" if given.is_absolute() else f" The current folder is {os.getcwd()}."
        raise AppLoadError(f"There is no Python file {source}.{hint or where}")
    file = given.resolve()
    search_first(str(file.parent))
    # It gets the name that an import would give it, since stored objects name their module.
    root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    search_first(str(root))
    name = ".".join(parts)
    if name and "." not in file.stem and _origin(name) == file:
        return importlib.import_module(name)
    # Another module has that name, as with a file called email.py or types.py.
    spec = importlib.util.spec_from_file_location(f"_app_{file.stem.replace('.', '_')}", file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _origin(name: str) -> Path | None:
    spec = None if name == "__main__" else importlib.util.find_spec(name)
    return Path(spec.origin).resolve() if spec and spec.origin else None


def search_first(folder: str) -> None:
    if sys.path[:1] != [folder]:
        sys.path.insert(0, folder)


_RUNS = frozenset({"invoke", "ainvoke", "stream", "astream", "batch", "abatch"})
_NOT_SURE_TO_RUN = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.If, ast.IfExp, ast.Match)


def line_that_runs(file: Path, name: str) -> int | None:
    """The line at which importing the file runs the graph called `name`, under no condition."""
    for node in _run_on_import(file):
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), method)):
                if owner == name and method in _RUNS:
                    return node.lineno
    return None


def compiled_names(file: Path) -> list[str]:
    """The names that are given the result of a `.compile()`, other than that of `re`."""
    names = []
    for node in _run_on_import(file):
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(owner, "compile"))):
                if ast.unparse(owner) != "re":
                    names.append(name)
    return names


def _run_on_import(file: Path) -> Iterator[ast.AST]:
    try:
        pending: list[ast.AST] = [ast.parse(file.read_bytes())]
    except (OSError, SyntaxError, ValueError, RecursionError):
        return  # Importing it says what is wrong.
    while pending:
        if not isinstance(node := pending.pop(), _NOT_SURE_TO_RUN):
            yield node
            pending += reversed(list(ast.iter_child_nodes(node)))
