"""Whether and when a failed attempt is made again."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from forkpoint.types import RetryPolicy

# These mean a bug in the node or a lasting fault far more often than bad luck.
_LASTING = (
    ArithmeticError,
    ImportError,
    LookupError,
    NameError,
    OSError,
    ReferenceError,
    RuntimeError,
    StopAsyncIteration,
    StopIteration,
    SyntaxError,
    TypeError,
    ValueError,
)


def default_retry_on(error: Exception) -> bool:
    if isinstance(error, ConnectionError):
        return True
    for package, name in (("httpx", "HTTPStatusError"), ("requests", "HTTPError")):
        if isinstance(error, getattr(sys.modules.get(package), name, ())):
            response = getattr(error, "response", None)
            return response is None or 500 <= response.status_code < 600
    return not isinstance(error, _LASTING)


def retry_delay(policies: Sequence[RetryPolicy], error: Exception, attempts: int) -> float | None:
    """Seconds until the next attempt, by the first policy that covers `error`; None for never."""
    for policy in policies:
        if not _covers(policy, error):
            continue
        if attempts >= policy.max_attempts:
            return None
        growth = policy.backoff_factor ** min(attempts - 1, 100)
        delay = min(policy.max_interval, policy.initial_interval * growth)
        if policy.jitter:
            from random import SystemRandom  # Leaves the program's seeded generator alone.

            delay += SystemRandom().uniform(0, min(delay, 1))
        return delay
    return None


def _covers(policy: RetryPolicy, error: Exception) -> bool:
    rule = policy.retry_on
    if isinstance(rule, type):
        return isinstance(error, rule)
    return isinstance(error, tuple(rule)) if isinstance(rule, Sequence) else rule(error)
