"""Recording model, tool and @task calls, and answering them from a recording."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from forkpoint.codec import Image, freeze, thaw
from forkpoint.engine.calls.call_key import call_key
from forkpoint.errors import GraphBubbleUp, UnrecordedCallError, UnstorableValueError
from forkpoint.storage.records import Stored
from forkpoint.storage.revisions import Known, Staging, store_alone
from forkpoint.storage.task_log import Called

if TYPE_CHECKING:
    from forkpoint.engine.frame import Scope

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

    def take(self, scope: Scope, kind: CallKind, name: str, key: bytes | None) -> Recorded | None:
        node = scope.frame.position.tasks[scope.index].node
        with self._lock:
            same = self._left.get(key or b"", [])
            # Parallel tasks may make the same call in any order, and each keeps its own result.
            site = node, scope.index, scope.path
            own = (c for c in same if (c.node, c.called.task, c.called.path) == site)
            if found := next(own, None) or next(iter(same), None):
                same.pop(next(index for index, call in enumerate(same) if call is found))
                if found.called.value is not None:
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
        step = scope.frame.position.step + 1
        error = UnrecordedCallError(
            f"The {kind} call {name!r} in node {node!r}, at step {step}, cannot be "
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


class Call:
    """One call in progress. As a context, it counts the calls inside it and notes its failure."""

    def __init__(self, scope: Scope, kind: CallKind, name: str, key: bytes | None) -> None:
        self._scope = scope
        self._what = kind, name
        self._key = key
        outer = _enclosing.get()
        self._outer = outer if outer and outer._scope.frame.run is scope.frame.run else None
        self._token: Token[Call | None] | None = None
        tape = scope.frame.run.tape
        self._recorded = tape.take(scope, kind, name, key) if tape else None
        self.tokens = self._recorded.called.tokens if self._recorded else 0

    @classmethod
    def begin(
        cls, scope: Scope | None, kind: CallKind, name: str, inputs: Callable[[], Any]
    ) -> Call | None:
        """None if nothing is recorded or replayed here."""
        if scope is None or (scope.frame.run.tape is None and _logging_scope(scope) is None):
            return None
        try:
            key = call_key(inputs())
        except UnstorableValueError:
            key = None  # It runs live.
        return cls(scope, kind, name, key)

    @property
    def is_reused(self) -> bool:
        return self._recorded is not None

    def recorded_value(self) -> Any:
        assert self._recorded is not None
        return thaw(self._recorded.image, self._scope.frame.blueprint.classes, strict=True)

    def __enter__(self) -> Call:
        self._token = _enclosing.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._token is not None
        _enclosing.reset(self._token)
        if isinstance(error, Exception) and not isinstance(error, GraphBubbleUp):
            self.end(_NO_RESULT)

    def end(self, value: Any) -> None:
        """Keep the result with the task, to be logged when that ends."""
        try:
            image = value if value is _NO_RESULT else freeze(value, "the call's result")
        except UnstorableValueError:
            image = _NO_RESULT
        frozen, scope = self.frozen(image), _logging_scope(self._scope)
        if frozen and scope and (outcome := scope.frame.progress.outcomes.get(scope.index)):
            outcome.calls.append(frozen)

    def frozen(self, image: Image) -> FrozenCall | None:
        """Count the call as ended. Return what to log, if it is to be logged."""
        tape, here = self._scope.frame.run.tape, self._scope
        if self._outer is not None:
            self._outer.tokens += self.tokens
        if tape is not None:
            tokens = self.tokens if self.is_reused or self._what[0] == "model" else 0
            node = here.frame.position.tasks[here.index].node
            tape.reports.append(CallReport(*self._what, node, self.is_reused, tokens))
        scope = _logging_scope(here)
        if scope is None or self._key is None:
            return None
        outcome = scope.frame.progress.outcomes.get(scope.index)
        execution = outcome.started + outcome.attempts if outcome else 0
        nested = self._outer is not None
        called = Called(
            scope.index,
            here.path,
            *self._what,
            self._key,
            None,
            self.tokens,
            execution,
            nested,
            self.is_reused,
        )
        stored = self._recorded.called.value if self._recorded and tape and tape.in_thread else None
        return FrozenCall(called, image, stored)


def _logging_scope(scope: Scope) -> Scope | None:
    """The task whose log takes the call: a subgraph that stores nothing uses its caller's."""
    if not scope.frame.records_calls:
        return None
    if scope.frame.recorder is not None:
        return scope
    return scope.frame.caller and _logging_scope(scope.frame.caller)
