"""What a named branch really did, and what it took from the recording."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from forkpoint.engine.calls.tape import CallReport, StubbedCallReport
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import task_node
from forkpoint.storage.task_log import Called
from forkpoint.timeline.places import MAIN, Place
from forkpoint.timeline.queries.show import Contents
from forkpoint.timeline.replay import recording
from forkpoint.timeline.results import BranchSummary


def with_activity(reader: ThreadReader, summary: BranchSummary) -> BranchSummary:
    """Add the calls and the reused answers, which takes reading the branch's own steps."""
    if summary.name == MAIN:
        return summary
    branch = reader.root.branches[summary.name]
    steps = recording.root_steps(reader, branch.id, branch.tip)
    points = (step.point for step in recording.with_subgraphs(reader, steps))
    calls = [call for p in points if p.checkpoint.tick > branch.id for call in _calls(p)]
    answers = {
        question.id: question
        for point, _ in steps
        if point.log.answers and branch.reused_answers
        for question in Contents(Place(reader, point, summary.name, branch.tip)).questions(False)
        if question.id in branch.reused_answers and not question.open
    }
    in_order = tuple(report for _, report in sorted(calls, key=lambda call: call[0]))
    return replace(summary, calls=in_order, reused_answers=tuple(answers.values()))


def _calls(point: Point) -> Iterator[tuple[tuple[int, int], CallReport]]:
    for _, call in point.log.entries:
        if isinstance(call, Called):
            report = StubbedCallReport if call.stubbed else CallReport
            node = task_node(point.checkpoint.tasks[call.task])
            yield (
                (point.checkpoint.tick, call.started),
                report(call.kind, call.name, node, call.reused, call.tokens),
            )
