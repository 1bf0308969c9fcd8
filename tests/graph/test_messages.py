import copy
import operator
import random
import subprocess
import sys

import pytest
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, RemoveMessage
from langgraph.graph.message import add_messages as reference

from forkpoint.graph import START, MessagesState, StateGraph
from forkpoint.graph.message import REMOVE_ALL_MESSAGES, add_messages

IDS = ["", *"abcdef"]


def human(id, content="hello"):
    return HumanMessage(content, id=id)


def ids(messages):
    return [message.id for message in messages]


def run_python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_appending_makes_a_new_list_of_the_same_objects():
    old, new = [human("a"), human("b")], human("c")
    result = add_messages(old, new)
    assert ids(result) == ["a", "b", "c"]
    assert all(map(operator.is_, result, [*old, new]))
    assert ids(old) == ["a", "b"]
    assert add_messages(old, []) is not old


def test_a_known_id_is_replaced_where_it_stands():
    old = [human("a"), human("b")]
    result = add_messages(old, human("a", "edited"))
    assert [message.content for message in result] == ["edited", "hello"]
    assert result[1] is old[1]
    assert old[0].content == "hello"


def test_an_id_edited_in_place_is_seen():
    old = add_messages([], [human("a"), human("b")])
    old[0].id = "z"
    assert ids(add_messages(old, human("z"))) == ["z", "b"]


def test_a_list_edited_between_calls_is_seen():
    old = add_messages([], [human("a"), human("b"), human("c")])
    old[1] = human("z")
    assert ids(add_messages(old, human("z"))) == ["a", "z", "c"]
    old[1] = "shorthand"
    assert add_messages(old, human("b"))[1].content == "shorthand"


def test_shorthand_and_chunks_become_messages_with_distinct_ids():
    result = add_messages(
        [human(None)], ["hi", ("ai", "yes"), {"role": "user", "content": "no"}, AIMessageChunk("x")]
    )
    assert [message.type for message in result] == ["human", "human", "ai", "human", "ai"]
    assert len(set(ids(result)) - {None}) == 5


def test_removal():
    old = [human("a"), human("b")]
    assert ids(add_messages(old, RemoveMessage(id="a"))) == ["b"]
    assert ids(add_messages(old, [RemoveMessage(id=REMOVE_ALL_MESSAGES), human("c")])) == ["c"]
    with pytest.raises(ValueError, match="'nope'"):
        add_messages(old, RemoveMessage(id="nope"))


def test_a_partial_call_applies_the_openai_format():
    call = AIMessage([{"type": "tool_use", "id": "t", "name": "look", "input": {"q": 1}}])
    (result,) = add_messages(format="langchain-openai")([], call)
    assert result.content == ""
    assert result.tool_calls[0]["args"] == {"q": 1}


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="'right'"):
        add_messages([human("a")], None)
    with pytest.raises(ValueError, match="'yaml'"):
        add_messages([], "hi", format="yaml")


def random_item(rng):
    id, text = rng.choice([*IDS, None]), f"text {rng.random()}"
    weighted = {
        8: [human(id, text), AIMessage(text, id=id)],
        3: [RemoveMessage(id=rng.choice(IDS)), AIMessageChunk(text, id=id)],
        2: [text, ("ai", text), {"role": "user", "content": text, "id": id}],
        1: [RemoveMessage(id=REMOVE_ALL_MESSAGES), human(id, [{"type": "text", "text": text}])],
    }
    return rng.choice([item for weight, items in weighted.items() for item in items * weight])


def random_side(rng):
    if rng.random() < 0.2:
        return random_item(rng)
    return [random_item(rng) for _ in range(rng.randrange(5))]


def outcome(reducer, sides, format):
    try:
        result = reducer(*copy.deepcopy(sides), format=format)
    except ValueError:
        return ValueError
    given = [*IDS, None, REMOVE_ALL_MESSAGES]
    return [
        (type(message), message.id if message.id in given else "fresh", message.content)
        for message in result
    ]


@pytest.mark.parametrize("format", [None, "langchain-openai"])
@pytest.mark.slow
def test_random_merges_match_langgraph(format):
    rng = random.Random(7)
    for _ in range(1500):
        sides = random_side(rng), random_side(rng)
        assert outcome(add_messages, sides, format) == outcome(reference, sides, format), sides


def test_a_long_conversation_matches_langgraph():
    rng = random.Random(11)
    ours, theirs = [], []
    for step in range(500):
        update = human(str(step))
        if ours and rng.random() < 0.3:
            known = rng.choice(ours).id
            update = rng.choice([RemoveMessage(id=known), human(known, f"edit {step}")])
        ours, theirs = add_messages(ours, update), reference(theirs, update)
        assert ours == theirs


def test_inspecting_the_schema_does_not_load_langchain():
    code = """
import sys, typing
from forkpoint.graph.message import MessagesState, add_messages
class Mine(MessagesState):
    count: int
for schema in MessagesState, Mine:
    hint = typing.get_type_hints(schema, include_extras=True)["messages"]
    assert hint.__metadata__ == (add_messages,)
print("langchain_core" in sys.modules)
"""
    assert run_python(code) == "False\n"


def test_a_missing_langchain_names_the_extra():
    code = """
import sys
sys.modules["langchain_core"] = None
from forkpoint.graph.message import add_messages
from forkpoint.errors import MissingExtraError
try:
    add_messages([], "hi")
except MissingExtraError as error:
    print(error)
"""
    assert "forkpoint[langchain]" in run_python(code)


def test_a_role_and_text_pair_may_be_a_list(saver, config):
    builder = StateGraph(MessagesState).add_node("idle", lambda state: None).add_edge(START, "idle")
    (message,) = builder.compile(saver).invoke({"messages": [["user", "lamp"]]}, config)["messages"]
    assert (message.type, message.content) == ("human", "lamp")
