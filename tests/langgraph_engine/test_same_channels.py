"""DeltaChannel and TranscriptChannel, on InMemorySaver and on ForkpointSaver."""

import asyncio
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.channels import (
    DeltaChannel,
)
from langgraph.channels.transcript import TranscriptChannel
from langgraph.graph import START
from langgraph.types import Command, Overwrite, interrupt

from forkpoint.langgraph import attach
from support.savers import THREAD, history, in_a_row, like_in_memory, savers

durabilities = pytest.mark.parametrize("durability", ["sync", "async", "exit"])


def extend(old, writes):
    return [*old, *(item for write in writes for item in write)]


def delta_program(frequency):
    class State(TypedDict):
        log: Annotated[list, DeltaChannel(extend, snapshot_frequency=frequency)]

    def ask(state):
        return {"log": [interrupt(len(state["log"]))]}

    def last(state):
        return {"log": Overwrite(["reset"]) if state["log"][-1] == "wipe" else ["last"]}

    inner = in_a_row(State, ask).compile()
    builder = in_a_row(State, ("first", lambda state: {"log": ["first"]}), ("inner", inner), last)
    return builder.add_node("side", lambda state: {"log": ["side"]}).add_edge(START, "side")


def delta_story(graph, durability):
    def run(given, config=THREAD):
        return graph().invoke(given, config, durability=durability)

    for given in ({"log": ["a"]}, Command(resume="b"), {"log": ["c"]}, Command(resume="wipe")):
        yield run(given)
    graph().update_state(THREAD, {"log": ["edit"]})
    yield run({"log": ["d"]})
    yield run(Command(resume="e", update={"log": ["with"]}))
    for old in history(graph())[2:9:3]:
        yield run(None, old.config)
        yield run(None, graph().update_state(old.config, {"log": ["fork"]}, as_node="first"))
        yield run(Command(resume="f"))
    yield [(state.values, state.next) for state in history(graph())]


@durabilities
@pytest.mark.parametrize("frequency", [2, 1000])
@like_in_memory
def test_delta_channel(saver, frequency, durability):
    builder = delta_program(frequency)
    yield from delta_story(lambda: builder.compile(saver()), durability)
    yield history(builder.compile(saver()))


@durabilities
@pytest.mark.parametrize("frequency", [2, 1000])
def test_delta_channel_under_attach(frequency, durability):
    builder, theirs, ours = delta_program(frequency), savers("reference"), savers("warm")
    attached = attach(builder.compile(), ours())
    stories = (
        [seen if isinstance(seen, list) else seen["log"] for seen in delta_story(g, durability)]
        for g in (lambda: builder.compile(theirs()), lambda: attached)
    )
    assert next(stories) == next(stories)


@durabilities
@like_in_memory
def test_transcript_channel(saver, durability):
    class State(TypedDict):
        messages: Annotated[list, TranscriptChannel]

    def reply(state):
        return {"messages": [AIMessage(interrupt("?"), id=f"r{len(state['messages'])}")]}

    builder = in_a_row(State, ("inner", in_a_row(State, reply).compile()))
    for id in "ab":
        for given in ({"messages": [HumanMessage(id, id=id)]}, Command(resume=id)):
            yield builder.compile(saver()).invoke(given, THREAD, durability=durability)
    graph = builder.compile(saver())
    old = history(graph)[1].config
    graph.update_state(THREAD, {"messages": [RemoveMessage("a"), HumanMessage("new", id="b")]})
    graph.update_state(
        graph.update_state(old, None, "__copy__"), {"messages": [AIMessage("", id="z")]}, START
    )
    yield asyncio.run(graph.ainvoke(None, old, durability=durability))
    yield history(builder.compile(saver()))
