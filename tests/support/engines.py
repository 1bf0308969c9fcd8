"""The `engine` fixture, which runs a test on our engine and on LangGraph's under `attach`.

A test builds its graphs with forkpoint's names. For LangGraph, the fixture swaps those names in the
test's module and in the support modules, and `source` swaps the imports of an app's text.
"""

import re
import sys
from importlib import import_module

import pytest

from forkpoint.checkpoint.base import BaseCheckpointSaver

_TWINS = {
    "config": ["get_store"],
    "func": ["task", "entrypoint"],
    "graph": ["MessagesState"],
    "prebuilt": ["ToolNode", "tools_condition"],
    "runtime": ["RunControl"],
    "types": ["Command", "Overwrite", "RetryPolicy", "Send", "interrupt"],
}
_HELPERS = ("encryption", "graphs", "histories", "memories", "web")
_IMPORT = re.compile(r"from forkpoint\.(func|graph|graph\.message|prebuilt|types|config) import")


class Engine(str):
    __slots__ = ()

    def source(self, text):
        if self == "forkpoint":
            return text
        text = text.replace("from forkpoint.checkpoint.memory", "from langgraph.checkpoint.memory")
        return _IMPORT.sub(r"from langgraph.\1 import", text)


OURS = Engine("forkpoint")


def _attaching_builder():
    from langgraph.graph import StateGraph

    from forkpoint.langgraph import attach

    class AttachingGraph(StateGraph):
        def compile(self, checkpointer=None, **options):
            ours = {k: options.pop(k) for k in ("record_calls", "store_context") if k in options}
            if isinstance(checkpointer, BaseCheckpointSaver):
                return attach(super().compile(**options), checkpointer, **ours)
            return super().compile(checkpointer, **options)

    return AttachingGraph


@pytest.fixture(params=["forkpoint", "langgraph"])
def engine(request, monkeypatch):
    if request.param == "langgraph":
        twins = {"StateGraph": (import_module("forkpoint.graph").StateGraph, _attaching_builder())}
        for module, names in _TWINS.items():
            pair = [import_module(f"{package}.{module}") for package in ("forkpoint", "langgraph")]
            twins |= {name: [getattr(side, name) for side in pair] for name in names}
        helpers = [sys.modules.get(f"support.{name}") for name in _HELPERS]
        for module in filter(None, [request.module, *helpers]):
            for name, (ours, theirs) in twins.items():
                if vars(module).get(name) is ours:
                    monkeypatch.setattr(module, name, theirs)
    return Engine(request.param)


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "own_engine(reason): the `engine` fixture leaves LangGraph out"
    )


def pytest_collection_modifyitems(items):
    """LangGraph gets one store, since the debugger reads all stores alike."""

    def is_wanted(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return given.get("engine") != "langgraph" or not (
            item.get_closest_marker("own_engine") or given.get("open_saver", "sqlite") != "sqlite"
        )

    items[:] = filter(is_wanted, items)
