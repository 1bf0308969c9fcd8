"""One checkpoint: its state, its tasks, its questions and its error."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from forkpoint.cli import error_text, terminal, text
from forkpoint.cli.terminal import indented, line
from forkpoint.cli.value_text import Printer
from forkpoint.storage.retention import NO_OWNER
from forkpoint.timeline import (
    CheckpointView,
    DeltaWrite,
    Question,
    RecordedCall,
    StoreAccess,
    Task,
    to_json,
)
from forkpoint.timeline.queries.delta_writes import why_absent, writer

_SOURCES = {"update": "an edit", "fork": "a fork", "input": "new input"}


def checkpoint(
    view: CheckpointView, writes: Sequence[DeltaWrite], printer: Printer, width: int
) -> RenderableType:
    parts: list[RenderableType] = [*_heading(view)]

    def section(title: str, *content: RenderableType) -> None:
        if content:
            parts.extend(["", line((title, "bold underline")), indented(Group(*content))])

    section("State", printer.state(view.state, width - 2))
    if view.delta_keys:
        why = line((why_absent(view.delta_keys), "dim"))
        section("Writes", why, *delta_writes(writes, printer, width - 2))
    section("Next", *_tasks(view, printer, width - 2))
    section("Recorded calls", *_calls(view, printer, width - 2))
    section("Store", *store_accesses(view.store, printer, width - 2))
    section("Open questions", *(question(q, printer, width - 2) for q in view.questions))
    section("Answered questions", *(question(q, printer, width - 2) for q in view.answered))
    errors = [task.error for task in view.tasks if task.error]
    if view.error and view.error not in errors:
        errors.insert(0, view.error)
    first, _, last = printer.ends(errors)
    for error in (*first, *last):
        kind = "Interrupted" if text.is_stop(error.type) else "Error"
        title = "Handled error" if error.handled else kind
        section(f"{title} in {error.node or 'the step'}", error_text.render(error, printer.full))
    return Group(*parts)


def delta_writes(
    writes: Sequence[DeltaWrite], printer: Printer, width: int
) -> Iterator[RenderableType]:
    first, omitted, last = printer.ends(writes)
    for write in (*first, *[None] * bool(omitted), *last):
        if write is None:
            yield line((f"... {omitted:,} more", "dim"))
        else:
            by = writer(write.node, write.is_whole)
            yield line((write.key, "cyan"), (f"  step {write.step}, {by}", "dim"))
            yield indented(printer.value(write.value, width - 2))


def store_accesses(
    accesses: Sequence[StoreAccess], printer: Printer, width: int
) -> Iterator[RenderableType]:
    first, omitted, last = printer.ends(accesses)
    for access in (*first, *[None] * bool(omitted), *last):
        if access is None:
            yield line((f"... {omitted:,} more", "dim"))
            continue
        asked = [(name, access.request.get(name)) for name in ("query", "filter")]
        facts = [f"in {access.node}", *(f"{name} {given!r}" for name, given in asked if given)]
        marks = {"held": access.held, "reused": access.reused, "not stored": not access.is_whole}
        facts += [mark for mark, applies in marks.items() if applies]
        facts += ["nothing found"] * (access.result == [])
        name = " ".join(filter(None, [".".join(access.namespace), access.key]))
        yield line(f"{access.operation} ", (name, "cyan"), (f"  {', '.join(facts)}", "dim"))
        if access.value is not None:
            yield indented(printer.value(access.value, width - 2))
        elif access.operation == "get" and access.result:
            yield indented(printer.value(access.result[0]["value"], width - 2))
        elif access.operation == "search" and access.result:
            items = {f"{'.'.join(i['namespace'])} {i['key']}": i["value"] for i in access.result}
            yield indented(printer.state(items, width - 2))
        elif access.result:
            yield indented(printer.value([*map(".".join, access.result)], width - 2))


def question(asked: Question, printer: Printer, width: int) -> RenderableType:
    rows = terminal.table("", "")
    rows.add_row(line(("question", "dim")), line((asked.id, "yellow"), " from ", asked.node))
    rows.add_row(line(("asks", "dim")), printer.value(asked.value, width - 10))
    if asked.schema:
        rows.add_row(line(("schema", "dim")), line(json.dumps(to_json(asked.schema))))
    if not asked.open:
        rows.add_row(line(("answer", "dim")), printer.value(asked.answer, width - 10))
    return rows


def _heading(view: CheckpointView) -> Iterator[Text]:
    facts = [f"step {view.step}"]
    if view.source in _SOURCES:
        facts.append(_SOURCES[view.source] + (f" as {view.author}" if view.author else ""))
    if view.branch:
        facts.append(f"head of {view.branch}" if view.is_head else f"on {view.branch}")
    when = f"{view.time.astimezone():%Y-%m-%d %H:%M:%S}"
    yield line((view.place, "bold yellow"), "  ", ", ".join(facts), (f"  {when}", "dim"))
    if view.may_be_running:
        yield line((f"It may be running right now. {NO_OWNER}", "magenta"))
    if view.enclosing:
        path = "/".join(part.partition(":")[0] for part in view.namespace.split("|"))
        yield line((f"In the subgraph {path}, called from {view.enclosing[-1]}", "dim"))


def _tasks(view: CheckpointView, printer: Printer, width: int) -> Iterator[RenderableType]:
    if not view.tasks:
        yield line(("nothing: the run ends here", "dim"))
    first, omitted, last = printer.ends(view.tasks)
    for task in first:
        yield from _task(task, printer, width)
    if omitted:
        yield line((f"... {omitted:,} more", "dim"))
    for task in last:
        yield from _task(task, printer, width)


def _task(task: Task, printer: Printer, width: int) -> Iterator[RenderableType]:
    facts: list[str] = [task.status, *(["cached"] if task.cached else [])]
    if task.seconds is not None:
        facts.append(text.duration(task.seconds))
    if task.attempts > 1:
        facts.append(text.count(task.attempts, "attempt"))
    if task.tokens:
        facts.append(text.count(task.tokens, "token"))
    yield line(
        terminal.mark(task.status), " ", (task.node, "bold"), (f"  {', '.join(facts)}", "dim")
    )
    rows = terminal.table("", "")
    if task.sent or task.argument is not None:
        rows.add_row(line(("given", "dim")), printer.value(task.argument, width - 10))
    if task.result and task.result != task.argument:
        rows.add_row(line(("wrote", "dim")), printer.state(task.result, width - 10))
    for call in task.subgraphs:
        if call.place:
            stands = f"before {text.names(call.next)}" if call.next else "finished"
            inside = line((call.place, "yellow"), f"  step {call.step}, {stands}")
            rows.add_row(line(("inside", "dim")), inside)
    if rows.row_count:
        yield indented(rows)


def _calls(view: CheckpointView, printer: Printer, width: int) -> Iterator[RenderableType]:
    first, omitted, last = printer.ends(range(len(view.calls)))
    for index in (*first, *last):
        if omitted and index == last[0]:
            yield line((f"... {omitted:,} more", "dim"))
        call = view.calls[index]
        yield line((f"[{index}] ", "dim")) + _call(call)
        if call.request:
            yield indented(_request(call.request, printer, width - 12))


def _call(call: RecordedCall) -> Text:
    facts = [f"{call.kind} in {call.node}"]
    if call.tokens:
        facts.append(text.count(call.tokens, "token"))
    if call.reused or call.stubbed:
        facts.append("stubbed" if call.stubbed else "reused")
    elif call.cached:
        facts.append("cached")
    elif call.seconds is not None:
        facts.append(text.duration(call.seconds))
    if not call.has_result:
        facts.append("no result")
    return line(call.name, (f"  {', '.join(facts)}", "dim"))


def _request(request: Mapping[str, Any], printer: Printer, width: int) -> RenderableType:
    parts = {name: part for name, part in request.items() if name != "settings"}
    if isinstance(settings := request.get("settings"), dict):
        parts["tools"] = settings.get("tools")
        parts["settings"] = {k: v for k, v in settings.items() if k != "tools" and v is not None}
    rows = terminal.table("", "")
    for name, part in parts.items():
        if name == "tools" and (names := _tool_names(part)) and not printer.full:
            printer.folded = True
            rows.add_row(line((name, "dim")), line(text.names(names, 40)))
        elif part:
            rows.add_row(line((name, "dim")), printer.value(part, width))
    return rows


def _tool_names(tools: Any) -> list[str]:
    """Empty unless each tool has a schema in a provider's usual form."""
    try:
        return [str(tool.get("function", tool).get("name") or tool["type"]) for tool in tools]
    except (AttributeError, KeyError, TypeError):
        return []
