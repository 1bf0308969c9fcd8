"""Acquiring a thread's lease at the start of a run or an update, and releasing it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar, cast

from forkpoint.constants import START
from forkpoint.engine.driver.effects import CommitSession, Program, Sleep, UseStore
from forkpoint.engine.frame import Frame, RunContext
from forkpoint.engine.recorder.stored_errors import error_summary
from forkpoint.errors import ForkpointError
from forkpoint.storage.contract import Status, Summary
from forkpoint.storage.leases import Lease, current_caller
from forkpoint.storage.records import TaskKind
from forkpoint.storage.saver import BaseCheckpointSaver, storable_text, thread_key
from forkpoint.storage.session import Session

T = TypeVar("T")


def hold_thread(run: RunContext, then: Callable[[Session], T]) -> Program[T]:
    """Wait for the lease, then call `then` in the same store effect, to save a thread hop."""
    saver = run.saver
    assert saver is not None
    lease = run.lease = Lease(saver._leases, thread_key(run.thread_id), current_caller())
    run.leases = (*run.leases, lease.id)

    def begin(session: Session) -> T:
        run.session = session
        session.work_on(run.request.branch)
        if run.request.guard is not None:
            run.request.guard(session)
        return then(session)

    return (yield from open_session(saver, lease, begin))


def open_session(
    saver: BaseCheckpointSaver, lease: Lease, then: Callable[[Session], T]
) -> Program[T]:
    def attempt() -> tuple[float | None, T | None]:
        if (delay := lease.attempt()) is not None:
            return delay, None
        return None, then(Session(saver.store, lease))

    while True:
        delay, result = yield UseStore(saver, attempt)
        if delay is None:
            return cast(T, result)
        yield Sleep(delay)


def release_thread(frame: Frame, status: Summary | None) -> Program[None]:
    """Commit what is staged. The root graph releases the lease in that same commit.

    If a sync node is still running, the lease lasts until it ends, or a retry would run beside it.
    """
    run = frame.run
    if frame.caller is not None:
        if frame.recorder:
            yield from run.save()
    elif run.saver is not None and (session := run.session) is not None:
        if status is not None:
            session.report(status)
        if run.thread_calls.close(partial(_release_later, session)):
            session.release_with_next_commit()
        yield CommitSession(run.saver, session)
        if frame.recorder:
            frame.recorder.cache_state(run.saver._cache)


def _release_later(session: Session) -> None:
    with suppress(ForkpointError):  # No caller is left to tell, and the lease runs out.
        session.close()


def abandon(run: RunContext) -> Program[None]:
    """Free the thread, if it is still held, and commit nothing more."""
    calls = run.thread_calls
    if run.saver and run.lease and not calls.is_awaited and calls.close(run.lease.release):
        if run.session is not None:
            run.session.closed = True
        if run.lease.may_be_held:
            yield UseStore(run.saver, run.lease.release)
        run.lease.end()


def summary(
    frame: Frame, status: Status, error: BaseException | None = None, node: str | None = None
) -> Summary:
    pending = [task.node for task in frame.position.tasks if task.kind != TaskKind.HELD]
    node = node or next((name for name in pending or frame.position.last if name != START), None)
    text = error_summary(error) if error is not None and status == "failed" else None
    return Summary(status, node and storable_text(node), text)
