"""What can be a node, and what a node can ask for."""

import contextvars
import dataclasses
import functools
import inspect
from typing import Literal

import pytest

from forkpoint.config import get_config, get_store
from forkpoint.graph import END, StateGraph
from forkpoint.runtime import Runtime, get_runtime
from support.calling_styles import Trail, ask, mark, node


def greet(word, state, config):
    return {"trail": [word, config["metadata"]["langgraph_node"]]}


class Greeter:
    def __call__(self, state, config):
        return greet("hello", state, config)


def signed(*args, **kwargs):
    return Greeter()(*args, **kwargs)


signed.__signature__ = inspect.signature(Greeter())


@pytest.mark.parametrize(
    "action",
    [Greeter(), Greeter().__call__, functools.partial(greet, "hello"), signed],
    ids=["object", "method", "partial", "wrapper with a signature"],
)
def test_any_callable_is_a_node(rig, action):
    app = (
        StateGraph(Trail).add_node("a", action).set_entry_point("a").set_finish_point("a").compile()
    )
    assert rig.call(app, "invoke", {}) == {"trail": ["hello", "a"]}


def test_sequences_and_conditional_entry_points(rig):
    def choose(state) -> Literal["a", "__end__"]:
        return "a" if state["item"] else END

    builder = StateGraph(Trail).add_sequence([("a", mark("a")), ("b", mark("b"))])
    app = builder.set_conditional_entry_point(rig.function(choose)).compile()
    assert rig.call(app, "invoke", {"item": True})["trail"] == ["a", "b"]
    assert rig.call(app, "invoke", {"item": False})["trail"] == []


def test_a_nodes_config_says_where_it_runs(rig):
    seen = []
    look = node(lambda state, config: seen.extend([config, get_config()]), metadata={"team": "x"})
    thread = rig.thread(rig.build("START>a>look", look=look))
    bound = thread.app.with_config(configurable={"model": "small"}, tags=["t"])
    rig.call(bound, "invoke", {}, thread.config)
    config, ambient = seen
    assert config == ambient
    assert "recursion_limit" not in config
    assert (config["configurable"]["model"], config["tags"]) == ("small", ["t"])
    expected = {"langgraph_node": "look", "langgraph_step": 2, "team": "x", "thread_id": thread.id}
    assert expected.items() <= config["metadata"].items()


@dataclasses.dataclass
class Context:
    user: str


def test_context_and_store_reach_subgraphs_and_context_is_not_saved(rig):
    seen, shelf = [], object()

    def look(state, runtime, store):
        seen.append(runtime.context)
        assert store is get_store() is get_runtime().store is shelf
        return ask("go")(state)

    inner = rig.build("START>look", look=look).compile()
    thread = rig.thread(
        rig.build("START>inner", StateGraph(Trail, Context), inner=inner), store=shelf
    )
    thread.invoke({}, context={"user": "u1"})
    thread.answer("yes")
    assert seen == [Context("u1"), None]


def test_runtimes_merge_and_override():
    runtime = Runtime(context=1, store=2).merge(Runtime(context=3)).override(previous=4)
    assert (runtime.context, runtime.store, runtime.previous) == (3, 2, 4)


def test_nodes_see_the_callers_context_variables_and_leak_none(rig):
    variable = contextvars.ContextVar("request", default="unset")

    def look(state):
        before = variable.get()
        variable.set("leaked")
        return {"trail": [before]}

    app = rig.build("START>a>c START>b", a=look, b=look, c=look).compile()

    def caller():
        variable.set("r1")
        return (yield rig.inside(app, "invoke", {}))["trail"], variable.get()

    result = rig.function(caller)()
    assert (rig.runner.run(result) if rig.is_async else result) == (["r1"] * 3, "r1")
    with pytest.raises(RuntimeError, match="inside a running node"):
        get_config()
