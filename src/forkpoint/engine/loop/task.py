"""Running one task: its attempts, its error handler and its routers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

from forkpoint.engine import langgraph_values
from forkpoint.engine.blueprint import NodeSpec, PendingTask, View
from forkpoint.engine.channels import Values, apply_writes, plain_errors, try_writes
from forkpoint.engine.driver.effects import Program, Sleep
from forkpoint.engine.driver.node_call import Invoke
from forkpoint.engine.frame import Frame, Observer, Scope
from forkpoint.engine.loop.routes import after_writes, interpret, routes_from
from forkpoint.engine.node_cache import CacheEntry, policy_of
from forkpoint.engine.output import chunks
from forkpoint.engine.progress import TaskOutcome
from forkpoint.engine.recorder.in_place_edits import (
    before_reducers,
    clear_if_unedited,
    undo_attempt,
)
from forkpoint.errors import (
    AmbiguousCallError,
    GraphBubbleUp,
    GraphInterrupt,
    LeaseLostError,
    NodeError,
    ParentCommand,
    UnrecordedCallError,
    UnstorableValueError,
    is_invalid_resume,
)
from forkpoint.storage.fork_writer import now
from forkpoint.storage.records import TaskKind
from forkpoint.types import RetryPolicy, TimeoutPolicy

T = TypeVar("T")


def execute(frame: Frame, outcome: TaskOutcome) -> Program[TaskOutcome]:
    """Take a task as far as it goes. A failure or a pause is left in `outcome`, not raised."""
    node = frame.blueprint.nodes[frame.position.tasks[outcome.index].node]
    outcome.started, outcome.generation = now(), frame.progress.generation
    try:
        error = frame.progress.handled.get(outcome.index) if node.handler else None
        entry = None
        if error is None:
            if frame.options.cache is not None and outcome.writes is None:
                entry = yield from _look_up(Scope(frame, outcome.index, node))
            try:
                yield from _attempts(frame, node, outcome, entry)
            except Exception as failure:
                if node.handler is None or not _is_node_failure(failure):
                    raise
                error = failure
                yield from _note_handled(frame, outcome, error)
        if error is not None:
            yield from _handle(frame, node, outcome, error)
        elif entry:
            yield from _keep(entry, outcome)
        outcome.routed = True
    except GraphInterrupt as pause:
        outcome.pause, outcome.writes = pause, None
    except Exception as failure:
        outcome.error = failure
        if not isinstance(failure, GraphBubbleUp):
            part = "the router after" if outcome.stage == "route" else "node"
            failure.add_note(f"In {part} {node.name!r}, at step {frame.position.step + 1}.")
            if frame.untracked and frame.recorder:
                frame.untracked.explain(failure)
    if frame.recorder and not outcome.has_result and len(frame.position.tasks) > 1:
        clear_if_unedited(frame, outcome)
    outcome.duration = now() - outcome.started
    return outcome


def _look_up(scope: Scope) -> Program[CacheEntry | None]:
    """Look a task up in the cache before any attempt, so no retry or handler hides a bad key."""
    if (policy := policy_of(scope)) is None:
        return None
    try:
        given = task_input(scope.frame, scope.frame.position.tasks[scope.index], scope.node.view)
    except Exception:
        return None  # The node's attempt raises this again, as its own failure.
    entry = CacheEntry(scope, policy, ((given,), {}))
    yield from entry.look_up()
    return entry


def _keep(entry: CacheEntry, outcome: TaskOutcome) -> Program[None]:
    try:
        yield from entry.write()
        outcome.cache_entry = entry
    except UnstorableValueError:
        outcome.writes, outcome.stage = None, "node"
        raise


def _is_node_failure(error: Exception) -> bool:
    return not isinstance(
        error, GraphBubbleUp | LeaseLostError | UnrecordedCallError | AmbiguousCallError
    ) and not is_invalid_resume(error)


def wait_to_retry(scope: Scope, error: Exception) -> Program[bool]:
    """Wait out the back-off, and tell whether there is another attempt."""
    if not _is_node_failure(error):
        return False
    delay = retry_delay(scope.node.retry, error, scope.attempt)
    while delay is not None and not scope.frame.is_stopping():
        if delay <= 0:
            return True
        yield Sleep(min(delay, 0.25))
        delay -= 0.25
    return False


def _attempts(
    frame: Frame, node: NodeSpec, outcome: TaskOutcome, entry: CacheEntry | None
) -> Program[None]:
    while True:
        outcome.attempts += 1
        scope = Scope(frame, outcome.index, node)
        scope.attempt, scope.started = outcome.attempts, outcome.started
        try:
            if outcome.writes is None:
                yield from _run_node(scope, outcome, entry)
            if node.routers:
                is_alone = len(frame.position.tasks) == 1
                yield from route(scope, outcome, frame.position.values, is_alone)
            return
        except Exception as error:
            if not (yield from wait_to_retry(scope, error)):
                raise
            if outcome.writes is None and frame.recorder:
                undo_attempt(frame, outcome)
        finally:
            scope.ended = True


def task_input(frame: Frame, task: PendingTask, view: View) -> Any:
    if task.kind in TaskKind.WITH_ARGUMENT:
        return task.argument
    return frame.read(view, frame.position.values)


def _run_node(scope: Scope, outcome: TaskOutcome, entry: CacheEntry | None = None) -> Program[None]:
    frame, node = scope.frame, scope.node
    task = frame.position.tasks[scope.index]
    outcome.stage, outcome.generation = "node", frame.progress.generation
    outcome.frozen_writes = outcome.frozen_routes = outcome.applied = None
    if node.action is None:
        outcome.writes, outcome.returned = task.argument, frame.progress.input
        outcome.routes = [PendingTask(*route) for route in task.detail or ()]
        return
    if entry:
        if entry.is_hit:
            outcome.cached = True
            _take_output(scope, outcome, entry.value)
            entry.renew_message_ids(scope, outcome)
            return
        entry.watch(scope)
    timeout = node.timeout
    if task.kind in TaskKind.SENT and task.detail:
        run, idle, refresh_on = task.detail
        timeout = TimeoutPolicy(run_timeout=run, idle_timeout=idle, refresh_on=refresh_on)
    given = task_input(frame, task, node.view)
    try:
        output = yield from perform(
            scope, Invoke(scope, node.action, (given,), None, timeout), given
        )
    except ParentCommand as upward:
        command = upward.args[0]
        if getattr(upward, "target", None) is not frame:
            outcome.links = scope.links
            raise
        output = replace(command, graph=None)
    if scope.pushed:
        output = after_writes(scope.pushed, output)
    if entry:
        entry.capture(output)
    _take_output(scope, outcome, output)
    if entry:
        entry.drop_if_uncacheable(scope, outcome)


def _take_output(scope: Scope, outcome: TaskOutcome, output: Any) -> None:
    frame, node = scope.frame, scope.node
    assert node.action is not None
    outcome.links, outcome.returned = scope.links, output if type(output) is dict else None
    if node.to_writes:
        outcome.writes = node.to_writes(output)
        return
    # A subgraph returns all of its state, so its private keys get no warning.
    who = "" if node.action.is_graph and isinstance(output, dict) else node.title
    outcome.writes, outcome.routes = interpret(frame.blueprint, who, output)


def perform(scope: Scope, invoke: Invoke, given: Any) -> Program[Any]:
    """One call of the user's code, together with the @task and subgraph calls that it starts."""
    frame, call = scope.frame, _call_to_its_end(scope, invoke)
    if not frame.observers:
        return call
    parents = (scope.outer and scope.outer.observers) or frame.observers
    return observed(call, parents, invoke.action.name, given, frame, scope)


def observed(
    program: Program[T],
    parents: Sequence[Observer],
    name: str,
    given: Any,
    frame: Frame,
    scope: Scope | None = None,
) -> Program[T]:
    """Run a graph or, given its `scope`, a call of the user's code, under observers of its own."""
    observers: list[Observer] = []
    try:
        for parent in parents:
            observers.append((yield from parent.start(name, given, frame, scope)))  # noqa: PERF401
        (scope or frame).observers = observers
        output = yield from program
    except BaseException as error:
        for observer in observers:
            yield from observer.end(None, error)
        raise
    for observer in observers:
        yield from observer.end(output, None)
    return output


def _call_to_its_end(scope: Scope, invoke: Invoke) -> Program[Any]:
    try:
        try:
            output = yield invoke
        except BaseException as error:
            for finalizer in scope.finalizers:
                yield from finalizer(error)
            if isinstance(error, Exception) and langgraph_values.needs_langgraph(error):
                raise langgraph_values.native_error(error, scope.name, scope.frame) from error
            raise
        for finalizer in scope.finalizers:
            yield from finalizer(None)
        if scope.refusal:
            raise scope.refusal
    except BaseException:
        scope.ended = True
        raise
    return output


def route(
    scope: Scope, outcome: TaskOutcome, values: Values, is_final: bool = False
) -> Program[None]:
    """Ask the node's routers, which see its own writes but not those of its siblings.

    `is_final` if the task has no siblings, so that what they see is the next state.
    """
    frame, node = scope.frame, scope.node
    writes, channels = outcome.writes or [], frame.blueprint.channels
    outcome.stage = "apply"
    if outcome.applied is None:  # It is set if a router failed and is being asked again.
        with plain_errors:
            if is_final:
                before_reducers(frame, [outcome], writes)
                if outcome.error:  # Its result cannot be stored.
                    raise outcome.error
            apply = apply_writes if is_final else try_writes
            outcome.applied = apply(channels, values, writes, frame.blueprint.ephemeral_keys)
    values = outcome.applied
    outcome.stage, scope.is_routing = "route", True
    chosen: list[PendingTask] = []
    for router in node.routers:
        state = frame.read(router.view, values)
        if outcome.returned and router.is_unannotated and type(state) is dict:
            state = outcome.returned | state
        invoke = Invoke(scope, router.action, (state,))
        choice = yield from perform(scope, invoke, state)
        chosen += routes_from(frame.blueprint, node.name, router, choice)
    outcome.routes, outcome.frozen_routes = outcome.routes + chosen, None
    if not is_final:
        outcome.applied = None


def _note_handled(frame: Frame, outcome: TaskOutcome, error: Exception) -> Program[None]:
    frame.progress.handled[outcome.index] = error
    if chunks.wants_tasks(frame):
        name = frame.position.tasks[outcome.index].node
        chunks.task_ended(frame, frame.task_id(outcome.index), name, {}, error)
    if frame.recorder:
        undo_attempt(frame, outcome)
        frame.recorder.log.handled(outcome, error)
        # A handler may undo the node's work, so no crash after this may run the node again.
        yield from frame.run.save(wait=True)


def _handle(
    frame: Frame, node: NodeSpec, outcome: TaskOutcome, error: BaseException
) -> Program[None]:
    outcome.writes, outcome.routes, outcome.error, outcome.cached = None, [], None, False
    started = now()
    for attempt in count(1):
        scope = handler_scope(frame, outcome.index, node)
        scope.failure, scope.attempt, scope.started = NodeError(node.name, error), attempt, started
        try:
            yield from _run_node(scope, outcome)
            break
        except Exception as failure:
            if not (yield from wait_to_retry(scope, failure)):
                raise
            if frame.recorder:
                undo_attempt(frame, outcome)
    outcome.handler = scope.name


def handler_scope(frame: Frame, index: int, node: NodeSpec) -> Scope:
    assert node.handler is not None
    handler = NodeSpec(node.handler.name, node.handler, node.view, retry=node.handler_retry)
    return Scope(frame, index, node).within(handler, "handler")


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
