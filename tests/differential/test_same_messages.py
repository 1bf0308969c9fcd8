"""Chat models, message streams and tracers, on both engines."""

import asyncio
import copy
import operator
import random
from typing import Annotated, TypedDict

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.runnables import RunnableLambda

from differential.both import attempt, chain, history, on_both, thread

HELLO = {"messages": [("user", "hello")]}


def model(text="one two"):
    return GenericFakeChatModel(messages=iter([AIMessage(text) for _ in range(9)]))


def brief(value):
    if isinstance(value, BaseMessage):
        return f"{type(value).__name__}({value.content!r}, has id: {value.id is not None})"
    if isinstance(value, dict):
        # forkpoint does not tell tracers that it is LangGraph.
        kept = [key for key in value if (key, value[key]) != ("ls_integration", "langgraph")]
        return {key: brief(value[key]) for key in kept}
    if hasattr(value, "_asdict"):
        return brief(value._asdict())
    return type(value)(map(brief, value)) if isinstance(value, list | tuple) else value


def talker(api, place):
    llm = model()

    def speak(state):
        return {"messages": [llm.invoke(state["messages"])]}

    @api.task
    def draft(messages):
        return llm.invoke(messages)

    inner = chain(api, api.MessagesState, speak)
    node = {
        "node": speak,
        "subgraph": inner,
        "called": lambda state: inner.invoke({**state}),
        "task": lambda state: {"messages": [draft(state["messages"]).result()]},
        "silenced": lambda state: {
            "messages": llm.with_config(tags=[api.TAG_NOSTREAM]).invoke("hi")
        },
        "whole": lambda state: {"messages": [AIMessage("whole"), HumanMessage("too")]},
        "command": lambda state: api.Command(update={"messages": [AIMessage("whole")]}),
        "tuple": lambda state: {"messages": [("ai", "bare")]},
        "echo": lambda state: state,
        "runnable": RunnableLambda(speak),
    }[place]
    return chain(api, api.MessagesState, ("talk", node), checkpointer=api.MemorySaver())


PLACES = [
    "node",
    "subgraph",
    "called",
    "task",
    "silenced",
    "whole",
    "command",
    "tuple",
    "echo",
    "runnable",
]


@pytest.mark.parametrize("subgraphs", [False, True])
@pytest.mark.parametrize("place", PLACES)
@on_both
def test_messages_stream(api, place, subgraphs):
    graph, config = talker(api, place), thread(tags=["mine"], metadata={"user": "ann"})
    return brief(
        list(graph.stream(HELLO, config, stream_mode=["messages", "values"], subgraphs=subgraphs))
    )


@on_both
def test_messages_stream_async_v2(api):
    llm = model()

    async def speak(state):
        return {"messages": [await llm.ainvoke(state["messages"])]}

    async def main():
        graph = chain(api, api.MessagesState, ("inner", chain(api, api.MessagesState, speak)))
        stream = graph.astream(HELLO, stream_mode="messages", subgraphs=True, version="v2")
        return [chunk async for chunk in stream]

    return brief(asyncio.run(main()))


@pytest.mark.parametrize("mode", ["updates", "tasks", "history"])
@pytest.mark.parametrize(
    "written",
    [
        lambda: [("ai", "hi")],
        lambda: [{"role": "ai", "content": "hi"}],
        lambda: "hi",
        lambda: [AIMessage("hi")],
        lambda: AIMessage("hi"),
    ],
    ids=["tuple", "dict", "text", "messages", "message"],
)
@on_both
def test_how_written_messages_are_shown(api, written, mode):
    node = "say", lambda state: {"messages": written()}
    graph = chain(api, api.MessagesState, node, checkpointer=api.MemorySaver())
    if mode != "history":
        return [brief(chunk) for chunk in graph.stream(HELLO, thread(), stream_mode=mode)]
    graph.invoke(HELLO, thread())
    return brief([task.result for snapshot in history(graph, thread()) for task in snapshot.tasks])


@pytest.mark.parametrize("subgraphs", [False, True])
@pytest.mark.parametrize("called", [False, True])
@on_both
def test_custom_chunks_from_a_subgraph(api, called, subgraphs):
    def inner(state, writer):
        writer("parameter")
        api.get_stream_writer()("function")

    child = chain(api, api.MessagesState, inner)
    node = (lambda state: child.invoke({**state})) if called else child
    graph = chain(api, api.MessagesState, ("child", node), ("outer", inner))
    return list(graph.stream(HELLO, stream_mode="custom", subgraphs=subgraphs))


class RunTree(BaseCallbackHandler):
    def __init__(self):
        self.paths, self.events = {None: ""}, []

    def on_chain_start(self, serialized, inputs, *, run_id, parent_run_id=None, **details):
        self.paths[run_id] = f"{self.paths[parent_run_id]}/{details.get('name')}"
        # These tags number the parts of the sequence that LangGraph wraps around a node.
        tags = sorted(tag for tag in details["tags"] if not tag.startswith("seq:step:"))
        metadata = details["metadata"]
        self.events.append({"start": self.paths[run_id], "tags": tags, "metadata": metadata})

    on_chat_model_start = on_chain_start

    def on_chain_end(self, outputs, *, run_id, **details):
        self.events.append({"end": self.paths[run_id], "outputs": brief(outputs)})

    def on_chain_error(self, error, *, run_id, **details):
        self.events.append({"error": self.paths[run_id], "raised": error})


@pytest.mark.parametrize("place", ["node", "subgraph", "called", "task", "runnable"])
@on_both
def test_run_tree(api, place):
    tree = RunTree()
    talker(api, place).invoke(HELLO, thread(callbacks=[tree], tags=["mine"], run_name="top"))
    return brief(tree.events)


@pytest.mark.parametrize("ending", ["route", "interrupt", "failure"])
@on_both
def test_run_tree_of_other_endings(api, ending):
    def work(state):
        if ending == "failure":
            raise ValueError("no")
        return {"n": api.interrupt("?") if ending == "interrupt" else 1}

    def choose(state):
        return api.END

    builder = api.StateGraph(dict).add_node(work).add_edge(api.START, "work")
    graph, tree = builder.add_conditional_edges("work", choose).compile(name="g"), RunTree()
    attempt(graph.invoke, {"n": 0}, {"callbacks": [tree]})
    # Sorted, because forkpoint ends a node's run before its router's and LangGraph after.
    return sorted(brief(tree.events), key=lambda event: next(iter(event.items())))


def random_chat(api, rng, given_id, prefix=""):
    """Nodes, subgraphs and Sends that pass messages on, under one of three kinds of key."""
    kinds = [Annotated[list, api.add_messages], Annotated[list, operator.add], list]
    builder, previous = api.StateGraph(TypedDict("S", {"messages": rng.choice(kinds)})), api.START
    for name in (prefix + letter for letter in "ab"):
        sent = [api.Send(name, {"messages": [HumanMessage("sent", id=given_id)]})]
        actions = [
            lambda s, name=name: {"messages": [AIMessage(name, id=given_id)]},
            lambda s, name=name: {"messages": [*s["messages"], AIMessage(name, id=given_id)]},
            lambda s, name=name: {"messages": [model(name).invoke("hi")]},
            lambda s: {"messages": copy.deepcopy(s["messages"])},
        ]
        is_subgraph = not prefix and rng.random() < 0.4
        action = random_chat(api, rng, given_id, name) if is_subgraph else rng.choice(actions)
        builder.add_node(name, action)
        route = rng.choice([name, name, sent])
        builder.add_conditional_edges(previous, lambda s, route=route: route)
        previous = name
    return builder.compile()


@pytest.mark.parametrize("seed", range(24))
@on_both
def test_which_messages_are_streamed(api, seed):
    given_id, nested = [None, None, ""][seed % 3], seed % 2 == 0
    graph = random_chat(api, random.Random(seed), given_id)
    given = {"messages": [HumanMessage("hello", id=given_id)]}
    chunks = graph.stream(given, stream_mode="messages", subgraphs=nested)
    pairs = [chunk[1] if nested else chunk for chunk in chunks]
    return [[(message.content, metadata["langgraph_node"]) for message, metadata in pairs]]


@on_both
def test_the_ids_of_a_config_are_stream_metadata(api):
    answer = "answer", lambda state: {"messages": [AIMessage("hi")]}
    graph = chain(api, api.MessagesState, answer, checkpointer=api.MemorySaver())
    graph.invoke(HELLO, thread())
    at = {**history(graph, thread())[1].config["configurable"], "assistant_id": "clerk"}
    ((_, metadata),) = graph.stream(None, {"configurable": at}, stream_mode="messages")
    return brief(metadata), metadata["checkpoint_id"] == at["checkpoint_id"]
