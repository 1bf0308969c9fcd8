"""Bringing threads in: from LangGraph's databases, or from a file that `forkpoint export` made."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from forkpoint.errors import StorageError, UnknownThreadError
from forkpoint.importer.report import ImportProgress, ImportReport, ThreadImport
from forkpoint.storage.backends.open_store import _POSTGRES, open_store
from forkpoint.storage.saver import BaseCheckpointSaver, thread_key

if TYPE_CHECKING:
    from forkpoint.importer.tables import Tables
    from forkpoint.langgraph import ForkpointSaver
    from forkpoint.storage.saver import ThreadId

__all__ = ["ImportProgress", "ImportReport", "import_threads"]

_Location = str | os.PathLike[str]
_Listener = Callable[[ImportProgress], object]


def import_threads(
    source: _Location,
    db: BaseCheckpointSaver | ForkpointSaver | _Location,
    *,
    app: Any = None,
    thread: ThreadId | None = None,
    progress: _Listener | None = None,
) -> ImportReport:
    """Copy threads in from a LangGraph database or from an exported file.

    The items of LangGraph's store come along, unless `thread` is given. What cannot be carried
    over exactly raises nothing: it is in the report's `refused` or `items_refused`.

    Args:
        source: A LangGraph SQLite file or PostgreSQL URL, which may be `db` itself, or an exported
            thread.
        db: The destination: a saver, a SQLite path or a PostgreSQL URL.
        app: The graph, for its classes and shape. One of forkpoint's gives its reducers too.
        thread: The one thread of a database to import, or a new id for an exported one.
        progress: Called with an `ImportProgress` as LangGraph threads are copied.

    Example:
        report = import_threads("checkpoints.sqlite", "forkpoint.db", app=graph)
        print(report.imported, report.refused)
    """
    from forkpoint.applications import is_graph

    if app is not None and not is_graph(app):
        raise TypeError(
            f"app is a compiled graph, not {type(app).__module__}.{type(app).__name__}."
        )
    location, key = os.fspath(source), None if thread is None else thread_key(thread)
    report = ImportReport()
    with ExitStack() as opened:
        if isinstance(db, str | os.PathLike):
            db = opened.enter_context(BaseCheckpointSaver(open_store(db)))
        elif not isinstance(db, BaseCheckpointSaver):
            if not isinstance(getattr(db, "storage", None), BaseCheckpointSaver):
                raise TypeError(f"db is a path, URL or a forkpoint saver, not {type(db).__name__}.")
            db = db.storage
        if (tables := _open_tables(location)) is None:
            report.add(_import_export(location, db, key))
        else:
            opened.enter_context(closing(tables))
            has_items = key is None and _import_items(tables, db, report)
            if tables.is_langgraph() or not has_items:
                for result in _import_tables(tables, db, app, key, progress or (lambda _: None)):
                    report.add(result)
    return report


def _import_items(tables: Tables, saver: BaseCheckpointSaver, report: ImportReport) -> bool:
    """Whether the source has the table of LangGraph's store."""
    from forkpoint.importer.items import has_items, import_items
    from forkpoint.storage.backends.sql import SqlStore
    from forkpoint.storage.encrypted_store import backend_of, keys_of
    from forkpoint.store.item_table import ItemTable

    if not has_items(tables):
        return False
    if isinstance(threads := backend_of(saver.store), SqlStore):
        import_items(tables, ItemTable(threads, keys_of(saver.store)), report)
    elif tables.number("SELECT count(*) FROM store"):
        report.items_refused["*"] = "Items can be imported only into SQLite or PostgreSQL."
    return True


def _open_tables(location: str) -> Tables | None:
    """None for an exported thread."""
    from forkpoint.importer.sqlite import MAGIC, SqliteTables
    from forkpoint.timeline.export import export_file

    if _POSTGRES.match(location):
        from forkpoint.importer.postgres import PostgresTables

        return PostgresTables(location)
    if "://" in location:  # It is not repeated, since it may hold a password.
        raise StorageError("The source is a path, or a URL that starts with postgresql://.")
    path = os.path.expanduser(location)
    start = _first_bytes(path, len(export_file.MAGIC))
    if start == export_file.MAGIC:
        return None
    if start is not None and not start.startswith(MAGIC):
        raise StorageError(f"{location} is neither a SQLite database nor an exported thread.")
    return SqliteTables(path)


def _first_bytes(path: str, count: int) -> bytes | None:
    """None for a database's file, which must be opened only through SQLite."""
    from forkpoint.storage.backends.sqlite.files import belongs_to_database

    if belongs_to_database(path):
        return None
    try:
        with open(path, "rb") as file:
            return file.read(count)
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from error


def _import_export(path: str, saver: BaseCheckpointSaver, thread_id: str | None) -> ThreadImport:
    from forkpoint.storage.retention import all_records
    from forkpoint.timeline.inspector import Inspector

    bundle = Inspector(saver).import_file(path, thread_id)
    size = sum(len(record.data) for record in all_records(saver.store, bundle.thread_id))
    return ThreadImport(bundle.thread_id, "imported", bundle.checkpoints, bundle.bytes, size)


def _import_tables(
    tables: Tables,
    saver: BaseCheckpointSaver,
    app: Any,
    only: str | None,
    progress: _Listener,
) -> Iterator[ThreadImport]:
    from forkpoint.importer.thread_import import ThreadImporter

    if not tables.is_langgraph():
        raise StorageError(f"There are no LangGraph checkpoint tables to read in {tables.name}.")
    if only is not None and not tables.has_thread(only):
        raise UnknownThreadError(f"There is no thread {only!r} in {tables.name}.")
    saver.store.setup()  # Before any read is open, in case the two are one database.
    if app is None or hasattr(app, "blueprint"):
        importer = ThreadImporter(tables, saver, app.blueprint if app else None)
    else:
        from forkpoint.langgraph.graphs import Definition

        importer = ThreadImporter(tables, saver, None, Definition(app))
    total = 1 if only else tables.count_threads()
    for done, thread_id in enumerate([only] if only else tables.thread_ids()):

        def show(*checkpoints: int, at: tuple[int, str] = (done, thread_id)) -> None:
            progress(ImportProgress(at[0], max(total, at[0] + 1), at[1], *checkpoints))

        result = importer.run(thread_id, only is not None, show)
        count = result.checkpoints
        progress(ImportProgress(done + 1, max(total, done + 1), thread_id, count, count))
        yield result
