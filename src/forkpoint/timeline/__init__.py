"""The time-travel debugger as a library: look into threads, and run them again from any place."""

from forkpoint.engine.calls.recorded_calls import CallReport
from forkpoint.timeline.json_data import to_json
from forkpoint.timeline.replay.determinism import Repetition, StepVariation
from forkpoint.timeline.replay.replayer import RunResult, RunSettings
from forkpoint.timeline.results import (
    Bisection,
    Blame,
    BlameLine,
    BranchSummary,
    Bundle,
    Change,
    CheckpointView,
    Diff,
    Divergence,
    Failure,
    LogEntry,
    LogPage,
    Origin,
    Part,
    Question,
    Rails,
    RecordedCall,
    Shape,
    ShapeEdge,
    Step,
    StepPair,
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
