"""A worker: it serves named graphs until it is told to stop."""

from __future__ import annotations

import asyncio
import logging
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

from forkpoint.applications import App, application_of, compiled, is_builder, is_graph
from forkpoint.errors import MissingExtraError
from forkpoint.storage.encryption import EncryptionKey
from forkpoint.storage.saver import BaseCheckpointSaver, storable_text
from forkpoint.workers import logs, retention
from forkpoint.workers.database import Database, Location
from forkpoint.workers.retention import Retention

if TYPE_CHECKING:
    from forkpoint.workers.run_table import RunTable

_SYNC_NODES_PER_RUN = 32  # What a run has in a sync invoke. Threads start only when needed.


class Worker:
    """Runs what clients submit to these graphs. Call `run`, or use `with` to serve in a thread.

    Args:
        graphs: Graphs of forkpoint or of LangGraph, by the names that clients submit to.
        url: The PostgreSQL database that keeps the threads, whatever the graphs were compiled with.
            A saver that was opened from a URL stands for that URL.
        schema: The PostgreSQL schema of the tables.
        concurrency: The most runs at a time.
        max_tries: A run fails once it has lost its worker this many times.
        lease_seconds: A silent worker's runs move to another within this time.
        retention: What to prune and delete, and on which schedule.
        encryption_key: As a saver takes it. By default, that of the saver given as `url`.

    Example:
        Worker({"agent": graph}, "postgresql://localhost/app").run()
    """

    def __init__(
        self,
        graphs: Mapping[str, App],
        url: Database,
        *,
        schema: str | None = None,
        concurrency: int = 10,
        max_tries: int = 5,
        lease_seconds: float = 10,
        retention: Retention | None = None,
        encryption_key: EncryptionKey | None = None,
    ) -> None:
        self._location = Location.of(url, schema, encryption_key)
        _check_graphs(graphs)
        if concurrency < 1 or max_tries < 1 or not lease_seconds > 0:
            raise ValueError("concurrency and max_tries are at least 1, and lease_seconds above 0.")
        if find_spec("procrastinate") is None:
            raise MissingExtraError.of("A worker", "workers")
        from forkpoint.workers.dispatcher import Settings
        from forkpoint.workers.queue import check_schedule

        if retention is not None:
            check_schedule(retention.schedule)
        self._graphs = {name: compiled(graph) for name, graph in graphs.items()}
        self._settings = Settings(concurrency, max_tries, lease_seconds)
        self._retention = retention
        self._stopping = False
        self._ready: Future[None] = Future()
        self._background: Future[None] | None = None

    def run(self) -> None:
        """Serve until `stop` is called or, on the main thread, until SIGTERM or SIGINT."""
        self._run_with(asyncio.run)

    def _run_with(self, run_coroutine: Callable[[Coroutine[Any, Any, None]], None]) -> None:
        with suppress(ImportError):
            import_module("opentelemetry.trace")  # The engine makes spans once this is loaded.
        store, ledger = self._location.open(read_only=False)
        lease = self._settings.lease_seconds
        saver = BaseCheckpointSaver(store, lease_seconds=lease, wait_seconds=1.5 * lease)
        with saver, closing(ledger), _stopping_on_signals(self.stop):
            run_coroutine(self._serve(saver, ledger))

    def stop(self) -> None:
        """Take no more runs, and hand each one on after its current step. Safe from any thread."""
        self._stopping = True

    def __enter__(self) -> Self:
        self._background = _in_thread(self.run, "forkpoint-worker")
        wait([self._ready, self._background], return_when=FIRST_COMPLETED)
        if self._background.done():
            self._background.result()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        if self._background is not None:
            self._background.result()

    async def _serve(self, saver: BaseCheckpointSaver, ledger: RunTable) -> None:
        from forkpoint.workers.dispatcher import Dispatcher
        from forkpoint.workers.queue import Queue, procrastinate_schema

        loop, policy = asyncio.get_running_loop(), self._retention
        threads = _SYNC_NODES_PER_RUN * self._settings.concurrency
        loop.set_default_executor(ThreadPoolExecutor(threads, "forkpoint-node"))
        graphs = {name: application_of(g).with_saver(saver) for name, g in self._graphs.items()}
        saver.setup()
        ledger.prepare(procrastinate_schema())
        ledger.announce(list(graphs))

        def is_stopping() -> bool:
            return self._stopping

        dispatcher = Dispatcher(ledger, graphs, saver, self._settings, loop, is_stopping)
        retain = (
            partial(retention.apply, policy, saver.store, ledger, is_stopping) if policy else None
        )
        queue = Queue(self._location.url, dispatcher, (policy or Retention()).schedule, retain)
        serving = _in_thread(queue.run, "forkpoint-queue")
        message = f"Serving {', '.join(graphs)} from {ledger.address.name}"
        logs.event(logging.INFO, "worker_started", message)
        if not self._ready.done():
            self._ready.set_result(None)
        ended = asyncio.wrap_future(serving)
        while not ended.done():
            # Python handles a signal only when the main thread wakes, and another may receive it.
            await asyncio.wait([ended], timeout=0.2)
        ended.result()
        logs.event(logging.INFO, "worker_stopped", "Stopped")


def _check_graphs(graphs: Mapping[str, App]) -> None:
    if not isinstance(graphs, Mapping) or not graphs:
        raise ValueError("A worker needs graphs by name, as in Worker({'agent': graph}, url).")
    for name, graph in graphs.items():
        if not isinstance(name, str) or not 0 < len(name) < 256 or name != storable_text(name):
            raise ValueError(f"A graph's name is 1 to 255 characters of valid text, not {name!r}.")
        if not (is_graph(graph) or is_builder(graph)):
            raise TypeError(
                f"The graph {name!r} is a {type(graph).__name__}. "
                "Give a StateGraph, a compiled graph or an @entrypoint."
            )


def _in_thread(function: Callable[[], None], name: str) -> Future[None]:
    """A daemon, so that an error on the main thread ends the process and its runs are reaped."""
    future: Future[None] = Future()

    def call() -> None:
        try:
            function()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    future.set_running_or_notify_cancel()
    threading.Thread(target=call, name=name, daemon=True).start()
    return future


@contextmanager
def _stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if on_main_thread else ()

    def handle(*_: object) -> None:
        stop()
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)  # A second signal ends the process at once.

    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
