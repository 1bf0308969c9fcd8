"""Loading a stored checkpoint into a frame: its state, its tasks and what they have done."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from forkpoint.codec import pack
from forkpoint.constants import END, START
from forkpoint.engine.blueprint import PendingTask, has_stored_argument
from forkpoint.engine.calls.call_key import subgraph_key
from forkpoint.engine.channels import WriteFailure, initial_values, try_writes
from forkpoint.engine.frame import Frame
from forkpoint.engine.interrupts import Answer
from forkpoint.engine.loop.routes import all_writes, in_write_order
from forkpoint.engine.progress import TaskOutcome
from forkpoint.engine.recorder.state_tracker import read_writes
from forkpoint.engine.recorder.stored_errors import rebuilt_error
from forkpoint.errors import ForkpointError, ForkpointWarning, StoredClassError, UnknownNodeError
from forkpoint.storage.framing import damaged
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint, TaskKind, are_routes
from forkpoint.storage.task_log import Called, Entered, Invoked, Log, Returned


def load_state(frame: Frame, reader: ThreadReader, point: Point, is_tip: bool) -> None:
    """Load a checkpoint's state, but not its tasks."""
    checkpoint, blueprint = point.checkpoint, frame.blueprint
    position, recorder = frame.position, frame.writer
    assert frame.run.saver is not None
    if checkpoint.remainder is not None:
        require_whole_state(reader.thread_id, point)
    cache = frame.run.saver._cache
    state = cache.get(reader.thread_id, checkpoint) or reader.state(checkpoint)
    recorder.line = checkpoint.line if is_tip else recorder.session.clock
    recorder.stand_at(checkpoint, point.log)
    recorder.loaded_values = reader.values
    position.values.update(recorder.state.load(checkpoint, state, recorder.line))
    if blueprint.upgrade_state is not None:
        upgraded = blueprint.upgrade_state(position.values)
        if not isinstance(upgraded, dict):
            raise TypeError("upgrade_state must return the state's values as a dict.")
        position.values = {**initial_values(blueprint.channels), **upgraded}
    values = position.values
    with suppress(WriteFailure):  # The next checkpoint reports it.
        recorder.state.kept = recorder.state.capture(
            {key: value for key, value in values.items() if key not in state.images}
        )
    _warn_undeclared(frame, values)
    position.step, position.nonce = checkpoint.step, checkpoint.nonce
    position.source = checkpoint.source
    position.links = checkpoint.links or {}
    position.last = [_renamed(frame, name) for name in checkpoint.last]
    position.deferred = [_renamed(frame, name) for name in checkpoint.deferred or ()]
    position.joins = dict(_join(frame, *item) for item in (checkpoint.joins or {}).items())
    if checkpoint.nesting:
        position.slot = checkpoint.nesting.slot


def require_whole_state(thread_id: str, point: Point) -> None:
    """Refuse a checkpoint of LangGraph's whose state only that engine can complete."""
    if keys := point.checkpoint.delta_keys:
        problem = f"keeps {keys[0]!r} in a DeltaChannel, whose value is not in its checkpoints"
    elif any(event.is_update for event in point.log.written()):
        problem = "has a Command whose update or goto is not in its checkpoint yet"
    else:
        return
    raise ForkpointError(
        f"Thread {thread_id!r} comes from LangGraph, and {problem}. Go on with it on LangGraph's "
        "engine, with forkpoint.langgraph.attach, or import it with a forkpoint graph as --app."
    )


def _warn_undeclared(frame: Frame, keys: Iterable[str]) -> None:
    blueprint = frame.blueprint
    for key in keys:
        if key not in blueprint.channels and ("stored", key) not in blueprint.warned_keys:
            blueprint.warned_keys.add(("stored", key))
            warnings.warn(
                f"Thread {frame.run.thread_id!r} holds state key {key!r}, which the schema no "
                "longer has, so no node sees it. It stays stored. To rename or drop it, compile "
                "with upgrade_state=.",
                ForkpointWarning,
                stacklevel=2,
            )


def load_tasks(frame: Frame, reader: ThreadReader, point: Point, with_results: bool = True) -> None:
    """Load a checkpoint's tasks, with the results, calls and resume values in its log."""
    (checkpoint, log), recorder, progress = point, frame.writer, frame.progress
    reader.values.fetch(point.task_values())
    tasks = [
        PendingTask(task) if isinstance(task, str) else PendingTask(*task)
        for task in checkpoint.tasks
    ]
    recorder.arguments = reader.arguments(checkpoint, sum(map(has_stored_argument, tasks)))
    arguments = iter(recorder.arguments)
    frame.position.tasks = []
    for task in tasks:
        argument = recorder.thaw(next(arguments)) if has_stored_argument(task) else None
        if task.kind == TaskKind.HELD:
            argument = [list(route) for route in _routes(frame, argument)]
        elif task.node == START and not has_stored_argument(task):
            argument = read_writes(checkpoint.input or (), recorder.read)
            recorder.state.share_writes(checkpoint.input or (), reader.values)
        frame.position.tasks.append(
            task._replace(node=_renamed(frame, task.node), argument=argument)
        )
    if with_results:
        _load_results(frame, log)
    progress.calls = {(call.task, call.path): call for call in log.calls()}
    for _, event in log.entries:
        if isinstance(event, Returned) and with_results:
            progress.returned[event.task, event.path] = (
                partial(recorder.read, event.value),
                event.links,
            )
        elif isinstance(event, Invoked):
            progress.invoked.setdefault((event.task, event.path), []).append(event)
        elif isinstance(event, Called) and event.kind == "task" and not progress.invoked:
            progress.format_1_keys.setdefault((event.task, event.key), []).append(event.path)
        elif isinstance(event, Entered) and not progress.invoked:
            _load_format_1_call(frame, reader, event)
    for index, failed in log.handled.items():
        progress.handled[index] = RuntimeError(failed.text)
        with suppress(StoredClassError):
            if failed.exception is not None:
                progress.handled[index] = rebuilt_error(recorder.read(failed.exception))
    root_task = frame.caller.root.index if frame.caller else None
    frame.run.questions.imported.load(log, root_task, reader.values.image)
    if not frame.nesting.namespace:
        _load_answers(frame, log)


def _load_format_1_call(frame: Frame, reader: ThreadReader, call: Entered) -> None:
    """Format 1 logged no digest of a subgraph's input, but the subgraph stored that input."""
    node = frame.blueprint.nodes.get(frame.position.tasks[call.task].node)
    if node is None or (node.action and node.action.is_graph):
        return  # A subgraph that is the node itself needs no matching.
    point = reader.position(call)
    while point and point.checkpoint.source != "input":
        point = reader.at(call.namespace, point.checkpoint.parent)
    if point is None:
        return
    checkpoint, thaw = point.checkpoint, frame.writer.thaw
    reader.values.fetch(point.task_values())
    with suppress(StoredClassError):
        if checkpoint.arguments is None:
            given = read_writes(checkpoint.input or (), lambda v: thaw(reader.values.image(v)))
        else:
            given = thaw(reader.arguments(checkpoint, 1)[0])
        key = subgraph_key(reader.fingerprint(checkpoint), given)
        frame.progress.format_1_keys.setdefault((call.task, key), []).append(call.path)


def _load_results(frame: Frame, log: Log) -> None:
    recorder, outcomes = frame.writer, frame.progress.outcomes
    assert recorder.loaded_values is not None
    for index, finished in log.finished.items():
        if frame.position.tasks[index].node == START:
            continue  # Its writes are its argument.
        outcome = outcomes[index] = TaskOutcome(index)
        outcome.writes = read_writes(finished.writes, recorder.read)
        outcome.routes = _routes(frame, recorder.read(finished.routes) if finished.routes else [])
        outcome.handler, outcome.links = finished.handler, finished.links
        outcome.routed = finished.routed
        outcome.logged = log.is_done(index)
        recorder.state.share_writes(finished.writes, recorder.loaded_values)
    if frame.blueprint.upgrade_state is not None:
        _drop_outdated(frame)
    refused = [index for index in log.unsettled if log.failed[index].stage == "apply"]
    if refused:
        # If a new reducer takes these writes, their work is kept. If not, the nodes run again.
        try:
            writes = all_writes(in_write_order(frame, outcomes.values()))
            try_writes(frame.blueprint.channels, frame.position.values, writes)
        except WriteFailure:
            for index in refused:
                outcomes.pop(index, None)
    _warn_undeclared(frame, (key for key, _ in all_writes(outcomes.values())))
    state, image = recorder.state, recorder.loaded_values.image
    edits = {key: image(stored) for key, stored in log.edits(outcomes).items()}
    state.kept |= edits
    frame.position.values.update({key: recorder.thaw(edit) for key, edit in edits.items()})


def _routes(frame: Frame, stored: Any) -> list[PendingTask]:
    if not are_routes(stored):
        raise damaged(str(frame.run.thread_id), "a finished task has senseless routes")
    return [PendingTask(_renamed(frame, name), *rest) for name, *rest in stored]


def _drop_outdated(frame: Frame) -> None:
    """Drop finished results that write to a removed key, since `upgrade_state` never sees them."""
    outcomes = frame.progress.outcomes
    for index, outcome in list(outcomes.items()):
        if gone := [key for key, _ in outcome.writes or () if key not in frame.blueprint.channels]:
            del outcomes[index]
            node = frame.position.tasks[index].node
            warnings.warn(
                f"Node {node!r} had finished, but wrote {gone[0]!r}, which the "
                "state no longer has. It runs again with today's code.",
                ForkpointWarning,
                stacklevel=2,
            )


def _load_answers(frame: Frame, log: Log) -> None:
    questions, asked = frame.run.questions, log.questions()
    assert frame.writer.loaded_values is not None
    for place, answered in log.answers.items():
        assert answered.value is not None
        question = None
        if answered.inherited and place in asked:
            question = pack(frame.writer.loaded_values.image(asked[place].value))
        questions.answers[place] = Answer(partial(frame.writer.read, answered.value), question)
    for task, event in log.asked.items():
        if not event.inherited:
            questions.asked.update({(task, q.path): q for q in event.questions})
            questions.first_asked.update({q.id: q.tick for q in event.questions})


def require_nodes(frame: Frame, checkpoint: Checkpoint) -> None:
    """Refuse to go on if the graph has lost a node that the thread is waiting for."""
    nodes = frame.blueprint.nodes
    routes = [route for outcome in frame.progress.outcomes.values() for route in outcome.routes]
    needed = [*(task.node for task in [*frame.position.tasks, *routes]), *frame.position.deferred]
    for name, arrived in frame.position.joins.items() if frame.position.tasks else ():
        needed += [*arrived, name.rpartition(":")[2]]
    if missing := [name for name in dict.fromkeys(needed) if name not in nodes and name != END]:
        raise UnknownNodeError(
            f"Thread {frame.run.thread_id!r} is waiting at step {checkpoint.step} for node "
            f"{missing[0]!r}, which this graph does not have. If it was renamed, compile with "
            f"renamed_nodes={{{missing[0]!r}: 'new name'}}; otherwise skip it with "
            f"update_state(..., as_node=...). The nodes are: {frame.blueprint.node_names()}."
        )


def in_flight_links(reader: ThreadReader, log: Log) -> Mapping[str, int]:
    """The latest checkpoint of each `checkpointer=True` subgraph in a step that is abandoned."""
    links: dict[str, int] = {}
    for call in log.calls():
        if point := reader.position(call):
            links.update(point.checkpoint.links or {})
            links.update(in_flight_links(reader, point.log))
            if call.remembers:
                links[call.namespace] = point.checkpoint.tick
    return links


def _renamed(frame: Frame, name: str) -> str:
    return frame.blueprint.renamed_nodes.get(name, name)


def _join(frame: Frame, name: str, arrived: Sequence[str]) -> tuple[str, list[Any]]:
    """A join is named after its nodes, so its name follows theirs."""
    arrived = [_renamed(frame, source) for source in arrived]
    target = _renamed(frame, name.rpartition(":")[2])
    source = frame.blueprint.nodes.get(arrived[0])
    joins = [
        j
        for j in (source.joins if source else ())
        if j.target == target and j.sources >= set(arrived)
    ]
    if joins and all(join.name != name for join in joins):
        name = joins[0].name
    return name, arrived
