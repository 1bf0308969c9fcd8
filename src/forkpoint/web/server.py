"""The listening socket, and the server on it."""

from __future__ import annotations

import errno
import os
import socket
import threading
import webbrowser
from urllib.parse import urlencode

import uvicorn

from forkpoint.graph.compiled import CompiledStateGraph
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.web.application import create_application
from forkpoint.web.security import LOCAL, Access

USUAL_PORT = 8470


class Server:
    """It listens from the start, so its link works before `run` is called.

    `name` is how the page calls the database. `url` lets it list the workers' queue.
    """

    def __init__(
        self,
        saver: BaseCheckpointSaver,
        app: CompiledStateGraph | None = None,
        access: Access | None = None,
        port: int | None = None,
        *,
        name: str = "",
        url: str | None = None,
    ) -> None:
        self._access = access or Access()
        application = create_application(saver, app, self._access, name, url)
        # No access log: the first visit has the token in its URL.
        config = uvicorn.Config(
            application, log_level="warning", access_log=False, ws="none", proxy_headers=False
        )
        self._uvicorn = uvicorn.Server(config)
        self._socket = _listen(self._access.address, port)
        self.port: int = self._socket.getsockname()[1]

    def link(self, thread: str | None = None) -> str:
        host = self._access.address
        host = {"": LOCAL, "0.0.0.0": LOCAL, "::": "::1"}.get(host, host)
        given = {"id": thread, "token": self._access.token}
        query = urlencode({key: value for key, value in given.items() if value is not None})
        page = "" if thread is None else "thread"
        host = f"[{host}]" if ":" in host else host
        return f"http://{host}:{self.port}/{page}?{query}".removesuffix("?")

    def open_browser(self, thread: str | None = None) -> None:
        # Some browsers' commands return only when the browser is closed.
        threading.Thread(target=webbrowser.open, args=[self.link(thread)], daemon=True).start()

    def run(self) -> None:
        """Serve until Ctrl-C or `stop`."""
        with self._socket:
            self._uvicorn.run([self._socket])

    def stop(self) -> None:
        self._uvicorn.should_exit = True


def _listen(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, USUAL_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listen(host, 0)
        cause = (
            os.strerror(error.errno) if error.errno and error.errno > 0 else "the name is unknown"
        )
        raise ValueError(
            f"Cannot listen on {host}, port {USUAL_PORT if port is None else port}: {cause}. "
            "Choose another --port or --host."
        ) from error
    # Connections inherit this. Without it, a small response waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
