"""Bringing every value of a SQL database under one key.

Each value is swapped only if it is still what was read, so runs go on meanwhile. The table of keys
names every key in use until the end, so a kill leaves a database that opens.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

from forkpoint.errors import DamagedRecordError, EncryptionKeyError, StorageError
from forkpoint.storage.backends import key_table
from forkpoint.storage.backends.dialect import Dialect, Row, Values
from forkpoint.storage.backends.encrypted_columns import COLUMNS, EncryptedColumn
from forkpoint.storage.backends.schema import IS_LABEL
from forkpoint.storage.encryption import TEXT_MARK, Keys, as_text, is_encrypted

_PAGE_ROWS, _PAGE_BYTES = 200, 2**25
_MOST_PASSES = 5
_DROP_LABELS = f"DELETE FROM {{schema}}forkpoint_records WHERE {IS_LABEL}"
# An entry's id depends on the key. It would never be found again, or let an input be guessed.
_DROP_CACHED = """DELETE FROM {schema}forkpoint_cache
WHERE substr(value, 1, CAST(:length AS INTEGER)) <> :header"""


class RekeyReport(NamedTuple):
    """What `rekey` did.

    Attributes:
        key_id: The id of the one key that the database now needs.
        encrypted: How many values were not encrypted before.
        rotated: How many were under another key.
    """

    key_id: str
    encrypted: int
    rotated: int


def rekey(dialect: Dialect, keys: Keys, progress: Callable[[int], object]) -> RekeyReport:
    known, id = key_table.check(dialect, keys), keys.ids[0]
    key_table.add(dialect, keys, [id] if known else [id, key_table.PLAIN])
    all_know_at = time.monotonic() + key_table.RECHECK_SECONDS * dialect.shared
    counts = Counter[str]()
    for _ in range(_MOST_PASSES):
        is_late, before, damaged = time.monotonic() >= all_know_at, counts.total(), []
        dialect.change([(_DROP_LABELS, {})])
        dialect.change([(_DROP_CACHED, {"length": len(keys.header), "header": keys.header})])
        for column in filter(lambda column: dialect.has_table(column.table), COLUMNS):
            for rows in _pages(dialect, column, keys):
                damaged += _rewrite(dialect, column, keys, rows, counts)
                progress(counts.total())
        if is_late and counts.total() == before:
            break
        time.sleep(max(0, all_know_at - time.monotonic()))
    else:
        raise StorageError(
            f"Some process keeps writing to {dialect.name} with another key, or with none. Give "
            f"it the key with id {id} first, or stop it, and run this again."
        )
    if damaged:
        raise DamagedRecordError(
            f"It could not decrypt {len(damaged):,} value(s), and the others are done. Keep the "
            f"old key, restore or delete what is damaged, and run this again. {damaged[0]}"
        )
    key_table.keep_only(dialect, id)
    dialect.reclaim()  # The file still holds the old values.
    return RekeyReport(id, counts["encrypted"], counts["rotated"])


def _pages(dialect: Dialect, column: EncryptedColumn, keys: Keys) -> Iterator[list[Row]]:
    """Rows of the primary key, the context's arguments and a value that is to be rewritten."""
    header = as_text(keys.header) if column.is_text else keys.header
    order, after = ", ".join(column.key), ""
    values: dict[str, object] = {"header": header}
    while True:
        source = (
            f"FROM {{schema}}{column.table} WHERE substr({column.name}, 1, {len(header)}) <> "
            f":header {after} ORDER BY {order} LIMIT :limit"
        )
        lengths = f"SELECT length({column.name}) {source}"
        sizes = [size for (size,) in dialect.select(lengths, values | {"limit": _PAGE_ROWS})]
        limit = max(1, sum(total <= _PAGE_BYTES for total in accumulate(sizes)))
        fields = ", ".join([*column.key, *column.bound, column.name])
        if not (rows := dialect.select(f"SELECT {fields} {source}", values | {"limit": limit})):
            return
        yield rows
        values |= zip(column.key, rows[-1], strict=False)
        after = f"AND ({order}) > ({', '.join(f':{name}' for name in column.key)})"


def _rewrite(
    dialect: Dialect, column: EncryptedColumn, keys: Keys, rows: list[Row], counts: Counter[str]
) -> list[StorageError]:
    """Return the errors of the values that stay as they are."""
    same_row = " AND ".join(f"{name} = :{name}" for name in column.key)
    update = (
        f"UPDATE {{schema}}{column.table} SET {column.name} = :new "
        f"WHERE {same_row} AND {column.name} = :old"
    )
    changes: list[tuple[str, Values]] = []
    damaged: list[StorageError] = []
    for *fields, old in rows:
        bound = fields[len(column.key) :]
        what = f"The {column.name} of {bound} in {column.table}"
        is_plain = not (old.startswith(TEXT_MARK) if column.is_text else is_encrypted(old))
        try:
            plain = old if is_plain else column.decrypt(keys, old, bound, what)
        except (DamagedRecordError, EncryptionKeyError) as error:
            damaged.append(error)
            continue
        counts["encrypted" if is_plain else "rotated"] += 1
        key = dict(zip(column.key, fields, strict=False))
        changes.append((update, {**key, "old": old, "new": column.encrypt(keys, plain, bound)}))
    dialect.change(changes)
    return damaged
