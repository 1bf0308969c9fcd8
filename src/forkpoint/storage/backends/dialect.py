"""What the SQL stores need from a database.

A dialect supplies connections and errors, and the calls whose best shape depends on whether the
database is a library or a server: a loop of statements in SQLite, one statement in PostgreSQL.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from forkpoint.storage.contract import Commit, Record, Span

Row = tuple[Any, ...]
Values = Mapping[str, object]

THREAD_COLUMNS = (
    "thread_id, root, status, node, error, updated_at, CASE WHEN expires_at > {now} THEN lease END"
)
THREAD = f"SELECT {THREAD_COLUMNS} FROM {{schema}}forkpoint_threads WHERE thread_id = :thread_id"


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Dialect(ABC):
    """One database. Statements reach it with {words} to fill in and :named values."""

    name: str
    """The database's name in messages. It holds no secret."""
    argument: str
    """What stands for the database in a command that a message suggests."""
    blocking = True
    shared = True
    connections = 1
    removed = 0
    """About how many bytes it has deleted since space was last reclaimed."""

    @abstractmethod
    def version(self) -> int:
        """The stored format version, or 0 without tables. Creates nothing."""

    def exists(self) -> bool:
        """False for a file that is yet to be created."""
        return True

    @abstractmethod
    def has_langgraph_tables(self) -> bool:
        """Whether the database has the tables of LangGraph's saver. Creates nothing."""

    @abstractmethod
    def migrate(self) -> None:
        """Apply the missing migrations in one transaction that excludes other processes."""

    @abstractmethod
    def select(self, statement: str, values: Values) -> list[Row]: ...

    @abstractmethod
    def change(self, changes: Sequence[tuple[str, Values]]) -> None:
        """Run statements in one transaction. None may rely on another or touch its rows.

        They must be safe to repeat, since a lost answer has them sent again.
        """

    @abstractmethod
    def has_table(self, name: str) -> bool: ...

    def thread(self, thread_id: str) -> Row | None:
        """The thread's THREAD_COLUMNS."""
        rows = self.select(THREAD, {"thread_id": thread_id})
        return rows[0] if rows else None

    @abstractmethod
    def acquire(self, values: Values) -> Row:
        """Run routines.ACQUIRE, and return the thread's THREAD_COLUMNS."""

    @abstractmethod
    def renew(self, leases: Sequence[tuple[str, str]], seconds: float) -> list[str]: ...

    @abstractmethod
    def commit(self, commits: Sequence[Commit]) -> list[bool]: ...

    @abstractmethod
    def delete(self, thread_id: str, lease: str) -> bool: ...

    @abstractmethod
    def read(self, thread_id: str, spans: Sequence[Span]) -> list[list[Record]]: ...

    @abstractmethod
    def size(self) -> int:
        """The bytes on disk that `reclaim` would have to go through."""

    @abstractmethod
    def reclaim(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
