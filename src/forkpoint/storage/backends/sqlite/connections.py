"""The connections of a SQLite store: its own to a file, or a single one that it is given."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar
from weakref import WeakValueDictionary

from forkpoint.errors import StorageError
from forkpoint.storage.at_fork import ForkAware
from forkpoint.storage.backends import errors
from forkpoint.storage.backends.sqlite import files
from forkpoint.storage.backends.sqlite.errors import FAILURES, diagnose, primary_code

T = TypeVar("T")
Work = Callable[[sqlite3.Cursor], T]

PAGE_SIZE = 1024  # A step touches four to six pages, and all of each is written and flushed.
LOG_LIMIT = 2**20  # Bytes. A small log is soon reused, and overwriting flushes faster than growing.


def transact(cursor: sqlite3.Cursor, begin: str, work: Work[T]) -> T:
    began = False
    try:
        cursor.execute(begin)
        began = True
        result = work(cursor)
        cursor.execute("COMMIT")
    except BaseException as error:
        # If SQLite refused to begin, an open transaction is the user's.
        if cursor.connection.in_transaction and (began or not isinstance(error, sqlite3.Error)):
            cursor.execute("ROLLBACK")
        raise
    return result


def describe(path: str | None) -> str:
    return f"SQLite database {path or ':memory:'!r}"


class Handle(ABC):
    """Runs work on a cursor that returns tuples, and raises only StorageError."""

    path: str | None
    name: str

    @abstractmethod
    def read(self, work: Work[T]) -> T:
        """Run `work` on one snapshot."""

    @abstractmethod
    def write(self, work: Work[T]) -> T:
        """Run `work` in one durable transaction."""

    @abstractmethod
    def erase(self, work: Work[T]) -> T:
        """Like `write`, and overwrite the bytes that it deletes."""

    @abstractmethod
    def vacuum(self) -> None:
        """Rewrite the whole file."""

    @abstractmethod
    def empty_log(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def exists(self) -> bool:
        return True


class FileHandle(Handle, ForkAware):
    """A writing and a reading connection, so that reads never queue behind a commit.

    Both open on first use, and again after an error or a fork.
    """

    path: str

    def __init__(self, path: str, *, read_only: bool, busy_timeout: float) -> None:
        self.path = os.path.realpath(path)
        self.name = describe(self.path)
        self._log = f"{self.path}-wal"
        self._read_only = read_only
        self._busy_timeout = busy_timeout
        self._write_lock = threading.Lock()  # Taken first by whoever needs both.
        self._read_lock = threading.Lock()
        self._writer: sqlite3.Cursor | None = None
        self._reader: sqlite3.Cursor | None = None
        self._closed = False
        self._followed: int | None = None
        self.watch_forks()

    def follow_file(self) -> tuple[int, bool]:
        """The inode at the path or 0, and whether it changed. A connection keeps to its file."""
        inode = 0
        with suppress(OSError):
            inode = os.stat(self.path).st_ino
        if inode == self._followed:
            return inode, False
        with self._write_lock, self._read_lock:
            self._close_reader()
            self._close_writer()
            self._followed = inode
        return inode, True

    def exists(self) -> bool:
        try:
            os.stat(self.path)
        except OSError as error:
            # Any other failure is not "no threads yet", and opening the file will explain it.
            return not isinstance(error, FileNotFoundError)
        return True

    def read(self, work: Work[T]) -> T:
        with self._read_lock:
            try:
                if self._reader is None and files.is_visitor(self.path):
                    return self._visit(work)
                return transact(self._reader or self._open_reader(), "BEGIN", work)
            except FAILURES as error:
                self._close_reader()
                raise diagnose(error, self.name, self.path) from error

    def write(self, work: Work[T]) -> T:
        def logged(writer: sqlite3.Cursor) -> T:
            if self._log_size() > LOG_LIMIT:
                self._checkpoint(writer)
            return transact(writer, "BEGIN IMMEDIATE", work)

        return self._on_writer(logged)

    def erase(self, work: Work[T]) -> T:
        result = self.write(work)
        with suppress(StorageError):  # The deletion stands; a later checkpoint finishes this.
            self.empty_log()
        return result

    def vacuum(self) -> None:
        self._on_writer(lambda writer: writer.execute("VACUUM"))

    def empty_log(self) -> None:
        self._on_writer(self._empty_log)

    def close(self) -> None:
        with self._write_lock, self._read_lock:
            self._closed = True
            self._close_reader()
            self._close_writer()

    def before_fork(self) -> None:
        # SQLite tracks file locks per process. A child that inherited an open connection would
        # believe that it holds them, even on a new connection, and could lose its commits.
        self._write_lock.acquire()
        self._read_lock.acquire()
        self._close_reader()
        self._close_writer()

    def after_fork_in_parent(self) -> None:
        self._read_lock.release()
        self._write_lock.release()

    def after_fork_in_child(self) -> None:
        self.after_fork_in_parent()

    def _visit(self, work: Work[T]) -> T:
        """Read a file that is at rest without locks or a log, and again if it changed meanwhile."""
        while (before := files.resting_state(self.path)) is not None:
            cursor = self._connect("ro&immutable=1", lambda _: None)
            try:
                result = work(cursor)
                if files.resting_state(self.path) == before:
                    return result
            except FAILURES:
                if files.resting_state(self.path) == before:
                    raise
            finally:
                _disconnect(cursor)
        return transact(self._open_reader(), "BEGIN", work)

    def _on_writer(self, work: Work[T]) -> T:
        with self._write_lock:
            try:
                if self._writer is None:
                    # Connections share what they learn, such as that the files were read-only.
                    with self._read_lock:
                        self._close_reader()
                return work(self._writer or self._open_writer())
            except BaseException as error:
                # A connection remembers that its file was read-only, and an interrupt can leave
                # a statement unfinished, so the next call starts afresh.
                with self._read_lock:
                    self._close_reader()
                self._close_writer()
                if isinstance(error, FAILURES):
                    raise diagnose(error, self.name, self.path) from error
                raise

    def _log_size(self) -> int:
        try:
            return os.stat(self._log).st_size
        except OSError as error:
            # SQLite would carry on, into a file that nobody can ever open again.
            raise sqlite3.OperationalError(
                "its -wal file was deleted or moved while in use. Put the database's files back, "
                "or open a new saver."
            ) from error

    def _checkpoint(self, writer: sqlite3.Cursor) -> None:
        """Copy the log into the database while no connection, in any process, can commit.

        SQLite's automatic checkpoints run beside other writers, which its WAL-reset bug needs.
        """
        with self._read_lock:
            reader = self._reader or self._open_reader()
            copy = "PRAGMA wal_checkpoint(PASSIVE)"
            transact(writer, "BEGIN IMMEDIATE", lambda _: reader.execute(copy).fetchall())

    def _empty_log(self, writer: sqlite3.Cursor) -> None:
        # The first write after a checkpoint cuts the log to its limit. A TRUNCATE checkpoint
        # would instead wait for readers, and run beside a writer if that wait ran out.
        self._checkpoint(writer)
        writer.execute("PRAGMA journal_size_limit = 0").fetchall()
        try:
            transact(writer, "BEGIN IMMEDIATE", _rewrite_header)
        finally:
            writer.execute(f"PRAGMA journal_size_limit = {LOG_LIMIT}").fetchall()

    def _connect(self, mode: str, prepare: Work[object]) -> sqlite3.Cursor:
        if self._closed:
            raise errors.closed()
        cursor = sqlite3.connect(
            files.uri(self.path, f"mode={mode}"),
            uri=True,
            timeout=self._busy_timeout,
            isolation_level=None,
            check_same_thread=False,
        ).cursor()
        try:
            cursor.execute("PRAGMA synchronous = FULL")
            prepare(cursor)
        except BaseException:
            _disconnect(cursor)
            raise
        return cursor

    def _open_reader(self) -> sqlite3.Cursor:
        self._reader = self._connect("ro" if self._read_only else "rw", _touch)
        return self._reader

    def _open_writer(self) -> sqlite3.Cursor:
        self._writer = self._connect("rwc", self._prepare_writer)
        return self._writer

    def _prepare_writer(self, cursor: sqlite3.Cursor) -> None:
        cursor.execute(f"PRAGMA page_size = {PAGE_SIZE}")
        if not _enter_wal(cursor, self._busy_timeout):
            raise StorageError(
                f"{self.name} is on a file system without write-ahead logging. "
                "Move it to a local disk."
            )
        for setting in ("wal_autocheckpoint = 0", f"journal_size_limit = {LOG_LIMIT}"):
            cursor.execute(f"PRAGMA {setting}").fetchall()
        cursor.execute("PRAGMA secure_delete = ON").fetchall()
        _touch(cursor)

    def _close_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            _disconnect(reader)

    def _close_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            _disconnect(writer)


def _disconnect(cursor: sqlite3.Cursor) -> None:
    try:
        cursor.close()  # An unfinished statement would keep the connection and its locks alive.
    finally:
        cursor.connection.close()


def _touch(cursor: sqlite3.Cursor) -> None:
    """Read something: only then does a connection open the log."""
    cursor.execute("PRAGMA schema_version").fetchall()


def _rewrite_header(cursor: sqlite3.Cursor) -> None:
    [(value,)] = cursor.execute("PRAGMA user_version").fetchall()
    cursor.execute(f"PRAGMA user_version = {value:d}")


def _enter_wal(cursor: sqlite3.Cursor, patience: float) -> bool:
    deadline = time.monotonic() + patience
    while True:
        try:
            return cursor.execute("PRAGMA journal_mode = WAL").fetchall()[0][0] in ("wal", b"wal")
        except sqlite3.OperationalError as error:
            # When two processes switch at once, one fails without waiting for the busy timeout.
            if primary_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)


class _Turns(ForkAware):
    """The lock of one connection, shared by every store that was given that connection."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.watch_forks()

    def before_fork(self) -> None:
        self.lock.acquire()

    def after_fork_in_parent(self) -> None:
        self.lock.release()

    def after_fork_in_child(self) -> None:
        self.lock.release()


_turns: WeakValueDictionary[int, _Turns] = WeakValueDictionary()


class ConnectionHandle(Handle):
    """One connection for everything: the user's, or the store's own to ":memory:"."""

    def __init__(
        self, connection: sqlite3.Connection, path: str | None, *, owned: bool, busy_timeout: float
    ) -> None:
        self.path = path
        self.name = describe(path)
        self._connection = connection
        self._owned = owned
        self._busy_timeout = busy_timeout
        self._turns = _turns.setdefault(id(connection), _Turns())
        self._logged = path is None

    def read(self, work: Work[T]) -> T:
        def on_snapshot(cursor: sqlite3.Cursor) -> T:
            if self._connection.in_transaction:
                return work(cursor)
            return transact(cursor, "BEGIN", work)

        return self._run(on_snapshot)

    def write(self, work: Work[T]) -> T:
        return self._run(lambda cursor: transact(self._idle(cursor), "BEGIN IMMEDIATE", work))

    def erase(self, work: Work[T]) -> T:
        def overwriting(cursor: sqlite3.Cursor) -> T:
            [(before,)] = self._idle(cursor).execute("PRAGMA secure_delete").fetchall()
            restore = f"PRAGMA secure_delete = {('OFF', 'ON', 'FAST')[before]}"
            try:
                cursor.execute("PRAGMA secure_delete = ON").fetchall()
                return transact(cursor, "BEGIN IMMEDIATE", work)
            finally:
                cursor.execute(restore).fetchall()

        return self._run(overwriting)

    def vacuum(self) -> None:
        self._run(lambda cursor: self._idle(cursor).execute("VACUUM"))

    def empty_log(self) -> None:
        self._run(lambda cursor: cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall())

    def close(self) -> None:
        if self._owned:
            with self._turns.lock:
                self._connection.close()

    def _run(self, work: Work[T]) -> T:
        with self._turns.lock:
            try:
                cursor = self._connection.cursor()
                cursor.row_factory = None
                try:
                    return work(cursor)
                finally:
                    cursor.close()  # An interrupt can leave a statement unfinished.
            except FAILURES as error:
                raise diagnose(error, self.name, self.path) from error

    def _idle(self, cursor: sqlite3.Cursor) -> sqlite3.Cursor:
        if self._connection.in_transaction:
            raise StorageError(
                f"Your connection to {self.name} has a transaction open, and a checkpoint must "
                "commit by itself. Call commit() or rollback() first, or give the saver "
                "a connection of its own with SqliteSaver.from_conn_string()."
            )
        if not self._logged:
            # The journal mode belongs to the file. Only SQLite's default is taken as no choice.
            if cursor.execute("PRAGMA journal_mode").fetchall()[0][0] in ("delete", b"delete"):
                _enter_wal(cursor, self._busy_timeout)
            self._logged = True
        return cursor
