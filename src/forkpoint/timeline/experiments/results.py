"""What `backtest` and `why` return."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from forkpoint.timeline.queries.blame import Origin

BacktestOutcome = Literal["same", "changed", "broken", "fixed", "blocked", "skipped"]
DifferenceKind = Literal[
    "tool_calls",
    "call",
    "route",
    "interrupt",
    "error",
    "state",
    "unrecorded",
    "connection",
    "check",
]


@dataclass(frozen=True, slots=True)
class Usage:
    """What turns cost.

    Attributes:
        tokens: Those of their model calls, reused or not.
        seconds: The time that their tasks ran.
    """

    tokens: int = 0
    seconds: float = 0.0

    def __add__(self, other: Usage) -> Usage:
        return Usage(self.tokens + other.tokens, self.seconds + other.seconds)


@dataclass(frozen=True, slots=True)
class TurnDifference:
    """The first point at which a turn went another way.

    Attributes:
        kind: What differs.
        node: Where. Inside a subgraph, a path such as "research/search".
        title: A few words without values, such as "refund → no tool call".
        detail: The values, or the error with its diff.
    """

    kind: DifferenceKind
    node: str | None
    title: str
    detail: str = ""


@dataclass(frozen=True, slots=True)
class BacktestTurn:
    """One input of a thread, run again from its original history.

    Attributes:
        turn: Its number in the thread, from 1.
        place: The checkpoint of its input.
        outcome: How it compares with the original.
        difference: Set unless the outcome is "same" or "skipped".
        reason: Why it was skipped.
        branch: The name of the trial's branch in a saved backtest.
        before: What the original cost.
        after: What the trial cost.
        baseline: The outcome with the baseline app, if one was given.
    """

    turn: int
    place: str
    outcome: BacktestOutcome
    difference: TurnDifference | None = None
    reason: str | None = None
    branch: str | None = None
    before: Usage = Usage()
    after: Usage = Usage()
    baseline: BacktestOutcome | None = None


@dataclass(frozen=True, slots=True)
class BacktestThread:
    """A thread of a backtest. All but `turns` describe the first turn that differs.

    Attributes:
        thread_id: The thread's id.
        outcome: "same" only if every turn that ran is; "skipped" if none ran.
        turns: All its turns.
        turn: That turn's number, from 1.
        node: The node at which it differs.
        difference: How it differs.
        reason: Why it was skipped.
    """

    thread_id: str
    outcome: BacktestOutcome
    turns: tuple[BacktestTurn, ...] = ()
    turn: int | None = None
    node: str | None = None
    difference: TurnDifference | None = None
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class BacktestGroup:
    """The threads that have the same first difference, whatever its values.

    Attributes:
        outcome: Their outcome.
        node: The node at which they differ.
        kind: What differs.
        title: As in `TurnDifference`.
        thread_ids: The threads.
        example: The turn that differs in the first of them.
    """

    outcome: BacktestOutcome
    node: str | None
    kind: DifferenceKind
    title: str
    thread_ids: tuple[str, ...]
    example: BacktestTurn


@dataclass(frozen=True, slots=True)
class BacktestReport:
    """The result of `Timeline.backtest`.

    Attributes:
        threads: Those that were tried, in the order of their selection.
        groups: The threads that differ, largest group first.
        compared: "state", "actions", or "check" if a function judged.
        before: What the original turns cost.
        after: What the trials cost.
        tokens_spent: The tokens of the model calls that really ran.
        noise: With a baseline, in how many threads the old code differs too.
        stopped: Why it ended early, if it did.
        not_run: How many of the selected threads it did not get to.
    """

    threads: tuple[BacktestThread, ...]
    groups: tuple[BacktestGroup, ...]
    compared: Literal["state", "actions", "check"]
    before: Usage
    after: Usage
    tokens_spent: int
    noise: int | None = None
    stopped: Literal["max_tokens", "interrupted"] | None = None
    not_run: int = 0

    @property
    def counts(self) -> dict[str, int]:
        """The number of threads with each outcome."""
        return dict(Counter(thread.outcome for thread in self.threads))

    @property
    def passed(self) -> bool:
        """Whether it ran to its end and tried a turn, and none is changed, broken or blocked."""
        outcomes = {turn.outcome for thread in self.threads for turn in thread.turns} - {"skipped"}
        return self.stopped is None and bool(outcomes) and outcomes <= {"same", "fixed"}


@dataclass(frozen=True, slots=True)
class Cause:
    """A value that a failure depends on.

    Attributes:
        path: Where it is in the state or, starting with "$input", in what a Send gave the node.
        value: What the failing step had. None if it had nothing there.
        good: What the good state has. None if it has nothing there.
        origin: Who wrote `value`, as `blame` gives it.
        is_settable: Whether `fork(set={path: good})` applies it.
    """

    path: str
    value: Any
    good: Any
    origin: Origin | None
    is_settable: bool = False


@dataclass(frozen=True, slots=True)
class Explanation:
    """The result of `Timeline.why`.

    Attributes:
        place: The checkpoint of the failed step.
        node: The node that failed.
        error: One line about its error. None if `bad` defined the failure.
        conclusion: "causes": taking `causes` from the good state makes the step pass. "shrunk":
            there is no good state, and `causes` are all that the error needs. "not_repeated",
            "outside_state" and "unresolved" name no causes.
        note: The conclusion as a sentence for people.
        causes: A smallest set: none of them can be left out.
        good: The checkpoint of the good state.
        differences: How many paths differ between the two states.
        trials: How often the step was run.
        edits: What `fork(place, set=edits)` takes to apply all the causes. Empty if a fork cannot.
    """

    place: str
    node: str
    error: str | None
    conclusion: Literal["causes", "shrunk", "not_repeated", "outside_state", "unresolved"]
    note: str
    causes: tuple[Cause, ...] = ()
    good: str | None = None
    differences: int = 0
    trials: int = 0
    edits: Mapping[str, Any] = field(
        default_factory=dict, repr=False, compare=False, metadata={"json": False}
    )
