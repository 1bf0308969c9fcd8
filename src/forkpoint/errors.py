"""Every error and warning that forkpoint raises."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

from forkpoint.types import Interrupt
from forkpoint.warnings import LangGraphDeprecatedSinceV10, warn_deprecated

__all__ = [
    "AmbiguousCallError",
    "AppLoadError",
    "BlockedConnectionError",
    "DamagedRecordError",
    "EmptyChannelError",
    "EmptyInputError",
    "EncryptionKeyError",
    "ErrorCode",
    "ForkpointError",
    "ForkpointWarning",
    "FormatVersionError",
    "GraphBubbleUp",
    "GraphDrained",
    "GraphInterrupt",
    "GraphRecursionError",
    "InvalidUpdateError",
    "LeaseLostError",
    "MissingContextWarning",
    "MissingExtraError",
    "NodeCancelledError",
    "NodeError",
    "NodeInterrupt",
    "NodeTimeoutError",
    "ParentCommand",
    "StorageError",
    "StoredClassError",
    "TaskNotFound",
    "ThreadBusyError",
    "ThreadMayBeRunningError",
    "UnimportedItemsError",
    "UnimportedThreadError",
    "UnknownCheckpointError",
    "UnknownInterruptError",
    "UnknownNodeError",
    "UnknownPlaceError",
    "UnknownThreadError",
    "UnrecordedCallError",
    "UnstorableValueError",
    "create_error_message",
    "is_invalid_resume",
]


class ForkpointError(Exception):
    """The base of every error that forkpoint adds to LangGraph's."""


class MissingExtraError(ForkpointError, ImportError):
    """An optional package is needed and not installed."""

    @classmethod
    def of(cls, feature: str, extra: str) -> MissingExtraError:
        """Make the error, with the command that installs the extra.

        Args:
            feature: What the user tried to use.
            extra: The extra that provides it.
        """
        return cls(
            f"{feature} needs forkpoint's {extra!r} extra. "
            f"Install it with: pip install 'forkpoint[{extra}]'"
        )


class StorageError(ForkpointError):
    """The database refused or failed an operation. What was committed before is intact."""


class DamagedRecordError(StorageError):
    """Stored bytes are missing, fail their checksum or make no sense."""


class EncryptionKeyError(StorageError):
    """An encryption key is missing, malformed or not the database's. Nothing was written."""


class FormatVersionError(StorageError):
    """The database was written by a newer forkpoint, and was left untouched."""


class ThreadBusyError(ForkpointError):
    """Another writer held the thread for longer than the saver was willing to wait."""


class LeaseLostError(ThreadBusyError):
    """Another writer took the thread over, so this run stopped without writing."""


class ThreadMayBeRunningError(ThreadBusyError):
    """An unfinished thread's run holds no lease, so nobody can tell whether it has stopped."""


class UnknownThreadError(ForkpointError, ValueError):
    """No thread has this id."""


class UnimportedThreadError(ForkpointError):
    """The thread is only in LangGraph's tables, and has to be imported first."""


class UnimportedItemsError(ForkpointError):
    """A store's items are only in LangGraph's table, and have to be imported first."""


class UnknownCheckpointError(ForkpointError, ValueError):
    """The thread has no checkpoint with this id."""


class UnstorableValueError(ForkpointError, TypeError):
    """A value could not be read back exactly, so it was not written."""


class StoredClassError(ForkpointError, TypeError):
    """A stored object's class is unknown here, or no longer fits the stored fields."""


class ForkpointWarning(UserWarning):
    """Something was dropped or ignored, or finished work will run again."""


class MissingContextWarning(ForkpointWarning):
    """The original run had a context, and the debugger is about to run without all of it."""


class GraphRecursionError(RecursionError):
    """The run used up its `recursion_limit`."""


class InvalidUpdateError(Exception):
    """A write cannot be applied to the state."""


class UnknownNodeError(ForkpointError, InvalidUpdateError, ValueError):
    """A route, a goto or a stored task names a node that the graph does not have."""


class UnrecordedCallError(ForkpointError):
    """An offline replay came to a call that it has no recorded result for."""

    is_past_recording = False
    """True if the original run never got as far as a call of this kind and name here."""


class BlockedConnectionError(ForkpointError):
    """A node tried to open a network connection in a backtest or in a trial of `why`."""


class AmbiguousCallError(ForkpointError, RuntimeError):
    """A node ran again, and its @task or subgraph calls cannot be matched with the earlier ones."""


class UnknownPlaceError(ForkpointError, ValueError):
    """A thread has no such step, branch, node, checkpoint or key."""


class AppLoadError(ForkpointError, ValueError):
    """The graph, factory or langgraph.json that was named as the app cannot be loaded."""


class EmptyInputError(Exception):
    """There is neither an input nor a checkpoint to continue from."""


class EmptyChannelError(Exception):
    """Never raised: a key without a value is left out. It exists for `except` clauses."""


class TaskNotFound(Exception):
    """Never raised. It exists for `except` clauses."""


class ErrorCode(Enum):
    """LangGraph's codes for common mistakes, for programs that raise errors in its manner."""

    GRAPH_RECURSION_LIMIT = "GRAPH_RECURSION_LIMIT"
    INVALID_CHAT_HISTORY = "INVALID_CHAT_HISTORY"
    INVALID_CONCURRENT_GRAPH_UPDATE = "INVALID_CONCURRENT_GRAPH_UPDATE"
    INVALID_GRAPH_NODE_RETURN_VALUE = "INVALID_GRAPH_NODE_RETURN_VALUE"
    MULTIPLE_SUBGRAPHS = "MULTIPLE_SUBGRAPHS"


def create_error_message(*, message: str, error_code: ErrorCode) -> str:
    """Return `message` with a second line that names `error_code`."""
    return f"{message}\nError code: {error_code.value}"


class GraphBubbleUp(Exception):
    """Control flow, not a failure: it is never retried or handled. Let it pass."""


class GraphInterrupt(GraphBubbleUp):
    """Raised by `interrupt()` to pause the run.

    Args:
        interrupts: The `Interrupt` objects that wait for a resume value.
    """

    def __init__(self, interrupts: Sequence[Any] = ()) -> None:
        super().__init__(interrupts)


class NodeInterrupt(GraphInterrupt):
    """Deprecated: call `interrupt()`. Raising this pauses the run, and takes no resume value.

    Args:
        value: What the caller sees as `Interrupt.value`.
        id: The interrupt's id.
    """

    def __init__(self, value: Any, id: str | None = None) -> None:
        warn_deprecated(
            "NodeInterrupt is deprecated. Please use `forkpoint.types.interrupt` instead.",
            LangGraphDeprecatedSinceV10,
        )
        super().__init__([Interrupt(value) if id is None else Interrupt(value, id)])


class ParentCommand(GraphBubbleUp):
    """Carries a Command from a subgraph to the graph that it is meant for.

    Args:
        command: The `Command` to apply in that graph.
    """

    def __init__(self, command: Any) -> None:
        super().__init__(command)


class GraphDrained(GraphBubbleUp):
    """The run stopped between two steps because its RunControl asked it to.

    Args:
        reason: The reason given with the request to drain.
    """

    def __init__(self, reason: str = "shutdown") -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"The run was drained ({self.reason}). Continue it with invoke(None, config)."


@dataclass(frozen=True)
class NodeError:
    """What an error handler receives in a parameter with this annotation.

    Args:
        node: The name of the node that failed.
        error: The exception that it raised.
    """

    node: str
    error: BaseException


class _Picklable(Exception):
    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls __init__ with the message, which these signatures do not take.
        return Exception.__new__, (type(self), *self.args), vars(self)


class NodeTimeoutError(_Picklable):
    """An attempt of a node ran, or stayed idle, for longer than its TimeoutPolicy allows.

    Args:
        node: The name of the node.
        elapsed: Seconds since the attempt began.
        kind: Which of the two limits was passed.
        idle_timeout: The idle limit, in seconds.
        run_timeout: The limit on the whole attempt, in seconds.
    """

    def __init__(
        self,
        node: str,
        elapsed: float,
        *,
        kind: Literal["run", "idle"],
        idle_timeout: float | None = None,
        run_timeout: float | None = None,
    ) -> None:
        self.node, self.elapsed, self.kind = node, elapsed, kind
        self.idle_timeout, self.run_timeout = idle_timeout, run_timeout
        self.timeout = run_timeout if kind == "run" else idle_timeout
        super().__init__(
            f"Node {node!r} passed its {kind} timeout of {self.timeout} s, {elapsed:.3f} s after "
            "it began. Raise the timeout, or add a retry_policy."
        )


class NodeCancelledError(_Picklable):
    """A node raised CancelledError although nobody had cancelled the run.

    Args:
        node: The name of the node.
        message: Replaces the default message.
    """

    def __init__(self, node: str, message: str | None = None) -> None:
        self.node = node
        super().__init__(message or f"Node {node!r} was cancelled from within; the run was not.")


class UnknownInterruptError(_Picklable):
    """A resume value is for an interrupt that is not pending. Nothing was written.

    Args:
        message: The text of the error.
        reason: A short code for why the value was rejected.
        interrupt_ids: The ids that were rejected.
        pending_ids: The ids of the interrupts that are pending.
    """

    def __init__(
        self,
        message: str,
        *,
        reason: str,
        interrupt_ids: Sequence[str] = (),
        pending_ids: Sequence[str] = (),
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.interrupt_ids, self.pending_ids = tuple(interrupt_ids), tuple(pending_ids)


def is_invalid_resume(error: BaseException) -> bool:
    """Whether `error` rejects a resume value that does not fit its `response_schema`.

    Args:
        error: An exception raised by a run that was resumed.
    """
    return hasattr(error, "_refused_answer")
