"""What both experiments are made of: run from a checkpoint of a copy, under a policy."""

from __future__ import annotations

import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from forkpoint.engine.application import Application
from forkpoint.engine.calls.tape import Recorded, Tape
from forkpoint.engine.driver.shared_loop import SharedLoop
from forkpoint.errors import UnrecordedCallError
from forkpoint.storage.contract import ThreadStore
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import task_node
from forkpoint.storage.saver import BaseCheckpointSaver
from forkpoint.storage.task_log import WHOLE_STEP, Failed
from forkpoint.timeline.experiments.network import NetworkGuard
from forkpoint.timeline.export.thread_copy import ThreadCopy
from forkpoint.timeline.places import Place
from forkpoint.timeline.replay.replayer import Replayer, RunResult
from forkpoint.timeline.replay.settings import (
    ReplayPolicy,
    ReplaySettings,
    TrialSettings,
    context_from,
)


@dataclass(frozen=True)
class Conditions:
    """What holds for every trial of one experiment."""

    policy: ReplayPolicy
    settings: ReplaySettings
    allow_hosts: Collection[str]
    loop: SharedLoop
    threads: Collection[threading.Thread] = field(default_factory=lambda: {*threading.enumerate()})
    """The OS threads that the program had before."""

    @classmethod
    def of(cls, given: TrialSettings, loop: SharedLoop) -> Conditions:
        settings, hosts = cast(ReplaySettings, given), given.get("allow_hosts") or ()
        policy = ReplayPolicy.of(settings, recorded=False, offline=True)
        if (
            policy.calls.tools == "offline"
            and not policy.calls.live
            and not settings.get("answers")
        ):
            policy = policy._replace(answers="always")  # Nothing can act on the answer.
        return cls(policy, settings, [hosts] if isinstance(hosts, str) else hosts, loop)

    def context(self, thread_id: str) -> Any:
        return context_from(self.settings.get("context"), thread_id)


class Trial:
    """One branch of a sandbox."""

    def __init__(self, replayer: Replayer, conditions: Conditions) -> None:
        self.replayer = replayer
        self.guard = NetworkGuard(conditions.allow_hosts, conditions.threads)

    def run(self) -> RunResult | None:
        """None if it ended at a call that has no recording."""
        with self.guard.watching():
            try:
                return self.replayer.run()
            except UnrecordedCallError:
                if self.replayer.tape.miss is None:
                    raise
        return None


class Sandbox:
    """A copy of one thread in memory."""

    def __init__(self, source: ThreadStore, thread_id: str) -> None:
        self.copy = ThreadCopy.take(source, thread_id)
        self.thread_id, self.original = thread_id, self.copy.reader
        self.saver = BaseCheckpointSaver(self.original.store)

    def reader(self) -> ThreadReader:
        return ThreadReader(self.saver.store, self.thread_id)

    def trial(
        self,
        app: Application,
        place: Place,
        conditions: Conditions,
        settings: ReplaySettings,
        calls: Collection[Recorded] | None = None,
    ) -> Trial:
        """A trial with no branch yet. `settings` are added to those of `conditions`.

        `calls` replace the recordings that the line has after `place`.
        """
        replayer = Replayer(self.saver, app, place, conditions.settings | settings, conditions.loop)
        replayer.follow(place, conditions.policy)
        if calls is not None:
            replayer.tape = Tape(calls, conditions.policy.calls, in_thread=False)
        replayer.tape.is_isolated = True
        return Trial(replayer, conditions)


class Breakdown(NamedTuple):
    """The innermost task that a step failed on."""

    point: Point
    failed: Failed

    @property
    def node(self) -> str | None:
        task = self.failed.task
        return None if task == WHOLE_STEP else task_node(self.point.checkpoint.tasks[task])

    @property
    def text(self) -> str:
        return self.failed.summary

    @property
    def is_cancellation(self) -> bool:
        return self.failed.type.endswith(("CancelledError", "KeyboardInterrupt"))


def breakdown(reader: ThreadReader, point: Point) -> Breakdown | None:
    log = point.log
    order = {id(event): number for number, (_, event) in enumerate(log.entries)}
    found = [
        Breakdown(point, failed)
        for task, failed in log.failed.items()
        if not log.is_done(task) and order[id(failed)] > order.get(id(log.asked.get(task)), -1)
    ]
    if not found:
        return None
    outer = min(found, key=lambda one: (one.is_cancellation, one.failed.task == WHOLE_STEP))
    for call in reversed(log.calls()):
        last = reader.position(call) if call.task == outer.failed.task else None
        if last and (inner := breakdown(reader, last)) and inner.failed.type == outer.failed.type:
            return inner
    return outer
