"""Turning a place into a pytest file."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from forkpoint.errors import UnknownPlaceError
from forkpoint.storage.records import task_node
from forkpoint.storage.task_log import WHOLE_STEP
from forkpoint.timeline.loading.project_file import ProjectTarget
from forkpoint.timeline.places import Place
from forkpoint.timeline.replay import recording
from forkpoint.timeline.replay.settings import Progress

_TEMPLATE = '''\
"""Made by `forkpoint make-test`. It runs the app from a stored state, with no model going live.

{calls}
"""

import sys
{imports}from pathlib import Path

from forkpoint.timeline import {names}replay_fixture

HERE = Path(__file__).resolve().parent
sys.path[:0] = [{folders}]


def test_{name}():
    result = replay_fixture(
        HERE / {fixture!r},
        {reference!r},
        {app},
        tools="offline",
{options}    )
{check}
'''
_RUNS_NOTHING = (
    "No tool or task really runs: each gets its recorded result or a stub, or is refused."
)
_REALLY_RUNS = (
    "WARNING: the tools and tasks in `live` below REALLY RUN each time, with their side effects.\n"
    'To prevent that, move them to stubs={"name": function}. Any other call is reused or refused.'
)
_NO_FAILURE = "    assert result.error is None, result.error.traceback"


def failed_calls(place: Place) -> list[str]:
    """The tools and tasks that failed after a place. They have no result for a test to reuse."""
    calls = recording.recorded_calls(place, recording.steps_after(place))
    called = [call.called for call in calls if call.called.kind != "model"]
    answered = {
        call.key for call in called if call.key and (call.value is not None or call.reenters)
    }
    return sorted({call.name for call in called if call.key not in answered})


def fixture_for(test: Path, place: Place, named: str) -> Path:
    """The file beside a test that holds its thread. Raises if no test can be written there."""
    fixture = test.with_suffix(".forkpoint")
    if test.suffix != ".py":
        raise ValueError(f"A test file's name ends in .py, and {test.name!r} does not.")
    if not place.point.checkpoint.tasks:
        raise UnknownPlaceError(f"No node runs after {named}. Name an earlier step or a node.")
    for path in (test, fixture):
        if path.exists():
            raise FileExistsError(f"{path} already exists. Remove it, or choose another name.")
    return fixture


def source_code(
    file: Path,
    fixture: Path,
    place: Place,
    app: str,
    bad: str | None,
    settings: Mapping[str, Any],
) -> str:
    """`settings` are for `replay_fixture`, with the names of a context and of stubs as values."""

    def from_here(path: Path, suffix: str = "") -> str:
        relative = Path(os.path.relpath(path, file.resolve().parent)).as_posix()
        return f"str(HERE / {relative + suffix!r})"

    folders: dict[Path, None] = {}
    if project := ProjectTarget.parse(app):
        target = from_here(project.file.absolute(), f":{project.name}" if project.name else "")
    else:
        source, name = _split(app)
        folders[Path.cwd()] = None
        is_file = source.endswith(".py")
        target = (
            from_here(Path(source).expanduser().resolve(), f":{name}") if is_file else repr(app)
        )
    check = _NO_FAILURE
    if bad is not None:
        check += f"\n    assert not {_expression(bad, folders)}(result.values)"
    options = {name: repr(value) for name, value in settings.items() if value}
    if stubs := settings.get("stubs"):
        pairs = (f"{name!r}: {_expression(stub, folders)}" for name, stub in stubs.items())
        options["stubs"] = f"{{{', '.join(pairs)}}}"
    if isinstance(context := settings.get("context"), str):
        options["context"] = f"context_from({_expression(context, folders)}, {place.thread_id!r})"
    lines = "".join(f"        {name}={code},\n" for name, code in options.items())
    return _TEMPLATE.format(
        calls=_REALLY_RUNS if settings.get("live") else _RUNS_NOTHING,
        options=lines,
        names="context_from, " * isinstance(context, str),
        imports=""
        if "import_module(" not in lines + check
        else "from importlib import import_module\n",
        folders=", ".join(map(from_here, folders)),
        name=re.sub(r"[^A-Za-z0-9]+", "_", file.stem.removeprefix("test_")),
        fixture=fixture.name,
        reference=f"{place.branch}:" * bool(place.branch) + place.point.checkpoint.short_id,
        app=target,
        check=check,
    )


def _split(target: str) -> tuple[str, str]:
    module, _, name = target.rpartition(":")
    if not module or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(
            f"Write module:name or file.py:name, as in agent.py:graph, not {target!r}."
        )
    return module, name


def _expression(target: str, folders: dict[Path, None]) -> str:
    """Python code for `module:name` or `file.py:name`. Add the folder that it is imported from."""
    module, name = _split(target)
    folder = Path.cwd()
    if module.endswith(".py"):
        path = Path(module).expanduser().resolve()
        folder, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
        while (folder / "__init__.py").is_file():
            folder, parts = folder.parent, [folder.name, *parts]
        module = ".".join(parts)
    folders[folder] = None
    return f"import_module({module!r}).{name}"


def stop_after_failure(place: Place, stop: Callable[[], None]) -> Progress | None:
    """Call `stop` once the nodes that failed on this line have succeeded.

    Nothing after them was ever recorded, so going on would make real calls.
    """
    steps = recording.steps_after(place)
    failed_at = next((n for n, step in enumerate(steps) if _failed_nodes(step)), None)
    if failed_at is None:
        return None
    failed = _failed_nodes(steps[failed_at])
    before = [step for step in steps[:failed_at] if not step.is_superseded]
    names = [
        task_node(t) for step in [*before, steps[failed_at]] for t in step.point.checkpoint.tasks
    ]
    left = Counter(name for name in names if name in failed)

    def watch(namespace: tuple[str, ...], event: dict[str, Any]) -> None:
        task = event["payload"]
        if not namespace and event["type"] == "task_result" and not task["interrupts"]:
            left[task["name"]] -= 1
            if all(count <= 0 for count in left.values()):
                stop()

    return watch


def _failed_nodes(step: recording.RecordedStep) -> set[str]:
    checkpoint, log = step.point
    failed = [i for i in log.failed if i != WHOLE_STEP and not log.is_done(i)]
    return {task_node(checkpoint.tasks[index]) for index in failed}
