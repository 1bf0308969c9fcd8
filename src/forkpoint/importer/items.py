"""Copies the items of LangGraph's SQLite and PostgreSQL stores, with their times and vectors."""

from __future__ import annotations

import json
import math
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from forkpoint.codec import equal, freeze
from forkpoint.errors import UnstorableValueError
from forkpoint.importer.report import ImportReport
from forkpoint.importer.sqlite import SqliteTables
from forkpoint.importer.tables import Tables
from forkpoint.store import unimported
from forkpoint.store.base import GetOp, validate_op_namespace
from forkpoint.store.item_table import LAST_MOMENT, ItemTable, StoredItem, check_storable, describe

_PAGE = 200
_Row = tuple[Any, ...]


def has_items(tables: Tables) -> bool:
    is_sqlite = isinstance(tables, SqliteTables)
    return bool(tables.number(unimported.SQLITE_PROBE if is_sqlite else unimported.POSTGRES_PROBE))


def import_items(tables: Tables, target: ItemTable, report: ImportReport) -> None:
    target.threads.setup()
    for page in _Source(tables).pages():
        items = []
        for row, vectors in page:
            try:
                items.append(_item(row, vectors))
            except (ValueError, UnstorableValueError) as error:
                report.items_refused[f"{row[0]} {row[1]}"] = str(error)
        ids = [item.id for item in items]
        here, imported = target.load(ids), target.imported(ids)
        wanted = [i for i in items if _should_import(i, here.get(i.id), imported.get(i.id))]
        target.restore(wanted, here)
        # One that is newer here counts as imported too, so that it stays deleted if it is deleted.
        target.note_imported([i for i in items if imported.get(i.id) != i.updated_at])
        report.items_imported += len(wanted)
        report.items_skipped += len(items) - len(wanted)


def _should_import(theirs: StoredItem, ours: StoredItem | None, imported_at: float | None) -> bool:
    if ours is None:  # It was deleted here, unless it is new or was stored there again.
        return imported_at is None or imported_at < theirs.updated_at
    if ours.updated_at != theirs.updated_at:
        return ours.updated_at < theirs.updated_at
    # LangGraph's times in SQLite are whole seconds, and a read there may have put off the expiry.
    lives_longer = (theirs.expires_at or math.inf) > (ours.expires_at or math.inf)
    return lives_longer or not equal(ours.image, theirs.image)


def _item(row: _Row, vectors: list[Any]) -> StoredItem:
    prefix, key, text, created_at, updated_at, ttl, expires_at = row
    namespace, key = tuple(str(prefix).split(".")), str(key)
    what = describe(namespace, key)
    validate_op_namespace(GetOp(namespace, key))
    try:
        value = json.loads(text)
        numbers = [_numbers(vector) for vector in vectors]
    except (ValueError, TypeError, RecursionError, struct.error):
        raise ValueError(f"{what} has a value or a vector that does not decode.") from None
    if value is None:
        raise ValueError(f"{what} has null as its value.")
    updated_at = updated_at or created_at or 0.0
    if not all(0 <= (at or 0) < LAST_MOMENT for at in (created_at, updated_at, expires_at)):
        raise ValueError(f"{what} has a time before 1970, or too far ahead.")
    item = StoredItem(
        namespace,
        key,
        freeze(value, f"{what}: value"),
        None if ttl is None else float(ttl),
        created_at or updated_at,
        updated_at,
        expires_at,
        numbers,
    )
    check_storable(item, len(numbers))
    return item


def _numbers(vector: bytes | str) -> list[float]:
    if isinstance(vector, str):
        return [float(number) for number in json.loads(vector)]
    return list(struct.unpack(f"<{len(vector) // 4}f", vector))


class _Source:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        if isinstance(tables, SqliteTables):
            seconds, as_text = unimported.SQLITE_SECONDS, "{}"
            columns = "SELECT name FROM pragma_table_info(?)"
        else:
            seconds, as_text = unimported.POSTGRES_SECONDS, "{}::text"
            columns = "SELECT attname::text FROM pg_attribute WHERE attrelid = to_regclass(?)"
        times = [seconds.format(name) for name in ("created_at", "updated_at")]
        expiry = ["ttl_minutes", seconds.format("expires_at")]
        if ("ttl_minutes",) not in list(tables.rows(columns, "store")):
            expiry = ["NULL", "NULL"]  # From before LangGraph's items could expire.
        self._fields = ", ".join(["prefix", "key", as_text.format("value"), *times, *expiry])
        has_vectors = ("embedding",) in list(tables.rows(columns, "store_vectors"))
        self._embedding = as_text.format("embedding") if has_vectors else None

    def pages(self) -> Iterator[list[tuple[_Row, list[Any]]]]:
        """Rows with their vectors. No read is open between pages: the target may be this file."""
        after: _Row = ()
        while True:
            where = "WHERE (prefix, key) > (?, ?)" if after else ""
            query = f"SELECT {self._fields} FROM store {where} ORDER BY prefix, key LIMIT {_PAGE}"
            with self._tables.snapshot():
                if not (rows := list(self._tables.rows(query, *after))):
                    return
                after = rows[-1][:2]
                vectors = self._vectors(rows[0][:2], after)
            yield [(row, vectors[row[:2]]) for row in rows]

    def _vectors(self, first: _Row, last: _Row) -> dict[_Row, list[Any]]:
        found: dict[_Row, list[Any]] = defaultdict(list)
        if self._embedding:
            query = f"""SELECT prefix, key, {self._embedding} FROM store_vectors
            WHERE (prefix, key) >= (?, ?) AND (prefix, key) <= (?, ?) AND embedding IS NOT NULL"""
            for prefix, key, vector in self._tables.rows(query, *first, *last):
                found[prefix, key].append(vector)
        return found
