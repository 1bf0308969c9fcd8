"""Telling which @task or subgraph call of an earlier attempt a call repeats.

A call's path leads to its result, its answers and its idempotency key, so it must be the same
on each attempt. Calls with equal inputs are the same call. Calls whose inputs differ go by their
order, but only if that is certain, because one OS thread or asyncio task made them all.
"""

from __future__ import annotations

import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from itertools import chain, count
from typing import Any

from forkpoint.constants import START
from forkpoint.engine.blueprint import Blueprint, NodeSpec
from forkpoint.engine.calls.call_key import call_key, code_digest, subgraph_key
from forkpoint.engine.calls.input_digest import input_digest
from forkpoint.engine.driver.effects import Program, Sleep
from forkpoint.engine.frame import Scope
from forkpoint.engine.loop.routes import interpret
from forkpoint.errors import (
    AmbiguousCallError,
    GraphDrained,
    InvalidUpdateError,
    UnstorableValueError,
)
from forkpoint.storage.fork_writer import now
from forkpoint.storage.leases import current_caller
from forkpoint.storage.task_log import Invoked

# How long a call waits for the earlier attempt's calls to be claimed, beyond the time that they
# took to come then. Waiting too little gives an error, and never another call's result.
_SPARE_SECONDS, _MOST_SECONDS = 1.0, 15.0


class CallMatcher:
    """The calls of one attempt, and those of the attempts before it."""

    def __init__(self, scope: Scope) -> None:
        self.lock = threading.Lock()
        self.owner = owner = scope.log_owner
        self.log = owner.frame.progress.invoked.setdefault((owner.index, scope.path), [])
        self.groups: defaultdict[str, _CallGroup] = defaultdict(_CallGroup)
        self._numbers = {is_graph: (count(), set[int]()) for is_graph in (False, True)}
        for call in {(call.stem, call.ordinal): call for call in self.log}.values():
            self.groups[call.stem].add(call)
            self._numbers[bool(call.graph)][1].add(call.number)

    def new_number(self, is_graph: bool) -> int:
        numbers, used = self._numbers[is_graph]
        return next(number for number in numbers if number not in used)


class _CallGroup:
    """The calls of one @task function, or of subgraphs."""

    def __init__(self) -> None:
        self.unclaimed: dict[int, Invoked] = {}
        self.by_key: defaultdict[bytes, deque[Invoked]] = defaultdict(deque)
        self.used: set[int] = set()
        self.ordinals = count()
        self.earlier_threads: defaultdict[int, set[int]] = defaultdict(set)
        self.threads: defaultdict[int, dict[Any, int]] = defaultdict(dict)
        """By graph: the OS threads or asyncio tasks that have called in this attempt."""
        self.waiting: list[Match] = []
        self.by_order: dict[bytes, Match] = {}
        """The calls that were matched by order, under the key of the call that they claimed."""
        self.found_in_format_1: set[int] = set()
        """The ordinals of format 1's calls that a call with equal inputs has claimed."""
        self.has_waited = False

    def add(self, call: Invoked) -> None:
        self.unclaimed[call.ordinal] = call
        self.by_key[call.key].append(call)
        self.used.add(call.ordinal)
        self.earlier_threads[call.graph].add(call.thread)

    def take_equal(self, key: bytes, graph: int) -> Invoked | None:
        for call in self.by_key.get(key, ()):
            if call.ordinal in self.unclaimed and self._is_of(call, graph):
                self.by_key[key].remove(call)
                return self.unclaimed.pop(call.ordinal)
        return None

    def first_unclaimed(self, graph: int) -> Invoked | None:
        return next((call for call in self.unclaimed.values() if self._is_of(call, graph)), None)

    def _is_of(self, call: Invoked, graph: int) -> bool:
        # A subgraph that no earlier call has is one whose code has changed, or a new one.
        return call.graph == graph or graph not in self.earlier_threads


class Match:
    """One call. Make it where the call is made, and wait for it before the call runs."""

    def __init__(
        self, scope: Scope, task: NodeSpec | None, inputs: Any, graph: Blueprint | None = None
    ) -> None:
        """`inputs` are the positional and keyword arguments of a `task`, or a `graph`'s input."""
        self._scope, self._matcher = scope, scope.part(CallMatcher)
        self._name = f"task {task.name!r}" if task else f"subgraph {graph and graph.name!r}"
        prefix, own_thread = scope.strand()
        self._stem = f"{task.name}@{prefix}" if task else prefix
        self._graph = graph.fingerprint if graph else 0
        can_repeat = self._matcher.owner.frame.recorder or scope.can_be_retried()
        if untracked := scope.frame.untracked:  # A resumed attempt has no untracked values.
            inputs = untracked.without(inputs, scope.frame.position.values)
        self._key = input_digest(inputs) if can_repeat else b""
        self._format_1_ordinals = self._find_in_format_1(task, inputs, graph)
        self._started = (now() - scope.attempt_started) // 1000
        self._found: tuple[str, int] | AmbiguousCallError | None = None
        self.is_new = False
        thread = current_caller()
        with self._matcher.lock:
            group = self._group = self._matcher.groups[self._stem]
            threads = group.threads[self._graph]
            self._thread = threads.setdefault(
                thread, 0 if thread is own_thread else len(threads) + 1
            )
            is_known = not group.earlier_threads or self._graph in group.earlier_threads
            if (is_known or not self._thread) and (
                equal := group.take_equal(self._key, self._graph)
            ):
                self._claim(equal)
            elif (mistaken := group.by_order.pop(self._key, None)) is not None:
                mistaken._add()  # So that the next attempt tells the two apart.
                raise self._ambiguous(
                    "came in another order than before, and one got the result of another. "
                    "Continue the thread again: each now has its own"
                )
            else:
                group.waiting.append(self)
                if not self._thread and self._is_in_order() and len(group.waiting) == 1:
                    self._settle_waiting()
                elif not self._has_unclaimed():
                    group.waiting.pop()
                    self._add()

    def wait(self) -> Program[tuple[str, int]]:
        """The last part of the call's path, and its number among the caller's calls.

        A call that equals none of the earlier attempt's is new if they all turn up again.
        """
        group, deadline = self._group, None
        while self._found is None:
            with self._matcher.lock:
                if deadline is None:
                    latest = max((call.started for call in group.unclaimed.values()), default=0)
                    deadline = time.monotonic() + min(_SPARE_SECONDS + latest / 1000, _MOST_SECONDS)
                if self._found is None and not self._has_unclaimed():
                    group.waiting.remove(self)
                    self._add()
                elif self._found is None and (group.has_waited or time.monotonic() > deadline):
                    group.has_waited = True
                    self._settle_waiting()
            if self._found is None:
                if self._scope.frame.is_stopping():
                    raise GraphDrained("its caller stopped")
                yield Sleep(0.01)
        if isinstance(self._found, AmbiguousCallError):
            raise self._found
        return self._found

    def _has_unclaimed(self) -> bool:
        return self._group.first_unclaimed(self._graph) is not None

    def _is_in_order(self) -> bool:
        group = self._group
        by_graph = group.earlier_threads
        earlier = by_graph.get(self._graph) or {c.thread for c in group.unclaimed.values()}
        return bool(group.unclaimed) and len(earlier) <= 1 and len(group.threads[self._graph]) == 1

    def _settle_waiting(self) -> None:
        group = self._group
        waiting, group.waiting = group.waiting, []
        for match in waiting:
            if equal := group.take_equal(match._key, match._graph):
                match._claim(equal)
            elif (call := group.first_unclaimed(match._graph)) is None:
                match._add()
            elif call.inherited or match._is_in_order():
                match._claim(group.unclaimed.pop(call.ordinal))
                if not call.inherited:
                    group.by_order[call.key] = match
            else:
                match._found = match._ambiguous(
                    "come from several threads or asyncio tasks, with other arguments than before, "
                    "so their results cannot be told apart. Make what varies, such as a time or "
                    "an id, inside a task, or make the calls from one place. To start the node "
                    "afresh, use update_state"
                )

    def _find_in_format_1(
        self, task: NodeSpec | None, inputs: Any, graph: Blueprint | None
    ) -> list[int]:
        """The ordinals of the calls with these inputs that format 1 stored, with no `Invoked`."""
        owner, key = self._matcher.owner, b""
        if not (known := owner.frame.progress.format_1_keys):
            return []
        with suppress(UnstorableValueError, InvalidUpdateError):
            if task and task.action:
                key = call_key((code_digest(task.action.source), *inputs))
            elif graph:
                (given,) = inputs
                if graph.entry == START:
                    given = interpret(graph, "", given, is_input=True)[0]
                key = subgraph_key(graph.fingerprint, given)
        prefix = f"{self._scope.path}/{self._stem}"
        ends = (path.removeprefix(prefix) for path in known.get((owner.index, key), ()))
        return [int(end) for end in ends if end.isdecimal()]

    def _claim(self, call: Invoked) -> None:
        self._found = f"{self._stem}{call.ordinal}", call.number
        if call.ordinal in self._format_1_ordinals:
            self._group.found_in_format_1.add(call.ordinal)

    def _add(self) -> None:
        group, matcher, own = self._group, self._matcher, self._format_1_ordinals
        if group.used.issuperset(own) and not group.found_in_format_1.issuperset(own):
            self._found = self._ambiguous(
                "came in another order than before, and one got the result of another. "
                "To start the node afresh, use update_state"
            )
            return
        ordinal = next(free for free in chain(own, group.ordinals) if free not in group.used)
        group.used.add(ordinal)
        call = Invoked(
            task=matcher.owner.index,
            path=self._scope.path,
            stem=self._stem,
            ordinal=ordinal,
            number=matcher.new_number(bool(self._graph)),
            graph=self._graph,
            key=self._key,
            thread=self._thread,
            started=self._started,
        )
        matcher.log.append(call)
        if recorder := matcher.owner.frame.recorder:
            recorder.log.note(call)
        self.is_new = True
        self._claim(call)

    def _ambiguous(self, problem: str) -> AmbiguousCallError:
        return AmbiguousCallError(
            f"Node {self._scope.name!r} is running again, and its calls of {self._name} {problem}."
        )
