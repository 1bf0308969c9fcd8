"""Channel annotations and bulk updates, on both engines."""

import dataclasses
import operator
from typing import Annotated, NotRequired, TypedDict

import pydantic
import pytest
from langchain_core.messages import AIMessage

from differential.both import attempt, chain, history, on_both, thread
from differential.engines import OURS, REFERENCE

KINDS = {
    "last": lambda c: c.LastValue,
    "last()": lambda c: c.LastValue(list),
    "any": lambda c: c.AnyValue,
    "ephemeral": lambda c: c.EphemeralValue,
    "ephemeral()": lambda c: c.EphemeralValue(list, guard=False),
    "untracked": lambda c: c.UntrackedValue,
    "untracked()": lambda c: c.UntrackedValue(list, guard=False),
    "topic": lambda c: c.Topic,
    "topic()": lambda c: c.Topic(str, accumulate=True),
    "aggregate": lambda c: c.BinaryOperatorAggregate(list, operator.add),
    "delta": lambda c: c.DeltaChannel(lambda old, updates: sum(updates, old)),
}


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    last: str


def schema_of(form, annotation):
    if form == "dataclass":
        return dataclasses.make_dataclass("S", [("key", annotation, None)])
    if form == "model":
        return pydantic.create_model("S", key=(annotation, None))
    return TypedDict("S", {"key": NotRequired[annotation]})


@pytest.mark.parametrize("form", ["dict", "dataclass", "model", "langgraph's own"])
@pytest.mark.parametrize("kind", KINDS)
@on_both
def test_what_each_step_sees(api, kind, form):
    mark = KINDS[kind](REFERENCE if form == "langgraph's own" else api)
    seen = []

    def node(name, update):
        return name, lambda state: seen.append(getattr(state, "__dict__", state)) or update

    nodes = [node("a", {"key": ["a"]}), node("b", {"key": ["b"]}), node("c", {}), node("d", {})]
    schema = schema_of(form, Annotated[list, mark, "a note"])
    graph = chain(api, schema, *nodes, checkpointer=api.MemorySaver())
    results = [graph.invoke({"key": [given]}, thread(), durability="sync") for given in "xy"]
    return seen, results, graph.get_state(thread()).values


@pytest.mark.parametrize("kind", KINDS)
@on_both
def test_two_writes_in_a_step(api, kind):
    builder = api.StateGraph(schema_of("dict", Annotated[list, KINDS[kind](api)]))
    for name in "ba":
        builder.add_node(name, lambda state, name=name: {"key": [name]}).add_edge(api.START, name)
    return [attempt(builder.compile().invoke, {})]


@pytest.mark.parametrize("value", [["new"], None])
@on_both
def test_a_delta_channel_is_overwritten(api, value):
    schema = schema_of("dict", Annotated[list, KINDS["delta"](api)])
    return chain(api, schema, ("a", lambda s: {"key": api.Overwrite(value)})).invoke({"key": [1]})


@on_both
def test_a_delta_channel_gives_messages_ids(api):
    schema = schema_of("dict", Annotated[list, api.DeltaChannel(lambda old, new: old + new[0])])
    update = {"key": [AIMessage("hi"), {"role": "user", "content": "ho"}, {"role": "chef"}]}
    graph = chain(api, schema, ("a", lambda s: update), checkpointer=api.MemorySaver())
    items = graph.invoke({}, thread())["key"]
    return [bool(getattr(item, "__dict__", item).get("id")) for item in items]


@on_both
def test_langgraphs_managed_values(api):
    fields = {"left": NotRequired[REFERENCE.RemainingSteps], "is_last": REFERENCE.IsLastStep}
    schema = TypedDict("S", {"log": list, **fields})
    graph = chain(api, schema, ("a", lambda state: {"log": [state["left"], state["is_last"]]}))
    return [attempt(graph.invoke, {}, {"recursion_limit": limit}) for limit in (2, 5)]


@on_both
def test_two_schemas_disagree(api):
    marks = api.EphemeralValue, api.UntrackedValue, "plain"
    first, *others = (schema_of("dict", Annotated[list, mark]) for mark in marks)
    return [type(attempt(api.StateGraph, first, input_schema=other)).__name__ for other in others]


def test_a_channel_class_of_ones_own_is_refused():
    class Mine(REFERENCE.LastValue):
        def update(self, values):
            return False

    with pytest.raises(TypeError, match=r"'key' is annotated with .*Mine"):
        OURS.StateGraph(schema_of("dict", Annotated[list, Mine]))
    with pytest.raises(TypeError, match="Call it with its reducer"):
        OURS.StateGraph(schema_of("dict", Annotated[list, OURS.DeltaChannel]))


def fan_out(api):
    builder = api.StateGraph(State)
    for name in ("plan", "work", "report"):
        builder.add_node(name, lambda state, name=name: {"log": [name]})
    builder.add_edge(api.START, "plan").add_edge("work", "report")
    builder.add_conditional_edges("plan", lambda s: [api.Send("work", {"n": n}) for n in (1, 2)])
    return builder.compile(checkpointer=api.MemorySaver())


def said(word):
    return {"log": [word]}


BULKS = {
    "a thread rebuilt": [
        [(said("in"), "__input__")],
        [(said("in"), "__start__")],
        [(said("p"), "plan")],
        [(said("w1"), "work"), (said("w2"), "work")],
    ],
    "in the given order": [[(said("r"), "report"), (said("p"), "plan")]],
    "a copy with updates": [
        [(said("p"), "plan")],
        [([(said("w1"), "work"), (said("w2"), "work")], "__copy__")],
    ],
    "cleared": [[(said("p"), "plan")], [(None, "__end__")]],
    "no supersteps": [],
    "no updates": [[(said("p"), "plan")], []],
    "no as_node": [[(said("p"), "plan"), (said("w"), None)]],
    "an unknown node": [[(said("p"), "plan")], [(said("p"), "plan"), (said("w"), "nobody")]],
    "a conflict": [[({"last": "p"}, "plan"), ({"last": "w"}, "work")]],
    "END beside another": [[(None, "__end__"), (said("p"), "plan")]],
    "no input": [[(None, "__input__")]],
    "nothing to copy": [[(None, "__copy__")]],
}


@pytest.mark.parametrize("bulk", BULKS)
@on_both
def test_bulk_update(api, bulk):
    graph = fan_out(api)
    supersteps = [[api.StateUpdate(*update) for update in step] for step in BULKS[bulk]]
    result = attempt(graph.bulk_update_state, thread(), supersteps)
    return result, history(graph, thread()), attempt(graph.invoke, None, thread())


@on_both
def test_bulk_updates_name_their_tasks(api):
    graph = fan_out(api)
    graph.invoke({}, thread(), interrupt_before=["work"])
    tasks = graph.get_state(thread()).tasks
    updates = [api.StateUpdate(said(n), "work", tasks[n].id) for n in (1, 0)]
    graph.bulk_update_state(thread(), [updates])
    return history(graph, thread()), graph.invoke(None, thread())
