"""Every column that holds user data, and what its encrypted values are bound to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from forkpoint.storage.encryption import Keys


class EncryptedColumn(NamedTuple):
    table: str
    name: str
    key: tuple[str, ...]
    """The table's primary key."""
    bound: tuple[str, ...]
    """SQL for the arguments of `context`. Only the last may hold a NUL."""
    is_text: bool = False

    def context(self, *bound: object) -> bytes:
        return "\0".join([self.table, self.name, *map(str, bound)]).encode(errors="surrogatepass")

    def encrypt(self, keys: Keys, value: Any, bound: Sequence[object]) -> Any:
        return (keys.encrypt_text if self.is_text else keys.encrypt)(value, self.context(*bound))

    def decrypt(self, keys: Keys, value: Any, bound: Sequence[object], what: str) -> Any:
        decrypt = keys.decrypt_text if self.is_text else keys.decrypt
        return decrypt(value, self.context(*bound), what)


_THREAD_ID = "(SELECT thread_id FROM {schema}forkpoint_threads WHERE id = thread)"

RECORD = EncryptedColumn(
    "forkpoint_records", "data", ("thread", "lane", "pos"), (_THREAD_ID, "lane", "pos")
)
ROOT = EncryptedColumn("forkpoint_threads", "root", ("id",), ("thread_id",))
THREAD_ERROR = EncryptedColumn("forkpoint_threads", "error", ("id",), ("thread_id",), is_text=True)

RUN_SUBMISSION = EncryptedColumn("forkpoint_runs", "submission", ("id",), ("id", "thread_id"))
RUN_RESULT = EncryptedColumn("forkpoint_runs", "result", ("id",), ("id",))
RUN_ERROR = EncryptedColumn("forkpoint_runs", "error", ("id",), ("id",), is_text=True)
RUN_TRACEBACK = EncryptedColumn("forkpoint_runs", "traceback", ("id",), ("id",), is_text=True)

ITEM = EncryptedColumn("forkpoint_items", "value", ("id",), ("namespace", "key"))
CACHE_ENTRY = EncryptedColumn("forkpoint_cache", "value", ("id",), ("id",))

COLUMNS = (
    CACHE_ENTRY,
    ITEM,
    RECORD,
    ROOT,
    THREAD_ERROR,
    RUN_SUBMISSION,
    RUN_RESULT,
    RUN_ERROR,
    RUN_TRACEBACK,
)
