"""The PostgreSQL saver with an awaitable `setup`."""

from __future__ import annotations

import asyncio

from forkpoint.checkpoint.postgres import PostgresSaver

__all__ = ["AsyncPostgresSaver"]


class AsyncPostgresSaver(PostgresSaver):
    """PostgresSaver, except that `setup` is awaited."""

    async def setup(self) -> None:
        """Create the tables now. The first write does so too."""
        await asyncio.to_thread(self.store.setup)
