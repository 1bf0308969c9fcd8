"""The clients, which need none of a graph's code. Both only drive the programs of `Requests`."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Generator
from typing import TYPE_CHECKING, Any, Self, Unpack

from forkpoint.engine.driver.effects import acomplete, aiterate, complete, iterate
from forkpoint.workers.client_operations import Requests, RunFilters, SubmitOptions
from forkpoint.workers.payloads import answering
from forkpoint.workers.types import Result, Run, ServedGraph, Step

if TYPE_CHECKING:
    from forkpoint.storage.saver import ThreadId


class Client:
    """Submits runs to the workers of a PostgreSQL database. Threads may share one.

    `schema` is the one that the workers were given. It connects on first use and creates nothing.
    """

    def __init__(self, url: str, *, schema: str | None = None) -> None:
        self._requests = Requests(url, schema)

    def submit(
        self, graph: str, thread_id: ThreadId, input: Any, **options: Unpack[SubmitOptions]
    ) -> Run:
        """Queue a run. `input` is what `invoke` takes: an update, None to continue, or a Command.

        With the `key` of an earlier run on this thread, that run is returned and nothing is
        queued. After a `delay` in seconds the run joins the end of the thread's line.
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
        """Queue an answer to the question with this id, or else to the one that is open now."""
        return self.submit(graph, thread_id, answering(question, answer), **options)

    def status(self, run_id: str) -> Run:
        return complete(self._requests.status(run_id))

    def wait(self, run_id: str, timeout: float | None = None) -> Result:
        """Wait until the run is done or paused. Raises RunFailedError or TimeoutError."""
        return complete(self._requests.wait(run_id, timeout))

    def steps(self, run_id: str, timeout: float | None = None) -> Generator[Step, None, None]:
        """The run's tasks from its first, each once its step is committed, until the run ends."""
        return iterate(self._requests.steps(run_id, timeout))

    def cancel(self, run_id: str) -> Run:
        """A waiting run ends at once, and a running one when its worker next reports."""
        return complete(self._requests.cancel(run_id))

    def list_runs(self, **filters: Unpack[RunFilters]) -> list[Run]:
        """Newest first, and at most `limit` (100) of them. `status` is one name or several."""
        return complete(self._requests.runs(filters))

    def list_graphs(self) -> list[ServedGraph]:
        """The names that `submit` accepts."""
        return complete(self._requests.graphs())

    def close(self) -> None:
        self._requests.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client`, with methods to await. It is bound to no event loop."""

    def __init__(self, url: str, *, schema: str | None = None) -> None:
        self._requests = Requests(url, schema)

    async def submit(
        self, graph: str, thread_id: ThreadId, input: Any, **options: Unpack[SubmitOptions]
    ) -> Run:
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
        return await self.submit(graph, thread_id, answering(question, answer), **options)

    async def status(self, run_id: str) -> Run:
        return await acomplete(self._requests.status(run_id))

    async def wait(self, run_id: str, timeout: float | None = None) -> Result:
        return await acomplete(self._requests.wait(run_id, timeout))

    def steps(self, run_id: str, timeout: float | None = None) -> AsyncGenerator[Step, None]:
        return aiterate(self._requests.steps(run_id, timeout))

    async def cancel(self, run_id: str) -> Run:
        return await acomplete(self._requests.cancel(run_id))

    async def list_runs(self, **filters: Unpack[RunFilters]) -> list[Run]:
        return await acomplete(self._requests.runs(filters))

    async def list_graphs(self) -> list[ServedGraph]:
        return await acomplete(self._requests.graphs())

    async def close(self) -> None:
        self._requests.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
