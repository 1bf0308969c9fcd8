"""Run threads on many machines, and continue them after a crash without anyone asking.

A client needs the `postgres` extra, and a worker the `workers` extra.
"""

from forkpoint.workers.client import AsyncClient, Client
from forkpoint.workers.logs import JsonFormatter
from forkpoint.workers.retention import Retention
from forkpoint.workers.types import (
    Result,
    Run,
    RunFailedError,
    RunStatus,
    ServedGraph,
    StepUpdate,
    UnknownGraphError,
    UnknownRunError,
)
from forkpoint.workers.worker import Worker

Step = StepUpdate
"""Another name for `StepUpdate`."""

__all__ = [
    "AsyncClient",
    "Client",
    "JsonFormatter",
    "Result",
    "Retention",
    "Run",
    "RunFailedError",
    "RunStatus",
    "ServedGraph",
    "Step",
    "StepUpdate",
    "UnknownGraphError",
    "UnknownRunError",
    "Worker",
]
