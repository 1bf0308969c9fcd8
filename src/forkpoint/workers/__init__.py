"""Run threads on many machines, and continue them after a crash without anyone asking.

A client needs the `postgres` extra, and a worker the `workers` extra.
"""

from forkpoint.workers.client import AsyncClient, Client
from forkpoint.workers.records import (
    Result,
    Run,
    RunFailedError,
    RunStatus,
    ServedGraph,
    Step,
    UnknownGraphError,
    UnknownRunError,
)

__all__ = [
    "AsyncClient",
    "Client",
    "Result",
    "Run",
    "RunFailedError",
    "RunStatus",
    "ServedGraph",
    "Step",
    "UnknownGraphError",
    "UnknownRunError",
]
