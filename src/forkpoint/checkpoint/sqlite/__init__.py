"""The saver that keeps threads in a SQLite database."""

from __future__ import annotations

import os
from typing import Self, Unpack

from forkpoint.checkpoint.base import BaseCheckpointSaver, SaverSettings
from forkpoint.storage.backends.errors import refuse_unsupported
from forkpoint.storage.backends.sqlite.store import Source, SqliteStore

__all__ = ["SqliteSaver", "SqliteStore"]


class SqliteSaver(BaseCheckpointSaver):
    """Keeps threads in SQLite, for sync and async runs. It never closes your connection.

    Args:
        conn: A sqlite3 or aiosqlite connection, or a path.
        serde: Not supported. Use `register_type` for your own types.
        **settings: `encryption_key` and the others that `BaseCheckpointSaver` takes.

    Example:
        with SqliteSaver.from_conn_string("threads.db") as saver:
            graph = builder.compile(checkpointer=saver)
    """

    def __init__(
        self, conn: Source, *, serde: None = None, **settings: Unpack[SaverSettings]
    ) -> None:
        refuse_unsupported(self, serde=serde)
        super().__init__(SqliteStore(conn), **settings)

    @classmethod
    def from_conn_string(
        cls,
        conn_string: str | os.PathLike[str],
        *,
        serde: None = None,
        **settings: Unpack[SaverSettings],
    ) -> Self:
        """Open a saver with connections of its own. The first write creates the file.

        Args:
            conn_string: The path of the database file, or ":memory:".
            serde: Not supported. Use `register_type` for your own types.
            **settings: `encryption_key` and the others that `BaseCheckpointSaver` takes.
        """
        return cls(conn_string, serde=serde, **settings)
