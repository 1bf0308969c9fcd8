"""Choosing threads by when they ran, by their runs' metadata and by the text of their errors."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from datetime import date, datetime, timedelta
from functools import partial
from math import inf
from typing import NamedTuple, TypeAlias

from forkpoint.errors import DamagedRecordError
from forkpoint.storage.contract import Span, ThreadRow, ThreadStore
from forkpoint.storage.encrypted_store import keys_of
from forkpoint.storage.labels import SCALARS, labels_of, scan_labels
from forkpoint.storage.reader import ThreadReader, despite_pruning
from forkpoint.storage.records import LABELS_LANE, Root

Since: TypeAlias = timedelta | date
Where: TypeAlias = Mapping[str, str | int | float | bool]

# What a traceback holds besides the errors. Nearly every failure would match these lines.
_FRAMES = re.compile(
    r'^([ |]*)  File ".*\n(?:\1    .*\n)*'
    r"|^[ |+]*(?:(?:Exception Group )?Traceback \(most|The above exception|During handling of).*\n",
    re.MULTILINE,
)


class ThreadFilter(NamedTuple):
    earliest: float = -inf
    """Unix seconds."""
    labels: Sequence[int] = ()
    text: str = ""
    """Case-folded."""

    @classmethod
    def of(cls, since: Since | None, where: Where | None, search: str) -> ThreadFilter:
        """Check the arguments of `list_threads`."""
        text = search.strip().casefold()  # A pasted id often brings a space along.
        return cls(_earliest(since), _labels({} if where is None else where), text)

    def accepts(self, store: ThreadStore, row: ThreadRow) -> bool:
        """Whether it has the labels and the text. One damaged thread must not stop a search."""
        if not self.labels and not self.text:
            return True
        try:
            return despite_pruning(partial(self._matches, store, row))
        except DamagedRecordError as error:
            import logging  # Here, so that importing a saver never loads it.

            logging.getLogger("forkpoint.storage").warning("A thread was not searched: %s", error)
            return False

    def _matches(self, store: ThreadStore, row: ThreadRow) -> bool:
        return (not self.labels or self._has_labels(store, row)) and self._has_text(store, row)

    def _has_labels(self, store: ThreadStore, row: ThreadRow) -> bool:
        if keys_of(store) or Root.unpack(row.root, row.thread_id).labeled is None:
            return scan_labels(ThreadReader(store, row.thread_id)).issuperset(self.labels)
        return all(store.read(row.thread_id, [Span(LABELS_LANE, at, at) for at in self.labels]))

    def _has_text(self, store: ThreadStore, row: ThreadRow) -> bool:
        status, node, error = row.summary
        texts = [row.thread_id, node or "", error or ""]
        if any(self.text in text.casefold() for text in texts):
            return True
        head = ThreadReader(store, row.thread_id).find("", None) if status == "failed" else None
        return head is not None and any(
            self.text in text.casefold()
            for failed in head.log.failed.values()
            for text in (f"{failed.type}: {failed.message}", _FRAMES.sub("", failed.traceback))
        )


def _earliest(since: Since | None) -> float:
    if since is None:
        return -inf
    if isinstance(since, timedelta) and since >= timedelta(0):
        return time.time() - since.total_seconds()
    if not isinstance(since, date):
        raise ValueError(
            "since is a date, a datetime, or a timedelta that is not negative, such as "
            f"timedelta(days=7), not {since!r}."
        )
    moment = since if isinstance(since, datetime) else datetime.combine(since, datetime.min.time())
    # A year at either end of the calendar has no local time.
    return -inf if moment.year < 1970 else inf if moment.year > 9000 else moment.timestamp()


def _labels(where: Where) -> list[int]:
    if not isinstance(where, Mapping):
        raise ValueError(f"where is a dict such as {{'user': 'u7'}}, not a {type(where).__name__}.")
    for key, value in where.items():
        if type(key) is not str or key.startswith("__"):
            raise ValueError(
                f"Threads cannot be found by the key {key!r}. Use a key of a run's metadata, "
                "which is text that does not start with '__'."
            )
        if type(value) not in SCALARS:
            raise ValueError(
                f"where[{key!r}] is a {type(value).__name__}, and a run's metadata keeps only "
                "str, int, float and bool values. Give one of those."
            )
    return sorted(labels_of(where))
