"""One statement and its answer, sent through psycopg's libpq wrapper.

Working below cursors means that a user's connection behaves the same whatever its autocommit
mode, row factory and adapters, and that none of them is changed. Outside a transaction the
server commits each request by itself. A cursor would add about a fifth to the CPU time of a step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from struct import Struct
from typing import Any, NamedTuple

import psycopg
from psycopg import pq
from psycopg.abc import PQGen
from psycopg.pq.abc import PGconn, PGresult

from forkpoint.errors import StorageError
from forkpoint.storage.backends.dialect import Row

try:  # psycopg does not document these two.
    from psycopg.errors import error_from_result
    from psycopg.generators import execute
except ImportError as error:
    raise ImportError(
        f"forkpoint does not work with psycopg {psycopg.__version__}, which lacks a function that "
        "it uses. Upgrade forkpoint, or install 'psycopg>=3.2,<3.4'."
    ) from error

MOST_REQUEST_BYTES = 1_000_000_000
"""The server drops the connection at a message of 1 GiB, which would pass for an outage."""

_BOOL, _BYTEA, _INT8, _INT4, _TEXT, _FLOAT8 = 16, 17, 20, 23, 25, 701
_ARRAY_OF = {_BYTEA: 1001, _TEXT: 1009, _INT8: 1016}

_int4, _int8, _float8 = Struct("!i"), Struct("!q"), Struct("!d")
_array_header = Struct("!iiiii")
_sized_int8 = Struct("!iq").pack

_DECODERS: dict[int, Callable[[bytes], Any]] = {
    _BOOL: lambda raw: raw == b"\1",
    _BYTEA: bytes,
    _INT4: lambda raw: _int4.unpack(raw)[0],
    _INT8: lambda raw: _int8.unpack(raw)[0],
    _FLOAT8: lambda raw: _float8.unpack(raw)[0],
}


class Request(NamedTuple):
    statement: str
    values: Sequence[object] | None = None
    """For $1, $2 and so on; a list is an array. None makes it a script, which returns no rows."""
    harmless: bool = False
    """True if it may run inside a transaction of the user's."""
    read_committed: bool = False
    """True if it must see what others commit while it waits, whatever the default isolation.
    It needs values, and a connection of the store's own."""


def exchange(pgconn: PGconn, encoding: str, request: Request) -> PQGen[list[Row]]:
    """A generator for the `wait` method of a sync or an async connection."""
    if encoding == "ascii":  # SQL_ASCII: the server passes bytes through.
        encoding = "utf-8"
    statement = request.statement.encode(encoding)
    if request.values is None:
        pgconn.send_query(statement)
        results = yield from execute(pgconn)
    elif request.read_committed:
        # Sent together with its COMMIT, so that a frozen client holds no lock. A setting of the
        # session would not last behind PgBouncer.
        pgconn.enter_pipeline_mode()
        pgconn.send_query_params(b"BEGIN ISOLATION LEVEL READ COMMITTED", None)
        _send(pgconn, statement, request.values, encoding)
        pgconn.send_query_params(b"COMMIT", None)
        pgconn.pipeline_sync()
        results = []
        while not results or results[-1].status != pq.ExecStatus.PIPELINE_SYNC:
            results += yield from execute(pgconn)
            _check(results, encoding)
        pgconn.exit_pipeline_mode()
        return _rows(results[1], encoding)
    else:
        _send(pgconn, statement, request.values, encoding)
        results = yield from execute(pgconn)
    _check(results, encoding)
    return [] if request.values is None else _rows(results[-1], encoding)


def _send(pgconn: PGconn, statement: bytes, values: Sequence[object], encoding: str) -> None:
    encoded = [_encode(value, encoding) for value in values]
    pgconn.send_query_params(
        statement,
        [raw for _, raw in encoded],
        [oid for oid, _ in encoded],
        [pq.Format.BINARY] * len(encoded),
        pq.Format.BINARY,
    )


def _check(results: list[PGresult], encoding: str) -> None:
    for result in results:
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise error_from_result(result, encoding)


def _encode(value: Any, encoding: str) -> tuple[int, bytes | None]:
    if value is None:
        return 0, None
    if isinstance(value, str):
        return _TEXT, value.encode(encoding)
    if isinstance(value, bool):
        return _BOOL, b"\1" if value else b"\0"
    if isinstance(value, int):
        return _INT8, _int8.pack(value)
    if isinstance(value, float):
        return _FLOAT8, _float8.pack(value)
    if isinstance(value, list):
        return _array(value, encoding) if value else (0, None)
    return _BYTEA, value


def _array(items: list[Any], encoding: str) -> tuple[int, bytes]:
    if isinstance(items[0], int):
        oid, parts = _INT8, [_sized_int8(8, item) for item in items]
    else:
        oid = _TEXT if isinstance(items[0], str) else _BYTEA
        raws = [item.encode(encoding) for item in items] if oid == _TEXT else items
        parts = [part for raw in raws for part in (_int4.pack(len(raw)), raw)]
        if oid == _BYTEA and sum(map(len, parts)) > MOST_REQUEST_BYTES:
            raise StorageError(
                f"PostgreSQL takes at most {MOST_REQUEST_BYTES:,} bytes in one commit, so this "
                "one was not made. If it copies or imports a thread, prune that thread first."
            )
    return _ARRAY_OF[oid], b"".join([_array_header.pack(1, 0, oid, len(items), 1), *parts])


def _rows(result: PGresult, encoding: str) -> list[Row]:
    def text(raw: bytes) -> str:
        return raw.decode(encoding)

    columns = []
    for column in range(result.nfields):
        decode = _DECODERS.get(result.ftype(column), text)
        raws = [result.get_value(row, column) for row in range(result.ntuples)]
        columns.append([None if raw is None else decode(raw) for raw in raws])
    return list(zip(*columns, strict=True))
