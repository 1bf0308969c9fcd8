"""The compiled graph: a thin facade over the engine's programs."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, Self, Unpack

from forkpoint.engine import node_cache
from forkpoint.engine.application import RunArguments, RunRequest
from forkpoint.engine.blueprint import Blueprint
from forkpoint.engine.driver.effects import (
    Emit,
    Program,
    UseStore,
    acomplete,
    aiterate,
    collect,
    complete,
    iterate,
)
from forkpoint.engine.driver.parallel import Job, JobPool
from forkpoint.engine.frame import SCOPE_KEY, Frame, Options, RunContext
from forkpoint.engine.loop.update import update_state
from forkpoint.engine.output.snapshots import Viewer, empty_snapshot
from forkpoint.engine.subgraph_discovery import find_blueprint
from forkpoint.graph import config_dict
from forkpoint.graph.config_dict import Config
from forkpoint.graph.run_setup import checked_saver, present_output, run
from forkpoint.graph.runnable import RunnableGraph
from forkpoint.graph.schemas import annotation_of
from forkpoint.graph.validation import breakpoints, checked_cache
from forkpoint.interop.langchain.hooks import before_call
from forkpoint.storage.reader import ThreadReader, despite_pruning
from forkpoint.storage.records import Checkpoint
from forkpoint.storage.saver import BaseCheckpointSaver, thread_key
from forkpoint.types import StateSnapshot, StateUpdate
from forkpoint.warnings import LangGraphDeprecatedSinceV13, warn_deprecated

if TYPE_CHECKING:
    from forkpoint.graph.drawing import Graph


class CompiledStateGraph(RunnableGraph):
    """A graph that can run, made by `StateGraph.compile()` or by `@entrypoint`.

    Example:
        graph = builder.compile(checkpointer=MemorySaver())
        config = {"configurable": {"thread_id": "order-17"}}
        graph.invoke({"item": "lamp"}, config)
        graph.get_state(config).values
    """

    def __class_getitem__(cls, parameters: object) -> Any:
        return cls  # Programs write from one to four type parameters.

    @property
    def nodes(self) -> Mapping[str, Any]:
        """The nodes by name, including START. `graph.nodes["a"].invoke(state)` runs one alone."""
        return self.blueprint.nodes

    @property
    def channels(self) -> Mapping[str, object]:
        """The state's keys, each with an annotation from `forkpoint.channels` that describes it."""
        return {key: annotation_of(channel) for key, channel in self.blueprint.channels.items()}

    @property
    def output_channels(self) -> str | list[str]:
        """The keys that `invoke` returns."""
        return keys if isinstance(keys := self.blueprint.output_keys, str) else list(keys)

    @property
    def stream_channels(self) -> str | list[str]:
        """The keys that snapshots and streams show."""
        return keys if isinstance(keys := self.blueprint.state_keys, str) else list(keys)

    stream_channels_asis = stream_channels

    @property
    def stream_channels_list(self) -> list[str]:
        """`stream_channels`, as a list even if the state is one bare value."""
        return [keys] if isinstance(keys := self.stream_channels, str) else keys

    def validate(self) -> Self:
        """Check the breakpoints, which may have been changed since `compile`. Return the graph."""
        breakpoints(self.blueprint, "interrupt_before", self.interrupt_before_nodes)
        breakpoints(self.blueprint, "interrupt_after", self.interrupt_after_nodes)
        return self

    def copy(self, update: Mapping[str, Any] | None = None) -> Self:
        """Return a copy with other settings.

        Args:
            update: Attributes to replace, such as `{"checkpointer": saver}`.
        """
        made = copy(self)
        for name, value in (update or {}).items():
            if name not in vars(self):
                raise TypeError(f"copy() cannot set {name!r}. It takes: {', '.join(vars(self))}.")
            setattr(made, name, value)
        made.checkpointer = checked_saver(made.checkpointer)
        checked_cache(made.cache)
        return made.validate()

    def with_config(self, config: Config | None = None, **settings: Any) -> Self:
        """Return a copy that adds a config to every call.

        Args:
            config: The config to add. A call's own config overrides it.
            settings: More of its keys, such as `recursion_limit=50`.
        """
        bound = copy(self)
        bound.config = config_dict.merge(self.config, config, settings)
        return bound

    def invoke(
        self, input: Any, config: Config | None = None, **arguments: Unpack[RunArguments]
    ) -> Any:
        """Run to the end or to a pause, and return the state.

        Args:
            input: An update to start with, None to continue or replay, or a `Command`.
            config: With a checkpointer, `{"configurable": {"thread_id": ...}}`. Add a
                `checkpoint_id` there to run from a past checkpoint.
            arguments: `context`, `durability`, `interrupt_before` and the other `RunArguments`.

        Returns:
            The output keys of the state and, after `interrupt()`, the key "__interrupt__".
        """
        self._warn_of_step_timeout()
        return complete(self._invoke(input, config, arguments))

    async def ainvoke(
        self, input: Any, config: Config | None = None, **arguments: Unpack[RunArguments]
    ) -> Any:
        """The async form of `invoke`."""
        return await acomplete(self._invoke(input, config, arguments))

    def stream(
        self, input: Any, config: Config | None = None, **arguments: Unpack[RunArguments]
    ) -> Generator[Any, None, None]:
        """Run like `invoke`, yielding chunks on the way. The run advances only while iterated.

        Args:
            input: As for `invoke`.
            config: As for `invoke`.
            arguments: `stream_mode` ("updates" by default), `subgraphs` and the other
                `RunArguments`. With a list of modes, each chunk is a (mode, data) pair.
        """
        self._warn_of_step_timeout()
        return iterate(self._stream(input, config, arguments))

    def astream(
        self, input: Any, config: Config | None = None, **arguments: Unpack[RunArguments]
    ) -> AsyncGenerator[Any, None]:
        """The async form of `stream`."""
        return aiterate(self._stream(input, config, arguments))

    def batch(
        self,
        inputs: Sequence[Any],
        config: Config | Sequence[Config] | None = None,
        *,
        return_exceptions: bool = False,
        **arguments: Unpack[RunArguments],
    ) -> list[Any]:
        """Invoke once for each input, in parallel, and return the results in order.

        Args:
            inputs: The input of each run.
            config: One config for all, or one for each. `max_concurrency` limits the runs.
            return_exceptions: Put a failed run's exception in the list instead of raising it.
            arguments: As for `invoke`.
        """
        return complete(self._batch(inputs, config, return_exceptions, arguments))

    async def abatch(
        self,
        inputs: Sequence[Any],
        config: Config | Sequence[Config] | None = None,
        *,
        return_exceptions: bool = False,
        **arguments: Unpack[RunArguments],
    ) -> list[Any]:
        """The async form of `batch`."""
        return await acomplete(self._batch(inputs, config, return_exceptions, arguments))

    def clear_cache(self, nodes: Sequence[str] | None = None) -> None:
        """Delete the cached results of this graph's nodes. An @task has its own `clear_cache`.

        Args:
            nodes: Their names. By default, all.
        """
        complete(self._clear_cache(nodes))

    async def aclear_cache(self, nodes: Sequence[str] | None = None) -> None:
        """The async form of `clear_cache`."""
        await acomplete(self._clear_cache(nodes))

    def _clear_cache(self, nodes: Sequence[str] | None) -> Program[None]:
        if self.cache is None:
            raise ValueError("No cache is set for this graph. Give one to compile(cache=...).")
        chosen = breakpoints(self.blueprint, "clear_cache()", nodes or "*")
        specs = (n for n in self.blueprint.nodes.values() if n.action and n.name in chosen)
        return node_cache.clear(self.cache, [node_cache.namespace_of(node) for node in specs])

    def get_state(self, config: Config, *, subgraphs: bool = False) -> StateSnapshot:
        """Return a thread's head, or the checkpoint that the config names.

        Args:
            config: Holds the `thread_id`, and optionally a `checkpoint_id` and `checkpoint_ns`.
            subgraphs: Give each subgraph task's snapshot as its `state`, instead of its config.
        """
        return complete(self._state(config, subgraphs))

    async def aget_state(self, config: Config, *, subgraphs: bool = False) -> StateSnapshot:
        """The async form of `get_state`."""
        return await acomplete(self._state(config, subgraphs))

    def get_state_history(
        self,
        config: Config,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> Iterator[StateSnapshot]:
        """Yield checkpoints, newest first. Pages are fetched as needed, and values decoded on use.

        Args:
            config: Holds the `thread_id`.
            filter: Keep only checkpoints whose metadata has these items.
            before: Keep only checkpoints older than the one that this config names.
            limit: The most to yield.
        """
        return iterate(self._history(config, filter, before, limit))

    def aget_state_history(
        self,
        config: Config,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> AsyncGenerator[StateSnapshot, None]:
        """The async form of `get_state_history`."""
        return aiterate(self._history(config, filter, before, limit))

    def update_state(
        self, config: Config, values: Any, as_node: str | None = None, task_id: str | None = None
    ) -> dict[str, Any]:
        """Write a checkpoint as if a node had returned `values`, and return its config.

        Args:
            config: Names the thread or, to fork, a past checkpoint.
            values: The update, which goes through the reducers.
            as_node: The node whose edges give the next tasks. By default, the last that ran.
            task_id: Which pending task the update stands for, if the node has several.
        """
        return self.bulk_update_state(config, [[StateUpdate(values, as_node, task_id)]])

    async def aupdate_state(
        self, config: Config, values: Any, as_node: str | None = None, task_id: str | None = None
    ) -> dict[str, Any]:
        """The async form of `update_state`."""
        return await self.abulk_update_state(config, [[StateUpdate(values, as_node, task_id)]])

    def bulk_update_state(
        self, config: Config, supersteps: Sequence[Sequence[StateUpdate]]
    ) -> dict[str, Any]:
        """Write a checkpoint for each list of updates, and return the config of the last.

        Args:
            config: As for `update_state`.
            supersteps: The updates of a list act as parallel tasks, and apply in their order.
                No run comes between two lists. If one fails, those before it stay written.
        """
        return complete(self._update(config, supersteps))

    async def abulk_update_state(
        self, config: Config, supersteps: Sequence[Sequence[StateUpdate]]
    ) -> dict[str, Any]:
        """The async form of `bulk_update_state`."""
        return await acomplete(self._update(config, supersteps))

    async def aget_subgraphs(
        self, **options: Any
    ) -> AsyncGenerator[tuple[str, CompiledStateGraph], None]:
        """The async form of `get_subgraphs`."""
        for pair in self.get_subgraphs(**options):
            yield pair

    def get_graph(self, config: Config | None = None, *, xray: int | bool = False) -> Graph:
        """Return the nodes and edges, for drawing.

        Args:
            config: Accepted for compatibility, and unused.
            xray: Open subgraphs: all of them, or this many levels.
        """
        from forkpoint.graph.drawing.from_graph import outline

        return outline(self, xray)

    async def aget_graph(self, config: Config | None = None, *, xray: int | bool = False) -> Graph:
        """The async form of `get_graph`."""
        return self.get_graph(config, xray=xray)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return self.get_graph()._repr_mimebundle_(**options)

    def _warn_of_step_timeout(self) -> None:
        if self.step_timeout:
            warn_deprecated(
                "Using `step_timeout` with `invoke()` or `stream()` is deprecated, since a sync "
                "node cannot be stopped. Use `ainvoke()` or `astream()` instead.",
                LangGraphDeprecatedSinceV13,
            )

    def _stream(self, input: Any, config: Config | None, arguments: RunArguments) -> Program[Any]:
        (yield from run(self, RunRequest(input, config, arguments, is_streamed=True))).checked()

    def _invoke(self, input: Any, config: Config | None, arguments: RunArguments) -> Program[Any]:
        if arguments.get("stream_mode", "values") != "values":
            keys = arguments.get("output_keys") or self.blueprint.output_keys
            return (
                yield from collect(self._stream(input, config, {**arguments, "output_keys": keys}))
            )
        outcome = yield from run(self, RunRequest(input, config, arguments))
        return present_output(self, outcome.checked(), arguments)

    def _batch(
        self,
        inputs: Sequence[Any],
        config: Config | Sequence[Config] | None,
        return_exceptions: bool,
        arguments: RunArguments,
    ) -> Program[list[Any]]:
        each = list(config) if isinstance(config, Sequence) else [config] * len(inputs)
        if len(each) != len(inputs):
            raise ValueError(f"batch() got {len(inputs)} inputs but {len(each)} configs.")
        results: list[Any] = [None] * len(inputs)
        failures: dict[int, Exception] = {}

        def one(index: int) -> Program[None]:
            try:
                results[index] = yield from self._invoke(inputs[index], each[index], arguments)
            except Exception as error:
                results[index] = failures[index] = error

        limit = config_dict.positive(config_dict.merge(self.config, *each[:1]), "max_concurrency")
        yield from JobPool([Job(one(index), True) for index in range(len(inputs))], limit).finish()
        if failures and not return_exceptions:
            raise failures[min(failures)]
        return results

    def _addressed(self, given: Config) -> tuple[BaseCheckpointSaver, dict[str, Any]]:
        config = config_dict.merge(self.config, given)
        scope, saver = config["configurable"].get(SCOPE_KEY), self.checkpointer
        if scope is not None and not isinstance(saver, BaseCheckpointSaver):
            saver = scope.frame.run.saver
        if not isinstance(saver, BaseCheckpointSaver):
            raise ValueError(
                "This graph has no checkpointer, so it keeps no state. Compile it with one or, "
                "for a subgraph, ask its root graph."
            )
        return saver, config

    def _viewer(self, saver: BaseCheckpointSaver, config: Config) -> Viewer:
        thread_id = config_dict.thread_id_of(config)
        reader = ThreadReader(saver.store, thread_key(thread_id))
        return Viewer(reader, thread_id, self.blueprint, self._find_subgraph, saver._cache)

    def _find_subgraph(self, reader: ThreadReader, checkpoint: Checkpoint) -> Blueprint | None:
        return find_blueprint(self.blueprint, checkpoint.namespace, reader.fingerprint(checkpoint))

    def _state(self, given: Config, subgraphs: bool) -> Program[StateSnapshot]:
        saver, config = self._addressed(given)
        position = config_dict.position_of(config)

        def read() -> StateSnapshot | None:
            return self._viewer(saver, config).state(*position, subgraphs)

        snapshot: StateSnapshot | None = yield UseStore(saver, lambda: despite_pruning(read))
        return snapshot or empty_snapshot(config)

    def _history(
        self,
        given: Config,
        filter: Mapping[str, Any] | None,
        before: Config | None,
        limit: int | None,
    ) -> Program[None]:
        saver, config = self._addressed(given)
        before_id = config_dict.position_of(config_dict.merge(before))[1]
        if limit is not None and limit < 0:
            raise ValueError(f"limit must not be negative, and is {limit}.")
        pages = self._viewer(saver, config).pages(
            *config_dict.position_of(config), filter or {}, before_id, limit
        )
        while (page := (yield UseStore(saver, lambda: next(pages, None)))) is not None:
            for snapshot in page:
                yield Emit(snapshot)

    def _update(
        self, given: Config, supersteps: Sequence[Sequence[StateUpdate]]
    ) -> Program[dict[str, Any]]:
        saver, config = self._addressed(given)
        thread_id, start = config_dict.thread_id_of(config), config_dict.position_of(config)
        options = Options(
            config=config,
            output_keys=self.blueprint.state_keys,
            metadata=config_dict.stored_metadata(config),
            store=self.store,
            before_call=before_call,
        )
        shared = RunContext(RunRequest(None, config), saver, thread_id, start=start)
        frame = Frame(self.blueprint, shared, options)
        return (yield from update_state(frame, self._find_subgraph, supersteps))
