"""What every request of one server shares."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from forkpoint.web.queued import Queue
from forkpoint.web.runs import Runs
from forkpoint.web.views import Reader


@dataclass(frozen=True)
class Site:
    reader: Reader
    runs: Runs
    queue: Queue
    database: str
    """Its name, without a password."""


async def _site(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


Here = Annotated[Site, Depends(_site)]
