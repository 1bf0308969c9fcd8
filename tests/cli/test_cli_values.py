import enum
import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
from langchain_core.messages import HumanMessage

from forkpoint.cli.text import safe
from forkpoint.cli.values import plain, render


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Order:
    day: date
    price: Decimal


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Order(date(2026, 1, 2), Decimal("1.10")), {"day": "2026-01-02", "price": "1.10"}),
        ((Colour.RED, {2, 1}, b"hi", float("nan")), ["red", [1, 2], "aGk=", "nan"]),
        ({1: "a"}, {"1": "a"}),
        ({1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
    ],
)
def test_values_become_strict_json(value, expected):
    assert json.loads(json.dumps(plain(value), allow_nan=False)) == expected


def test_people_see_the_type_of_a_value_that_json_lacks():
    assert render([Decimal("1.10"), "1.10"], 80).plain == "[Decimal('1.10'), '1.10']"


def test_a_long_conversation_shows_both_ends():
    shown = render([HumanMessage(f"m{n}") for n in range(100)], 80).plain
    assert "{'human': 'm0'}" in shown
    assert "... 84 more" in shown
    assert "{'human': 'm99'}" in shown


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("postgresql://app:p@ss/w@db/x", "postgresql://app:***@db/x"),
        ("see https://app:pw@example.com/a", "see https://app:***@example.com/a"),
        ("host=db password='a b' user=app", "host=db password=*** user=app"),
        ("http://example.com:80/@me", "http://example.com:80/@me"),
    ],
)
def test_passwords_are_masked(given, shown):
    assert safe(given) == shown
