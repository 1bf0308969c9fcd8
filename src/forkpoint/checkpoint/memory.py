"""The saver that keeps threads in this process's memory."""

from __future__ import annotations

from collections import defaultdict
from typing import Unpack

from forkpoint.checkpoint.base import BaseCheckpointSaver, SaverSettings
from forkpoint.storage.backends.errors import refuse_unsupported
from forkpoint.storage.backends.memory import MemoryStore

__all__ = ["InMemorySaver", "MemorySaver", "MemoryStore"]


class InMemorySaver(BaseCheckpointSaver):
    """Keeps threads until the process ends. For tests, notebooks and short scripts.

    Args:
        serde: Not supported. Use `register_type` for your own types.
        factory: Not supported. Use `SqliteSaver` to keep threads in a file.
        **settings: `encryption_key` and the others that `BaseCheckpointSaver` takes.

    Example:
        graph = builder.compile(checkpointer=InMemorySaver())
    """

    def __init__(
        self, *, serde: None = None, factory: object = None, **settings: Unpack[SaverSettings]
    ) -> None:
        refuse_unsupported(self, serde=serde, factory=None if factory is defaultdict else factory)
        super().__init__(MemoryStore(), **settings)


MemorySaver = InMemorySaver
