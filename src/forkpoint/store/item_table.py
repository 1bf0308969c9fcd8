"""Items and their vectors as rows, in either database."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Container, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

from forkpoint.codec import Image, pack, unpack
from forkpoint.errors import DamagedRecordError, UnstorableValueError
from forkpoint.storage.backends.dialect import Row, Values
from forkpoint.storage.backends.encrypted_columns import ITEM
from forkpoint.storage.backends.sql import SqlStore
from forkpoint.storage.backends.sqlite.store import SqliteStore
from forkpoint.storage.contract import Record
from forkpoint.storage.encryption import Keys, is_encrypted, missing_key
from forkpoint.storage.framing import seal, unseal
from forkpoint.storage.records import digest

T = TypeVar("T")
Namespace = tuple[str, ...]
Change = tuple[str, Values]
ItemTest = Callable[[str, Image], bool]
"""Takes an item's key and the image of its value."""

LONGEST_NAMESPACE = 2000  # Bytes. An entry of a PostgreSQL index holds about 2,700.
MOST_VECTORS = 10_000  # Of one item, since a PostgreSQL statement takes 65,535 values.
_ROWS_PER_STATEMENT = 100  # An old SQLite takes 999 values.
_ID_NAMES = [f"id{n}" for n in range(_ROWS_PER_STATEMENT)]
_ROWS_PER_TRANSACTION = 2000
_BYTES_PER_TRANSACTION = 2**28
_PAGE = 500
LAST_MOMENT = 2**37  # Seconds; a datetime can hold it.

ITEMS, VECTORS = "{schema}forkpoint_items", "{schema}forkpoint_vectors"
IMPORTED = "{schema}forkpoint_imported_items"
_LIVE = "(expires_at IS NULL OR expires_at > {now})"
_COLUMNS = "id, namespace, key, created_at, updated_at, ttl, expires_at, value"

# A later item of a batch is a microsecond newer, so that searches keep their order.
_NEW_ROW = """(:id#, :namespace#, :key#, {now} + :delay#, {now} + :delay#, CAST(:ttl# AS {real}),
{now} + 60 * CAST(:ttl# AS {real}), :value#, :stamp)"""
_DATED_ROW = (
    "(:id#, :namespace#, :key#, :created_at#, :updated_at#, :ttl#, :expires_at#, :value#, :stamp)"
)
_PUT = f"""INSERT INTO {ITEMS} AS i ({_COLUMNS}, stamp) VALUES ... ON CONFLICT (id) DO UPDATE SET
updated_at = excluded.updated_at, ttl = excluded.ttl, expires_at = excluded.expires_at,
value = excluded.value, stamp = excluded.stamp"""
_PUT_UNLESS_NEWER = f"{_PUT} WHERE i.updated_at <= excluded.updated_at"
_DELETE = f"DELETE FROM {ITEMS} WHERE id IN (...)"
_RENEW = f"UPDATE {ITEMS} SET expires_at = {{now}} + 60 * ttl WHERE id IN (...)"
_NOTE_IMPORTED = f"""INSERT INTO {IMPORTED} VALUES ...
ON CONFLICT (id) DO UPDATE SET updated_at = excluded.updated_at"""

_ADD_VECTORS = f"INSERT INTO {VECTORS} VALUES ... ON CONFLICT DO NOTHING"
_VECTOR_ROW = "(:id#, :stamp, :number#, :dims#, CAST(:embedding# AS {vector}))"
_OF_ITEMS = f"DELETE FROM {VECTORS} AS v WHERE item IN (...)"
_DROP_OLD_VECTORS = f"{_OF_ITEMS} AND stamp <> :stamp"
_DROP_IMPORTED_OVER = f"""{_DROP_OLD_VECTORS} AND NOT EXISTS (
    SELECT 1 FROM {ITEMS} WHERE id = item AND updated_at > :updated_at)"""
# In PostgreSQL this cannot see a deletion in the same request, so a foreign key drops the vectors.
_DROP_ORPHANS = f"{_OF_ITEMS} AND NOT EXISTS (SELECT 1 FROM {ITEMS} WHERE id = item)"


class StoredItem(NamedTuple):
    """Times are seconds since 1970, and `ttl` is in minutes."""

    namespace: Namespace
    key: str
    image: Image
    """None for an item to delete."""
    ttl: float | None = None
    created_at: float = 0.0
    updated_at: float = 0.0
    expires_at: float | None = None
    vectors: Sequence[Sequence[float]] = ()
    """Written with it, and never read back."""

    @property
    def id(self) -> str:
        return item_id(self.namespace, self.key)


class ItemTable:
    """The items in the database of `threads`, whose set-up and checks it shares."""

    def __init__(self, threads: SqlStore, keys: Keys | None) -> None:
        threads.use_keys(keys)
        self.threads = threads
        self.dialect = threads._dialect
        self.is_sqlite = isinstance(threads, SqliteStore)
        self.omits_expired = False
        self._keys = keys

    def select(self, statement: str, values: Values) -> list[Row]:
        """No rows if there are no tables for items yet, as in format 1."""
        exists = self.threads._has_tables() and self.threads._current
        return self.dialect.select(statement, values) if exists else []

    def scope(self, prefix: Namespace) -> tuple[str, Values]:
        """The condition for the visible items in a namespace and below it."""
        if not prefix:
            return self.visible, {}
        # Every label is stored with a dot after it, and "/" is the next character.
        values = {"prefix": joined(prefix), "beyond": f"{joined(prefix)[:-1]}/"}
        return f"namespace >= :prefix AND namespace < :beyond AND {self.visible}", values

    @property
    def visible(self) -> str:
        return _LIVE if self.omits_expired else "1 = 1"

    def load(self, ids: Sequence[str], passes: ItemTest | None = None) -> dict[str, StoredItem]:
        statement = f"SELECT {_COLUMNS} FROM {ITEMS} WHERE id IN (...) AND {self.visible}"
        found = {}
        for page in by_id(statement, ids):
            for row in self.select(*page):
                image = self._image(row)
                if passes is None or passes(row[2], image):
                    found[row[0]] = self._item(row, image)
        return found

    def newest(self, prefix: Namespace, limit: int) -> list[str]:
        scope, values = self.scope(prefix)
        order = "ORDER BY updated_at DESC, id DESC LIMIT :limit"
        # The index has the items of the namespace itself in order, so those need no sorting.
        parts = (
            f"SELECT * FROM (SELECT id, updated_at FROM {ITEMS} WHERE {where} {order}) AS part"
            for where in (f"namespace = :own AND {self.visible}", f"namespace > :own AND {scope}")
        )
        values = {**values, "own": joined(prefix), "limit": limit}
        return [id for id, _ in self.select(f"{' UNION ALL '.join(parts)} {order}", values)]

    def namespaces(self, prefix: Namespace) -> list[Namespace]:
        scope, values = self.scope(prefix)
        rows = self.select(f"SELECT DISTINCT namespace FROM {ITEMS} WHERE {scope}", values)
        return [_split(text) for (text,) in rows]

    def places(self, prefix: Namespace) -> list[tuple[Namespace, str]]:
        scope, values = self.scope(prefix)
        rows = self.select(f"SELECT namespace, key FROM {ITEMS} WHERE {scope}", values)
        return sorted((_split(namespace), key) for namespace, key in rows)

    def write(self, items: Sequence[StoredItem]) -> None:
        """Store and delete items, each at most once. An item and its vectors change together."""
        self.threads.setup()
        for group in _transactions(self._rows(items)):
            if not self.is_sqlite:  # So that all writers lock rows in the same order.
                group.sort(key=lambda row: row["id"])
            stamp = _new_stamp()
            deleted = [row["id"] for row in group if row["value"] is None]
            kept = [row for row in group if row["value"] is not None]
            self.dialect.change(
                [
                    *by_id(_DELETE, deleted),
                    *by_id(_DROP_ORPHANS, deleted),
                    *repeated(_PUT, _NEW_ROW, kept, stamp=stamp),
                    *by_id(_DROP_OLD_VECTORS, [row["id"] for row in kept], stamp=stamp),
                    *repeated(_ADD_VECTORS, _VECTOR_ROW, _vector_rows(kept), stamp=stamp),
                ]
            )

    def restore(self, items: Sequence[StoredItem], present: Container[str]) -> None:
        """Import items with their own times, but not over newer ones. `present` holds ids."""
        self.threads.setup()
        for rows in _transactions(self._rows(items)):
            stamp = _new_stamp()
            changes = repeated(_PUT_UNLESS_NEWER, _DATED_ROW, rows, stamp=stamp)
            for row in rows:
                if row["id"] in present:
                    at = row["updated_at"]
                    changes += by_id(_DROP_IMPORTED_OVER, [row["id"]], stamp=stamp, updated_at=at)
            changes += repeated(_ADD_VECTORS, _VECTOR_ROW, _vector_rows(rows), stamp=stamp)
            self.dialect.change(changes)

    def note_imported(self, items: Sequence[StoredItem]) -> None:
        if rows := [{"id": item.id, "updated_at": item.updated_at} for item in items]:
            self.dialect.change(repeated(_NOTE_IMPORTED, "(:id#, :updated_at#)", rows))

    def imported(self, ids: Sequence[str]) -> dict[str, float]:
        """For each of these items that was ever imported, its `updated_at` at the time."""
        statements = by_id(f"SELECT id, updated_at FROM {IMPORTED} WHERE id IN (...)", ids)
        return {id: at for each in statements for id, at in self.select(*each)}

    def renew(self, items: Sequence[StoredItem]) -> None:
        """Restart the time to live of the items that have one."""
        ids = sorted({item.id for item in items if item.ttl is not None})
        if ids and not self.threads.read_only:
            self.threads.setup()
            for change in by_id(f"{_RENEW} AND {self.visible}", ids):
                self.dialect.change([change])

    def sweep(self) -> int:
        expired, deleted = "expires_at <= {now}", 0
        page = f"SELECT id FROM {ITEMS} WHERE {expired} LIMIT {_PAGE}"
        while ids := sorted(id for (id,) in self.select(page, {})):
            self.threads.setup()
            self.dialect.change(by_id(f"{_DELETE} AND {expired}", ids) + by_id(_DROP_ORPHANS, ids))
            # One that was read or stored again meanwhile is still there.
            left = by_id(f"SELECT id FROM {ITEMS} WHERE id IN (...)", ids)
            deleted += len(ids) - sum(len(self.select(*each)) for each in left)
        return deleted

    def vector(self, numbers: Sequence[float]) -> bytes | str:
        """The form in which the database's extension takes a vector."""
        if self.is_sqlite:
            return struct.pack(f"<{len(numbers)}f", *numbers)
        return f"{{{','.join(f'{number:.9g}' for number in numbers)}}}"

    def _rows(self, items: Sequence[StoredItem]) -> list[dict[str, Any]]:
        rows = []
        for position, item in enumerate(items):
            namespace = joined(item.namespace)
            row = item._asdict() | {"id": item.id, "namespace": namespace, "value": None}
            if item.image is not None:
                row["value"] = sealed_value(
                    item.image, ITEM.context(namespace, item.key), self._keys
                )
            row["vectors"] = [(len(each), self.vector(each)) for each in item.vectors]
            rows.append(row | {"delay": position * 1e-6})
        return rows

    def _image(self, row: Row) -> Image:
        namespace, key, data = row[1], row[2], row[-1]
        try:
            if isinstance(data, bytes) and isinstance(key, str):
                context = ITEM.context(namespace, key)
                return unsealed_value(
                    data, context, self._keys, lambda: describe(_split(namespace), key)
                )
        except (ValueError, TypeError):
            pass
        raise self._damaged(_split(str(namespace)), key)

    def _item(self, row: Row, image: Image) -> StoredItem:
        id, namespace, key, created_at, updated_at, ttl, expires_at, _ = row
        place, times = _split(str(namespace)), (created_at, updated_at)
        are_times = all(isinstance(at, float | int) and 0 <= at < LAST_MOMENT for at in times)
        if not (are_times and id == item_id(place, key)):
            raise self._damaged(place, key)
        return StoredItem(place, key, image, ttl, created_at, updated_at, expires_at)

    def _damaged(self, namespace: Namespace, key: str) -> DamagedRecordError:
        return DamagedRecordError(
            f"{describe(namespace, key)} in {self.dialect.name} is damaged. Restore the database "
            "from a backup, or delete the item."
        )


def sealed_value(image: Image, context: bytes, keys: Keys | None) -> bytes:
    """A column's bytes, which are valid only in the row that `context` stands for."""
    data = seal(0, crc32(context), [pack(image)]).data
    return keys.encrypt(data, context) if keys else data


def unsealed_value(
    data: bytes, context: bytes, keys: Keys | None, what: Callable[[], str]
) -> Image:
    """Raises ValueError for damage that decryption has not reported."""
    if keys:
        data = keys.decrypt(data, context, what())
    elif is_encrypted(data):
        raise missing_key(what(), [], None)
    try:
        [packed] = unseal(Record(0, crc32(context), data), "")
        return unpack(packed)
    except DamagedRecordError as error:
        raise ValueError(f"{what()} is damaged.") from error


def item_id(namespace: Namespace, key: str) -> str:
    """A hash, so that a key of any length fits the index."""
    return digest(f"{joined(namespace)}\0{key}", 16).hex()


def joined(namespace: Namespace) -> str:
    return ".".join([*namespace, ""])


def _split(text: str) -> Namespace:
    return tuple(text.split(".")[:-1])


def describe(namespace: Namespace, key: str) -> str:
    return f"Item {key!r:.200} of {namespace!r:.200}"


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def is_sendable(text: str) -> bool:
    """Whether both databases can hold it."""
    return "\0" not in text and text == text.encode(errors="replace").decode()


def check_storable(item: StoredItem, vectors: int) -> None:
    """Raise unless its place and the number of its vectors are within the limits."""
    namespace = joined(item.namespace)
    if not is_sendable(namespace + item.key):
        problem = "has a NUL or a lone surrogate in its namespace or key. Escape it."
    elif len(namespace.encode()) > LONGEST_NAMESPACE:
        problem = f"has a namespace of more than {LONGEST_NAMESPACE:,} bytes. Shorten its labels."
    elif vectors > MOST_VECTORS:
        problem = f"has more than {MOST_VECTORS:,} texts to embed. Split it into several items."
    else:
        return
    raise UnstorableValueError(f"{describe(item.namespace, item.key)} {problem}")


def pages(things: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (things[start : start + size] for start in range(0, len(things), size))


def repeated(statement: str, row: str, rows: Sequence[Values], **shared: object) -> list[Change]:
    """Statements in which "..." has become `row` once for each of `rows`, numbered at each "#"."""
    changes: list[Change] = []
    for page in pages(rows, _ROWS_PER_STATEMENT):
        names = [name for name in page[0] if f":{name}#" in row]
        listed = ", ".join(row.replace("#", str(n)) for n in range(len(page)))
        values = {f"{name}{n}": each[name] for n, each in enumerate(page) for name in names}
        changes.append((statement.replace("...", listed), values | shared))
    return changes


def by_id(statement: str, ids: Sequence[str], **shared: object) -> list[Change]:
    """Statements in which "..." has become a list of the ids."""
    changes: list[Change] = []
    for page in pages(ids, _ROWS_PER_STATEMENT):
        values = dict(zip(_ID_NAMES, page, strict=False))
        changes.append((statement.replace("...", f":{', :'.join(values)}"), {**values, **shared}))
    return changes


def _vector_rows(rows: Sequence[dict[str, Any]]) -> list[Values]:
    return [
        {"id": row["id"], "number": number, "dims": dims, "embedding": embedding}
        for row in rows
        for number, (dims, embedding) in enumerate(row["vectors"])
    ]


def _transactions(rows: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    group: list[dict[str, Any]] = []
    count = size = 0
    for row in rows:
        own = len(row["value"] or b"") + sum(len(vector) for _, vector in row["vectors"])
        count, size = count + 1 + len(row["vectors"]), size + own
        if group and (count > _ROWS_PER_TRANSACTION or size > _BYTES_PER_TRANSACTION):
            yield group
            group, count, size = [], 1 + len(row["vectors"]), own
        group.append(row)
    if group:
        yield group


def _new_stamp() -> int:
    return int.from_bytes(os.urandom(8), signed=True)
