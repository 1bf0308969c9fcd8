"""Results and refusals as HTTP responses."""

from __future__ import annotations

import json
from dataclasses import fields, is_dataclass
from typing import Any

from starlette.responses import Response

from forkpoint.errors import (
    StorageError,
    ThreadBusyError,
    UnknownCheckpointError,
    UnknownInterruptError,
    UnknownPlaceError,
    UnknownThreadError,
)
from forkpoint.timeline import to_json
from forkpoint.web.schemas import Problem

_STATUSES: tuple[tuple[tuple[type[Exception], ...], int], ...] = (
    ((UnknownThreadError, UnknownPlaceError, UnknownCheckpointError), 404),
    ((ThreadBusyError, UnknownInterruptError), 409),
    ((StorageError,), 503),
)


class RequestError(Exception):
    """A request that changed nothing."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field = status, field


def document(result: Any, status: int = 200) -> Response:
    # ASCII, since stored text may hold half of a surrogate pair, which UTF-8 cannot.
    body = json.dumps(result, default=_plain, separators=(",", ":"))
    return Response(body, status, media_type="application/json")


def _plain(value: Any) -> Any:
    """One level at a time, which leaves long lists to the encoder's C code."""
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return to_json(value)


def status_of(error: Exception) -> int:
    if isinstance(error, RequestError):
        return error.status
    return next((status for kinds, status in _STATUSES if isinstance(error, kinds)), 400)


def refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For the OpenAPI description."""
    return {status: {"model": Problem} for status in (400, 401, 404, 422, 503, *statuses)}
