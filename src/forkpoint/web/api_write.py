"""The API's POST requests. They need the application."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Depends, Response
from pydantic import BaseModel, ConfigDict, Field

from forkpoint.engine.calls.tape import CallMatch, CallMode
from forkpoint.errors import UnknownPlaceError, UnstorableValueError
from forkpoint.timeline import BranchSummary, RunResult, RunSettings
from forkpoint.timeline.json_data import restored_message
from forkpoint.timeline.paths import parse_path
from forkpoint.timeline.places import within
from forkpoint.timeline.replay.settings import AnswerMode, Turns
from forkpoint.web.actions import PageAction, counted
from forkpoint.web.context import Context
from forkpoint.web.schemas import (
    BackgroundRun,
    Cancellation,
    Preflight,
    RequestError,
    document,
    refusals,
)

_POLICY_ERROR = re.compile(r"^ignore\b|named as live|is for a trial")


def _require_app(site: Context) -> None:
    if site.reader.app is None:
        raise RequestError(
            403, "This page is read-only. Start it with: forkpoint ui --app module:graph"
        )


router = APIRouter(
    prefix="/api", dependencies=[Depends(_require_app)], responses=refusals(403, 409, 413, 415)
)


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")

    place: str = Field(description="THREAD or THREAD@REF.")
    thread: str | None = Field(None, description="Its thread, if an id with @ could be mistaken.")

    @property
    def target(self) -> str:
        return within(self.thread, self.place)


class _ActionRequest(_Request):
    ticket: str | None = Field(
        None, max_length=100, description="A random name for /api/cancel. It acts only once."
    )
    version: str | None = Field(
        None, description="From /api/thread. Another thread of the same id is then refused."
    )


class CancelRequest(BaseModel):
    ticket: str = Field(max_length=100)


class CheckoutRequest(_ActionRequest):
    apply_writes: bool = Field(False, description="Make the writes of /api/held-writes.")


class _Policy(BaseModel):
    calls: CallMode = Field(
        "live", description="Whether unchanged calls get their recorded results, or all must."
    )
    models: CallMode | None = Field(None, description="For model calls, in place of `calls`.")
    tools: CallMode | None = Field(None, description="For tools and tasks, in place of `calls`.")
    answers: AnswerMode | None = Field(None, description="When a recorded answer is reused.")
    live: list[str] = Field([], description="The names of tools and tasks that really run.")
    ignore: list[str] = Field([], description="Regular expressions for text that may differ.")
    match: CallMatch | None = Field(None, description="How a call finds its recording.")
    turns: Turns | None = Field(None, description="Whether the later inputs are run too.")

    def chosen(self) -> dict[str, Any]:
        return self.model_dump(include={*_Policy.model_fields}, exclude_defaults=True)


class PreflightRequest(_Request):
    resumes: bool = Field(False, description="The run continues its branch, and starts no new one.")


class ReplayRequest(_Policy, _ActionRequest):
    name: str = Field(description="The new branch. A repeated request is refused, not run twice.")


class ForkRequest(ReplayRequest):
    edits: dict[str, str] = Field({}, description="From each path to its new value, as JSON text.")
    run: bool = Field(True, description="False leaves the branch paused.")


class AnswerBody(BaseModel):
    question: str = Field(pattern="^[0-9a-f]{32}$", description="The question's whole id.")
    value: str = Field(description="As JSON text.")


class ResumeRequest(_Policy, _ActionRequest):
    answer: AnswerBody | None = None
    assume_stopped: bool = Field(False, description="Needed if the checkpoint has may_be_running.")


@router.post("/preflight", response_model=Preflight)
def preflight(site: Context, request: PreflightRequest) -> Response:
    """Get what to know before running from a place. It calls the function of --context."""
    reader, place = site.reader, request.target
    thread_id, is_trial = reader.line_of(place)
    problem = reader.context_problem(place, _context(site, thread_id))
    ahead = reader.ahead(place, request.resumes)
    return document(Preflight(problem, tuple(site.defaults.stubs), is_trial, *ahead))


@router.post("/cancel", response_model=Cancellation)
async def cancel(site: Context, request: CancelRequest) -> Response:
    """Cancel the action with this ticket, unless it has started."""
    return document(Cancellation(site.actions.cancel(request.ticket)))


@router.post("/fork", status_code=202, response_model=BackgroundRun)
def fork(site: Context, request: ForkRequest) -> Response:
    """Start a branch with edited state, and run it in the background."""
    return _fork(site, request, "fork")


@router.post("/replay", status_code=202, response_model=BackgroundRun)
def replay(site: Context, request: ReplayRequest) -> Response:
    """Run again from a checkpoint, on a new branch, in the background."""
    return _fork(site, ForkRequest(**dict(request)), "replay")


def _fork(site: Context, request: ForkRequest, name: str) -> Response:
    reader, place = site.reader, request.target
    edits = {_path(path): _parsed(text, "edits") for path, text in request.edits.items()}
    chosen = _settings(site, request, reader.line_of(place)[0], is_trial=True)

    def work(settings: RunSettings) -> RunResult:
        return reader.fork(place, request.name, set=edits, run=request.run, **chosen, **settings)

    try:
        return document(_act(site, request, name, request.name, work), 202)
    except (ValueError, UnstorableValueError) as error:
        raise _refusal(error, request) from error


@router.post("/resume", status_code=202, response_model=BackgroundRun)
def resume(site: Context, request: ResumeRequest) -> Response:
    """Continue a paused, failed or stalled branch in the background, or answer its question."""
    reader, place, answer = site.reader, request.target, request.answer
    given = [] if answer is None else [_parsed(answer.value, "answer")]
    question, before = answer.question if answer else None, reader.progress(place)
    chosen = _settings(site, request, *reader.line_of(place))
    chosen |= {"question": question, "assume_stopped": request.assume_stopped}

    def check() -> None:
        now = reader.progress(place)
        if question is not None and question not in now[2]:
            raise RequestError(
                409, "This question is already answered, or no longer asked. Nothing has run."
            )
        if question is None and now != before:
            raise RequestError(409, "Another run has moved this branch meanwhile. Nothing has run.")

    def work(settings: RunSettings) -> RunResult:
        return reader.resume(place, *given, **chosen, **settings)

    name, branch = "answer" if answer else "resume", reader.snapshot(place).branch
    try:
        return document(_act(site, request, name, branch, work, check), 202)
    except (ValueError, TypeError) as error:
        field = "answer" if answer and not _POLICY_ERROR.search(str(error)) else None
        raise RequestError(400, str(error), field) from error


@router.post("/checkout", response_model=list[BranchSummary])
def checkout(site: Context, request: CheckoutRequest) -> Response:
    """Make THREAD@BRANCH the thread's head. No node runs."""
    reader, place = site.reader, request.target
    branch = reader.snapshot(place).branch

    def work(_: RunSettings) -> str:
        held = len(reader.held_writes(place))
        reader.checkout(place, apply_writes=request.apply_writes)
        fate = "Applied" if request.apply_writes else "Left out"
        writes = f" {fate}: {counted(held, 'write')} to the store." if held else ""
        return f"{branch} is now the head.{writes}"

    _act(site, request, "checkout", branch, work)
    return document(reader.statuses(place))


def _act(
    site: Context,
    request: _ActionRequest,
    name: str,
    branch: str,
    work: Callable[[RunSettings], RunResult | str],
    check: Callable[[], None] = lambda: None,
) -> BackgroundRun:
    """Start an action on the request's thread. See `PageAction` for `work` and `check`."""
    thread_id, _ = site.reader.line_of(request.target)

    def check_all() -> None:
        if site.reader.standing(thread_id, request.version)[2] in ("recreated", "replaced"):
            raise RequestError(409, "This is no longer the thread that was shown. Nothing has run.")
        check()

    policy = request.chosen() if isinstance(request, _Policy) else None
    action = PageAction(name, thread_id, branch, work, check_all, policy, name == "answer")
    return site.actions.start(action, request.ticket)


def _context(site: Context, thread_id: str) -> Any:
    try:
        return site.defaults.context(thread_id)
    except Exception as error:
        raise RequestError(400, f"The context could not be made: {error}") from error


def _settings(site: Context, request: _Policy, thread_id: str, is_trial: bool) -> dict[str, Any]:
    settings = request.chosen()
    if both := settings.pop("calls", None):
        settings = {"models": both, "tools": both} | settings
    if is_trial:  # The thread's real line must not take a stub's result for a real one.
        settings["stubs"] = site.defaults.stubs
    return settings | {"context": _context(site, thread_id)}


def _path(text: str) -> str:
    try:
        parse_path(text)
    except ValueError as error:
        raise RequestError(400, str(error), "path") from error
    return text


def _parsed(text: str, field: str) -> Any:
    try:
        return json.loads(text, object_hook=restored_message if field == "edits" else None)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        advice = ' Text needs double quotes: "like this".' if text.strip()[:1].isalpha() else ""
        if word := {"True": "true", "False": "false", "None": "null"}.get(text.strip()):
            advice = f" JSON spells it {word}."
        message = f"This is not JSON. Line {error.lineno}, column {error.colno}: {cause}.{advice}"
        raise RequestError(400, message, field) from error
    except (ValueError, RecursionError) as error:
        raise RequestError(400, f"This cannot be read as JSON: {error}.", field) from error


def _refusal(error: Exception, request: ForkRequest) -> RequestError:
    """The timeline's errors name their cause but no field, so tell which one they belong beside."""
    message = str(error)
    if f"named {request.name!r}" in message:
        return RequestError(400, message, "name")
    if isinstance(error, UnknownPlaceError):
        return RequestError(400, message, "path")
    if _POLICY_ERROR.search(message):
        return RequestError(400, message)
    is_edit = type(error) in (ValueError, UnstorableValueError) and request.edits
    return RequestError(400, message, "edits" if is_edit else None)
