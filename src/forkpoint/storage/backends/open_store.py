"""Opens the store that a path or a URL names."""

from __future__ import annotations

import os
import re

from forkpoint.storage.contract import ThreadStore

# Generous, so that a mistyped URL is reported as one and its password never names a file.
_POSTGRES = re.compile(
    r"\s*(postgres(ql)?(\+\w+)?:|(\w+\s*=\S*\s+)*(host|hostaddr|dbname|service|user|password)\s*=)",
    re.IGNORECASE,
)


def open_store(where: str | os.PathLike[str], *, read_only: bool = False) -> ThreadStore:
    """The store for a PostgreSQL URL or connection string, or else for a SQLite path."""
    text = os.fspath(where)
    if _POSTGRES.match(text):
        from forkpoint.storage.backends.postgres.store import PostgresStore

        return PostgresStore(text, read_only=read_only)
    from forkpoint.storage.backends.sqlite.store import SqliteStore

    return SqliteStore(text, read_only=read_only)
