"""The saver that keeps threads in PostgreSQL. It needs the `postgres` extra."""

from __future__ import annotations

from typing import Self, Unpack

from forkpoint.checkpoint.base import BaseCheckpointSaver, SaverSettings
from forkpoint.storage.backends.errors import refuse_unsupported
from forkpoint.storage.backends.postgres.store import PostgresStore, Source

__all__ = ["PostgresSaver", "PostgresStore"]


class PostgresSaver(BaseCheckpointSaver):
    """Keeps threads in PostgreSQL, for sync and async runs.

    Args:
        conn: A psycopg connection or pool, sync or async. The saver never closes it.
        pipe: Not supported: a step is already one round trip.
        serde: Not supported. Use `register_type` for your own types.
        schema: The PostgreSQL schema that holds the tables.
        pool_size: The most connections that the saver opens itself.
        **settings: `encryption_key` and the others that `BaseCheckpointSaver` takes.

    Example:
        with PostgresSaver.from_conn_string("postgresql://localhost/agents") as saver:
            graph = builder.compile(checkpointer=saver)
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
        """Open a saver with a pool of its own, which connects on first use.

        Args:
            conn_string: A PostgreSQL URL or connection string.
            pipeline: Has no effect: a step is always one round trip.
            serde: Not supported. Use `register_type` for your own types.
            schema: The PostgreSQL schema that holds the tables.
            pool_size: The most connections that the saver opens itself.
            **settings: `encryption_key` and the others that `BaseCheckpointSaver` takes.
        """
        return cls(conn_string, serde=serde, schema=schema, pool_size=pool_size, **settings)
