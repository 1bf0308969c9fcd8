"""The ASGI application: pages, API and static files behind the guard."""

from __future__ import annotations

import asyncio
import mimetypes
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from forkpoint.errors import ForkpointError, UnknownInterruptError
from forkpoint.graph.compiled import CompiledStateGraph
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.web import api_read, api_write, pages
from forkpoint.web.context import QueueStatus, Runs, ServerContext
from forkpoint.web.responses import RequestError, document, status_of
from forkpoint.web.schemas import Problem
from forkpoint.web.security import Access, Guard
from forkpoint.web.views import Reader

_EXPECTED = (RequestError, ForkpointError, UnknownInterruptError, ValueError, HTTPException)


def create_application(
    saver: BaseCheckpointSaver,
    app: CompiledStateGraph | None,
    access: Access,
    name: str,
    url: str | None,
) -> ASGIApp:
    site = ServerContext(Reader(saver, app), Runs(), QueueStatus(url), name)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(site.runs.drain)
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
    for module in (pages, api_read, api_write):
        application.include_router(module.router)
    # Some Windows registries call .js plain text, which a browser refuses to run.
    mimetypes.add_type("text/javascript", ".js")
    application.mount("/static", StaticFiles(packages=[("forkpoint.web", "static")]))
    for kind in (*_EXPECTED, RequestValidationError):
        application.add_exception_handler(kind, _explain)
    application.add_exception_handler(Exception, _apologise)
    # Around everything, so that even the response to a bug carries the guard's headers.
    return Guard(application, access, _refuse)


def _refuse(request: Request, status: int, message: str, field: str | None = None) -> Response:
    if request.scope["path"].startswith("/api/"):
        return document(Problem(message, field), status)
    # The guard refuses before the request has an app, so a stranger learns nothing of the site.
    site = request.app.state.site if "app" in request.scope else None
    return pages.render("problem.html", site, status, message=message)


def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"][1:])) or "body"
        return _refuse(request, 422, f"{field}: {first['msg']}.", field)
    if isinstance(error, HTTPException):
        message = "There is nothing at this address." if error.status_code == 404 else error.detail
        return _refuse(request, error.status_code, message)
    return _refuse(request, status_of(error), str(error), getattr(error, "field", None))


def _apologise(request: Request, error: Exception) -> Response:
    return _refuse(request, 500, f"{type(error).__name__}. The server's terminal has the details.")
