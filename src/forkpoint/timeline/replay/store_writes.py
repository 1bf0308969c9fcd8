"""The writes to a long-term store that a line holds back, and applying them."""

from __future__ import annotations

from itertools import takewhile

from forkpoint.codec import thaw
from forkpoint.engine.application import Application
from forkpoint.engine.driver.effects import Program
from forkpoint.storage.reader import ThreadReader
from forkpoint.storage.records import Root
from forkpoint.store import overlay
from forkpoint.store.overlay import LoggedAccess
from forkpoint.store.recording import unrecorded
from forkpoint.timeline.places import lineage
from forkpoint.timeline.replay import recording


def held_writes(reader: ThreadReader, root: Root, name: str | None) -> list[LoggedAccess]:
    """The last write of each item on a branch's line, if it was held and is not applied yet."""
    if (branch := root.branches.get(name or "")) is None:
        return []
    oldest = min(each.id for each in (*root.branches.values(), *root.deleted))
    line = takewhile(lambda checkpoint: checkpoint.tick > oldest, lineage(reader, "", branch.tip))
    # A line that was the head goes on as a trial from a checkpoint without a branch.
    first = min((c.parent or c.tick for c in line if c.branch), default=branch.tip)
    steps = recording.root_steps(reader, first, branch.tip)
    last: dict[object, tuple[int, LoggedAccess]] = {}
    for tick, write in recording.store_accesses(reader, steps, writes_in_effect=True):
        request = write.image["request"]
        address = write.accessed.held or "", *request["namespace"], request["key"]
        last.pop(address, None)
        last[address] = tick, write
    return [w for tick, w in last.values() if w.accessed.held is not None and tick > branch.applied]


def apply(app: Application, writes: list[LoggedAccess]) -> Program[None]:
    """All are checked before the first is made."""
    stores, requests = app.stores(), []
    for write in writes:
        request, name = write.image["request"], write.accessed.held
        what = f"The write of {request['key']!r} in {tuple(request['namespace'])} by {write.node!r}"
        if not write.accessed.is_whole:
            raise ValueError(f"{what} has a value that could not be stored. Nothing was applied.")
        if name is None or name not in stores:
            raise ValueError(
                f"{what} is for a store that the app is not compiled with. Nothing was applied. "
                "Pass that store to compile(), and fork again."
            )
        requests.append((stores[name], thaw(request, app.classes, strict=True)))
    for store, request in requests:
        yield from unrecorded(overlay.apply(store, request))
