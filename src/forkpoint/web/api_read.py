"""The API's GET requests."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from forkpoint.errors import UnknownThreadError
from forkpoint.storage.retention import FailureReason, ThreadStatus
from forkpoint.timeline import Blame, BranchSummary, to_json
from forkpoint.timeline.paths import parse_path
from forkpoint.timeline.places import within
from forkpoint.timeline.queries.search import Line, ThreadPage, Window
from forkpoint.timeline.results import Section
from forkpoint.timeline.word_diff import WordDiff, word_diff
from forkpoint.web import schemas as doc
from forkpoint.web.context import Context
from forkpoint.web.queue import Queued, QueuePage
from forkpoint.web.schemas import document, refusals
from forkpoint.web.values import tree

router = APIRouter(prefix="/api", responses=refusals())

PlaceText = Annotated[str, Query(description="THREAD or THREAD@REF: a branch, step, node or id.")]
Owner = Annotated[str, Query(description="The place's thread, if an id with @ could be mistaken.")]


async def _place(place: PlaceText, thread: Owner = "") -> str:
    return within(thread, place)


Place = Annotated[str, Depends(_place)]
ValuePath = Annotated[str, Query(description="Such as items[3].price. Empty for the whole.")]


@router.get("/threads", response_model=ThreadPage)
def threads(
    site: Context,
    search: Annotated[str, Query(description="Text in the id, the node or the error.")] = "",
    status: ThreadStatus | None = None,
    older_than: Annotated[int, Query(ge=0, le=10**10, description="In seconds.")] = 0,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    reason: Annotated[FailureReason | None, Query(description="Why a thread failed.")] = None,
    since: Annotated[
        datetime | timedelta | None, Query(description="An ISO time, or an age such as PT1H.")
    ] = None,
    where: Annotated[list[str] | None, Query(description="A run's metadata, as key=value.")] = None,
) -> Response:
    """List threads, most recently run first."""
    age = timedelta(seconds=older_than) if older_than else None
    labels = _labels(where or ())
    return document(site.reader.search(search, status, age, offset, limit, reason, since, labels))


def _labels(conditions: Iterable[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for condition in conditions:
        key, equals, value = map(str.strip, condition.partition("="))
        if not (key and equals):
            raise doc.RequestError(
                400, f"Metadata is a key and a value, as in user=u7, not {condition!r}.", "where"
            )
        if labels.setdefault(key, value) != value:
            raise doc.RequestError(400, f"{key} is named twice. Keep one of them.", "where")
    return labels


@router.get("/queue", response_model=list[Queued])
def queue(site: Context) -> Response:
    """List the workers' queued and running work. Empty without PostgreSQL and that extra."""
    return document(site.queue.unfinished())


@router.get("/runs", response_model=QueuePage)
def runs(
    site: Context,
    search: Annotated[str, Query(description="Text in the thread, graph, worker or error.")] = "",
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
) -> Response:
    """List the workers' runs: running, then waiting, then failed without a checkpoint."""
    return document(site.queue.page(search, offset, limit))


@router.get("/health", response_model=doc.Health)
async def health(site: Context) -> Response:
    """Say within two seconds whether the database answers."""
    return document(doc.Health(await site.probe.problem()))


@router.get("/thread", response_model=doc.ThreadState)
def thread_state(
    site: Context,
    id: str,
    since: Annotated[str, Query(description="The `version` of an earlier response.")] = "",
) -> Response:
    """Get a thread's branches, runs and version, or learn that it is pruned, new or gone."""
    # First, so that the branches are no older than the end of a run that is reported.
    ours, queued = tuple(map(replace, site.actions.of(id))), site.queue.page(thread_id=id)
    try:
        return document(doc.ThreadState(ours, queued, *site.reader.standing(id, since)))
    except UnknownThreadError as error:
        return document(doc.ThreadState(ours, queued, missing=str(error)))


@router.get("/held-writes", response_model=list[doc.HeldWrite])
def held_writes(site: Context, place: Place) -> Response:
    """List the writes that THREAD@BRANCH has kept from the long-term store."""
    return document(site.reader.held(place))


@router.get("/pulse", response_model=doc.Pulse)
def pulse(site: Context, thread: str) -> Response:
    """Get a thread's branches with their status, and the runs that this server started on it."""
    return document(doc.Pulse(site.reader.statuses(thread), site.actions.of(thread)))


@router.get("/branch", response_model=BranchSummary)
def branch(site: Context, place: Place) -> Response:
    """Get THREAD@BRANCH with the source of each of its calls, and the answers that it reused."""
    return document(to_json(site.reader.branch(place)))


@router.get("/checkpoint", response_model=doc.Snapshot)
def checkpoint(site: Context, place: Place) -> Response:
    """Get a checkpoint's state, changes, tasks and questions. Large values are folded."""
    return document(site.reader.snapshot(place))


@router.get("/log", response_model=Window)
def log(site: Context, place: Place) -> Response:
    """Get the page of the checkpoint tree around a place."""
    return document(site.reader.window(place))


@router.get("/line", response_model=Line)
def line(site: Context, place: Place) -> Response:
    """List every step of the line of history through a place."""
    return document(site.reader.line(place))


@router.get("/value", response_model=doc.Value)
def value(
    site: Context,
    place: Place,
    path: ValuePath = "",
    section: Section = "state",
    offset: Annotated[int, Query(description="A negative one counts from the end.")] = 0,
) -> Response:
    """Get one page of a value: 100 children or 20,000 characters."""
    return document(tree(*site.reader.stored(place, section, path), offset))


@router.get("/words", response_model=WordDiff)
def words(
    site: Context,
    a: PlaceText,
    b: PlaceText,
    a_path: ValuePath,
    b_path: ValuePath,
    a_section: Section = "state",
    b_section: Section = "state",
    a_offset: Annotated[int, Query(ge=0, description="From an earlier answer's `rest`.")] = 0,
    b_offset: Annotated[int, Query(ge=0)] = 0,
    thread: Owner = "",
) -> Response:
    """Compare two stored texts word by word, and get the first changes."""
    texts = []
    for place, section, path, at in (
        (a, a_section, a_path, a_offset),
        (b, b_section, b_path, b_offset),
    ):
        texts.append(text := site.reader.stored(within(thread, place), section, path)[0])
        if type(text) is not str:
            raise doc.RequestError(400, f"{path} at {place} is not a text. Use /api/compare.")
        if at > len(text):
            raise doc.RequestError(400, f"{path} at {place} has only {len(text):,} characters.")
    return document(word_diff(texts[0], texts[1], (a_offset, b_offset)))


@router.get("/editable", response_model=doc.EditableMessage | doc.Editable)
def editable(site: Context, place: Place, path: ValuePath) -> Response:
    """Get a value of the state as JSON text, to edit for a fork."""
    return document(site.reader.editable(place, path))


@router.get("/blame", response_model=Blame)
def blame(site: Context, place: Place, path: ValuePath) -> Response:
    """Find who last changed a value of the state. The answer is the `subject`."""
    return document(site.reader.blame(place, parse_path(path), offset=-1, limit=1))


@router.get("/compare", response_model=doc.Comparison)
def compare(site: Context, a: PlaceText, b: PlaceText, thread: Owner = "") -> Response:
    """Compare two checkpoints, of one thread or of two."""
    return document(site.reader.compare(within(thread, a), within(thread, b)))


@router.get(
    "/export",
    response_class=Response,
    responses={200: {"content": {"application/octet-stream": {}}}},
)
def export(
    site: Context,
    thread: str,
    redact: Annotated[list[str] | None, Query(description="State keys to leave out.")] = None,
    encrypt: Annotated[bool, Query(description="With the database's key.")] = False,
) -> Response:
    """Download a thread with all its branches, as a file that `forkpoint import` reads."""
    with TemporaryDirectory(prefix="forkpoint-") as folder:
        file = os.path.join(folder, "thread")
        bundle = site.reader.export(thread, file, redact or (), encrypt=encrypt)
        data = Path(bundle.file).read_bytes()
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", bundle.thread_id)[:100]
    disposition = {"content-disposition": f'attachment; filename="{name}.forkpoint"'}
    return Response(data, media_type="application/octet-stream", headers=disposition)
