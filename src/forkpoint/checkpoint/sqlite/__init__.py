"""The saver that keeps threads in a SQLite database."""

from __future__ import annotations

import os
from typing import Self, Unpack

from forkpoint.checkpoint.base import BaseCheckpointSaver, SaverSettings
from forkpoint.storage.backends.errors import refuse_unsupported
from forkpoint.storage.backends.sqlite.store import Source, SqliteStore

__all__ = ["SqliteSaver", "SqliteStore"]


class SqliteSaver(BaseCheckpointSaver):
    """Keeps threads in SQLite, for sync and async runs. It never closes your connection."""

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
        """A saver for this path, or for ":memory:". The first write creates the file."""
        return cls(conn_string, serde=serde, **settings)
