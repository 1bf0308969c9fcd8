"""From a node's result to writes and routes, and from those to the next step's tasks."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

from forkpoint.constants import END, START
from forkpoint.engine import langgraph_values
from forkpoint.engine.blueprint import Blueprint, Join, PendingTask, Router
from forkpoint.engine.channels import ROOT, Write
from forkpoint.engine.frame import Frame
from forkpoint.engine.progress import TaskOutcome
from forkpoint.errors import ForkpointWarning, InvalidUpdateError, ParentCommand, UnknownNodeError
from forkpoint.storage.records import TaskKind
from forkpoint.types import Command, Send


def interpret(
    blueprint: Blueprint, who: str, output: Any, is_input: bool = False
) -> tuple[list[Write], list[PendingTask]]:
    """Split what a node returned into writes and gotos. `who` names the source in messages."""
    if langgraph_values.TYPES in sys.modules:
        output = langgraph_values.native(output)
    if is_input and blueprint.input_aliases and isinstance(output, dict):
        output = _by_field_name(blueprint, output)
    if type(output) is dict and ROOT not in blueprint.channels:
        return _declared(blueprint, who, output.items(), is_input), []
    if isinstance(output, Command):
        parts: Sequence[Any] = (output,)
    elif type(output) in (list, tuple) and any(isinstance(part, Command) for part in output):
        parts = output
    elif isinstance(output, Send):
        parts = (Command(goto=output),)
    else:
        return _writes(blueprint, who, output, is_input), []
    writes: list[Write] = []
    routes: list[PendingTask] = []
    for part in parts:
        if not isinstance(part, Command):
            writes += _writes(blueprint, who, part, is_input)
            continue
        if part.graph == Command.PARENT:
            raise ParentCommand(part)
        if part.graph is not None:
            raise InvalidUpdateError(f"{who} gave Command a graph other than Command.PARENT.")
        update = part.update
        is_pairs = isinstance(update, list | tuple) and all(map(_is_pair, update))
        if is_pairs and ROOT not in blueprint.channels:
            writes += _declared(blueprint, who, update, is_input)
        elif type(update) is list and update and all(isinstance(u, Command) for u in update):
            writes += interpret(blueprint, who, update, is_input)[0]  # Merged by ToolNode.
        else:
            writes += _writes(blueprint, who, update, is_input)
        targets = part.goto if isinstance(part.goto, list | tuple | set) else [part.goto]
        routes += _routes(blueprint, f"{who} has a goto", filter(None, targets), by_goto=True)
    return writes, routes


def after_writes(writes: Sequence[Write], output: Any) -> list[Any]:
    """A node's result that makes `writes` first, and then does what `output` does."""
    output = langgraph_values.native(output)
    if isinstance(output, Send):
        output = Command(goto=output)
    is_several = type(output) in (list, tuple) and any(isinstance(p, Command) for p in output)
    return [Command(update=list(writes)), *(output if is_several else [output])]


def _by_field_name(blueprint: Blueprint, given: dict[Any, Any]) -> dict[Any, Any]:
    """The input with each Pydantic alias replaced. A field's own name comes before any alias."""
    found, used = {}, set()
    for name, path in blueprint.input_aliases:
        if name in given or name in found or (len(path) == 1 and path[0] in blueprint.input_keys):
            continue
        with suppress(LookupError, TypeError):
            found[name] = reduce(_part, path, given)
            used.add(path[0])
    kept = {k: v for k, v in given.items() if k not in used or k in blueprint.input_keys}
    return kept | found


def _part(value: Any, step: str | int) -> Any:
    if isinstance(value, str):
        raise TypeError("An alias path does not lead into text.")
    return value[step]


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


def _writes(blueprint: Blueprint, who: str, update: Any, is_input: bool) -> list[Write]:
    if update is None:
        return []
    if blueprint.input_keys == ROOT if is_input else ROOT in blueprint.channels:
        prepare = blueprint.channels[ROOT].prepare
        return [(ROOT, update if prepare is None else prepare(update))]
    if isinstance(update, dict):
        return _declared(blueprint, who, update.items(), is_input)
    kind = type(update)
    if (fields := getattr(kind, "model_fields", None)) is not None:
        # A None that is only the default is not a write.
        given = update.model_fields_set | {n for n, f in fields.items() if f.default is not None}
        names = [name for name in fields if name in given or getattr(update, name) is not None]
    elif hasattr(kind, "__dataclass_fields__") or kind in blueprint.schemas:
        names = [key for key in blueprint.channels if hasattr(update, key)]
    else:
        raise InvalidUpdateError(
            f"{who} gave a value of type {kind.__name__} where an update is expected: a dict of "
            "state keys, an instance of the state's class, a Command or None."
        )
    pairs = langgraph_values.native([(name, getattr(update, name)) for name in names])
    return _declared(blueprint, who, pairs, is_input)


def _declared(
    blueprint: Blueprint, who: str, pairs: Iterable[Write], is_input: bool
) -> list[Write]:
    allowed = blueprint.input_keys if is_input else blueprint.channels
    writes = []
    for pair in pairs:
        key = pair[0]
        if key in allowed:
            prepare = blueprint.channels[key].prepare
            writes.append(pair if prepare is None else (key, prepare(pair[1])))
        elif langgraph_values.holds_pause(*pair) and not is_input:
            raise langgraph_values.lost_pause(who or "A node")
        elif who and not _is_managed(blueprint, key) and key not in blueprint.warned_keys:
            blueprint.warned_keys.add(key)
            warnings.warn(
                f"{who} wrote {key!r}, which the {'input' if is_input else 'state'} schema does "
                "not declare, so it was dropped. Add the key to the schema, or leave it out.",
                ForkpointWarning,
                stacklevel=2,
            )
    return writes


def _is_managed(blueprint: Blueprint, key: str) -> bool:
    """An agent's hand-off tool passes on its whole state, with the agent's `remaining_steps`."""
    return key in blueprint.managed_keys or key == "remaining_steps"


def routes_from(blueprint: Blueprint, node: str, router: Router, choice: Any) -> list[PendingTask]:
    if type(choice) is str and (router.path_map is None or choice in router.path_map):
        target = blueprint.nodes.get(router.path_map[choice] if router.path_map else choice)
        if target is not None and target.action is not None:
            return [target.task]
    who = f"The router {router.action.name!r} after {node!r} chose a route"
    choice = langgraph_values.native(choice)
    targets = choice if isinstance(choice, list | tuple) else [choice]
    if (path_map := router.path_map) is not None:
        for chosen in targets:
            if not isinstance(chosen, Send) and chosen not in path_map:
                raise UnmappedRouteError(
                    f"{who} to {chosen!r}, which its path map does not have. "
                    f"The choices are: {', '.join(map(repr, path_map))}."
                )
        targets = [t if isinstance(t, Send) else path_map[t] for t in targets]
    return _routes(blueprint, who, targets, by_goto=False)


class UnmappedRouteError(UnknownNodeError, KeyError):
    __str__ = Exception.__str__


def _routes(
    blueprint: Blueprint, who: str, targets: Iterable[Any], by_goto: bool
) -> list[PendingTask]:
    routes = []
    for target in targets:
        name = target.node if isinstance(target, Send) else target
        if not isinstance(name, str) or name == START or name not in blueprint.nodes:
            if isinstance(target, str) and target == END:
                continue
            is_plain = isinstance(name, str | int | None)
            shown = repr(name) if is_plain else f"a {type(name).__name__}"
            raise UnknownNodeError(
                f"{who} to {shown}, which is not a node. The nodes are: {blueprint.node_names()}."
            )
        name = blueprint.nodes[name].name  # A str enum member is stored as plain text.
        if isinstance(target, Send):
            limit = target.timeout
            detail = limit and [limit.run_timeout, limit.idle_timeout, limit.refresh_on]
            kind = TaskKind.GOTO_SEND if by_goto else TaskKind.SEND
            routes.append(PendingTask(name, kind, detail, target.arg))
        else:
            routes.append(PendingTask(name, TaskKind.GOTO if by_goto else TaskKind.EDGE))
    return routes


def in_write_order(frame: Frame, outcomes: Iterable[TaskOutcome]) -> list[TaskOutcome]:
    """By node name, and then Sends in the order they were sent."""

    def order(outcome: TaskOutcome) -> tuple[bool, str, int]:
        task = frame.position.tasks[outcome.index]
        sent = task.kind in TaskKind.SENT
        return sent, "" if sent else task.node, outcome.index

    return sorted(outcomes, key=order)


def all_writes(outcomes: Iterable[TaskOutcome]) -> list[Write]:
    return [write for outcome in outcomes for write in outcome.writes or ()]


class Plan:
    """Collects the next step. Its cost depends on what ran, not on the size of the graph."""

    def __init__(self, frame: Frame) -> None:
        self._nodes = frame.blueprint.nodes
        self._sends: list[PendingTask] = []
        self._named: dict[str, PendingTask] = {}
        self._arrivals: dict[Join, set[str]] = {}
        self.joins = frame.position.joins
        self.deferred = frame.position.deferred

    def follow(self, name: str, outcome: TaskOutcome) -> None:
        """Take the edges and routes of a task that has finished."""
        if outcome.handler is None:
            node = self._nodes[name]
            for target in node.edges:
                if target != END:
                    self.add(self._nodes[target].task)
            for join in node.joins:
                self._arrivals.setdefault(join, set()).add(name)
        for route in outcome.routes:
            self.add(route)

    def add(self, task: PendingTask) -> None:
        name = task.node
        if task.kind >= TaskKind.SEND:
            self._sends.append(task)
        elif self._nodes[name].defer:
            if name not in self.deferred:
                self.deferred = [*self.deferred, name]
        elif name not in self._named or task.kind > self._named[name].kind:
            self._named[name] = task

    def _count_arrivals(self) -> None:
        joins = self.joins = self.joins.copy()
        for join, arrived in self._arrivals.items():
            arrived.update(joins.pop(join.name, ()))
            is_full = arrived == join.sources
            # A complete join stays complete, and starts no new round, while its target is deferred.
            if not is_full or (join.target != END and self._nodes[join.target].defer):
                joins[join.name] = sorted(arrived)
            if is_full and join.target != END:
                self.add(PendingTask(join.target, TaskKind.JOIN, join.name))

    def _release_deferred(self) -> list[PendingTask]:
        released, self.deferred = self.deferred, []
        full = [
            join.name
            for name in released
            for join in self._nodes[name].awaited_joins
            if len(self.joins.get(join.name, ())) == len(join.sources)
        ]
        self.joins = {name: arrived for name, arrived in self.joins.items() if name not in full}
        return [PendingTask(name, TaskKind.DEFERRED) for name in released]

    def tasks(self) -> list[PendingTask]:
        if self._arrivals:
            self._count_arrivals()
        named = list(self._named.values())
        if self.deferred and not named and not self._sends:
            named = self._release_deferred()
        if len(named) > 1:
            named.sort(key=lambda task: self._nodes[task.node].order)
        return self._sends + named
