"""What a schema says beside its keys: defaults, aliases, and names that only a checker sees."""

import operator
import sys
import warnings
from dataclasses import dataclass, field, make_dataclass
from typing import Annotated, Literal, TypedDict

import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field, create_model
from pydantic.alias_generators import to_camel

from forkpoint.errors import ForkpointWarning
from forkpoint.func import entrypoint, task
from forkpoint.graph import START, StateGraph
from forkpoint.types import Command

Sum, Log = Annotated[int, operator.add], Annotated[list, operator.add]


@pytest.mark.parametrize(
    "schema",
    [
        create_model("S", credits=(Sum, 10)),
        create_model("S", credits=(Log, Field(default_factory=lambda: [1]))),
        create_model("S", credits=(Annotated[int | None, operator.add], 10)),
        make_dataclass("S", [("credits", Sum, 10)]),
        make_dataclass("S", [("credits", Log, field(default_factory=lambda: [1]))]),
    ],
)
def test_a_default_that_a_reducer_ignores_is_warned_about(schema):
    with pytest.warns(ForkpointWarning, match="'credits'") as caught:
        StateGraph(schema)
    assert [warning.filename for warning in caught] == [__file__]


def test_an_empty_default_is_not():
    class Model(BaseModel):
        required: Sum
        total: Sum = 0
        log: Log = Field(default_factory=list)
        plain: int = 10

    @dataclass
    class Record:
        required: Sum
        log: Log = ()
        maybe: Log = None

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        StateGraph(Model, input_schema=Record)
    assert caught == []


class Camel(BaseModel, alias_generator=to_camel):
    user_name: str


@pydantic.dataclasses.dataclass
class Checked:
    user_name: str = Field(alias="who")


def aliased(**options):
    return create_model("S", user_name=(str, Field(**options)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("schema", "given"),
    [
        (aliased(alias="who"), {"who": "ada"}),
        (aliased(alias="who"), {"user_name": "ada"}),
        (aliased(validation_alias="who"), {"who": "ada"}),
        (aliased(validation_alias=AliasChoices("who", "login")), {"login": "ada"}),
        (aliased(validation_alias=AliasPath("users", 0)), {"users": ["ada"]}),
        (Camel, {"userName": "ada"}),
        (Checked, {"who": "ada"}),
    ],
)
def test_input_is_taken_by_alias(schema, given):
    builder = StateGraph(schema).add_node("shout", lambda s: {"user_name": s.user_name.upper()})
    assert builder.add_edge(START, "shout").compile().invoke(given) == {"user_name": "ADA"}


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from 3.14")
def test_annotations_may_name_what_is_imported_only_for_type_checking():
    def add(old: Unseen, new: Unseen) -> Unseen:  # noqa: F821
        return old + new

    class State(TypedDict):
        total: Annotated[int, add]

    def first(state: Unseen, config: Unseen) -> Command[Literal["second"]]:  # noqa: F821
        return Command(update={"total": 1}, goto="second")

    def second(state: State) -> dict[str, Unseen]:  # noqa: F821
        return {"total": 2}

    def router(state: Unseen) -> Literal["first"]:  # noqa: F821
        return "first"

    builder = StateGraph(State).add_node(first).add_node(second)
    assert builder.add_conditional_edges(START, router).compile().invoke({}) == {"total": 3}
    assert list(builder.nodes["first"].destinations) == ["second"]

    @task
    def double(number: Unseen) -> Unseen:  # noqa: F821
        return 2 * number

    @entrypoint()
    def main(number: Unseen, previous: Unseen = None) -> Unseen:  # noqa: F821
        return double(number).result()

    assert main.invoke(2) == 4
