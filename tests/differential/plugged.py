"""Runs a case on LangGraph's engine twice: with its InMemorySaver, and with ForkpointSaver."""

from contextlib import closing

from differential.comparing import Verdict, _concrete, _copy, _quietly, _without_races
from differential.driving import Side, View
from differential.engines import REFERENCE
from differential.labels import differences
from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.langgraph import ForkpointSaver, attach

WAYS = ("saver", "cold saver", "attach", "cold attach")
"""A cold way has a new saver for each action, as another process would."""
DURABILITIES = ("sync", "exit", "async")


class PluggedSide(Side):
    def __init__(self, case, patience, durability, way=None):
        super().__init__(REFERENCE, case, patience)
        self._way, self._store = way, MemorySaver().store
        self._durability = durability if self._durability or durability != "sync" else "async"
        if way:
            self._plug()

    def _plug(self):
        saver, graph = ForkpointSaver(BaseCheckpointSaver(self._store)), self._program.graph
        is_attached = "attach" in self._way
        self._graph = attach(graph, saver) if is_attached else graph.copy({"checkpointer": saver})

    def perform(self, step):
        if "cold" in (self._way or ""):
            self._plug()
        return super().perform(step)


def variant(seed):
    return WAYS[seed % 4], DURABILITIES[seed % 3]


def judge(case, way, durability):
    """LangGraph races with itself, so a difference counts only if it shows each time."""
    for patience in (1, 4, 8):
        if not (verdict := compare(case, patience, way, durability)).found:
            break
    return verdict


def compare(case, patience, way, durability):
    verdict, before, inner = Verdict(), View(), []
    with (
        _quietly(),
        closing(PluggedSide(case, patience, durability)) as reference,
        closing(PluggedSide(case, patience, durability, way)) as ours,
    ):
        for number, action in enumerate(case["actions"]):
            step = _concrete(case, action, f"{action['do']}{number}", before, inner)
            views = reference.perform(step), ours.perform(step)
            for view in views:  # Namespaces whose tasks were not stored cannot be told apart.
                view.histories = {k: v for k, v in view.histories.items() if "<id>" not in k}
            verdict.story.append((step, *views))
            verdict.compared += 1
            pair = [_copy(vars(view)) for view in views]
            for view in pair:
                view["stream"] = view["stream"] and _without_races(view["stream"])
            if found := list(differences(*pair)):
                verdict.found = found
                break
            if isinstance(views[0].state, str):  # LangGraph cannot read its own thread any more.
                break
            before, inner = views[0], sorted(filter(None, views[0].histories))
    return verdict
