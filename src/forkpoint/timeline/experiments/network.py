"""Stops the connections that a node opens by itself during an experiment.

It sees what goes through Python's `socket` module. A connection that is already open, a C
library's own sockets and another process are out of its reach.
"""

from __future__ import annotations

import socket
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from forkpoint.active_task import active_task
from forkpoint.engine.calls.recorded_calls import in_live_call
from forkpoint.errors import BlockedConnectionError

_EVENTS = frozenset({"socket.connect", "socket.sendto", "socket.sendmsg"})

_guard: ContextVar[NetworkGuard | None] = ContextVar("forkpoint_network_guard", default=None)
_active: list[NetworkGuard] = []


class NetworkGuard:
    def __init__(self, allowed: Collection[str], older: Collection[threading.Thread]) -> None:
        """Each of `allowed` is a host, a host:port, or the path of a Unix socket.

        A thread that a node starts has none of its context variables, so every thread counts as
        a node's but those that are `older` than the experiment.
        """
        self._allowed, self.older = allowed, older
        self.blocked: str | None = None
        """The first address that was refused. It is kept because a node may catch the error."""
        self.node: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        _install()
        token = _guard.set(self)
        _active.append(self)
        try:
            yield
        finally:
            _guard.reset(token)
            _active.remove(self)

    def check(self, connection: socket.socket, address: Any) -> None:
        host, port = address[:2] if isinstance(address, tuple) else (str(address), None)
        if any(_names(entry, str(host), port) for entry in self._allowed):
            return
        where = str(host) if port is None else f"{host}:{port}"
        if self.blocked is None:
            self.blocked, self.node = where, _current_node()
        connection.close()  # Callers clean up only after an OSError, and would retry on one.
        raise BlockedConnectionError(
            f"A node's own connection to {where} was stopped. If it is harmless, give its host "
            "in allow_hosts= (--allow-host)."
        )


def _names(entry: str, host: str, port: int | None) -> bool:
    if entry == host:
        return True
    name, colon, number = entry.rpartition(":")
    has_port = colon and number.isdecimal() and (":" not in name or name.startswith("["))
    if port is None or (has_port and int(number) != port):
        return False
    name = (name if has_port else entry).strip("[]")
    with suppress(OSError, UnicodeError):
        return name == host or host in {found[4][0] for found in socket.getaddrinfo(name, port)}
    return False


def _current_node() -> str | None:
    if (task := active_task.get()) is not None:
        return str(task.name)
    runnables = sys.modules.get("langchain_core.runnables.config")
    config = (runnables and runnables.var_child_runnable_config.get()) or {}
    name: str | None = config.get("metadata", {}).get("langgraph_node")
    return name


@cache
def _install() -> None:
    """Python cannot remove an audit hook. Outside an experiment, this one does nothing."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or arguments[1] is None or in_live_call():
        return
    thread = threading.current_thread()
    others = (guard for guard in _active[::-1] if thread not in guard.older)
    if guard := _guard.get() or next(others, None):
        guard.check(*arguments)
