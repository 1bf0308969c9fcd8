"""Named branches: starting one, with or without edits, and making one the head."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from itertools import count, takewhile
from typing import Any

from forkpoint.codec import Classes, Placeholder, equal, freeze, thaw
from forkpoint.engine.application import Application
from forkpoint.errors import UnknownPlaceError
from forkpoint.storage.branch_removal import remove_branch
from forkpoint.storage.contract import Summary
from forkpoint.storage.fork_writer import Forker, ancestry
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import (
    Branch,
    Checkpoint,
    Root,
    Stored,
    TaskKind,
    task_kind,
    task_node,
)
from forkpoint.storage.retention import PruneReport
from forkpoint.storage.revisions import Chain
from forkpoint.storage.saver import BaseCheckpointSaver, storable_text
from forkpoint.storage.session import Session
from forkpoint.store.recorded_line import LoggedAccess
from forkpoint.timeline.paths import format_path, parse_path
from forkpoint.timeline.places import MAIN, Place, address, lineage, suggestion
from forkpoint.timeline.replay.store_writes import held_writes, note_applied

_NAME = re.compile(r"(?!-?\d+$)\w[\w./-]{0,63}")


def start_branch(
    saver: BaseCheckpointSaver,
    place: Place,
    name: str | None,
    prefix: str,
    edits: Mapping[str, Any],
    app: Application | None,
) -> str:
    """Fork `place` onto a new branch, named `name` or else after `prefix`. Return the name."""
    with saver._session(place.thread_id) as session:
        reader, target = session.reader(), place.point.checkpoint
        path = ancestry(reader, reader.require(target.namespace, target.id))
        edit = partial(_edited_state, session, reader, target, edits, app) if edits else None
        return open_branch(session, reader, path, name, prefix, edit)


def open_branch(
    session: Session,
    reader: ThreadReader,
    path: Sequence[Point],
    name: str | None,
    prefix: str,
    edit: Callable[[], Stored] | None = None,
) -> str:
    """Fork the last of `path`, an ancestry. `edit` stores the state that the fork gets."""
    root = path[0].checkpoint
    name = _free_name(session, reader.shape(root)["nodes"], name, prefix)
    state = edit() if edit else None
    head = session.branches.get(session.checked_out or "")
    base = root.branch or (head and head.id)  # What the checked-out branch runs has no branch id.
    applied = sum(b.applied for b in (*session.branches.values(), *session.deleted) if b.id == base)
    branch = Branch(session.tick(), root.tick, root.branch, False, "paused", applied=applied)
    session.branches[name] = branch
    session.work_on(name)
    Forker(session, reader, run_metadata(reader, root), state).replay(path)
    pending = [task_node(task) for task in root.tasks if task_kind(task) != TaskKind.HELD]
    session.report(Summary("paused", storable_text(pending[0])) if pending else Summary("done"))
    return name


def origin(place: Place) -> Place | None:
    """Where a trial branch was forked, on the line that it left. None on the thread's own line."""
    reader, root = place.reader, place.reader.root
    if place.branch in (None, root.checked_out):
        return None
    branch = root.branches[str(place.branch)]
    start = next((c for c in lineage(reader, "", branch.tip) if c.tick < branch.id), None)
    for name, tip in [(None, root.head), *((n, b.tip) for n, b in root.branches.items())]:
        line = takewhile(lambda c: start and c.tick >= start.tick, lineage(reader, "", tip))
        is_base = name != place.branch and (
            not branch.base or (name and root.branches[name].id == branch.base)
        )
        if start and is_base and any(c.tick == start.tick for c in line):
            return Place(reader, reader.linked("", start.tick), name, tip)
    return place  # That line is gone, so nothing is recorded after this.


def run_metadata(reader: ThreadReader, checkpoint: Checkpoint) -> Stored | None:
    """The metadata of the run that led to a root checkpoint. An update has none of its own."""
    line = lineage(reader, "", checkpoint.tick)
    return next((c.metadata for c in line if c.metadata or c.source in ("input", "loop")), None)


def _free_name(session: Session, nodes: Sequence[str], name: str | None, prefix: str) -> str:
    taken = {MAIN, *session.branches}
    if name is None:
        return next(free for n in count(1) if (free := f"{prefix}-{n}") not in taken)
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"A branch cannot be named {name!r}. Use up to 64 letters, digits and the marks "
            "_ . / -, and not a bare number, which would read as a step."
        )
    if name in taken or name in nodes:
        what = "a branch" if name in taken else "a node"
        raise ValueError(
            f"Thread {session.thread_id!r} has {what} named {name!r}. Choose another name."
        )
    return name


def _edited_state(
    session: Session,
    reader: ThreadReader,
    checkpoint: Checkpoint,
    edits: Mapping[str, Any],
    app: Application | None,
) -> Stored:
    classes = app.classes if app else Classes()
    manifest, images = reader.state(checkpoint)
    images = {**(app.computed_state(reader, checkpoint) if app else {}), **images}
    declared = reader.shape(checkpoint)["keys"]
    values: dict[str, Any] = {}
    for text, value in edits.items():
        path = parse_path(text)
        if isinstance(declared, str):  # The state is one bare value.
            path = path if path[0] == declared else (declared, *path)
        key = path[0]
        known = [*([] if isinstance(declared, str) else declared), *manifest]
        if not isinstance(key, str) or key not in known:
            raise UnknownPlaceError(
                f"The state has no key {key!r}.{suggestion(str(key), known)} "
                f"Its keys are: {', '.join(dict.fromkeys(known))}."
            )
        _refuse_overwritten(reader, checkpoint, key, app)
        if key in (checkpoint.delta_keys or ()) and key not in images and len(path) > 1:
            raise ValueError(
                f"{key!r} is a DeltaChannel key, whose value only the graph's reducer can make. "
                f"Give the app, or set all of {key}."
            )
        current = values[key] if key in values else thaw(images.get(key), classes)
        values[key] = _replaced(current, path, 1, value)
    _validate(app and app.schema_at(reader, checkpoint), values)
    line, edited = session.clock, dict(manifest)
    for key, value in values.items():
        chain = Chain(images.get(key), manifest.get(key), line)
        edited[key] = chain.advance(freeze(value, f"state[{key!r}]"), session)
    return Chain(manifest, checkpoint.state, line).advance(edited, session)


def _refuse_overwritten(
    reader: ThreadReader, checkpoint: Checkpoint, key: str, app: Application | None
) -> None:
    """Refuse an edit that the checkpoint's pending input would replace before any node saw it."""
    writes = [write for write in checkpoint.input or () if write[0] == key]
    if not writes:
        return
    later = (c for page in reader.pages(checkpoint.namespace, checkpoint.tick + 1) for c in page)
    after = next((c for c in later if c.parent == checkpoint.tick and c.source == "loop"), None)
    advice = ""
    if all(len(write) == 2 for write in writes):  # A third item marks an Overwrite.
        merges = app.has_reducer(reader, checkpoint, key) if app else None
        if merges is None and after:  # Only a reducer leaves something other than what it got.
            reader.values.fetch([writes[-1][1]])
            stored = reader.state(after).images.get(key)
            merges = not equal(stored, reader.values.image(writes[-1][1])) or None
        if merges:
            return
        advice = f" If {key!r} has a reducer, give the app." if app is None else ""
    instead = (
        f"Fork step {after.step} instead, which has the input applied: "
        f"{address(reader.thread_id, after)}"
        if after
        else f"Run this step first, and then fork step {checkpoint.step + 1}"
    )
    raise ValueError(
        f"The input that is pending at step {checkpoint.step} sets {key!r}, and would overwrite "
        f"this edit. {instead}.{advice}"
    )


def _validate(schema: Any, edited: Mapping[str, Any]) -> None:
    """Refuse what a Pydantic state would refuse at the next node."""
    try:
        if hasattr(schema, "model_validate"):
            schema.model_validate(edited, by_name=True)
    except ValueError as error:
        for problem in getattr(error, "errors", list)():
            if problem["loc"] and problem["loc"][0] in edited:
                raise ValueError(f"{format_path(problem['loc'])}: {problem['msg']}.") from None


def _replaced(holder: Any, path: Sequence[str | int], depth: int, value: Any) -> Any:
    """`holder`, which is what the path leads to at this depth, with `value` at the path's end."""
    if depth == len(path):
        return value
    step, where = path[depth], format_path(tuple(path[:depth]))
    if isinstance(holder, Placeholder):
        raise ValueError(f"{where} is a {holder.name}. Give the app, so that its class is known.")
    is_position = isinstance(step, int) and isinstance(holder, list | tuple)
    if isinstance(holder, MutableMapping):
        names = list(holder)
    elif is_position:
        names = range(-len(holder), len(holder))  # type: ignore[assignment]
    else:
        fields = getattr(holder, "_fields", None) or getattr(holder, "__dataclass_fields__", ())
        names = [*fields, *getattr(holder, "__dict__", ())]
    if step not in names:
        size = f" It has {len(holder)} items." if is_position else ""
        near = suggestion(str(step), [] if is_position else map(str, names))
        raise UnknownPlaceError(
            f"{where} has no {step!r}.{size}{near} To add to it, set all of {where}."
        )
    if isinstance(holder, tuple):
        items, index = list(holder), step if is_position else holder._fields.index(step)  # type: ignore[attr-defined]
        items[index] = _replaced(items[index], path, depth + 1, value)  # type: ignore[index]
        return tuple.__new__(type(holder), items)
    if isinstance(holder, MutableMapping | list):
        holder[step] = _replaced(holder[step], path, depth + 1, value)  # type: ignore[index]
    else:
        inner = _replaced(getattr(holder, str(step)), path, depth + 1, value)
        object.__setattr__(holder, str(step), inner)  # Frozen classes too: this is a copy.
        getattr(holder, "__pydantic_fields_set__", set[Any]()).add(step)
    return holder


def check_out(
    saver: BaseCheckpointSaver,
    thread_id: str,
    name: str,
    apply: Callable[[list[LoggedAccess]], None] | None = None,
) -> str:
    """Make a branch the head, and return the name of the one that was.

    `apply` gets the store writes that it holds. If that raises, the head stays.
    """
    with saver._session(thread_id) as session:
        before = session.checked_out or MAIN
        if name != before and name not in session.branches:
            raise UnknownPlaceError(f"Thread {thread_id!r} has no branch {name!r}.")
        if apply and (writes := held_writes(session.reader(), session.root(), name)):
            apply(writes)
            note_applied(session, name)
        if name == before:
            return before
        if session.checked_out is None:
            session.branches[MAIN] = Branch(session.tick(), session.head, 0, True, *session.summary)
        branch = session.branches[name]
        _make_visible(session, branch)
        session.head, session.checked_out = branch.tip, name
        session.report(Summary(branch.status, branch.node, branch.error))
    return before


def _make_visible(session: Session, branch: Branch) -> None:
    """Its history may run through other named branches, and through deleted ones."""
    hidden = {other.id: other for other in (*session.branches.values(), *session.deleted)}
    shown, at = {}, branch.id
    while at in hidden:
        shown[at] = hidden.pop(at)._replace(visible=True)
        at = shown[at].base
    session.branches = {name: shown.get(b.id, b) for name, b in session.branches.items()}
    session.deleted = [shown.get(b.id, b) for b in session.deleted]


def branch_to_delete(root: Root, thread_id: str, place: str) -> str:
    """The name in THREAD@BRANCH. It raises unless that branch can be deleted."""
    name, head = place[len(thread_id) + 1 :].strip(), root.checked_out or MAIN
    others = [other for other in root.branches if other != head]
    if name == head:
        way = f"Check out another first: {', '.join(others)}" if others else "It is the only one"
        raise ValueError(
            f"Branch {name!r} is checked out as the head of thread {thread_id!r}, so it cannot be "
            f"deleted. {way}. To remove everything, delete the thread."
        )
    if name not in others:
        raise UnknownPlaceError(
            f"{place} does not name a branch. Give THREAD@BRANCH. The branches of thread "
            f"{thread_id!r} that can be deleted are: {', '.join(others) or 'none'}."
        )
    return name


def delete_branch(saver: BaseCheckpointSaver, thread_id: str, place: str) -> PruneReport:
    with saver._session(thread_id) as session:
        name = branch_to_delete(session.root(), thread_id, place)
        report = remove_branch(session, name, is_original=name == MAIN)
    saver._cache.forget(thread_id)
    saver._reclaim()
    return report
