"""update_state: a checkpoint written by hand, as if a node had returned the values."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

from forkpoint.constants import END, START
from forkpoint.engine import chunks
from forkpoint.engine.blueprint import Task
from forkpoint.engine.channels import WriteFailure, apply_writes
from forkpoint.engine.effects import Program
from forkpoint.engine.frame import Frame, Outcome, Progress
from forkpoint.engine.holding import hold_thread, let_go, summary
from forkpoint.engine.loading import in_flight_links, load_state, load_tasks
from forkpoint.engine.planning import Plan, all_writes, in_write_order, interpret
from forkpoint.engine.recorder import Recorder
from forkpoint.engine.scope import Scope
from forkpoint.engine.snapshots import FindGraph, stored_namespace
from forkpoint.engine.steps import hold
from forkpoint.engine.tasks import route
from forkpoint.errors import ForkpointWarning, InvalidUpdateError, UnknownNodeError
from forkpoint.storage.events import Asked, Entered, Event, Log
from forkpoint.storage.forks import ancestry, call_of, new_nonce, now
from forkpoint.storage.reading import Point
from forkpoint.storage.records import Kind
from forkpoint.storage.session import Session
from forkpoint.storage.values import freeze, pack

_COPY, _INPUT = "__copy__", "__input__"


def update_state(
    frame: Frame,
    find_graph: FindGraph,
    values: Any,
    as_node: str | None,
    task_id: str | None,
) -> Program[dict[str, Any]]:
    update = _Update(frame)
    try:
        yield from hold_thread(frame.run, partial(update.load, find_graph))
        try:
            yield from update.write(values, as_node, task_id)
        except WriteFailure as failure:
            raise failure.error from failure.error.__cause__
    except BaseException:
        yield from let_go(frame, None, discard=True)
        raise
    frame = update.frame
    status = None if frame.namespace else summary(frame, "paused" if frame.tasks else "done")
    yield from let_go(frame, status)
    return chunks.checkpoint_config(
        frame.run.thread_id, frame.namespace, frame.checkpoint_id, frame.parents
    )


class _Update:
    recorder: Recorder

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self._log = Log()
        self._is_tip = True
        self._root: Point | None = None
        self._call: Entered | None = None
        self._grandparent: Point | None = None

    def load(self, find_graph: FindGraph, session: Session) -> None:
        frame, reader = self.frame, session.reader()
        namespace, checkpoint_id = frame.run.start
        if not namespace and checkpoint_id is None and not session.tip:
            self.recorder = frame.recorder = Recorder(frame, session)
            frame.step = -1
            return
        if not namespace and checkpoint_id is None:
            point = reader.linked("", session.tip)
        else:
            point = reader.require(stored_namespace(reader, namespace), checkpoint_id)
        checkpoint, self._log = point
        self._is_tip = checkpoint.tick == session.tip
        if nesting := checkpoint.nesting:
            if (blueprint := find_graph(reader, checkpoint)) is None:
                raise ValueError(
                    f"The subgraph that ran in namespace {namespace!r} cannot be found in this "
                    "graph. Add it as a node, or refer to it by name in the node's function."
                )
            frame = self.frame = Frame(blueprint, frame.run, frame.options)
            frame.namespace, frame.parents, frame.owner = nesting[:3]
            path = ancestry(reader, point)
            self._root, self._call = path[0], call_of(reader, path[-2], checkpoint)
            newest = reader.position(self._call)
            self._is_tip = newest is not None and newest.checkpoint.tick == checkpoint.tick
            frame.as_of = nesting.as_of or (0 if self._is_tip else checkpoint.tick)
        recorder = self.recorder = frame.recorder = Recorder(frame, session)
        load_state(recorder, reader, point, self._is_tip)
        # At a past checkpoint every task runs again, so what they did there is left out.
        load_tasks(recorder, reader, point if self._is_tip else Point(checkpoint, Log()))
        if self._is_tip:
            self._links = in_flight_links(reader, self._log)
        self._grandparent = reader.at(checkpoint.namespace, checkpoint.parent)
        frame.last_step = frame.step + frame.options.recursion_limit + 2

    _links: Any = {}  # noqa: RUF012

    def write(self, values: Any, as_node: str | None, task_id: str | None) -> Program[None]:
        frame = self.frame
        old_tasks, carried = frame.tasks, {}
        source: Any = "update"
        if as_node == _COPY and values is None:
            source = "fork"
            self.recorder.saved = self._grandparent and self._grandparent.checkpoint
        elif as_node == END and values is None:
            frame.values = apply_writes(
                frame.blueprint.channels, frame.values, all_writes(self._finished())
            )
            frame.tasks, frame.deferred = [], []
            frame.links = {**frame.links, **self._links}
        elif as_node == _INPUT:
            source = "input"
            writes, _ = interpret(frame.blueprint, "The update", values, is_input=True)
            frame.tasks = [Task(START, Kind.INPUT, None, writes)]
        else:
            as_node = self._author(as_node)
            carried = yield from self._act_as(as_node, values, task_id)
        if frame.namespace and not (
            self._is_tip
            and _names(frame.tasks) == _names(old_tasks)
            and as_node not in _names(old_tasks)
        ):
            self._withdraw_questions()
        draft = self.recorder.draft(frame.values, frame.tasks)
        frame.step, frame.nonce, frame.source = frame.step + 1, new_nonce(), source
        frame.progress = Progress()
        self.recorder.checkpoint(draft, author=as_node)
        self.recorder.log.note(*self._inherited(carried))

    def _author(self, as_node: str | None) -> str:
        blueprint = self.frame.blueprint
        if as_node is None:
            last = self.frame.last or [blueprint.entry]
            if len(last) > 1:
                raise InvalidUpdateError(
                    f"Nodes {', '.join(map(repr, last))} ran last, in parallel, so the update "
                    "could be from any of them. Say which with as_node."
                )
            as_node = last[0]
        if as_node not in blueprint.nodes:
            raise UnknownNodeError(
                f"An update cannot act as {as_node!r}, which is not a node. "
                f"Pass one of these as as_node: {blueprint.node_names()}."
            )
        return blueprint.nodes[as_node].name

    def _finished(self) -> list[Outcome]:
        return in_write_order(self.frame, self.frame.progress.outcomes.values())

    def _act_as(self, as_node: str, values: Any, task_id: str | None) -> Program[dict[int, int]]:
        """Set the frame's values and tasks. Return the new index of each task that goes on."""
        frame, channels = self.frame, self.frame.blueprint.channels
        node, old_tasks = frame.blueprint.nodes[as_node], frame.tasks
        replaced = self._replaced_task(as_node, task_id)
        if replaced is not None:
            frame.progress.outcomes.pop(replaced, None)
        finished = self._finished()
        own = Outcome(len(old_tasks))
        if node.to_writes:
            own.writes = node.to_writes(values)
        else:
            own.writes, own.routes = interpret(frame.blueprint, "The update", values)
        # As in a step, the update's routers do not see the work of parallel tasks.
        frame.tasks = [*old_tasks, Task(as_node)]
        yield from route(Scope(frame, own.index, node), own, frame.values)
        assert own.applied is not None
        for outcome in finished:
            if not outcome.routed:
                ran = frame.blueprint.nodes[old_tasks[outcome.index].node]
                seen = apply_writes(channels, frame.values, outcome.writes or ())
                asking = Outcome(outcome.index)
                asking.writes = own.writes
                yield from route(Scope(frame, outcome.index, ran), asking, seen)
                outcome.routes += asking.routes
        if finished:
            own.applied = apply_writes(
                channels, apply_writes(channels, frame.values, all_writes(finished)), own.writes
            )
        if replaced is not None and replaced not in self._log.finished:
            own.index, own.started = replaced, now()
            self.recorder.log.freeze([own])
            if own.error:
                raise own.error
            self.recorder.log.add([partial(self.recorder.log.finished, own)])
        frame.values, frame.tasks = own.applied, old_tasks
        return self._plan(as_node, own, replaced, finished)

    def _replaced_task(self, as_node: str, task_id: str | None) -> int | None:
        frame = self.frame
        pending = [
            i for i, t in enumerate(frame.tasks) if t.node == as_node and t.kind != Kind.HELD
        ]
        if task_id is not None:
            return next((index for index in pending if frame.task_id(index) == task_id), None)
        unfinished = [index for index in pending if index not in frame.progress.outcomes]
        return next(iter(unfinished), None)

    def _plan(
        self, as_node: str, own: Outcome, replaced: int | None, finished: list[Outcome]
    ) -> dict[int, int]:
        frame, plan = self.frame, Plan(self.frame)
        old_tasks, done = frame.tasks, {outcome.index: outcome for outcome in finished}
        skips = replaced is not None and as_node not in frame.last
        for index, task in enumerate(old_tasks):
            # Edges and routers are followed again. These tasks have no such way back.
            unrepeatable = task.kind not in (Kind.EDGE, Kind.SEND, Kind.INPUT)
            if (
                unrepeatable
                and task.node in frame.blueprint.nodes
                and not (skips and index == replaced)
            ):
                if task.kind == Kind.DEFERRED:
                    task = Task(task.node)  # noqa: PLW2901
                plan.add(task)
        # Edges that were taken already must not count towards a join a second time.
        joins = plan.joins
        plan.follow(as_node, own)
        if as_node in frame.last and not skips and any(t.kind == Kind.JOIN for t in old_tasks):
            plan.joins = joins
        tasks = plan.tasks()
        carried = _match(old_tasks, tasks, None if not skips else replaced)
        for index, outcome in done.items():
            held = Task(
                old_tasks[index].node, Kind.HELD, outcome.handler, [list(r) for r in outcome.routes]
            )
            frame.links = {**frame.links, **(outcome.links or {})}
            if index in carried:
                tasks[carried.pop(index)] = held
            else:
                tasks.append(held)
        self._warn_dropped(
            [
                i
                for i in range(len(old_tasks))
                if i not in carried and i not in done and i != replaced
            ],
            as_node,
        )
        frame.joins, frame.deferred, frame.tasks = plan.joins, plan.deferred, tasks
        if tasks and all(task.kind == Kind.HELD for task in tasks):
            plan = Plan(frame)
            for task in tasks:
                outcome = Outcome(0)
                hold(outcome, task)
                plan.follow(task.node, outcome)
            frame.last = sorted(set(_names(tasks)))
            frame.tasks, frame.joins, frame.deferred = plan.tasks(), plan.joins, plan.deferred
        return carried if self._is_tip else {}

    def _warn_dropped(self, dropped: list[int], as_node: str) -> None:
        begun = [
            self.frame.tasks[i].node
            for i in dropped
            if i in self._log.asked or i in self._log.failed
        ]
        if begun and self._is_tip and as_node in _names(self.frame.tasks):
            warnings.warn(
                f"The update as {as_node!r} ended the step, so {', '.join(map(repr, begun))} will "
                "not run. To go on with them, answer with Command(resume=...) instead.",
                ForkpointWarning,
                stacklevel=2,
            )

    def _inherited(self, carried: dict[int, int]) -> list[Event]:
        """What the tasks that go on take with them: open questions, and subgraphs' memories."""
        log, events = self._log, list[Event]()
        waiting = {task for task, _ in log.open_questions()}
        for _, event in log.entries:
            if event.task not in carried:
                continue
            if isinstance(event, Asked) and event.task in waiting:
                events.append(event._replace(task=carried[event.task], inherited=True))
            elif isinstance(event, Entered) and event.remembers:
                events.append(event._replace(task=carried[event.task]))
        for (task, _), answered in log.answers.items():
            if task in carried and task in waiting:
                events.append(answered._replace(task=carried[task], inherited=True))
        return events

    def _withdraw_questions(self) -> None:
        """The subgraph has moved, so earlier questions and answers are not for its next step."""
        session, root, call = self.recorder.session, self._root, self._call
        assert root is not None
        assert call is not None
        self.frame.slot = session.tick() << 24
        stale = (
            {question.id for question in self._log.questions().values()} if self._is_tip else None
        )
        events = []
        for task, asked in root.log.asked.items():
            inside = [
                q
                for q in asked.questions
                if (q.id in stale if stale is not None else q.path.startswith(call.path + "/"))
            ]
            if inside and not root.log.is_done(task):
                events.append(Asked(task, [q for q in asked.questions if q not in inside]))
        if events and root.checkpoint.tick == session.tip:
            session.stage_log(root.checkpoint, events)


def _names(tasks: list[Task]) -> list[str]:
    return [task.node for task in tasks]


def _match(old: list[Task], new: list[Task], skipped: int | None) -> dict[int, int]:
    """Pair old tasks with the same ones among the new: same node and, for a Send, same input."""

    def identity(task: Task) -> tuple[str, bytes | None]:
        sent = task.kind in Kind.SENT
        return task.node, pack(
            freeze(task.argument, f"the input of {task.node!r}")
        ) if sent else None

    free: dict[tuple[str, bytes | None], list[int]] = {}
    for index, task in reversed(list(enumerate(new))):
        if task.kind != Kind.HELD:
            free.setdefault(identity(task), []).append(index)
    return {
        index: places.pop()
        for index, task in enumerate(old)
        if index != skipped and task.kind != Kind.HELD and (places := free.get(identity(task)))
    }
