"""LangGraph's tables, row by row. Nothing here writes."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any, NamedTuple

from forkpoint.importer.decoder import Decoder
from forkpoint.importer.report import NotImportable
from forkpoint.interop.langgraph.channels import version_number
from forkpoint.interop.langgraph.saved import FORMAT, Saved

OF_CHECKPOINT = "WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?"


class OutlineEntry(NamedTuple):
    """A checkpoint's place in its thread. Ids sort by time, across namespaces too."""

    id: str
    namespace: str
    parent: str | None


class SavedWrite(NamedTuple):
    task_path: str
    """Empty in older databases."""
    task_id: str
    number: int
    """Negative for an error, an interrupt or answers, which are replaced in place."""
    channel: str
    encoding: str
    data: bytes


class ThreadOutline(NamedTuple):
    entries: list[OutlineEntry]
    """Oldest first."""
    fingerprint: bytes
    """Changes whenever the thread does."""


class Tables(ABC):
    """One database. Subclasses hold what differs between the two savers' layouts."""

    name: str
    writes_table: str
    value_column: str
    path_column = "task_path"

    @abstractmethod
    def is_langgraph(self) -> bool:
        """Whether it has LangGraph's tables. Ask this first."""

    @abstractmethod
    def rows(self, statement: str, *values: object) -> Iterable[tuple[Any, ...]]: ...

    @abstractmethod
    def begin(self) -> None:
        """Start a read-only transaction with one snapshot."""

    @abstractmethod
    def load(self, thread_id: str, entry: OutlineEntry, decoder: Decoder) -> tuple[Any, Any]:
        """A checkpoint's fields, with images for values, and its metadata as JSON text."""

    @abstractmethod
    def size(self, thread_id: str) -> int:
        """The bytes that the thread's checkpoints, values and writes take, without indexes."""

    @abstractmethod
    def close(self) -> None: ...

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """The application may still be writing."""
        self.begin()
        try:
            yield
        finally:
            self.rows("ROLLBACK")

    def number(self, statement: str, *values: object) -> int:
        [(found,)] = self.rows(statement, *values)
        return int(found or 0)

    def count_threads(self) -> int:
        return self.number("SELECT count(*) FROM (SELECT DISTINCT thread_id FROM checkpoints) t")

    def has_thread(self, thread_id: str) -> bool:
        query = "SELECT 1 FROM checkpoints WHERE thread_id = ? LIMIT 1"
        return bool(list(self.rows(query, thread_id)))

    def thread_ids(self) -> Iterator[str]:
        """One hop through the index for each, so that no cursor stays open in between."""
        first = "SELECT min(thread_id) FROM checkpoints"
        [(found,)] = self.rows(first)
        while found is not None:
            yield found
            [(found,)] = self.rows(f"{first} WHERE thread_id > ?", found)

    def outline(self, thread_id: str) -> ThreadOutline:
        columns = "checkpoint_id, checkpoint_ns, parent_checkpoint_id"
        found = self.rows(f"SELECT {columns} FROM checkpoints WHERE thread_id = ?", thread_id)
        entries = sorted(map(OutlineEntry._make, found), key=lambda entry: entry[:2])
        writes = self.rows(
            f"SELECT checkpoint_id, task_id, idx, CASE WHEN idx < 0 THEN {self.value_column} END "
            f"FROM {self.writes_table} WHERE thread_id = ?",
            thread_id,
        )
        total = 0
        for rows in (entries, writes):
            for row in rows:  # A sum, so that their order does not matter.
                total += int.from_bytes(blake2b(repr(tuple(row)).encode(), digest_size=12).digest())
        return ThreadOutline(entries, total.to_bytes(20))

    def checkpoint(self, thread_id: str, entry: OutlineEntry, decoder: Decoder) -> Saved:
        fields, metadata = self.load(thread_id, entry, decoder)
        if (version := fields["v"]) != FORMAT:
            age = "an older" if version < FORMAT else "a newer"
            raise NotImportable(
                f"it has {age} checkpoint format (version {version}), and only version {FORMAT}, "
                "which LangGraph 1.x writes, can be imported"
            )
        return Saved(
            *entry,
            fields["ts"],
            fields["channel_values"],
            _numbered(fields["channel_versions"]),
            {node: _numbered(seen) for node, seen in fields["versions_seen"].items()},
            json.loads(metadata),
            {key: fields.get(key) for key in ("v", "updated_channels")},
        )

    def writes(self, thread_id: str, entry: OutlineEntry) -> list[SavedWrite]:
        """In the order in which LangGraph applies them."""
        columns = f"{self.path_column}, task_id, idx, channel, type, {self.value_column}"
        query = f"SELECT {columns} FROM {self.writes_table} {OF_CHECKPOINT}"
        found = map(SavedWrite._make, self.rows(query, thread_id, entry.namespace, entry.id))
        return sorted(found, key=lambda write: write[:3])


def _numbered(versions: dict[str, Any]) -> dict[str, int]:
    """The random part of a version only kept the values of two branches apart."""
    return {channel: version_number(version) for channel, version in versions.items()}
