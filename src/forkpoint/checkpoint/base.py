"""The base of every saver, and the contract for keeping threads in a database of your own."""

from forkpoint.errors import EmptyChannelError
from forkpoint.storage.backends.rekey import RekeyReport
from forkpoint.storage.checkpoint_tuples import (
    ChannelVersions,
    CheckpointData,
    CheckpointMetadata,
    CheckpointTuple,
    PendingWrite,
    get_checkpoint_id,
)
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

Checkpoint = CheckpointData
Store = ThreadStore
"""Another name for `ThreadStore`."""

__all__ = [
    "LAST_POSITION",
    "BaseCheckpointSaver",
    "ChannelVersions",
    "Checkpoint",
    "CheckpointMetadata",
    "CheckpointTuple",
    "Commit",
    "EmptyChannelError",
    "PendingWrite",
    "PruneReport",
    "Record",
    "RekeyReport",
    "SaverSettings",
    "Span",
    "Status",
    "Store",
    "Summary",
    "ThreadInfo",
    "ThreadQuery",
    "ThreadRow",
    "ThreadStore",
    "get_checkpoint_id",
]
