"""Removing the checkpoints of some runs, as LangGraph's server does for a rollback."""

from __future__ import annotations

from collections.abc import Collection

from forkpoint.interop.langgraph.converter import Converter
from forkpoint.interop.langgraph.remainder import read_metadata
from forkpoint.interop.langgraph.task_logs import summary
from forkpoint.interop.langgraph.visits import GraphInfo
from forkpoint.langgraph.reading import matching
from forkpoint.storage.reader import ThreadReader
from forkpoint.storage.records import Checkpoint
from forkpoint.storage.retention import Pruning
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.storage.session import Session


def delete_runs(storage: BaseCheckpointSaver, run_ids: Collection[str]) -> None:
    """Whatever a remaining checkpoint needs stays, and so do the ends of named branches."""
    for thread_id in [info.thread_id for info in storage.list_threads()] if run_ids else ():
        reader = ThreadReader(storage.store, thread_id)
        found = matching(
            reader, None, None, lambda metadata: str(metadata.get("run_id")) in run_ids
        )
        if reader.root.nonce and next(found, None):
            with storage._session(thread_id) as session:
                _delete_from(session, run_ids)


def _delete_from(session: Session, run_ids: Collection[str]) -> None:
    reader = session.reader()
    tips = {branch.tip for name, branch in session.branches.items() if name != session.checked_out}

    def is_kept(checkpoint: Checkpoint) -> bool:
        run_id = read_metadata(reader, checkpoint).get("run_id")
        return checkpoint.tick in tips or str(run_id) not in run_ids

    pruning = Pruning(reader)
    kept = pruning.keep_where(is_kept)
    ticks = [c.tick for c in kept if not c.nesting and reader.is_visible(c)]
    if not kept:
        session.head = session.nonce = 0  # Closing it now removes the thread.
    elif session.head not in ticks:
        session.move_tip(max(ticks, default=0))
        if head := reader.at("", session.head):
            visit = Converter(session, lambda name: GraphInfo(0)).restore(reader, head)
            session.report(summary(visit, "paused"))
    session.erase(pruning.sweep()[0])
