"""The experiments and generated tests of a Timeline. They work on copies of its threads."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

from forkpoint.applications import App, application_of, compiled
from forkpoint.engine.application import Application
from forkpoint.engine.calls.tape import CallMatch, CallPolicy
from forkpoint.engine.driver.shared_loop import SharedLoop
from forkpoint.runtime import RunControl
from forkpoint.storage.encrypted_store import keys_of
from forkpoint.storage.retention import FailureReason, ThreadStatus
from forkpoint.storage.saver import thread_key
from forkpoint.storage.thread_filter import Since, Where
from forkpoint.timeline.experiments.results import BacktestReport, Explanation
from forkpoint.timeline.inspector import File, Inspector
from forkpoint.timeline.replay import make_test
from forkpoint.timeline.replay.replayer import check_app
from forkpoint.timeline.replay.settings import TrialSettings, check_settings

if TYPE_CHECKING:
    from forkpoint.timeline.experiments.backtest import Subject

_LIVE_CONCURRENCY = 8


class Experimenter(Inspector):
    """Calls are "offline" unless told otherwise, and a node's own connections are stopped."""

    app: Any
    _loop: SharedLoop

    def backtest(
        self,
        threads: Iterable[str] | str | None = None,
        *,
        folder: str | os.PathLike[str] | None = None,
        status: ThreadStatus | None = None,
        reason: FailureReason | None = None,
        prefix: str = "",
        older_than: timedelta | None = None,
        since: Since | None = None,
        where: Where | None = None,
        search: str = "",
        limit: int | None = None,
        sample: int | None = None,
        seed: int = 0,
        compare: Literal["state", "actions"] | None = None,
        ignore_paths: Collection[str] = (),
        check: Callable[[Any, Any], object] | None = None,
        baseline: App | None = None,
        concurrency: int | None = None,
        max_tokens: int | None = None,
        save: str | os.PathLike[str] | None = None,
        progress: Callable[[int, int], object] | None = None,
        **settings: Unpack[TrialSettings],
    ) -> BacktestReport:
        """Run the app on past threads, each turn from its own history, and report what changes.

        It runs on copies in memory. Ctrl-C gives the report so far.

        Args:
            threads: Thread ids. By default, every thread that the filters select.
            folder: Take the exported threads in this folder instead of the database's.
            status: As for `threads`.
            reason: As for `threads`.
            prefix: As for `threads`.
            older_than: As for `threads`.
            since: As for `threads`.
            where: As for `threads`.
            search: As for `threads`.
            limit: The most threads to take, newest first.
            sample: Take this many of them at random.
            seed: Decides which ones `sample` takes.
            compare: "actions" compares routes, tool calls, interrupts and errors; "state" the state
                too. The default is "actions" if models may run, since their prose never repeats.
            ignore_paths: Paths of the state that may differ, such as "items[*].updated_at".
            check: Gets a turn's old and new final state instead, and returns whether it is fine.
            baseline: The old app. It runs too, to show how much differs without any change.
            concurrency: How many threads run at once. By default 8 if any call may run, or else 1.
            max_tokens: Start no further turn once models that really ran have used this many.
            save: A new database, which gets the threads with their trials as branches, and the
                report as the thread "backtest-report".
            progress: Gets the number of threads that are done, and of all.
            settings: See `TrialSettings`.

        Example:
            report = Timeline("app.db", app=graph).backtest(since=timedelta(days=7), models="live")
            for group in report.groups:
                print(len(group.thread_ids), group.node, group.title)
        """
        from forkpoint.timeline.experiments import backtest, comparison, sandbox, turns

        check_settings(self.backtest, settings, TrialSettings)
        _check_counts(limit=limit, sample=sample, concurrency=concurrency, max_tokens=max_tokens)
        if compare not in (None, "state", "actions"):
            raise ValueError(f"compare is 'state' or 'actions', not {compare!r}.")
        conditions = sandbox.Conditions.of(settings, self._loop)
        calls = conditions.policy.calls
        make_runner = partial(
            turns.TurnRunner,
            self._application(),
            None if baseline is None else application_of(compiled(baseline)),
            conditions,
            compare == "state" if compare else calls.models == "offline",
            comparison.path_pattern(
                [ignore_paths] if isinstance(ignore_paths, str) else ignore_paths
            ),
            check,
            RunControl(),
        )
        filters: dict[str, Any] = {"status": status, "prefix": prefix, "since": since}
        filters |= {"where": where, "search": search, "reason": reason, "older_than": older_than}
        subjects = self._subjects(threads, folder, filters, limit)
        is_offline = calls.models == calls.tools == "offline" and not calls.live
        return backtest.Backtest(make_runner, max_tokens).run(
            backtest.sampled(subjects[:limit], sample, seed),
            concurrency or (1 if is_offline else _LIVE_CONCURRENCY),
            save,
            progress,
            keys_of(self.saver.store),
        )

    def _subjects(
        self,
        threads: Iterable[str] | str | None,
        folder: str | os.PathLike[str] | None,
        filters: dict[str, Any],
        limit: int | None,
    ) -> list[Subject]:
        """The threads of a backtest, chosen by their ids, by a folder or by filters."""
        from forkpoint.timeline.experiments.backtest import Subject, exported

        if sum([threads is not None, folder is not None, any(filters.values())]) > 1:
            raise ValueError("Select threads by their ids, by a folder or by filters, not by two.")
        if folder is not None:
            return exported(folder, keys_of(self.saver.store))
        if threads is None:
            names = [thread.thread_id for thread in self.threads(limit=limit, **filters)]
        else:
            given = [threads] if isinstance(threads, str) else threads
            names = [self._resolve(thread_key(name)).thread_id for name in given]
        return [Subject(name, self._store()) for name in dict.fromkeys(names)]

    def why(
        self,
        place: str,
        *,
        good: str | None = None,
        bad: Callable[[Any], object] | None = None,
        max_trials: int = 200,
        trial_seconds: float = 30,
        progress: Callable[[str, int], object] | None = None,
        **settings: Unpack[TrialSettings],
    ) -> Explanation:
        """Find a smallest set of values which, taken from a good state, makes a failed step pass.

        The step's own code runs many times, on a copy in memory.

        Args:
            place: The failed thread, branch or step.
            good: A place where the same node succeeded. By default, the most similar ones among
                the latest steps of this thread and of the 200 that ran last.
            bad: Gets a state, and returns whether it is wrong, for a run that raised nothing.
            max_trials: How often the step may run.
            trial_seconds: How long one trial may take.
            progress: Called before each trial with the node and the number of trials so far.
            settings: See `TrialSettings`.

        Example:
            for cause in Timeline("orders.db", app=graph).why("order-17").causes:
                print(cause.path, cause.value, cause.good, cause.origin.node)
        """
        from forkpoint.timeline.experiments import sandbox, step_trials, why

        check_settings(self.why, settings, TrialSettings)
        _check_counts(max_trials=max_trials, trial_seconds=trial_seconds)
        conditions = sandbox.Conditions.of(settings, self._loop)
        found, app, source = self._resolve(place), self._application(), self._store()
        task, error = why.failed_task(found, app, bad)
        check_app(app, found := found._replace(point=task.point))
        trials = step_trials.StepTrials(source, found, task, app, conditions, bad)
        trials.most, trials.seconds = max_trials, trial_seconds
        if progress is not None:
            trials.on_trial = partial(progress, task.name[1])
        twin = None if good is None else self._resolve(good)
        return why.Investigation(source, task, error, app, trials, bad).explain(twin)

    def make_test(
        self,
        place: str,
        file: File,
        app: str,
        *,
        bad: str | None = None,
        stubs: Mapping[str, str] | None = None,
        live: Collection[str] = (),
        context: Mapping[str, Any] | str | None = None,
        ignore: Sequence[str] = (),
        match: CallMatch | None = None,
    ) -> tuple[Path, Path]:
        """Write a pytest file that runs from a checkpoint, and its fixture. Return their paths.

        The test really runs the calls that `live_in_test` names, and refuses any other.

        Args:
            place: The checkpoint to start from.
            file: The test file, which must not exist yet.
            app: The app, written as for `open_app`.
            bad: A predicate of the final state, as module:name or file.py:name. The test fails
                while it is true, or while a node raises.
            stubs: For a tool or a task, the function that stands in for it, written like `bad`.
            live: Tools and tasks that really run, besides those that failed.
            context: A dict of plain values, or the name of a context or of a function that makes
                one from the thread's id, written like `bad`.
            ignore: As in `ReplaySettings`.
            match: As in `ReplaySettings`.
        """
        found, test = self._resolve(place), Path(file)
        fixture = make_test.fixture_for(test, found, place)
        if self.app:
            check_app(self._application(), found)
        settings: dict[str, Any] = {
            "live": self.live_in_test(place, stubs=stubs or (), live=live),
            "stubs": stubs,
            "context": context,
            "ignore": CallPolicy(ignore=ignore, match=match or "inputs").ignore,  # It checks both.
            "match": match,
        }
        code = make_test.source_code(test, fixture, found, app, bad, settings)
        test.parent.mkdir(parents=True, exist_ok=True)
        self.export(found.thread_id, fixture)
        test.write_text(code, encoding="utf-8")
        return test, fixture

    def live_in_test(
        self, place: str, *, stubs: Collection[str] = (), live: Collection[str] = ()
    ) -> list[str]:
        """The tools and tasks that a test from `make_test` really runs each time.

        Args:
            place: The checkpoint that the test starts from.
            stubs: The names that have a stub.
            live: The names that were asked for. Those that failed run too, having no result.
        """
        names = {*make_test.failed_calls(self._resolve(place)), *CallPolicy(live=live).live}
        return sorted(names.difference(stubs))

    def _application(self) -> Application:
        if self.app is None:
            raise ValueError("Running nodes needs the application: Timeline(db, app=graph).")
        return application_of(self.app)


def _check_counts(**counts: float | None) -> None:
    for name, count in counts.items():
        if count is not None and not count > 0:
            raise ValueError(f"{name} must be above 0, not {count}.")
