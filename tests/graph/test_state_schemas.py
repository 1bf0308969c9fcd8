"""The kinds of state schema, and the keys that they declare."""

import dataclasses
import operator
from typing import Annotated, TypedDict

import pydantic
import pytest
import typing_extensions

from forkpoint.errors import ForkpointWarning
from forkpoint.graph import StateGraph
from forkpoint.types import GraphOutput, interrupt
from support.calling_styles import ask, node

Total = Annotated[int, operator.add]


class Extended(typing_extensions.TypedDict):
    total: typing_extensions.NotRequired[Total]


@dataclasses.dataclass
class Plain:
    total: Total


class Checked(pydantic.BaseModel):
    total: Total
    label: str = "unwritten"


@pytest.mark.parametrize(("schema", "kind"), [(Extended, dict), (Plain, Plain), (Checked, Checked)])
def test_nodes_get_the_schemas_type_and_state_carries_over(rig, schema, kind):
    builder = rig.build("START>a", schema, a=lambda state: {"total": int(type(state) is kind)})
    thread = rig.thread(builder)
    assert thread.invoke({"total": 10}) == {"total": 11}
    assert thread.invoke({"total": 100}) == thread.state().values == {"total": 112}


@pytest.mark.parametrize(
    ("schema", "given", "returned", "result"),
    [
        (dict, {"x": 1}, {"y": 2}, {"y": 2}),
        (int, 1, 0, 0),
        (Annotated[list, operator.add], [1], [2], [1, 2]),
    ],
)
def test_the_state_can_be_one_bare_value(rig, schema, given, returned, result):
    thread = rig.thread(rig.build("START>a", schema, a=lambda state: interrupt("go") and returned))
    thread.invoke(given)
    assert thread.answer("yes") == thread.state().values == result


def test_pydantic_state_is_validated_on_entry_and_can_be_repaired(rig):
    nodes = {"a": lambda state: {"label": 7}, "b": lambda state: None}
    thread = rig.thread(rig.build("START>a>b", Checked, **nodes))
    with pytest.raises(pydantic.ValidationError):
        thread.invoke({"total": 1})
    thread.update({"label": "seven"})
    assert thread.resume(version="v2") == GraphOutput(Checked(total=1, label="seven"))


def test_the_first_write_bypasses_a_reducer_whose_type_has_no_empty_value(rig):
    class State(TypedDict):
        total: Annotated[int | None, operator.sub]

    thread = rig.thread(rig.build("START>a", State, a=lambda state: {"total": 3}))
    assert thread.invoke({"total": 10}) == {"total": 7}


def test_a_run_that_writes_nothing_returns_none(rig):
    assert rig.thread(rig.build("START>a", a=lambda state: None)).invoke({}) is None


def test_input_output_and_private_schemas(rig):
    class Question(TypedDict):
        question: str

    class Reply(TypedDict):
        reply: str

    class Notes(TypedDict):
        notes: str

    builder = rig.build(
        "START>a>b",
        StateGraph(Extended, input_schema=Question, output_schema=Reply),
        a=node(lambda state: {"notes": state["question"].upper()}, input_schema=Question),
        b=node(lambda state: {"reply": repr(state)}, input_schema=Notes),
    )
    assert rig.thread(builder).invoke({"question": "why"}) == {"reply": "{'notes': 'WHY'}"}


@pytest.mark.parametrize("source", ["input", "node", "update"])
def test_an_undeclared_key_is_dropped_with_one_warning(rig, source):
    def stray(where):
        return {"item": 1, "itme": 2} if where == source else {"item": 1}

    thread = rig.thread(rig.build("START>a>gate", a=lambda state: stray("node"), gate=ask("go")))

    def use_twice():
        for _ in range(2):
            thread.invoke(stray("input"))
            thread.update(stray("update"))

    with pytest.warns(ForkpointWarning, match="'itme'") as caught:
        use_twice()
    assert len(caught) == 1
    assert thread.state().values == {"trail": [], "item": 1}


@pytest.mark.filterwarnings("error")
def test_keys_that_a_subgraph_does_not_share_are_no_mistake(rig):
    inner = rig.build("START>a", Extended, a=lambda state: {"total": 1}).compile()
    assert rig.thread(rig.build("START>inner", inner=inner)).start(item=1) == {
        "trail": [],
        "item": 1,
    }
