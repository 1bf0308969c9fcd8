"""Finding a run's work in its thread. Every checkpoint that it writes carries its id."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from forkpoint.codec import Classes, thaw
from forkpoint.constants import PREVIOUS, START
from forkpoint.engine.recorder.state_tracker import read_writes
from forkpoint.storage.checkpoint_tuples import metadata
from forkpoint.storage.contract import LAST_POSITION
from forkpoint.storage.reader import ThreadReader
from forkpoint.storage.records import Checkpoint, Stored, task_node
from forkpoint.workers.types import StepUpdate

MARK = "forkpoint_run"
"""The key of the run's id in a checkpoint's metadata."""


def checkpoints_after(reader: ThreadReader, tick: int, last: int | None = None) -> list[Checkpoint]:
    """The root graph's checkpoints after `tick`, oldest first."""
    pages = reader.pages("", tick + 1, last or LAST_POSITION, size=32)
    return [checkpoint for page in pages for checkpoint in page][::-1]


def written_by(reader: ThreadReader, run_id: str, found: list[Checkpoint]) -> list[Checkpoint]:
    reader.values.fetch([checkpoint.metadata for checkpoint in found])
    return [c for c in found if not c.branch and metadata(reader, c).get(MARK) == run_id]


def steps_to(reader: ThreadReader, checkpoint: Checkpoint) -> Iterator[StepUpdate]:
    """The tasks that led to a checkpoint, unless its parent has been pruned."""
    parent = reader.at("", checkpoint.parent) if checkpoint.source == "loop" else None
    if parent is None:
        return
    reader.values.fetch(list(parent.task_values()))

    def read(stored: Stored) -> Any:
        return thaw(reader.values.image(stored), Classes())

    for index, finished in sorted(parent.log.finished.items()):
        if (node := finished.handler or task_node(parent.checkpoint.tasks[index])) != START:
            writes = read_writes((w for w in finished.writes if w[0] != PREVIOUS), read)
            yield StepUpdate(checkpoint.step, node, dict(writes), checkpoint.id)
