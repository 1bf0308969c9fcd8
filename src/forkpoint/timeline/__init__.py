"""The time-travel debugger as a library: look into threads, and run them again from any place."""

from forkpoint.engine.calls.tape import CallReport
from forkpoint.timeline.experiments.results import (
    BacktestGroup,
    BacktestReport,
    BacktestThread,
    BacktestTurn,
    Cause,
    Explanation,
    TurnDifference,
    Usage,
)
from forkpoint.timeline.fixtures import replay_fixture
from forkpoint.timeline.json_data import to_json
from forkpoint.timeline.queries.bisect import Bisection
from forkpoint.timeline.queries.blame import Blame, BlameLine, Origin
from forkpoint.timeline.queries.divergence import Diff, Divergence, StepPair
from forkpoint.timeline.replay.answers import RecordedAnswer
from forkpoint.timeline.replay.determinism import Repetition, StepVariation
from forkpoint.timeline.replay.replayer import RunResult
from forkpoint.timeline.replay.settings import (
    PolicySettings,
    ReplaySettings,
    RunSettings,
    TrialSettings,
    context_from,
)
from forkpoint.timeline.results import (
    BranchSummary,
    Bundle,
    Change,
    CheckpointView,
    DeltaWrite,
    Failure,
    LogEntry,
    LogPage,
    Part,
    Question,
    Rails,
    RecordedCall,
    Shape,
    ShapeEdge,
    Step,
    SubgraphCall,
    Task,
    TaskRun,
    ThreadSummary,
)
from forkpoint.timeline.store_access import StoreAccess
from forkpoint.timeline.timeline import Timeline

Edge = ShapeEdge
"""Another name for `ShapeEdge`."""

__all__ = [
    "BacktestGroup",
    "BacktestReport",
    "BacktestThread",
    "BacktestTurn",
    "Bisection",
    "Blame",
    "BlameLine",
    "BranchSummary",
    "Bundle",
    "CallReport",
    "Cause",
    "Change",
    "CheckpointView",
    "DeltaWrite",
    "Diff",
    "Divergence",
    "Edge",
    "Explanation",
    "Failure",
    "LogEntry",
    "LogPage",
    "Origin",
    "Part",
    "PolicySettings",
    "Question",
    "Rails",
    "RecordedAnswer",
    "RecordedCall",
    "Repetition",
    "ReplaySettings",
    "RunResult",
    "RunSettings",
    "Shape",
    "ShapeEdge",
    "Step",
    "StepPair",
    "StepVariation",
    "StoreAccess",
    "SubgraphCall",
    "Task",
    "TaskRun",
    "ThreadSummary",
    "Timeline",
    "TrialSettings",
    "TurnDifference",
    "Usage",
    "context_from",
    "replay_fixture",
    "to_json",
]
