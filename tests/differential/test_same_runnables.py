"""A compiled graph and an entrypoint are LangChain runnables, as LangGraph's are."""

import asyncio
import dataclasses
import operator
import typing
from typing import Annotated, NotRequired

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.runnables import Runnable, RunnableLambda, RunnableParallel
from pydantic import BaseModel
from typing_extensions import TypedDict

from differential.both import attempt, chain, history, on_both, thread
from differential.engines import OURS

pytestmark = pytest.mark.filterwarnings("ignore::langchain_core._api.LangChainBetaWarning")


class State(TypedDict):
    """An order."""

    item: int
    log: NotRequired[Annotated[list[str], operator.add]]


class Model(BaseModel):
    item: int = 3
    log: Annotated[list[str], operator.add] = []


@dataclasses.dataclass
class Record:
    item: int
    note: str | None
    size: int = 2


def double(state):
    return {"item": state["item"] * 2, "log": ["double"]}


def graph_of(api):
    return chain(api, State, double)


def flow_of(api):
    @api.entrypoint()
    def flow(state: State) -> State:
        return api.task(double)(state).result()

    return flow


def collected(events):
    async def main():
        return [event async for event in events]

    return asyncio.run(main())


@pytest.mark.parametrize("make", [graph_of, flow_of])
@on_both
def test_it_composes(api, make):
    graph, given, ended = make(api), {"item": 1}, []
    piped = (lambda number: {"item": number}) | graph | (lambda state: state)
    return [
        isinstance(graph, Runnable), issubclass(type(graph), Runnable),
        piped.invoke(2), piped.batch([1, 2]), asyncio.run(piped.ainvoke(3)), list(piped.stream(1)),
        collected(piped.astream(1)), (graph | graph).invoke(given), (graph | graph).first is graph,
        (RunnableLambda(double) | graph).invoke(given), graph.pipe(str).invoke(given),
        RunnableParallel(a=graph, b=graph.pick("item")).invoke(given),
        graph.assign(more=lambda state: 1).invoke(given), graph.map().invoke([given]),
        graph.bind(stream_mode="updates").invoke(given), piped.config_specs, graph.get_prompts(),
        graph.with_fallbacks([RunnableLambda(lambda _: "fallback")]).invoke({}),
        graph.with_listeners(on_end=lambda run: ended.append(run.outputs)).invoke(given), ended,
        sorted(graph.batch_as_completed([given, {"item": 2}]), key=lambda pair: pair[0]),
        collected(graph.abatch_as_completed([given])), graph.get_name("Input"),
    ]  # fmt: skip


@on_both
def test_a_pipe_is_drawn_and_runs_as_a_subgraph(api):
    def ask(state):
        return {"item": api.interrupt("How many?")}

    piped = RunnableLambda(double) | chain(api, State, ask) | RunnableLambda(double)
    outer = chain(api, State, ("inner", piped), checkpointer=api.MemorySaver())
    paused = outer.invoke({"item": 1}, thread())
    names = [node.name for node in piped.get_graph().nodes.values()]
    return paused, outer.invoke(api.Command(resume=4), thread()), names


@on_both
def test_with_retry_and_copy(api):
    failures = [ValueError()]

    def flaky(state):
        if failures:
            raise failures.pop()

    graph = chain(api, State, flaky, double)
    retried = graph.with_retry(wait_exponential_jitter=False).invoke({"item": 1})
    stored = graph.copy({"checkpointer": api.MemorySaver(), "name": "Stored"})
    stored.invoke({"item": 1}, thread())
    wrong = attempt(graph.copy, {"interrupt_before_nodes": ["nowhere"], "auto_validate": True})
    refused = isinstance(wrong, Exception) or attempt(wrong.validate)
    return retried, graph.checkpointer, len(history(stored, thread())), stored.name, bool(refused)


@pytest.mark.parametrize("schema", [State, Model, Record, Annotated[list[int], operator.add], None])
@on_both
def test_schemas(api, schema):
    class Chat(api.MessagesState):
        topic: str

    context = schema if isinstance(schema, type) else None
    graph = chain(api, schema or Chat, ("a", lambda _: None), schemas={"context_schema": context})
    return [
        graph.get_input_jsonschema(), graph.get_output_jsonschema(), graph.get_context_jsonschema(),
        graph.get_input_schema().model_json_schema(), graph.output_schema.model_json_schema(),
    ]  # fmt: skip


@on_both
def test_the_schemas_of_entrypoints(api):
    @api.entrypoint()
    def saving(count: int) -> api.entrypoint.final[str, int]: ...

    flows = flow_of(api), saving, api.entrypoint()(lambda given: given)
    return [(flow.get_input_jsonschema(), flow.get_output_jsonschema()) for flow in flows]


@pytest.mark.parametrize(
    "make", [graph_of, flow_of, lambda api: chain(api, Model, ("a", lambda _: None))]
)
@on_both
def test_as_tool(api, make):
    tool = make(api).as_tool(name="order", description="Orders.")
    given = {"item": 2, "log": []}
    return tool.args, tool.invoke(given), asyncio.run(tool.ainvoke(given))


def test_a_typed_dict_from_typing_has_a_schema_too():
    class Plain(typing.TypedDict):
        item: int
        log: NotRequired[list[str]]

    graph = chain(OURS, Plain, double)
    assert graph.get_input_jsonschema()["required"] == ["item"]
    assert graph.as_tool().invoke({"item": 1, "log": []})["item"] == 2


def summary(event):
    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [plain(item) for item in value]
        return getattr(value, "content", value)

    node = event["metadata"].get("langgraph_node")
    return event["event"], event["name"], node, len(event["parent_ids"]), plain(event["data"])


@pytest.mark.parametrize("is_async", [False, True])
@on_both
def test_astream_events(api, is_async):
    model = FakeListChatModel(responses=["Hi"])

    def chat(state):
        return {"messages": model.invoke(state["messages"])}

    async def achat(state):
        return {"messages": await model.ainvoke(state["messages"])}

    nodes = ("chat", achat if is_async else chat), ("idle", lambda _: {"messages": []})
    graph = chain(api, api.MessagesState, *nodes, checkpointer=api.MemorySaver())
    turns = [
        collected(graph.astream_events({"messages": [text]}, thread(), **options))
        for text, options in [
            ("One", {"version": "v2"}),
            ("Two", {"include_types": ["chat_model"]}),
            ("Three", {"stream_mode": "values", "include_names": ["LangGraph"]}),
        ]
    ]
    return [[summary(event) for event in events] for events in turns]


@on_both
def test_the_events_of_a_pause_and_of_a_subgraph(api):
    def ask(state):
        return {"item": api.interrupt("How many?")}

    graph = chain(api, State, ("inner", graph_of(api)), ask, checkpointer=api.MemorySaver())
    runs = [
        collected(graph.astream_events(given, thread()))
        for given in ({"item": 1}, api.Command(resume=5))
    ]
    return [[summary(event) for event in events] for events in runs]


@on_both
def test_the_events_of_an_entrypoint(api):
    events = map(summary, collected(flow_of(api).astream_events({"item": 1})))
    return sorted(events, key=lambda event: event[1])  # A task's chunk races with its caller.


def test_astream_events_has_langchains_recursion_limit_unless_the_graph_has_one():
    builder = OURS.StateGraph(State).add_node("count", lambda state: {"item": state["item"] + 1})
    builder.add_conditional_edges("count", lambda s: "count" if s["item"] < 30 else OURS.END)
    graph = builder.set_entry_point("count").compile()
    roomy = graph.with_config(recursion_limit=40)
    assert collected(roomy.astream_events({"item": 0}))[-1]["data"]["output"]["item"] == 30
    for limited, config in (
        (graph.with_config(recursion_limit=5), {}),
        (graph, {"recursion_limit": 5}),
        (graph, {}),
    ):
        with pytest.raises(OURS.GraphRecursionError):
            collected(limited.astream_events({"item": 0}, config))


@on_both
def test_a_router_has_events_but_no_chunk(api):
    def route(state):
        return api.END

    builder = api.StateGraph(State).add_node(double).add_conditional_edges("double", route)
    events = builder.set_entry_point("double").compile().astream_events({"item": 1})
    return sorted((event["name"], event["event"]) for event in collected(events))
