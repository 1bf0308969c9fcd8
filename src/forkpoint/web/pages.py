"""The HTML pages. Those of the debugger are empty frames, which a module in static/ fills."""

from __future__ import annotations

import re
from functools import cache
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from forkpoint.errors import UnknownThreadError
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


@cache
def _imports(module: str) -> frozenset[str]:
    """All that a module needs. Unless it is preloaded, each level costs a round of requests."""
    source = files("forkpoint.web").joinpath("static", module).read_text("utf-8")
    direct = re.findall(r'(?:^import|from) "\./([\w./]+)";$', source, re.MULTILINE)
    return frozenset(direct).union(*map(_imports, direct))


def _view(name: str, title: str, site: ServerContext, status: int = 200) -> HTMLResponse:
    imports = sorted(_imports(f"{name}.js"))
    return render("view.html", site, status, view=name, title=title, imports=imports)


@router.get("/")
def threads(site: Context) -> HTMLResponse:
    return _view("threads", "Threads", site)


@router.get("/thread")
def thread(site: Context, id: str) -> HTMLResponse:
    try:
        site.reader.statuses(id)
    except UnknownThreadError:  # The view says so, and waits for the thread to appear.
        return _view("thread", id, site, 404)
    return _view("thread", id, site)


@router.get("/compare")
def compare(site: Context, a: str = "", b: str = "") -> HTMLResponse:
    return _view("compare", "Compare", site)


@router.get("/backtest")
def backtest(site: Context) -> HTMLResponse:
    return _view("backtest", "Backtest", site)


@router.get("/api")
def api(site: Context, request: Request) -> HTMLResponse:
    return render("api.html", site, description=request.app.openapi())
