"""Which task each of a checkpoint's writes belongs to."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple
from uuid import UUID

from forkpoint.compat import cached_property
from forkpoint.constants import START
from forkpoint.errors import MissingExtraError
from forkpoint.interop.langgraph.channels import EDGE, join_target
from forkpoint.interop.langgraph.saved import NO_TASK
from forkpoint.storage.records import Checkpoint, TaskKind, task_kind, task_node

try:
    from xxhash import xxh3_128_hexdigest
except ImportError as error:
    raise MissingExtraError.of("Reading LangGraph's checkpoints", "langgraph") from error

HANDLER = "/handler"

_MOST_CALLS = 1000
_PULL, _PUSH, _UPDATE = "~__pregel_pull, ", "~__pregel_push, ", "~__interrupt__"
_FALSE, _TRUE = f", {0:010}", f", {1:010}"
_HANDLER = f", node_error_handler{_FALSE}"
_CALL = re.compile(rf"{_PUSH}(.+), (\d{{10}}){_TRUE}")
_NODE = re.compile(rf"{_PULL}(.+?)(?:, \d{{10}}|, node_error_handler|$)")


class WriteSite(NamedTuple):
    task: int
    place: str = ""
    """The path from that task to an @task call or an error handler."""


def named_node(paths: Iterable[str]) -> str | None:
    """A node that tasks with these paths, or the callers of these tasks, belong to."""
    return next((match[1] for match in map(_NODE.search, paths) if match), None)


def has_no_task(task_id: str, path: str) -> bool:
    """Whether writes come from a Command that was given as an input, or from an update."""
    return task_id == NO_TASK or path.startswith(_UPDATE)


def task_path(checkpoint: Checkpoint, index: int) -> str:
    task = checkpoint.tasks[index]
    if task_kind(task) in TaskKind.SENT:
        return f"{_PUSH}{index:010}{_FALSE}"
    return _PULL + task_node(task)


def is_nth_question(id: str, namespace: str, number: int) -> bool:
    return id == xxh3_128_hexdigest(f"{namespace}|{number}".removesuffix("|0").encode())


class Roster:
    """Finds tasks by their stored path, and else by their id, which is a hash of their place."""

    def __init__(self, checkpoint: Checkpoint, joins: Iterable[str]) -> None:
        self.nodes = [task_node(task) for task in checkpoint.tasks]
        self._checkpoint, self._joins = checkpoint, joins
        self._by_path = {task_path(checkpoint, at): WriteSite(at) for at in range(len(self.nodes))}
        self._located: dict[str, WriteSite] = {}

    @cached_property
    def _by_id(self) -> dict[str, WriteSite]:
        found = {}
        for index, task in enumerate(self._checkpoint.tasks):
            node, kind = task_node(task), task_kind(task)
            awaited = sorted(join for join in self._joins if join_target(join) == node)
            triggers = [START] if kind == TaskKind.INPUT else [EDGE + node, *awaited]
            pull = "".join(["__pregel_pull", *triggers])
            cause = f"__pregel_push{index}" if kind in TaskKind.SENT else pull
            found[self._task_id("", node, cause)] = WriteSite(index)
        return found

    def _task_id(self, outer: str, name: str, cause: str) -> str:
        checkpoint = self._checkpoint
        namespace = "|".join(filter(None, [checkpoint.namespace, outer, name]))
        place = f"{namespace}{checkpoint.step + 1}{name}{cause}".encode(errors="surrogatepass")
        try:
            return str(UUID(xxh3_128_hexdigest(UUID(checkpoint.id).bytes + place)))
        except ValueError:
            return ""  # LangGraph never ran a checkpoint whose id is no UUID.

    def site(self, task_id: str, path: str) -> WriteSite | None:
        if has_no_task(task_id, path):
            return None
        site = self._located.get(task_id) or self._locate(path) or self._by_id.get(task_id)
        if site:
            self._located[task_id] = site
        return site

    def _locate(self, path: str) -> WriteSite | None:
        if site := self._by_path.get(path):
            return site
        if path.endswith(_HANDLER):
            outer, place = path.removesuffix(_HANDLER), HANDLER
        elif call := _CALL.fullmatch(path):
            outer, place = call[1], f"/#{int(call[2])}"
        else:
            return None
        # A long path loses its last flag when it becomes part of another.
        for ending in ("", _TRUE, _FALSE):
            if (outer + ending != path) and (site := self._locate(outer + ending)):
                return WriteSite(site.task, site.place + place)
        return None

    def caller(self, parts: Sequence[str]) -> WriteSite | None:
        """Where a subgraph was called, from the "name:task id" parts that its namespace adds."""
        name, _, id = parts[-1].partition(":")
        if site := self._located.get(id) or self._by_id.get(id):
            return site
        if len(parts) == 1:
            # A subgraph with a memory has no ids in its namespace, and a replayed one has old ids.
            return WriteSite(self.nodes.index(name)) if self.nodes.count(name) == 1 else None
        outer = self.caller(parts[:1]) if len(parts) == 2 else None
        return outer and self._call(outer, name, id)

    def _call(self, outer: WriteSite, name: str, id: str) -> WriteSite | None:
        """An @task call that was killed before it wrote anything, or whose id is not given."""
        paths = [path for path, site in self._by_path.items() if site == outer]
        ids = [known for known, site in (self._by_id | self._located).items() if site == outer]
        for path, outer_id, number in product(paths, ids, range(_MOST_CALLS)):
            part = f"{self.nodes[outer.task]}:{outer_id}"
            found = self._task_id(part, name, f"__pregel_push{path}{number}")
            if found == id or (not id and found in self._located):
                return WriteSite(outer.task, f"/#{number}")
        return None
