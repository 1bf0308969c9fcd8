"""Tries an app on many threads: their selection, the workers, the budget and the report."""

from __future__ import annotations

import os
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.engine.recorder.stored_errors import error_summary
from forkpoint.graph import START, StateGraph
from forkpoint.storage.backends.open_store import open_store
from forkpoint.storage.contract import ThreadQuery, ThreadStore
from forkpoint.storage.encryption import Keys
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.timeline.experiments.results import (
    BacktestGroup,
    BacktestReport,
    BacktestThread,
    Usage,
)
from forkpoint.timeline.experiments.sandbox import Sandbox
from forkpoint.timeline.experiments.turns import TurnRunner
from forkpoint.timeline.export.export_file import import_file
from forkpoint.timeline.export.thread_copy import ThreadCopy
from forkpoint.timeline.json_data import to_json

REPORT_THREAD = "backtest-report"
"""In a saved backtest, the thread whose state is the report."""

BacktestProgress = Callable[[int, int], object]


class Subject(NamedTuple):
    """A thread of a store or, with no store, an exported file."""

    name: str
    store: ThreadStore | None = None
    keys: Keys | None = None

    def sandbox(self) -> Sandbox:
        if self.store is not None:
            return Sandbox(self.store, self.name)
        saver = MemorySaver()
        return Sandbox(saver.store, import_file(saver, self.name, None, self.keys).thread_id)


def exported(folder: str | os.PathLike[str], keys: Keys | None) -> list[Subject]:
    path = Path(folder).expanduser()
    files = [path] if path.is_file() else sorted(path.rglob("*.forkpoint"))
    if not files:
        raise ValueError(f"{path} holds no .forkpoint file. `forkpoint export` makes them.")
    return [Subject(str(file), None, keys) for file in files]


def sampled(subjects: Sequence[Subject], size: int | None, seed: int) -> Sequence[Subject]:
    """The same threads for a seed, in whatever order they last ran."""
    if size is None or size >= len(subjects):
        return subjects
    return random.Random(seed).sample(sorted(subjects, key=lambda subject: subject.name), size)


class Backtest:
    def __init__(self, make_runner: Callable[..., TurnRunner], max_tokens: int | None) -> None:
        self._runner = make_runner(on_tokens=self._spend)
        self._max_tokens, self._spent = max_tokens, 0
        self._lock = threading.Lock()
        self._saved: BaseCheckpointSaver | None = None

    def _spend(self, tokens: int) -> None:
        with self._lock:
            self._spent += tokens
        control, most = self._runner.control, self._max_tokens
        if most is not None and tokens and self._spent >= most and not control.drain_requested:
            control.request_drain("max_tokens")

    def run(
        self,
        subjects: Sequence[Subject],
        concurrency: int,
        save: str | os.PathLike[str] | None,
        progress: BacktestProgress | None,
        keys: Keys | None,
    ) -> BacktestReport:
        threads: list[BacktestThread] = []
        with ExitStack() as opened:
            if save is not None:
                self._saved = opened.enter_context(_empty_database(save, keys))
            try:
                for thread in filter(None, self._results(subjects, concurrency)):
                    threads.append(thread)
                    if progress:
                        progress(len(threads), len(subjects))
            except KeyboardInterrupt:
                self._runner.control.request_drain("interrupted")
            report = self._report(threads, len(subjects) - len(threads))
            if self._saved is not None:
                _save_report(self._saved, report)
        return report

    def _results(
        self, subjects: Sequence[Subject], concurrency: int
    ) -> Iterator[BacktestThread | None]:
        if concurrency == 1:  # On the caller's thread, where Ctrl-C reaches a node at once.
            yield from map(self._thread, subjects)
            return
        pool = ThreadPoolExecutor(concurrency, "forkpoint-backtest")
        waiting = deque[Future[BacktestThread | None]]()
        try:
            for subject in subjects:
                waiting.append(pool.submit(self._thread, subject))
                if len(waiting) > 16 * concurrency:  # Enough that one slow thread idles no worker.
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _thread(self, subject: Subject) -> BacktestThread | None:
        if self._runner.control.drain_requested:
            return None
        name = subject.name
        try:
            sandbox = subject.sandbox()
            name, thread = sandbox.thread_id, self._runner.thread(sandbox)
            if thread is not None and self._saved is not None:
                _save_thread(self._saved, sandbox)
        except Exception as error:
            return BacktestThread(name, "skipped", reason=error_summary(error))
        return thread

    def _report(self, threads: list[BacktestThread], not_run: int) -> BacktestReport:
        runner, turns = self._runner, [turn for thread in threads for turn in thread.turns]
        compared: Literal["state", "actions"] = "state" if runner.compares_state else "actions"
        noisy = (
            any(t.baseline not in (None, "same", "skipped") for t in one.turns) for one in threads
        )
        stopped: Any = runner.control.drain_reason if not_run else None
        return BacktestReport(
            tuple(threads),
            _groups(threads),
            "check" if runner.check else compared,
            sum((turn.before for turn in turns), Usage()),
            sum((turn.after for turn in turns), Usage()),
            self._spent,
            None if runner.baseline is None else sum(noisy),
            stopped,
            not_run,
        )


def _groups(threads: Sequence[BacktestThread]) -> tuple[BacktestGroup, ...]:
    found: dict[tuple[Any, ...], list[BacktestThread]] = {}
    for thread in threads:
        if difference := thread.difference:
            key = thread.outcome, difference.node, difference.kind, difference.title
            found.setdefault(key, []).append(thread)
    return tuple(
        BacktestGroup(
            outcome,
            node,
            kind,
            title,
            tuple(thread.thread_id for thread in members),
            next(turn for turn in members[0].turns if turn.difference),
        )
        for (outcome, node, kind, title), members in sorted(found.items(), key=lambda g: -len(g[1]))
    )


def _empty_database(where: str | os.PathLike[str], keys: Keys | None) -> BaseCheckpointSaver:
    open_saver = partial(BaseCheckpointSaver, encryption_key=keys.secrets if keys else None)
    # Asked read-only, since opening it to write would migrate a database that is in use.
    with open_saver(open_store(where, read_only=True)) as reading:
        if reading.store.threads(ThreadQuery(limit=1)):
            raise ValueError("The database to save the backtest in has threads. Name a new one.")
    saver = open_saver(open_store(where))
    saver.setup()
    return saver


def _save_thread(saver: BaseCheckpointSaver, sandbox: Sandbox) -> None:
    copy = ThreadCopy.take(sandbox.saver.store, sandbox.thread_id)
    copy.summary = sandbox.copy.summary  # The sandbox's store has the records, but no status.
    with saver._session(copy.thread_id) as session:
        if session.head:
            raise ValueError("Another file holds a thread with this id, so it cannot be saved.")
        copy.write_to(session)


def _save_report(saver: BaseCheckpointSaver, report: BacktestReport) -> None:
    builder: StateGraph[Any] = StateGraph(dict).add_node("report", lambda _: to_json(report))
    builder.add_edge(START, "report").compile(saver).invoke({}, {"thread_id": REPORT_THREAD})
