"""The PostgreSQL store whose upkeep is awaited."""

from forkpoint.store.database import AwaitedUpkeep
from forkpoint.store.postgres.base import PostgresStore

__all__ = ["AsyncPostgresStore"]


class AsyncPostgresStore(PostgresStore, AwaitedUpkeep):
    """PostgresStore, except that `setup`, `sweep_ttl` and the sweeper's methods are awaited."""
