"""A project's Python files and notebooks, as syntax trees."""

from __future__ import annotations

import ast
import json
import os
import re
import textwrap
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_SUFFIXES = (".py", ".pyw", ".ipynb")
_NOT_SOURCE = {"__pycache__", "node_modules", "site-packages", "dist-packages"}
_PYTHON_MAGICS = {"capture", "file", "prun", "time", "timeit", "writefile"}
_CELL_MAGIC = re.compile(r"\s*%%(\w+)")
# A magic or a shell command, perhaps assigned and perhaps continued, or a request for help.
_MAGIC = re.compile(
    r"^([ \t]*)(?:(?:[\w, ]+= *)?(?:!(?!=)|%[a-z%])(?:.*\\\n)*.*"
    r"|\?.*|[\w.]+\?\??[ \t]*)$",
    re.MULTILINE,
)
_IMPORT = re.compile(
    r"^[ \t]*((?:from[ \t]+[\w.]+[ \t]+)?import\b[ \t]*(?:\([^)]*\)|(?:.*\\\n)*.*))", re.MULTILINE
)
_UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


@dataclass
class SourceFile:
    path: Path
    parts: list[tuple[int | None, ast.Module]] = field(default_factory=list)
    """One tree, or one for each code cell with its number among all cells."""
    problems: list[str] = field(default_factory=list)


@dataclass
class ProjectFiles:
    sources: list[SourceFile] = field(default_factory=list)
    environments: list[Path] = field(default_factory=list)
    """The `site-packages` folders of the virtual environments that were skipped."""
    server_files: list[Path] = field(default_factory=list)


def read_project(path: Path) -> ProjectFiles:
    found = ProjectFiles()
    if not path.is_dir():
        found.sources.append(_read(path))
        return found

    def note(error: OSError) -> None:
        found.sources.append(SourceFile(Path(error.filename), problems=[_unreadable(error)]))

    for parent, folders, files in os.walk(path, onerror=note):
        kept = []
        for folder in sorted(Path(parent, name) for name in folders):
            if any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta")):
                for pattern in ("lib/*/site-packages", "Lib/site-packages"):
                    found.environments += folder.glob(pattern)
            elif not folder.name.startswith(".") and folder.name not in _NOT_SOURCE:
                kept.append(folder.name)
        folders[:] = kept
        for file in sorted(Path(parent, name) for name in files if not name.startswith(".")):
            if file.name == "langgraph.json":
                found.server_files.append(file)
            elif file.suffix.lower() in _SUFFIXES and os.path.isfile(file):
                found.sources.append(_read(file))
    return found


def _unreadable(error: OSError) -> str:
    return f"It cannot be read: {error.strerror}."


def _read(path: Path) -> SourceFile:
    source = SourceFile(path)
    try:
        data = path.read_bytes()
    except OSError as error:
        source.problems.append(_unreadable(error))
        return source
    if path.suffix.lower() == ".ipynb":
        _add_cells(source, data)
    elif b"\0" in data:
        source.problems.append("It has NUL bytes, as UTF-16 does. Save it as UTF-8.")
    else:
        try:
            source.parts.append((None, _parse(data)))  # Python itself works out the encoding.
        except _UNPARSABLE:
            _add_code(source, None, data.decode("utf-8-sig", errors="replace"))
    return source


def _add_cells(source: SourceFile, data: bytes) -> None:
    try:
        notebook = json.loads(data)
        sheets = notebook.get("worksheets") or [notebook]  # Before version 4 of the format.
        cells = [
            (number, "".join(cell.get("source") or cell.get("input") or ""))
            for number, cell in enumerate((c for sheet in sheets for c in sheet["cells"]), 1)
            if cell.get("cell_type") == "code"
        ]
    except (ValueError, RecursionError) as error:
        source.problems.append(f"It is not valid JSON, so it is no notebook: {error}.")
        return
    except (AttributeError, KeyError, TypeError):
        source.problems.append("It has no list of cells, so it is no notebook.")
        return
    for number, code in cells:
        if (magic := _CELL_MAGIC.match(code)) is None or magic[1] in _PYTHON_MAGICS:
            _add_code(source, number, code)


def _add_code(source: SourceFile, cell: int | None, code: str) -> None:
    """Add code that may have IPython's syntax, a mistake, or syntax that is too new for us."""
    code = re.sub(r"\r\n?", "\n", code)
    with suppress(*_UNPARSABLE):
        source.parts.append((cell, _parse(code)))
        return
    code = _MAGIC.sub(lambda found: f"{found[1]}pass" + "\n" * found[0].count("\n"), code)
    try:
        source.parts.append((cell, _parse(textwrap.dedent(code))))
    except _UNPARSABLE as error:
        where = f"Cell {cell}" if cell else "It"
        line = f" at line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        source.problems.append(f"{where} cannot be parsed{line}, so only its imports were read.")
        source.parts.append((cell, _imports(code)))


def _imports(code: str) -> ast.Module:
    statements, line, position = [], 0, 0
    for found in _IMPORT.finditer(code):
        line, position = line + code.count("\n", position, found.start()), found.start()
        with suppress(*_UNPARSABLE):
            statements += ast.increment_lineno(_parse(found[1]), line).body
    return ast.Module(statements, [])


def _parse(code: str | bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Such as those about escapes in the project's strings.
        return ast.parse(code)
