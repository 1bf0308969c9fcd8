"""A run on LangGraph's engine that holds its thread, and records its timings and calls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config
from langgraph import errors as langgraph_errors
from langgraph.types import Command

from forkpoint.codec import freeze
from forkpoint.engine.application import RunRequest
from forkpoint.engine.calls.isolation import check_own_thread, trial_overlay
from forkpoint.engine.calls.recorded_calls import CallSite, FrozenEntry, note_graph
from forkpoint.engine.driver.effects import Program, StreamClosed, UseStore
from forkpoint.engine.driver.parallel import ThreadCalls
from forkpoint.engine.loop.lease import open_session
from forkpoint.engine.recorder.stored_errors import failed_event
from forkpoint.engine.stored_context import StoreContext, stored_context
from forkpoint.engine.subgraph_discovery import without_task_ids
from forkpoint.errors import ForkpointError, UnknownInterruptError
from forkpoint.interop.langchain import hooks
from forkpoint.interop.langchain.call_sites import (
    AttachedTask,
    SiteHandler,
    find_site,
    is_task_call,
    is_task_start,
    judge_task_call,
)
from forkpoint.interop.langgraph.converter import Converter
from forkpoint.interop.langgraph.remainder import pending_writes, read_task_writes
from forkpoint.interop.langgraph.saved import Saved, TaskWrites, Timing, enclosing
from forkpoint.interop.langgraph.task_logs import standing_failure, summary
from forkpoint.interop.langgraph.visits import Visit
from forkpoint.langgraph.graphs import AnyGraph, Definition, DeltaValue
from forkpoint.langgraph.reading import delta_histories
from forkpoint.langgraph.saver import ForkpointSaver
from forkpoint.storage.contract import Summary
from forkpoint.storage.fork_writer import now
from forkpoint.storage.leases import Lease, current_caller
from forkpoint.storage.reader import Point
from forkpoint.storage.records import CONTEXT_KEY, Root, depth
from forkpoint.storage.session import Session
from forkpoint.storage.task_log import WHOLE_STEP
from forkpoint.store.recording import with_recording

T = TypeVar("T")

DRAINED = getattr(langgraph_errors, "GraphDrained", ())
"""Older releases have no such error."""

_NO_CACHE = {"__pregel_cache": None}
"""Only this private key reaches the subgraphs that have a cache of their own."""


class OwnedRun(SiteHandler):
    """As a callback handler it only observes: one that waited would starve the executor."""

    run_inline = raise_error = True
    ignore_llm = ignore_chat_model = ignore_retriever = ignore_custom_event = True
    session: Session

    def __init__(
        self,
        saver: ForkpointSaver,
        definition: Definition,
        thread_id: str,
        request: RunRequest,
        records_calls: bool,
        store_context: StoreContext,
    ) -> None:
        self.definition, self.request = definition, request
        self.writer = saver._writers.get(thread_id)
        self.lease = Lease(saver.storage._leases, thread_id, current_caller())
        self.has_written = self.has_reported = False
        self._is_stepping = False
        """Whether the graph has begun to run, which it does not for `update_state`."""
        self.ending: Summary | None = None
        self.tip: Visit | None = None
        """Where it ended."""
        self._storage = saver.storage
        self._codec = replace(saver._codec, classes=definition.classes)
        self._saver = saver._with(self._codec, self)
        self._records_calls = records_calls
        self._running: dict[UUID, AttachedTask] = {}
        """The tasks in progress, by their callback run."""
        self.tasks = {}
        self._outer = outer = None if request.tape else find_site(request.config)
        """The task that started this run, if that records or replays calls."""
        self.depth = len(list(outer.chain())) if outer else 0
        self._thread_calls, self._tools = ThreadCalls(), set[UUID]()
        """The tools in progress outside an event loop, where a cancel cannot stop them."""
        self._context, context = request.stored_context, request.arguments.get("context")
        if self._context is None and context is not None:
            self._context = stored_context(context, store_context)
        self._timings: dict[str, Timing] = {}
        self._calls: dict[str, list[FrozenEntry]] = {}
        """By the namespace of the task that made them."""
        self._deltas: dict[tuple[str, str], tuple[str, DeltaValue]] = {}
        """By namespace and key: a checkpoint's id, and the value there."""

    def holding(self, graph: AnyGraph, body: Callable[[AnyGraph], Program[T]]) -> Program[T]:
        """Run `body` with a copy of the graph that writes as this run."""
        check_own_thread(self._outer, self._storage.store, self.writer.thread_id)
        note_graph(has_own_thread=True)
        if self._records_calls or self.request.tape or self._outer:
            hooks.install()
        bound = copy(graph)
        bound.checkpointer = self._saver
        tape = self.request.tape
        overlay = tape.overlay if tape else trial_overlay(self._outer)
        if overlay or self._records_calls:
            bound.store = with_recording(graph.store, self._calling_site, overlay)
        if not (self.request.config or {}).get("callbacks"):
            bound.config = self._observing(graph.config)
        if overlay:  # A cache would hide a change, and hand a trial's results to real runs.
            own: Any = bound.config or {}  # Not by `merge_configs`, which adds a calling task's.
            own = {**own, "configurable": {**own.get("configurable", {}), **_NO_CACHE}}
            bound.cache, bound.config = None, own
        try:
            before = yield from open_session(self._storage, self.lease, self._begin)
            try:
                result = yield from body(bound)
            except BaseException as error:
                try:
                    with suppress(ForkpointError):  # It must not hide the error that ends the run.
                        yield from self._end(before, error)
                finally:  # The last tool to end frees the thread, or a retry would run beside it.
                    self._thread_calls.close(self.lease.release)
                raise
            yield from self._end(before, None)
            return result
        finally:
            if hasattr(self, "session"):
                self.session.closed = True
            if not self._thread_calls.is_awaited:
                if self.lease.may_be_held:
                    yield UseStore(self._storage, self.lease.release)
                self.lease.end()

    def with_handler(self, config: Any) -> Any:
        """The config to run with. In LangGraph 1.0, a caller's callbacks replace the graph's."""
        return self._observing(config) if config and config.get("callbacks") else config

    def _observing(self, config: Any) -> Any:
        callbacks = ((config or {}).get("callbacks") or []).copy()
        (callbacks.append if isinstance(callbacks, list) else callbacks.add_handler)(self)
        return {**(config or {}), "callbacks": callbacks}

    def _begin(self, session: Session) -> Summary:
        """Return how the thread stood."""
        self.session, request = session, self.request
        session.work_on(request.branch)
        if request.guard is not None:
            request.guard(session)
        before, given = session.summary, self.request.input  # The guard may have replaced it.
        if isinstance(given, Command) and given.resume is not None:
            self._refuse_stale(given.resume)
            self._refuse_repeated(given.resume)
        if (
            session.tip
            and before.status != "done"
            and (given is None or isinstance(given, Command))
        ):
            session.summary = Summary("running")  # A node may run long before its first write.
            session.report(session.summary)
            session.commit()
        return before

    def _refuse_stale(self, resume: Any) -> None:
        """An answer that waited for the lease is for a question that was open when it came."""
        refusal, session = self.lease.first_refusal, self.session
        if refusal is None or not session.tip:
            return
        checkpoint, log = session.reader().linked("", session.tip)
        clock = Root.unpack(refusal.root, session.thread_id).clock
        pending = {question.id: question.tick for question in log.open_questions().values()}
        # In LangGraph 1.0, all the questions of one task have the same id.
        answered = {q.id for place, q in log.questions().items() if place in log.answers}
        names_one = isinstance(resume, dict) and not (pending.keys() - answered).isdisjoint(resume)
        if checkpoint.tasks and not names_one and all(tick > clock for tick in pending.values()):
            raise UnknownInterruptError(
                f"Thread {session.thread_id!r} did not take this resume value, because its "
                "question was answered while this call waited. Read the thread again.",
                reason="stale",
                pending_ids=list(pending),
            )

    def _refuse_repeated(self, resume: Any) -> None:
        """LangGraph would give a node's first answer, sent again by id, to its next question."""
        session = self.session
        if not isinstance(resume, dict) or not session.tip:
            return
        log = session.reader().linked("", session.tip).log
        pending, asked = log.open_questions(), log.questions()
        for (task, path), question in pending.items():
            first = asked.get((task, f"{path.rpartition('#')[0]}#0"), question)
            if first.id in resume and question.id not in resume:
                raise UnknownInterruptError(
                    f"Interrupt {first.id} of thread {session.thread_id!r} already has its answer. "
                    f"Its node now waits at interrupt {question.id}.",
                    reason="stale",
                    pending_ids=[question.id for question in pending.values()],
                )

    def _end(self, before: Summary, error: BaseException | None) -> Program[None]:
        def is_routine(converter: Converter, session: Session) -> bool:
            tip = converter.visit_at(session.tip)
            return error is None and tip is not None and not tip.checkpoint.tasks

        yield from self.writer.write(partial(self._report, before, error), self, is_routine)

    def _report(self, before: Summary, error: BaseException | None, converter: Converter) -> bool:
        session = self.session
        is_refused = isinstance(error, Exception) and not self.has_written
        self.tip = tip = self._tip(converter)
        if tip is not None and (not is_refused or isinstance(error, DRAINED)):
            is_drained = isinstance(error, DRAINED)
            is_failure = (
                error is not None and not is_drained and not isinstance(error, StreamClosed)
            )
            failure = standing_failure(tip)
            if (
                error is not None
                and is_failure
                and not (failure and failure.task in self._ran(tip))
            ):
                tip.append(session, [failed_event(WHOLE_STEP, error, 0, 0, 1, "node")])
            unfinished = self.request.drained_status if is_drained else "paused"
            self.ending = summary(tip, unfinished, with_failure=is_failure)
        if self.ending or session.summary != before:
            session.report(self.ending or before)
            session.summary = self.ending or before
        if error is None or self._thread_calls.close(lambda: None):
            session.release_with_next_commit()
        self.has_reported = True
        return False

    def _ran(self, tip: Visit) -> list[int]:
        assert self.lease.row is not None
        return tip.log.ran_since(Root.unpack(self.lease.row.root, self.writer.thread_id).clock)

    def _tip(self, converter: Converter) -> Visit | None:
        tick = self.session.tip
        if visit := converter.visit_at(tick):
            return visit
        reader = self.session.reader()
        return converter.restore(reader, reader.linked("", tick)) if tick else None

    # What the saver asks for.

    def completed(self, saved: Saved, converter: Converter) -> Saved:
        """The checkpoint with the run's context, and the whole values of its DeltaChannel keys."""
        self.has_written = True
        if self.request.on_step and not saved.namespace:
            self.request.on_step(saved.metadata.get("step", -1) + 1)
        if self._context and not saved.namespace:
            saved = saved._replace(shown={**saved.shown, CONTEXT_KEY: self._context.image()})
        keys = saved.delta_keys
        known = keys and self.definition.at(without_task_ids(saved.namespace))
        if not known or (parent := converter.visit(saved.namespace, saved.parent)) is None:
            return saved
        assert converter.reader is not None
        reader, point, whole = converter.reader(), Point(parent.checkpoint, parent.log), {}
        for key in keys:
            at, value = self._deltas.pop((saved.namespace, key), (None, None))
            if value is not None and at == saved.parent:
                value.advance(pending_writes(read_task_writes(reader, point, key)))
            else:
                history = delta_histories(reader, point, [key], with_own_writes=True)[key]
                value = known.delta_value(key, history, self._codec)
            if value is not None:
                self._deltas[saved.namespace, key], whole[key] = (saved.id, value), value.image()
        return saved._replace(channels={**saved.channels, **whole})

    def observed(self, batch: TaskWrites) -> TaskWrites:
        """The writes with their task's timing and calls. A subgraph may leave its calls to it."""
        self.has_written = True
        own = [namespace for namespace in list(self._calls) if batch.task_id in namespace]
        calls = [call for namespace in own for call in self._calls.pop(namespace, ())]
        timing = self._timings.pop(batch.task_id, None)
        # LangGraph tells no saver of a cache hit. It shows as a result of a task that never began.
        cached = self.definition.cached_nodes if timing is None and self._is_stepping else ()
        return batch._replace(timing=timing, calls=calls, cached_nodes=cached)

    # What LangChain reports, and asks for.

    def on_chain_start(
        self,
        serialized: Any,
        inputs: Any,
        *,
        run_id: UUID,
        name: str | None = None,
        tags: list[str] | None = None,
        metadata: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> None:
        self._is_stepping = True
        if name and is_task_call(name, metadata):
            site = self._calling_site()
            # A run around this one gets the same callback, and has its own record.
            judge_task_call(site and site._replace(outer=None), name)
        elif metadata and is_task_start(tags):
            task = self._running[run_id] = AttachedTask(self, metadata)
            started, _duration, attempts = self._timings.get(task.id) or Timing(now(), 0, 0)
            self._timings[task.id] = Timing(started, 0, attempts + 1)
            note_graph()

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        task = self._end_task(run_id)
        if task and self.request.on_result and task.log_name == task.namespace:  # Of this thread.
            self.request.on_result(task.namespace.rpartition("|")[0], task.node)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._end_task(run_id)

    def _end_task(self, run_id: UUID) -> AttachedTask | None:
        if task := self._running.pop(run_id, None):
            task.end()
            if timing := self._timings.get(task.id):
                self._timings[task.id] = timing._replace(duration=max(0, now() - timing.started))
        return task

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **_: Any) -> None:
        if isinstance(current_caller(), threading.Thread):
            self._thread_calls.begin()  # It raises once a stopped run has freed its thread.
            self._tools.add(run_id)

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        if run_id in self._tools:
            self._tools.remove(run_id)
            self._thread_calls.end()

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self.on_tool_end(None, run_id=run_id)

    def _calling_site(self) -> CallSite | None:
        return self.site(caller) if (caller := self.caller()) else None

    def site(self, caller: AttachedTask) -> CallSite | None:
        namespace, tape = caller.namespace, self.request.tape
        outer = self._outer
        if not (self._records_calls or tape or outer):
            return None
        task, path = 0, ""
        given = (var_child_runnable_config.get() or {}).get("configurable", {})
        parents = enclosing(given.get("checkpoint_map"), namespace)
        if tape and parents and (visit := self.writer.cached_visit(*list(parents.items())[-1])):
            parts = namespace.split("|")[depth(visit.checkpoint.namespace) :]
            if found := visit.roster.caller(parts):
                task, path = found.task, visit.path(found)
        timing, log = self._timings.get(caller.id), partial(self._log_call, caller.log_name)
        mirror = self.writer.mirror(namespace.rpartition("|")[0], "messages")
        return CallSite(
            run=self,
            tape=tape,
            classes=self.definition.classes,
            node=caller.node,
            task=task,
            path=path,
            step=caller.step,
            log=log if self._records_calls else None,
            log_always=log,
            execution=timing.started + timing.attempts if timing else 0,
            at_end=caller.endings.append,
            outer=outer if self._records_calls else outer and outer.unlogged(),
            context=self._context.digest if self._context else b"",
            freeze_messages=mirror.peek if mirror else freeze,
        )

    def _log_call(self, namespace: str, call: FrozenEntry) -> None:
        self._calls.setdefault(namespace, []).append(call)
