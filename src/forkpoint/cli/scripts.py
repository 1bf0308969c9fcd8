"""What a Python file would do if it were imported, found without running it."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from pathlib import Path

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
