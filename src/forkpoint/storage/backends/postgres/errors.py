"""Sorts psycopg's errors into those worth retrying and those to explain."""

from __future__ import annotations

import re

import psycopg

from forkpoint.errors import DamagedRecordError, StorageError
from forkpoint.storage.backends import errors
from forkpoint.storage.backends.postgres.conninfo import Address

INSUFFICIENT_PRIVILEGE = "42501"
UNIQUE_VIOLATION = "23505"
READ_ONLY = "25006"
TIMED_OUT = ("55P03", "57014")

# Lost connections, a server going down or coming up, serialization failures and deadlocks.
_TRANSIENT = ("08", "57P01", "57P02", "57P03", "57P05", "40001", "40P01")
# libpq reports a failed login as text alone.
_BAD_LOGIN = re.compile(
    r"password|authentication failed|does not exist|no such (database|user)|pg_hba|"
    r"permission denied|not permitted to log in|invalid .*(value|option)|certificate"
)
_GONE = "has lost forkpoint's tables or functions. Restore them, or open a new saver."
_SLOW = (
    "cancelled a statement. Look for a transaction that holds a lock on the forkpoint_ tables, "
    "or raise statement_timeout and lock_timeout."
)
_ADVICE = {
    INSUFFICIENT_PRIVILEGE: (
        "denied this role access. As the tables' owner, GRANT it USAGE on their schema and "
        "SELECT, INSERT, UPDATE, DELETE on the forkpoint_ tables."
    ),
    READ_ONLY: "is read-only. Connect to the primary server, with a role that may write.",
    "53100": "cannot grow: the disk is full. Free some space, then run again.",
    "42P01": _GONE,
    "42883": _GONE,
    "3F000": _GONE,
    "22P05": "cannot hold some of this text. Use a database with the UTF8 encoding.",
    **dict.fromkeys(TIMED_OUT, _SLOW),
}


class ServerError(StorageError):
    """A refusal by the server, with its SQLSTATE."""

    code: str | None = None


def is_transient(error: psycopg.Error) -> bool:
    """Whether the same request could succeed if it were sent again."""
    if error.sqlstate is not None:
        return error.sqlstate.startswith(_TRANSIENT)
    return (
        isinstance(error, psycopg.OperationalError)
        and not _from_pool(error)
        and not _BAD_LOGIN.search(str(error))
    )


def diagnose(error: psycopg.Error, address: Address) -> StorageError:
    # Only the primary message: the details can quote stored values.
    text = address.redact(" ".join((error.diag.message_primary or str(error)).split()))
    code = error.sqlstate
    if code in ("XX001", "XX002"):
        return DamagedRecordError(f"{address.name} is corrupt. Restore it from a backup. ({text})")
    if code == UNIQUE_VIOLATION and error.diag.constraint_name == "forkpoint_address":
        return errors.written_twice()
    if _from_pool(error):
        advice = "got no connection from your pool. Check that it is open and can log in."
    elif is_transient(error):
        advice = "could not be reached. Check the address and that the server is up; run again."
    elif code is None and isinstance(error, psycopg.OperationalError):
        advice = "refused the connection. Check the user, the password and the database's name."
    else:
        advice = _ADVICE.get(code or "", f"failed with {type(error).__name__}.")
    failure = ServerError(f"{address.name} {advice} ({text})")
    failure.code = code
    return failure


def _from_pool(error: psycopg.Error) -> bool:
    return type(error).__module__.startswith("psycopg_pool")
