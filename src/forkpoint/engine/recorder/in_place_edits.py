"""In-place edits in a step that does not go straight through: keeping them, or undoing them.

A result is logged only together with its task's edits, so that a later run sees each edit once.
Parallel tasks share the state's objects, and nothing tells whose an edit is. So while a task
that may have made one is unfinished, the finished ones that may have made it are not logged,
and they run again if the edit has to be undone.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Sequence

from forkpoint.codec import ATOMS
from forkpoint.engine.blueprint import has_stored_argument
from forkpoint.engine.channels import Channel, Write, editable_keys, is_overwrite
from forkpoint.engine.frame import Frame
from forkpoint.engine.progress import TaskOutcome
from forkpoint.engine.recorder.state_tracker import UNSTORABLE
from forkpoint.errors import ForkpointWarning
from forkpoint.storage.records import TaskKind


def log_outcomes(frame: Frame, ended: Sequence[TaskOutcome]) -> None:
    """Log these outcomes and those withheld so far, apart from the results that must wait."""
    progress = frame.progress
    frame.writer.log.freeze(ended)
    results = [o for o in dict.fromkeys([*progress.withheld, *ended]) if o.has_result]
    with frame.writer.state.lock:
        withheld = set(_attach_edits(frame, [o for o in results if not o.logged]))
        frame.writer.log.outcomes(
            [o for o in dict.fromkeys([*results, *ended]) if o not in withheld]
        )
    progress.withheld = [outcome for outcome in results if outcome in withheld]


def _attach_edits(frame: Frame, results: list[TaskOutcome]) -> list[TaskOutcome]:
    """Attach the in-place edits to a finished result, unless an unfinished task may own them.

    Return the results that cannot be logged yet.
    """
    state, progress = frame.writer.state, frame.progress
    outdated = [outcome for outcome in results if is_outdated(frame, outcome)]
    current = [outcome for outcome in results if not is_outdated(frame, outcome)]
    if not (current and (edited := _edits(frame))):
        return outdated
    finished = set(results)
    unfinished = (o for o in list(progress.outcomes.values()) if o.started and o not in finished)
    if any(image is UNSTORABLE for image in edited.values()) or any(
        not (other.logged or other.is_cleared) and _may_have_edited(frame, other, edited)
        for other in unfinished
    ):
        return outdated + [o for o in current if _needs_edits(frame, o, edited)]
    current[-1].frozen_edits, state.kept = edited, state.kept | edited
    return outdated


def _edits(frame: Frame) -> dict[str, object]:
    state = frame.writer.state
    if (before_reducers := frame.progress.node_edits) is None:
        return state.edits(frame.position.values)
    return {k: image for k, image in before_reducers.items() if image is not state.kept.get(k)}


def clear_if_unedited(frame: Frame, outcome: TaskOutcome) -> None:
    """Mark a parallel task that ended with no result as having made no in-place edit, if so."""
    if frame.position.tasks[outcome.index].kind not in TaskKind.SENT:
        with frame.writer.state.lock:
            outcome.is_cleared = not frame.writer.state.edits(frame.position.values)


def before_reducers(frame: Frame, outcomes: Sequence[TaskOutcome], writes: Iterable[Write]) -> None:
    """Capture the nodes' in-place edits before a reducer can add edits of its own."""
    recorder, values = frame.recorder, frame.position.values
    if recorder and any(
        type(values.get(key, ())) not in ATOMS
        for key in editable_keys(frame.blueprint.channels, writes)
    ):
        frame.progress.node_edits = recorder.state.edits(values)
        recorder.log.freeze(outcomes)


def undo_attempt(frame: Frame, outcome: TaskOutcome) -> None:
    """Before a task runs again: take back what its failed attempt edited."""
    tasks, index = frame.position.tasks, outcome.index
    with frame.writer.state.lock:
        edited = frame.writer.state.edits(frame.position.values)
        if edited and _may_have_edited(frame, outcome, edited):
            _undo(frame, edited)
    if has_stored_argument(tasks[index]):
        argument = frame.writer.fresh_argument(index)
        tasks[index] = tasks[index]._replace(argument=argument)


def log_unfinished_step(frame: Frame, ended: Sequence[TaskOutcome]) -> None:
    """Log how a step stopped, and take back the edits and the results that cannot be kept."""
    log_outcomes(frame, ended)
    withheld, frame.progress.withheld = frame.progress.withheld, []
    if rerun := [outcome for outcome in withheld if outcome.is_done]:
        warn_rerun(frame, rerun)
    for outcome in withheld:
        outcome.writes = outcome.frozen_writes = None
        outcome.routed, outcome.stage = False, "node"
    frame.writer.log.outcomes(withheld)
    if not frame.stopping:  # Otherwise no one sees the state again, and tasks may still have it.
        with frame.writer.state.lock:
            if edited := frame.writer.state.edits(frame.position.values):
                _undo(frame, edited)


def _undo(frame: Frame, edited: Collection[str]) -> None:
    progress = frame.progress
    sent = [
        outcome
        for outcome in list(progress.outcomes.values())
        if outcome.is_done and frame.position.tasks[outcome.index].kind in TaskKind.SENT
    ]
    if progress.node_edits is None and any(_may_have_edited(frame, o, edited) for o in sent):
        warnings.warn(
            f"In-place edits to state key {', '.join(map(repr, edited))} were discarded: Sends "
            "share that object with a task that paused or failed. Return edits from the node.",
            ForkpointWarning,
            stacklevel=2,
        )
    # Every key, so that a task that still has the old objects cannot reach the new state.
    frame.position.values.update(frame.writer.state.fresh_values())
    progress.generation, progress.node_edits = progress.generation + 1, None


def is_outdated(frame: Frame, outcome: TaskOutcome) -> bool:
    """Whether a task worked on objects that have since been replaced, and with them its edits."""
    return (
        outcome.generation != frame.progress.generation
        and not outcome.logged
        and _needs_edits(frame, outcome, _mutable_keys(frame))
    )


def warn_rerun(frame: Frame, outcomes: Iterable[TaskOutcome]) -> None:
    names = sorted({frame.position.tasks[outcome.index].node for outcome in outcomes})
    warnings.warn(
        f"Node {', '.join(map(repr, names))} had finished, but runs again. The state was edited in "
        "place while it ran beside a task that did not finish, and there is no telling whose edit "
        "that was. Return edits from parallel nodes instead of making them in place.",
        ForkpointWarning,
        stacklevel=2,
    )


def _mutable_keys(frame: Frame) -> list[str]:
    values = frame.position.values.items()
    stored = frame.untracked.stored(values) if frame.untracked else values
    return [key for key, value in stored if type(value) not in ATOMS]


def _needs_edits(frame: Frame, outcome: TaskOutcome, keys: Collection[str]) -> bool:
    """Whether a result may be incomplete without the edits to these keys."""
    if frame.position.tasks[outcome.index].kind in TaskKind.WITH_ARGUMENT:
        return False  # Run again, it would get a copy of its argument, and not the state's objects.
    replaced = {
        key
        for key, value in outcome.writes or ()
        if is_overwrite(value) or not frame.blueprint.channels.get(key, Channel()).reducer
    }
    return any(key in keys and key not in replaced for key in _visible_keys(frame, outcome))


def _may_have_edited(frame: Frame, outcome: TaskOutcome, keys: Collection[str]) -> bool:
    task = frame.position.tasks[outcome.index]
    if len(frame.position.tasks) == 1:
        return True
    if task.kind not in TaskKind.SENT:
        return any(key in keys for key in _visible_keys(frame, outcome))
    # A Send reaches the state only through objects that its argument shares with it.
    return frame.writer.is_argument_edited(outcome.index, task.argument)


def _visible_keys(frame: Frame, outcome: TaskOutcome) -> Collection[str]:
    keys = frame.blueprint.nodes[frame.position.tasks[outcome.index].node].view.keys
    return (keys,) if isinstance(keys, str) else keys
