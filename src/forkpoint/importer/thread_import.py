"""Importing one thread, whole or not at all, and deciding whether to when run again.

A thread that has moved on only in the source is written anew, so that a second import gives
exactly what a first one would.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from forkpoint.engine.blueprint import Blueprint
from forkpoint.errors import (
    DamagedRecordError,
    StoredClassError,
    ThreadBusyError,
    UnstorableValueError,
)
from forkpoint.importer.history import Draft, History
from forkpoint.importer.objects import ForeignGraph, Objects
from forkpoint.importer.report import NotImportable, Outcome, ThreadImport
from forkpoint.importer.tables import Tables, ThreadOutline
from forkpoint.interop.langgraph.task_logs import summary
from forkpoint.storage.backends.langgraph_check import note_imported, was_imported
from forkpoint.storage.contract import Span, ThreadStore
from forkpoint.storage.framing import seal, unseal
from forkpoint.storage.records import IMPORT_LANE, SHAPES_LANE
from forkpoint.storage.saver import BaseCheckpointSaver, thread_key
from forkpoint.storage.session import Session

_REFUSALS = (
    NotImportable,
    DamagedRecordError,
    StoredClassError,
    ThreadBusyError,
    UnstorableValueError,
)
# What reading data of an unexpected form raises.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_TO_REPLACE = "To take the source's, delete the thread here and import it with --thread"


class Receipt(NamedTuple):
    """The one record of IMPORT_LANE: how an import left the thread, and what the source had."""

    clock: int
    head: int
    fingerprint: bytes
    newest_id: str
    checkpoints: int
    needs_app: bool = False
    """Part of its state takes reducers to make, so an import with the app does it again."""

    @classmethod
    def read(cls, store: ThreadStore, thread_id: str) -> Receipt | None:
        (found,) = store.read(thread_id, [Span(IMPORT_LANE)])
        return cls(*unseal(found[0], thread_id)) if found else None


class ThreadImporter:
    def __init__(
        self,
        tables: Tables,
        saver: BaseCheckpointSaver,
        app: Blueprint | None,
        foreign: ForeignGraph | None = None,
    ) -> None:
        self._tables, self._saver, self._app = tables, saver, app
        self._objects, self._foreign = Objects(app, foreign), foreign

    def run(
        self, thread_id: str, is_named: bool, progress: Callable[[int, int], None]
    ) -> ThreadImport:
        """`is_named` brings back a thread that was deleted here."""
        try:
            key = thread_key(thread_id)
        except ValueError as error:
            return ThreadImport(thread_id, "refused", reason=str(error))
        try:
            with self._tables.snapshot():
                return self._import(key, is_named, progress)
        except _REFUSALS as error:
            reason = str(error).rstrip(".")
        except _MALFORMED as error:
            reason = f"its rows are damaged, or not LangGraph's ({type(error).__name__})"
        return ThreadImport(key, "refused", reason=f"{reason[0].upper()}{reason[1:]}.")

    def _import(
        self, key: str, is_named: bool, progress: Callable[[int, int], None]
    ) -> ThreadImport:
        store, outline = self._saver.store, self._tables.outline(key)
        # Asked first without the lease, so as not to wait for a run only to leave it alone.
        receipt, is_known = Receipt.read(store, key), was_imported(store, key)
        if receipt is None and is_known and not is_named:
            return ThreadImport(key, "deleted")
        if (
            receipt
            and receipt.fingerprint == outline.fingerprint
            and not (receipt.needs_app and self._app)
        ):
            result = ThreadImport(key, "unchanged")
        else:
            with self._saver._session(key) as session:
                result = self._replace(session, outline, progress)
            self._saver._cache.forget(key)
        if not is_known:
            note_imported(store, key)
        return result

    def _replace(
        self, session: Session, outline: ThreadOutline, progress: Callable[[int, int], None]
    ) -> ThreadImport:
        key, entries = session.thread_id, outline.entries
        lanes, is_update = session.store.lanes(key), bool(session.head)
        if is_update:
            _require_untouched(session, outline, lanes)
        draft = Draft(session)
        history = History(
            self._tables, key, entries, draft, self._app, self._objects, self._foreign
        )
        for done, entry in enumerate(entries, 1):
            history.add(entry)
            progress(done, len(entries))
        head, before = history.finish(), self._tables.size(key)
        shapes = history.shapes()
        for fingerprint, shape in dict(shapes).items():
            draft.stage(seal(SHAPES_LANE, fingerprint, [shape]))
        tick = head.checkpoint.tick
        receipt = Receipt(session.clock, tick, outline.fingerprint, entries[-1].id, len(entries))
        receipt = receipt._replace(needs_app=history.needs_app and self._app is None)
        draft.stage(seal(IMPORT_LANE, 0, receipt))
        # New values are in new lanes. All else is erased and written in one commit.
        session.erase([Span(lane) for lane in lanes])
        for record in draft.held:
            session.stage(record)
        session.relabel(draft.labels)
        session.head, session.answered = tick, draft.answered
        session.nonce = head.checkpoint.nonce or 1
        session.shapes = [fingerprint for fingerprint, _ in shapes]
        session.report(summary(head, "paused"))
        outcome: Outcome = "updated" if is_update else "imported"
        return ThreadImport(
            key, outcome, len(entries), before, draft.size, notes=tuple(draft.notes)
        )


def _require_untouched(session: Session, outline: ThreadOutline, lanes: Sequence[int]) -> None:
    """Refuse if writing the thread anew would lose anything."""
    receipt = Receipt.read(session.store, session.thread_id)
    if receipt is None:
        raise NotImportable(f"a different thread has this id here. {_TO_REPLACE}")
    # Not from the clock, which an import that was killed has moved too.
    spans = [Span(lane) for lane in lanes if lane < SHAPES_LANE]
    found = session.store.read(session.thread_id, spans)
    newest = max(record.position & 0xFFFF_FFFF for records in found for record in records)
    if newest > receipt.clock or session.head != receipt.head or session.branches:
        raise NotImportable(f"it has moved on both here and in the source. {_TO_REPLACE}")
    if sum(entry.id <= receipt.newest_id for entry in outline.entries) < receipt.checkpoints:
        raise NotImportable(f"the source has lost checkpoints that were imported. {_TO_REPLACE}")
