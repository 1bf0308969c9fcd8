"""The time-travel debugger as a library: look into threads, and run them again from any place."""

from forkpoint.engine.calls.recorded_calls import CallReport
from forkpoint.timeline.json_data import to_json
from forkpoint.timeline.queries.bisect import Bisection
from forkpoint.timeline.queries.blame import Blame, BlameLine, Origin
from forkpoint.timeline.queries.divergence import Diff, Divergence, StepPair
from forkpoint.timeline.replay.determinism import Repetition, StepVariation
from forkpoint.timeline.replay.replayer import RunResult, RunSettings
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
from forkpoint.timeline.timeline import Timeline, replay_fixture

Edge = ShapeEdge
"""Another name for `ShapeEdge`."""

__all__ = [
    "Bisection",
    "Blame",
    "BlameLine",
    "BranchSummary",
    "Bundle",
    "CallReport",
    "Change",
    "CheckpointView",
    "DeltaWrite",
    "Diff",
    "Divergence",
    "Edge",
    "Failure",
    "LogEntry",
    "LogPage",
    "Origin",
    "Part",
    "Question",
    "Rails",
    "RecordedCall",
    "Repetition",
    "RunResult",
    "RunSettings",
    "Shape",
    "ShapeEdge",
    "Step",
    "StepPair",
    "StepVariation",
    "SubgraphCall",
    "Task",
    "TaskRun",
    "ThreadSummary",
    "Timeline",
    "replay_fixture",
    "to_json",
]
