"""The writes to a long-term store that a line holds back, and applying them."""

from __future__ import annotations

from itertools import takewhile

from forkpoint.codec import thaw
from forkpoint.engine.application import Application
from forkpoint.engine.driver.effects import Program
from forkpoint.storage.reader import ThreadReader
from forkpoint.storage.records import Branch, Root
from forkpoint.storage.session import Session
from forkpoint.store import operations
from forkpoint.store.recorded_line import LoggedAccess
from forkpoint.store.recording import unrecorded
from forkpoint.timeline.places import lineage
from forkpoint.timeline.replay import recording


def held_writes(reader: ThreadReader, root: Root, name: str | None) -> list[LoggedAccess]:
    """The last write of each item on a branch's line, if it was held and is not applied yet."""
    return [write for write in last_writes(reader, root, name) if write.accessed.held is not None]


def last_writes(reader: ThreadReader, root: Root, name: str | None) -> list[LoggedAccess]:
    """The last write of each item since a branch's line first was a trial."""
    if (branch := root.branches.get(name or "")) is None:
        return []
    last: dict[object, LoggedAccess] = {}
    for tick, write in _line_writes(reader, root, branch):
        item = write.accessed.held or "", write.address
        last.pop(item, None)
        last[item] = as_it_stands(write, tick, branch)
    return list(last.values())


def as_it_stands(access: LoggedAccess, tick: int, branch: Branch | None) -> LoggedAccess:
    """A write that was logged as held, at this tick, is real once the branch has applied it."""
    is_applied = branch is not None and tick <= branch.applied
    return access._replace(accessed=access.accessed._replace(held=None)) if is_applied else access


def note_applied(session: Session, name: str) -> None:
    """Mark a branch's writes applied on every branch that shares them, so none is made twice."""
    reader, root = session.reader(), session.root()
    applied = {w.accessed.started for _, w in _line_writes(reader, root, root.branches[name])}
    for other, branch in list(root.branches.items()):
        shared = [t for t, w in _line_writes(reader, root, branch) if w.accessed.started in applied]
        session.branches[other] = branch._replace(applied=max([branch.applied, *shared]))


def _line_writes(
    reader: ThreadReader, root: Root, branch: Branch
) -> list[tuple[int, LoggedAccess]]:
    oldest = min(each.id for each in (*root.branches.values(), *root.deleted))
    line = takewhile(lambda checkpoint: checkpoint.tick > oldest, lineage(reader, "", branch.tip))
    # A line that was the head goes on as a trial from a checkpoint without a branch.
    first = min((c.parent or c.tick for c in line if c.branch), default=branch.tip)
    steps = recording.root_steps(reader, first, branch.tip)
    return recording.store_writes(reader, steps)


def apply(app: Application, writes: list[LoggedAccess]) -> Program[None]:
    """Make held writes in the app's stores. All are checked before the first is made."""
    stores, requests = app.stores(), []
    for write in writes:
        request, name = write.image["request"], write.accessed.held
        what = f"The write of {request['key']!r} in {tuple(request['namespace'])} by {write.node!r}"
        if not write.accessed.is_whole:
            raise ValueError(
                f"{what} has a value that could not be stored, or is from a redacted export. "
                "Nothing was applied. Fork again, or check the branch out without its writes."
            )
        if name is None or name not in stores:
            raise ValueError(
                f"{what} is for a store that the app is not compiled with. Nothing was applied. "
                "Pass that store to compile(), and fork again."
            )
        requests.append((stores[name], thaw(request, app.classes, strict=True)))
    for store, request in requests:
        yield from unrecorded(operations.apply(store, request))
