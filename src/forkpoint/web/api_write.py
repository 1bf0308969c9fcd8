"""The API's POST requests. They need the application."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import partial
from secrets import token_hex
from typing import Any

from fastapi import APIRouter, Depends, Response
from pydantic import BaseModel, ConfigDict, Field

from forkpoint.engine.calls.tape import CallMatch, CallMode
from forkpoint.errors import UnknownPlaceError, UnknownThreadError, UnstorableValueError
from forkpoint.timeline import BranchSummary, RunResult, RunSettings
from forkpoint.timeline.json_data import restored_message
from forkpoint.timeline.paths import parse_path
from forkpoint.timeline.places import within
from forkpoint.timeline.replay.branches import branch_to_delete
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


class DeleteBranchRequest(_ActionRequest):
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


class _RunRequest(_Policy, _ActionRequest):
    context: str | None = Field(None, description="As JSON text, in place of that of --context.")


class PreflightRequest(_Request):
    resumes: bool = Field(False, description="The run continues its branch, and starts no new one.")


class ReplayRequest(_RunRequest):
    name: str = Field(description="The new branch. A repeated request is refused, not run twice.")


class ForkRequest(ReplayRequest):
    edits: dict[str, str] = Field({}, description="From each path to its new value, as JSON text.")
    run: bool = Field(True, description="False leaves the branch paused.")
    why: str | None = Field(None, description="The ticket of a `why`, whose good values are set.")


class AnswerBody(BaseModel):
    question: str = Field(pattern="^[0-9a-f]{32}$", description="The question's whole id.")
    value: str = Field(description="As JSON text.")


class ResumeRequest(_RunRequest):
    answer: AnswerBody | None = None
    assume_stopped: bool = Field(False, description="Needed if the checkpoint has may_be_running.")


class SendRequest(_RunRequest):
    message: str | None = Field(None, description="A user's chat message.")
    key: str = Field("messages", description="The state key that the message is added to.")
    input: str | None = Field(None, description="Instead of a message: the input, as JSON text.")
    assume_stopped: bool = Field(False, description="As for /api/resume.")


class WhyRequest(_RunRequest):
    calls: CallMode = Field("offline", description="As for /api/replay, in each of the trials.")
    good: str | None = Field(None, description="A place where the same node succeeded.")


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
    if request.why is not None:
        edits = site.investigations.edits(request.why, reader.locate(place)) | edits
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


@router.post("/send", status_code=202, response_model=BackgroundRun)
def send(site: Context, request: SendRequest) -> Response:
    """Give THREAD or THREAD@BRANCH a chat message or another input, and run that turn."""
    reader, place = site.reader, request.target
    given, before = _input(site, request), reader.progress(place)
    chosen = _settings(site, request, *reader.line_of(place))

    def check() -> None:
        if reader.progress(place) != before:
            raise RequestError(409, "Another run has moved this branch meanwhile. Nothing is sent.")

    def work(settings: RunSettings) -> RunResult:
        return reader.send(place, given, request.assume_stopped, **chosen, **settings)

    if request.turns == "all":
        raise RequestError(400, "A new input has no later turns to go on through.", "turns")
    try:
        return document(
            _act(site, request, "send", reader.snapshot(place).branch, work, check), 202
        )
    except TypeError as error:
        raise RequestError(400, str(error)) from error


def _input(site: Context, request: SendRequest) -> Any:
    if (request.message is None) == (request.input is None):
        raise RequestError(400, "Give either a message or an input.")
    if request.message is not None:
        if not request.message.strip():
            raise RequestError(400, "The message is empty.", "message")
        return site.reader.chat_input(request.target, request.key, request.message)
    given = _parsed(request.input or "", "input")
    if given is None:
        raise RequestError(400, "null is no input. To go on without one, resume.", "input")
    found = site.reader.locate(request.target)
    keys = found.reader.shape(found.point.checkpoint)["keys"]
    # Either engine would drop a misspelt key, and run the turn without it.
    if not isinstance(keys, str) and (type(given) is not dict or given.keys() - {*keys}):
        names = ", ".join(keys)
        raise RequestError(
            400, f"The input is an object with some of these keys: {names}.", "input"
        )
    return given


@router.post("/delete-branch", response_model=BackgroundRun)
def delete_branch(site: Context, request: DeleteBranchRequest) -> Response:
    """Delete THREAD@BRANCH, with the checkpoints that no other branch descends from."""
    reader, place = site.reader, request.target
    found, before = reader.locate(place), reader.progress(place)
    branch = branch_to_delete(found.reader.root, found.thread_id, place)

    def check() -> None:
        if reader.progress(place) != before:
            raise RequestError(409, "A run has moved this branch meanwhile. Nothing is deleted.")

    def work(_: RunSettings) -> str:
        removed = reader.delete_branch(place).checkpoints
        return f"Deleted {branch}, with {counted(removed, 'checkpoint')}."

    return document(_act(site, request, "delete-branch", branch, work, check))


@router.post("/why", status_code=202, response_model=BackgroundRun)
def why(site: Context, request: WhyRequest) -> Response:
    """Search for the values that a failed step depends on, by trials on a copy in memory."""
    reader, place = site.reader, request.target
    found, ticket = reader.locate(place), request.ticket or token_hex(16)
    chosen = _settings(site, request, found.thread_id, is_trial=True)
    if chosen.pop("turns", None) == "all":
        raise RequestError(400, "Each trial runs one step, and no later turn.", "turns")
    good = within(found.thread_id, request.good.strip()) if request.good else None
    try:
        reader.locate(good or place)
    except (UnknownPlaceError, UnknownThreadError) as error:
        raise RequestError(400, str(error), "good") from error
    explain = partial(reader.why, place, good=good, **chosen)
    work = partial(site.investigations.run, explain, found, ticket)
    request = request.model_copy(update={"ticket": ticket})
    return document(_act(site, request, "why", reader.snapshot(place).branch, work), 202)


@router.post("/stop-why", response_model=Cancellation)
async def stop_why(site: Context, request: CancelRequest) -> Response:
    """Stop the `why` with this ticket before its next trial."""
    return document(Cancellation(site.investigations.stop(request.ticket)))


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
        _check_apart(name, site.actions.in_progress())
        check()

    # The page goes on with a branch's last policy, and that of `why` was for a copy.
    policy = request.chosen() if isinstance(request, _Policy) and name != "why" else None
    action = PageAction(name, thread_id, branch, work, check_all, policy, name == "answer")
    return site.actions.start(action, request.ticket)


def _check_apart(name: str, in_progress: list[str]) -> None:
    """A `why` stops the connections of every thread that starts meanwhile, so it runs alone."""
    if name == "why" and len(in_progress) > 1:
        raise RequestError(409, "This server is running something else. Ask when that has ended.")
    if name != "why" and "why" in in_progress:
        raise RequestError(
            409, "This server is finding out why a step failed. Stop that, or wait for its end."
        )


def _context(site: Context, thread_id: str) -> Any:
    try:
        return site.defaults.context(thread_id)
    except Exception as error:
        raise RequestError(400, f"The context could not be made: {error}") from error


def _settings(
    site: Context, request: _RunRequest, thread_id: str, is_trial: bool
) -> dict[str, Any]:
    settings = request.chosen()
    if both := settings.pop("calls", None):
        settings = {"models": both, "tools": both} | settings
    if is_trial:  # The thread's real line must not take a stub's result for a real one.
        settings["stubs"] = site.defaults.stubs
    if request.context is not None:
        return settings | {"context": _parsed(request.context, "context")}
    return settings | {"context": _context(site, thread_id)}


def _path(text: str) -> str:
    try:
        parse_path(text)
    except ValueError as error:
        raise RequestError(400, str(error), "path") from error
    return text


def _parsed(text: str, field: str) -> Any:
    try:
        return json.loads(
            text, object_hook=restored_message if field in ("edits", "input") else None
        )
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
