"""A saver that keeps each thread in one file, shared by the processes of one POSIX machine.

    graph = builder.compile(checkpointer=FolderSaver("threads"))

A commit rewrites the thread's whole file, which is simple and atomic but suits short threads only.
"""

import fcntl
import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgpack

from forkpoint.checkpoint.base import (
    BaseCheckpointSaver,
    Commit,
    Record,
    Span,
    Store,
    Summary,
    ThreadQuery,
    ThreadRow,
)
from forkpoint.errors import StorageError


@dataclass
class ThreadFile:
    row: ThreadRow  # Its lease is the holder, even after `expiry`.
    expiry: float = 0.0
    lanes: dict[int, dict[int, bytes]] = field(default_factory=dict)

    def visible(self) -> ThreadRow:
        return self.row if self.expiry > time.time() else self.row._replace(lease=None)

    def find(self, span: Span) -> list[Record]:
        lane = self.lanes.get(span.lane, {})
        highest = sorted((n for n in lane if span.first <= n <= span.last), reverse=True)
        return [Record(span.lane, n, lane[n]) for n in reversed(highest[: span.limit])]


class FolderStore(Store):
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)

    def acquire(
        self, thread_id: str, lease: str, seconds: float, replacing: str | None = None
    ) -> ThreadRow:
        with self._writing():
            new = ThreadFile(ThreadRow(thread_id, None, Summary("done"), time.time(), None))
            file = self._load(self._path(thread_id)) or new
            if file.visible().lease not in (None, lease, replacing):
                return file.visible()
            file.row, file.expiry = file.row._replace(lease=lease), time.time() + seconds
            self._save(file)
            return file.row

    def renew(self, leases: Sequence[tuple[str, str]], seconds: float) -> list[str]:
        lost = []
        with self._writing():
            for thread_id, lease in leases:
                if file := self._held(thread_id, lease):
                    file.expiry = time.time() + seconds
                    self._save(file)
                else:
                    lost.append(lease)
        return lost

    def commit(self, commit: Commit) -> bool:
        with self._writing():
            file = self._held(commit.thread_id, commit.lease)
            if file is None:
                return False
            for span in commit.erase:
                for record in file.find(span):
                    del file.lanes[record.lane][record.position]
            for record in commit.records:
                file.lanes.setdefault(record.lane, {})[record.position] = record.data
            file.row = file.row._replace(root=commit.root)
            if commit.summary is not None:
                file.row = file.row._replace(summary=commit.summary, updated_at=time.time())
            if commit.release:
                file.row = file.row._replace(lease=None)
            self._save(file)
            return True

    def delete(self, thread_id: str, lease: str) -> bool:
        with self._writing():
            if self._held(thread_id, lease) is None:
                return False
            self._path(thread_id).unlink()
            return True

    def read(self, thread_id: str, spans: Sequence[Span]) -> list[list[Record]]:
        file = self._load(self._path(thread_id))
        return [file.find(span) if file else [] for span in spans]

    def lanes(self, thread_id: str) -> list[int]:
        file = self._load(self._path(thread_id))
        return sorted(lane for lane, records in file.lanes.items() if records) if file else []

    def thread(self, thread_id: str) -> ThreadRow | None:
        file = self._load(self._path(thread_id))
        return file.visible() if file else None

    def threads(self, query: ThreadQuery) -> list[ThreadRow]:
        files = filter(None, map(self._load, self.folder.glob("*.thread")))
        rows = [
            row
            for row in map(ThreadFile.visible, files)
            if row.root is not None
            and query.status in (None, row.summary.status)
            and row.thread_id.startswith(query.prefix)
            and (query.older_than is None or row.updated_at <= time.time() - query.older_than)
            and (query.after is None or (row.updated_at, row.thread_id) < query.after)
        ]
        rows.sort(key=lambda row: (row.updated_at, row.thread_id), reverse=True)
        return rows[: query.limit]

    def _path(self, thread_id: str) -> Path:
        # An id may hold slashes, be too long for a name, or differ from another only in case.
        return self.folder / f"{hashlib.sha256(thread_id.encode()).hexdigest()}.thread"

    def _held(self, thread_id: str, lease: str) -> ThreadFile | None:
        file = self._load(self._path(thread_id))
        return file if file and file.row.lease == lease else None

    def _load(self, path: Path) -> ThreadFile | None:
        """Needs no lock, because files are replaced whole."""
        try:
            row, expiry, lanes = msgpack.unpackb(path.read_bytes(), strict_map_key=False)
            thread_id, root, summary, updated_at, lease = row
        except FileNotFoundError:
            return None
        except (OSError, TypeError, ValueError) as error:
            raise StorageError(f"Cannot read {path}: {error}") from error
        row = ThreadRow(thread_id, root, Summary(*summary), updated_at, lease)
        return ThreadFile(row, expiry, lanes)

    def _save(self, file: ThreadFile) -> None:
        draft = self.folder / "draft"
        with draft.open("wb") as out:
            out.write(msgpack.packb((file.row, file.expiry, file.lanes)))
            out.flush()
            os.fsync(out.fileno())
        draft.replace(self._path(file.row.thread_id))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Lock the folder against other threads and processes, and flush its names afterwards."""
        try:
            folder = os.open(self.folder, os.O_RDONLY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)
                yield
                os.fsync(folder)
            finally:
                os.close(folder)
        except OSError as error:
            raise StorageError(f"Cannot write to {self.folder}: {error}") from error


class FolderSaver(BaseCheckpointSaver):
    def __init__(self, folder: str | Path, **settings: Any) -> None:
        super().__init__(FolderStore(folder), **settings)
