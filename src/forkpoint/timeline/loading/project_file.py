"""A langgraph.json: its graphs, its local dependencies and its environment."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from forkpoint.errors import AppLoadError, ForkpointWarning
from forkpoint.timeline.loading.imports import is_file_name, search_first
from forkpoint.timeline.places import suggestion

_TARGET = re.compile(r"(.*?\.json)(?::(.*))?", re.DOTALL | re.IGNORECASE)
_EXAMPLE = '"graphs": {"agent": "./agent.py:graph"}'


class ProjectTarget(NamedTuple):
    file: Path
    name: str | None

    @classmethod
    def parse(cls, target: str) -> ProjectTarget | None:
        """The parts of FILE.json or FILE.json:NAME, or None for any other target."""
        if (found := _TARGET.fullmatch(target)) is None:
            return None
        file, name = Path(os.path.expanduser(found[1])), found[2] or None
        is_dotted = all(part.isidentifier() for part in found[1].split("."))
        if name and is_dotted and found[1] != "langgraph.json" and not file.exists():
            return None  # A module that is called json, as in formats.json:graph.
        return cls(file, name)


class ProjectFile:
    """Every path in the file is relative to its folder."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.folder = Path(os.path.abspath(file)).parent
        settings = _read_json(file)
        if not isinstance(settings, dict) or not isinstance(settings.get("graphs"), dict):
            settings = {}
        if not settings.get("graphs"):
            raise AppLoadError(f"{file} names no graphs. Add some, as in {_EXAMPLE}.")
        self._settings: dict[str, Any] = settings
        self.names: list[str] = list(settings["graphs"])

    def target_of(self, name: str | None) -> str:
        """A graph as module:name or file.py:name. Without a name, the only graph."""
        file, listing = self._file, ", ".join(self.names)
        if name is None and len(self.names) > 1:
            raise AppLoadError(
                f"{file} has several graphs: {listing}. Name one, as in {file}:{self.names[0]}"
            )
        name = name or self.names[0]
        if name not in self.names:
            near = suggestion(name, self.names)
            raise AppLoadError(f"{file} has no graph {name!r}.{near} Its graphs are: {listing}.")
        entry = self._settings["graphs"][name]
        target = entry.get("path") if isinstance(entry, dict) else entry
        if not isinstance(target, str) or ":" not in target:
            raise AppLoadError(
                f"In {file}, graph {name!r} is {json.dumps(entry)}. "
                f"Give its file and its variable, as in {_EXAMPLE}."
            )
        source, _, variable = target.replace("\\", "/").rpartition(":")
        if not is_file_name(source):
            return target
        if not (path := self._path(source)).is_file() or path.suffix != ".py":
            raise AppLoadError(
                f"In {file}, graph {name!r} is in {source}, but there is no Python file {path}. "
                f"Paths are relative to the folder of {file.name}."
            )
        return f"{path}:{variable}"

    @contextmanager
    def activated(self) -> Iterator[None]:
        """Make the local dependencies importable, and set the variables until the block ends."""
        for folder in reversed(self._import_folders()):
            search_first(str(folder))
        variables = self._variables()
        before = {name: os.environ.get(name) for name in variables}
        if replaced := [name for name, old in before.items() if old not in (None, variables[name])]:
            _warn(f"The env of {self._file} replaces your value of {', '.join(replaced)}.")
        os.environ.update(variables)
        try:
            yield
        finally:
            for name, old in before.items():
                if old is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = old

    def _path(self, given: str) -> Path:
        return Path(os.path.normpath(self.folder / given.replace("\\", "/")))

    def _import_folders(self) -> list[Path]:
        listed = self._settings.get("dependencies") or []
        if not isinstance(listed, list) or not all(isinstance(entry, str) for entry in listed):
            raise AppLoadError(f'In {self._file}, "dependencies" must be a list, such as ["."].')
        folders = []
        # The other entries are the names of installed packages.
        for folder in filter(os.path.isdir, map(self._path, listed)):
            is_package = (folder / "__init__.py").is_file()
            folders += [folder.parent] if is_package else [folder, folder / "src"]
        return [folder for folder in folders if folder.is_dir()]

    def _variables(self) -> dict[str, str]:
        env = self._settings.get("env") or {}
        if isinstance(env, list) and all(str(name).isidentifier() for name in env):
            return {}  # LangGraph Studio lists only the names, and keeps the values elsewhere.
        values = self._read_env_file(self._path(env)) if isinstance(env, str) else env
        if not isinstance(values, dict):
            raise AppLoadError(
                f'In {self._file}, "env" must be a path, such as ".env", or an object of variables.'
            )
        variables = {
            name: value if isinstance(value, str) else json.dumps(value)
            for name, value in values.items()
            if value is not None
        }
        for name, value in variables.items():
            if not name or "=" in name or "\0" in name + value:
                raise AppLoadError(
                    f"The env of {self._file} has a variable that cannot be set, {name[:40]!r}. "
                    "A name has no '=', and a file is saved as UTF-8."
                )
            try:
                os.fsencode(name + value)
            except UnicodeEncodeError as error:
                raise AppLoadError(
                    f"In the env of {self._file}, {name} has a character that this locale's "
                    f"encoding, {error.encoding}, lacks. Set PYTHONUTF8=1."
                ) from error
        return variables

    def _read_env_file(self, path: Path) -> dict[str, str | None]:
        from dotenv import dotenv_values

        try:
            with path.open(encoding="utf-8-sig") as stream:
                return dict(dotenv_values(stream=stream))
        except FileNotFoundError:
            # It is seldom under version control, and CI sets the variables in another way.
            _warn(f"{self._file} names the env file {path}, which does not exist.")
            return {}
        except OSError as error:
            raise AppLoadError(f"Cannot read the env file {path}: {error.strerror}.") from error
        except UnicodeDecodeError as error:
            raise AppLoadError(f"The env file {path} is not UTF-8. Save it as UTF-8.") from error


def _read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())  # Given bytes, it recognises a BOM and UTF-16.
    except OSError as error:
        where = "" if file.is_absolute() else f" The current folder is {os.getcwd()}."
        raise AppLoadError(f"Cannot read {file}: {error.strerror}.{where}") from error
    except json.JSONDecodeError as error:
        raise AppLoadError(
            f"{file} is not valid JSON: line {error.lineno}, column {error.colno}: "
            f"{error.msg.removesuffix(' at')}. JSON allows no comments and no trailing commas."
        ) from error
    except UnicodeDecodeError as error:
        raise AppLoadError(f"{file} is not UTF-8. Save it as UTF-8.") from error


def _warn(message: str) -> None:
    warnings.warn(message, ForkpointWarning, stacklevel=2)
