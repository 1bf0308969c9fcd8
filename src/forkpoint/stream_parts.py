"""The types of what `stream(version="v2")` yields. Programs import them from `forkpoint.types`."""

from typing import Any, Generic, Literal, NotRequired, TypeAlias, TypedDict, TypeVar

StateT = TypeVar("StateT")
OutputT = TypeVar("OutputT")


class TaskPayload(TypedDict):
    """A task that starts."""

    id: str
    name: str
    input: Any
    triggers: list[str]
    metadata: NotRequired[dict[str, Any]]


class TaskResultPayload(TypedDict):
    """A task that has finished, failed or paused."""

    id: str
    name: str
    result: dict[str, Any]
    error: str | None
    interrupts: list[dict[str, Any]]


class CheckpointTask(TypedDict):
    """A task of the step after a checkpoint."""

    id: str
    name: str
    state: Any
    result: NotRequired[Any]
    error: NotRequired[str]
    interrupts: NotRequired[list[dict[str, Any]]]


class CheckpointPayload(TypedDict, Generic[StateT]):
    """A checkpoint, with the fields of a `StateSnapshot`."""

    values: StateT
    next: list[str]
    config: dict[str, Any] | None
    metadata: dict[str, Any]
    parent_config: dict[str, Any] | None
    tasks: list[CheckpointTask]


class _DebugEvent(TypedDict):
    step: int
    timestamp: str


class _DebugCheckpoint(_DebugEvent, Generic[StateT]):
    type: Literal["checkpoint"]
    payload: CheckpointPayload[StateT]


class _DebugTask(_DebugEvent):
    type: Literal["task"]
    payload: TaskPayload


class _DebugResult(_DebugEvent):
    type: Literal["task_result"]
    payload: TaskResultPayload


DebugPayload: TypeAlias = _DebugCheckpoint[StateT] | _DebugTask | _DebugResult


class _ToolEvent(TypedDict):
    tool_call_id: str


class _ToolStart(_ToolEvent):
    event: Literal["tool-started"]
    tool_name: str
    input: NotRequired[dict[str, Any]]


class _ToolDelta(_ToolEvent):
    event: Literal["tool-output-delta"]
    delta: Any


class _ToolEnd(_ToolEvent):
    event: Literal["tool-finished"]
    output: Any


class _ToolFailure(_ToolEvent):
    event: Literal["tool-error"]
    message: str


ToolsPayload: TypeAlias = _ToolStart | _ToolDelta | _ToolEnd | _ToolFailure


class _Namespaced(TypedDict):
    ns: tuple[str, ...]


class ValuesStreamPart(_Namespaced, Generic[OutputT]):
    """The state after a step, and the interrupts that the run paused at."""

    type: Literal["values"]
    data: OutputT
    interrupts: tuple[Any, ...]


class UpdatesStreamPart(_Namespaced):
    """What a node returned, under its name."""

    type: Literal["updates"]
    data: dict[str, Any]


class MessagesStreamPart(_Namespaced):
    """A token or a whole message, and the metadata of its node."""

    type: Literal["messages"]
    data: tuple[Any, dict[str, Any]]


class CustomStreamPart(_Namespaced):
    """What a node gave to its stream writer."""

    type: Literal["custom"]
    data: Any


class CheckpointStreamPart(_Namespaced, Generic[StateT]):
    """A new checkpoint."""

    type: Literal["checkpoints"]
    data: CheckpointPayload[StateT]


class TasksStreamPart(_Namespaced):
    """The start or the end of a task."""

    type: Literal["tasks"]
    data: TaskPayload | TaskResultPayload


class DebugStreamPart(_Namespaced, Generic[StateT]):
    """A checkpoint, or the start or the end of a task, with its step and time."""

    type: Literal["debug"]
    data: DebugPayload[StateT]


class ToolsStreamPart(_Namespaced):
    """The start, partial output, result or failure of a tool call."""

    type: Literal["tools"]
    data: ToolsPayload


# The order of the first two makes the parameters StreamPart[StateT, OutputT].
StreamPart: TypeAlias = (
    CheckpointStreamPart[StateT]
    | ValuesStreamPart[OutputT]
    | UpdatesStreamPart
    | MessagesStreamPart
    | CustomStreamPart
    | TasksStreamPart
    | DebugStreamPart[StateT]
    | ToolsStreamPart
)
