"""Which task each of a checkpoint's writes belongs to."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple
from uuid import UUID

from forkpoint.constants import START
from forkpoint.engine.blueprint import PendingTask
from forkpoint.errors import MissingExtraError
from forkpoint.importer.channels import EDGE, join_target
from forkpoint.importer.tables import OutlineEntry, SavedWrite
from forkpoint.storage.records import TaskKind

try:
    from xxhash import xxh3_128_hexdigest
except ImportError as error:
    raise MissingExtraError.of("Importing from LangGraph", "langgraph") from error

NO_TASK = str(UUID(int=0))
"""Holds the writes of a Command that was given as an input."""
HANDLER = "/handler"
RETURN = "__return__"

_MOST_CALLS = 1000
_PULL, _PUSH, _UPDATE = "~__pregel_pull, ", "~__pregel_push, ", "~__interrupt__"
_FALSE, _TRUE = f", {0:010}", f", {1:010}"
_HANDLER = f", node_error_handler{_FALSE}"
_CALL = re.compile(rf"{_PUSH}(.+), (\d{{10}}){_TRUE}")
_NODE = re.compile(rf"{_PULL}(.+?)(?:, \d{{10}}|, node_error_handler|$)")


class WriteSite(NamedTuple):
    task: int
    place: str = ""
    """The path from that task to an @task call or an error handler; see engine.imported."""


def named_node(writes: Iterable[SavedWrite]) -> str | None:
    """A node that these writes, or the calls that made them, come from."""
    found = (_NODE.search(write.task_path) for write in writes)
    return next((match[1] for match in found if match), None)


def is_nth_question(id: str, namespace: str, number: int) -> bool:
    return id == xxh3_128_hexdigest(f"{namespace}|{number}".removesuffix("|0").encode())


class Roster:
    """Finds tasks by their stored path, and else by their id, which is a hash of their place."""

    def __init__(
        self, entry: OutlineEntry, step: int, tasks: Sequence[PendingTask], joins: Iterable[str]
    ) -> None:
        self.nodes = [task.node for task in tasks]
        self._by_path: dict[str, WriteSite] = {}
        self._by_id: dict[str, WriteSite] = {}
        self._entry, self._step, joins = entry, step + 1, list(joins)
        for index, (node, kind, *_) in enumerate(tasks):
            if kind in TaskKind.SENT:
                path, cause = f"{_PUSH}{index:010}{_FALSE}", f"__pregel_push{index}"
            else:
                awaited = sorted(join for join in joins if join_target(join) == node)
                triggers = [START] if kind == TaskKind.INPUT else [EDGE + node, *awaited]
                path, cause = _PULL + node, "".join(["__pregel_pull", *triggers])
            self._by_path[path] = self._by_id[self._task_id("", node, cause)] = WriteSite(index)

    def _task_id(self, outer: str, name: str, cause: str) -> str:
        namespace = "|".join(filter(None, [self._entry.namespace, outer, name]))
        place = f"{namespace}{self._step}{name}{cause}".encode()
        return str(UUID(xxh3_128_hexdigest(UUID(self._entry.id).bytes + place)))

    def sort(self, writes: Iterable[SavedWrite]) -> tuple[dict[WriteSite, list[SavedWrite]], bool]:
        """The writes by site, and whether there were any whose task is unknown."""
        sites: dict[WriteSite, list[SavedWrite]] = {}
        strays: list[SavedWrite] = []
        for write in writes:
            if write.task_id == NO_TASK or write.task_path.startswith(_UPDATE):
                continue  # An update's writes are in the checkpoint that it made.
            if site := self._by_id.get(write.task_id) or self._locate(write.task_path):
                self._by_id[write.task_id] = site
                sites.setdefault(site, []).append(write)
            else:
                strays.append(write)
        return sites, bool(strays)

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
        if site := self._by_id.get(id):
            return site
        if len(parts) == 1:
            # A subgraph with a memory has no ids in its namespace, and a replayed one has old ids.
            return WriteSite(self.nodes.index(name)) if self.nodes.count(name) == 1 else None
        outer = self.caller(parts[:1]) if len(parts) == 2 else None
        return outer and self._call(outer, name, id)

    def _call(self, outer: WriteSite, name: str, id: str) -> WriteSite | None:
        """An @task call that was killed before it wrote anything, or whose id is not given."""
        paths = [path for path, site in self._by_path.items() if site == outer]
        ids = [known for known, site in self._by_id.items() if site == outer]
        for path, outer_id, number in product(paths, ids, range(_MOST_CALLS)):
            part = f"{self.nodes[outer.task]}:{outer_id}"
            found = self._task_id(part, name, f"__pregel_push{path}{number}")
            if found == id or (not id and found in self._by_id):
                return WriteSite(outer.task, f"/#{number}")
        return None
