"""What LangGraph has deprecated works alike, with the same warning at the program's own line."""

import asyncio
import operator
import typing
import warnings
from importlib import import_module
from typing import Annotated

import pytest
from typing_extensions import TypedDict

from differential.both import attempt, chain, history, on_both, thread


class State(TypedDict, total=False):
    item: int
    log: Annotated[list, operator.add]


class Item(TypedDict):
    item: int


def step(state):
    return {"log": [sorted(state)]}


def module(api, name):
    return import_module(f"{api.name}.{name}")


def failing_once():
    failures = [ConnectionError()]

    def flaky(state):
        if failures:
            raise failures.pop()
        return {"item": 2}

    return flaky


def quick(api):
    return api.RetryPolicy(initial_interval=0, jitter=False)


def schemas(api):
    graph = chain(api, State, step, schemas={"input": Item, "output": Item, "config_schema": Item})
    return graph.invoke({"item": 1, "log": ["dropped"]}), graph.context_schema


def node_options(api):
    options = {"retry": quick(api), "input": Item}
    return chain(api, State, failing_once(), step, node_options=options).invoke({"log": []})


def functions(api):
    inner = api.task(retry=quick(api))(failing_once())
    flaky = failing_once()
    flow = api.entrypoint(retry=quick(api), config_schema=Item)(
        lambda given: [flaky(given), inner(given).result()]
    )
    return flow.invoke(1), flow.context_schema


def checkpoint_during(api):
    graph = chain(api, State, step, checkpointer=api.MemorySaver())
    graph.invoke({"item": 1}, thread("a"), checkpoint_during=False)
    list(graph.stream({"item": 1}, thread("b"), checkpoint_during=True))
    graph.invoke({"item": 1}, thread("c"), checkpoint_during=None)

    async def main():
        await graph.ainvoke({"item": 1}, thread("d"), checkpoint_during=False)

    asyncio.run(main())
    both = attempt(graph.invoke, {}, thread("e"), checkpoint_during=True, durability="sync")
    return [len(history(graph, thread(name))) for name in "abcde"], both


def constants(api):
    found = module(api, "constants")
    return found.Send is api.Send, found.Interrupt.__name__, attempt(getattr, found, "Nothing")


def node_interrupt(api):
    def gate(state):
        if state["item"] > 5:
            raise module(api, "errors").NodeInterrupt("too large")
        return {"log": ["passed"]}

    graph = chain(api, State, step, gate, checkpointer=api.MemorySaver())
    seen = [graph.invoke({"item": 9}, thread()), graph.get_state(thread()).tasks]
    seen += [list(graph.stream(None, thread())), graph.get_state(thread()).next]
    seen.append(graph.invoke(api.Command(resume="ignored"), thread()))
    graph.update_state(thread(), {"item": 1})
    return seen, graph.invoke(None, thread())


def parallel_node_interrupts(api):
    def gate(state):
        raise module(api, "errors").NodeInterrupt(state, id=state if state == "named" else None)

    builder = api.StateGraph(State).add_node(gate)
    builder.add_conditional_edges(api.START, lambda _: [api.Send("gate", n) for n in names])
    graph, names = builder.compile(checkpointer=api.MemorySaver()), ["a", "b", "named"]
    results = graph.invoke({}, thread()), graph.invoke(None, thread())
    asked = [sorted((i.value, i.id) for i in result["__interrupt__"]) for result in results]
    return asked, graph.get_state(thread()).interrupts


def message_graph(api):
    builder = module(api, "graph.message").MessageGraph()
    builder.add_node("reply", lambda messages: [("ai", f"{len(messages)}")])
    return [m.content for m in builder.set_entry_point("reply").compile().invoke("Hi")]


def results(api):
    result = chain(api, State, step).invoke({"item": 1}, version="v2")
    asked = module(api, "types").Interrupt("why", id="7", resumable=True, when="during")
    return result["item"], result["__interrupt__"], "log" in result, asked.interrupt_id


def config_schemas(api):
    graph = chain(api, State, step, schemas={"context_schema": Item})
    return graph.config_schema().model_json_schema(), graph.get_config_jsonschema(include=["tags"])


def step_timeout(api):
    graph = chain(api, State, step)
    graph.step_timeout = 60
    return graph.invoke({}), asyncio.run(graph.ainvoke({}))


PROGRAMS = [
    schemas, node_options, functions, checkpoint_during, constants, node_interrupt,
    parallel_node_interrupts, message_graph, results, config_schemas, step_timeout,
]  # fmt: skip


@pytest.mark.parametrize("program", PROGRAMS)
@on_both
def test_an_old_spelling_works_and_warns(api, program):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = program(api)
    base = module(api, "warnings").LangGraphDeprecationWarning
    caught = [warning for warning in caught if isinstance(warning.message, base)]
    assert caught
    if api.name == "forkpoint":  # LangGraph points some of its warnings at itself.
        assert {w.filename for w in caught} <= {__file__, chain.__code__.co_filename}
    said = {(w.category.__name__, *str(w.message).split()[:2], w.message.since) for w in caught}
    return result, sorted(said)


@on_both
def test_a_builder_and_a_graph_show_their_parts(api):
    def route(state):
        return "left"

    builder = api.StateGraph(State, output_schema=Item)
    builder.add_sequence([("a", step), ("b", step)]).add_node("c", step).add_edge(["a", "b"], "c")
    seen = [attempt(builder.validate), builder.compiled]
    builder.add_conditional_edges(api.START, route, {"left": "a"})
    graph = builder.validate().compile().validate()
    return [
        *seen, builder.compiled, sorted(builder.edges), sorted(builder.waiting_edges),
        builder.branches[api.START]["route"].ends, list(builder.channels), "log" in graph.channels,
        graph.output_channels, graph.stream_channels_list, graph.stream_channels_asis,
    ]  # fmt: skip


@on_both
def test_the_types_for_annotations(api):
    types, variables = module(api, "types"), module(api, "typing")
    pregel = module(api, "pregel").Pregel
    flow = api.entrypoint()(lambda given: given)

    class Agent(typing.Generic[variables.StateT, variables.ContextT]):
        graph: pregel[State, None, State, State] | None
        part: types.StreamPart[State, Item]
        asked: types.Interrupt[int]

    typed = [getattr(types, name) for name in sorted(import_module("langgraph.types").__all__)
             if name.endswith(("StreamPart", "Payload", "CheckpointTask"))]  # fmt: skip
    return (
        [isinstance(value, pregel) for value in (chain(api, State, step), flow, step)],
        typing.get_args(Agent[State])[0],
        [sorted(kind.__annotations__) for kind in typed if hasattr(kind, "__total__")],
    )
