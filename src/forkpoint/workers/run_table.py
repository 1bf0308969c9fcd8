"""The record of runs in PostgreSQL. Every call is one statement that is safe to send twice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar, cast

from forkpoint.errors import FormatVersionError, StorageError
from forkpoint.storage.backends import encrypted_columns as columns
from forkpoint.storage.backends.dialect import Row, quote_identifier
from forkpoint.storage.backends.postgres import errors
from forkpoint.storage.backends.postgres.protocol import Request
from forkpoint.storage.backends.postgres.retry import RetryingClient
from forkpoint.storage.backends.sql import SqlStore
from forkpoint.storage.encryption import Keys
from forkpoint.storage.records import digest
from forkpoint.storage.saver import storable_text
from forkpoint.workers import schema as tables
from forkpoint.workers.types import Run, RunEnding, ServedGraph, UnknownRunError

Value = TypeVar("Value")

_SETUP_LOCK = int.from_bytes(b"forkwork")
_POOL_SIZE = 4
_DELETIONS_PER_STATEMENT = 5_000

_FIND_HOME = """SELECT nspname::text FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid = to_regclass('forkpoint_format')"""

_TIMES = ("submitted_at", "due_at", "started_at", "ended_at")
_RUN = ", ".join(f"date_part('epoch', {name})" if name in _TIMES else name for name in Run._fields)

# The row is put back if it is missing: a starting worker removes those of long-silent ones.
_HEARTBEAT = """WITH beat AS (
    INSERT INTO {queue}.procrastinate_workers (id) OVERRIDING SYSTEM VALUE VALUES ($1)
    ON CONFLICT (id) DO UPDATE SET last_heartbeat = now()
)
SELECT j.id, j.attempts, coalesce(r.cancelling, false)
FROM {queue}.procrastinate_jobs j LEFT JOIN {home}.forkpoint_runs r ON r.job = j.id
WHERE j.worker_id = $1 AND j.status = 'doing'"""

_ANNOUNCE = """INSERT INTO {home}.forkpoint_graphs
SELECT name, queue, now() FROM unnest($1, $2) AS served (name, queue) ORDER BY name
ON CONFLICT (name) DO UPDATE SET seen_at = now()"""

# A failed run that wrote nothing shows nowhere else. A later run of its thread supersedes it.
_OUTSTANDING = f"""SELECT count(*) OVER (), {_RUN} FROM {{home}}.forkpoint_runs r
WHERE ($3::text IS NULL OR thread_id = $3) AND (
    status IN ('running', 'queued', 'scheduled')
    OR status = 'failed' AND (last_tick IS NULL OR last_tick <= base) AND NOT EXISTS (
        SELECT FROM {{home}}.forkpoint_runs WHERE thread_id = r.thread_id AND number > r.number
    )
) AND strpos(lower(concat_ws(' ', thread_id, graph, id, worker, error)), lower($4)) > 0
ORDER BY array_position(ARRAY['running', 'queued', 'scheduled'], status),
    CASE WHEN status <> 'failed' THEN due_at END, number DESC
LIMIT $1 OFFSET $2"""

_FORGET_RUNS = """WITH gone AS (
    DELETE FROM {home}.forkpoint_runs WHERE id IN (
        SELECT id FROM {home}.forkpoint_runs WHERE ended_at < now() - make_interval(secs => $1)
        LIMIT $2 FOR UPDATE SKIP LOCKED
    ) RETURNING 1
) SELECT count(*) FROM gone"""

_FORGET_GRAPHS = """DELETE FROM {home}.forkpoint_graphs
WHERE seen_at < now() - greatest(make_interval(secs => $1), '1 day')"""


class Delivery(NamedTuple):
    """One delivery of a job to a worker. It is stale once the job is requeued or has ended."""

    job: int
    attempt: int


class RunRow(NamedTuple):
    """A run, and the ticks of its thread's clock between which it wrote."""

    run: Run
    base: int | None
    last_tick: int | None


class RunTable:
    def __init__(self, url: str, schema: str | None, threads: SqlStore, keys: Keys | None) -> None:
        """`threads` checks `keys` against the database."""
        self._threads, self._keys = threads, keys
        self._client = RetryingClient(url, _POOL_SIZE, retry_seconds=30)
        self.address = self._client.address
        self._home = schema
        self._exists = False

    def close(self) -> None:
        self._client.close()

    @property
    def queue_schema(self) -> str:
        """Procrastinate's schema, quoted. Each schema of threads has its own."""
        suffix = "" if self._home == "public" else f"_{digest(str(self._home), 4).hex()}"
        return quote_identifier(f"forkpoint_queue{suffix}")

    def queue_of(self, name: str) -> str:
        """Short enough to name a channel, which is shared by the whole database."""
        return f"forkpoint-{digest(f'{self._home} {name}', 12).hex()}"

    def exists(self) -> bool:
        self._exists = self._exists or self._version() == tables.FORMAT_VERSION
        return self._exists

    def prepare(self, procrastinate_schema: str) -> None:
        """Create the tables beside those of the threads, which must exist."""
        if (stored := self._version()) == tables.FORMAT_VERSION:
            return
        # One query is one transaction. A concurrent migration fails on the version's key.
        script = [f"SELECT pg_advisory_xact_lock({_SETUP_LOCK})", self._fill(tables.FORMAT_TABLE)]
        for version, migration in enumerate(tables.MIGRATIONS[stored:], stored + 1):
            script.append(
                self._fill(f"INSERT INTO {{home}}.forkpoint_runs_format VALUES ({version})")
            )
            if version == 1:
                script.append(f"CREATE SCHEMA {self.queue_schema}")
                script += [f"SET LOCAL search_path = {self.queue_schema}", procrastinate_schema]
            script += map(self._fill, migration)
        try:
            self._client.run(Request(";\n".join(script)))
        except errors.ServerError as error:
            if self.exists():
                return
            if error.code != errors.INSUFFICIENT_PRIVILEGE:
                raise
            raise StorageError(
                f"This role cannot create the workers' tables and schema in {self.address.name}. "
                "Start one worker as a role that can, then grant this one access to them."
            ) from None

    def submit(
        self, id: str, thread_id: str, graph: str, key: str | None, delay: float, submission: bytes
    ) -> Run | None:
        """None if the graph is unknown."""
        call = f"SELECT {_RUN} FROM {{home}}.forkpoint_submit($1, $2, $3, $4, $5, $6)"
        if self._keys and self.exists():
            self._threads.setup()
        submission = self._encrypted(submission, columns.RUN_SUBMISSION, id, thread_id)
        rows = self._read(call, id, thread_id, graph, key, delay, submission)
        return self._run(rows[0]) if rows else None

    def cancel(self, id: str) -> None:
        self._read("SELECT {home}.forkpoint_cancel($1)", storable_text(id))

    def entry(self, id: str) -> RunRow:
        base, last_tick, *run = self._columns(id, f"base, last_tick, {_RUN}")
        return RunRow(self._run(run), base, last_tick)

    def outcome(self, id: str) -> tuple[bytes | None, str | None]:
        """Its result and its traceback."""
        result, traceback = self._columns(id, "result, traceback")
        result = self._decrypted(result, columns.RUN_RESULT, id)
        return result, self._decrypted(traceback, columns.RUN_TRACEBACK, id)

    def submission(self, id: str) -> tuple[Run, bytes | None]:
        submission, *run = self._columns(id, f"submission, {_RUN}")
        return self._run(run), submission

    def decrypted_submission(self, run: Run, stored: bytes) -> bytes:
        """Decrypt what `submission` read. Done separately, so that damage fails only this run."""
        return self._decrypted(stored, columns.RUN_SUBMISSION, run.id, run.thread_id)

    def runs(self, wanted: Mapping[str, Sequence[str]], limit: int | None) -> list[Run]:
        """Newest first. `wanted` has the accepted values of some columns."""
        tests = [
            f"{column} = {'' if len(values) == 1 else 'ANY '}(${n})"
            for n, (column, values) in enumerate(wanted.items(), 2)
        ]
        statement = (
            f"SELECT {_RUN} FROM {{home}}.forkpoint_runs WHERE {' AND '.join(tests) or 'true'} "
            "ORDER BY number DESC LIMIT $1"
        )
        # A plain comparison lets an index give the order too.
        accepted = [values[0] if len(values) == 1 else list(values) for values in wanted.values()]
        return [self._run(row) for row in self._read(statement, limit, *accepted)]

    def outstanding(
        self, search: str, thread_id: str | None, offset: int, limit: int
    ) -> tuple[list[Run], int]:
        """A page of the runs that are open or failed without a checkpoint, and their number."""
        thread_id = thread_id and storable_text(thread_id)
        rows = self._read(_OUTSTANDING, limit, offset, thread_id, storable_text(search))
        return [self._run(row[1:]) for row in rows], rows[0][0] if rows else 0

    def graphs(self) -> list[ServedGraph]:
        rows = self._read(
            "SELECT name, date_part('epoch', seen_at), seen_at > now() - interval '30 s' "
            "FROM {home}.forkpoint_graphs ORDER BY name"
        )
        return [ServedGraph(name, datetime.fromtimestamp(at, UTC), live) for name, at, live in rows]

    def announce(self, graphs: Sequence[str]) -> None:
        self._send(_ANNOUNCE, list(graphs), [self.queue_of(name) for name in graphs])

    def heartbeat(self, worker: int) -> dict[Delivery, bool]:
        """The worker's deliveries, and for each whether it is to be cancelled."""
        return {Delivery(job, n): cancel for job, n, cancel in self._send(_HEARTBEAT, worker)}

    def claim(
        self, delivery: Delivery, worker: str, max_tries: int, most_crashes: int | None
    ) -> int | None:
        crashes: int | None = self._call("claim", *delivery, worker, max_tries, most_crashes)
        return crashes

    def begin(self, delivery: Delivery, clock: int) -> int | None:
        base: int | None = self._call("begin", *delivery, clock)
        return base

    def end(self, delivery: Delivery, ending: RunEnding, last_tick: int | None, id: str) -> bool:
        status, *values = ending.storable(self.address.redact)
        places = columns.RUN_RESULT, columns.RUN_ERROR, columns.RUN_TRACEBACK
        stored = [self._encrypted(v, column, id) for v, column in zip(values, places, strict=True)]
        return bool(self._call("end", *delivery, status, *stored, last_tick))

    def hand_on(self, delivery: Delivery, cause: str | None, delay: float = 0.0) -> str | None:
        status: str | None = self._call("hand_on", *delivery, cause and storable_text(cause), delay)
        return status

    def forget(self, seconds: float) -> int:
        """Remove the runs that ended, and the graphs that were last served, so long ago."""
        self._send(_FORGET_GRAPHS, seconds)
        total = 0
        while gone := self._send(_FORGET_RUNS, seconds, _DELETIONS_PER_STATEMENT)[0][0]:
            total += gone
        return total

    def _version(self) -> int:
        if self._home is None:
            if not (found := self._client.run(Request(_FIND_HOME, ()))):
                return 0
            self._home = found[0][0]
        table = self._fill("{home}.forkpoint_runs_format")
        if self._send("SELECT to_regclass($1) IS NULL", table)[0][0]:
            return 0
        version: int = self._send("SELECT max(version) FROM {home}.forkpoint_runs_format")[0][0]
        if version > tables.FORMAT_VERSION:
            raise FormatVersionError(
                f"The runs in {self.address.name} are in format {version}, and this forkpoint "
                f"knows only {tables.FORMAT_VERSION}. Nothing was changed. Upgrade forkpoint."
            )
        return version

    def _columns(self, id: str, columns: str) -> Row:
        statement = f"SELECT {columns} FROM {{home}}.forkpoint_runs WHERE id = $1"
        if rows := self._read(statement, storable_text(id)):
            return rows[0]
        raise UnknownRunError(
            f"There is no run {id!r} in {self.address.name}. Check the id; a retention policy "
            "removes old ones."
        )

    def _call(self, function: str, *values: object) -> Any:
        places = ", ".join(f"${n + 1}" for n in range(len(values)))
        return self._send(f"SELECT {{home}}.forkpoint_{function}({places})", *values)[0][0]

    def _read(self, statement: str, *values: object) -> list[Row]:
        """Query for a client. If no worker has created the tables, there are no rows."""
        if not self.exists():
            return []
        self._threads.check_keys()
        return self._send(statement, *values)

    def _encrypted(self, value: Value, column: columns.EncryptedColumn, *bound: str) -> Value:
        if not self._keys or value is None:
            return value
        return cast(Value, column.encrypt(self._keys, value, bound))

    def _decrypted(self, value: Value, column: columns.EncryptedColumn, *bound: str) -> Value:
        if not self._keys or value is None:
            return value
        what = f"The {column.name} of run {bound[0]}"
        return cast(Value, column.decrypt(self._keys, value, bound, what))

    def _run(self, row: Sequence[Any]) -> Run:
        fields = list(row[: -len(_TIMES)])
        run = Run(*fields, *(at and datetime.fromtimestamp(at, UTC) for at in row[-len(_TIMES) :]))
        try:
            return run._replace(error=self._decrypted(run.error, columns.RUN_ERROR, run.id))
        except StorageError as error:  # One damaged run must not stop a listing.
            return run._replace(error=str(error))

    def _send(self, statement: str, *values: object) -> list[Row]:
        return self._client.run(Request(self._fill(statement), values, read_committed=True))

    def _fill(self, statement: str) -> str:
        return statement.format(home=quote_identifier(str(self._home)), queue=self.queue_schema)
