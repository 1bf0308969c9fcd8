"""Recording model, tool and @task calls, and answering them from a recording."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar, Token
from typing import Any, Literal, NamedTuple, cast

from forkpoint.active_task import active_task
from forkpoint.codec import Classes, Image, freeze, thaw
from forkpoint.engine.calls.call_key import call_key
from forkpoint.engine.langgraph_values import needs_langgraph
from forkpoint.errors import GraphBubbleUp, UnrecordedCallError, UnstorableValueError
from forkpoint.storage.records import Stored
from forkpoint.storage.revisions import Known, Staging, store_alone
from forkpoint.storage.task_log import Called

CallKind = Literal["model", "tool", "task"]

_enclosing: ContextVar[Call | None] = ContextVar("forkpoint_call", default=None)
_NO_RESULT: Any = object()


class Recorded(NamedTuple):
    node: str
    called: Called
    image: Image


class CallReport(NamedTuple):
    """One call of a recorded replay."""

    kind: CallKind
    name: str
    node: str
    reused: bool
    tokens: int


class Tape:
    """The calls that an earlier run made. Each is handed out once, in the order it was made."""

    def __init__(
        self, calls: Iterable[Recorded], offline: Collection[str] = (), in_thread: bool = True
    ) -> None:
        """Calls of the `offline` kinds must not go live. `in_thread` if they are stored here."""
        self._left: dict[bytes, list[Recorded]] = {}
        for call in calls:
            self._left.setdefault(call.called.key, []).append(call)
        self._offline = offline
        self._lock = threading.Lock()
        self.in_thread = in_thread
        self.reports: list[CallReport] = []
        self.miss: UnrecordedCallError | None = None
        """Kept because a node may catch the error."""

    def take(self, site: CallSite, kind: CallKind, name: str, key: bytes | None) -> Recorded | None:
        node = site.node
        with self._lock:
            same = self._left.get(key or b"", [])
            # Parallel tasks may make the same call in any order, and each keeps its own result.
            here = node, site.task, site.path
            own = (c for c in same if (c.node, c.called.task, c.called.path) == here)
            if found := next(own, None) or next(iter(same), None):
                same.pop(next(index for index, call in enumerate(same) if call is found))
                if found.called.value is not None or found.called.reenters:
                    return found
        if kind not in self._offline:
            return None
        others = [c for calls in self._left.values() for c in calls if c.node == node]
        changed = any(call.called[2:4] == (kind, name) for call in others)
        if key is None:
            cause = "its inputs cannot be hashed"
        elif found:
            cause = "it has no stored result, because it failed or could not be stored"
        elif changed:
            cause = f"its inputs or its {'settings' if kind == 'model' else 'code'} changed"
        else:
            cause = "the original run did not make it"
        error = UnrecordedCallError(
            f"The {kind} call {name!r} in node {node!r}, at step {site.step}, cannot be "
            f"replayed offline: {cause}. Use a recorded replay, which lets such calls go live."
        )
        error.is_past_recording = key is not None and not found and not changed
        self.miss = self.miss or error
        raise error


class FrozenCall(NamedTuple):
    called: Called
    image: Image
    stored: Stored | None
    """Where the result already is, if it came from this thread's recording."""

    def event(self, staging: Staging, known: Iterable[Known] = ()) -> Called:
        if self.image is _NO_RESULT:
            return self.called
        return self.called._replace(value=self.stored or store_alone(self.image, staging, known))


class CallSite(NamedTuple):
    """The task that makes a call, as recording needs to know it on either engine."""

    run: object
    tape: Tape | None
    classes: Classes
    node: str
    task: int
    path: str
    step: int
    log: Callable[[FrozenCall], None] | None
    """Keeps a finished call with the task. None if this run records no calls."""
    log_task: int = 0
    """The task whose log takes it: a subgraph that stores nothing uses its caller's."""
    execution: int = 0
    graph: str = ""
    """Differs for a call that is made in a subgraph of this task."""


def current_site() -> CallSite | None:
    """None unless a run that records or replays calls is executing this code."""
    return None if (task := active_task.get()) is None else cast(CallSite | None, task.call_site())


class Call:
    """One call in progress. As a context, it counts the calls inside it and notes its failure."""

    def __init__(self, site: CallSite, kind: CallKind, name: str, key: bytes | None) -> None:
        self._site = site
        self._what = kind, name
        self._key = key
        outer = _enclosing.get()
        self._outer = outer if outer and outer._site.run is site.run else None
        self._token: Token[Call | None] | None = None
        self._recorded = site.tape.take(site, kind, name, key) if site.tape else None
        self._reenters = bool(self._recorded and self._recorded.called.reenters)
        if self._reenters:
            self._recorded = None
        if (outer := self._outer) and outer._what[0] == "tool" and site.graph != outer._site.graph:
            outer._reenters = True
        self.tokens = self._recorded.called.tokens if self._recorded else 0

    @classmethod
    def begin(
        cls, site: CallSite | None, kind: CallKind, name: str, inputs: Callable[[], Any]
    ) -> Call | None:
        if site is None:
            return None
        try:
            key = call_key(inputs())
        except UnstorableValueError:
            key = None  # It runs live.
        return cls(site, kind, name, key)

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
            self.end(_NO_RESULT)

    def end(self, value: Any) -> None:
        """Keep the result with the task, to be logged when that ends."""
        try:
            image = value if value is _NO_RESULT else freeze(value, "the call's result")
        except UnstorableValueError:
            image = _NO_RESULT
        if (frozen := self.frozen(image)) and self._site.log:
            self._site.log(frozen)

    def frozen(self, image: Image) -> FrozenCall | None:
        """Count the call as ended. Return what to log, if it is to be logged."""
        site, (kind, name) = self._site, self._what
        if self._outer is not None:
            self._outer.tokens += self.tokens
        if site.tape is not None and not self._reenters:
            tokens = self.tokens if self.is_reused or kind == "model" else 0
            site.tape.reports.append(CallReport(kind, name, site.node, self.is_reused, tokens))
        if site.log is None or self._key is None:
            return None
        called = Called(
            site.log_task, site.path, kind, name, self._key, None, self.tokens, site.execution
        )
        called = called._replace(
            nested=self._outer is not None, reused=self.is_reused, reenters=self._reenters
        )
        image = _NO_RESULT if self._reenters else image
        is_stored = self._recorded and site.tape and site.tape.in_thread
        return FrozenCall(
            called, image, self._recorded.called.value if self._recorded and is_stored else None
        )
