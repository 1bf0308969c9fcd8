"""OpenTelemetry spans for runs and tasks, in programs that use its API."""

from __future__ import annotations

import sys
from typing import Any

from forkpoint.errors import GraphBubbleUp


class Span:
    """Its parent is given and not taken from the context, because programs hop between threads."""

    def __init__(self, span: Any) -> None:
        self._span = span

    @classmethod
    def start(
        cls, name: str, attributes: dict[str, Any], parent: Span | None = None
    ) -> Span | None:
        # A program that has not imported the API has not configured anywhere for spans to go.
        api = sys.modules["opentelemetry.trace"]
        context = api.set_span_in_context(parent._span) if parent else None
        named = {
            f"forkpoint.{key}": value for key, value in attributes.items() if value is not None
        }
        span = api.get_tracer("forkpoint").start_span(name, context, attributes=named)
        # An unsampled span is kept, so that its children are left out with it. With no SDK, a
        # span has no valid context, and the run is spared the work.
        return cls(span) if span.is_recording() or span.get_span_context().is_valid else None

    def make_current(self) -> None:
        """Call this in a context that ends with the user's code, so there is nothing to undo."""
        api = sys.modules["opentelemetry.trace"]
        sys.modules["opentelemetry.context"].attach(api.set_span_in_context(self._span))

    def end(self, error: BaseException | None = None) -> None:
        if isinstance(error, Exception) and not isinstance(error, GraphBubbleUp):
            self._span.record_exception(error)
            self._span.set_status(sys.modules["opentelemetry.trace"].StatusCode.ERROR)
        self._span.end()


def is_in_use() -> bool:
    return "opentelemetry.trace" in sys.modules
