"""Everything that one checkpoint holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, get_args

from forkpoint.codec import Image
from forkpoint.compat import cached_property
from forkpoint.constants import START
from forkpoint.storage.checkpoint_tuples import created_at
from forkpoint.storage.fork_writer import ancestry
from forkpoint.storage.records import Stored, TaskKind, task_id, task_kind, task_node
from forkpoint.storage.retention import NO_OWNER
from forkpoint.storage.task_log import Accessed, Answered, Called, Returned
from forkpoint.timeline import image_view
from forkpoint.timeline.image_view import decode
from forkpoint.timeline.paths import Path
from forkpoint.timeline.places import MAIN, Place, address
from forkpoint.timeline.queries import delta_writes, task_activity
from forkpoint.timeline.queries.log import branches, tips
from forkpoint.timeline.replay.recording import read_request
from forkpoint.timeline.results import CheckpointView, Question, RecordedCall, Section, Task
from forkpoint.timeline.store_access import store_access


class Contents:
    """A checkpoint's values as images, one tree for each Section."""

    def __init__(self, place: Place) -> None:
        self._place, self._reader = place, place.reader
        self._checkpoint, self._log = place.point
        self._called = [event for _, event in self._log.entries if isinstance(event, Called)]
        self._accessed = [event for _, event in self._log.entries if isinstance(event, Accessed)]

    def section(self, name: Section) -> Image:
        if name not in get_args(Section):
            choices = ", ".join(get_args(Section))
            raise ValueError(f"There is no section {name!r}. Use one of: {choices}.")
        return getattr(self, f"_{name}")

    def view(self, fold: bool) -> CheckpointView:
        place, checkpoint, root = self._place, self._checkpoint, self._reader.root

        def value(section: Section, *path: str | int) -> Any:
            return self._value(section, path, fold)

        thread_id, parent = place.thread_id, checkpoint.parent_id
        kept = self._reader.find(checkpoint.namespace, parent) if parent else None
        enclosing = ancestry(place.reader, place.point)[:-1]
        tasks, questions = self._task_views(fold), self.questions(fold)
        line = place.branch or root.checked_out or MAIN
        return CheckpointView(
            thread_id=thread_id,
            id=checkpoint.id,
            place=address(thread_id, checkpoint),
            namespace=checkpoint.namespace,
            parent=address(thread_id, kept.checkpoint) if kept else None,
            enclosing=tuple(address(thread_id, above.checkpoint) for above in enclosing),
            branch=line if tips(root).get(line) == place.tip else "",
            is_head=checkpoint.tick == root.head,
            step=checkpoint.step,
            source=checkpoint.source,
            author=checkpoint.author,
            time=created_at(checkpoint),
            state={key: value("state", key) for key in self._state},
            metadata=value("metadata"),
            next=task_activity.next_nodes(checkpoint),
            tasks=tasks,
            questions=tuple(question for question in questions if question.open),
            answered=tuple(question for question in questions if not question.open),
            error=task_activity.step_error(place.point),
            calls=self._call_views(fold),
            subgraphs=tuple(call for task in tasks for call in task.subgraphs),
            may_be_running=self._may_be_running(),
            delta_keys=tuple(checkpoint.delta_keys or ()),
            store=tuple(
                store_access(image["node"], event, image, partial(value, "store", at))
                for at, (event, image) in enumerate(zip(self._accessed, self._store, strict=True))
            ),
        )

    def _may_be_running(self) -> bool:
        if not (self._checkpoint.imported_id and self._checkpoint.tasks and self._place.is_tip):
            return False
        here = address(self._place.thread_id, self._checkpoint)
        return any(b.place == here and b.error == NO_OWNER for b in branches(self._reader))

    def _value(self, section: Section, path: Path, fold: bool) -> Any:
        return decode(image_view.descend(self.section(section), path), path, fold, section)

    def _task_views(self, fold: bool) -> tuple[Task, ...]:
        checkpoint = self._checkpoint
        runs = task_activity.task_runs(self._reader, self._place.point).items()
        given = {event.task: event.id for event in reversed(list(self._log.written()))}
        return tuple(
            Task(
                *(r.node, r.status, r.seconds, r.attempts, r.tokens, r.error, r.subgraphs),
                cached=r.cached,
                id=given.get(index) or task_id(checkpoint.nonce, checkpoint.step, index),
                sent=task_kind(checkpoint.tasks[index]) in TaskKind.SENT,
                argument=self._value("tasks", (at, "argument"), fold),
                result=self._value("tasks", (at, "result"), fold),
            )
            for at, (index, r) in enumerate(runs)
        )

    def questions(self, fold: bool) -> list[Question]:
        return [
            Question(
                id=question["id"],
                node=question["node"],
                value=self._value("questions", (at, "value"), fold),
                schema=self._value("questions", (at, "schema"), fold),
                open=question["open"],
                answer=self._value("questions", (at, "answer"), fold),
            )
            for at, question in enumerate(self._questions)
        ]

    def _call_views(self, fold: bool) -> tuple[RecordedCall, ...]:
        returned = (event for _, event in self._log.entries if isinstance(event, Returned))
        hits = {(event.task, event.path) for event in returned if event.cached}
        return tuple(
            RecordedCall(
                task_node(self._checkpoint.tasks[call.task]),
                *(call.kind, call.name, call.tokens, call.nested, call.reused),
                has_result=call.value is not None,
                result=self._value("calls", (at, "result"), fold),
                request=call.request
                and {p: self._value("calls", (at, "request", p), fold) for p in call.request},
                stubbed=call.stubbed,
                cached=(call.task, call.path) in hits,
                seconds=call.duration / 1e6 if call.started else None,
            )
            for at, call in enumerate(self._called)
        )

    def _image(self, stored: Stored | None) -> Image:
        self._reader.values.fetch([stored])
        return None if stored is None else self._reader.values.image(stored)

    def _by_key(self, writes: Iterable[Sequence[Any]]) -> Image:
        found = defaultdict(list)
        for key, stored, *_ in writes:
            found[key].append(self._image(stored))
        return {
            key: each[0] if len(each) == 1 else {"$writes": each} for key, each in found.items()
        }

    @cached_property
    def _state(self) -> dict[str, Image]:
        return self._reader.state(self._checkpoint).images

    @cached_property
    def _writes(self) -> Image:
        """For each DeltaChannel key without a value, its writes by step and writer."""
        found: dict[str, dict[str, Image]] = {key: {} for key in self._checkpoint.delta_keys or ()}
        for write in delta_writes.history(self._place, found):
            own, by = found[write.key], delta_writes.writer(write.node, write.is_whole)
            own[f"{len(own) + 1}. step {write.checkpoint.step}, {by}"] = write.image
        return found

    @cached_property
    def _metadata(self) -> Image:
        self._reader.values.fetch([self._checkpoint.metadata])
        return self._reader.metadata(self._checkpoint)

    @cached_property
    def _tasks(self) -> list[Image]:
        checkpoint, tasks = self._checkpoint, []
        self._reader.values.fetch(self._place.point.task_values())
        arguments = iter(self._image(checkpoint.arguments) or ())
        for index, task in enumerate(checkpoint.tasks):
            node, kind, finished = task_node(task), task_kind(task), self._log.finished.get(index)
            result = self._by_key(finished.writes) if finished else None
            if node == START and kind == TaskKind.INPUT:
                argument = self._by_key(checkpoint.input or ())
                result = argument if finished else None
            else:
                argument = next(arguments, None) if kind in TaskKind.WITH_ARGUMENT else None
            if kind != TaskKind.HELD:
                tasks.append({"node": node, "argument": argument, "result": result})
        return tasks

    @cached_property
    def _questions(self) -> list[Image]:
        log, found = self._log, []
        waiting, answers = log.open_questions(), self._answers()
        for (task, path), question in log.questions().items():
            answer = answers.get(path if self._checkpoint.nesting else (task, path))
            if answer or (task, path) in waiting:
                found.append(
                    {
                        "id": question.id,
                        "node": task_node(self._checkpoint.tasks[task]),
                        "value": self._image(question.value),
                        "schema": self._image(question.schema),
                        "open": answer is None,
                        "answer": self._image(answer.value) if answer else None,
                    }
                )
        return found

    def _answers(self) -> dict[Any, Answered]:
        """Answers are logged in the root graph, where a subgraph's question is known by its id."""
        nesting = self._checkpoint.nesting
        if nesting is None:
            return self._log.answers
        top = self._reader.find("", nesting.parents[""])
        asked = top.log.questions() if top else {}
        own = {question.id: path for (_, path), question in self._log.questions().items()}
        answers = top.log.answers.items() if top else ()
        return {own[asked[at].id]: a for at, a in answers if at in asked and asked[at].id in own}

    @cached_property
    def _calls(self) -> list[Image]:
        self._reader.values.fetch([call.value for call in self._called])
        return [
            {
                "name": call.name,
                "request": read_request(self._reader, call),
                "result": self._image(call.value),
            }
            for call in self._called
        ]

    @cached_property
    def _store(self) -> list[Image]:
        self._reader.values.fetch([event.value for event in self._accessed])
        return [
            {
                "node": task_node(self._checkpoint.tasks[event.task]),
                "operation": event.operation,
                **self._image(event.value),
            }
            for event in self._accessed
        ]
