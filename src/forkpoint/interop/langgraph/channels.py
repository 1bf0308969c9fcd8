"""From LangGraph's channels to a state, and to the tasks that run next.

A node is due when one of its trigger channels holds a value of a version that it has not seen.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from forkpoint.codec import Image
from forkpoint.constants import START
from forkpoint.engine.blueprint import Blueprint, PendingTask
from forkpoint.interop.langgraph.saved import Saved, control_fields
from forkpoint.storage.records import TaskKind

SENDS = "__pregel_tasks"
EDGE = "branch:to:"
JOIN = "join:"
NO_NODES = ("__input__", "__interrupt__")


class Pending(NamedTuple):
    tasks: list[PendingTask]
    """Their arguments are images."""
    joins: dict[str, list[str]]
    deferred: list[str]


@lru_cache(maxsize=1024)
def is_state_key(channel: str) -> bool:
    return channel not in (START, SENDS) and not channel.startswith((EDGE, JOIN))


def join_target(channel: str) -> str:
    return channel.rpartition(":")[2]


def send_tasks(images: Image) -> list[PendingTask]:
    """LangGraph skips whatever is not a Send."""
    tasks = []
    for image in images if type(images) is list else ():
        if not (send := control_fields(image, "Send")) or type(send.get("node")) is not str:
            continue
        limit = control_fields(send.get("timeout"), "TimeoutPolicy")
        detail = limit and [limit["run_timeout"], limit["idle_timeout"], limit["refresh_on"]]
        tasks.append(PendingTask(send["node"], TaskKind.SEND, detail, send["arg"]))
    return tasks


def routes_of(writes: Iterable[tuple[str, Image]]) -> list[PendingTask]:
    """Where a task's writes lead. Arrivals at joins are left to the graph's own edges."""
    routes = []
    for channel, image in writes:
        if channel == SENDS:
            routes += send_tasks([image])
        elif channel.startswith(EDGE):
            routes.append(PendingTask(channel.removeprefix(EDGE)))
    return routes


def pending(saved: Saved, entry: str, gotos: list[PendingTask], app: Blueprint | None) -> Pending:
    """`entry` takes the input, and `gotos` are those of a Command that was given as an input."""
    named = {task.node: task for task in gotos if task.kind not in TaskKind.SENT}
    joins: dict[str, list[str]] = {}
    deferred: dict[str, None] = {}
    for channel, value in saved.channels.items():
        is_join = channel.startswith(JOIN)
        if not is_join and not channel.startswith(EDGE):
            continue
        node = join_target(channel) if is_join else channel.removeprefix(EDGE)
        # A deferred node's channel also says whether the rest of the graph has finished.
        is_deferred = type(value) is list and len(value) == 2 and type(value[1]) is bool
        arrived = _arrivals(value[0] if is_deferred else value) if is_join else []
        if is_join and not _is_complete(channel, arrived):
            joins.update({channel: arrived} if arrived else {})
        elif is_deferred and not value[1]:
            deferred[node] = None
        elif not _is_unseen(saved, node, channel):
            continue
        elif is_deferred:
            named[node] = PendingTask(node, TaskKind.DEFERRED)
        elif is_join:
            named[node] = PendingTask(node, TaskKind.JOIN, channel)
        else:
            named.setdefault(node, PendingTask(node))
    sends = [task for task in gotos if task.kind in TaskKind.SENT]
    tasks = sends or send_tasks(saved.channels.get(SENDS))
    if START in saved.channels and _is_unseen(saved, entry, START):
        tasks.append(PendingTask(entry, TaskKind.INPUT, None, saved.channels[START]))
    order = {name: node.order for name, node in app.nodes.items()} if app else {}
    tasks += sorted(named.values(), key=lambda task: (order.get(task.node, 0), task.node))
    return Pending(tasks, joins, [node for node in deferred if node not in named])


def joins_of(
    values: Mapping[str, Image], versions: Mapping[str, Any]
) -> dict[str, tuple[Any, Image]]:
    return {k: (versions.get(k), image) for k, image in values.items() if k.startswith(JOIN)}


def _arrivals(image: Image) -> list[str]:
    """The names in a join's set. A hand-made channel of such a name may hold anything."""
    return sorted(name for name in image if type(name) is str) if type(image) is list else []


def _is_complete(join: str, arrived: Collection[str]) -> bool:
    """Node names may hold a plus sign, so both sides are split alike."""
    sources = join.removeprefix(JOIN).rpartition(":")[0]
    return set(sources.split("+")) == set("+".join(arrived).split("+"))


def _is_unseen(saved: Saved, node: str, channel: str) -> bool:
    seen = saved.seen.get(node, {}).get(channel)
    try:
        return channel in saved.versions and (seen is None or saved.versions[channel] > seen)
    except TypeError:  # Versions of two types, on which LangGraph runs nothing.
        return False


def with_gotos(
    tasks: list[PendingTask], last: Iterable[str], app: Blueprint | None
) -> list[PendingTask]:
    """Mark the tasks that no edge or router explains, so that an update keeps them.

    The data does not tell the two apart. In doubt it is an edge, which an update decides anew,
    as on LangGraph: a goto would run a node that the update was meant to avoid.
    """
    if app is None or not (sources := [app.nodes[name] for name in last if name in app.nodes]):
        return tasks
    routers = [router for node in sources for router in node.routers]
    if any(router.path_map is None for router in routers):
        return tasks
    targets = {target for node in sources for target in node.edges}
    targets.update(target for router in routers for target in (router.path_map or {}).values())
    kinds = {TaskKind.EDGE: TaskKind.GOTO} | (
        {} if routers else {TaskKind.SEND: TaskKind.GOTO_SEND}
    )
    return [
        task if task.node in targets else task._replace(kind=kinds.get(task.kind, task.kind))
        for task in tasks
    ]


def version_number(version: Any) -> int:
    """LangGraph's own savers write a number, a dot and a random part."""
    whole = str(version).partition(".")[0]
    return int(whole) if whole.isdecimal() else 0


def ran_last(seen: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The nodes that saw the newest version, for a checkpoint whose last step was not stored."""
    newest = {
        node: max(map(version_number, versions.values()))
        for node, versions in seen.items()
        if versions and node not in NO_NODES
    }
    highest = max(newest.values(), default=0)
    return sorted(node for node, version in newest.items() if version == highest)
