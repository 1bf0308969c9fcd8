"""Structured logs: each record has an action and, inside a run, its thread, run and step."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

logger = logging.getLogger("forkpoint.workers")

current: ContextVar[Callable[[], dict[str, Any]]] = ContextVar("forkpoint_log_fields", default=dict)
"""Gives the fields of the run whose code is executing."""

_FIELDS = ("action", "thread_id", "run_id", "graph", "step", "node", "status", "traceback")


def event(level: int, action: str, message: str, **fields: Any) -> None:
    if logger.isEnabledFor(level):
        logger.log(level, "%s", message, extra={"action": action, **current.get()(), **fields})


class JsonFormatter(logging.Formatter):
    """Formats each log record as one line of JSON.

    What a node logs also gets its thread, run and step, so format records on the thread that logs
    them.

    Args:
        redact: Applied to every string, for example to remove passwords.
    """

    def __init__(self, redact: Callable[[str], str] = str) -> None:
        super().__init__()
        self._redact = redact

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **current.get()(),
            **{name: vars(record)[name] for name in _FIELDS if name in vars(record)},
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        shown = {
            name: value if isinstance(value, int) else self._redact(str(value))
            for name, value in fields.items()
            if value is not None
        }
        return json.dumps(shown)
