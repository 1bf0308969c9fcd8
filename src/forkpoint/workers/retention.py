"""A retention policy, which one of the workers that have it applies on a schedule."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from forkpoint.errors import DamagedRecordError, ThreadBusyError
from forkpoint.storage.contract import ThreadStore
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.workers import logs

if TYPE_CHECKING:
    from forkpoint.workers.run_table import RunTable


@dataclass(frozen=True, kw_only=True)
class Retention:
    """What workers remove on a schedule. Without `keep` or `older_than`, every checkpoint stays.

    Attributes:
        keep: Keep each thread's newest so many checkpoints, as in `prune`.
        older_than: Remove only checkpoints older than this, as in `prune`.
        runs_older_than: Remove a run's record, with its result and its key, this long after it
            ends.
        schedule: When to prune, as a cron expression in UTC.
    """

    keep: int | None = None
    older_than: timedelta | None = None
    runs_older_than: timedelta = timedelta(days=7)
    schedule: str = "0 * * * *"

    def __post_init__(self) -> None:
        if self.keep is not None and self.keep < 1:
            raise ValueError("keep must be at least 1: a thread's head is always kept.")
        for age in (self.older_than or timedelta(0), self.runs_older_than):
            if not isinstance(age, timedelta) or age < timedelta(0):
                raise ValueError("An age is a timedelta that is not negative.")


def apply(
    policy: Retention, store: ThreadStore, table: RunTable, is_stopping: Callable[[], bool]
) -> None:
    runs, checkpoints = table.forget(policy.runs_older_than.total_seconds()), 0
    if policy.keep is not None or policy.older_than is not None:
        saver = BaseCheckpointSaver(store, wait_seconds=0)  # Skip busy threads until next time.
        for info in saver.list_threads():
            if is_stopping():
                break
            # Recovery reads an unfinished run's checkpoints to tell how far it got.
            if table.runs({"thread_id": [info.thread_id], "status": ["queued", "running"]}, 1):
                continue
            try:
                with suppress(ThreadBusyError):
                    checkpoints += saver.prune(
                        [info.thread_id], keep=policy.keep, older_than=policy.older_than
                    ).checkpoints
            except DamagedRecordError as error:
                logs.event(logging.ERROR, "prune_failed", str(error), thread_id=info.thread_id)
    message = f"Removed {checkpoints} checkpoints and the records of {runs} runs"
    logs.event(logging.INFO, "retention_applied", message)
