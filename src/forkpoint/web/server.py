"""The HTTP server, and its ASGI application: pages, API and static files behind the guard."""

from __future__ import annotations

import asyncio
import errno
import mimetypes
import os
import socket
import threading
import webbrowser
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlencode

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from forkpoint.applications import App
from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.engine.driver.shared_loop import SharedLoop
from forkpoint.errors import ForkpointError, UnknownInterruptError
from forkpoint.storage.encrypted_store import secrets_of
from forkpoint.storage.saver import WrapsSaver, unwrapped
from forkpoint.web import api_read, api_runs, api_write, pages
from forkpoint.web.actions import Actions
from forkpoint.web.context import DatabaseProbe, RunDefaults, ServerContext
from forkpoint.web.queue import QueueStatus
from forkpoint.web.schemas import Problem, RequestError, document, status_of
from forkpoint.web.security import LOCAL, Access, Guard
from forkpoint.web.views import Reader

USUAL_PORT = 8470
_EXPECTED = (RequestError, ForkpointError, UnknownInterruptError, ValueError, HTTPException)


class Server:
    """It listens from the start, so its link works before `run` is called.

    `name` is how the page calls the database. `url` lets it list the workers' queue. `loop` is
    where async runs go, if the app has opened resources on one.
    """

    def __init__(
        self,
        saver: BaseCheckpointSaver | WrapsSaver,
        app: App | None = None,
        access: Access | None = None,
        port: int | None = None,
        *,
        name: str = "",
        url: str | None = None,
        loop: SharedLoop | None = None,
        defaults: RunDefaults | None = None,
    ) -> None:
        self._access = access or Access()
        application = create_application(saver, app, self._access, name, url, loop, defaults)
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


def create_application(
    saver: BaseCheckpointSaver | WrapsSaver,
    app: App | None,
    access: Access,
    name: str,
    url: str | None,
    loop: SharedLoop | None,
    defaults: RunDefaults | None = None,
) -> ASGIApp:
    site = ServerContext(
        reader := Reader(saver, app),
        Actions(),
        QueueStatus(url, secrets_of(unwrapped(saver).store)),
        DatabaseProbe(reader.ping),
        name,
        defaults or RunDefaults(),
    )
    if loop is not None:
        site.reader._loop = loop

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(site.actions.drain)
        await asyncio.to_thread(site.queue.close)

    application = FastAPI(
        title="forkpoint",
        description="Read the threads of one database, and run them again from any checkpoint.",
        version="1",
        openapi_url="/api/openapi.json",
        docs_url=None,  # FastAPI's own pages load from a CDN.
        redoc_url=None,
        lifespan=lifespan,
        generate_unique_id_function=lambda route: route.name,
    )
    application.state.site = site
    for module in (pages, api_read, api_runs, api_write):
        application.include_router(module.router)
    # Some Windows registries call .js plain text, which a browser refuses to run.
    mimetypes.add_type("text/javascript", ".js")
    application.mount("/static", StaticFiles(packages=[("forkpoint.web", "static")]))
    for kind in (*_EXPECTED, RequestValidationError):
        application.add_exception_handler(kind, _expected_error)
    application.add_exception_handler(Exception, _internal_error)
    # Around everything, so that even the response to a bug carries the guard's headers.
    return Guard(application, access, _refuse)


def _refuse(request: Request, status: int, message: str, field: str | None = None) -> Response:
    if request.scope["path"].startswith("/api/"):
        return document(Problem(message, field), status)
    # The guard refuses before the request has an app, so the page names no database.
    site = request.app.state.site if "app" in request.scope else None
    kept = [pair for pair in request.query_params.multi_items() if pair[0] != "token"]
    return pages.render("problem.html", site, status, message=message, kept=kept)


def _expected_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"][1:])) or "body"
        return _refuse(request, 422, f"{field}: {first['msg']}.", field)
    if isinstance(error, HTTPException):
        message = "There is nothing at this address." if error.status_code == 404 else error.detail
        return _refuse(request, error.status_code, message)
    return _refuse(request, status_of(error), str(error), getattr(error, "field", None))


def _internal_error(request: Request, error: Exception) -> Response:
    return _refuse(request, 500, f"{type(error).__name__}. The server's terminal has the details.")
