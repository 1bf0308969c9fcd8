"""From the writes that LangGraph keeps with a checkpoint to that checkpoint's log."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from forkpoint.codec import Image
from forkpoint.constants import START
from forkpoint.engine.channels import OVERWRITE
from forkpoint.importer.channels import is_state_key, routes_of
from forkpoint.importer.decoder import Decoder
from forkpoint.importer.objects import control_fields
from forkpoint.importer.pending_checkpoint import Draft, GraphInfo, PendingStep, Visit
from forkpoint.importer.report import NotImportable
from forkpoint.importer.tables import SavedWrite
from forkpoint.importer.task_ids import HANDLER, RETURN, WriteSite, is_nth_question
from forkpoint.storage.revisions import store_alone
from forkpoint.storage.task_log import (
    Answered,
    Asked,
    Event,
    Failed,
    Finished,
    Returned,
    Started,
    StoredQuestion,
)

ERROR, INTERRUPT, RESUME = "__error__", "__interrupt__", "__resume__"
_HANDLED, _NO_WRITES = "__error_source_node__", "__no_writes__"
_NO_RESULT = (ERROR, INTERRUPT, RESUME, _HANDLED)
_REPR = re.compile(r"([\w.]+)\((.*)\)", re.DOTALL)

Writes = Sequence[tuple[str, Image]]


def decoded(writes: Sequence[SavedWrite], decoder: Decoder) -> Writes:
    return [(write.channel, decoder.decode(write.encoding, write.data)) for write in writes]


def state_writes(writes: Writes) -> Writes:
    special = (*_NO_RESULT, _NO_WRITES)
    return [write for write in writes if is_state_key(write[0]) and write[0] not in special]


def stored_writes(writes: Writes, graph: GraphInfo, draft: Draft) -> list[tuple[object, ...]]:
    stored: list[tuple[object, ...]] = []
    for key, image in state_writes(writes):
        value, mark = image, []
        if overwrite := control_fields(image, "Overwrite"):
            value, mark = overwrite["value"], [1]
        elif type(image) is dict and list(image) == [OVERWRITE]:
            value, mark = image[OVERWRITE], [2]
        stored.append((key, graph.chains[key].add_write(value, draft), *mark))
    return stored


def write_log(visit: Visit, draft: Draft, decoder: Decoder, is_followed: bool = False) -> None:
    """Once, and after the logs of its subgraphs. `is_followed` if its step was completed."""
    if visit.step is not None:
        for call in visit.calls:
            if call.latest:
                write_log(call.latest, draft, decoder)
        _LogWriter(visit, visit.step, draft, decoder).write(is_followed)
        visit.step = None


class _LogWriter:
    def __init__(self, visit: Visit, step: PendingStep, draft: Draft, decoder: Decoder) -> None:
        self._visit, self._step, self._draft = visit, step, draft
        self._sites = {site: decoded(writes, decoder) for site, writes in step.writes.items()}
        self._ended = {
            site
            for site, writes in self._sites.items()
            if any(channel not in _NO_RESULT for channel, _ in writes)
        }
        self._done = {site.task for site in self._ended if site.place in ("", HANDLER)}
        self._open: defaultdict[int, list[StoredQuestion]] = defaultdict(list)

    def write(self, is_followed: bool) -> None:
        visit, checkpoint = self._visit, self._visit.checkpoint
        asking = {site.task for site, writes in self._sites.items() if INTERRUPT in dict(writes)}
        results = [e for site in self._sites for e in self._results(site, is_followed)]
        if checkpoint.source in ("update", "fork") and self._step.has_run:
            results.insert(0, Started())
        # A different answer at this pause keeps what the log has before the old one.
        self._draft.log(checkpoint, [event for event in results if event.task not in asking])
        # With durability="exit", a subgraph can still show a question that was answered.
        repeated = (dict(writes).get(INTERRUPT, ()) for writes in self._sites.values())
        current = {_interrupt(image)["id"] for images in repeated for image in images}
        for call in visit.calls:
            for inside in ((call.latest and call.latest.questions) or {}).values():
                self._open[call.entered.task] += [q for q in inside if q.id in current]
        for site in sorted(self._sites, key=lambda site: -site.place.count("/")):
            self._questions(site)
        questions = {t: asked for t, asked in self._open.items() if asked and t not in self._done}
        pauses = [Asked(task, asked) for task, asked in questions.items()]
        self._draft.log(checkpoint, [*(e for e in results if e.task in asking), *pauses])
        visit.questions = questions or None

    def _results(self, site: WriteSite, is_followed: bool) -> list[Event]:
        special, events = dict(self._sites[site]), list[Event]()
        if site.place not in ("", HANDLER):
            if RETURN in special:
                value = store_alone(special[RETURN], self._draft)
                # LangGraph does not store the name of an @task.
                events.append(Returned(site.task, self._visit.path(site), "task", value))
            return events
        if ERROR in special:
            failed = _failure(site.task, str(special[ERROR]))
            if _HANDLED in special:
                failed = failed._replace(stage="handled")
            elif site.task not in self._done:
                self._visit.failure = _worse(self._visit.failure, failed)
            events.append(failed)
        if site in self._ended:
            events.append(self._finished(site, is_followed))
        return events

    def _finished(self, site: WriteSite, is_followed: bool) -> Finished:
        visit, writes, nodes = self._visit, self._sites[site], self._step.roster.nodes
        node, routes = nodes[site.task], routes_of(writes)
        visit.graph.saw_task(node, [route.node for route in routes], dict(writes))
        stored = None
        if routes and not (is_followed and len(nodes) == 1):  # Else the next checkpoint has them.
            stored = store_alone([list(route) for route in routes], self._draft)
        return Finished(
            site.task,
            started=0,
            duration=0,
            attempts=1,
            writes=[] if node == START else stored_writes(writes, visit.graph, self._draft),
            routes=stored,
            handler=f"__error_handler__{node}" if site.place else None,
            links=(visit.links or {}).get(site.task),
        )

    def _questions(self, site: WriteSite) -> None:
        """LangGraph keeps a task's answers in order, but of its questions only the last."""
        special, draft = dict(self._sites[site]), self._draft
        root, root_task = self._visit.root(site.task)
        answers, path = special.get(RESUME) or [], self._visit.path(site)
        claimed = root.step.question_ids if root.step else set()
        own = [q for q in map(_interrupt, special.get(INTERRUPT, ())) if q["id"] not in claimed]
        is_over = site in self._ended or site.task in self._done
        question = None
        if own:
            fields = own[-1]
            claimed.add(fields["id"])
            number, schema = len(answers), fields.get("response_schema")
            asked_as = self._number(site, fields["id"], number)
            if answers and (is_over or ERROR in special) and asked_as != number:
                number -= 1
            elif asked_as is None and not (site.place or is_over) and self._visit.is_live:
                raise NotImportable(
                    "its open question comes from a subgraph that has no checkpoints. "
                    "Answer it on LangGraph first"
                )
            value = store_alone(fields["value"], draft)
            schema = None if schema is None else store_alone(schema, draft)
            question = StoredQuestion(
                fields["id"], f"{path}?#{number}", value, schema, draft.tick()
            )
            if number == len(answers) and not is_over:
                self._open[site.task].append(question)
                question = None
        if question and root is not self._visit:
            draft.log(self._visit.checkpoint, [Asked(site.task, [question])])
        draft.log(root.checkpoint, [Asked(root_task, [question])] if question else [])
        for number, answer in enumerate(answers):
            stored = store_alone(answer, draft)
            draft.log(root.checkpoint, [Answered(root_task, f"{path}?#{number}", stored)])
            draft.answered = root.checkpoint.tick if root.checkpoint.nesting is None else 0

    def _number(self, site: WriteSite, id: str, most: int) -> int | None:
        """Which of the task's own questions has this id. Unknown for an @task call."""
        node, task_id = self._step.roster.nodes[site.task], self._step.writes[site][0].task_id
        name = f"__error_handler__{node}" if site.place == HANDLER else node
        namespace = f"{self._visit.checkpoint.namespace}|{name}:{task_id}".removeprefix("|")
        return next((n for n in range(most + 1) if is_nth_question(id, namespace, n)), None)


def _interrupt(image: Image) -> dict[str, Image]:
    fields = control_fields(image, "Interrupt")
    if fields is None or "id" not in fields:
        raise NotImportable("it has an interrupt in an older format, without an id")
    return fields


def _failure(task: int, text: str) -> Failed:
    """LangGraph keeps only an exception's repr."""
    kind, message = found.groups() if (found := _REPR.fullmatch(text)) else ("Exception", text)
    if message[:1] in ("'", '"'):
        with suppress(ValueError, SyntaxError):
            message = str(ast.literal_eval(message))
    return Failed(task, 0, 0, 1, kind, message, text, "")


def _worse(first: Failed | None, second: Failed) -> Failed:
    """The siblings of a task that fails are cancelled, and that is stored as an error too."""
    return second if first is None or first.type == "CancelledError" else first
