"""The policy of a replay: for each call, the recording, a stub, the real thing or an error."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn, get_args

from forkpoint.codec import Image
from forkpoint.engine.calls.call_key import request_key
from forkpoint.engine.calls.request_diff import differences
from forkpoint.errors import UnrecordedCallError
from forkpoint.storage.task_log import Called

CallKind = Literal["model", "tool", "task"]
CallMode = Literal["live", "recorded", "offline"]
CallMatch = Literal["inputs", "position"]

_OVERLOOK = (
    "To overlook text that changes by itself, such as the time, give ignore=[regex] (--ignore) "
    'or match="position" (--match position).'
)
_CANDIDATES, _DIFFERENCES_SHOWN = 16, 5


@dataclass(frozen=True)
class CallPolicy:
    """`ReplaySettings` explains the fields."""

    models: CallMode = "live"
    tools: CallMode = "live"
    stubs: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    live: Collection[str] = ()
    ignore: Sequence[str | re.Pattern[str]] = ()
    match: CallMatch = "inputs"

    def __post_init__(self) -> None:
        for name, kind in (("models", CallMode), ("tools", CallMode), ("match", CallMatch)):
            if (given := getattr(self, name)) not in get_args(kind):
                raise ValueError(f"{name} is one of {', '.join(get_args(kind))}, not {given!r}.")
        for name in ("live", "ignore"):  # A lone string would pass for a list of its letters.
            given = getattr(self, name)
            object.__setattr__(
                self, name, [given] if isinstance(given, str | re.Pattern) else given
            )
        for name, stub in self.stubs.items():
            if not callable(stub):
                raise TypeError(
                    f"The stub for {name!r} is a {type(stub).__name__}, not a function."
                )
            if name in self.live:
                raise ValueError(f"{name!r} has a stub and is also named as live. Choose one.")
        for pattern in self.ignore:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"ignore={pattern!r} is no regular expression: {error}.") from None

    def mode(self, kind: CallKind, name: str) -> CallMode:
        return "live" if name in self.live else self.models if kind == "model" else self.tools


class Recorded(NamedTuple):
    node: str
    called: Called
    image: Image
    request: Callable[[], Mapping[str, Image] | None]
    """Reads what it was asked, if that was stored."""


class Wanted(NamedTuple):
    """A call that is about to be made."""

    node: str
    task: int
    path: str
    step: int
    kind: CallKind
    name: str
    key: bytes | None
    """None if its inputs cannot be hashed."""
    request: Mapping[str, Image]
    rest: bytes
    format_1_key: Callable[[], bytes | None]


class CallReport(NamedTuple):
    """One call of a run in the debugger.

    Attributes:
        kind: "model", "tool" or "task".
        name: The name of the model's class, the tool or the task.
        node: The node that made the call.
        reused: Whether its result came from the recording.
        tokens: The model tokens that it used or, if it was reused, saved.
    """

    kind: CallKind
    name: str
    node: str
    reused: bool
    tokens: int

    @property
    def stubbed(self) -> bool:
        """Whether a stub stood in for it. It is no field, since programs unpack this tuple."""
        return isinstance(self, StubbedCallReport)

    @property
    def source(self) -> Literal["live", "recorded", "stub"]:
        """Where its result came from."""
        return "stub" if self.stubbed else "recorded" if self.reused else "live"


class StubbedCallReport(CallReport):
    __slots__ = ()


class Tape:
    """The calls that an earlier run made. Each is handed out once, in the order it was begun."""

    def __init__(
        self,
        calls: Iterable[Recorded] = (),
        policy: CallPolicy | None = None,
        in_thread: bool = True,
    ) -> None:
        """`in_thread` if the calls are stored in the thread that is run."""
        self.policy = policy or CallPolicy()
        self._patterns = [re.compile(pattern) for pattern in self.policy.ignore]
        self._all = list(calls)
        self._left: dict[bytes, list[Recorded]] = {}
        for call in self._all:
            request, rest = call.request() if self._patterns else None, call.called.rest
            key = self._loose_key(request, rest) if request and rest is not None else None
            self._left.setdefault(key or call.called.key, []).append(call)
        self._taken: set[int] = set()
        self.has_format_1 = any(call.called.rest is None for call in self._all)
        """Whether the first release recorded any of the calls."""
        self._lock = threading.Lock()
        self.in_thread = in_thread
        self.reports: list[CallReport] = []
        self.miss: UnrecordedCallError | None = None
        """Kept because a node may catch the error."""
        self.missed: Wanted | None = None
        self.had_failed = False
        """Whether the missed call is the same as a recorded one that has no result."""
        self.is_isolated = False
        """Set in `backtest` and `why`."""
        self.cache_hits: Collection[str] = ()
        """The nodes in which the recorded line took a result from the node cache."""
        self.overlay: Any = None
        """On a trial branch, the `store.overlay.Overlay` that takes writes to a long-term store."""

    def refuse(self, reason: str) -> NoReturn:
        """End the run at something that it must not do, and that is no recorded kind of call."""
        error = UnrecordedCallError(reason)
        self.miss = self.miss or error
        raise error

    def _loose_key(self, request: Mapping[str, Image], rest: bytes) -> bytes:
        return request_key(self._without_ignored(request), rest)

    def _without_ignored(self, image: Image) -> Image:
        if type(image) is str:
            for pattern in self._patterns:
                image = pattern.sub("", image)
        elif type(image) is list:
            return [self._without_ignored(item) for item in image]
        elif type(image) is dict:
            return {key: self._without_ignored(item) for key, item in image.items()}
        return image

    def stub(self, kind: CallKind, name: str) -> Callable[..., Any] | None:
        return None if kind == "model" else self.policy.stubs.get(name)

    def take(self, wanted: Wanted) -> Recorded | None:
        """None if the call is to run."""
        if (mode := self.policy.mode(wanted.kind, wanted.name)) == "live":
            return None
        keys = [wanted.key, wanted.format_1_key() if self.has_format_1 else None]
        if self._patterns and wanted.key:
            keys.append(self._loose_key(wanted.request, wanted.rest))
        with self._lock:
            same = [call for key in filter(None, keys) for call in self._left.get(key, ())]
            found = self._first(same, wanted)
            if found is None and self.policy.match == "position":
                found = self._first(
                    [c for c in self._like(wanted) if c.node == wanted.node], wanted
                )
            if found is not None:
                self._taken.add(id(found))
                if found.called.value is not None or found.called.reenters:
                    return found
        if mode == "recorded" or (found is None and self._runs_a_graph(wanted)):
            return None
        error = self._refusal(wanted, found)
        if self.miss is None:
            self.miss, self.missed, self.had_failed = error, wanted, found is not None
        raise error

    def _first(self, calls: Sequence[Recorded], wanted: Wanted) -> Recorded | None:
        left = [call for call in calls if id(call) not in self._taken]
        # Parallel tasks may make the same call in any order, and each keeps its own result.
        own = (c for c in left if (c.node, c.called.task, c.called.path) == wanted[:3])
        return next(own, None) or next(iter(left), None)

    def _like(self, wanted: Wanted) -> list[Recorded]:
        return [call for call in self._all if call.called[2:4] == (wanted.kind, wanted.name)]

    def _runs_a_graph(self, wanted: Wanted) -> bool:
        """An agent that is used as a tool is entered with new inputs too. Its calls are judged."""
        like = self._like(wanted)
        return bool(like) and all(call.called.reenters for call in like)

    def _refusal(self, wanted: Wanted, found: Recorded | None) -> UnrecordedCallError:
        kind, name = wanted.kind, wanted.name
        others = [
            c for c in self._like(wanted) if c.node == wanted.node and id(c) not in self._taken
        ]
        lines: list[str] = []
        was_cached = not others and wanted.node in self.cache_hits
        if wanted.key is None:
            cause = "its inputs cannot be hashed"
        elif found:
            cause = "it has no stored result, because it failed or could not be stored"
        elif was_cached:
            cause = "the original run took a result from the node cache there, and made no call"
        elif others:
            cause = f"its inputs or its {'settings' if kind == 'model' else 'code'} changed"
            lines = self._nearest(wanted, others)
        else:
            cause = "the original run did not make it"
        ways = f'let it run with {"models" if kind == "model" else "tools"}="recorded"'
        if kind != "model":
            stub, live = f"--stub {name}=module:function", f"--live {name}"
            ways = f"give it a stub ({stub}), name it as live ({live}), or {ways}"
        error = UnrecordedCallError(
            f"The {kind} call {name!r} in node {wanted.node!r}, at step {wanted.step}, cannot be "
            f"replayed offline: {cause}. To go on, {ways}." + "".join(f"\n{line}" for line in lines)
        )
        error.is_past_recording = wanted.key is not None and not (found or others or was_cached)
        return error

    def _nearest(self, wanted: Wanted, others: Sequence[Recorded]) -> list[str]:
        now = self._without_ignored(dict(wanted.request))
        requests = (call.request() for call in others[:_CANDIDATES])
        diffs = [
            differences(self._without_ignored(old), now) for old in requests if old is not None
        ]
        if not diffs:
            return []
        if not (nearest := min(diffs, key=len)):
            return [
                "Its arguments are the same: its code, its injected state or the context is not."
            ]
        more = len(nearest) - _DIFFERENCES_SHOWN
        return [
            "Against the nearest recording:",
            *nearest[:_DIFFERENCES_SHOWN],
            *([f"  and {more} more"] if more > 0 else []),
            _OVERLOOK,
        ]
