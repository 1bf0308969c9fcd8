"""The SQLite saver with an awaitable `setup`."""

from __future__ import annotations

from forkpoint.checkpoint.sqlite import SqliteSaver

__all__ = ["AsyncSqliteSaver"]


class AsyncSqliteSaver(SqliteSaver):
    """SqliteSaver, except that `setup` is awaited."""

    async def setup(self) -> None:
        """Create the tables now. The first write does so too."""
        import asyncio  # Here, so that importing a saver never loads it.

        if self.store.blocking:
            await asyncio.to_thread(self.store.setup)
        else:
            self.store.setup()
