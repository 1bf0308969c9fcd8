"""The values that programs pass to a graph and get back from it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    Literal,
    NamedTuple,
    Protocol,
    TypeAlias,
    TypeVar,
    cast,
)

from forkpoint.active_task import current_task
from forkpoint.warnings import (
    LangGraphDeprecatedSinceV10,
    LangGraphDeprecatedSinceV11,
    warn_deprecated,
)

if TYPE_CHECKING:
    from forkpoint.stream_parts import (
        CheckpointPayload,
        CheckpointStreamPart,
        CheckpointTask,
        CustomStreamPart,
        DebugPayload,
        DebugStreamPart,
        MessagesStreamPart,
        StreamPart,
        TaskPayload,
        TaskResultPayload,
        TasksStreamPart,
        ToolsPayload,
        ToolsStreamPart,
        UpdatesStreamPart,
        ValuesStreamPart,
    )

__all__ = [
    "All",
    "CacheKey",
    "CachePolicy",
    "CheckpointPayload",
    "CheckpointStreamPart",
    "CheckpointTask",
    "Checkpointer",
    "Command",
    "CustomStreamPart",
    "DebugPayload",
    "DebugStreamPart",
    "Durability",
    "GraphOutput",
    "Interrupt",
    "MessagesStreamPart",
    "Overwrite",
    "PregelTask",
    "RetryPolicy",
    "Send",
    "StateSnapshot",
    "StateUpdate",
    "StreamMode",
    "StreamPart",
    "StreamWriter",
    "TaskPayload",
    "TaskResultPayload",
    "TasksStreamPart",
    "TimeoutPolicy",
    "ToolsPayload",
    "ToolsStreamPart",
    "UpdatesStreamPart",
    "ValuesStreamPart",
    "default_retry_on",
    "interrupt",
]

N = TypeVar("N")
T = TypeVar("T")

All: TypeAlias = Literal["*"]
Checkpointer: TypeAlias = "_Saver | bool | None"
Durability: TypeAlias = Literal["sync", "async", "exit"]
StreamMode: TypeAlias = Literal[
    "values", "updates", "messages", "custom", "tasks", "checkpoints", "debug", "tools"
]
StreamWriter: TypeAlias = Callable[[Any], None]

_NO_ANSWER: Any = object()


class _Saver(Protocol):
    """Any saver of forkpoint.checkpoint."""

    def delete_thread(self, thread_id: str) -> None: ...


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
_KeyFunc = TypeVar("_KeyFunc", bound=Callable[..., str | bytes])


def default_retry_on(error: Exception) -> bool:
    """Retry lost connections, HTTP 5xx and unknown errors, but not those that suggest a bug."""
    if isinstance(error, ConnectionError):
        return True
    for package, name in (("httpx", "HTTPStatusError"), ("requests", "HTTPError")):
        if isinstance(error, getattr(sys.modules.get(package), name, ())):
            response = getattr(error, "response", None)
            return response is None or 500 <= response.status_code < 600
    return not isinstance(error, _LASTING)


class RetryPolicy(NamedTuple):
    """When a failed node or task runs again.

    Attributes:
        initial_interval: Seconds before the first retry.
        backoff_factor: What the interval is multiplied by after each retry.
        max_interval: The longest interval, in seconds.
        max_attempts: The most attempts, including the first.
        jitter: Whether to add a random delay of up to a second.
        retry_on: The exception classes to retry, or a function that decides.

    Example:
        builder.add_node(fetch, retry_policy=RetryPolicy(max_attempts=5, retry_on=TimeoutError))
    """

    initial_interval: float = 0.5
    backoff_factor: float = 2.0
    max_interval: float = 128.0
    max_attempts: int = 3
    jitter: bool = True
    retry_on: type[Exception] | Sequence[type[Exception]] | Callable[[Exception], bool] = (
        default_retry_on
    )


@dataclass(frozen=True, kw_only=True)
class CachePolicy(Generic[_KeyFunc]):
    """Lets a graph's cache answer for a node or a task that has had the same input before.

    Attributes:
        key_func: Gets the node's input or the task's arguments, and returns a str or bytes that
            is equal if the result would be. By default, the whole input counts.
        ttl: The seconds that an entry lasts. By default, for ever.

    Example:
        builder.add_node(fetch, cache_policy=CachePolicy(key_func=lambda s: s["url"], ttl=60))
    """

    key_func: _KeyFunc | None = None
    ttl: float | None = None

    def __post_init__(self) -> None:
        if not (self.key_func is None or callable(self.key_func)):
            raise TypeError("key_func is a function of the input that returns a str or bytes.")
        ttl = self.ttl
        if not (ttl is None or (isinstance(ttl, int | float) and ttl is not True and ttl >= 0)):
            raise ValueError(f"A cache's ttl is a number of seconds from 0 up, not {ttl!r}.")


class CacheKey(NamedTuple):
    """Where a result is cached: its namespace, its key, and the seconds that it lasts."""

    ns: tuple[str, ...]
    key: str
    ttl: float | None


@dataclass(frozen=True, kw_only=True)
class TimeoutPolicy:
    """Time limits on one attempt of an async node, which raises `NodeTimeoutError` past them.

    Attributes:
        run_timeout: The longest that the attempt may take, in seconds or as a timedelta.
        idle_timeout: The longest that it may go without a sign of progress.
    """

    run_timeout: float | timedelta | None = None
    idle_timeout: float | timedelta | None = None
    refresh_on: Literal["auto", "heartbeat"] = "auto"
    """Whether streamed output and model calls count as progress, or only runtime.heartbeat()."""

    @classmethod
    def coerce(cls, value: float | timedelta | TimeoutPolicy | None) -> TimeoutPolicy | None:
        """Return `value` as a checked policy in seconds. A bare duration is a run timeout."""
        if value is None:
            return None
        # Not by its class, since LangGraph's own TimeoutPolicy is understood too.
        policy: Any = value if hasattr(value, "refresh_on") else cls(run_timeout=cast(Any, value))
        if policy.refresh_on not in ("auto", "heartbeat"):
            raise ValueError(f"refresh_on is 'auto' or 'heartbeat', not {policy.refresh_on!r}.")
        limits = {}
        for name in ("run_timeout", "idle_timeout"):
            if (limit := getattr(policy, name)) is not None:
                limits[name] = (
                    limit.total_seconds() if isinstance(limit, timedelta) else float(limit)
                )
                if not limits[name] > 0:
                    raise ValueError(f"{name} must be above 0 seconds; use None for no limit.")
        return cls(**limits, refresh_on=policy.refresh_on) if limits else None


@dataclass(init=False, repr=False, unsafe_hash=True)
class Send:
    """Runs a node in the next step with an input of its own, as in a map-reduce.

    Args:
        node: The node's name.
        arg: What it gets instead of the state.
        timeout: Replaces the node's timeout for this task.

    Example:
        def fan_out(state):
            return [Send("price", item) for item in state["items"]]
    """

    node: str
    arg: Any
    timeout: TimeoutPolicy | None

    def __init__(
        self, node: str, arg: Any, *, timeout: float | timedelta | TimeoutPolicy | None = None
    ) -> None:
        self.node, self.arg = node, arg
        self.timeout = None if timeout is None else TimeoutPolicy.coerce(timeout)

    def __repr__(self) -> str:
        timeout = f", timeout={self.timeout!r}" if self.timeout else ""
        return f"Send(node={self.node!r}, arg={self.arg!r}{timeout})"


@dataclass(frozen=True, init=False, repr=False)
class Command(Generic[N]):
    """Updates the state and chooses the next nodes or, as an input, resumes an interrupt.

    Args:
        graph: `Command.PARENT` applies it to the parent graph instead of the node's own.
        update: An update to the state, as a node would return it.
        resume: What `interrupt()` returns, or a dict of such values by interrupt id.
        goto: A node, a `Send` or a list of them, to run next beside the node's edges.

    Example:
        return Command(update={"approved": True}, goto="ship")  # In a node.
        graph.invoke(Command(resume="yes"), config)  # At a pause.
    """

    PARENT: ClassVar[Literal["__parent__"]] = "__parent__"

    graph: str | None
    update: Any
    resume: Any
    goto: Send | N | Sequence[Send | N]

    def __init__(
        self,
        *,
        graph: str | None = None,
        update: Any = None,
        resume: Any = _NO_ANSWER,
        goto: Send | N | Sequence[Send | N] = (),
    ) -> None:
        answers = resume is not _NO_ANSWER
        vars(self).update(graph=graph, update=update, resume=resume if answers else None, goto=goto)
        if answers:
            vars(self)["_answers"] = True  # None is an answer too.

    @property  # type: ignore[misc]
    def __class__(self) -> type[Command[Any]]:
        # A LangChain tool passes on a result that isinstance() takes for its mixin, and turns
        # any other into text. Inheriting from that would make every program import LangChain.
        tools = sys.modules.get("langchain_core.messages.tool")
        return _with_mixin(cast(Any, type(self)), tools.ToolOutputMixin) if tools else type(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), vars(self)

    def __repr__(self) -> str:
        given = [
            f"{name}={value!r}" for name, value in vars(self).items() if value and name[0] != "_"
        ]
        return f"Command({', '.join(given)})"


@cache
def _with_mixin(kind: type[Command[Any]], mixin: type) -> type[Command[Any]]:
    # dataclasses.replace() calls `__class__`, and must get a plain Command.
    return type(kind.__name__, (kind, mixin), {"__new__": lambda _, **fields: kind(**fields)})


@dataclass
class Overwrite:
    """A write that replaces a key's value without going through its reducer.

    Attributes:
        value: The key's new value, as in `return {"messages": Overwrite([])}`.
        type: A constant tag, as in LangGraph.
    """

    value: Any
    type: Literal["__overwrite__"] = "__overwrite__"


@dataclass
class Interrupt:
    """A call of `interrupt()` that a paused run is waiting on.

    Attributes:
        value: What the node passed to `interrupt()`.
        id: Addresses it, as in `Command(resume={id: answer})`.
        response_schema: The JSON Schema of the resume value, if the node gave one.
    """

    value: Any
    id: str = "placeholder-id"
    response_schema: dict[str, Any] | None = None

    def __init__(
        self,
        value: Any,
        id: str = "placeholder-id",
        response_schema: dict[str, Any] | None = None,
        **dropped: Any,
    ) -> None:
        if unknown := dropped.keys() - {"ns", "resumable", "when"}:  # Fields until LangGraph 0.6.
            raise TypeError(f"Interrupt() has no argument {min(unknown)!r}.")
        self.value, self.id, self.response_schema = value, id, response_schema

    def __class_getitem__(cls, response_type: object) -> Any:
        return cls

    @property
    def interrupt_id(self) -> str:
        """Deprecated: use `id`."""
        warn_deprecated(
            "`interrupt_id` is deprecated. Use `id` instead.", LangGraphDeprecatedSinceV10
        )
        return self.id


class StateUpdate(NamedTuple):
    """One of the updates that `bulk_update_state` takes.

    Attributes:
        values: The update, which goes through the reducers.
        as_node: The node that it acts as. It is required if the step has other updates too.
        task_id: Which pending task it stands for, if the node has several.
    """

    values: Any
    as_node: str | None = None
    task_id: str | None = None


class PregelTask(NamedTuple):
    """One task of a checkpoint, with what became of it.

    Attributes:
        id: The same after a retry or a crash, and new on a fork.
        name: Its node.
        path: Where it comes from, in LangGraph's notation.
        interrupts: The interrupts that it raised.
        state: For a subgraph, its config or, with `subgraphs=True`, its snapshot.
        result: The update that it returned, if it finished.
    """

    id: str
    name: str
    path: tuple[Any, ...]
    error: str | None = None
    """The exception's repr, with `type`, `message` and `traceback` attributes."""
    interrupts: tuple[Interrupt, ...] = ()
    state: dict[str, Any] | StateSnapshot | None = None
    result: Any = None


class StateSnapshot(NamedTuple):
    """A thread at one checkpoint.

    Attributes:
        values: The state.
        next: The nodes that run next. It is empty once the run has ended.
        config: Names this checkpoint. Pass it to `invoke` to replay, or `update_state` to fork.
        metadata: Its `source`, `step` and `parents`, and what the run's config added.
        created_at: When it was written, in ISO 8601.
        parent_config: Names the checkpoint before it.
        tasks: The tasks of the next step, with their results and errors.
        interrupts: The interrupts of those tasks.
    """

    values: Any
    next: tuple[str, ...]
    config: dict[str, Any]
    metadata: dict[str, Any] | None
    created_at: str | None
    parent_config: dict[str, Any] | None
    tasks: tuple[PregelTask, ...]
    interrupts: tuple[Interrupt, ...]


@dataclass(frozen=True)
class GraphOutput(Generic[T]):
    """The result of `invoke(..., version="v2")`.

    Attributes:
        value: The output, as an instance of the output schema if that is a class.
        interrupts: The interrupts that the run paused at.
    """

    value: T
    interrupts: tuple[Interrupt, ...] = ()

    def _as_v1(self, spelling: str) -> dict[str, Any]:
        warn_deprecated(
            f"Accessing GraphOutput via `{spelling}` is deprecated. "
            "Use `result.value` or `result.interrupts`.",
            LangGraphDeprecatedSinceV11,
        )
        fields = self.value if isinstance(self.value, dict) else getattr(self.value, "__dict__", {})
        return {**fields, "__interrupt__": self.interrupts} if self.interrupts else fields

    def __getitem__(self, key: str) -> Any:
        fields = self._as_v1("result[key]")
        return self.interrupts if key == "__interrupt__" else fields[key]

    def __contains__(self, key: object) -> bool:
        return key in self._as_v1("key in result")


def interrupt(value: Any, *, response_schema: Any = None) -> Any:
    """Pause the run and show a value to the caller; return the resume value once there is one.

    The node starts again from its first line when the run resumes with `Command(resume=...)`.

    Args:
        value: What the caller sees as `Interrupt.value`.
        response_schema: A type that validates the resume value, or a JSON Schema to show.
    """
    return current_task("interrupt()").ask(value, response_schema)


def __getattr__(name: str) -> Any:
    """The types of stream parts are made on first use, since few programs name them."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from forkpoint import stream_parts

    return getattr(stream_parts, name)
