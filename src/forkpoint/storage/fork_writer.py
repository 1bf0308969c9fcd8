"""Write a fork: a checkpoint that continues a step from a given tick, subgraphs included.

All of it is copying records, so it needs none of the graph's code.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence

from forkpoint.storage.framing import damaged
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint, Nesting, Stored
from forkpoint.storage.session import Session
from forkpoint.storage.task_log import (
    Accessed,
    Answered,
    Asked,
    Called,
    Entered,
    Event,
    Failed,
    Log,
    Started,
    Suspended,
    Written,
)


def new_nonce() -> int:
    return int.from_bytes(os.urandom(8))


def now() -> int:
    return time.time_ns() // 1000


def can_run_in_place(point: Point) -> bool:
    """A subgraph's manual checkpoint that has never been run needs no fork."""
    return point.checkpoint.source in ("update", "fork") and not point.log.has_run


def ancestry(reader: ThreadReader, point: Point) -> list[Point]:
    """The checkpoints of the enclosing graphs, from the root down, and then `point`."""
    nesting = point.checkpoint.nesting
    parents = nesting.parents if nesting else {}
    return [*(reader.require(namespace, id) for namespace, id in parents.items()), point]


def call_of(reader: ThreadReader, parent: Point, child: Checkpoint) -> Entered:
    for call in parent.log.calls():
        if child.nesting and call.owner == child.nesting.owner:
            return call
    raise damaged(reader.thread_id, f"no call leads to the subgraph checkpoint {child.id}")


class Forker:
    def __init__(
        self,
        session: Session,
        reader: ThreadReader,
        metadata: Stored | None,
        edited_state: Stored | None = None,
    ) -> None:
        """`edited_state` replaces the state of the checkpoint that is replayed."""
        self._edited_state = edited_state
        self._session = session
        self._reader = reader
        self._metadata = metadata

    def replay(self, path: Sequence[Point]) -> Point:
        """Fork so that the tasks of the last of `path`, an ancestry, all run again."""
        target = path[-1].checkpoint
        as_of = (target.nesting and target.nesting.as_of) or target.tick
        return self._fork(path[0], path[1:], as_of, None, replay=True)

    def reopen(self, point: Point, as_of: int) -> Point:
        """Fork a root checkpoint with everything that its tasks had done before a tick."""
        return self._fork(point, (), as_of, None, replay=False)

    def _fork(
        self,
        point: Point,
        below: Sequence[Point],
        as_of: int,
        nesting: Nesting | None,
        replay: bool,
    ) -> Point:
        session, old = self._session, point.checkpoint
        step = old.step + (session.branch is None)  # A named branch lines up with its origin.
        new = old.child(session.tick(), new_nonce(), "fork", step, now())._replace(
            metadata=self._metadata, branch=session.branch_id, nesting=nesting
        )
        new = new._replace(line=new.tick, parent_records=point.log.records)
        if self._is_edited(replay, below):
            new = new._replace(state=self._edited_state or old.state, source="update")
        session.stage_checkpoint(new)
        log_tick = session.tick()  # Before the subgraphs' forks, as the original entries were.
        parents = {**(nesting.parents if nesting else {}), new.namespace: new.id}
        target = call_of(self._reader, point, below[0].checkpoint) if below else None
        events: list[Event] = []
        for tick, event in point.log.entries:
            if event is target:
                assert isinstance(event, Entered)
                events.append(self._reenter(event, below[0], below[1:], as_of, parents, True))
            elif isinstance(event, Written):
                # LangGraph's task ids change with the checkpoint's. A Command's update has none.
                events += [event] if event.is_update else []
            elif isinstance(event, Failed | Started | Called | Accessed | Suspended):
                continue
            elif tick >= as_of and not (tick == as_of and isinstance(event, Answered)):
                continue  # Answers that came together with the one being replaced still stand.
            elif replay and (target is None or event.task != target.task):
                continue  # Parallel tasks are not before the target, so they run again.
            elif isinstance(event, Entered):
                if child := self._reader.position(event, as_of):
                    events.append(self._reenter(event, child, (), as_of, parents, False))
            elif isinstance(event, Asked):
                events.append(event._replace(inherited=True))
            elif not replay or event is not point.log.finished.get(event.task):
                events.append(event)
        log = Log()
        if events:
            log.add(session.stage_log(new, events, log_tick), events)
        return Point(new, log)

    def _is_edited(self, replay: bool, below: Sequence[Point]) -> bool:
        return self._edited_state is not None and replay and not below

    def _reenter(
        self,
        call: Entered,
        child: Point,
        below: Sequence[Point],
        as_of: int,
        parents: Mapping[str, str],
        replay: bool,
    ) -> Entered:
        owner = self._session.tick()
        in_place = not below and can_run_in_place(child) if replay else not child.checkpoint.tasks
        if not in_place or self._is_edited(replay, below) or (replay and self._session.branch):
            assert child.checkpoint.nesting is not None
            nesting = child.checkpoint.nesting._replace(parents=parents, owner=owner, as_of=0)
            child = self._fork(child, below, as_of, nesting, replay)
        return call._replace(owner=owner, start=child.checkpoint.tick)
