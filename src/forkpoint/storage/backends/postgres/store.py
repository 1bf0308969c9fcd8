"""The SQL store on PostgreSQL, where every call is one statement and one round trip."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

from forkpoint.errors import StorageError
from forkpoint.storage.backends import langgraph_check
from forkpoint.storage.backends import schema as tables
from forkpoint.storage.backends.dialect import (
    THREAD,
    THREAD_COLUMNS,
    Dialect,
    Row,
    Values,
    quote_identifier,
)
from forkpoint.storage.backends.postgres import errors
from forkpoint.storage.backends.postgres.protocol import Request
from forkpoint.storage.backends.postgres.retry import RetryingClient
from forkpoint.storage.backends.sql import SqlStore
from forkpoint.storage.contract import Commit, Record, Span

if TYPE_CHECKING:
    from psycopg import AsyncConnection, Connection
    from psycopg_pool import AsyncConnectionPool, ConnectionPool

Source: TypeAlias = (
    "str | Connection[Any] | AsyncConnection[Any] | ConnectionPool[Any] | AsyncConnectionPool[Any]"
)

_log = logging.getLogger("forkpoint.storage")

_WORDS = {
    "now": "date_part('epoch', statement_timestamp())",
    "key": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "real": "DOUBLE PRECISION",
    "bytes": "BYTEA",
    "vector": "REAL[]",
    "bytewise": 'COLLATE "C"',
}
_NAME = re.compile(r"(?<!:):(\w+)")
_SETUP_LOCK = int.from_bytes(b"forkpoin")
_COMMITS_PER_STATEMENT = 4096  # A statement takes at most 65,535 values.
_BYTES_PER_STATEMENT = 2**27  # Commits that fit alone must not be refused together.
_REWRITE_LIMIT = 2**27  # Bytes of live rows; more could not be copied within the time limit.

_FIND_SCHEMA = """SELECT coalesce(
    (SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
     WHERE c.oid = to_regclass('forkpoint_format')),
    current_schema())::text"""

# The server sends its answer before it commits. One too big for the socket's buffer would keep
# the row locked while a frozen client fails to read it, so a big root is fetched afterwards.
_BIG_ROOT = "octet_length(root) > 16384"
_ACQUIRE = (
    f"SELECT {_BIG_ROOT}, "
    f"{THREAD_COLUMNS.replace('root', f'CASE WHEN NOT {_BIG_ROOT} THEN root END')} "
    "FROM {schema}forkpoint_acquire(:thread_id, :lease, :seconds, :replacing)"
)

# Rows are locked in the order of their ids, here and in `commit`, so the two cannot deadlock.
_RENEW = """
WITH held AS (
    SELECT t.id, l.n FROM {schema}forkpoint_threads t
    JOIN unnest(:ids, :leases) WITH ORDINALITY AS l (thread_id, lease, n) USING (thread_id, lease)
    ORDER BY t.thread_id FOR UPDATE OF t
), renewed AS (
    UPDATE {schema}forkpoint_threads SET expires_at = {now} + :seconds
    WHERE id = ANY (ARRAY(SELECT id FROM held))
)
SELECT n - 1 FROM held
"""
_READ = "SELECT * FROM {schema}forkpoint_read(:thread_id, :lanes, :firsts, :lasts, :limits)"

# For each table: the index to rewrite it by, and about how many bytes a row holds.
_REWRITES = {
    "forkpoint_records": ("forkpoint_address", "90 + octet_length(data)"),
    "forkpoint_threads": ("forkpoint_threads_pkey", "400 + coalesce(octet_length(root), 0)"),
    "forkpoint_items": ("forkpoint_items_listing", "300 + octet_length(value)"),
    "forkpoint_cache": ("forkpoint_cache_pkey", "200 + octet_length(value)"),
    "forkpoint_vectors": ("forkpoint_vectors_pkey", "150 + 4 * dims"),
}


class PostgresStore(SqlStore):
    """Threads in a PostgreSQL database, version 13 or later.

    Without `schema`, the tables are looked up once along the connection's search_path.
    `pool_size` applies to a connection string. A lost server is retried for `retry_seconds`.
    """

    def __init__(
        self,
        source: Source,
        *,
        schema: str | None = None,
        read_only: bool = False,
        pool_size: int = 8,
        retry_seconds: float = 30.0,
    ) -> None:
        if schema is not None and (not 0 < len(schema.encode()) < 64 or "\0" in schema):
            raise ValueError(f"schema must be a name of 1 to 63 bytes with no NUL, not {schema!r}.")
        if pool_size < 1:
            raise ValueError(f"pool_size must be at least 1, not {pool_size!r}.")
        dialect = _Postgres(RetryingClient(source, pool_size, retry_seconds), schema)
        super().__init__(dialect, read_only=read_only)
        self.given_url = source if isinstance(source, str) else None
        self.given_schema = schema


class _Postgres(Dialect):
    argument = "URL"  # The real one may hold a password.

    def __init__(self, client: RetryingClient, schema: str | None) -> None:
        self.name = client.address.name
        self.connections = client.size
        self._client = client
        # Quoted. Every statement names it, so a replacement connection finds the same tables.
        self._schema = quote_identifier(schema) if schema else ""

    def version(self) -> int:
        if not self._schema:
            [(found,)] = self._client.run(Request(_FIND_SCHEMA, (), harmless=True))
            if found is None:
                return 0
            self._schema = quote_identifier(found)
        if not self.has_table("forkpoint_format"):
            return 0
        return int(self.select(tables.STORED_VERSION, {})[0][0])

    def has_langgraph_tables(self) -> bool:
        return bool(self.select(langgraph_check.POSTGRES_PROBE, {})[0][0])

    def migrate(self) -> None:
        stored = self.version()
        if not self._schema:
            raise StorageError(
                f"The search_path of {self.name} names no schema that exists and that this role "
                "may use. Create the schema, or pass schema= and forkpoint will."
            )
        try:
            self._client.run(Request(self._migration_script(stored)))
        except errors.ServerError as error:
            if self.version() >= tables.FORMAT_VERSION:
                return  # Another process got there first.
            if error.code != errors.INSUFFICIENT_PRIVILEGE:
                raise
            raise StorageError(
                f"This role cannot create forkpoint's tables in schema {self._schema} of "
                f"{self.name}. Call setup() once as a role that can, then GRANT SELECT, INSERT, "
                "UPDATE, DELETE on the forkpoint_ tables to this one."
            ) from None

    def select(self, statement: str, values: Values) -> list[Row]:
        text, names = _render(statement, self._schema)
        return self._client.run(Request(text, [values[name] for name in names]))

    def change(self, changes: Sequence[tuple[str, Values]]) -> None:
        # One statement is one transaction, with no wait for this client in between.
        parts = []
        merged: dict[str, object] = {}
        for n, (statement, values) in enumerate(changes):
            renamed = _NAME.sub(rf":n{n}_\1", statement)
            parts.append(f"change{n} AS ({renamed})")
            merged |= {f"n{n}_{name}": value for name, value in values.items()}
        if parts:  # The server runs the last one first, and the order of locks avoids deadlocks.
            self.select(f"WITH {', '.join(reversed(parts))} SELECT 1", merged)

    def has_table(self, name: str) -> bool:
        return self._exists("to_regclass", f"{self._schema}.{name}")

    def acquire(self, values: Values) -> Row:
        [row] = self.select(_ACQUIRE, values)
        while row[0]:
            if whole := self.select(THREAD, values):
                return whole[0]
            [row] = self.select(_ACQUIRE, values)  # Its holder has just deleted it.
        return row[1:]

    def renew(self, leases: Sequence[tuple[str, str]], seconds: float) -> list[str]:
        ids, names = map(list, zip(*leases, strict=True))
        values = {"ids": ids, "leases": names, "seconds": seconds}
        held = {n for (n,) in self.select(_RENEW, values)}
        return [lease for n, lease in enumerate(names) if n not in held]

    def commit(self, commits: Sequence[Commit]) -> list[bool]:
        order = sorted(range(len(commits)), key=lambda n: commits[n].thread_id)
        applied = [False] * len(commits)
        for batch in _batches(commits, order) if len(order) > 1 else [order]:
            answers = self._call("forkpoint_commit", [_arguments(commits[n]) for n in batch])
            for n, answer in zip(batch, answers, strict=True):
                applied[n] = answer
        return applied

    def delete(self, thread_id: str, lease: str) -> bool:
        return self._call("forkpoint_delete", [(_receipt(), thread_id, lease)])[0]

    def read(self, thread_id: str, spans: Sequence[Span]) -> list[list[Record]]:
        lanes, firsts, lasts, limits = map(list, zip(*spans, strict=True))
        values = {"thread_id": thread_id, "lanes": lanes, "firsts": firsts, "lasts": lasts}
        values["limits"] = [-1 if limit is None else limit for limit in limits]
        found: list[list[Record]] = [[] for _ in spans]
        for n, position, data in self.select(_READ, values):
            found[n].append(Record(lanes[n], position, data))
        for records in found:
            records.sort()
        return found

    def size(self) -> int:
        total = (
            "SELECT sum(pg_total_relation_size(name::regclass))::bigint FROM unnest(:names) name"
        )
        names = [f"{self._schema}.{table}" for table in _REWRITES]
        return int(self.select(total, {"names": names})[0][0])

    def reclaim(self) -> None:
        # VACUUM blocks nobody and makes the space reusable, but seldom shrinks the files.
        names = ", ".join(f"{self._schema}.{table}" for table in (*_REWRITES, "forkpoint_receipts"))
        self._client.run(Request(f"VACUUM (SKIP_LOCKED, TRUNCATE false) {names}"))
        for table, (index, row_size) in _REWRITES.items():
            size = f"SELECT coalesce(sum({row_size}), 0)::bigint FROM {{schema}}{table}"
            if self.select(size, {})[0][0] > _REWRITE_LIMIT or not self._rewrite(table, index):
                self._client.run(Request(f"VACUUM (SKIP_LOCKED) {self._schema}.{table}"))

    def close(self) -> None:
        self._client.close()

    def _call(self, function: str, calls: list[Row]) -> list[bool]:
        """Call a function once for each row of arguments, in order, in one transaction."""
        text = _calls(f"{self._schema}.{function}", len(calls[0]), len(calls))
        values = [value for call in calls for value in call]
        answers = self._client.run_once(lambda resent: Request(text, [resent, *values]))
        self.removed += sum(removed or 0 for (removed,) in answers)
        return [removed is not None for (removed,) in answers]

    def _exists(self, lookup: str, name: str) -> bool:
        return bool(self.select(f"SELECT {lookup}(:name) IS NOT NULL", {"name": name})[0][0])

    def _migration_script(self, stored: int) -> str:
        # One message is one transaction. Whoever loses the race fails on the version's key.
        script = [f"SELECT pg_advisory_xact_lock({_SETUP_LOCK})"]
        if not self._exists("to_regnamespace", self._schema):
            script.append(f"CREATE SCHEMA IF NOT EXISTS {self._schema}")
        words = {**_WORDS, "schema": f"{self._schema}.", "schema_name": self._schema}
        script.append(tables.FORMAT_TABLE.format_map(words))
        for version, migration in enumerate(tables.MIGRATIONS[stored:], stored + 1):
            statements = (tables.NOTE_VERSION, *migration.statements, *migration.postgres_only)
            script += [statement.format(**words, version=version) for statement in statements]
        return ";\n".join(script)

    def _rewrite(self, table: str, index: str) -> bool:
        # CLUSTER rather than VACUUM FULL, since it runs in a transaction, with limits of its own.
        script = (
            "SET LOCAL lock_timeout = '500ms'; SET LOCAL statement_timeout = '2s'; "
            f"CLUSTER {self._schema}.{table} USING {index}"
        )
        try:
            self._client.run(Request(script))
        except errors.ServerError as error:
            if error.code == errors.INSUFFICIENT_PRIVILEGE:
                _log.warning("Only its owner can shrink %s; autovacuum will reuse it.", table)
            elif error.code not in errors.TIMED_OUT:
                raise
            return False
        return True


def _batches(commits: Sequence[Commit], order: list[int]) -> Iterator[list[int]]:
    batch: list[int] = []
    total = 0
    for n in order:
        size = sum([len(record[2]) for record in commits[n].records])
        if batch and (len(batch) == _COMMITS_PER_STATEMENT or total + size > _BYTES_PER_STATEMENT):
            yield batch
            batch, total = [], 0
        batch.append(n)
        total += size
    yield batch


def _receipt() -> int:
    return int.from_bytes(os.urandom(8), signed=True)


def _arguments(commit: Commit) -> Row:
    thread_id, lease, number, root, records, summary, erase, release = commit
    return (
        _receipt() if release else None,
        thread_id,
        lease,
        number,
        root,
        *(summary or (None, None, None)),
        [record[0] for record in records],
        [record[1] for record in records],
        [record[2] for record in records],
        [bound for span in erase for bound in span[:3]],
    )


@lru_cache(maxsize=256)
def _render(statement: str, schema: str) -> tuple[str, tuple[str, ...]]:
    """The statement with $n for each :name, and the names in that order."""
    numbers: dict[str, int] = {}
    numbered = _NAME.sub(
        lambda name: f"${numbers.setdefault(name[1], len(numbers) + 1)}", statement
    )
    return numbered.format(**_WORDS, schema=f"{schema}."), tuple(numbers)


@lru_cache(maxsize=128)
def _calls(function: str, width: int, count: int) -> str:
    starts = range(2, 2 + width * count, width)
    arguments = (", ".join(f"${n}" for n in range(start, start + width)) for start in starts)
    return "VALUES " + ", ".join(f"({function}($1, {each}))" for each in arguments)
