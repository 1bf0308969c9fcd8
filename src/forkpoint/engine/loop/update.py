"""update_state: a checkpoint written by hand, as if a node had returned the values."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from hashlib import blake2b
from typing import Any

from forkpoint.codec import freeze, pack
from forkpoint.constants import END, START
from forkpoint.engine.blueprint import NodeSpec, PendingTask, View
from forkpoint.engine.channels import Values, apply_writes, plain_errors, try_writes
from forkpoint.engine.driver.effects import Program
from forkpoint.engine.frame import Frame, Scope
from forkpoint.engine.loop.lease import abandon, hold_thread, release_thread, summary
from forkpoint.engine.loop.restore import in_flight_links, load_state, load_tasks
from forkpoint.engine.loop.routes import Plan, all_writes, in_write_order, interpret
from forkpoint.engine.loop.task import route
from forkpoint.engine.output import chunks
from forkpoint.engine.output.snapshots import FindGraph, stored_namespace
from forkpoint.engine.progress import StepProgress, TaskOutcome
from forkpoint.errors import ForkpointWarning, InvalidUpdateError, UnknownNodeError
from forkpoint.storage.fork_writer import ancestry, call_of, new_nonce, now
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint, Source, TaskKind, task_node
from forkpoint.storage.session import Session
from forkpoint.storage.task_log import Asked, Entered, Event, Invoked, Log, Returned

_COPY, _INPUT = "__copy__", "__input__"
# An update as a node follows its edges and routers again, which plans only these kinds of task.
_PLANNED_AGAIN = (TaskKind.EDGE, TaskKind.SEND, TaskKind.INPUT)


def update_state(
    frame: Frame, find_graph: FindGraph, values: Any, as_node: str | None, task_id: str | None
) -> Program[dict[str, Any]]:
    try:
        update = yield from hold_thread(frame.run, partial(_Update, frame, find_graph, as_node))
        with plain_errors:
            yield from update.write(values, as_node, task_id)
        frame, nesting = update.frame, update.frame.nesting
        status = summary(frame, "paused" if frame.position.tasks else "done")
        yield from release_thread(frame, None if nesting.namespace else status)
    except BaseException:
        yield from abandon(frame.run)
        raise
    thread_id = frame.run.thread_id
    return chunks.checkpoint_config(
        thread_id, nesting.namespace, frame.checkpoint_id, nesting.parents
    )


class _Update:
    def __init__(
        self, frame: Frame, find_graph: FindGraph, as_node: str | None, session: Session
    ) -> None:
        """Read all that the update needs, so that writing it does not wait for the store."""
        reader, (namespace, checkpoint_id) = session.reader(), frame.run.start
        point = None
        if namespace or checkpoint_id is not None:
            point = reader.require(stored_namespace(reader, namespace), checkpoint_id)
        elif session.tip:
            point = reader.linked("", session.tip)
        reader.explain_absence()
        self.frame = frame
        self._log = point.log if point else Log()
        self._is_tip = point is None or point.checkpoint.tick == session.tip
        self._enclosing: tuple[Point, int, str] | None = None
        """For a subgraph: the root graph's checkpoint and task, and the path to the call."""
        self._links: Mapping[str, int] = {}
        self._grandparent: Checkpoint | None = None
        self._finished_work: list[tuple[int, str]] = []
        if point and point.checkpoint.nesting:
            self._enter_subgraph(reader, point, find_graph)
        self._recorder = self.frame.start_recording(session)
        self.frame.position.step = -1
        if point:
            checkpoint = point.checkpoint
            load_state(self.frame, reader, point, self._is_tip)
            # At a past checkpoint every task runs again, so what they did there is left out.
            load_tasks(self.frame, reader, point if self._is_tip else Point(checkpoint, Log()))
            if self._is_tip:
                self._finished_work = list(_finished_work(reader, point.log))
            if as_node == END and self._is_tip:
                self._links = in_flight_links(reader, point.log)
            if as_node == _COPY and (above := reader.at(checkpoint.namespace, checkpoint.parent)):
                self._grandparent = above.checkpoint
        self.frame.allow_steps_from(self.frame.position.step)

    def _enter_subgraph(self, reader: ThreadReader, point: Point, find_graph: FindGraph) -> None:
        checkpoint, nesting = point.checkpoint, point.checkpoint.nesting
        assert nesting is not None
        if (blueprint := find_graph(reader, checkpoint)) is None:
            raise ValueError(
                f"The subgraph that ran in namespace {nesting.namespace!r} cannot be found in "
                "this graph. Add it as a node, or refer to it by name in the node's function."
            )
        path = ancestry(reader, point)
        call = call_of(reader, path[-2], checkpoint)
        newest = reader.position(call)
        self._enclosing = path[0], call_of(reader, path[0], path[1].checkpoint).task, call.path
        self._is_tip = newest is not None and newest.checkpoint.tick == checkpoint.tick
        frame = self.frame = Frame(blueprint, self.frame.run, self.frame.options)
        frame.nesting.namespace, frame.nesting.parents, frame.nesting.owner = nesting[:3]
        frame.position.as_of = nesting.as_of or (0 if self._is_tip else checkpoint.tick)

    def write(self, values: Any, as_node: str | None, task_id: str | None) -> Program[None]:
        frame, recorder, position = self.frame, self._recorder, self.frame.position
        waiting = [task.node for task in position.tasks]
        source: Source = "update"
        inherited: list[Event] = []
        if as_node == _COPY and values is None:
            source, recorder.saved = "fork", self._grandparent
        elif as_node == END and values is None:
            finished = all_writes(in_write_order(frame, frame.progress.outcomes.values()))
            position.values = apply_writes(frame.blueprint.channels, position.values, finished)
            position.links = {**position.links, **self._links}
            plan = Plan(frame)  # With nothing else left, the deferred nodes are due.
            position.tasks = plan.tasks()
            position.joins, position.deferred = plan.joins, plan.deferred
        elif as_node == _INPUT:
            writes, _ = interpret(frame.blueprint, "The update", values, is_input=True)
            source, position.tasks = ("input", [PendingTask(START, TaskKind.INPUT, None, writes)])
        else:
            has_begun = self._is_tip and bool(self._log.asked or self._log.failed)
            update = _NodeUpdate(frame, as_node, task_id, has_begun)
            position.values = yield from update.apply(values)
            self._log_as_result(update)
            update.plan()
            as_node = update.node
            if self._is_tip:
                inherited = self._inherited(update.carried)
                self._warn_repeated_work(waiting, update.carried)
        same_step = [task.node for task in position.tasks] == waiting and as_node not in waiting
        if self._enclosing and not (self._is_tip and same_step):
            self._withdraw_questions(*self._enclosing)
        elif self._enclosing:
            self._inherit_answers(*self._enclosing)
        draft = recorder.draft(position.values, position.tasks)
        position.step += 1
        position.nonce, position.source = new_nonce(), source
        frame.progress = StepProgress()
        recorder.checkpoint(position, draft, author=as_node)
        recorder.log.note(*inherited)

    def _log_as_result(self, update: _NodeUpdate) -> None:
        """An update in place of a task that has no result shows as that task's result."""
        log, index = self._log, update.replaced
        if index is None or index in log.finished or not self._is_tip or not update.outcome.writes:
            return
        writer, outcome = self._recorder.log, update.outcome
        outcome.started = now()
        writer.freeze([outcome])
        if outcome.error:
            raise outcome.error
        writer.add([partial(writer.result, outcome)])

    def _warn_repeated_work(self, nodes: list[str], carried: Mapping[int, int]) -> None:
        again = [(nodes[task], name) for task, name in self._finished_work if task in carried]
        if again:
            outer, inner = (
                ", ".join(map(repr, dict.fromkeys(part))) for part in zip(*again, strict=True)
            )
            warnings.warn(
                f"This update starts node {outer} of thread {self.frame.run.thread_id!r} afresh, "
                f"so {inner}, which had finished inside it, will run again. To keep that work, "
                "resume with Command(update=...) instead, or update a subgraph by its own config.",
                ForkpointWarning,
                stacklevel=2,
            )

    def _inherited(self, carried: Mapping[int, int]) -> list[Event]:
        """The log entries that unfinished tasks keep: open interrupts, and persistent subgraphs."""
        log, events = self._log, list[Event]()
        asking = {task for task, _ in log.open_questions() if task in carried}
        for _, event in log.entries:
            if isinstance(event, Asked | Invoked) and event.task in asking:
                events.append(event._replace(task=carried[event.task], inherited=True))
            elif isinstance(event, Entered) and event.remembers and event.task in carried:
                events.append(event._replace(task=carried[event.task]))
        answers = [answered for answered in log.answers.values() if answered.task in asking]
        return events + [a._replace(task=carried[a.task], inherited=True) for a in answers]

    def _inherit_answers(self, root: Point, task: int, path: str) -> None:
        """Keep the subgraph's resume values, each only while its interrupt has the same value."""
        session, inside = self._recorder.session, f"{path}/{self.frame.position.slot}."
        answers = [
            a for a in root.log.answers.values() if a.task == task and a.path.startswith(inside)
        ]
        if answers and root.checkpoint.tick == session.tip:
            session.stage_log(root.checkpoint, [a._replace(inherited=True) for a in answers])

    def _withdraw_questions(self, root: Point, task: int, path: str) -> None:
        """Close the subgraph's interrupts, since the update has moved it to another step."""
        session = self._recorder.session
        self.frame.position.slot = session.tick() << 24
        asked = root.log.asked.get(task)
        if asked and root.checkpoint.tick == session.tip and not root.log.is_done(task):
            kept = [q for q in asked.questions if not q.path.startswith(f"{path}/")]
            session.stage_log(root.checkpoint, [Asked(task, kept)])


def _finished_work(reader: ThreadReader, log: Log) -> Iterator[tuple[int, str]]:
    """The @task calls and subgraph nodes that have finished inside each unfinished task."""
    for _, event in log.entries:
        if log.is_done(event.task):
            continue
        if isinstance(event, Returned):
            yield event.task, event.name
        elif (
            isinstance(event, Entered) and not event.remembers and (point := reader.position(event))
        ):
            pages = reader.pages(event.namespace, event.owner)
            steps = (
                c for page in pages for c in page if c.nesting and c.nesting.owner == event.owner
            )
            names = [name for step in (*steps, point.checkpoint) for name in step.last]
            names += [task_node(point.checkpoint.tasks[task]) for task in point.log.finished]
            names += [name for _, name in _finished_work(reader, point.log)]
            yield from ((event.task, name) for name in names if name != START)


class _NodeUpdate:
    """Computes the state and the next tasks after `update_state(as_node=...)`.

    The step may be half done, and the results of its finished tasks are kept.
    """

    def __init__(
        self, frame: Frame, as_node: str | None, task_id: str | None, has_begun: bool
    ) -> None:
        """`has_begun` if a task of the pending step has paused or failed."""
        self._frame = frame
        self._node = _author(frame, as_node)
        self.node = self._node.name
        self.replaced = self._pending_task(task_id)
        """The unfinished task whose result the update stands for."""
        self.outcome = TaskOutcome(
            len(frame.position.tasks) if self.replaced is None else self.replaced
        )
        if self.node not in frame.blueprint.nodes:
            self.outcome.handler = self.node
        in_step = any(task.node == self.node for task in frame.position.tasks)
        self._joins_step = in_step and (task_id is not None or self.node not in frame.position.last)
        """Whether it acts as a task of the pending step, and not as one that led to that step."""
        self._has_begun = has_begun
        others = [o for o in frame.progress.outcomes.values() if o.index != self.replaced]
        self._finished = in_write_order(frame, others)
        self.carried: dict[int, int] = {}
        """The new index of each unfinished task that goes on."""

    def _pending_task(self, task_id: str | None) -> int | None:
        frame = self._frame
        for index, task in enumerate(frame.position.tasks):
            if task.node == self.node and task.kind != TaskKind.HELD:
                unfinished = index not in frame.progress.outcomes
                if unfinished if task_id is None else frame.task_id(index) == task_id:
                    return index
        return None

    def apply(self, update: Any) -> Program[Values]:
        """Ask the routers, and return the state with the finished work and then the update."""
        frame, own = self._frame, self.outcome
        node, channels = self._node, frame.blueprint.channels
        if node.to_writes:
            own.writes = node.to_writes(update)
        else:
            own.writes, own.routes = interpret(frame.blueprint, "The update", update)
        # As in a step, a router does not see the work of parallel tasks.
        tasks = frame.position.tasks
        frame.position.tasks = [*tasks, PendingTask(self.node)]
        if node.routers:
            yield from route(Scope(frame, own.index, node), own, frame.position.values)
        frame.position.tasks = tasks
        for outcome in self._finished:
            if not outcome.routed:  # Its router failed, and may succeed on the updated state.
                scope = Scope(
                    frame, outcome.index, frame.blueprint.nodes[tasks[outcome.index].node]
                )
                asking = TaskOutcome(outcome.index)
                asking.writes = own.writes
                yield from route(
                    scope, asking, try_writes(channels, frame.position.values, outcome.writes or [])
                )
                outcome.routes += asking.routes
        values = apply_writes(channels, frame.position.values, all_writes(self._finished))
        return apply_writes(channels, values, own.writes)

    def plan(self) -> None:
        """Set the frame's next tasks."""
        frame = self._frame
        for outcome in self._finished:
            frame.position.links = {**frame.position.links, **(outcome.links or {})}
        frame.position.tasks = self._rest_of_step() if self._joins_step else self._step_again()
        if frame.position.tasks and all(
            task.kind == TaskKind.HELD for task in frame.position.tasks
        ):
            plan = Plan(frame)
            for index, task in enumerate(frame.position.tasks):
                plan.follow(task.node, TaskOutcome.held(index, task))
            frame.position.tasks, frame.position.joins, frame.position.deferred = (
                plan.tasks(),
                plan.joins,
                plan.deferred,
            )

    def _held(self, task: PendingTask, outcome: TaskOutcome) -> PendingTask:
        routes = [list(route) for route in outcome.routes]
        return PendingTask(task.node, TaskKind.HELD, [outcome.handler, _identity(task)[1]], routes)

    def _goes_on(self, task: PendingTask) -> bool:
        return task.kind not in _PLANNED_AGAIN and task.node in self._frame.blueprint.nodes

    def _leads_to(self, task: PendingTask) -> bool:
        """Whether the update's own routes decide about this task."""
        if task.node not in self._frame.blueprint.nodes:
            return True
        if task.kind in TaskKind.SENT:
            return any(route.node == task.node for route in self.outcome.routes)
        return any(task.node in (r.path_map or {}).values() for r in self._node.routers)

    def _rest_of_step(self) -> list[PendingTask]:
        """The update is one more result of the step, whose other tasks go on if it has begun."""
        old, done = (
            self._frame.position.tasks,
            {outcome.index: outcome for outcome in self._finished},
        )
        tasks = []
        for index, task in enumerate(old):
            if index in done and not (task.node == self.node and not done[index].routed):
                tasks.append(self._held(task, done[index]))
            elif index == self.replaced or index in done:
                continue
            elif self._goes_on(task) or (
                (self._has_begun or done) and task.node in self._frame.blueprint.nodes
            ):
                self.carried[index] = len(tasks)
                tasks.append(task)
        own = PendingTask(self.node) if self.replaced is None else old[self.replaced]
        return [*tasks, self._held(own, self.outcome)]

    def _step_again(self) -> list[PendingTask]:
        """The update decides anew which step comes next. Work that is finished stays so."""
        frame, old = self._frame, self._frame.position.tasks
        plan = Plan(frame)
        # After a parallel step no one node leads to all the tasks, and none that began may be lost.
        keeps_all = (
            self._has_begun and len(frame.position.last) > 1 and self.node in frame.position.last
        )
        for task in old:
            if self._goes_on(task) or (keeps_all and not self._leads_to(task)):
                plan.add(task)
        plan.follow(self.node, self.outcome)
        tasks = _without_held(plan.tasks())
        # A join whose target is pending is full, so the update does not begin its next round.
        full = {task.detail for task in old if task.kind == TaskKind.JOIN}
        # A node that ran last has already counted towards its joins.
        if not (full and self.node in frame.position.last):
            frame.position.joins = {
                name: came for name, came in plan.joins.items() if name not in full
            }
        frame.position.deferred = plan.deferred
        self.carried = _match(old, tasks)
        for outcome in self._finished:
            held = self._held(old[outcome.index], outcome)
            if outcome.index in self.carried:
                tasks[self.carried.pop(outcome.index)] = held
            else:
                tasks.append(held)
        return tasks


def _author(frame: Frame, as_node: str | None) -> NodeSpec:
    blueprint = frame.blueprint
    if as_node is None:
        last = frame.position.last or [blueprint.entry]
        if len(last) > 1:
            raise InvalidUpdateError(
                f"Nodes {', '.join(map(repr, last))} ran last, in parallel, so the update "
                "could be from any of them. Say which with as_node."
            )
        as_node = last[0]
    if as_node in blueprint.nodes:
        return blueprint.nodes[as_node]
    if any(node.handler and node.handler.name == as_node for node in blueprint.nodes.values()):
        return NodeSpec(as_node, None, View(()))  # An error handler has no edges.
    raise UnknownNodeError(
        f"An update cannot act as {as_node!r}, which is not a node. "
        f"Pass one of these as as_node: {blueprint.node_names()}."
    )


def _identity(task: PendingTask) -> tuple[str, bytes | None]:
    """Two tasks are the same if they have the same node and, for a Send, the same input."""
    if task.kind == TaskKind.HELD:
        return task.node, task.detail[1]
    if task.kind not in TaskKind.SENT:
        return task.node, None
    packed = pack(freeze(task.argument, f"the input of {task.node!r}"))
    return task.node, blake2b(packed, digest_size=12).digest()


def _without_held(tasks: list[PendingTask]) -> list[PendingTask]:
    """Leave out the tasks that were planned again although an earlier update holds their work."""
    held = Counter(_identity(task) for task in tasks if task.kind == TaskKind.HELD)
    kept = []
    for task in tasks:
        if held and task.kind != TaskKind.HELD and held[identity := _identity(task)]:
            held[identity] -= 1
        else:
            kept.append(task)
    return kept


def _match(old: Sequence[PendingTask], new: Sequence[PendingTask]) -> dict[int, int]:
    free: dict[tuple[str, bytes | None], list[int]] = {}
    for index, task in reversed(list(enumerate(new))):
        if task.kind != TaskKind.HELD:
            free.setdefault(_identity(task), []).append(index)
    return {
        index: places.pop()
        for index, task in enumerate(old)
        if task.kind != TaskKind.HELD and (places := free.get(_identity(task)))
    }
