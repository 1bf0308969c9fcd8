"""The debugger's calls that write to a thread or run the application."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Unpack

from forkpoint.applications import App, application_of, compiled
from forkpoint.codec import Classes, Image
from forkpoint.engine.driver.effects import Program, acomplete, complete
from forkpoint.engine.driver.shared_loop import SharedLoop
from forkpoint.engine.langgraph_values import native
from forkpoint.errors import ForkpointWarning, UnknownPlaceError
from forkpoint.graph import config_dict
from forkpoint.storage.contract import Status
from forkpoint.storage.encryption import EncryptionKey
from forkpoint.storage.reader import ThreadReader
from forkpoint.storage.records import Checkpoint, task_node
from forkpoint.storage.retention import PruneReport
from forkpoint.storage.saver import BaseCheckpointSaver, WrapsSaver, in_thread, thread_key
from forkpoint.store.recorded_line import LoggedAccess
from forkpoint.timeline.experimenter import Experimenter
from forkpoint.timeline.loading.factories import open_app
from forkpoint.timeline.places import MAIN, Place, address, within
from forkpoint.timeline.replay import branches, store_writes
from forkpoint.timeline.replay.determinism import Repetition, compare_runs
from forkpoint.timeline.replay.replayer import Replayer, RunResult, check_app, check_stopped
from forkpoint.timeline.replay.settings import (
    ReplayPolicy,
    ReplaySettings,
    RunSettings,
    check_settings,
    run_config,
    run_context,
)
from forkpoint.types import Command

File = str | os.PathLike[str]

_NO_ANSWER: Any = object()


class Timeline(Experimenter):
    """A database of threads, to inspect and to run again from any checkpoint.

    A `place` is a thread's id, optionally followed by "@" and a step, a node, a branch or the
    start of a checkpoint's id.

    Args:
        db: A saver or a `ForkpointSaver`, a SQLite file or a PostgreSQL URL.
        app: The graph, of forkpoint or of LangGraph. Only the calls that run nodes need it.
        encryption_key: For a path or a URL, as a saver takes it.

    Example:
        timeline = Timeline("orders.db", app=graph)
        timeline.show("order-17@bill")
        timeline.fork("order-17@bill", "fix", set={"quantity": 2}).values
    """

    def __init__(
        self,
        db: BaseCheckpointSaver | WrapsSaver | File,
        app: App | None = None,
        *,
        encryption_key: EncryptionKey | None = None,
    ) -> None:
        super().__init__(db, encryption_key=encryption_key)
        self.app = compiled(app)
        self._loop = SharedLoop()  # Async clients stay bound to the loop that first used them.

    def close(self) -> None:
        """Close what this opened, with the event loop of its runs. A given saver stays open."""
        self._loop.close()
        super().close()

    @contextmanager
    def open_app(
        self, target: str, place: str | None = None, config: Mapping[str, Any] | None = None
    ) -> Iterator[Any]:
        """Load an app as `--app` does, and use it until the block ends. Yields the graph.

        Args:
            target: A graph or a factory as module:name or file.py:name, or langgraph.json[:NAME].
            place: A factory that takes a config gets the one that a run from here would have.
            config: Added to that config.
        """

        def factory_config() -> dict[str, Any]:
            if place is None:
                return config_dict.merge({"configurable": {}}, config)
            return run_config(self._resolve(place), config)

        before = self.app
        with open_app(target, self._loop, factory_config) as graph:
            self.app = graph
            try:
                yield graph
            finally:
                self.app = before

    def run(
        self,
        thread: str,
        input: Any,
        *,
        assume_stopped: bool = False,
        **settings: Unpack[RunSettings],
    ) -> RunResult:
        """Give a new or an existing thread input, and run it to its end or to a pause.

        Nodes run as in `ainvoke`, and a node's failure is returned instead of raised.

        Args:
            thread: The thread's id.
            input: What `invoke` would take.
            assume_stopped: As for `resume`.
            settings: See `RunSettings`.
        """
        check_settings(self.run, settings, RunSettings)
        if not assume_stopped:
            check_stopped(self.saver, thread_key(thread), None)
        replayer = Replayer(
            self.saver, self._application(), thread_key(thread), settings, self._loop
        )
        replayer.is_async = True  # It runs both kinds of node, so none has to be detected.
        replayer.input = input
        return replayer.run()

    def fork(
        self,
        place: str,
        name: str | None = None,
        *,
        set: Mapping[str, Any] | None = None,
        run: bool = True,
        recorded: bool = False,
        offline: bool = False,
        **settings: Unpack[ReplaySettings],
    ) -> RunResult:
        """Start a named branch with edited state, and run it. The thread's head stays where it is.

        Args:
            place: The checkpoint to start from.
            name: The branch's name. By default, the first free "fork-N".
            set: Maps paths such as "items[0].price" to values, which bypass the reducers.
            run: If False, only write the branch.
            recorded: Short for models="recorded" and tools="recorded".
            offline: Short for models="offline" and tools="offline".
            settings: See `ReplaySettings`.
        """
        started = self._fork(place, name, set, run, recorded, offline, settings)
        return started.run() if isinstance(started, Replayer) else started

    async def afork(
        self,
        place: str,
        name: str | None = None,
        *,
        set: Mapping[str, Any] | None = None,
        run: bool = True,
        recorded: bool = False,
        offline: bool = False,
        **settings: Unpack[ReplaySettings],
    ) -> RunResult:
        """The async form of `fork`, with the same arguments. Nodes run on the caller's loop."""
        fork = partial(self._fork, place, name, set, run, recorded, offline, settings)
        started = await in_thread(fork)
        return await started.arun() if isinstance(started, Replayer) else started

    def _fork(
        self,
        place: str,
        name: str | None,
        edits: Mapping[str, Any] | None,
        run: bool,
        recorded: bool,
        offline: bool,
        settings: ReplaySettings,
    ) -> Replayer | RunResult:
        check_settings(self.fork, settings)
        found, edits = self._resolve(place), native(dict(edits or {}))
        if run:
            replayer = self._replayer(found, ReplayPolicy.of(settings, recorded, offline), settings)
            replayer.branch = self._branch(found, name, "fork", edits)
            return replayer
        if self.app:
            self._application().check_engine(found.thread_id, found.point)
        branch = self._branch(found, name, "fork", edits)
        tip = self._resolve(within(found.thread_id, f"{found.thread_id}@{branch}")).point.checkpoint
        status: Status = "paused" if tip.tasks else "done"
        return RunResult(found.thread_id, branch, address(found.thread_id, tip), status)

    def replay(
        self,
        place: str,
        name: str | None = None,
        *,
        until: str | None = None,
        pdb: bool = False,
        recorded: bool = False,
        offline: bool = False,
        **settings: Unpack[ReplaySettings],
    ) -> RunResult:
        """Run again from a checkpoint, on a new branch.

        Args:
            place: The checkpoint to start from.
            name: The branch's name. By default, the first free "replay-N".
            until: A node to pause before.
            pdb: Enter the debugger at `until`, or else at the place's next nodes unless they
                failed there; and in any case at an exception.
            recorded: As for `fork`.
            offline: As for `fork`.
            settings: See `ReplaySettings`.
        """
        check_settings(self.replay, settings)
        policy = ReplayPolicy.of(settings, recorded, offline)
        replayer = self._replay(self._resolve(place), name, until, pdb, policy, settings)
        if not pdb:
            return replayer.run()
        from forkpoint.engine import pdb_hooks

        try:
            result = replayer.run()
        except pdb_hooks.DebuggerQuit:
            raise KeyboardInterrupt from None
        if result.exception is not None:
            pdb_hooks.inspect_failure(result.exception)
        return result

    async def areplay(
        self,
        place: str,
        name: str | None = None,
        *,
        until: str | None = None,
        recorded: bool = False,
        offline: bool = False,
        **settings: Unpack[ReplaySettings],
    ) -> RunResult:
        """The async form of `replay`, with the same arguments except `pdb`."""
        check_settings(self.areplay, settings)
        policy = ReplayPolicy.of(settings, recorded, offline)
        replayer = await in_thread(
            lambda: self._replay(self._resolve(place), name, until, False, policy, settings)
        )
        return await replayer.arun()

    def _replay(
        self,
        place: Place,
        name: str | None,
        until: str | None,
        pdb: bool,
        policy: ReplayPolicy,
        settings: ReplaySettings,
    ) -> Replayer:
        is_inner = pdb and self.app and until in application_of(self.app).inner_nodes()
        replayer = self._replayer(place, policy, settings, None if is_inner else until)
        if pdb:
            checkpoint, log = place.point
            nodes = [until] if until else [] if log.failed else map(task_node, checkpoint.tasks)
            replayer.app = replayer.app.stopping_at(list(nodes))
        else:
            replayer.until = until
        replayer.branch = self._branch(place, name, "replay", {})
        return replayer

    def repeat(
        self,
        place: str,
        times: int,
        *,
        until: str | None = None,
        recorded: bool = False,
        offline: bool = False,
        **settings: Unpack[ReplaySettings],
    ) -> Repetition:
        """Replay a checkpoint several times, and tell which steps give different results.

        Args:
            place: The checkpoint to start from.
            times: How many replays to compare: at least 2.
            until: A node to pause before.
            recorded: As for `fork`.
            offline: As for `fork`.
            settings: See `ReplaySettings`.
        """
        check_settings(self.repeat, settings)
        if times < 2:
            raise ValueError(f"Comparing takes at least 2 replays, not {times}.")
        found, policy = self._resolve(place), ReplayPolicy.of(settings, recorded, offline)
        runs = [
            self._replay(found, None, until, False, policy, settings).run() for _ in range(times)
        ]
        return compare_runs(ThreadReader(self.saver.store, found.thread_id), runs)

    def resume(
        self,
        place: str,
        answer: Any = _NO_ANSWER,
        *,
        question: str | None = None,
        assume_stopped: bool = False,
        **settings: Unpack[ReplaySettings],
    ) -> RunResult:
        """Continue a paused, failed or stalled run, on the head or on a named branch.

        Args:
            place: THREAD or THREAD@BRANCH.
            answer: The resume value of the open interrupt.
            question: The start of that interrupt's id, if several are open.
            assume_stopped: Go on with an unfinished thread that `ForkpointSaver` wrote without
                `attach`. It may still be running, so the default is `ThreadMayBeRunningError`.
            settings: See `RunSettings`. A branch that is not checked out also takes the other
                `ReplaySettings`, and uses the recording of the line that it was forked from.
        """
        return self._resume(place, settings, assume_stopped, answer, question).run()

    async def aresume(
        self,
        place: str,
        answer: Any = _NO_ANSWER,
        *,
        question: str | None = None,
        assume_stopped: bool = False,
        **settings: Unpack[ReplaySettings],
    ) -> RunResult:
        """The async form of `resume`, with the same arguments. Nodes run on the caller's loop."""
        resume = partial(self._resume, place, settings, assume_stopped, answer, question)
        return await (await in_thread(resume)).arun()

    def _resume(
        self,
        place: str,
        settings: ReplaySettings,
        assume_stopped: bool,
        answer: Any = _NO_ANSWER,
        question: str | None = None,
    ) -> Replayer:
        check_settings(self.resume, settings)
        found = self._resolve(place)
        if not found.is_tip or not _is_named_line(found):
            raise UnknownPlaceError(
                f"{place} is not the end of a branch, so there is nothing to continue there. "
                "Use replay or fork to run from it."
            )
        given: Command[Any] | None = None
        if answer is not _NO_ANSWER:
            given = Command(resume={_question_id(found, question): answer})
        elif question is not None:
            raise ValueError(f"Question {question} was named, but no answer was given.")
        replayer = self._replayer(found, None, settings)
        replayer.branch, replayer.input = found.branch, given
        if chosen := [k for k, v in settings.items() if v and k not in RunSettings.__annotations__]:
            if (origin := branches.origin(found)) is None:
                raise ValueError(
                    f"{chosen[0]} is for a trial, and {place} is the thread's real line. "
                    "Fork it, or resume it without that option."
                )
            replayer.follow(origin, ReplayPolicy.of(settings, False, False), done=found)
        if not assume_stopped:
            branch = found.reader.root.branches[found.branch] if found.branch else None
            check_stopped(self.saver, found.thread_id, branch)
        return replayer

    def missing_context(self, place: str, context: Any = None) -> str | None:
        """Say what a run from a place would lack of the original's context, if anything.

        Args:
            place: The checkpoint to start from.
            context: What the run would be given.
        """
        return run_context(self._resolve(place), context, self._classes()).problem

    def checkout(self, place: str, *, apply_writes: bool | None = None) -> str:
        """Make a branch the thread's head, and return the name of the branch that was.

        If there is an app, it must be able to go on from that branch.

        Args:
            place: THREAD@BRANCH.
            apply_writes: Whether to make the branch's `held_writes` in the app's store. If it
                holds some and this is not given, they are left, with a warning.
        """
        return self._checkout(place, apply_writes, self._complete)

    async def acheckout(self, place: str, *, apply_writes: bool | None = None) -> str:
        """The async form of `checkout`. The store is written on the caller's loop."""
        import asyncio

        def run(program: Program[None]) -> None:
            asyncio.run_coroutine_threadsafe(acomplete(program), loop).result()

        loop = asyncio.get_running_loop()
        return await in_thread(partial(self._checkout, place, apply_writes, run))

    def _checkout(
        self, place: str, apply_writes: bool | None, run: Callable[[Program[None]], None]
    ) -> str:
        def apply(writes: list[LoggedAccess]) -> None:
            run(store_writes.apply(self._application(), writes))

        found = self._resolve(place)
        if not found.is_tip or not _is_named_line(found) or place == found.thread_id:
            names = ", ".join(found.reader.root.branches) or MAIN
            raise UnknownPlaceError(
                f"Only a branch can be checked out, and {place} is not one. Fork it first, or "
                f"name one of: {names}."
            )
        if self.app:
            check_app(self._application(), found)
        name = found.branch or found.reader.root.checked_out or MAIN
        before = branches.check_out(
            self.saver, found.thread_id, name, apply if apply_writes else None
        )
        if apply_writes is None and (held := self.held_writes(place)):
            warnings.warn(
                f"Branch {name!r} holds {len(held):,} store write(s), such as {held[0].key!r} in "
                f"{held[0].namespace}. To make them, check it out with apply_writes=True.",
                ForkpointWarning,
                stacklevel=3,
            )
        return before

    def _complete(self, program: Program[None]) -> None:
        if self._loop.has_resources or self._application().is_async():
            self._loop.run(acomplete(program))
        else:
            complete(program)

    def delete_branch(self, place: str) -> PruneReport:
        """Delete a branch that is not checked out, and report the checkpoints and bytes that went.

        Args:
            place: THREAD@BRANCH. What another branch or the head descends from stays.
        """
        return branches.delete_branch(self.saver, self._resolve(place).thread_id, place)

    def _classes(self) -> Classes:
        return application_of(self.app).classes if self.app else Classes()

    def _computed_state(self, reader: ThreadReader, checkpoint: Checkpoint) -> dict[str, Image]:
        return application_of(self.app).computed_state(reader, checkpoint) if self.app else {}

    def _branch(self, place: Place, name: str | None, prefix: str, edits: Mapping[str, Any]) -> str:
        app = application_of(self.app) if self.app else None
        return branches.start_branch(self.saver, place, name, prefix, edits, app)

    def _replayer(
        self,
        place: Place,
        policy: ReplayPolicy | None,
        settings: RunSettings,
        until: str | None = None,
    ) -> Replayer:
        check_app(app := self._application(), place, until)
        replayer = Replayer(self.saver, app, place, settings, self._loop)
        if policy is not None:
            replayer.follow(place, policy)
        replayer.warn_of_context()
        return replayer


def _is_named_line(place: Place) -> bool:
    return place.branch is not None or place.tip == place.reader.root.head


def _question_id(place: Place, prefix: str | None) -> str:
    waiting = [question.id for question in place.point.log.open_questions().values()]
    matching = [id for id in waiting if id.startswith(prefix or "")]
    if len(matching) == 1:
        return matching[0]
    if prefix is not None and len(prefix) == 32:
        return prefix  # It may be a repeat, which the run knows how to treat.
    if not waiting:
        raise ValueError(
            f"Thread {place.thread_id!r} has no open question. Resume it without an answer."
        )
    raise ValueError(
        f"Say which question the answer is for. The open ones are: {', '.join(waiting)}."
    )
