"""What a checkpoint's tasks did, read from its log."""

from __future__ import annotations

from collections import Counter, defaultdict

from forkpoint.constants import START
from forkpoint.storage.reader import Point, ThreadReader
from forkpoint.storage.records import Checkpoint, TaskKind, task_kind, task_node
from forkpoint.storage.task_log import WHOLE_STEP, Called, Entered, Failed
from forkpoint.timeline.places import address
from forkpoint.timeline.results import Failure, Step, SubgraphCall, TaskRun, TaskStatus


def shown_tasks(checkpoint: Checkpoint) -> dict[int, str]:
    """The node of each task, by index. A held task has already run."""
    tasks = enumerate(checkpoint.tasks)
    return {index: task_node(task) for index, task in tasks if task_kind(task) != TaskKind.HELD}


def next_nodes(checkpoint: Checkpoint) -> tuple[str, ...]:
    return tuple(shown_tasks(checkpoint).values())


def follows_step(checkpoint: Checkpoint, parent: Checkpoint | None) -> bool:
    """Whether the parent's tasks made it. With durability="exit", steps may lie between them."""
    return parent is not None and checkpoint.source == "loop" and checkpoint.step == parent.step + 1


def step_of(thread_id: str, checkpoint: Checkpoint, parent: Checkpoint | None) -> Step:
    nodes: tuple[str, ...] = ()
    if parent and follows_step(checkpoint, parent):
        nodes = tuple(sorted(set(next_nodes(parent))))
    elif checkpoint.source in ("loop", "fork"):
        nodes = tuple(checkpoint.last) or (START,)
    return Step(address(thread_id, checkpoint), checkpoint.step, checkpoint.source, nodes)


def task_runs(reader: ThreadReader, point: Point) -> dict[int, TaskRun]:
    checkpoint, log = point
    tokens: Counter[int] = Counter()
    calls: defaultdict[int, dict[str, Entered]] = defaultdict(dict)
    for _, event in log.entries:
        if isinstance(event, Called) and not event.nested:
            tokens[event.task] += event.tokens
        elif isinstance(event, Entered):
            calls[event.task][event.path] = event
    runs = {}
    for index, node in shown_tasks(checkpoint).items():
        status, failed = _status(point, index), log.failed.get(index)
        ended = log.finished.get(index) or failed
        shows_error = failed and (status == "failed" or failed.stage == "handled")
        inside = tuple(_subgraph(reader, node, call) for call in calls.get(index, {}).values())
        runs[index] = TaskRun(
            node,
            status,
            ended.duration / 1e6 if ended and (ended.started or ended.duration) else None,
            ended.attempts if ended else 0,
            tokens[index] + sum(_inner_tokens(reader, c) for c in calls.get(index, {}).values()),
            _failure(node, failed) if failed and shows_error else None,
            inside,
            cached=index in log.finished and log.finished[index].cached,
        )
    return runs


def step_error(point: Point) -> Failure | None:
    """The failure that keeps this checkpoint's step from finishing."""
    checkpoint, log = point
    if not log.failed:
        return None
    tasks = shown_tasks(checkpoint)
    for index, failed in log.failed.items():
        if index in tasks and _status(point, index) == "failed":
            return _failure(tasks[index], failed)
    whole = log.failed.get(WHOLE_STEP)
    # Events logged after the failure belong to a run that retried the step.
    return _failure(None, whole) if whole and log.entries[-1][1] is whole else None


def _status(point: Point, index: int) -> TaskStatus:
    log = point.log
    if log.is_done(index):
        return "done"
    failed, asked = log.failed.get(index), log.asked.get(index)
    if failed and asked:
        last = next(e for _, e in reversed(log.entries) if e is failed or e is asked)
        return "failed" if last is failed else "paused"
    return "failed" if failed else "paused" if asked else "pending"


def _failure(node: str | None, failed: Failed) -> Failure:
    return Failure(node, failed.type, failed.message, failed.traceback, failed.stage == "handled")


def _subgraph(reader: ThreadReader, node: str, call: Entered) -> SubgraphCall:
    if (point := reader.position(call)) is None:
        return SubgraphCall(node, call.namespace, None, None, ())
    inner = point.checkpoint
    place = address(reader.thread_id, inner)
    return SubgraphCall(node, call.namespace, place, inner.step, next_nodes(inner))


def _inner_tokens(reader: ThreadReader, call: Entered) -> int:
    """A subgraph's calls are recorded in its own checkpoints."""
    total = 0
    for page in reader.pages(call.namespace, call.owner, size=64):
        own = [c for c in page if c.nesting and c.nesting.owner == call.owner]
        for _, log in reader.with_logs(own):
            called = (event for _, event in log.entries if isinstance(event, Called))
            total += sum(event.tokens for event in called if not event.nested)
            total += sum(_inner_tokens(reader, inner) for inner in log.calls())
    return total
