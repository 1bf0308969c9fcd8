"""The state and the next tasks after updates that act as nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from forkpoint.codec import freeze, pack
from forkpoint.engine.blueprint import NodeSpec, PendingTask, View
from forkpoint.engine.channels import Values, apply_writes, try_writes
from forkpoint.engine.driver.effects import Program
from forkpoint.engine.frame import Frame, Scope
from forkpoint.engine.loop.routes import Plan, all_writes, in_write_order, interpret
from forkpoint.engine.loop.task import route
from forkpoint.engine.progress import TaskOutcome
from forkpoint.errors import InvalidUpdateError, UnknownNodeError
from forkpoint.storage.records import TaskKind
from forkpoint.types import StateUpdate

# An update as a node follows its edges and routers again, which plans only these kinds of task.
_PLANNED_AGAIN = (TaskKind.EDGE, TaskKind.SEND, TaskKind.INPUT)


class UpdateResult(NamedTuple):
    """One update, as the result of a task."""

    node: NodeSpec
    values: Any
    outcome: TaskOutcome
    replaces: bool
    """Whether it stands for a pending task. If so, the outcome has that task's index."""


class NodeUpdates:
    """The updates of one step, which may be half done. Its finished tasks' results are kept."""

    def __init__(self, frame: Frame, updates: Sequence[StateUpdate], has_begun: bool) -> None:
        """`has_begun` if a task of the pending step has paused or failed."""
        self._frame = frame
        self._has_begun = has_begun
        self._replaced: set[int] = set()
        self._joins_step = False
        """Whether the updates act as tasks of the pending step, and not as ones that led to it."""
        # Updates with a task_id are matched to pending tasks first.
        order = sorted(range(len(updates)), key=lambda at: updates[at].task_id is None)
        results = {at: self._result(updates[at]) for at in order}
        self.results = [results[at] for at in range(len(updates))]
        self.nodes = list(dict.fromkeys(result.node.name for result in self.results))
        others = [o for o in frame.progress.outcomes.values() if o.index not in self._replaced]
        self._finished = in_write_order(frame, others)
        self.carried: dict[int, int] = {}
        """The new index of each unfinished task that goes on."""

    def _result(self, update: StateUpdate) -> UpdateResult:
        node, position = _author(self._frame, update.as_node), self._frame.position
        index = self._pending_task(node.name, update.task_id)
        outcome = TaskOutcome(len(position.tasks) if index is None else index)
        if index is not None:
            self._replaced.add(index)
        if node.name not in self._frame.blueprint.nodes:
            outcome.handler = node.name
        if any(task.node == node.name for task in position.tasks):
            self._joins_step |= update.task_id is not None or node.name not in position.last
        return UpdateResult(node, update.values, outcome, index is not None)

    def _pending_task(self, name: str, task_id: str | None) -> int | None:
        frame = self._frame
        for index, task in enumerate(frame.position.tasks):
            if task.node == name and task.kind != TaskKind.HELD and index not in self._replaced:
                unfinished = index not in frame.progress.outcomes
                if unfinished if task_id is None else frame.task_id(index) == task_id:
                    return index
        return None

    def apply(self) -> Program[Values]:
        """Ask the routers, and return the state with the finished work and then the updates."""
        frame, blueprint = self._frame, self._frame.blueprint
        channels, values, tasks = blueprint.channels, frame.position.values, frame.position.tasks
        for node, update, own, _ in self.results:
            if node.to_writes:
                own.writes = node.to_writes(update)
            else:
                own.writes, own.routes = interpret(blueprint, "The update", update)
                own.returned = update if type(update) is dict else None
            # As in a step, a router does not see the work of parallel tasks.
            frame.position.tasks = [*tasks, PendingTask(node.name)]
            if node.routers:
                yield from route(Scope(frame, own.index, node), own, values)
            frame.position.tasks = tasks
        writes = all_writes(result.outcome for result in self.results)
        for outcome in self._finished:
            if not outcome.routed:  # Its router failed, and may succeed on the updated state.
                scope = Scope(frame, outcome.index, blueprint.nodes[tasks[outcome.index].node])
                asking = TaskOutcome(outcome.index)
                asking.writes = writes
                yield from route(scope, asking, try_writes(channels, values, outcome.writes or []))
                outcome.routes += asking.routes
        if untracked := frame.untracked:  # No task runs now, so no Send needs these values.
            for outcome in (*self._finished, *(result.outcome for result in self.results)):
                outcome.routes = untracked.stored_routes(outcome.routes, writes)
        finished = all_writes(self._finished)
        values = apply_writes(channels, values, finished, blueprint.ephemeral_keys)
        return apply_writes(channels, values, writes)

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
        """Whether the updates' own routes decide about this task."""
        if task.node not in self._frame.blueprint.nodes:
            return True
        if task.kind in TaskKind.SENT:
            return any(route.node == task.node for r in self.results for route in r.outcome.routes)
        routers = (router for result in self.results for router in result.node.routers)
        return any(task.node in (router.path_map or {}).values() for router in routers)

    def _rest_of_step(self) -> list[PendingTask]:
        """The pending step's tasks, with the updates as results. Others go on if it has begun."""
        old, done = (
            self._frame.position.tasks,
            {outcome.index: outcome for outcome in self._finished},
        )
        tasks = []
        for index, task in enumerate(old):
            if index in done and not (task.node in self.nodes and not done[index].routed):
                tasks.append(self._held(task, done[index]))
            elif index in self._replaced or index in done:
                continue
            elif self._goes_on(task) or (
                (self._has_begun or done) and task.node in self._frame.blueprint.nodes
            ):
                self.carried[index] = len(tasks)
                tasks.append(task)
        for node, _, own, replaces in self.results:
            tasks.append(self._held(old[own.index] if replaces else PendingTask(node.name), own))
        return tasks

    def _step_again(self) -> list[PendingTask]:
        """Plan the next tasks from the updates' routes, keeping the results of finished tasks."""
        frame, old = self._frame, self._frame.position.tasks
        plan = Plan(frame)
        # After a parallel step no one node leads to all the tasks, and none that began may be lost.
        ran_last = any(name in frame.position.last for name in self.nodes)
        keeps_all = self._has_begun and len(frame.position.last) > 1 and ran_last
        for task in old:
            if self._goes_on(task) or (keeps_all and not self._leads_to(task)):
                plan.add(task)
        for result in self.results:
            plan.follow(result.node.name, result.outcome)
        tasks = _without_held(plan.tasks())
        # A join whose target is pending is full, so the update does not begin its next round.
        full = {task.detail for task in old if task.kind == TaskKind.JOIN}
        # A node that ran last has already counted towards its joins.
        if not (full and ran_last):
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
    if as_node in blueprint.handler_names:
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
