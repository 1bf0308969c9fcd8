"""The saver: a store, its settings, and the operations on whole threads."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from datetime import timedelta
from itertools import islice
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    NamedTuple,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    cast,
    get_args,
)

from forkpoint.errors import DamagedRecordError, ForkpointError, ThreadBusyError, UnknownThreadError
from forkpoint.storage.checkpoint_tuples import ReadsTuples
from forkpoint.storage.contract import ThreadStore
from forkpoint.storage.encrypted_store import EncryptedStore, backend_of, keys_of
from forkpoint.storage.encryption import EncryptionKey, Keys
from forkpoint.storage.labels import scan_labels
from forkpoint.storage.leases import Lease, LeaseKeeper, current_caller
from forkpoint.storage.reader import ThreadReader
from forkpoint.storage.records import Root
from forkpoint.storage.retention import (
    FailureReason,
    PruneReport,
    Pruning,
    ThreadInfo,
    ThreadStatus,
    all_records,
    matching_threads,
)
from forkpoint.storage.session import Session
from forkpoint.storage.state_cache import StateCache
from forkpoint.storage.thread_filter import Since, ThreadFilter, Where

if TYPE_CHECKING:
    from uuid import UUID

    from forkpoint.storage.backends.rekey import RekeyReport
    from forkpoint.storage.executor import Background

    ThreadId = str | int | UUID

T = TypeVar("T")

LONGEST_THREAD_ID = 255


class _Awaiter(NamedTuple):
    """The asyncio task for which a worker thread is doing an operation."""

    task: Any
    cancelled: threading.Event


_awaiter: ContextVar[_Awaiter | None] = ContextVar("forkpoint_awaiter", default=None)


class SaverSettings(TypedDict, total=False):
    """The keyword arguments that every saver takes. `BaseCheckpointSaver` explains them."""

    lease_seconds: float
    wait_seconds: float
    watch_limit: int | None
    encryption_key: EncryptionKey | None


def thread_key(thread_id: object) -> str:
    """The text by which every store knows a thread."""
    uuid = sys.modules.get("uuid")
    if isinstance(thread_id, str):
        text = str.__str__(thread_id)
    elif type(thread_id) is int or (uuid and isinstance(thread_id, uuid.UUID)):
        text = str(thread_id)
    else:
        raise ValueError(f"A thread_id is a str, an int or a UUID, not {type(thread_id).__name__}.")
    if not text:
        problem = "is empty"
    elif len(text) > LONGEST_THREAD_ID:
        problem = f"has {len(text):,} characters"
    elif "\0" in text:
        problem = "contains a NUL character"
    elif text != storable_text(text):
        problem = "contains a lone surrogate"
    else:
        return text
    raise ValueError(
        f"The thread_id {text[:40]!r} {problem}. "
        f"Use 1 to {LONGEST_THREAD_ID} characters of valid text, without NUL."
    )


def storable_text(text: str) -> str:
    """Text that every database accepts in a text column."""
    return text.replace("\0", "\\0").encode(errors="backslashreplace").decode()


class BaseCheckpointSaver(ReadsTuples):
    """Keeps threads in a `ThreadStore`. Every saver serves both sync and async runs.

    Args:
        store: The database that holds the threads.
        lease_seconds: How long a writer's lease lasts unless it is renewed. After a crash, another
            machine can continue the thread when this time has passed.
        wait_seconds: How long a second writer waits before it raises `ThreadBusyError`.
        watch_limit: Has no effect: every in-place edit is found in its own step.
        encryption_key: Encrypts what is stored: 32 random bytes, raw or in base64 or hex. Of
            several keys, the first encrypts and any decrypts.

    Example:
        with BaseCheckpointSaver(MyStore()) as saver:
            graph = builder.compile(checkpointer=saver)
    """

    def __init__(
        self,
        store: ThreadStore,
        *,
        lease_seconds: float = 10,
        wait_seconds: float = 30,
        watch_limit: int | None = None,
        encryption_key: EncryptionKey | None = None,
    ) -> None:
        if not lease_seconds > 0 or not wait_seconds >= 0:
            raise ValueError("lease_seconds must be above 0, and wait_seconds at least 0.")
        if keys := Keys.parse(encryption_key):
            store = EncryptedStore(backend_of(store), keys)
        self.store = store
        self._leases = LeaseKeeper(store, lease_seconds, wait_seconds)
        self._cache = StateCache()
        self._workers: Background | None = None

    def __class_getitem__(cls, version_type: object) -> type[Self]:
        return cls  # Programs annotate with BaseCheckpointSaver[str].

    def setup(self) -> Any:
        """Create the tables now. The first write does so too."""
        self.store.setup()

    def close(self) -> None:
        """Stop the background threads, and close the connections that the saver opened."""
        if self._workers is not None:
            self._workers.close()
            self._workers = None
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self.close)

    def list_threads(
        self,
        *,
        status: ThreadStatus | None = None,
        reason: FailureReason | None = None,
        prefix: str = "",
        older_than: timedelta | None = None,
        limit: int | None = None,
        since: Since | None = None,
        where: Where | None = None,
        search: str = "",
    ) -> Iterator[ThreadInfo]:
        """Threads, most recently run first. Pages are fetched as the iterator advances.

        Args:
            status: Only threads with this status.
            reason: Only failed threads that stopped for this reason.
            prefix: Only threads whose id starts with this text.
            older_than: Only threads that last ran longer ago than this.
            limit: The most threads to yield, or None for all.
            since: Only threads that last ran at this time or later, or within this long. A date or
                a time without a zone is local.
            where: Only threads for which each of these keys had this value in the metadata of
                some run. Values are compared as text, so 7 matches "7".
            search: Only threads whose id, node or whole error, with its causes, has this text in
                any case.
        """
        if status is not None and status not in get_args(ThreadStatus):
            choices = ", ".join(get_args(ThreadStatus))
            raise ValueError(f"There is no status {status!r}. Use one of: {choices}.")
        if reason is not None and reason not in get_args(FailureReason):
            choices = ", ".join(get_args(FailureReason))
            raise ValueError(f"There is no reason {reason!r}. Use one of: {choices}.")
        if limit is not None and limit < 0:
            raise ValueError("limit is at least 0, or None for every thread.")
        status = status or ("failed" if reason else None)
        age, wanted = _seconds(older_than), ThreadFilter.of(since, where, search)
        found = matching_threads(self.store, status, storable_text(prefix), age, wanted)
        return islice((info for info in found if reason in (None, info.reason)), limit)

    def index_threads(self) -> int:
        """Index the metadata of threads from format 1, which `where` otherwise has to read.

        Returns how many it indexed. It is safe to repeat, and to call while others run.
        """
        count = 0
        for info in () if keys_of(self.store) else self.list_threads():
            row = self.store.thread(info.thread_id)
            root = Root.unpack(row.root if row else None, info.thread_id)
            if root.labeled is None and root.has_checkpoints:
                with self._session(info.thread_id) as session:
                    session.relabel(scan_labels(session.reader()))
                count += 1
        return count

    def rekey(self, progress: Callable[[int], object] = lambda _: None) -> RekeyReport:
        """Encrypt all of a SQL database with the saver's first key, so that it needs no other.

        It covers the store and the workers' runs too, and deletes the cache's entries under other
        keys. It can be killed and run again.

        Args:
            progress: Called with the number of values rewritten so far.
        """
        if not keys_of(self.store):
            raise ValueError("rekey needs a saver with encryption_key=[new_key, old_key, ...].")
        if (rekey := getattr(backend_of(self.store), "rekey", None)) is None:
            raise TypeError("rekey works on SQLite and PostgreSQL. Export and import the threads.")
        return cast("RekeyReport", rekey(progress))

    def delete_thread(self, thread_id: ThreadId) -> None:
        """Remove a thread and all its history. A missing thread is no error.

        Args:
            thread_id: The thread to remove. A run that holds it is waited for.
        """
        key = thread_key(thread_id)
        # No session: a thread whose root is damaged must still be deletable.
        with self._leased(key) as lease:
            # Not from `lost` alone: a heartbeat just after the deletion sets that too.
            if not self.store.delete(key, lease.id):
                lease.lost = True
                lease.check()
        self._cache.forget(key)
        self._reclaim()

    def copy_thread(self, source_thread_id: ThreadId, target_thread_id: ThreadId) -> None:
        """Copy a thread, with all its branches, to an id that is not in use.

        The copy has the same checkpoint and interrupt ids, shares no data with its source, and has
        its own idempotency keys.

        Args:
            source_thread_id: The thread to copy.
            target_thread_id: The id of the copy.
        """
        source_key, target_key = thread_key(source_thread_id), thread_key(target_thread_id)
        taken = ValueError(
            f"Thread {target_key!r} already exists. Delete it first, or choose another id."
        )
        if source_key == target_key:
            raise taken
        # A fixed order, so that two opposite copies do not wait for each other.
        first_key, second_key = sorted((source_key, target_key))
        with self._session(first_key) as first, self._session(second_key) as second:
            source, target = (first, second) if first_key == source_key else (second, first)
            if not source.root().has_checkpoints:
                raise UnknownThreadError(f"There is no thread {source_key!r} to copy.")
            if target.root().has_checkpoints:
                raise taken
            assert source.lease.row is not None
            target.adopt(source.root(), all_records(self.store, source_key))
            if target.labeled is None:
                target.relabel(scan_labels(source.reader()))
            target.report(source.lease.row.summary)

    def prune(
        self,
        thread_ids: Iterable[ThreadId] | None = None,
        *,
        strategy: Literal["keep_latest", "delete"] = "keep_latest",
        keep: int | None = None,
        older_than: timedelta | None = None,
        dry_run: bool = False,
    ) -> PruneReport:
        """Remove old checkpoints, and report what was removed.

        The head, named branches and whatever they need always stay. A busy or damaged thread
        raises only after the others are done.

        Args:
            thread_ids: The threads to prune, or None for all.
            strategy: "keep_latest" removes old checkpoints; "delete" removes the given threads.
            keep: How many of the newest checkpoints stay.
            older_than: Checkpoints younger than this stay.
            dry_run: Report what would be removed, and change nothing.
        """
        if strategy not in ("keep_latest", "delete"):
            raise ValueError(f"There is no strategy {strategy!r}. Use 'keep_latest' or 'delete'.")
        if keep is not None and keep < 1:
            raise ValueError("keep must be at least 1: a thread's head is always kept.")
        if strategy == "delete" and (thread_ids is None or keep or older_than is not None):
            raise ValueError("strategy='delete' takes thread ids, and neither keep nor older_than.")
        if thread_ids is None:
            thread_ids = [info.thread_id for info in self.list_threads()]
        if isinstance(thread_ids, str | bytes) or not isinstance(thread_ids, Iterable):
            thread_ids = [thread_key(thread_ids)]
        age, reports = _seconds(older_than), [PruneReport()]
        skipped: dict[str, ForkpointError] = {}
        for key in dict.fromkeys(map(thread_key, thread_ids)):
            try:
                reports.append(self._prune(key, strategy, keep or 0, age, dry_run))
            except (ThreadBusyError, DamagedRecordError) as error:
                skipped[key] = error
        total = PruneReport(*map(sum, zip(*reports, strict=True)))
        if total.threads and not dry_run:
            self._reclaim()
        for failure in skipped.values():
            failure.add_note(f"Threads skipped: {list(skipped)}. For the others: {total}.")
            raise failure
        return total

    def _reclaim(self) -> None:
        try:
            self.store.reclaim()
        except Exception as error:
            import logging  # Here, so that importing a saver never loads it.

            logging.getLogger("forkpoint.storage").warning(
                "The data was removed, but its space was not given back: %s",
                error,
                exc_info=not isinstance(error, ForkpointError),
            )

    def _prune(
        self, key: str, strategy: str, keep: int, older_than: float | None, dry_run: bool
    ) -> PruneReport:
        def plan(reader: ThreadReader) -> Pruning:
            pruning = Pruning(reader)
            if strategy != "delete":
                pruning.keep(keep, older_than)
            return pruning

        if dry_run:
            return plan(ThreadReader(self.store, key)).sweep()[1]
        with self._session(key) as session:
            spans, report = plan(session.reader()).sweep()
            session.erase(spans)
            if strategy == "delete":
                session.head = session.nonce = 0  # Closing it now removes the thread.
                self._cache.forget(key)
        return report

    async def alist_threads(self, **filters: Any) -> AsyncIterator[ThreadInfo]:
        """The async form of `list_threads`, with the same arguments."""
        threads = self.list_threads(**filters)
        while page := await in_thread(lambda: list(islice(threads, 100))):
            for info in page:
                yield info

    async def adelete_thread(self, thread_id: ThreadId) -> None:
        """The async form of `delete_thread`, with the same arguments."""
        await in_thread(lambda: self.delete_thread(thread_id))

    async def acopy_thread(self, source_thread_id: ThreadId, target_thread_id: ThreadId) -> None:
        """The async form of `copy_thread`, with the same arguments."""
        await in_thread(lambda: self.copy_thread(source_thread_id, target_thread_id))

    async def aprune(
        self, thread_ids: Iterable[ThreadId] | None = None, **options: Any
    ) -> PruneReport:
        """The async form of `prune`, with the same arguments."""
        return await in_thread(lambda: self.prune(thread_ids, **options))

    def _reader(self, thread_id: object) -> ThreadReader:
        return ThreadReader(self.store, thread_key(thread_id))

    def _background(self) -> Background:
        if self._workers is None or self._workers.pid != os.getpid():
            from forkpoint.storage.executor import Background

            self._workers = Background(self.store)
        return self._workers

    @contextmanager
    def _leased(self, key: str) -> Iterator[Lease]:
        awaiter = _awaiter.get()
        lease = Lease(self._leases, key, awaiter.task if awaiter else current_caller())
        try:
            while True:
                if awaiter and awaiter.cancelled.is_set():
                    raise InterruptedError("The caller was cancelled.")
                if (delay := lease.attempt()) is None:
                    break
                time.sleep(delay)
            yield lease
            lease.end()
        except BaseException:
            lease.release()
            raise

    @contextmanager
    def _session(self, key: str) -> Iterator[Session]:
        """Hold a thread, and commit what was staged unless the block raises."""
        with self._leased(key) as lease:
            session = Session(self.store, lease)
            yield session
            session.close()


def _seconds(age: timedelta | None) -> float | None:
    if age is not None and (not isinstance(age, timedelta) or age < timedelta(0)):
        raise ValueError(
            "older_than is a timedelta that is not negative, such as timedelta(days=30)."
        )
    return None if age is None else age.total_seconds()


async def in_thread(function: Callable[[], T]) -> T:
    """If cancelled, this takes no further lease, and returns once it has stopped writing."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    context, awaiter = copy_context(), _Awaiter(asyncio.current_task(), threading.Event())
    context.run(_awaiter.set, awaiter)
    # Its own thread: waiters in the loop's pool would starve the nodes that they wait for.
    pool = ThreadPoolExecutor(1, "forkpoint-retention")
    future = asyncio.wrap_future(pool.submit(context.run, function))
    pool.shutdown(wait=False)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        awaiter.cancelled.set()
        await asyncio.gather(future, return_exceptions=True)
        raise


class WrapsSaver(Protocol):
    """LangGraph's view of a saver: a `forkpoint.langgraph.ForkpointSaver`."""

    storage: BaseCheckpointSaver


def unwrapped(value: Any) -> Any:
    """The saver under a ForkpointSaver. Anything else stays as it is."""
    inner = getattr(value, "storage", None)
    return inner if isinstance(inner, BaseCheckpointSaver) else value
