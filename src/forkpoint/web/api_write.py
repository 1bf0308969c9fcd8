"""The API's POST requests. They need the application."""

from __future__ import annotations

import json
import re
from typing import Any

from fastapi import APIRouter, Depends, Response
from pydantic import BaseModel, ConfigDict, Field

from forkpoint.engine.calls.tape import CallMatch, CallMode
from forkpoint.errors import UnknownPlaceError, UnstorableValueError
from forkpoint.timeline import BranchSummary
from forkpoint.timeline.paths import parse_path
from forkpoint.timeline.replay.settings import AnswerMode, Turns
from forkpoint.web.context import Context
from forkpoint.web.schemas import BackgroundRun, Preflight, RequestError, document, refusals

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


class CheckoutRequest(_Request):
    pass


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
    pass


class ReplayRequest(_Policy, _Request):
    name: str = Field(description="The new branch. A repeated request is refused, not run twice.")


class ForkRequest(ReplayRequest):
    edits: dict[str, str] = Field({}, description="From each path to its new value, as JSON text.")
    run: bool = Field(True, description="False leaves the branch paused.")


class AnswerBody(BaseModel):
    question: str = Field(pattern="^[0-9a-f]{32}$", description="The question's whole id.")
    value: str = Field(description="As JSON text.")


class ResumeRequest(_Policy, _Request):
    answer: AnswerBody | None = None
    assume_stopped: bool = Field(False, description="Needed if the checkpoint has may_be_running.")


@router.post("/preflight", response_model=Preflight)
def preflight(site: Context, request: PreflightRequest) -> Response:
    """Get what to know before running from a place. It calls the function of --context."""
    thread_id, is_trial = site.reader.line_of(request.place)
    problem = site.reader.missing_context(request.place, _context(site, thread_id))
    problem = problem and problem.replace("context= (--context)", "forkpoint ui --context")
    return document(Preflight(problem, tuple(site.defaults.stubs), is_trial))


@router.post("/fork", status_code=202, response_model=BackgroundRun)
def fork(site: Context, request: ForkRequest) -> Response:
    """Start a branch with edited state, and run it in the background."""
    reader, place = site.reader, request.place
    edits = {_path(path): _parsed(text, "edits") for path, text in request.edits.items()}
    thread_id, _ = reader.line_of(place)
    chosen = _settings(site, request, thread_id, is_trial=True)
    try:
        run = site.runs.start(
            thread_id,
            request.name,
            lambda settings: reader.fork(
                place, request.name, set=edits, run=request.run, **chosen, **settings
            ),
            policy=request.chosen(),
        )
    except (ValueError, UnstorableValueError) as error:
        raise _refusal(error, request) from error
    return document(run, 202)


@router.post("/replay", status_code=202, response_model=BackgroundRun)
def replay(site: Context, request: ReplayRequest) -> Response:
    """Run again from a checkpoint, on a new branch, in the background."""
    return fork(site, ForkRequest(**dict(request)))


@router.post("/resume", status_code=202, response_model=BackgroundRun)
def resume(site: Context, request: ResumeRequest) -> Response:
    """Continue a paused, failed or stalled branch in the background, or answer its question."""
    reader, place, answer = site.reader, request.place, request.answer
    given = [] if answer is None else [_parsed(answer.value, "answer")]
    question, at = answer.question if answer else None, reader.snapshot(place)
    chosen = _settings(site, request, *reader.line_of(place))
    try:
        run = site.runs.start(
            at.thread_id,
            at.branch,
            lambda settings: reader.resume(
                place,
                *given,
                question=question,
                assume_stopped=request.assume_stopped,
                **chosen,
                **settings,
            ),
            is_answer=answer is not None,
            policy=request.chosen(),
        )
    except (ValueError, TypeError) as error:
        field = "answer" if answer and not _POLICY_ERROR.search(str(error)) else None
        raise RequestError(400, str(error), field) from error
    return document(run, 202)


@router.post("/checkout", response_model=list[BranchSummary])
def checkout(site: Context, request: CheckoutRequest) -> Response:
    """Make THREAD@BRANCH the thread's head. Nothing runs."""
    site.reader.checkout(request.place)
    return document(site.reader.statuses(request.place))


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
        return json.loads(text)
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
