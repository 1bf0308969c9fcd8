"""Comparing replays of one place, to find the steps that are not deterministic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from forkpoint.codec import pack
from forkpoint.constants import START
from forkpoint.engine.calls.call_key import without_generated
from forkpoint.engine.subgraph_discovery import without_task_ids
from forkpoint.storage.reader import ThreadReader
from forkpoint.storage.records import TaskKind, digest, task_kind, task_node
from forkpoint.timeline.replay import recording
from forkpoint.timeline.replay.replayer import RunResult


@dataclass(frozen=True)
class StepVariation:
    """How one task's result varied between replays.

    Attributes:
        node: The node's name. Inside a subgraph, a path such as "research/search".
        step: The step in which it ran.
        runs: In how many of the replays it ran.
        results: How many different results it gave.
        nondeterministic: It gave different results for the same input. Otherwise it only passed on
            a difference.
    """

    node: str
    step: int
    runs: int
    results: int
    nondeterministic: bool


@dataclass(frozen=True)
class Repetition:
    """The result of `Timeline.repeat`.

    Attributes:
        runs: The result of each replay.
        steps: How each task varied.
        nondeterministic: The nodes where differences begin.
    """

    runs: tuple[RunResult, ...]
    steps: tuple[StepVariation, ...]
    nondeterministic: tuple[str, ...]


def compare_runs(reader: ThreadReader, runs: Sequence[RunResult]) -> Repetition:
    seen: dict[tuple[str, int], list[tuple[int, bytes, bytes]]] = {}
    for run in runs:
        branch, occurrences = reader.root.branches[run.branch], Counter[str]()
        for step in recording.with_subgraphs(
            reader, recording.root_steps(reader, branch.id, branch.tip)
        ):
            for node, given, result in _tasks(reader, step):
                occurrences[node] += 1
                entry = step.point.checkpoint.step + 1, given, result
                seen.setdefault((node, occurrences[node]), []).append(entry)
    steps = []
    for (node, _), entries in seen.items():
        inputs, pairs = {given for _, given, _ in entries}, {entry[1:] for entry in entries}
        results = len({result for *_, result in entries})
        steps.append(
            StepVariation(node, entries[0][0], len(entries), results, len(pairs) > len(inputs))
        )
    sources = [step.node for step in steps if step.nondeterministic]
    # A subgraph's node differs only because a node inside it does.
    innermost = [name for name in sources if not any(n.startswith(f"{name}/") for n in sources)]
    return Repetition(tuple(runs), tuple(steps), tuple(dict.fromkeys(innermost)))


def _tasks(
    reader: ThreadReader, step: recording.RecordedStep
) -> Iterator[tuple[str, bytes, bytes]]:
    """Each task that ran, with digests of what it was given and of what came of it."""
    checkpoint, log = step.point
    ran = log.ran_since(0)
    if not ran:
        return
    reader.fetch([step.point])
    image = reader.values.image
    arguments = checkpoint.arguments and image(checkpoint.arguments)
    given = _digest([reader.state(checkpoint).images, arguments])
    prefix = without_task_ids(checkpoint.namespace).replace("|", "/")
    for index in ran:
        task, finished = checkpoint.tasks[index], log.finished.get(index)
        result: list[Any] = [log.failed[index].text] if index in log.failed else []
        if finished is not None:
            result += [[write[0], image(write[1])] for write in finished.writes]
            result.append(finished.routes and image(finished.routes))
            if step.after is not None and len(checkpoint.tasks) == 1:  # Where it chose to go.
                result.append([*map(task_node, step.after.tasks)])
        if task_node(task) != START and task_kind(task) != TaskKind.HELD:
            yield f"{prefix}/{task_node(task)}".removeprefix("/"), given, _digest(result)


def _digest(image: Any) -> bytes:
    return digest(pack(without_generated(image)).hex(), 16)
