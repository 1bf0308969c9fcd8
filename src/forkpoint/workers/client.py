"""The clients, which need none of a graph's code. Both delegate to `Requests`."""

from __future__ import annotations

import time
import uuid
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack, cast, get_args

from forkpoint.engine.driver.effects import (
    Emit,
    Program,
    Sleep,
    UseStore,
    acomplete,
    aiterate,
    complete,
    iterate,
)
from forkpoint.errors import UnknownInterruptError
from forkpoint.graph.config_dict import Config
from forkpoint.storage.encryption import EncryptionKey
from forkpoint.storage.reader import ThreadReader, despite_pruning
from forkpoint.storage.saver import BaseCheckpointSaver, storable_text, thread_key
from forkpoint.workers import run_checkpoints
from forkpoint.workers.database import Database, Location
from forkpoint.workers.payloads import Submission, answering, bind, has_answer, unpack_result
from forkpoint.workers.types import (
    Result,
    Run,
    RunFailedError,
    RunStatus,
    ServedGraph,
    StepUpdate,
    UnknownGraphError,
)

if TYPE_CHECKING:
    from forkpoint.storage.saver import ThreadId

T = TypeVar("T")

_LONGEST_KEY = 255
_LONGEST_DELAY = timedelta(days=36_500)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25


class SubmitOptions(TypedDict, total=False):
    key: str | None
    delay: float | timedelta | None
    config: Config | None
    context: Any


class RunFilters(TypedDict, total=False):
    status: RunStatus | Iterable[RunStatus] | None
    thread_id: Any
    graph: str | None
    limit: int | None


class Requests:
    """The clients' operations, each written once as a generator that either client drives."""

    def __init__(self, location: Location) -> None:
        store, self._runs = location.open(read_only=True)
        self._saver = BaseCheckpointSaver(store)

    def close(self) -> None:
        self._saver.close()
        self._runs.close()

    def submit(self, graph: str, thread_id: Any, input: Any, given: SubmitOptions) -> Program[Run]:
        _refuse_unknown(given, SubmitOptions)
        thread, key, delay = (
            thread_key(thread_id),
            _key(given.get("key")),
            _delay(given.get("delay")),
        )
        submission = Submission.of(input, given.get("config"), given.get("context"))
        if has_answer(input):
            try:
                answers = yield from self._read_thread(thread, lambda r: bind(r, input.resume))
            except UnknownInterruptError:
                # An earlier submission with this key may have answered the interrupt.
                if key is not None:
                    wanted = {"thread_id": [thread], "key": [key]}
                    if earlier := (yield from self._call(self._runs.runs, wanted, 1)):
                        return earlier[0]
                raise
            submission = submission._replace(answers=answers)
        fields = str(uuid.uuid4()), thread, storable_text(graph), key, delay, submission.packed()
        if run := (yield from self._call(self._runs.submit, *fields)):
            return run
        known = ", ".join(repr(served.name) for served in (yield from self.graphs()))
        advice = f"Its workers have served: {known}." if known else "Start its worker first."
        raise UnknownGraphError(
            f"No worker has served a graph called {graph!r} in {self._runs.address.name}, "
            f"so nothing was submitted. {advice}"
        )

    def status(self, run_id: str) -> Program[Run]:
        return (yield from self._call(self._runs.entry, _id(run_id))).run

    def cancel(self, run_id: str) -> Program[Run]:
        yield from self._call(self._runs.cancel, _id(run_id))
        return (yield from self.status(run_id))

    def wait(self, run_id: str, timeout: float | None) -> Program[Result]:
        pauses = _pauses(run_id, timeout)
        while not (run := (yield from self.status(run_id))).has_ended:
            yield next(pauses)
        result, traceback = yield from self._call(self._runs.outcome, run_id)
        if result is None:
            raise RunFailedError(run, traceback)
        return Result(run, *unpack_result(result))

    def steps(self, run_id: str, timeout: float | None) -> Program[None]:
        pauses, seen = _pauses(run_id, timeout), 0
        while True:
            # Read the status before the thread, so that an ended run's steps are all there.
            run, base, last_tick = yield from self._call(self._runs.entry, _id(run_id))
            if base is not None:
                read = partial(_steps_after, run_id, max(seen, base), last_tick)
                seen, steps = yield from self._read_thread(run.thread_id, read)
                for step in steps:
                    yield Emit(step)
            if run.has_ended:
                return
            yield next(pauses)

    def runs(self, filters: RunFilters) -> Program[list[Run]]:
        _refuse_unknown(filters, RunFilters)
        wanted: dict[str, list[str]] = {}
        if (status := filters.get("status")) is not None:
            wanted["status"] = [status] if isinstance(status, str) else list(status)
            if unknown := [name for name in wanted["status"] if name not in get_args(RunStatus)]:
                choices = ", ".join(get_args(RunStatus))
                raise ValueError(f"There is no status {unknown[0]!r}. Use one of: {choices}.")
        if (thread_id := filters.get("thread_id")) is not None:
            wanted["thread_id"] = [thread_key(thread_id)]
        if (graph := filters.get("graph")) is not None:
            wanted["graph"] = [storable_text(graph)]
        if (limit := filters.get("limit", 100)) is not None and limit < 0:
            raise ValueError("limit is at least 0, or None for every run.")
        return (yield from self._call(self._runs.runs, wanted, limit))

    def graphs(self) -> Program[list[ServedGraph]]:
        return self._call(self._runs.graphs)

    def _read_thread(self, thread_id: str, read: Callable[[ThreadReader], T]) -> Program[T]:
        return self._call(despite_pruning, lambda: read(ThreadReader(self._saver.store, thread_id)))

    def _call(self, function: Callable[..., T], *arguments: object) -> Program[T]:
        return cast(T, (yield UseStore(self._saver, partial(function, *arguments))))


def _steps_after(
    run_id: str, tick: int, last_tick: int | None, reader: ThreadReader
) -> tuple[int, list[StepUpdate]]:
    found = run_checkpoints.checkpoints_after(reader, tick, last_tick)
    own = run_checkpoints.written_by(reader, run_id, found)
    steps = [step for checkpoint in own for step in run_checkpoints.steps_to(reader, checkpoint)]
    return found[-1].tick if found else tick, steps


def _pauses(run_id: str, timeout: float | None) -> Iterator[Sleep]:
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)

    def growing() -> Iterator[Sleep]:
        pause = _FIRST_PAUSE
        while (left := deadline - time.monotonic()) > 0:
            yield Sleep(min(pause, left))
            pause = min(1.5 * pause, _LONGEST_PAUSE)
        raise TimeoutError(f"Run {run_id} did not end within {timeout:g} s. It goes on.")

    return growing()


def _refuse_unknown(given: Iterable[str], known: type) -> None:
    if unknown := sorted(set(given) - set(known.__annotations__)):
        raise TypeError(
            f"There is no option {unknown[0]!r}. Use: {', '.join(known.__annotations__)}."
        )


def _id(run_id: object) -> str:
    if not isinstance(run_id, str):
        raise TypeError(f"A run is named by its id, as in run.id, not a {type(run_id).__name__}.")
    return run_id


def _key(key: object) -> str | None:
    if key is None or (
        isinstance(key, str) and 0 < len(key) <= _LONGEST_KEY and key == storable_text(key)
    ):
        return key
    raise ValueError(
        f"A key is a str of 1 to {_LONGEST_KEY} characters of valid text, without NUL."
    )


def _delay(delay: float | timedelta | None) -> float:
    seconds = delay.total_seconds() if isinstance(delay, timedelta) else float(delay or 0)
    if not 0 <= seconds <= _LONGEST_DELAY.total_seconds():
        raise ValueError(f"A delay is from 0 seconds to 100 years, not {delay!r}.")
    return seconds


class Client:
    """Submits runs to the workers of a PostgreSQL database.

    It is thread-safe, connects on first use and creates no tables.

    Args:
        url: The PostgreSQL URL that the workers use, or a saver that was opened from it.
        schema: The schema that the workers were given.
        encryption_key: The workers' key. By default, that of the saver given as `url`.

    Example:
        with Client("postgresql://app@localhost/agents") as client:
            run = client.submit("support", "t1", {"topic": "tides"})
            print(client.wait(run.id).value)
    """

    def __init__(
        self,
        url: Database,
        *,
        schema: str | None = None,
        encryption_key: EncryptionKey | None = None,
    ) -> None:
        self._requests = Requests(Location.of(url, schema, encryption_key))

    def submit(
        self, graph: str, thread_id: ThreadId, input: Any, **options: Unpack[SubmitOptions]
    ) -> Run:
        """Queue a run, and return without waiting for it.

        Args:
            graph: The name under which workers serve the graph.
            thread_id: The thread to run on.
            input: What `invoke` takes: an update, a `Command`, or None to continue.
            **options: `config` and `context` are as in `invoke`. With the `key` of an earlier run
                on this thread, that run is returned and nothing is queued. With a `delay`, in
                seconds or as a timedelta, the run joins the thread's queue only after that time.

        Raises:
            UnknownGraphError: No worker has served a graph of this name.
        """
        return complete(self._requests.submit(graph, thread_id, input, options))

    def resume(
        self,
        graph: str,
        thread_id: ThreadId,
        answer: Any,
        *,
        question: str | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Run:
        """Queue a run that resumes an interrupt.

        Args:
            graph: The name under which workers serve the graph.
            thread_id: The thread to run on.
            answer: The resume value.
            question: The interrupt's id. By default, the one that is open now.
            **options: As in `submit`.
        """
        return self.submit(graph, thread_id, answering(question, answer), **options)

    def status(self, run_id: str) -> Run:
        """Return a run's current record.

        Args:
            run_id: The `id` of a submitted run.

        Raises:
            UnknownRunError: No run has this id.
        """
        return complete(self._requests.status(run_id))

    def wait(self, run_id: str, timeout: float | None = None) -> Result:
        """Wait until a run is done or paused, and return its result.

        Args:
            run_id: The `id` of a submitted run.
            timeout: The most seconds to wait; None for no limit. The run goes on after a timeout.

        Raises:
            RunFailedError: The run failed or was cancelled.
            TimeoutError: It did not end in time.
        """
        return complete(self._requests.wait(run_id, timeout))

    def steps(self, run_id: str, timeout: float | None = None) -> Generator[StepUpdate, None, None]:
        """Yield a run's tasks from the first, each once its step is committed, until it ends.

        Args:
            run_id: The `id` of a submitted run.
            timeout: The most seconds to wait; None for no limit. The run goes on after a timeout.
        """
        return iterate(self._requests.steps(run_id, timeout))

    def cancel(self, run_id: str) -> Run:
        """Cancel a run: a waiting one at once, a running one at its worker's next heartbeat.

        Args:
            run_id: The `id` of a submitted run.
        """
        return complete(self._requests.cancel(run_id))

    def list_runs(self, **filters: Unpack[RunFilters]) -> list[Run]:
        """List runs, newest first.

        Args:
            **filters: `status` (one name or several), `thread_id` and `graph` select runs. `limit`
                is the most to return: 100 by default, or None for all.
        """
        return complete(self._requests.runs(filters))

    def list_graphs(self) -> list[ServedGraph]:
        """List the graphs whose names `submit` accepts."""
        return complete(self._requests.graphs())

    def close(self) -> None:
        """Close the client's connections. Submitted runs go on."""
        self._requests.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client`, with methods to await. It is bound to no event loop.

    Args:
        url: The PostgreSQL URL that the workers use, or a saver that was opened from it.
        schema: The schema that the workers were given.
        encryption_key: The workers' key. By default, that of the saver given as `url`.

    Example:
        async with AsyncClient("postgresql://app@localhost/agents") as client:
            run = await client.submit("support", "t1", {"topic": "tides"})
            print((await client.wait(run.id)).value)
    """

    def __init__(
        self,
        url: Database,
        *,
        schema: str | None = None,
        encryption_key: EncryptionKey | None = None,
    ) -> None:
        self._requests = Requests(Location.of(url, schema, encryption_key))

    async def submit(
        self, graph: str, thread_id: ThreadId, input: Any, **options: Unpack[SubmitOptions]
    ) -> Run:
        """The async form of `Client.submit`."""
        return await acomplete(self._requests.submit(graph, thread_id, input, options))

    async def resume(
        self,
        graph: str,
        thread_id: ThreadId,
        answer: Any,
        *,
        question: str | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Run:
        """The async form of `Client.resume`."""
        return await self.submit(graph, thread_id, answering(question, answer), **options)

    async def status(self, run_id: str) -> Run:
        """The async form of `Client.status`."""
        return await acomplete(self._requests.status(run_id))

    async def wait(self, run_id: str, timeout: float | None = None) -> Result:
        """The async form of `Client.wait`."""
        return await acomplete(self._requests.wait(run_id, timeout))

    def steps(self, run_id: str, timeout: float | None = None) -> AsyncGenerator[StepUpdate, None]:
        """The async form of `Client.steps`."""
        return aiterate(self._requests.steps(run_id, timeout))

    async def cancel(self, run_id: str) -> Run:
        """The async form of `Client.cancel`."""
        return await acomplete(self._requests.cancel(run_id))

    async def list_runs(self, **filters: Unpack[RunFilters]) -> list[Run]:
        """The async form of `Client.list_runs`."""
        return await acomplete(self._requests.runs(filters))

    async def list_graphs(self) -> list[ServedGraph]:
        """The async form of `Client.list_graphs`."""
        return await acomplete(self._requests.graphs())

    async def close(self) -> None:
        """The async form of `Client.close`."""
        self._requests.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
