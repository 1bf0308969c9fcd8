"""Recording model, tool and @task calls, and answering them as a replay's tape decides."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar, Token
from typing import Any, NamedTuple, Protocol, cast

from forkpoint.active_task import active_task, started_task
from forkpoint.codec import Classes, Image, equal, freeze, thaw
from forkpoint.engine.calls.call_key import call_key, inputs_digest, request_key
from forkpoint.engine.calls.tape import CallKind, CallReport, StubbedCallReport, Tape, Wanted
from forkpoint.engine.langgraph_values import needs_langgraph
from forkpoint.errors import GraphBubbleUp, UnstorableValueError
from forkpoint.storage.fork_writer import now
from forkpoint.storage.records import Stored
from forkpoint.storage.revisions import Chain, Known, Staging, store_alone
from forkpoint.storage.task_log import Accessed, Called, Suspended

MESSAGES = "messages"
"""The part of a model's request that mostly repeats a list in the state."""
ARGUMENTS = "arguments"

_enclosing: ContextVar[Call | None] = ContextVar("forkpoint_call", default=None)
_NO_RESULT: Any = object()


class CallInputs(NamedTuple):
    """Two calls are the same if these are."""

    request: Mapping[str, Any]
    """Stored part by part, and shown. It holds no credentials."""
    rest: Any = None
    """Only its digest is stored."""


class RequestStaging(Staging, Protocol):
    def store_repeated(self, name: str, image: Image, across_runs: bool) -> Stored: ...


class FrozenCall(NamedTuple):
    called: Called
    image: Image
    stored: Stored | None
    """Where the result already is, if it came from this thread's recording."""
    node: str
    request: Mapping[str, Image]

    def event(
        self, staging: RequestStaging, known: Iterable[Known], state: Mapping[str, Chain]
    ) -> Called:
        """The result shares its bytes with `known`, and the request with the state."""
        request = {part: self._store(part, staging, state) for part in self.request}
        called = self.called._replace(request=request or None)
        if self.image is _NO_RESULT:
            return called
        return called._replace(value=self.stored or store_alone(self.image, staging, known))

    def _store(self, part: str, staging: RequestStaging, state: Mapping[str, Chain]) -> Stored:
        image = self.request[part]
        for chain in state.values() if part == MESSAGES and image else ():
            held = chain.image if type(chain.image) is list else []
            is_alike = any(equal(item, image[0]) for item in held[:2]) or any(
                equal(item, image[-1]) for item in held[-4:]
            )
            if is_alike and (stored := chain.add_variant(image, staging)):
                return stored
        name = f"{self.node} {self.called.name} {part}"
        return staging.store_repeated(name, image, across_runs=part not in (MESSAGES, ARGUMENTS))


class FrozenAccess(NamedTuple):
    accessed: Accessed
    image: Image
    node: str

    def event(
        self, staging: RequestStaging, known: Iterable[Known], state: Mapping[str, Chain]
    ) -> Accessed:
        """Store only the change since the node's last such access, which is usually alike."""
        name = f"{self.node} store {self.accessed.operation}"
        return self.accessed._replace(value=staging.store_repeated(name, self.image, False))


class FrozenPause(NamedTuple):
    suspended: Suspended

    def event(self, *_: object) -> Suspended:
        return self.suspended


FrozenEntry = FrozenCall | FrozenAccess | FrozenPause
TaskLog = Callable[[FrozenEntry], None]


class CallSite(NamedTuple):
    """The task that makes a call, as recording needs to know it on either engine."""

    run: object
    tape: Tape | None
    classes: Classes
    node: str
    task: int
    path: str
    step: int
    log: TaskLog | None
    """Keeps a finished call with the task. None if this run records no calls."""
    at_end: Callable[[Callable[[], None]], None]
    """Takes a function to call when the task's code has returned."""
    log_task: int = 0
    """The task whose log takes it: a subgraph that stores nothing uses its caller's."""
    execution: int = 0
    context: bytes = b""
    """The digest of the run's context."""
    outer: CallSite | None = None
    """The task of another run that started this one. A replay of that judges these calls too."""
    log_always: TaskLog | None = None
    """As `log`, even if the run records no calls. A write that a trial holds must not be lost."""
    freeze_messages: Callable[[Any, str], Image] = freeze
    """Freezes a call's messages, and may reuse the images that the state has of them."""

    def chain(self) -> Iterator[CallSite]:
        yield self
        if self.outer:
            yield from self.outer.chain()

    def log_access(self, accessed: Accessed, image: Image, call: Call | None = None) -> None:
        """Fill in the task and the calls around it. `call` is one that has not been entered."""
        calls, call = [], call or _enclosing.get()
        while call is not None:
            calls.append(call._started)
            call = call._outer
        for site in self.chain():
            must_keep = accessed.held is not None and site.tape
            if log := site.log or (site.log_always if must_keep else None):
                own = accessed._replace(
                    task=site.log_task, path=site.path, execution=site.execution, calls=calls
                )
                log(FrozenAccess(own, image, site.node))

    def unlogged(self) -> CallSite:
        return self._replace(log=None, outer=self.outer and self.outer.unlogged())


def current_site() -> CallSite | None:
    """The call site of either engine's innermost task, if its run records or replays calls."""
    task, attached = active_task.get(), started_task.get()
    if (attached := attached and attached.in_progress()) and attached.scope is task:
        task = attached
    return None if task is None else cast(CallSite | None, task.call_site())


def note_graph(has_own_thread: bool = False) -> None:
    """Tell the tools in progress that they run a graph, so that a replay enters them again.

    Not if the graph keeps a thread of its own, since the replay would then write to that thread.
    """
    call = _enclosing.get()
    while call is not None and call._what[0] == "tool" and call.stub is None:
        call._writes_a_thread |= has_own_thread
        call._reenters = not call._writes_a_thread
        call = call._outer


def in_live_call() -> bool:
    """Whether this code belongs to a call that a replay's policy lets run."""
    return (call := _enclosing.get()) is not None and call.is_live


@contextmanager
def running(call: Call | None) -> Iterator[None]:
    """For one chunk of a streamed call. Between chunks, the code that runs is the node's own."""
    token = _enclosing.set(call or _enclosing.get())
    try:
        yield
    finally:
        _enclosing.reset(token)


class Call:
    """One call in progress. As a context, it counts the calls inside it and notes its failure."""

    def __init__(
        self,
        site: CallSite,
        kind: CallKind,
        name: str,
        inputs: Callable[[], CallInputs],
        format_1_inputs: Callable[[], Any] | None,
    ) -> None:
        self._site, self._what = site, (kind, name)
        self._started, self._clock = now(), time.perf_counter()
        self._key: bytes | None = None
        self._request: Mapping[str, Image] = {}
        self._rest = b""
        with suppress(UnstorableValueError):  # It is not recorded.
            request, rest = inputs()
            self._request = {
                part: (site.freeze_messages if part == MESSAGES else freeze)(value, "the call")
                for part, value in request.items()
            }
            if kind != "model" or rest is not None:
                self._rest = inputs_digest((rest, b"" if kind == "model" else site.context))
            self._key = request_key(self._request, self._rest)

        def format_1_key() -> bytes | None:
            with suppress(UnstorableValueError):
                return call_key(format_1_inputs()) if format_1_inputs else None
            return None

        outer, runs = _enclosing.get(), [each.run for each in site.chain()]
        self._outer = outer if outer and outer._site.run in runs else None
        self._judge = judge = next((each for each in site.chain() if each.tape), site)
        tape = judge.tape
        self._writes_a_thread = self._has_ended = False
        self._token: Token[Call | None] | None = None
        self.stub = tape.stub(kind, name) if tape else None
        """The function to call in place of the real thing."""
        where = judge.node, judge.task, judge.path, judge.step
        wanted = Wanted(*where, kind, name, self._key, self._request, self._rest, format_1_key)
        found = tape.take(wanted) if tape and self.stub is None else None
        self._reenters: bool = bool(found and found.called.reenters)
        self._recorded = None if self._reenters else found
        is_offline = tape is not None and tape.policy.mode(kind, name) == "offline"
        self.is_live = not (found or self.stub or is_offline)
        self.tokens = self._recorded.called.tokens if self._recorded else 0
        if self._recorded and tape and tape.overlay:
            for n, write in enumerate(tape.overlay.repeat_writes(self._recorded.called.started)):
                accessed = write.accessed._replace(started=now() + n, reused=True)
                site.log_access(accessed, write.image, self)

    @classmethod
    def begin(
        cls,
        site: CallSite | None,
        kind: CallKind,
        name: str,
        inputs: Callable[[], CallInputs],
        format_1_inputs: Callable[[], Any] | None = None,
    ) -> Call | None:
        """`format_1_inputs` gives what the first release hashed, so that its recordings match."""
        return None if site is None else cls(site, kind, name, inputs, format_1_inputs)

    @property
    def is_reused(self) -> bool:
        return self._recorded is not None

    def recorded_value(self) -> Any:
        assert self._recorded is not None
        return thaw(self._recorded.image, self._site.classes, strict=True)

    def __enter__(self) -> Call:
        self._token = _enclosing.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._token is not None
        _enclosing.reset(self._token)
        is_pause = isinstance(error, GraphBubbleUp) or (error and needs_langgraph(error))
        if isinstance(error, Exception) and (self._reenters or not is_pause):
            self.fail()
        elif is_pause and self._key:
            for site in self._site.chain():
                if site.log:
                    site.log(FrozenPause(Suspended(site.log_task, site.path, self._key)))

    def fail(self) -> None:
        self.end(_NO_RESULT)

    def at_end_of_task(self, finish: Callable[[], None]) -> None:
        self._site.at_end(finish)

    def end(self, value: Any) -> None:
        """Keep the result with the task, to be logged when that ends. Only the first counts."""
        if self._has_ended:
            return
        self._has_ended = True
        try:
            image = value if value is _NO_RESULT else freeze(value, "the call's result")
        except UnstorableValueError:
            image = _NO_RESULT
        if (frozen := self.frozen(image)) and self._site.log:
            self._site.log(frozen)

    def frozen(self, image: Image) -> FrozenCall | None:
        """Count the call as ended. Return what to log, if it is to be logged."""
        judge, (kind, name) = self._judge, self._what
        if self._outer is not None:
            self._outer.tokens += self.tokens
        if judge.tape is not None and not self._reenters:
            tokens = self.tokens if self.is_reused or kind == "model" else 0
            report = StubbedCallReport if self.stub else CallReport
            judge.tape.reports.append(report(kind, name, judge.node, self.is_reused, tokens))
        own, *outer = self._site.chain()
        for site in outer:
            if site.log:
                site.log(self._frozen_for(site, image))
        return self._frozen_for(own, image) if own.log else None

    def _frozen_for(self, site: CallSite, image: Image) -> FrozenCall:
        kind, name = self._what
        around = self._outer._site.chain() if self._outer else ()
        called = Called(
            site.log_task,
            site.path,
            kind,
            name,
            self._key or b"",
            None,
            self.tokens,
            site.execution,
            nested=any(each.run is site.run for each in around),
            reused=self.is_reused,
            reenters=self._reenters,
            stubbed=self.stub is not None,
            rest=self._rest,
            started=self._started,
            duration=int((time.perf_counter() - self._clock) * 1e6),
        )
        is_stored = self._recorded and site.tape and site.tape.in_thread
        stored = self._recorded.called.value if self._recorded and is_stored else None
        image = _NO_RESULT if self._reenters else image
        return FrozenCall(called, image, stored, site.node, self._request)
