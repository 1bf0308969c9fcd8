"""How a run begins: with new input, or by continuing, replaying or resuming a checkpoint."""

from __future__ import annotations

from functools import partial
from typing import Any

from forkpoint.codec import freeze
from forkpoint.constants import START
from forkpoint.engine.blueprint import PendingTask
from forkpoint.engine.calls.call_matching import Match
from forkpoint.engine.channels import apply_writes, plain_errors
from forkpoint.engine.driver.effects import CommitSession, Program, UseStore
from forkpoint.engine.frame import MAX_SUBGRAPH_DEPTH, Frame
from forkpoint.engine.loop.lease import hold_thread, summary
from forkpoint.engine.loop.restore import in_flight_links, load_state, load_tasks, require_nodes
from forkpoint.engine.loop.resume import Decision, Resumption, is_live
from forkpoint.engine.loop.routes import interpret
from forkpoint.engine.output import chunks
from forkpoint.engine.progress import StepProgress
from forkpoint.engine.subgraph_discovery import without_task_ids
from forkpoint.engine.untracked import Untracked
from forkpoint.errors import EmptyInputError, GraphRecursionError, UnknownThreadError
from forkpoint.storage.fork_writer import Forker, ancestry, can_run_in_place, new_nonce
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import TaskKind, digest
from forkpoint.storage.session import Session
from forkpoint.storage.task_log import Entered, Started
from forkpoint.types import Command


def open_frame(frame: Frame, given: Any) -> Program[bool]:
    """Put the frame at its first step. Return False if there is nothing to run."""
    with plain_errors:
        if frame.caller is not None:
            yield from _open_subgraph(frame, given)
        elif frame.run.saver is not None:
            return (yield from hold_thread(frame.run, partial(_open_thread, frame, given)))
        else:
            _begin(frame, given, new_nonce())
    return True


def _has_resume(given: Any) -> bool:
    return isinstance(given, Command) and hasattr(given, "_answers")


def _open_thread(frame: Frame, given: Any, session: Session) -> bool:
    frame.start_recording(session)
    reader = session.reader()
    namespace, checkpoint_id = frame.run.start
    if (
        isinstance(given, Command)
        and given.update is None
        and not (_has_resume(given) or given.goto)
    ):
        raise EmptyInputError(
            "This Command has no resume, update or goto, so there is nothing to do."
        )
    proceed = True
    if checkpoint_id is None and not session.tip:
        reader.explain_absence()
        _begin(frame, given, new_nonce())
    else:
        if checkpoint_id is None:
            path = [reader.linked("", session.tip)]
        else:
            path = ancestry(reader, reader.require(namespace, checkpoint_id))
        if given is None or isinstance(given, Command):
            proceed = _continue(frame, reader, path, given)
        else:
            point, is_tip = path[0], path[0].checkpoint.tick == session.tip
            load_state(frame, reader, point, is_tip)
            if point.checkpoint.tasks:
                _end_abandoned_step(frame)
            if is_tip and point.checkpoint.tasks:
                links = in_flight_links(reader, point.log)
                frame.position.links = {**frame.position.links, **links}
            _begin(frame, given, new_nonce())
    if proceed and frame.position.tasks:
        session.report(summary(frame, "running"))
    return proceed


def _end_abandoned_step(frame: Frame) -> None:
    for key in frame.blueprint.ephemeral_keys:
        frame.position.values.pop(key, None)


def _begin(frame: Frame, given: Any, nonce: int) -> None:
    """Write an input checkpoint on top of whatever state the frame has."""
    position = frame.position
    blueprint, thread_id = frame.blueprint, frame.run.thread_id
    if _has_resume(given):
        if frame.run.saver is None or frame.caller:
            raise RuntimeError(
                "Command(resume=...) needs the root graph, compiled with a checkpointer."
            )
        raise UnknownThreadError(
            f"There is no thread {thread_id!r} to resume. Check the thread_id and the database."
        )
    if given is None:
        owner = f"thread {thread_id!r} has" if frame.recorder else "there is"
        raise EmptyInputError(
            f"The input is None, and {owner} no checkpoint to continue from. Pass an input."
        )
    if blueprint.entry == START:
        # A parent hands a subgraph all of its state, so unknown keys get no warning.
        who = "" if frame.caller and isinstance(given, dict) else "The input"
        writes, routes = interpret(blueprint, who, given, is_input=not isinstance(given, Command))
        if any(route.kind in TaskKind.SENT for route in routes):
            raise ValueError(
                "The first input of a thread cannot Send. Send from a router on START."
            )
        position.tasks = [
            PendingTask(START, TaskKind.INPUT, [list(route) for route in routes] or None, writes)
        ]
    else:
        position.tasks = [PendingTask(blueprint.entry, TaskKind.INPUT, None, given)]
    position.deferred = [name for name in position.deferred if name in blueprint.nodes]
    frame.allow_steps_from(position.step)
    position.step += 1
    position.slot, position.nonce, position.source = 0, nonce, "input"
    frame.progress = StepProgress()
    frame.progress.input = given if type(given) is dict else None
    if recorder := frame.recorder:
        recorder.checkpoint(position, recorder.draft(position.values, position.tasks))
        chunks.checkpoint(frame)


def _continue(
    frame: Frame, reader: ThreadReader, path: list[Point], command: Command[Any] | None
) -> bool:
    session = frame.writer.session
    point, is_tip = path[0], path[0].checkpoint.tick == session.tip
    decision, is_named = Decision(), frame.run.start[1] is not None
    if command is not None and _has_resume(command):
        freeze(command.resume, "the answer")
        decision = Resumption(session, reader, path, is_named).decide(command.resume)
    # Naming a checkpoint asks for a replay, unless there is a command for the step at the head.
    stays = not is_named or (command is not None and is_live(session, reader, path))
    # A head that update_state or a fork has just written runs in place, with no further fork.
    is_fresh = point.checkpoint.source in ("update", "fork") and not point.log.answers
    stays = stays or (is_tip and is_fresh and len(path) == 1)
    if not decision.proceed:
        point = reader.linked("", session.tip)
    elif decision.reopen_at is not None:
        point = Forker(session, reader, frame.writer.metadata).reopen(point, decision.reopen_at)
    elif not (stays or decision.answers):
        point = Forker(session, reader, frame.writer.metadata).replay(path)
    # If the caller names such a head, it is still a replay: stored results are not reused.
    replays = is_named and command is None and point is path[0]
    from_step = path[0].checkpoint.step if decision.proceed else None
    _load_checkpoint(frame, reader, point, from_step, replays)
    if command is not None and decision.proceed:
        _apply_command(frame, command, decision)
    chunks.state(frame)
    chunks.checkpoint(frame)
    return decision.proceed


def _load_checkpoint(
    frame: Frame, reader: ThreadReader, point: Point, from_step: int | None, replays: bool = False
) -> None:
    """Load a checkpoint and, unless `from_step` is None, get ready to run it."""
    load_state(frame, reader, point, is_tip=True)
    is_upgraded = bool(
        frame.blueprint.upgrade_state
        and from_step is not None
        and point.checkpoint.tasks
        and frame.writer.state.differs_from(frame.position.values)
    )
    load_tasks(frame, reader, point, with_results=not replays)
    if from_step is None:
        return
    require_nodes(frame, point.checkpoint)
    frame.allow_steps_from(from_step)
    frame.progress.is_resumed = True
    if frame.caller and can_run_in_place(point):
        frame.writer.log.note(Started())
    if is_upgraded:
        frame.writer.amend(frame.position.values, frame.position.tasks)


def _apply_command(frame: Frame, command: Command[Any], decision: Decision) -> None:
    if frame.blueprint.entry == START:
        change: Any = Command(update=command.update, goto=command.goto, graph=command.graph)
        writes, routes = interpret(frame.blueprint, "The input Command", change)
        named = {task.node for task in frame.position.tasks if task.kind not in TaskKind.SENT}
        added = [task for task in routes if task.kind in TaskKind.SENT or task.node not in named]
        if writes or added:
            values = apply_writes(frame.blueprint.channels, frame.position.values, writes)
            frame.writer.amend(values, frame.position.tasks + added)
    if decision.answers:
        frame.writer.log.answered(decision.answers)
    elif decision.unaddressed:
        frame.run.questions.offer(lambda place: frame.writer.log.answered({place: command.resume}))


def _open_subgraph(frame: Frame, given: Any) -> Program[None]:
    caller, run = frame.caller, frame.run
    assert caller is not None
    if run.session is not None:
        run.session.check()
    if frame.depth > MAX_SUBGRAPH_DEPTH:
        raise GraphRecursionError(
            f"Node {caller.name!r} called a subgraph more than {MAX_SUBGRAPH_DEPTH} levels deep, "
            "which is the limit. If a graph calls itself, make that a loop in one graph."
        )
    above, nesting, label, number = caller.frame, frame.nesting, "0", 0
    is_node = not caller.is_routing and caller.node.action and caller.node.action.is_graph
    if outer := above.untracked:
        handed = outer.keys if is_node else outer.passed_in(given, above.position.values)
        frame.untracked = Untracked.of(frame.blueprint, handed)
    if not is_node:
        label, number = yield from Match(caller, None, (given,), frame.blueprint).wait()
        if frame.options.is_stateless:  # Any other subgraph commits before its first node.
            yield from run.save()
    label = run.questions.imported.name(caller.place_in_root, f"&{number}", label)
    nesting.path = f"{caller.path}/{label}"
    nesting.namespace = f"{caller.namespace}|{number}" if number else caller.namespace
    if frame.options.remembers:
        nesting.namespace = _persistent_namespace(above, without_task_ids(nesting.namespace))
    nesting.parents = {**above.nesting.parents, above.nesting.namespace: above.checkpoint_id}
    frame.position.links = above.position.links
    # Derived and not random, so that its tasks have the same ids after a crash.
    nonce = int.from_bytes(digest(f"{caller.id} {nesting.path}", 8))
    if frame.options.is_stateless or not (above.recorder and run.saver and run.session):
        _begin(frame, given, nonce)
        return
    recorder = frame.start_recording(run.session)
    call = above.progress.calls.get((caller.index, nesting.path))
    if call is None:
        with run.session.lock:
            recorder.line = owner = run.session.tick()
        remembers = frame.options.remembers
        call = Entered(caller.index, nesting.path, nesting.namespace, owner, remembers=remembers)
        above.recorder.log.note(call)
        above.progress.calls[caller.index, nesting.path] = call
        if nesting.namespace not in frame.position.links:
            nesting.owner = owner
            _begin(frame, given, nonce)
            return
    nesting.namespace, nesting.owner = call.namespace, call.owner
    yield CommitSession(run.saver, run.session)  # _reenter reads records that may be staged.
    yield UseStore(run.saver, partial(_reenter, frame, call, given, nonce))


def _persistent_namespace(above: Frame, namespace: str) -> str:
    """The namespace of a `checkpointer=True` subgraph, which survives a rename of its node."""
    renamed: dict[str, str] = {}
    frame: Frame | None = above
    while frame is not None:
        renamed |= frame.blueprint.renamed_nodes
        frame = frame.caller.frame if frame.caller else None

    def today(name: str) -> list[str]:
        return [renamed.get(part, part) for part in name.split("|")]

    known = (old for old in above.position.links if today(old) == today(namespace))
    return next(known, namespace) if renamed else namespace


def _reenter(frame: Frame, call: Entered, given: Any, nonce: int) -> None:
    reader = frame.writer.session.reader()
    if point := reader.position(call):
        _load_checkpoint(frame, reader, point, point.checkpoint.step)
        if frame.untracked and frame.blueprint.entry == START:
            # Untracked values were not stored, but the caller's input may still have them.
            writes, _ = interpret(frame.blueprint, "", given, is_input=True)
            frame.position.values.update(frame.untracked.live(writes))
        chunks.state(frame)
        chunks.checkpoint(frame)
        return
    frame.writer.line = call.owner
    if tick := frame.position.links.get(call.namespace):
        links, newest = frame.position.links, next(reader.pages(call.namespace, size=1))[0]
        memory = reader.linked(call.namespace, tick)
        load_state(frame, reader, memory, newest.tick == tick)
        if memory.checkpoint.tasks:
            _end_abandoned_step(frame)
        frame.position.links = links
    _begin(frame, given, nonce)
