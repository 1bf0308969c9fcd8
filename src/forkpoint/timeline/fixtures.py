"""What the tests that `make_test` writes call."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Unpack

from forkpoint.applications import App
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import UnrecordedCallError
from forkpoint.runtime import RunControl
from forkpoint.timeline.places import Place
from forkpoint.timeline.replay import make_test
from forkpoint.timeline.replay.replayer import RunResult
from forkpoint.timeline.replay.settings import ReplayPolicy, ReplaySettings, check_settings
from forkpoint.timeline.timeline import File, Timeline


def replay_fixture(
    file: File, reference: str, app: App | str, **settings: Unpack[ReplaySettings]
) -> RunResult:
    """Run `app` in memory from a place in an exported thread, as the tests of make_test do.

    If the thread failed, the run stops once that step has succeeded.

    Args:
        file: The exported thread.
        reference: The part of a place that follows "@".
        app: A graph, or an app written as for `Timeline.open_app`.
        settings: See `ReplaySettings`. By default models are "offline" and tools "recorded".
            An equal question gets its answer "always", unless some calls are named as `live`.
    """
    check_settings(replay_fixture, settings)
    place = f"fixture@{reference}"
    with Timeline(MemorySaver(), None if isinstance(app, str) else app) as timeline:
        timeline.import_file(file, "fixture")
        config = settings.get("config")
        with timeline.open_app(app, place, config) if isinstance(app, str) else nullcontext():
            return _replay_as_test(timeline, timeline._resolve(place), settings)


def _replay_as_test(timeline: Timeline, place: Place, given: ReplaySettings) -> RunResult:
    control = RunControl()
    progress = make_test.stop_after_failure(place, control.request_drain)
    settings = ReplaySettings(
        control=control, progress=progress, models="offline", tools="recorded"
    )
    settings["answers"] = "same_state" if given.get("live") else "always"
    settings.update(given)
    replayer = timeline._replayer(place, ReplayPolicy.of(settings, False, False), settings)
    replayer.branch = timeline._branch(place, None, "test", {})
    try:
        result = replayer.run()
    except UnrecordedCallError as error:
        if not (progress and error.is_past_recording):
            raise
        # The failing node now gets as far as a call that the original never reached.
        return replayer.result(0, 0, None)
    if withheld := [answer for answer in result.answers if not answer.reused]:
        raise AssertionError(  # Or the test would pass without reaching what it is about.
            f"The question {withheld[0].question!r} was answered for another state: "
            f'{withheld[0].changed} has changed. To give that answer anyway, add answers="always".'
        )
    return result
