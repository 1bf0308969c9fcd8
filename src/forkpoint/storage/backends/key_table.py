"""The ids of the keys that a database's values may be under.

It turns a missing or wrong key into one error, before anything is written.
"""

from __future__ import annotations

from forkpoint.errors import EncryptionKeyError
from forkpoint.storage.backends.dialect import Dialect, Values
from forkpoint.storage.backends.encrypted_columns import COLUMNS
from forkpoint.storage.encryption import Keys, is_encrypted, missing_key

RECHECK_SECONDS = 2.0
"""How long a process trusts its copy of the table of keys. `rekey` waits longer than this."""

PLAIN = "plain"
"""The id of a row that admits values without encryption, until `rekey` has been through them."""

_ROWS = "SELECT id, proof FROM {schema}forkpoint_keys ORDER BY id"
_ADD = "INSERT INTO {schema}forkpoint_keys VALUES (:id, :proof) ON CONFLICT (id) DO NOTHING"
_KEEP_ONLY = "DELETE FROM {schema}forkpoint_keys WHERE id <> :id"


def check(dialect: Dialect, keys: Keys | None) -> list[str]:
    """Raise unless every key of the database was given, and return their ids."""
    rows = {row[0]: row[1] for row in dialect.select(_ROWS, {})}
    if lacking := [id for id in rows if id != PLAIN and not (keys and id in keys.ids)]:
        raise missing_key(dialect.name, lacking, keys)
    if keys is not None:
        if PLAIN in rows:  # Only a holder of the key can have admitted plain values.
            proof = rows[PLAIN] if is_encrypted(rows[PLAIN]) else keys.header
            keys.decrypt(proof, PLAIN.encode(), f"The table of keys in {dialect.name}")
        keys.accepts_plain = PLAIN in rows or not rows
    return list(rows)


def admit(dialect: Dialect, keys: Keys, known: list[str]) -> None:
    """Add the key that writes. A key that was set by mistake must not lock others out."""
    if keys.ids[0] in known:
        return
    if not known:
        try:
            refuse_plain_data(dialect)
        except EncryptionKeyError:
            if not check(dialect, keys):  # Another process may just have added a key, and written.
                raise
    add(dialect, keys, [keys.ids[0]])


def refuse_plain_data(dialect: Dialect) -> None:
    if any(
        dialect.select(f"SELECT 1 FROM {{schema}}{table} WHERE {name} IS NOT NULL LIMIT 1", {})
        for table, name, *_ in COLUMNS
        if dialect.has_table(table)
    ):
        raise EncryptionKeyError(
            f"{dialect.name} holds data that is not encrypted, and a key was given. Nothing was "
            "written. Leave the key out, or encrypt the database: "
            f"forkpoint rekey --db {dialect.argument}"
        )


def add(dialect: Dialect, keys: Keys, ids: list[str]) -> None:
    rows: list[Values] = [{"id": id, "proof": keys.encrypt(b"", id.encode())} for id in ids]
    dialect.change([(_ADD, row) for row in rows])
    check(dialect, keys)


def keep_only(dialect: Dialect, id: str) -> None:
    dialect.change([(_KEEP_ONLY, {"id": id})])
