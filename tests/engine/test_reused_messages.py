"""A turn reuses the last turn's message objects only where nobody can tell."""

import weakref
from copy import deepcopy

import pytest
from langchain_core.messages import AIMessage

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.graph import START, MessagesState, StateGraph

T = {"configurable": {"thread_id": "t"}}

PARTS = {
    "message": lambda message: message,
    "fields": vars,
    "fields_set": lambda message: message.model_fields_set,
    "extra": lambda message: message.model_extra,
    "empty dict": lambda message: message.additional_kwargs,
    "list": lambda message: message.tool_calls,
    "nested dict": lambda message: message.tool_calls[0]["args"],
    "nested empty list": lambda message: message.tool_calls[0]["args"]["tags"],
}


def edit(message):
    message.id = "edited"
    message.more = 1
    message.name = "edited"
    message.additional_kwargs["edited"] = True
    message.tool_calls[0]["args"]["tags"].append("edited")
    message.tool_calls.append(message.tool_calls[0].copy())


def first_message():
    call = {"name": "search", "id": "1", "args": {"tags": []}}
    return AIMessage("first", id="first", tool_calls=[call])


def conversation(act):
    """A thread whose first message has been loaded once. `act` gets that message in each turn."""

    def bot(state):
        act(state["messages"][0], state["messages"][-1].content)
        return {"messages": [AIMessage("reply")]}

    graph = StateGraph(MessagesState).add_node(bot).add_edge(START, "bot").compile(MemorySaver())
    graph.invoke({"messages": [first_message()]}, T)
    return graph, lambda text: graph.invoke({"messages": [text]}, T)["messages"][0]


def test_a_message_that_nobody_holds_is_used_again():
    graph, say = conversation(lambda *_: None)
    loaded = weakref.ref(say("a"))
    graph.get_state(T)
    assert say("b") is loaded()
    assert loaded() == first_message()


@pytest.mark.parametrize("holder", ["caller", "node"])
@pytest.mark.parametrize("part", PARTS)
def test_what_someone_holds_is_not_edited_by_a_later_turn(part, holder):
    held = []

    def act(message, text):
        if text == "hold" and holder == "node":
            held.append(PARTS[part](message))
        elif text == "edit":
            edit(message)

    graph, say = conversation(act)
    held += [PARTS[part](say("hold"))][: holder == "caller"]
    before = deepcopy(held)
    say("edit")
    assert held == before != []
    assert graph.get_state(T).values["messages"][0].name == "edited"


@pytest.mark.parametrize(
    "change",
    [
        edit,
        lambda message: setattr(message, "content", "edited"),
        lambda message: message.tool_calls[0]["args"]["tags"].append(1),
        lambda message: message.response_metadata.update(a=1),
    ],
)
def test_a_callers_edit_to_a_result_does_not_reach_the_next_turn(change):
    graph, say = conversation(lambda *_: None)
    change(say("a"))
    assert say("b") == graph.get_state(T).values["messages"][0] == first_message()


def test_an_edit_to_a_reused_message_is_recorded_in_its_step():
    graph, say = conversation(lambda message, text: text == "edit" and edit(message))
    for text in ("a", "b", "edit"):
        say(text)
    names = [state.values["messages"][0].name for state in graph.get_state_history(T, limit=2)]
    assert (names, say("c").name) == (["edited", None], "edited")
