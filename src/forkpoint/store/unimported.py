"""Detect items that are only in LangGraph's table, so that a memory does not just look empty."""

from __future__ import annotations

import warnings

from forkpoint.errors import ForkpointWarning, UnimportedItemsError
from forkpoint.store.item_table import IMPORTED, ItemTable

_COLUMNS = "('prefix', 'key', 'value', 'created_at', 'updated_at')"

# Each gives one true or false. An application may have a table of its own called store.
SQLITE_PROBE = f"""SELECT count(*) = 5
AND EXISTS (SELECT 1 FROM pragma_table_info('store_migrations'))
FROM pragma_table_info('store') WHERE name IN {_COLUMNS}"""
POSTGRES_PROBE = f"""SELECT count(*) = 5 AND to_regclass('store_migrations') IS NOT NULL
FROM pg_attribute WHERE attrelid = to_regclass('store') AND attname IN {_COLUMNS}
AND has_table_privilege(attrelid, 'SELECT')"""

SQLITE_SECONDS = "CAST(strftime('%s', {}) AS REAL)"
POSTGRES_SECONDS = "date_part('epoch', {})"


def check(table: ItemTable) -> None:
    """Raise if no import has run. Later writes only warn: old processes may still be running."""
    dialect, sqlite = table.dialect, table.is_sqlite
    if (
        not dialect.exists()
        or not dialect.select(SQLITE_PROBE if sqlite else POSTGRES_PROBE, {})[0][0]
    ):
        return
    newest = (SQLITE_SECONDS if sqlite else POSTGRES_SECONDS).format("max(updated_at)")
    [(count, written_at)] = dialect.select(f"SELECT count(*), {newest} FROM store", {})
    [(imported, imported_to)] = table.select(
        f"SELECT count(*), max(updated_at) FROM {IMPORTED}", {}
    ) or [(0, None)]
    where = f"LangGraph's table `store` in {dialect.name}"
    command = f"forkpoint import {dialect.argument} --db {dialect.argument}"
    if count and not imported:
        raise UnimportedItemsError(
            f"{where} has items that have not been imported. Bring them along with: {command}"
        )
    if count > imported or (count and (written_at or 0) > imported_to):
        warnings.warn(
            f"{where} has items that the last import did not bring. Catch up with: {command}",
            ForkpointWarning,
            stacklevel=2,
        )
