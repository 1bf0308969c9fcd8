"""What becomes of in-place edits when a task fails or pauses, and when a run ends."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence

from forkpoint.engine.channels import WriteFailure
from forkpoint.engine.frame import Outcome
from forkpoint.engine.recording.recorder import Recorder, has_stored_argument
from forkpoint.errors import ForkpointWarning, UnstorableValueError


def undo_attempt(recorder: Recorder, index: int) -> None:
    """Before a task runs again: take back what its failed attempt edited."""
    frame = recorder.frame
    edited = recorder.state.undo_edits(frame.values)
    if edited and len(frame.tasks) > 1:
        _warn_discarded(edited)
    takers = [i for i, task in enumerate(frame.tasks) if has_stored_argument(task)]
    if index in takers and recorder.arguments:
        argument = recorder.thaw(recorder.arguments[takers.index(index)])
        frame.tasks[index] = frame.tasks[index]._replace(argument=argument)


def record_unfinished_step(recorder: Recorder, ended: Sequence[Outcome]) -> None:
    frame, alone = recorder.frame, len(recorder.frame.tasks) == 1
    if alone and ended[0].writes is not None and ended[0].stage != "node":
        _keep_edits(recorder, ended[0])
    recorder.log.outcomes(ended)
    edited = recorder.state.undo_edits(frame.values)
    if not alone:
        done = [outcome for outcome in frame.progress.outcomes.values() if outcome.is_done]
        returned = {id(value) for outcome in done for _, value in outcome.writes or ()}
        if lost := [key for key, value in edited.items() if id(value) not in returned]:
            _warn_discarded(lost)
    if any(isinstance(outcome.error, UnstorableValueError) for outcome in ended):
        recorder.is_audited = True  # The live state no longer matches any checkpoint.


def _keep_edits(recorder: Recorder, outcome: Outcome) -> None:
    """The node finished, so its edits stand, although its router or a reducer failed."""
    recorder.log.freeze([outcome])
    recorder.is_audited = True
    if outcome.frozen_writes is not None:
        try:
            state = recorder.state
            outcome.frozen_edits = state.changed(state.capture(recorder.frame.values))
        except WriteFailure:
            outcome.frozen_writes, outcome.stage = None, "node"


def record_late_edits(recorder: Recorder) -> None:
    """Store any edit that the watch limit let slip."""
    frame, state, audited = recorder.frame, recorder.state, recorder.is_audited
    recorder.is_audited = True
    if lost := state.lost_edits:
        state.lost_edits = []
        _warn_late(lost, "It was discarded along with the edits of an attempt that did not finish")
    if audited or not (keys := state.missed_edits(frame.values)):
        return
    unfinished = bool(frame.progress.outcomes)
    if unfinished and frame.resuming:  # No step has finished, so the edit is that attempt's own.
        frame.values.update({key: state.restore(key, state.images[key]) for key in keys})
        return
    try:
        recorder.amend(frame.values, frame.tasks)
    except WriteFailure as failure:
        _warn_late(keys, f"It is not stored ({failure.error})")
    else:
        twice = ", and if the unfinished node made it, that will make it again" * unfinished
        _warn_late(keys, f"It is stored in a new checkpoint, so the earlier ones lack it{twice}")


def _warn_late(keys: Iterable[str], fate: str) -> None:
    warnings.warn(
        f"An in-place edit deep inside state key {', '.join(map(repr, keys))} was noticed late. "
        f"{fate}. Return the edit from the node, or pass watch_limit=None to the saver.",
        ForkpointWarning,
        stacklevel=3,
    )


def _warn_discarded(keys: Iterable[str]) -> None:
    warnings.warn(
        f"In-place edits to state key {', '.join(map(repr, keys))} were discarded: parallel tasks "
        "share that object, and one of them paused or failed. Return edits from the node.",
        ForkpointWarning,
        stacklevel=3,
    )
