"""Where a server is and how to log in. The password goes to libpq and nowhere else."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from forkpoint.errors import StorageError

# Without these, a server that vanishes from the network blocks a call for many minutes.
_DEFAULTS = {
    "fallback_application_name": "forkpoint",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
_NOT_FOR_LIBPQ = {"autocommit", "context", "cursor_factory", "prepare_threshold", "row_factory"}
_SECRETS = ("password", "sslpassword")


class Address:
    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._parameters = dict(parameters)
        self.name = "PostgreSQL database"
        if database := parameters.get("dbname"):
            self.name += f" {database!r}"
        if host := parameters.get("host"):
            self.name += f" on {host}:{parameters.get('port') or 5432}"

    @classmethod
    def parse(cls, text: str, overrides: Mapping[str, Any] | None = None) -> Address:
        parameters = None
        # libpq's complaints quote the text, so they are neither shown nor chained.
        with suppress(psycopg.Error, ValueError):
            parameters = conninfo_to_dict(text)
        if parameters is None or _spills_password(text, parameters):
            raise StorageError(
                "The PostgreSQL connection string is malformed. It is not shown, since it may "
                "hold a password. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, and "
                "percent-encode any of @ / % & and space inside those parts."
            )
        extra = {k: v for k, v in (overrides or {}).items() if k not in _NOT_FOR_LIBPQ}
        return cls({**parameters, **extra})

    @classmethod
    def of(cls, connection: psycopg.BaseConnection[Any]) -> Address:
        info = connection.info
        return cls({**info.get_parameters(), "password": info.password or None})

    def conninfo(self) -> str:
        """The connection string, which includes the password."""
        return make_conninfo(**self._parameters)

    def connect(self) -> psycopg.Connection[Any]:
        timeout = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", "10")}
        parameters = {**_DEFAULTS, **timeout, **self._parameters, "client_encoding": "UTF8"}
        return psycopg.connect(**parameters)

    def redact(self, text: str) -> str:
        for key in _SECRETS:
            if secret := self._parameters.get(key):
                text = text.replace(str(secret), "***")
        return text


def _spills_password(text: str, parameters: Mapping[str, Any]) -> bool:
    """Whether libpq took part of a password for the host, port or database, which errors show."""
    if "\0" in text or not re.fullmatch(r"[\d,]*", str(parameters.get("port", ""))):
        return True
    after_login = re.match(r"postgres(?:ql)?://(?:[^@/]*@)?([^?]*)", text)
    return after_login is not None and "@" in after_login[1]
