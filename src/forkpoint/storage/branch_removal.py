"""Removing a named branch, and the checkpoints that no other line of history descends from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from forkpoint.storage.records import Branch, Checkpoint
from forkpoint.storage.retention import PruneReport, Pruning
from forkpoint.storage.session import Session


def remove_branch(session: Session, name: str, is_original: bool) -> PruneReport:
    """The branch is not checked out. `is_original` says that it is the line the thread began on."""
    branch = session.branches.pop(name)
    reader = session.reader()
    by_tick = {checkpoint.tick: checkpoint for page in reader.pages("") for checkpoint in page}
    others = {other.id for other in session.branches.values()}
    tips = [session.head, *(other.tip for other in session.branches.values())]
    needed = set(
        _ancestry(by_tick, [*tips, *(t for t, c in by_tick.items() if c.branch in others)])
    )
    # What it ran while it was checked out has no branch id. Its own id is the tick of its start.
    # Before that, an earlier deletion may have left checkpoints behind only for this branch.
    deleted = {other.id for other in session.deleted}
    own = {
        tick
        for tick in _ancestry(by_tick, [branch.tip])
        if is_original or tick > branch.id or by_tick[tick].branch in deleted
    }
    gone: set[int] = set()
    for tick, checkpoint in sorted(by_tick.items()):
        is_own = tick in own or checkpoint.branch == branch.id or checkpoint.parent in gone
        if is_own and tick not in needed:
            gone.add(tick)
    ids = {by_tick[tick].id for tick in gone}

    def is_kept(checkpoint: Checkpoint) -> bool:
        nesting = checkpoint.nesting
        return (nesting.parents.get("") if nesting else checkpoint.id) not in ids

    pruning = Pruning(reader)
    kept = pruning.keep_where(is_kept, reads_metadata=False)
    spans, report = pruning.sweep()
    session.erase(spans)
    blank = branch._replace(node=None, error=None)  # Its error could hold the deleted values.
    session.deleted = _still_named([*session.deleted, blank], session.branches.values(), kept)
    return report


def _ancestry(by_tick: Mapping[int, Checkpoint], starts: Iterable[int]) -> Iterator[int]:
    seen: set[int] = set()
    for start in starts:
        tick = start
        while tick in by_tick and tick not in seen:
            seen.add(tick)
            yield tick
            tick = by_tick[tick].parent


def _still_named(
    deleted: list[Branch], branches: Iterable[Branch], kept: list[Checkpoint]
) -> list[Branch]:
    """The deleted branches that a checkpoint was written on, or that another branch is based on."""
    named = {*(checkpoint.branch for checkpoint in kept), *(branch.base for branch in branches)}
    for branch in sorted(deleted, reverse=True):  # A base is older than its branch.
        if branch.id in named:
            named.add(branch.base)
    return [branch for branch in deleted if branch.id in named]
