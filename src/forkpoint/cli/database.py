"""The database that a command works on."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from forkpoint.cli import terminal, text
from forkpoint.cli.errors import UserError, as_user_error

if TYPE_CHECKING:
    from forkpoint.checkpoint.base import BaseCheckpointSaver, ThreadInfo
    from forkpoint.timeline import Timeline

VARIABLE = "FORKPOINT_DB"
KEY_VARIABLE = "FORKPOINT_KEY"
DEFAULT = "forkpoint.db"

_THREADS_TO_SUGGEST_FROM = 2000
_SUFFIXES = (".db", ".sqlite", ".sqlite3")


class Database(NamedTuple):
    location: str
    """It may hold a password. Print `name` instead."""
    source: Literal["option", "variable", "default"]

    @classmethod
    def choose(cls, option: str | None) -> Database:
        if option is not None:
            return cls(option, "option")
        if location := os.environ.get(VARIABLE):
            return cls(location, "variable")
        return cls(DEFAULT, "default")

    @property
    def key(self) -> str | None:
        """The encryption key. It has no flag, since other users can read a command's arguments."""
        return os.environ.get(KEY_VARIABLE)

    @property
    def is_file(self) -> bool:
        from forkpoint.storage.backends.open_store import open_store
        from forkpoint.storage.backends.sqlite.store import SqliteStore

        store = open_store(self.location, read_only=True)  # A store connects on first use.
        store.close()
        return isinstance(store, SqliteStore)

    @property
    def name(self) -> str:
        if self.is_file:
            return self.location
        from forkpoint.storage.backends.postgres.conninfo import Address

        return Address.parse(self.location).name

    def open(self, access: Literal["read", "change", "create"]) -> BaseCheckpointSaver:
        """A saver, to use in a `with`. Only "create" accepts a file that does not exist."""
        from forkpoint.checkpoint.base import BaseCheckpointSaver
        from forkpoint.storage.backends.open_store import open_store

        if self.location == ":memory:":
            raise UserError("A database in memory would keep nothing. Give --db a file's path.")
        if os.path.isdir(path := os.path.expanduser(self.location)):
            raise UserError(f"{self.location} is a folder. Give --db the path of a database file.")
        if access != "create" and self.is_file and not os.path.exists(path):
            raise UserError(f"There is no database at {self.location}.{_other_files(path)}")
        store = open_store(self.location, read_only=access == "read")
        return BaseCheckpointSaver(store, encryption_key=self.key)

    @contextmanager
    def timeline(self, access: Literal["read", "change", "create"]) -> Iterator[Timeline]:
        """The debugger on this database. What it refuses becomes a UserError."""
        from forkpoint.errors import UnknownThreadError
        from forkpoint.timeline import Timeline

        with self.open(access) as saver, Timeline(saver) as timeline:
            try:
                yield timeline
            except UnknownThreadError as error:
                cause = str(error).replace(" in this database.", f" in {self.name}.")
                listing = (
                    "" if cause.endswith("?") else f" List them with: {self.command('threads')}"
                )
                raise UserError(cause + listing) from error
            except ValueError as error:
                raise UserError(str(error)) from error
            except OSError as error:
                cause = f"{error.filename}: {error.strerror}." if error.filename else str(error)
                raise UserError(cause) from error

    def command(self, *arguments: str) -> str:
        """A command to paste, for this same database."""
        if self.source != "option":
            return terminal.command(*arguments)
        return terminal.command(*arguments, "--db", self.location if self.is_file else "URL")

    def require_thread(
        self, saver: BaseCheckpointSaver, thread_id: str, advice: str = ""
    ) -> ThreadInfo:
        if info := find_thread(saver, thread_id):
            return info
        from forkpoint.timeline.places import suggestion

        saver.store.refuse_unimported(thread_id)
        recent = saver.list_threads(limit=_THREADS_TO_SUGGEST_FROM)
        near = suggestion(thread_id, (info.thread_id for info in recent))
        hint = f"{near} {advice}".strip() or f"List them with: {self.command('threads')}"
        raise UserError(f"There is no thread {thread_id!r} in {self.name}. {hint}")


def _other_files(path: str) -> str:
    """Advice for a file that is missing: a typo, another name, or another folder."""
    from forkpoint.timeline.places import suggestion

    folder = Path(path).parent
    beside = sorted(str(file) for suffix in _SUFFIXES for file in folder.glob(f"*{suffix}"))
    if near := suggestion(path, beside):
        return near
    above = (os.path.join(parent, path) for parent in Path.cwd().parents)
    if found := beside or [os.path.relpath(file) for file in above if os.path.isfile(file)]:
        return f" Found {text.names(found)}. Name one with --db or {VARIABLE}."
    return (
        f" Give --db or {VARIABLE} the path of your SqliteSaver, or a PostgreSQL URL. "
        "A MemorySaver leaves nothing to read."
    )


@contextmanager
def maybe_a_reference(timeline: Timeline, place: str, word: str | None) -> Iterator[None]:
    """Explain a refusal of `THREAD 3` or `THREAD fix`, where THREAD@3 or THREAD@fix was meant."""
    try:
        yield
    except ValueError as error:
        meant = f"{place.partition('@')[0]}@{word}"
        if not (word and _is_place(timeline, place) and _is_place(timeline, meant)):
            raise
        raise UserError(f"{error} For that checkpoint, write {meant}") from error


def _is_place(timeline: Timeline, place: str) -> bool:
    try:
        timeline.shape(place)
    except ValueError:
        return False
    return True


def find_thread(saver: BaseCheckpointSaver, thread_id: str) -> ThreadInfo | None:
    from forkpoint.storage.retention import describe
    from forkpoint.storage.saver import thread_key

    with as_user_error():
        key = thread_key(thread_id)
    row = saver.store.thread(key)
    return describe(row) if row and row.root is not None else None
