"""The debugger's queries, which need a database but none of the application's code."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Any, Self

from forkpoint.codec import Classes, Image, thaw
from forkpoint.errors import EncryptionKeyError, StorageError, UnknownPlaceError
from forkpoint.storage.backends.open_store import open_store
from forkpoint.storage.backends.sqlite.store import SqliteStore
from forkpoint.storage.contract import LAST_POSITION, ThreadStore
from forkpoint.storage.encrypted_store import keys_of
from forkpoint.storage.encryption import EncryptionKey, Keys
from forkpoint.storage.reader import ThreadReader
from forkpoint.storage.records import Checkpoint, tick_of
from forkpoint.storage.retention import FailureReason, ThreadStatus
from forkpoint.storage.saver import BaseCheckpointSaver, WrapsSaver, thread_key, unwrapped
from forkpoint.storage.thread_filter import Since, Where
from forkpoint.timeline import image_view
from forkpoint.timeline.paths import Path, parse_path
from forkpoint.timeline.places import Place, address, resolve, suggestion
from forkpoint.timeline.queries import bisect, blame, delta_writes, log
from forkpoint.timeline.queries.bisect import Bisection
from forkpoint.timeline.queries.blame import Blame
from forkpoint.timeline.queries.diff import diff_images
from forkpoint.timeline.queries.divergence import Diff, divergence
from forkpoint.timeline.queries.show import Contents
from forkpoint.timeline.queries.trials import with_activity
from forkpoint.timeline.replay.store_writes import held_writes
from forkpoint.timeline.results import (
    BranchSummary,
    Bundle,
    CheckpointView,
    DeltaWrite,
    LogPage,
    Part,
    Section,
    Shape,
    ShapeEdge,
    ThreadSummary,
)
from forkpoint.timeline.store_access import StoreAccess, store_access

File = str | os.PathLike[str]


class Inspector:
    """Reads the threads of a saver, a SQLite file or a PostgreSQL URL.

    A place is THREAD or THREAD@REF, where REF is a step number, a branch, a node or the start of a
    checkpoint id. Nothing here needs the application's code or waits for a run, and only
    `import_file` writes.

    Args:
        db: A saver or a `ForkpointSaver`, the path of a SQLite file, or a PostgreSQL URL.
        encryption_key: For a path or a URL, as a saver takes it.
    """

    def __init__(
        self,
        db: BaseCheckpointSaver | WrapsSaver | File,
        *,
        encryption_key: EncryptionKey | None = None,
    ) -> None:
        db = unwrapped(db)
        self._file: str | None = None
        self._opened: BaseCheckpointSaver | None = None
        if isinstance(db, BaseCheckpointSaver):
            if encryption_key is not None:
                raise TypeError("Give encryption_key to the saver that is passed in.")
            self.saver = self._reading = db
        elif not isinstance(db, str | os.PathLike):
            raise TypeError(f"db is a saver, a path or a URL, not {type(db).__name__}.")
        else:
            # Stores connect on first use, so the one that can write stays unused until then.
            saver = partial(BaseCheckpointSaver, encryption_key=encryption_key)
            self.saver = self._reading = self._opened = saver(store := open_store(db))
            if self.saver.store.shared:
                self._reading = saver(open_store(db, read_only=True))
                if isinstance(store, SqliteStore):
                    self._file = os.path.abspath(os.path.expanduser(db))

    def close(self) -> None:
        """Close what this opened. A saver that was passed in stays open."""
        if self._opened is not None:
            self._reading.close()
            self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def threads(
        self,
        status: ThreadStatus | None = None,
        prefix: str = "",
        older_than: timedelta | None = None,
        limit: int | None = None,
        *,
        reason: FailureReason | None = None,
        since: Since | None = None,
        where: Where | None = None,
        search: str = "",
    ) -> list[ThreadSummary]:
        """List threads, most recently run first.

        Args:
            status: Only threads with this status.
            prefix: Only ids that start with this.
            older_than: Only threads that last ran longer ago than this.
            limit: The most to return; None for all.
            reason: Only threads that failed for this reason.
            since: Only threads that last ran at this time or later, or within this long. A date or
                a time without a zone is local.
            where: Only threads for which each of these keys had this value in the metadata of
                some run. Values are compared as text, so 7 matches "7".
            search: Only threads whose id, node or whole error, with its causes, has this text in
                any case.
        """
        _check_limit(limit)
        self._store()
        found = self._reading.list_threads(
            status=status,
            reason=reason,
            prefix=prefix,
            older_than=older_than,
            limit=limit,
            since=since,
            where=where,
            search=search,
        )
        return [ThreadSummary(*info, info.reason) for info in found]

    def branches(self, thread: str) -> list[BranchSummary]:
        """List a thread's named branches, the head's first, with what each really ran.

        Args:
            thread: The thread's id.
        """
        reader = self._resolve(thread).reader
        return [with_activity(reader, branch) for branch in log.branches(reader)]

    def shape(self, place: str) -> Shape:
        """The nodes and edges of the graph, or the subgraph, that wrote a checkpoint.

        Args:
            place: THREAD or THREAD@REF.
        """
        found = self._resolve(place)
        shape = found.reader.shape(found.point.checkpoint)
        keys = [shape["keys"]] if isinstance(shape["keys"], str) else shape["keys"]
        edges = tuple(ShapeEdge(*edge) for edge in shape["edges"])
        return Shape(shape["name"], tuple(shape["nodes"]), edges, tuple(keys))

    def log(
        self,
        thread: str,
        limit: int | None = 50,
        before: str | None = None,
        namespace: str | None = None,
    ) -> LogPage:
        """Return a page of the checkpoints of every branch, newest first.

        Args:
            thread: The thread's id, or a place inside one of its subgraphs.
            limit: The page's size; None for all.
            before: Start below this REF, such as the previous page's `next_before`.
            namespace: The checkpoint namespace of a subgraph to list.
        """
        _check_limit(limit)
        found = self._resolve(thread)
        reader, checkpoint = found.reader, found.point.checkpoint
        if namespace is None and checkpoint.namespace:
            namespace = checkpoint.namespace
        head = log.namespace_head(reader, namespace or "")
        stop = LAST_POSITION if before is None else tick_of(before)
        if stop is None:
            reference = str(before).removeprefix(f"{found.thread_id}@")
            stop = self._resolve(f"{found.thread_id}@{reference}").point.checkpoint.tick
        return log.log_page(reader, namespace or "", head, limit, stop)

    def show(self, place: str, *, fold: bool = False) -> CheckpointView:
        """Return a checkpoint's state, tasks, interrupts and error.

        Args:
            place: THREAD or THREAD@REF.
            fold: Replace each large value with a `Part`, which `browse` opens.
        """
        return Contents(self._resolve(place)).view(fold)

    def browse(
        self,
        place: str,
        path: str | Path = "",
        offset: int = 0,
        limit: int | None = None,
        *,
        section: Section = "state",
    ) -> Part:
        """Return one page of a value, decoding only that page.

        Args:
            place: THREAD or THREAD@REF.
            path: Where the value is, as in `items[3].price`; empty for the whole section.
            offset: The first child or character. If negative, it counts from the end.
            limit: The page's size. By default, 100 children or 20,000 characters.
            section: The part of the checkpoint that `path` starts from.
        """
        _check_limit(limit)
        found = self._resolve(place)
        root = Contents(found).section(section)
        steps, image = image_view.require(root, _steps(path, root), _address(found))
        return image_view.open_part(image, steps, section, offset, limit)

    def value(self, place: str, path: str | Path = "", *, section: Section = "state") -> Any:
        """The whole value at a path in the state, decoded as `show` does.

        Args:
            place: THREAD or THREAD@REF.
            path: Where the value is, as in `items[3].price`; empty for the whole state.
            section: The part of the checkpoint that `path` starts from, if not the state.
        """
        found = self._resolve(place)
        root = Contents(found).section(section)
        steps = _stored(found, _steps(path, root)) if section == "state" else _steps(path, root)
        return thaw(image_view.require(root, steps, _address(found))[1], None)

    def delta_writes(self, place: str) -> list[DeltaWrite]:
        """The writes, oldest first, to the keys that `show` lists as `delta_keys`.

        Args:
            place: THREAD or THREAD@REF.
        """
        found = self._resolve(place)
        keys = found.point.checkpoint.delta_keys or ()
        return [write.decoded(found.thread_id) for write in delta_writes.history(found, keys)]

    def diff(self, a: str, b: str, *, fold: bool = False, limit: int | None = None) -> Diff:
        """Compare two states and, for two branches or threads, find where they diverge.

        Args:
            a: The first place.
            b: The second place.
            fold: Replace each large value with a `Part`.
            limit: The most changes to return; None for all.
        """
        left, right = self._resolve(a), self._resolve(b)
        if left.thread_id == right.thread_id:
            right = right._replace(reader=left.reader)  # What they share is then decoded once.
        sides = [(p.point.checkpoint, Contents(p).section("state")) for p in (left, right)]
        old, new = delta_writes.comparable(*sides)
        keys = delta_writes.absent_keys(left.point.checkpoint, right.point.checkpoint)
        changes = tuple(diff_images(old, new, fold=fold, limit=limit))
        parting, writes = divergence(left, right, fold), delta_writes.apart(left, right, keys)
        return Diff(_address(left), _address(right), changes, parting, keys, *writes)

    def blame(
        self, place: str, key: str | Path | None = None, offset: int = 0, limit: int | None = None
    ) -> Blame:
        """Find the step and the node that last changed each value.

        Args:
            place: THREAD or THREAD@REF.
            key: A key or a path, to list with its children; None for every key of the state.
            offset: The first line. If negative, it counts from the end.
            limit: The most lines to return; None for all.
        """
        _check_limit(limit)
        found = self._resolve(place)
        found.reader.values.fetch([found.point.checkpoint.state])
        path = _steps(key or "", found.reader.manifest(found.point.checkpoint))
        if len(path) == 1 and path[0] in (found.point.checkpoint.delta_keys or ()):
            return blame.blame_writes(found, str(path[0]), offset, limit)
        return blame.blame(found, _stored(found, path), offset, limit)

    def bisect(self, place: str, bad: Callable[[Any], object]) -> Bisection:
        """Find the first checkpoint with a bad state, among those that lead to a place.

        Args:
            place: THREAD or THREAD@REF.
            bad: Takes a state as a dict, with objects of the classes that are loaded, and returns
                whether it is bad. It must not edit the values. A state in which it misses a key or
                an index counts as good.
        """
        return bisect.bisect(self._resolve(place), bad, self._classes(), self._computed_state)

    def held_writes(self, place: str) -> list[StoreAccess]:
        """The writes that a branch has kept from the long-term store: the last of each item.

        Args:
            place: THREAD@BRANCH, or a thread for the branch that is checked out.
        """
        reader, name = (found := self._resolve(place)).reader, found.branch
        return [
            store_access(write.node, write.accessed, write.image, partial(_part_of, write.image))
            for write in held_writes(reader, reader.root, name or reader.root.checked_out)
        ]

    def export(
        self,
        thread: str,
        file: File,
        redact: Iterable[str] = (),
        *,
        encrypt: bool | EncryptionKey = False,
    ) -> Bundle:
        """Write a thread, with all its branches, to one file.

        Args:
            thread: The thread's id.
            file: The path to write.
            redact: Keys whose values are removed wherever they occur.
            encrypt: True encrypts the file with the database's key. Or give it a key of its own.
        """
        from forkpoint.timeline.export import export_file

        names = [redact] if isinstance(redact, str) else list(dict.fromkeys(redact))
        if not isinstance(encrypt, bool):
            keys = Keys.parse(encrypt or "")
        elif (keys := keys_of(self.saver.store) if encrypt else None) is None and encrypt:
            raise EncryptionKeyError(
                "There is no key to encrypt the export with. Pass encrypt=KEY, or set "
                "FORKPOINT_KEY for the commands."
            )
        return export_file.export(self._store(), self._resolve(thread).thread_id, file, names, keys)

    def import_file(
        self, file: File, thread: str | None = None, *, encryption_key: EncryptionKey | None = None
    ) -> Bundle:
        """Add an exported thread to the database. It never overwrites a thread.

        Args:
            file: A file that `export` wrote.
            thread: A new id for the thread. By default, it keeps its own.
            encryption_key: For a file that is encrypted with another key than the database.
        """
        from forkpoint.timeline.export import export_file

        thread_id = None if thread is None else thread_key(thread)
        return export_file.import_file(self.saver, file, thread_id, Keys.parse(encryption_key))

    def _classes(self) -> Classes:
        return Classes()

    def _computed_state(self, reader: ThreadReader, checkpoint: Checkpoint) -> dict[str, Image]:
        return {}

    def _store(self) -> ThreadStore:
        """The store to read from. Raises for a missing file, which would look empty."""
        if self._file is not None and not os.path.exists(self._file):
            folder, name = os.path.split(self._file)
            near = suggestion(name, os.listdir(folder) if os.path.isdir(folder) else ())
            raise StorageError(f"There is no database at {self._file}.{near}")
        return self._reading.store

    def _resolve(self, place: object) -> Place:
        return resolve(self._store(), place if isinstance(place, str) else thread_key(place))


def _part_of(image: Image, *path: str) -> Any:
    return image_view.decode(image_view.descend(image, path), path, fold=False)


def _address(place: Place) -> str:
    return address(place.thread_id, place.point.checkpoint)


def _stored(place: Place, path: Path) -> Path:
    if path and path[0] in (place.point.checkpoint.delta_keys or ()):
        raise UnknownPlaceError(
            f"{delta_writes.why_absent([str(path[0])])} show and blame list the writes."
        )
    return path


def _steps(path: str | Path, root: Any) -> Path:
    """Parse a path. Text that is a key of `root` is taken literally, even with dots in it."""
    if not isinstance(path, str):
        return tuple(path)
    if type(root) is dict and path in root:
        return (path,)
    return parse_path(path) if path else ()


def _check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise ValueError(f"limit must be at least 1, not {limit}.")
