"""Writes what LangGraph hands to a saver, under the thread's lease.

A run under `attach` holds the lease throughout. The saver alone is never told that a run has
ended, so it takes a brief lease and lets it run out. Its commits still pass until another writer
takes the thread; it then takes the lease again and repeats what was refused.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from forkpoint.codec import Mirror
from forkpoint.engine.driver.effects import (
    CommitSession,
    Either,
    Program,
    Sleep,
    UseStore,
    completion,
)
from forkpoint.errors import DamagedRecordError, ForkpointError, LeaseLostError
from forkpoint.interop.langgraph.channels import JOIN, is_state_key
from forkpoint.interop.langgraph.converter import Address, Converter
from forkpoint.interop.langgraph.saved import DELTA_COUNTERS, Saved, TaskWrites
from forkpoint.interop.langgraph.task_logs import summary
from forkpoint.interop.langgraph.visits import GraphInfo, Visit
from forkpoint.langgraph.graphs import Definition
from forkpoint.langgraph.values import Mirrors
from forkpoint.storage.at_fork import ForkAware
from forkpoint.storage.contract import Summary
from forkpoint.storage.framing import seal
from forkpoint.storage.leases import Lease
from forkpoint.storage.reader import StateImages, ThreadReader
from forkpoint.storage.records import ALIASES_LANE, SHAPES_LANE, alias_position, digest
from forkpoint.storage.retention import NO_OWNER
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.storage.session import Session

_SHARING_SECONDS = 0.002
"""How long a step's last writes wait for its checkpoint, so that one commit takes both."""
_SHARING_ITERATIONS = 8
"""They first let the event loop go round, since one iteration of a busy loop takes longer."""
_MOST_THREADS, _MOST_NAMESPACES, _MOST_BYTES = 512, 64, 32 << 20
_SMALL_SHAPE = 64

Operation = Callable[[Converter], bool]
"""Stages records. It returns True if a call is about to follow that can commit for both."""
Routine = Callable[[Converter, Session], bool]
"""Whether an operation will find all that it needs in the converter."""


class Owner(Protocol):
    """A run that holds the thread."""

    session: Session
    definition: Definition
    has_reported: bool
    """Its final status is staged. A run that is cancelled twice can leave writes under way."""

    def completed(self, saved: Saved, converter: Converter) -> Saved: ...


@dataclass(eq=False, slots=True)
class _Call:
    operation: Operation
    owner: Owner | None
    is_brief: bool
    lease: Lease | None = None
    session: Session | None = None
    """Set once it has staged its records."""
    commit: int = 0
    """The number of the commit that takes them at the latest."""
    waits: bool = False
    """Whether a call that is about to come can commit for both."""
    flushed: Future[None] | None = None
    """Done once one of the calls that share it has committed."""


class _WaitBriefly(NamedTuple):
    future: Future[None]

    def run(self) -> None:
        with suppress(TimeoutError):
            self.future.result(_SHARING_SECONDS)

    async def arun(self) -> None:
        import asyncio

        for _ in range(_SHARING_ITERATIONS):
            if self.future.done():
                return
            await asyncio.sleep(0)
        if not self.future.done():
            woken = completion(self.future)
            await asyncio.wait([woken], timeout=_SHARING_SECONDS)
            woken.cancel()


class ThreadWriter:
    """Holds the latest values of one thread, so that a step costs only what it changed."""

    def __init__(self, storage: BaseCheckpointSaver, thread_id: str) -> None:
        self._storage, self.thread_id = storage, thread_id
        self.size = 0
        self._lock = threading.Lock()
        self._callers: list[Operation] = []
        """The calls that have not returned."""
        self._arriving: list[_Call] = []
        """The calls that wait for `_lock`."""
        self._with_store: list[_Call] = []
        """The calls that may wait for the store while they hold `_lock`."""
        self._mirrors: dict[str, Mirrors] = {}
        self._seen: dict[str, dict[str, Any]] = {}
        self._early: dict[Address, list[TaskWrites]] = {}
        """Writes that came before their checkpoint."""
        self._session: Session | None = None
        self._is_open = False
        """Whether the next call that has no owner may go on with `_session`."""
        self._flushed: Future[None] | None = None
        """Set while `_session` has records that wait for others."""
        self._converter: Converter | None = None
        self._reader: ThreadReader | None = None
        self._version: object = None
        self._definition: Definition | None = None
        self._graphs: dict[str, GraphInfo] = {}
        self._stored_shapes: dict[GraphInfo, int] = {}
        """For each graph that is known only by its history, the size of its stored shape."""
        self._delta_keys: set[str] = set()
        self._has_repeated_ids = False

    @property
    def is_idle(self) -> bool:
        return not self._callers and not self._early

    def mirrors(self, namespace: str) -> Mirrors:
        found = self._mirrors[namespace] = self._mirrors.pop(namespace, {})
        for name in [name for name in list(self._mirrors) if name][:-_MOST_NAMESPACES]:
            self._mirrors.pop(name, None)
        return found

    def mirror(self, namespace: str, key: str) -> Mirror | None:
        return self._mirrors.get(namespace, {}).get(key)

    def copy_seen(self, seen: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        """Most nodes have not run since the last copy, and a diff skips what the two share."""
        last = self._seen.get
        self._seen = copy = {
            node: old if (old := last(node)) is not None and old == new else dict(new)
            for node, new in seen.items()
        }
        return copy

    def cached_visit(self, namespace: str, id: str | None) -> Visit | None:
        converter = self._converter
        return converter.visits.get((namespace, id)) if converter else None

    def put(self, saved: Saved, owner: Owner | None) -> Program[None]:
        is_routine = partial(self._is_next_step, saved)
        return self.write(partial(self._add_checkpoint, saved, [], owner), owner, is_routine)

    def put_writes(self, address: Address, batch: TaskWrites, owner: Owner | None) -> Program[None]:
        operation = partial(self._add_writes, address, batch, owner)
        return self.write(
            operation, owner, lambda converter, _: bool(converter.loaded_visit(address))
        )

    def write(
        self, operation: Operation, owner: Owner | None, is_routine: Routine | None = None
    ) -> Program[None]:
        """Stage an operation's records, and return once they are committed."""
        self._callers.append(operation)
        try:
            if owner is None:
                with suppress(LeaseLostError, DamagedRecordError):  # Another writer has been here.
                    return (yield from self._write(_Call(operation, None, True), is_routine))
            return (yield from self._write(_Call(operation, owner, False), is_routine))
        finally:
            self._callers.remove(operation)

    def _write(self, call: _Call, is_routine: Routine | None) -> Program[None]:
        storage = self._storage
        try:
            # An async run spends more on going to a storage thread than on a usual step's staging.
            if is_routine and self._needs_no_store(call, is_routine):
                self._attempt(call)
            if call.session is None:
                yield from self._attempt_with_store(call)
            if call.waits and call.flushed:
                yield _WaitBriefly(call.flushed)
        finally:
            if (session := call.session) is not None:
                yield from self._commit(call, session)
            elif call.lease and call.lease.may_be_held:
                yield UseStore(storage, call.lease.release)

    def _needs_no_store(self, call: _Call, is_routine: Routine) -> bool:
        """Whether staging can run on the event loop. A wrong True only blocks the loop."""
        session, converter = call.owner.session if call.owner else self._session, self._converter
        return bool(
            session
            and converter
            and not (self._with_store or session.closed or self._delta_keys)
            and (call.owner or (self._is_open and call.is_brief))
            and self._is_current(session, call.owner)
            and is_routine(converter, session)
        )

    def _is_next_step(self, saved: Saved, converter: Converter, session: Session) -> bool:
        parent = None if saved.namespace else converter.loaded_visit(("", saved.parent))
        return bool(
            parent
            and parent.checkpoint.tick == session.tip
            and parent.joins is not None
            and self._has_new_id(saved, parent)
            and not saved.delta_keys
        )

    def _attempt_with_store(self, call: _Call) -> Program[None]:
        attempt = UseStore(self._storage, partial(self._attempt, call))
        self._with_store.append(call)
        try:
            while (delay := (yield attempt)) is not None:
                yield Sleep(delay)
        finally:
            self._with_store.remove(call)

    def _commit(self, call: _Call, session: Session) -> Program[None]:
        if call.flushed is self._flushed:
            self._flushed = None
        try:
            if not 0 < call.commit <= session.confirmed:
                in_group = CommitSession(self._storage, session).arun
                yield Either(partial(session.commit, call.commit), in_group)
        finally:
            if call.flushed and not call.flushed.done():
                with suppress(InvalidStateError):
                    call.flushed.set_result(None)

    def _attempt(self, call: _Call) -> float | None:
        """Stage the operation, or return how long to wait for the lease."""
        self._arriving.append(call)
        with self._lock:
            self._arriving.remove(call)
            session = self._session_for(call)
            if not isinstance(session, Session):
                return session
            converter, is_followed = self._converter_for(session, call.owner), False
            try:
                is_followed = self._stage(call.operation, converter, session)
            finally:
                call.session = session
                if call.owner is None and not (session.lease.is_brief and session.nonce):
                    session.release_with_next_commit()
                    self._is_open = is_followed = False
                with session.lock:
                    call.commit = session.lease.commits + 1
                call.waits = is_followed
                call.flushed = self._flushed or (Future() if is_followed else None)
                self._flushed = call.flushed if is_followed else None
        return None

    def _session_for(self, call: _Call) -> Session | float:
        last = self._session
        if call.owner is not None:
            if (
                (session := call.owner.session).closed
                or session.lease.lost
                or call.owner.has_reported
            ):
                session.check()
                raise LeaseLostError(
                    f"This run of thread {self.thread_id!r} has ended or was taken over, so it "
                    "writes nothing more. Read the thread again to see where it stands."
                )
            self._is_open = False
            return session
        if last and self._is_open and call.is_brief and not last.closed:
            return last
        if last and self._is_open:
            with suppress(ForkpointError):  # Its own callers hear of that.
                last.commit()
        keeper = self._storage._leases
        call.lease = call.lease or Lease(keeper, self.thread_id, call, call.is_brief)
        if (delay := call.lease.attempt()) is not None:
            return delay
        self._is_open = True
        return Session(self._storage.store, call.lease)

    def _stage(self, operation: Operation, converter: Converter, session: Session) -> bool:
        with session.lock:
            roll_back, nonce = session.savepoint(), session.nonce
            try:
                is_followed = operation(converter)
                self._stage_shapes(session, is_final=session.summary.status != "running")
            except BaseException:
                roll_back()
                self._converter, session.nonce = None, nonce
                raise
        self._version = session.nonce, session.clock, self._definition
        return is_followed

    def _is_current(self, session: Session, owner: Owner | None) -> bool:
        """What the converter holds is good only if nobody else has written since."""
        version = session.nonce, session.clock, owner.definition if owner else None
        return self._version == version and not (self._session and self._session.has_failed)

    def _converter_for(self, session: Session, owner: Owner | None) -> Converter:
        is_current, self._session = self._is_current(session, owner), session
        self._definition = owner.definition if owner else None
        if self._converter is None or not is_current:
            session.commit()  # A new converter reads what is stored.
            self._converter = Converter(session, self._graph)
            self._graphs, self._stored_shapes = {}, {}
        converter, self._reader = self._converter, None
        converter.to, converter.branch = session, session.branch_id
        converter.reader = self._current_reader if session.head or session.nonce else None
        return converter

    def _current_reader(self) -> ThreadReader:
        """A reader for this operation alone, since a reader keeps all that it has fetched."""
        assert self._session is not None
        self._reader = self._reader or self._session.reader()
        return self._reader

    def _graph(self, name: str) -> GraphInfo:
        if name in self._graphs:
            return self._graphs[name]
        session = self._session
        assert session is not None
        if known := self._definition and self._definition.at(name):
            graph = GraphInfo(session.stage_shape(known.fingerprint, known.shape))
            graph.entry = known.entry
            graph.joins = {channel for channel in known.graph.channels if channel.startswith(JOIN)}
        else:
            position = int.from_bytes(digest(f"{session.nonce} {name}", 5))
            graph, is_stored = GraphInfo(0), position in session.shapes
            graph.number = session.stage_shape(position, graph.shape())
            if is_stored:
                graph.saw_shape(ThreadReader(session.store, self.thread_id).shape_at(position))
            self._stored_shapes[graph] = graph.size
        return self._graphs.setdefault(name, graph)

    def _stage_shapes(self, session: Session, is_final: bool) -> None:
        """A large shape is written again only as it grows by a share, and when the run stops."""
        for graph, size in self._stored_shapes.items():
            if graph.size != size and (
                is_final or size < _SMALL_SHAPE or 4 * graph.size > 5 * size
            ):
                session.replace(seal(SHAPES_LANE, session.shapes[graph.number], [graph.shape()]))
                self._stored_shapes[graph] = graph.size

    def _add_checkpoint(
        self, saved: Saved, early: list[TaskWrites], owner: Owner | None, converter: Converter
    ) -> bool:
        """`early` keeps the writes that came before it, in case its commit has to be repeated."""
        session, address = self._session, (saved.namespace, saved.id)
        assert session is not None
        session.nonce = session.nonce or int.from_bytes(os.urandom(6)) + 1
        if type(counters := saved.metadata.get(DELTA_COUNTERS)) is dict:
            self._delta_keys.update(counters)
        saved = owner.completed(saved, converter) if owner else saved
        parent, reader = converter.visit(saved.namespace, saved.parent), converter.reader
        is_new = parent and self._has_new_id(saved, parent)
        taken = [] if is_new or reader is None else reader().aliases(saved.id)
        if visit := converter.visit(*address) if taken else converter.visits.get(address):
            converter.overwrite(visit, saved)
        else:
            tip = session.tip
            early += self._early.pop(address, [])
            stays = not saved.namespace and self._is_older_than_tip(saved, parent, converter)
            visit = converter.add_checkpoint(saved, early)
            if stays:
                session.move_tip(tip)
            if taken:  # Another namespace has a checkpoint with this id.
                self._has_repeated_ids = True
                ticks = [*taken, visit.checkpoint.tick]
                session.replace(seal(ALIASES_LANE, alias_position(saved.id), ticks))
            if early:
                converter.add_writes(visit, early)
            converter.forget_before(visit)
        if not saved.namespace:
            self._cache_state(visit, saved, converter)
        self._report(visit, owner)
        return False  # LangGraph holds the next checkpoint back until this one is stored.

    def _has_new_id(self, saved: Saved, parent: Visit) -> bool:
        is_next = not parent.has_child and saved.id > (saved.parent or "")
        return is_next and not self._has_repeated_ids

    def _is_older_than_tip(self, saved: Saved, parent: Visit | None, converter: Converter) -> bool:
        """LangGraph takes the checkpoint with the highest id as the latest."""
        assert self._session is not None
        tip = self._session.tip
        if not tip or converter.reader is None or (parent and parent.checkpoint.tick == tip):
            return False
        checkpoint = (converter.visit_at(tip) or converter.reader().linked("", tip)).checkpoint
        return saved.id < (checkpoint.imported_id or "")

    def _cache_state(self, visit: Visit, saved: Saved, converter: Converter) -> None:
        manifest = converter.chains(visit).manifests.image
        images = {key: image for key, image in saved.channels.items() if is_state_key(key)}
        self._storage._cache.forget(self.thread_id)
        self._storage._cache.put(self.thread_id, visit.checkpoint, StateImages(manifest, images))
        self.size = sum(v[2] if type(v) is list else len(v) for v in manifest.values())

    def _add_writes(
        self, address: Address, batch: TaskWrites, owner: Owner | None, converter: Converter
    ) -> bool:
        if address in self._early or (visit := converter.visit(*address)) is None:
            self._early.setdefault(address, []).append(batch)
            return False
        was_done = len(visit.log.finished)
        converter.add_writes(visit, [batch])
        self._report(visit, owner)
        is_last = was_done < len(visit.log.finished) == len(visit.checkpoint.tasks)
        # LangGraph holds a checkpoint back until the writes to a DeltaChannel are stored.
        is_awaited = not self._delta_keys.isdisjoint(channel for channel, _ in batch.writes)
        return not is_awaited and bool(self._arriving or (is_last and not visit.has_child))

    def _report(self, visit: Visit, owner: Owner | None) -> None:
        session = self._session
        assert session is not None
        if owner is not None:
            now = Summary("running")
        elif visit.checkpoint.tick == session.tip or not session.tip:
            now = summary(visit, "running") if session.tip else Summary("running")
            now = Summary("running", None, NO_OWNER) if now.status == "running" else now
        else:
            return
        if now != session.summary or now.status == "done":
            session.report(now)
            session.summary = now


class ThreadWriters(ForkAware):
    """The writers of the threads that were used last."""

    def __init__(self, storage: BaseCheckpointSaver) -> None:
        self._storage = storage
        self.after_fork_in_child()
        self.watch_forks()

    def after_fork_in_child(self) -> None:
        self._lock = threading.Lock()
        self._writers: dict[str, ThreadWriter] = {}

    def get(self, thread_id: str) -> ThreadWriter:
        with self._lock:
            if (writer := self._writers.pop(thread_id, None)) is None:
                writer = ThreadWriter(self._storage, thread_id)
                self._make_room()
            self._writers[thread_id] = writer
            return writer

    def forget(self, thread_ids: Sequence[str]) -> None:
        with self._lock:
            for thread_id in thread_ids:
                self._writers.pop(thread_id, None)

    def _make_room(self) -> None:
        size = sum(writer.size for writer in self._writers.values())
        for writer in list(self._writers.values()):
            if size <= _MOST_BYTES and len(self._writers) < _MOST_THREADS:
                return
            if writer.is_idle:
                size -= self._writers.pop(writer.thread_id).size
