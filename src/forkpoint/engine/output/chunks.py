"""The chunks of each stream mode, in LangGraph's shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from forkpoint.constants import INTERRUPT, START, TAG_HIDDEN
from forkpoint.engine.channels import Write, select
from forkpoint.engine.frame import Frame, Scope
from forkpoint.engine.output.streams import Chunk
from forkpoint.engine.progress import TaskOutcome
from forkpoint.engine.subgraph_discovery import stores_subgraph
from forkpoint.storage.records import TaskKind, as_uuid
from forkpoint.types import Interrupt

_POSITION = ("checkpoint_id", "checkpoint_map", "checkpoint_ns")
_TASK_MODES = frozenset({"tasks", "debug"})
_CHECKPOINT_MODES = frozenset({"checkpoints", "debug"})


def checkpoint_config(
    thread_id: Any, namespace: str, checkpoint_id: str, parents: Mapping[str, str]
) -> dict[str, Any]:
    where = {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
    if parents:
        where["checkpoint_map"] = {**parents, namespace: checkpoint_id}
    return {"configurable": where}


def task_result(writes: Sequence[Write], keys: str | Sequence[str] | None) -> Any:
    """A task's writes as one value. A key that was written twice lists both."""
    if isinstance(keys, str):
        return next((value for key, value in reversed(writes) if key == keys), None)
    by_key: dict[str, list[Any]] = {}
    for key, value in writes:
        by_key.setdefault(key, []).append(value)
    return {key: all[0] if len(all) == 1 else {"$writes": all} for key, all in by_key.items()}


def state(frame: Frame, hold: bool = False) -> None:
    frame.has_output = True
    if frame.blueprint.ephemeral_keys:
        frame.last_output = frame.position.values
    if "values" in frame.streams.modes:
        shown = select(frame.position.values, frame.options.output_keys)
        frame.streams.emit(frame.nesting.namespace, "values", shown, hold)


def writes_output(frame: Frame, writes: Sequence[Write]) -> bool:
    keys = frame.options.output_keys
    shown = (keys,) if isinstance(keys, str) else keys
    return any(key in shown for key, _ in writes)


def step_ended(frame: Frame, writes: Sequence[Write]) -> None:
    if writes_output(frame, writes):
        state(frame)
    checkpoint(frame)


def checkpoint(frame: Frame) -> None:
    if frame.streams.modes.isdisjoint(_CHECKPOINT_MODES) or (recorder := frame.recorder) is None:
        return
    thread_id, parent_id = frame.run.thread_id, recorder.parent_id
    position, namespace, parents = frame.position, frame.nesting.namespace, frame.nesting.parents
    tasks = []
    for index in frame.start_order():
        if (task := position.tasks[index]).kind == TaskKind.HELD:
            continue
        id, asked = frame.task_id(index), recorder.interrupts(index)
        inside = None
        if stores_subgraph(frame.blueprint.nodes[task.node]):
            child = f"{namespace}|{task.node}:{id}".removeprefix("|")
            inside = {"configurable": {"thread_id": thread_id, "checkpoint_ns": child}}
        known: dict[str, Any] = {"interrupts": tuple(map(vars, asked))}
        if failed := recorder.log.stored.error_of(index):  # As in history, it outlives a retry.
            known = {"error": failed.text}
        elif (done := frame.progress.outcomes.get(index)) and done.is_done and done.writes:
            known = {"result": task_result(done.writes, frame.blueprint.state_keys), **known}
        tasks.append({"id": id, "name": task.node, **known, "state": inside})
    given = frame.options.config["configurable"]
    settings = {
        k: v for k, v in given.items() if k not in _POSITION and not str(k).startswith("__")
    }

    def config(id: str) -> dict[str, Any]:
        where = checkpoint_config(thread_id, namespace, id, parents)["configurable"]
        return {"configurable": {**settings, **where}}

    own = {"source": position.source, "step": position.step, "parents": dict(parents)}
    payload = {
        "config": config(frame.checkpoint_id),
        "parent_config": parent_id and config(parent_id),
        "values": select(position.values, frame.blueprint.state_keys),
        "metadata": {**frame.options.metadata, **own} if frame.progress.is_resumed else own,
        "next": [task["name"] for task in tasks],
        "tasks": tasks,
    }
    _report(frame, "checkpoints", "checkpoint", position.step, payload)


def wants_tasks(frame: Frame) -> bool:
    return not frame.streams.modes.isdisjoint(_TASK_MODES)


def task_started(scope: Scope, given: Any) -> None:
    payload = {"id": scope.id, "name": scope.name, "input": given, "triggers": scope.triggers}
    config = scope.frame.options.config
    metadata = {**config.get("metadata", {}), **scope.node.metadata}
    metadata = {
        k: v for k, v in metadata.items() if not k.startswith(("langgraph_", "checkpoint_"))
    }
    metadata.pop("thread_id", None)
    if tags := config.get("tags"):
        metadata["tags"] = list(tags)
    if metadata:
        payload["metadata"] = metadata
    _report(scope.frame, "tasks", "task", scope.frame.position.step + 1, payload)


def task_ended(
    frame: Frame,
    id: str,
    name: str,
    result: Any,
    error: BaseException | None = None,
    interrupts: Sequence[Interrupt] = (),
) -> None:
    asked = list(map(vars, interrupts))
    payload = {"id": id, "name": name, "error": error, "result": result, "interrupts": asked}
    _report(frame, "tasks", "task_result", frame.position.step + 1, payload, hold=bool(asked))


def cache_hit(frame: Frame, id: str, name: str, result: Any) -> None:
    """LangGraph's streams have no end for such a task, but a display of progress needs one."""
    listener, namespace = frame.run.request.listener, frame.nesting.namespace
    if listener and "debug" in listener.modes:
        ended = {"id": id, "name": name, "error": None, "result": result, "interrupts": []}
        event = _debug_event("task_result", frame.position.step + 1, {**ended, "cached": True})
        listener.put(Chunk(tuple(namespace.split("|")) if namespace else (), "debug", event))


def outcomes(frame: Frame, ended: Sequence[TaskOutcome]) -> None:
    """Report the last tasks of a step that went through."""
    frame.streams.release_held()
    for each in ended:
        outcome(frame, each)


def outcome(frame: Frame, ended: TaskOutcome, cached: bool = False) -> None:
    task = frame.position.tasks[ended.index]
    if not frame.streams.modes or task.node == START or task.kind == TaskKind.HELD:
        return
    name, writes = ended.handler or task.node, (ended.is_done and ended.writes) or []
    if ended.cached and ended.is_done:
        cached = True
        cache_hit(frame, frame.task_id(ended.index), name, dict(writes))
    hidden = TAG_HIDDEN in frame.options.config.get("tags", ())
    if ended.is_done and not hidden and "updates" in frame.streams.modes:
        chunk = {name: _update(writes, frame.options.output_keys)}
        if cached:
            chunk["__metadata__"] = {"cached": True}
        frame.streams.emit(frame.nesting.namespace, "updates", chunk)
    asked = ended.pause.args[0] if ended.pause else ()
    if asked:
        pause(frame, tuple(asked))
    if not (cached or hidden or (ended.pause and not asked)) and wants_tasks(frame):
        keys = frame.blueprint.state_keys
        result = task_result([w for w in writes if not isinstance(keys, str) or w[0] == keys], None)
        id = frame.task_id(ended.index)
        id = as_uuid(f"{id} handler") if ended.handler else id
        task_ended(frame, id, name, result, ended.error, asked)


def pause(frame: Frame, interrupts: tuple[Interrupt, ...]) -> None:
    streams = frame.streams
    if frame.caller is not None and not interrupts:
        return  # Only the root graph reports a breakpoint.
    streams.emit(frame.nesting.namespace, "updates", {INTERRUPT: interrupts}, hold=True)
    if interrupts and "values" in streams.modes:
        shown = select(frame.position.values, frame.options.output_keys)
        data = {**(shown if isinstance(shown, dict) else {}), INTERRUPT: interrupts}
        streams.emit(frame.nesting.namespace, "values", data, hold=True)


def _update(writes: Sequence[Write], keys: str | Sequence[str]) -> Any:
    if isinstance(keys, str):
        parts = [value for key, value in writes if key == keys]
    else:
        shown = [write for write in writes if write[0] in keys]
        merged = dict(shown)
        if len(merged) == len(shown):
            return merged or None
        parts = [{key: value} for key, value in shown]
    return parts if len(parts) > 1 else next(iter(parts), None)


def _report(
    frame: Frame, mode: str, kind: str, step: int, payload: Any, hold: bool = False
) -> None:
    frame.streams.emit(frame.nesting.namespace, mode, payload, hold)
    if "debug" in frame.streams.modes:
        frame.streams.emit(
            frame.nesting.namespace, "debug", _debug_event(kind, step, payload), hold
        )


def _debug_event(kind: str, step: int, payload: Any) -> dict[str, Any]:
    now = datetime.now(UTC).isoformat()
    return {"step": step, "timestamp": now, "type": kind, "payload": payload}
