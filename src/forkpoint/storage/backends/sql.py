"""The SQL store: set-up, format checks, leases and listing, for any dialect."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from typing import get_args

from forkpoint.errors import DamagedRecordError, FormatVersionError, StorageError
from forkpoint.storage.backends import errors, key_table, langgraph_check
from forkpoint.storage.backends.dialect import THREAD_COLUMNS, Dialect, Row, Values
from forkpoint.storage.backends.rekey import RekeyReport, rekey
from forkpoint.storage.backends.schema import FORMAT_VERSION, IS_LABEL
from forkpoint.storage.contract import (
    Commit,
    Record,
    Span,
    Status,
    Summary,
    ThreadQuery,
    ThreadRow,
    ThreadStore,
)
from forkpoint.storage.encryption import Keys
from forkpoint.storage.records import LABELS_LANE, UNLABELED

_STATUSES: tuple[Status, ...] = get_args(Status)
_ALWAYS_SHRINK = 2**20  # Bytes.
_LAST_MOMENT = 2**37  # Seconds; a datetime can hold it.

_MOST_SORTED = 2000
"""A prefix or a label with more threads than this is not sorted anew for each page."""

# Hops from lane to lane through the index, where DISTINCT would visit every record.
_LANES = """
WITH RECURSIVE found (thread, lane) AS (
    SELECT id, (SELECT min(r.lane) FROM {schema}forkpoint_records r WHERE r.thread = t.id)
    FROM {schema}forkpoint_threads t WHERE thread_id = :thread_id
    UNION ALL
    SELECT thread, (SELECT min(r.lane) FROM {schema}forkpoint_records r
                    WHERE r.thread = found.thread AND r.lane > found.lane)
    FROM found WHERE lane IS NOT NULL
)
SELECT lane FROM found WHERE lane IS NOT NULL ORDER BY lane
"""

_PAGE = "ORDER BY updated_at DESC, thread_id DESC LIMIT :limit"

_COUNT_NAMED = """SELECT count(*) FROM (
    SELECT 1 FROM {{schema}}forkpoint_threads WHERE {} ORDER BY thread_id LIMIT :limit
) AS named"""

_LABELED = f"""SELECT thread FROM {{schema}}forkpoint_records
WHERE {IS_LABEL} AND pos IN ({UNLABELED}, {{label}}) LIMIT {_MOST_SORTED + 1}"""
_HAS_LABEL = f"""(SELECT 1 FROM {{schema}}forkpoint_records
WHERE thread = id AND lane = {LABELS_LANE} AND pos IN ({UNLABELED}, {{label}}) LIMIT 1) = 1"""


class SqlStore(ThreadStore):
    """Threads in the `forkpoint_` tables of a SQL database."""

    def __init__(self, dialect: Dialect, *, read_only: bool = False) -> None:
        self.blocking = dialect.blocking
        self.shared = dialect.shared
        self.connections = dialect.connections
        self.read_only = read_only
        self._dialect = dialect
        self._current = False  # The tables were seen, at this code's format version.
        self._closed = False
        self._no_langgraph_until = 0.0
        self._keys: Keys | None = None
        self._may_read_until = self._may_write_until = 0.0

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._dialect.name}>"

    def use_keys(self, keys: Keys | None) -> None:
        """Name the keys that its values are under. Encrypting them is the caller's job."""
        self._keys = keys
        self._may_read_until = self._may_write_until = 0.0

    def check_keys(self) -> None:
        """Raise if the database is encrypted with a key that `use_keys` did not get."""
        self._has_tables()

    def rekey(self, progress: Callable[[int], object]) -> RekeyReport:
        """Bring every value under the first key. `progress` gets the number done so far."""
        assert self._keys is not None
        if self.read_only:
            raise self._read_only_error()
        if self._stored_version() < FORMAT_VERSION:
            self._dialect.migrate()
        report = rekey(self._dialect, self._keys, progress)
        self.use_keys(self._keys)
        return report

    def acquire(
        self, thread_id: str, lease: str, seconds: float, replacing: str | None = None
    ) -> ThreadRow:
        self.setup()
        values = {
            "thread_id": thread_id,
            "lease": lease,
            "seconds": self._lifetime(seconds),
            "replacing": replacing,
        }
        return self._thread_row(self._dialect.acquire(values))

    def renew(self, leases: Sequence[tuple[str, str]], seconds: float) -> list[str]:
        self.setup()
        return self._dialect.renew(leases, self._lifetime(seconds)) if leases else []

    def commit(self, commit: Commit) -> bool:
        self.setup()
        return self._dialect.commit((commit,))[0]

    def commit_many(self, commits: Sequence[Commit]) -> list[bool]:
        self.setup()
        return self._dialect.commit(commits) if commits else []

    def delete(self, thread_id: str, lease: str) -> bool:
        self.setup()
        return self._dialect.delete(thread_id, lease)

    def read(self, thread_id: str, spans: Sequence[Span]) -> list[list[Record]]:
        if self._has_tables() and spans:
            return self._dialect.read(thread_id, spans)
        return [[] for _ in spans]

    def lanes(self, thread_id: str) -> list[int]:
        lanes = [lane for (lane,) in self._select(_LANES, {"thread_id": thread_id})]
        if any(type(lane) is not int for lane in lanes):
            raise self._damaged(thread_id)
        return lanes

    def thread(self, thread_id: str) -> ThreadRow | None:
        row = self._dialect.thread(thread_id) if self._has_tables() else None
        return self._thread_row(row) if row else None

    def threads(self, query: ThreadQuery) -> list[ThreadRow]:
        query = _sendable(query)
        if query.prefix and self._is_common(query.prefix):
            return self._sift(query)
        return self._page(query)

    def labeled_threads(self, query: ThreadQuery, labels: Sequence[int]) -> list[ThreadRow]:
        if not (self._has_tables() and self._current):
            return self.threads(query)  # Format 1 has no index.
        query = _sendable(query)
        for label in labels:
            keys = self._select(_LABELED.replace("{label}", ":label"), {"label": label})
            if len(keys) <= _MOST_SORTED:
                return self._page(query, labels, label) if keys else []
        return self._page(query, labels)

    def refuse_unimported(self, thread_id: str) -> None:
        # This is on the path of every new thread, so most databases get no query at all.
        if time.monotonic() < self._no_langgraph_until:
            return
        if not self._dialect.has_langgraph_tables():
            self._no_langgraph_until = time.monotonic() + langgraph_check.RECHECK_SECONDS
        elif self._dialect.select(
            langgraph_check.HAS_THREAD, {"thread_id": thread_id}
        ) and not langgraph_check.was_imported(self, thread_id):
            raise langgraph_check.refusal(thread_id, self._dialect.name, self._dialect.argument)

    def setup(self) -> None:
        if self._current and time.monotonic() < self._may_write_until:
            return
        if self.read_only:
            self._has_tables()
            raise self._read_only_error()
        if not self._current and (stored := self._stored_version()) < FORMAT_VERSION:
            if stored and self._keys:
                key_table.refuse_plain_data(self._dialect)
            self._dialect.migrate()
            self._stored_version()  # A newer forkpoint may have got there first.
        until = time.monotonic() + key_table.RECHECK_SECONDS
        known = key_table.check(self._dialect, self._keys)
        if self._keys:
            key_table.admit(self._dialect, self._keys, known)
        self._may_read_until = self._may_write_until = until

    def reclaim(self) -> None:
        if not self._has_tables():
            return
        self.setup()
        # Shrinking rewrites all that is left, so small deletions from a big database add up
        # first. Meanwhile new records reuse their space.
        size = self._dialect.size()
        if size > _ALWAYS_SHRINK and 0 < self._dialect.removed < size / 10:
            return
        self._dialect.reclaim()
        self._dialect.removed = 0

    def close(self) -> None:
        self._closed, self._current = True, False
        self._dialect.close()

    def _page(
        self, query: ThreadQuery, labels: Sequence[int] = (), rare: int | None = None
    ) -> list[ThreadRow]:
        return [self._thread_row(row) for row in self._select(*listing(query, labels, rare))]

    def _is_common(self, prefix: str) -> bool:
        condition, values = _starts_with(prefix)
        counts = self._select(_COUNT_NAMED.format(condition), {**values, "limit": _MOST_SORTED + 1})
        return any(count > _MOST_SORTED for (count,) in counts)

    def _sift(self, query: ThreadQuery) -> list[ThreadRow]:
        """Pick a page out of all threads in order, so that a whole listing passes them once.

        With the prefix in the statement, a status that has no match is searched for every page.
        """
        found: list[ThreadRow] = []
        window = query._replace(prefix="")
        while len(found) < query.limit:
            rows = self._page(window)
            found += [row for row in rows if row.thread_id.startswith(query.prefix)]
            if len(rows) < window.limit:
                break
            after = rows[-1].updated_at, rows[-1].thread_id
            window = window._replace(after=after, limit=min(2 * window.limit, _MOST_SORTED))
        return found[: query.limit]

    def _lifetime(self, seconds: float) -> float:
        return float(seconds) if self.shared else sys.float_info.max

    def _select(self, statement: str, values: Values) -> list[Row]:
        return self._dialect.select(statement, values) if self._has_tables() else []

    def _has_tables(self) -> bool:
        if self._current and time.monotonic() < self._may_read_until:
            return True
        if not self._current and (stored := self._stored_version()) < FORMAT_VERSION:
            if self._keys:
                self._keys.accepts_plain = True  # Format 1 has no encryption.
            return stored > 0
        key_table.check(self._dialect, self._keys)
        self._may_read_until = time.monotonic() + key_table.RECHECK_SECONDS
        return True

    def _stored_version(self) -> int:
        if self._closed:
            raise errors.closed()
        version = self._dialect.version()
        if version > FORMAT_VERSION:
            raise FormatVersionError(
                f"{self._dialect.name} has format version {version}, and this forkpoint knows "
                f"only up to {FORMAT_VERSION}. It was left untouched. Upgrade forkpoint to use it."
            )
        self._current = version == FORMAT_VERSION
        return version

    def _read_only_error(self) -> StorageError:
        return StorageError(
            f"{self._dialect.name} was opened read-only. Open it without read_only to write."
        )

    def _thread_row(self, row: Row) -> ThreadRow:
        thread_id, root, status, node, error, updated_at, lease = row
        if not (
            status in _STATUSES
            and isinstance(thread_id, str)
            and isinstance(root, bytes | None)
            and {type(node), type(error), type(lease)} <= {str, type(None)}
            and isinstance(updated_at, float)
            and 0 <= updated_at < _LAST_MOMENT
        ):
            raise self._damaged(thread_id)
        return ThreadRow(thread_id, root, Summary(status, node, error), updated_at, lease)

    def _damaged(self, thread_id: object) -> DamagedRecordError:
        return DamagedRecordError(
            f"A row of thread {thread_id!r} in {self._dialect.name} is damaged. "
            "Restore the database from a backup."
        )


def _sendable(query: ThreadQuery) -> ThreadQuery:
    if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in query.prefix):
        return ThreadQuery(limit=0)  # No id holds these, and no driver can send them.
    return query


def listing(
    query: ThreadQuery, labels: Sequence[int] = (), rare: int | None = None
) -> tuple[str, Values]:
    """The statement and values for a page of threads. Few of them have the label `rare`."""
    conditions = ["root IS NOT NULL"]
    values: dict[str, object] = {"limit": query.limit}

    def require(condition: str, **named: object) -> None:
        conditions.append(condition)
        values.update(named)

    if query.status is not None:
        require("status = :status", status=query.status)
    if query.prefix:
        condition, bounds = _starts_with(query.prefix)
        require(condition, **bounds)
    if query.older_than is not None:
        require("updated_at <= {now} - :age", age=float(query.older_than))
    if query.after is not None:
        condition = "updated_at <= :at AND (updated_at < :at OR thread_id < :id)"
        require(condition, at=float(query.after[0]), id=query.after[1])
    for n, label in enumerate(labels):
        require(_HAS_LABEL.replace("{label}", f":label{n}"), **{f"label{n}": label})
    source = "{schema}forkpoint_threads"
    if rare is not None:  # CROSS JOIN makes SQLite start from the label's threads.
        source = f"({_LABELED.replace('{label}', ':rare')}) AS labeled CROSS JOIN {source}"
        require("id = labeled.thread", rare=rare)
    select = f"SELECT {THREAD_COLUMNS} FROM {source} WHERE {' AND '.join(conditions)}"
    if query.status is not None or query.prefix or rare is not None:
        return f"{select} {_PAGE}", values
    # Merging a page of each status saves a second index, by time alone.
    pages = " UNION ALL ".join(
        f"SELECT * FROM ({select} AND status = '{status}' {_PAGE}) AS page" for status in _STATUSES
    )
    return f"{pages} {_PAGE}", values


def _starts_with(prefix: str) -> tuple[str, Values]:
    if beyond := _beyond(prefix):
        return "thread_id >= :prefix AND thread_id < :beyond", {"prefix": prefix, "beyond": beyond}
    return "thread_id >= :prefix", {"prefix": prefix}


def _beyond(prefix: str) -> str:
    """The least text above all that starts with `prefix`, or "" if there is none."""
    stem = prefix.rstrip(chr(sys.maxunicode))
    if not stem:
        return ""
    return stem[:-1] + ("\ue000" if stem[-1] == "\ud7ff" else chr(ord(stem[-1]) + 1))
