"""OpenTelemetry spans for runs and tasks. Import this only in a program that has loaded its API."""

from __future__ import annotations

from typing import Any

from opentelemetry import context, trace

from forkpoint.engine.application import RunOutcome
from forkpoint.engine.driver.effects import Program
from forkpoint.engine.frame import Frame, Scope
from forkpoint.errors import GraphBubbleUp


def has_provider() -> bool:
    """With no SDK, spans go nowhere, and a run is spared the work."""
    absent = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
    return not isinstance(trace.get_tracer_provider(), absent)


class SpanObserver:
    """A span's parent is given and not taken from the context, as programs hop between threads."""

    def __init__(self, span: trace.Span | None = None) -> None:
        self._context = trace.set_span_in_context(span) if span else None
        self._span = span or trace.INVALID_SPAN

    def start(
        self, name: str, given: Any, frame: Frame, scope: Scope | None
    ) -> Program[SpanObserver]:
        yield from ()
        thread_id, run_id = (
            frame.run.thread_id,
            frame.options.config["configurable"].get("__run_id"),
        )
        details: dict[str, Any] = {
            "thread_id": None if thread_id is None else str(thread_id),
            "run_id": run_id and str(run_id),
            "namespace": frame.nesting.namespace or None,
            "step": scope and frame.position.step + 1,
            "attempt": scope and scope.attempt,
        }
        named = {f"forkpoint.{key}": value for key, value in details.items() if value is not None}
        kind = "run" if scope is None else "route" if scope.is_routing else "task"
        tracer = trace.get_tracer("forkpoint")
        return SpanObserver(tracer.start_span(f"{kind} {name}", self._context, attributes=named))

    def activate(self) -> None:
        context.attach(trace.set_span_in_context(self._span))

    def end(self, output: Any, error: BaseException | None) -> Program[None]:
        yield from ()
        error = output.error if isinstance(output, RunOutcome) else error
        if isinstance(error, Exception) and not isinstance(error, GraphBubbleUp):
            self._span.record_exception(error)
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()
