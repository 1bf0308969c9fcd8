"""The HTML pages. They are frames, which the modules in static/ fill from the API."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from forkpoint.web.context import Context, ServerContext

router = APIRouter(include_in_schema=False)

_templates = Environment(
    loader=PackageLoader("forkpoint.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(
    template: str, site: ServerContext | None, status: int = 200, **fields: Any
) -> HTMLResponse:
    """Without `site`, the page tells nothing about the database."""
    html = _templates.get_template(template).render(site=site, status=status, **fields)
    return HTMLResponse(html.encode(errors="backslashreplace"), status)


@router.get("/")
def threads(site: Context) -> HTMLResponse:
    return render("threads.html", site)


@router.get("/thread")
def thread(site: Context, id: str) -> HTMLResponse:
    site.reader.statuses(id)  # An unknown thread gets an error page, and not an empty frame.
    return render("thread.html", site, thread=id)


@router.get("/compare")
def compare(site: Context, a: str = "", b: str = "") -> HTMLResponse:
    return render("compare.html", site, a=a, b=b)


@router.get("/api")
def api(site: Context, request: Request) -> HTMLResponse:
    return render("api.html", site, description=request.app.openapi())
