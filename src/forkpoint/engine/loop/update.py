"""update_state and its bulk form: checkpoints written as if nodes had returned the values."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise, zip_longest
from typing import Any

from forkpoint.constants import END, START
from forkpoint.engine.blueprint import PendingTask
from forkpoint.engine.channels import apply_writes, plain_errors
from forkpoint.engine.driver.effects import Program, UseStore
from forkpoint.engine.frame import Frame
from forkpoint.engine.loop.lease import abandon, hold_thread, release_thread, summary
from forkpoint.engine.loop.node_update import NodeUpdates, UpdateResult
from forkpoint.engine.loop.restore import in_flight_links, load_state, load_tasks
from forkpoint.engine.loop.routes import Plan, all_writes, in_write_order, interpret
from forkpoint.engine.output import chunks
from forkpoint.engine.output.snapshots import FindGraph, stored_namespace
from forkpoint.engine.progress import StepProgress
from forkpoint.engine.untracked import Untracked
from forkpoint.errors import ForkpointWarning, InvalidUpdateError
from forkpoint.storage.fork_writer import ancestry, call_of, new_nonce, now
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint, Source, TaskKind, task_node
from forkpoint.storage.session import Session
from forkpoint.storage.task_log import Asked, Entered, Event, Invoked, Log, Returned
from forkpoint.types import StateUpdate

_COPY, _INPUT = "__copy__", "__input__"


def update_state(
    frame: Frame, find_graph: FindGraph, supersteps: Iterable[Iterable[Sequence[Any]]]
) -> Program[dict[str, Any]]:
    """Write and commit a checkpoint for each list of updates, all under one lease."""
    steps, run, root = _steps(supersteps), frame.run, frame
    try:
        update = yield from hold_thread(run, partial(_Update, root, find_graph, steps[0][0]))
        for updates, following in zip_longest(steps, steps[1:]):
            with plain_errors:
                yield from update.write(updates)
            frame, nesting = update.frame, update.frame.nesting
            status = summary(frame, "paused" if frame.position.tasks else "done")
            if following is None:
                yield from release_thread(frame, None if nesting.namespace else status)
                break
            session = frame.writer.session
            if not nesting.namespace:
                session.report(status)
            yield from run.save()
            assert run.saver is not None
            frame.writer.cache_state(run.saver._cache)
            run.start = nesting.namespace, frame.checkpoint_id
            root = Frame(root.blueprint, run, root.options)
            read = partial(_Update, root, find_graph, following[0], session)
            update = yield UseStore(run.saver, read)
    except BaseException:
        yield from abandon(run)
        raise
    return chunks.checkpoint_config(
        run.thread_id, nesting.namespace, frame.checkpoint_id, nesting.parents
    )


def _steps(supersteps: Iterable[Iterable[Sequence[Any]]]) -> list[list[StateUpdate]]:
    """Validate the updates as far as is possible without the thread, before any write."""
    steps = []
    for given in supersteps:
        updates = list(map(_state_update, given))
        if not updates:
            raise ValueError("No updates provided: each superstep needs at least one StateUpdate.")
        for update in updates if len(updates) > 1 else ():
            if update.as_node in (None, END, _COPY, _INPUT):
                raise InvalidUpdateError(
                    "When a superstep has several updates, each needs a node as its as_node, "
                    f"and not {update.as_node!r}."
                )
        values, as_node, _ = updates[0]
        if as_node == _COPY and isinstance(values, list):  # A copy, and then updates of it.
            steps += [[StateUpdate(None, _COPY)], *(_steps([values]) if values else ())]
        else:
            steps.append(updates)
    if not steps:
        raise ValueError("No supersteps provided: pass a list of lists of StateUpdate.")
    return steps


def _state_update(given: Any) -> StateUpdate:
    if not (isinstance(given, list | tuple) and 1 <= len(given) <= 3):
        raise InvalidUpdateError(
            "A superstep is a list of StateUpdate(values, as_node), and this one holds a "
            f"{type(given).__name__}. For one update, pass [[StateUpdate(values, as_node)]]."
        )
    return StateUpdate(*given)


class _Update:
    def __init__(
        self, frame: Frame, find_graph: FindGraph, first: StateUpdate, session: Session
    ) -> None:
        """Read all that the update needs, so that writing it does not wait for the store."""
        reader, (namespace, checkpoint_id) = session.reader(), frame.run.start
        point, as_node = None, first.as_node
        if namespace or checkpoint_id is not None:
            point = reader.require(stored_namespace(reader, namespace), checkpoint_id)
        elif session.tip:
            point = reader.linked("", session.tip)
        reader.explain_absence()
        if point is None and as_node == _COPY:
            raise InvalidUpdateError(f"Thread {frame.run.thread_id!r} has no checkpoint to copy.")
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
        self.frame.position.step = -2 if as_node == _INPUT else -1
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
        # A subgraph that is a node shares its parent's keys, and so which of them are untracked.
        inherited = set[str]()
        for above, below in pairwise(path):
            graph = find_graph(reader, above.checkpoint) if above is not path[0] else None
            graph = graph or self.frame.blueprint
            task = above.checkpoint.tasks[call_of(reader, above, below.checkpoint).task]
            node = graph.nodes.get(task_node(task))
            is_node = node and node.action and node.action.is_graph
            inherited = inherited | graph.untracked_keys if is_node else set()
        frame = self.frame = Frame(blueprint, self.frame.run, self.frame.options)
        frame.untracked = Untracked.of(blueprint, inherited)
        frame.nesting.namespace, frame.nesting.parents, frame.nesting.owner = nesting[:3]
        frame.position.as_of = nesting.as_of or (0 if self._is_tip else checkpoint.tick)

    def write(self, updates: Sequence[StateUpdate]) -> Program[None]:
        frame, recorder, position = self.frame, self._recorder, self.frame.position
        values, as_node, _ = updates[0]
        authors = [str(as_node)]
        waiting = [task.node for task in position.tasks]
        source: Source = "update"
        inherited: list[Event] = []
        if as_node == _COPY and values is None:
            source, recorder.saved = "fork", self._grandparent
        elif as_node == END and values is None:
            finished = all_writes(in_write_order(frame, frame.progress.outcomes.values()))
            channels, cleared = frame.blueprint.channels, frame.blueprint.ephemeral_keys
            cleared = cleared if waiting else ()
            position.values = apply_writes(channels, position.values, finished, cleared)
            position.links = {**position.links, **self._links}
            plan = Plan(frame)  # With nothing else left, the deferred nodes are due.
            position.tasks = plan.tasks()
            position.joins, position.deferred = plan.joins, plan.deferred
        elif as_node == _INPUT:
            source, position.tasks = "input", self._with_input(values)
        else:
            has_begun = self._is_tip and bool(self._log.asked or self._log.failed)
            update = NodeUpdates(frame, updates, has_begun)
            position.values = yield from update.apply()
            for result in update.results:
                self._log_as_result(result)
            update.plan()
            authors = update.nodes
            if self._is_tip:
                inherited = self._inherited(update.carried)
                self._warn_repeated_work(waiting, update.carried)
        same_step = [task.node for task in position.tasks] == waiting
        same_step = same_step and set(authors).isdisjoint(waiting)
        if self._enclosing and not (self._is_tip and same_step):
            self._withdraw_questions(*self._enclosing)
        elif self._enclosing:
            self._inherit_answers(*self._enclosing)
        draft = recorder.draft(position.values, position.tasks)
        position.step += 1
        position.nonce, position.source = new_nonce(), source
        frame.progress = StepProgress()
        recorder.checkpoint(position, draft, author=", ".join(authors))
        recorder.log.note(*inherited)

    def _with_input(self, values: Any) -> list[PendingTask]:
        """The input joins the pending step. One that has begun is abandoned, as by a new run."""
        if values is None:
            raise InvalidUpdateError(f"An update as {_INPUT!r} needs an input, and not None.")
        writes, _ = interpret(self.frame.blueprint, "The update", values, is_input=True)
        kept = [] if self._is_tip and self._log.ran_since(0) else self.frame.position.tasks
        sent = [task for task in kept if task.kind in TaskKind.SENT]
        named = [task for task in kept if task.kind not in TaskKind.SENT and task.node != START]
        return [*sent, PendingTask(START, TaskKind.INPUT, None, writes), *named]

    def _log_as_result(self, result: UpdateResult) -> None:
        """An update in place of a task that has no result shows as that task's result."""
        writer, outcome = self._recorder.log, result.outcome
        is_open = result.replaces and self._is_tip and outcome.index not in self._log.finished
        if not (is_open and outcome.writes):
            return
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
