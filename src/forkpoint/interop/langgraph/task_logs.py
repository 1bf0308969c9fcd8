"""From the writes that LangGraph keeps with a checkpoint to that checkpoint's log."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from forkpoint.codec import Image, equal
from forkpoint.constants import START
from forkpoint.engine.channels import OVERWRITE
from forkpoint.interop.langgraph.channels import SENDS, is_state_key, routes_of
from forkpoint.interop.langgraph.saved import (
    ERROR,
    HANDLED,
    INTERRUPT,
    NO_TASK,
    NO_WRITES,
    RESUME,
    RETURN,
    TaskWrites,
    Timing,
    Writes,
    control_fields,
)
from forkpoint.interop.langgraph.task_ids import (
    HANDLER,
    WriteSite,
    has_no_task,
    is_nth_question,
    task_path,
)
from forkpoint.interop.langgraph.visits import Chains, Destination, SiteState, Visit
from forkpoint.storage.contract import Status, Summary
from forkpoint.storage.records import StoredWrite, packed_id, task_node
from forkpoint.storage.revisions import Known, store_alone
from forkpoint.storage.saver import storable_text
from forkpoint.storage.task_log import (
    LONGEST_SUMMARY,
    WHOLE_STEP,
    Answered,
    Asked,
    Event,
    Failed,
    Finished,
    Returned,
    Stage,
    Started,
    StoredQuestion,
    Written,
)

Unexplained = Callable[[Visit, str], None]
"""Gets a checkpoint, and what its writes fail to show. LangGraph itself can still go on."""

_NO_RESULT = frozenset({ERROR, INTERRUPT, RESUME, HANDLED})
_SPECIAL = _NO_RESULT | {NO_WRITES, RETURN}
_REPR = re.compile(r"([\w.]+)\((.*)\)", re.DOTALL)


def is_state_write(channel: str) -> bool:
    return channel not in _SPECIAL and is_state_key(channel)


def state_writes(writes: Writes) -> Writes:
    return [write for write in writes if is_state_write(write[0])]


def store_state_write(key: str, image: Image, chains: Chains, to: Destination) -> StoredWrite:
    value, mark = image, []
    if overwrite := control_fields(image, "Overwrite"):
        value, mark = overwrite["value"], [1]
    elif type(image) is dict and list(image) == [OVERWRITE]:
        value, mark = image[OVERWRITE], [2]
    return key, chains.state[key].add_write(value, to), *mark


def note_writes(visit: Visit, batch: TaskWrites) -> WriteSite | None:
    """Bring a visit up to date with writes that are, or are about to be, in its log."""
    site, special = visit.roster.site(batch.task_id, batch.path), dict(batch.writes)
    visit.numbers.setdefault(batch.task_id, set()).update(batch.numbers)
    if site is None:
        visit.has_stray_pause |= INTERRUPT in special
    elif site.task in visit.sites or not _NO_RESULT.isdisjoint(special):
        state = visit.sites.setdefault(site.task, {}).setdefault(site, SiteState(batch.task_id))
        state.interrupts = _items(special.get(INTERRUPT, state.interrupts))
        state.answers = _items(special.get(RESUME, state.answers))
        state.has_ended |= _has_result(batch)
        state.has_failed |= ERROR in special
        state.is_fresh |= INTERRUPT in special
    return site


def _items(image: Image) -> Sequence[Image]:
    return image if type(image) is list else ()


def _has_result(batch: TaskWrites) -> bool:
    return batch.failure is None and any(c not in _NO_RESULT for c, _ in batch.writes)


class WritesConverter:
    def __init__(
        self, visit: Visit, chains: Chains, to: Destination, unexplained: Unexplained
    ) -> None:
        self._visit, self._chains, self._to = visit, chains, to
        self._unexplained = unexplained

    def write(self, batches: Sequence[TaskWrites], is_in_checkpoint: bool) -> None:
        """`is_in_checkpoint` if the checkpoint already shows what a Command wrote here."""
        visit, checkpoint = self._visit, self._visit.checkpoint
        new = [(batch, note_writes(visit, batch)) for batch in batches if self._is_new(batch)]
        events: list[Event] = []
        for batch, site in new:
            events += self._events(batch, site, is_in_checkpoint)
        tasks = dict.fromkeys(site.task for _, site in new if site)
        if tasks and checkpoint.source in ("update", "fork") and not visit.log.has_run:
            events.insert(0, Started())
        asking = [t for t in tasks if any(s.interrupts for s in visit.sites.get(t, {}).values())]
        # A different answer at this pause keeps what the log has before the old one.
        visit.append(self._to, [event for event in events if event.task not in asking])
        events = [event for event in events if event.task in asking]
        done = {event.task for event in events if isinstance(event, Finished)}
        for task in asking:
            is_done = task in done or visit.log.is_done(task)
            questions = self._questions(task, is_done)
            if questions and not is_done and Asked(task, questions) != visit.log.asked.get(task):
                events.append(Asked(task, questions))
        visit.append(self._to, events)

    def _is_new(self, batch: TaskWrites) -> bool:
        visit = self._visit
        stored = visit.numbers.get(batch.task_id)
        if stored is None or any(number < 0 or number not in stored for number in batch.numbers):
            return True
        site = visit.roster.site(batch.task_id, batch.path)  # A failed attempt can leave writes.
        return bool(site and not site.place and not visit.log.is_done(site.task))

    def _events(self, batch: TaskWrites, site: WriteSite | None, is_shown: bool) -> list[Event]:
        visit, id = self._visit, batch.task_id
        task, known = site.task if site else WHOLE_STEP, list[Known]()
        stored = [self._store(channel, image, known) for channel, image in batch.writes]
        is_usual = site is not None and batch.path == task_path(visit.checkpoint, task)
        written = Written(
            task,
            packed_id(id),
            None if is_usual else batch.path,
            stored,
            None if list(batch.numbers) == list(range(len(stored))) else batch.numbers,
            id == NO_TASK and not is_shown and any(c != RESUME for c, _ in batch.writes),
        )
        if site is None:
            if visit.checkpoint.tasks and not has_no_task(id, batch.path):
                self._unexplained(visit, "which task each result belongs to")
            return [written, *filter(None, [batch.failure])]
        events = (call.event(self._to, known, self._chains.state) for call in batch.calls)
        calls = [called._replace(task=task, path=visit.path(site)) for called in events]
        return [written, *calls, *self._results(batch, site, stored)]

    def _store(self, channel: str, image: Image, known: list[Known]) -> StoredWrite:
        if channel == SENDS:  # Each may hold the whole state.
            return channel, self._chains.sends.advance(image, self._to)
        if not is_state_write(channel):
            return channel, store_alone(image, self._to)
        if (given := self._visit.input.get(channel)) and equal(given[0], image):
            return given[1]
        write = store_state_write(channel, image, self._chains, self._to)
        if type(write[1]) is list and (latest := self._chains.state[channel].latest):
            known.append(latest)
        return write

    def _results(
        self, batch: TaskWrites, site: WriteSite, stored: Sequence[StoredWrite]
    ) -> list[Event]:
        visit, special, events = self._visit, dict(batch.writes), list[Event]()
        if site.place not in ("", HANDLER):
            values = (write[1] for write in stored if write[0] == RETURN)
            # LangGraph does not store the name of an @task.
            return [Returned(site.task, visit.path(site), "task", value) for value in values]
        started, duration, attempts = batch.timing or Timing(0, 0, 1)
        timing = max(0, started - visit.checkpoint.created_at), duration, attempts
        stage: Stage = "handled" if HANDLED in special else "node"
        if ERROR in special:
            failed = batch.failure or _failure(str(special[ERROR]))
            events.append(Failed(site.task, *timing, *failed[4:8], stage))
        if _has_result(batch):
            node, routes = visit.roster.nodes[site.task], routes_of(batch.writes)
            visit.graph.saw_task(node, [route.node for route in routes], special)
            image = [list(route) for route in routes]
            finished = Finished(
                site.task,
                *timing,
                writes=[] if node == START else [w for w in stored if is_state_write(w[0])],
                routes=self._chains.routes.advance(image, self._to) if routes else None,
                handler=f"__error_handler__{node}" if site.place else None,
                links=visit.links.get(site.task),
                cached=node in batch.cached_nodes and not site.place,
            )
            events.append(finished)
        return events

    def _questions(self, task: int, is_done: bool) -> list[StoredQuestion]:
        """Log the task's answers, and return its open questions, with those of its subgraphs."""
        visit, sites = self._visit, self._visit.sites[task]
        # With durability="exit", a subgraph can still show a question that was answered.
        current = {_interrupt(image).get("id") for s in sites.values() for image in s.interrupts}
        inside = (c.latest for c in visit.calls.values() if c.entered.task == task and c.latest)
        found = [q for latest in inside for q in latest.open_questions() if q.id in current]
        for site in sorted(sites, key=lambda site: -site.place.count("/")):
            if question := self._own_question(site, sites[site], is_done, found):
                found.append(question)
        return found

    def _own_question(
        self, site: WriteSite, state: SiteState, is_done: bool, deeper: list[StoredQuestion]
    ) -> StoredQuestion | None:
        """LangGraph keeps a task's answers in order, but of its questions only the last."""
        visit, to, path = self._visit, self._to, self._visit.path(site)
        root, root_task = visit.root(site.task)
        logged = root.log.questions()
        # Each caller repeats the interrupts of what it called.
        repeated = {q.id for q in deeper} | {
            q.id for (_, place), q in logged.items() if place.startswith(f"{path}/")
        }
        own = [q for q in map(_interrupt, state.interrupts) if q.get("id") not in repeated]
        is_over, count, question = state.has_ended or is_done, len(state.answers), None
        if own and type(own[-1].get("id")) is not str:
            self._unexplained(visit, "an id for its interrupt, which has an older format")
        elif own:
            asked_as = self._number(site, state, own[-1]["id"])
            is_answered = bool(count) and (is_over or state.has_failed) and asked_as != count
            if asked_as is None and not (is_answered or is_over or site.place):
                self._unexplained(
                    visit,
                    "who asks its question, which comes from a subgraph that has no checkpoints",
                )
            question = self._stored(site, state, own[-1], f"{path}?#{count - is_answered}")
            if is_answered or is_over:
                for holder, task in {visit: site.task, root: root_task}.items():
                    if (task, question.path) not in holder.log.questions():
                        holder.append(to, [Asked(task, [question])])
                question = None
        for number, answer in enumerate(state.answers):
            if (root_task, place := f"{path}?#{number}") not in root.log.answers:
                root.append(to, [Answered(root_task, place, store_alone(answer, to))])
                to.answered = 0 if root.checkpoint.nesting else root.checkpoint.tick
        return question

    def _stored(
        self, site: WriteSite, state: SiteState, fields: dict[str, Image], path: str
    ) -> StoredQuestion:
        known = self._visit.log.questions().get((site.task, path))
        known = known if known and known.id == fields["id"] else None
        if known and not state.is_fresh:
            return known
        state.is_fresh, schema, to = False, fields.get("response_schema"), self._to
        values = (
            store_alone(fields["value"], to),
            None if schema is None else store_alone(schema, to),
        )
        return StoredQuestion(fields["id"], path, *values, known.tick if known else to.tick())

    def _number(self, site: WriteSite, state: SiteState, id: str) -> int | None:
        """Which of the task's own questions has this id. Unknown for an @task call."""
        node = self._visit.roster.nodes[site.task]
        name = f"__error_handler__{node}" if site.place == HANDLER else node
        namespace = f"{self._visit.checkpoint.namespace}|{name}:{state.task_id}".removeprefix("|")
        numbers = range(len(state.answers) + 1)
        return next((n for n in numbers if is_nth_question(id, namespace, n)), None)


def _interrupt(image: Image) -> dict[str, Image]:
    return control_fields(image, "Interrupt") or {}


def _failure(text: str) -> Failed:
    """LangGraph's savers keep only an exception's repr."""
    kind, message = found.groups() if (found := _REPR.fullmatch(text)) else ("Exception", text)
    if message[:1] in ("'", '"'):
        with suppress(ValueError, SyntaxError):
            message = str(ast.literal_eval(message))
    return Failed(WHOLE_STEP, 0, 0, 1, kind, message, text, "")


def standing_failure(visit: Visit) -> Failed | None:
    """The failure that the step stopped on, and not a sibling's cancellation."""
    log = visit.log
    if not log.failed:
        return None
    last: dict[int, Event] = {}
    for _, event in log.entries:
        if isinstance(event, Finished | Failed | Asked):
            last.pop(WHOLE_STEP, None)  # The step has gone on since.
            last[event.task] = event
    failures = [e for e in last.values() if isinstance(e, Failed) and e.stage != "handled"]
    failures.sort(key=lambda e: (e.task != WHOLE_STEP, e.type.endswith("CancelledError")))
    return next(iter(failures), None)


def summary(visit: Visit, unfinished: Status, with_failure: bool = True) -> Summary:
    """How a thread stands at this checkpoint. `unfinished` is for tasks that have not stopped."""
    checkpoint, text = visit.checkpoint, None
    status: Status = unfinished if checkpoint.tasks else "done"
    nodes = [task_node(task) for task in checkpoint.tasks[:2]] or list(checkpoint.last)
    if with_failure and (failed := standing_failure(visit)):
        text = failed.summary[:LONGEST_SUMMARY]
        status, task = "failed", failed.task
        nodes = nodes if task == WHOLE_STEP else [visit.roster.nodes[task]]
    elif visit.log.asked and (questions := visit.log.open_questions()):
        status, nodes = "paused", [visit.roster.nodes[min(questions)[0]]]
    elif visit.has_stray_pause:
        status = "paused"
    node = next((name for name in nodes if name != START), None)
    return Summary(status, node and storable_text(node), text and storable_text(text))
