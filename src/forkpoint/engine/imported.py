"""Finding the calls and questions of a step that began on LangGraph.

LangGraph knows them only by their order within a task, so an import names them that way: "/#2"
is the third @task call, "/&0" the first subgraph and "?#1" the second question.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from itertools import count, takewhile
from typing import TYPE_CHECKING, Any

from forkpoint.codec import Image, equal, freeze
from forkpoint.engine.current import active_strand
from forkpoint.storage.records import Stored
from forkpoint.storage.task_log import Answered, Asked, Entered, Log, Returned

if TYPE_CHECKING:
    from forkpoint.engine.task_context import Scope

_BY_ORDER = re.compile(r"[/?][#&]\d+(?=$|[/?])")
_claiming = threading.Lock()


class ImportedPlaces:
    """Those of the current root step. It is empty unless that step was imported."""

    def __init__(self) -> None:
        self.known: set[tuple[int, str]] = set()
        self._asked: dict[tuple[int, str], Image] = {}

    def load(self, log: Log, root_task: int | None, image: Callable[[Stored], Image]) -> None:
        for _, event in log.entries:
            task = event.task if root_task is None else root_task
            if isinstance(event, Asked):
                for question in event.questions:
                    if self._note(task, question.path):
                        self._asked[task, question.path] = image(question.value)
            elif isinstance(event, Answered | Entered | Returned):
                self._note(task, event.path)

    def _note(self, task: int, path: str) -> bool:
        found = [(task, path[: part.end()]) for part in _BY_ORDER.finditer(path)]
        self.known.update(found)
        return bool(found)

    def name(self, scope: Scope, by_order: str, otherwise: str) -> str:
        """The name of a call that `scope` makes."""
        if self.known and (scope.root.index, f"{scope.path}/{by_order}") in self.known:
            return by_order
        return otherwise

    def question(self, scope: Scope, value: Any) -> str | None:
        """The imported path of the question that `scope` now asks, if it has one."""
        places = ((scope.root.index, f"{scope.path}?#{number}") for number in count())
        if not (imported := list(takewhile(self.known.__contains__, places))):
            return None
        owner, strand, _ = active_strand.get()
        with _claiming:
            claimed = vars(scope).setdefault("_claimed", set())
            free = [place for place in imported if place not in claimed]
            if owner is scope:
                # Tool calls run in any order, and one must not get another's approval.
                image = freeze(value, "interrupt()")
                same = [p for p in free if p in self._asked and equal(self._asked[p], image)]
                free = same or [p for p in free if p not in self._asked or strand == "tool0-"]
            claimed.update(free[:1])
        return free[0][1] if free else None
