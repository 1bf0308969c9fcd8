"""What follows when a manual update acts as a node, in a step that may be half done."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from forkpoint.codec import freeze, pack
from forkpoint.engine.blueprint import Node, Task, View
from forkpoint.engine.channels import Values, apply_writes, try_writes
from forkpoint.engine.driver.effects import Program
from forkpoint.engine.frame import Frame, Outcome
from forkpoint.engine.loop.routes import Plan, all_writes, in_write_order, interpret
from forkpoint.engine.loop.task import route
from forkpoint.engine.task_context import Scope
from forkpoint.errors import InvalidUpdateError, UnknownNodeError
from forkpoint.storage.records import Kind

# Acting as a node follows its edges and routers again. Other tasks have no such way back.
_PLANNED_AGAIN = (Kind.EDGE, Kind.SEND, Kind.INPUT)


class Acting:
    def __init__(
        self, frame: Frame, as_node: str | None, task_id: str | None, has_begun: bool
    ) -> None:
        """`has_begun` if a task of the pending step has paused or failed."""
        self._frame = frame
        self._node = _author(frame, as_node)
        self.node = self._node.name
        self.replaced = self._pending_task(task_id)
        """The unfinished task whose result the update stands for."""
        self.outcome = Outcome(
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
            if task.node == self.node and task.kind != Kind.HELD:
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
        tasks, frame.position.tasks = frame.position.tasks, [*frame.position.tasks, Task(self.node)]
        if node.routers:
            yield from route(Scope(frame, own.index, node), own, frame.position.values)
        frame.position.tasks = tasks
        for outcome in self._finished:
            if not outcome.routed:  # Its router failed, and the update may be the cure.
                scope = Scope(
                    frame, outcome.index, frame.blueprint.nodes[tasks[outcome.index].node]
                )
                asking = Outcome(outcome.index)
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
        if frame.position.tasks and all(task.kind == Kind.HELD for task in frame.position.tasks):
            plan = Plan(frame)
            for index, task in enumerate(frame.position.tasks):
                plan.follow(task.node, Outcome.held(index, task))
            frame.position.tasks, frame.position.joins, frame.position.deferred = (
                plan.tasks(),
                plan.joins,
                plan.deferred,
            )

    def _held(self, task: Task, outcome: Outcome) -> Task:
        routes = [list(route) for route in outcome.routes]
        return Task(task.node, Kind.HELD, [outcome.handler, _identity(task)[1]], routes)

    def _goes_on(self, task: Task) -> bool:
        return task.kind not in _PLANNED_AGAIN and task.node in self._frame.blueprint.nodes

    def _leads_to(self, task: Task) -> bool:
        """Whether the update's own routes decide about this task."""
        if task.node not in self._frame.blueprint.nodes:
            return True
        if task.kind in Kind.SENT:
            return any(route.node == task.node for route in self.outcome.routes)
        return any(task.node in (r.path_map or {}).values() for r in self._node.routers)

    def _rest_of_step(self) -> list[Task]:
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
        own = Task(self.node) if self.replaced is None else old[self.replaced]
        return [*tasks, self._held(own, self.outcome)]

    def _step_again(self) -> list[Task]:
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
        full = {task.detail for task in old if task.kind == Kind.JOIN}
        if not (
            full and self.node in frame.position.last
        ):  # It has counted towards its joins already.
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


def _author(frame: Frame, as_node: str | None) -> Node:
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
        return Node(as_node, None, View(()))  # An error handler has no edges.
    raise UnknownNodeError(
        f"An update cannot act as {as_node!r}, which is not a node. "
        f"Pass one of these as as_node: {blueprint.node_names()}."
    )


def _identity(task: Task) -> tuple[str, bytes | None]:
    """Two tasks are the same if they have the same node and, for a Send, the same input."""
    if task.kind == Kind.HELD:
        return task.node, task.detail[1]
    if task.kind not in Kind.SENT:
        return task.node, None
    packed = pack(freeze(task.argument, f"the input of {task.node!r}"))
    return task.node, blake2b(packed, digest_size=12).digest()


def _without_held(tasks: list[Task]) -> list[Task]:
    """Leave out the tasks that were planned again although an earlier update holds their work."""
    held = Counter(_identity(task) for task in tasks if task.kind == Kind.HELD)
    kept = []
    for task in tasks:
        if held and task.kind != Kind.HELD and held[identity := _identity(task)]:
            held[identity] -= 1
        else:
            kept.append(task)
    return kept


def _match(old: Sequence[Task], new: Sequence[Task]) -> dict[int, int]:
    free: dict[tuple[str, bytes | None], list[int]] = {}
    for index, task in reversed(list(enumerate(new))):
        if task.kind != Kind.HELD:
            free.setdefault(_identity(task), []).append(index)
    return {
        index: places.pop()
        for index, task in enumerate(old)
        if task.kind != Kind.HELD and (places := free.get(_identity(task)))
    }
