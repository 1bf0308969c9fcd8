"""The base of every saver, and the contract for keeping threads in a database of your own."""

from forkpoint.storage.contract import (
    LAST_POSITION,
    Commit,
    Record,
    Span,
    Status,
    Summary,
    ThreadQuery,
    ThreadRow,
    ThreadStore,
)
from forkpoint.storage.retention import PruneReport, ThreadInfo
from forkpoint.storage.saver import BaseCheckpointSaver, SaverSettings

Store = ThreadStore
"""Another name for `ThreadStore`."""

__all__ = [
    "LAST_POSITION",
    "BaseCheckpointSaver",
    "Commit",
    "PruneReport",
    "Record",
    "SaverSettings",
    "Span",
    "Status",
    "Store",
    "Summary",
    "ThreadInfo",
    "ThreadQuery",
    "ThreadRow",
    "ThreadStore",
]
