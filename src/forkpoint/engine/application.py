"""The way into an engine: a request goes in, and an outcome comes out.

A compiled graph's own methods, the debugger, the workers and the command line all run this way.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypedDict

from forkpoint.codec import Classes, Image
from forkpoint.engine.calls.tape import Tape
from forkpoint.engine.driver.effects import Program
from forkpoint.engine.output.streams import Sink
from forkpoint.engine.stored_context import StoredContext
from forkpoint.runtime import RunControl
from forkpoint.storage.contract import Status
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.storage.session import Session
from forkpoint.types import All, Durability, Interrupt, StateSnapshot, StreamMode


class RunArguments(TypedDict, total=False):
    """The keyword arguments of invoke, stream and their async forms.

    Attributes:
        context: What nodes get as `runtime.context`. It is stored only with `store_context`.
        stream_mode: Which chunks to yield: one mode or a list.
        print_mode: Modes whose chunks are also printed.
        output_keys: The state keys to return. A single key gives its bare value.
        interrupt_before: Nodes to pause before, or "*", instead of those given to `compile`.
        interrupt_after: Nodes to pause after, likewise.
        durability: Commit each step before the next ("sync"), beside it ("async"), or only
            when the run stops ("exit").
        control: Lets another thread stop the run between two steps.
        subgraphs: Also yield the chunks of subgraphs, each with its namespace.
        debug: Print the state and the updates of each step.
        version: "v2" gives a `GraphOutput`, and chunks as dicts of `type`, `ns` and `data`.
    """

    context: Any
    stream_mode: StreamMode | Sequence[StreamMode] | None
    print_mode: StreamMode | Sequence[StreamMode]
    output_keys: str | Sequence[str] | None
    interrupt_before: All | Sequence[str] | None
    interrupt_after: All | Sequence[str] | None
    durability: Durability | None
    control: RunControl | None
    subgraphs: bool
    debug: bool | None
    version: Literal["v1", "v2"]


@dataclass(frozen=True, slots=True)
class RunRequest:
    input: Any
    config: Mapping[str, Any] | None
    arguments: RunArguments = field(default_factory=RunArguments)
    is_streamed: bool = False
    """Whether the program emits chunks, as `arguments` ask for them."""
    listener: Sink | None = None
    """Gets chunks on any thread. On LangGraph's engine, a subgraph may run ahead of them."""
    branch: str | None = None
    """The named branch to run on instead of the head."""
    tape: Tape | None = None
    """The recorded calls to reuse."""
    stored_context: StoredContext | None = None
    """What the original run kept of its context, for a replay that stands in for that context."""
    guard: Callable[[Session], None] | None = None
    """Called as soon as the thread is held. It may raise, and nothing is written."""
    on_step: Callable[[int], None] | None = None
    """Gets the number of each step of the root graph as it begins."""
    on_result: Callable[[str, str], None] | None = None
    """Gets a task's namespace and node as it succeeds, on an engine whose `listener` can lag."""
    drained_status: Status = "paused"
    """A worker leaves a drained thread "running", to tell it from one at a breakpoint."""


@dataclass(frozen=True, slots=True)
class RunOutcome:
    status: Status
    value: Any
    interrupts: tuple[Interrupt, ...]
    checkpoint_id: str
    error: BaseException | None = None
    """What `invoke` raises: a task's failure, or a drain."""

    def checked(self) -> Self:
        if self.error is not None:
            raise self.error
        return self


class Application(ABC):
    """A user's graph, on whichever engine it runs, as the debugger and the workers see it."""

    nodes: Collection[str]
    classes: Classes
    renamed_nodes: Mapping[str, str] = {}
    interrupt_before: All | Sequence[str] = ()

    @abstractmethod
    def with_saver(self, saver: BaseCheckpointSaver) -> Self:
        """A copy that keeps its threads there, whatever the graph was compiled with."""

    @abstractmethod
    def stores(self) -> Mapping[str, Any]:
        """Its long-term stores: its own under "", and a subgraph's under the name of that node."""

    @abstractmethod
    def run(self, request: RunRequest) -> Program[RunOutcome]:
        """A refused request raises, as does a run that is stopped from outside."""

    @abstractmethod
    def is_async(self) -> bool:
        """Whether some of its code can only be awaited."""

    def ran_async(self, reader: ThreadReader, checkpoint: Checkpoint) -> bool:
        """Whether the run that wrote a checkpoint was async, where the code cannot tell."""
        return False

    @abstractmethod
    def check_engine(self, thread_id: str, point: Point) -> None:
        """Raise if only the other engine can run from a checkpoint."""

    def computed_state(self, reader: ThreadReader, checkpoint: Checkpoint) -> dict[str, Image]:
        """The keys that a checkpoint's state lacks, because it takes reducers to make them."""
        return {}

    def whole_state(self, reader: ThreadReader, checkpoint: Checkpoint) -> dict[str, Image]:
        """A new dict of the stored keys and the computed ones."""
        return reader.state(checkpoint).images | self.computed_state(reader, checkpoint)

    @abstractmethod
    def inner_nodes(self) -> Collection[str]:
        """The nodes of its subgraphs."""

    @abstractmethod
    def snapshot(self, reader: ThreadReader, point: Point, is_head: bool) -> StateSnapshot:
        """A checkpoint of the root graph, as `get_state` gives it."""

    @abstractmethod
    def output(self, values: Any) -> Any:
        """The part of a snapshot's values that `invoke` returns."""

    @abstractmethod
    def schema_at(self, reader: ThreadReader, checkpoint: Checkpoint) -> Any:
        """The state schema of the graph or subgraph that wrote a checkpoint, or None."""

    @abstractmethod
    def has_reducer(self, reader: ThreadReader, checkpoint: Checkpoint, key: str) -> bool | None:
        """Whether that graph merges a write to a key into its value. None if it is not known."""

    @abstractmethod
    def stopping_at(self, names: Collection[str]) -> Self:
        """A copy that enters pdb at the first line of these nodes."""
