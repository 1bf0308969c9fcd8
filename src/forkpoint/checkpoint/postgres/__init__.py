"""The saver that keeps threads in PostgreSQL. It needs the `postgres` extra."""

from __future__ import annotations

from typing import Self, Unpack

from forkpoint.checkpoint.base import BaseCheckpointSaver, SaverSettings
from forkpoint.storage.backends.errors import refuse_unsupported
from forkpoint.storage.backends.postgres.store import PostgresStore, Source

__all__ = ["PostgresSaver", "PostgresStore"]


class PostgresSaver(BaseCheckpointSaver):
    """Keeps threads in PostgreSQL, for sync and async runs.

    `conn` is a psycopg connection or pool, sync or async. The saver never closes it.
    """

    def __init__(
        self,
        conn: Source,
        pipe: None = None,
        serde: None = None,
        *,
        schema: str | None = None,
        pool_size: int = 8,
        **settings: Unpack[SaverSettings],
    ) -> None:
        refuse_unsupported(self, pipe=pipe, serde=serde)
        super().__init__(PostgresStore(conn, schema=schema, pool_size=pool_size), **settings)

    @classmethod
    def from_conn_string(
        cls,
        conn_string: str,
        *,
        pipeline: bool = False,
        serde: None = None,
        schema: str | None = None,
        pool_size: int = 8,
        **settings: Unpack[SaverSettings],
    ) -> Self:
        """A saver with a pool of its own, which connects on first use.

        `pipeline` changes nothing: a step is always one round trip.
        """
        return cls(conn_string, serde=serde, schema=schema, pool_size=pool_size, **settings)
