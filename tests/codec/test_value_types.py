"""Values come back exactly, type and all, or are refused with the path to the culprit."""

import copy
import dataclasses
import datetime as dt
import enum
import ipaddress
import re
import threading
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import numpy as np
import pydantic
import pytest
from langchain_core import messages as lc
from langchain_core.documents import Document
from pydantic import v1

from forkpoint.codec import Classes, Mirror, equal, freeze, pack, thaw, unpack
from forkpoint.errors import UnstorableValueError

T = TypeVar("T")
Colour = enum.Enum("Colour", {"RED": "red", "PAIR": (1, 2)})
Level = enum.IntEnum("Level", {"HIGH": 2})
Mood = enum.StrEnum("Mood", {"CALM": "calm"})
Access = enum.Flag("Access", "READ WRITE")


class Point(NamedTuple):
    x: Any
    y: Any = 0


@dataclasses.dataclass
class Box(Generic[T]):
    content: T
    total: int = dataclasses.field(init=False, default=0)


@dataclasses.dataclass(frozen=True, slots=True)
class Sealed:
    content: Any


@pydantic.dataclasses.dataclass
class Checked:
    count: int


class Page(pydantic.BaseModel, Generic[T], extra="allow"):
    items: list[T]
    cursor: str | None = pydantic.Field(None, alias="next")
    _hits: int = 0


class Doubling(pydantic.BaseModel, frozen=True):
    n: int

    @pydantic.field_validator("n")
    @classmethod
    def double(cls, n):
        return 2 * n


class Names(pydantic.RootModel[list[str]]):
    _note: str = ""


class Legacy(v1.BaseModel, extra="allow"):
    a: int = 1
    b: Any = None
    _hits: int = v1.PrivateAttr(3)


class Note(lc.HumanMessage):
    author: str = ""


class QuotaError(Exception):
    def __init__(self, *, left):
        super().__init__(f"{left} left")
        self.left = left


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


Bag, Stack, Label, Blob, Count, Ratio, Tags, Pair, Ranked, Tally = (
    type(name, (base,), {"__module__": __name__})
    for name, base in {
        "Bag": dict, "Stack": list, "Label": str, "Blob": bytes, "Count": int, "Ratio": float,
        "Tags": set, "Pair": tuple, "Ranked": OrderedDict, "Tally": Counter,
    }.items()
)  # fmt: skip


def having(obj, **attributes):
    for name, value in attributes.items():
        setattr(obj, name, value)
    return obj


PARIS = dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
CALL = {"name": "search", "args": {"q": ["a"]}, "id": "c1"}
SAMPLES = [
    None, True, 2**63, 2**64, -(2**63) - 1, 10**30, 0.1, -0.0, float("nan"), float("inf"), 1 + 2j,
    "é🙂\0", "a\ud800b", {"\ud800": ["\udfff"]}, b"\0\xff", bytearray(b"a"), (), (1, (2,)), {1, 2},
    frozenset({(1, 2)}), {1: "a", (1, 2): "b", None: 0}, {Mood.CALM: 1}, {"b": 1, "a": 2},
    range(1, 9, 2), Decimal("1.10"), Decimal("-0E+3"), Fraction(1, 3), uuid.UUID(int=7),
    PARIS, PARIS.date(), PARIS.timetz(), PARIS.replace(tzinfo=None), PARIS.astimezone(dt.UTC),
    dt.timedelta(-1, 2, 3), dt.timezone(dt.timedelta(hours=2), "EET"), PARIS.tzinfo,
    pydantic.TypeAdapter(dt.datetime).validate_python("2024-01-01T00:00:00+02:00"),
    defaultdict(list, a=[1]), defaultdict(None, {1: 2}), OrderedDict(b=1, a=2), Counter("aab"),
    deque([1]), deque([1], maxlen=2), deque(maxlen=0), SimpleNamespace(a=[1]),
    Path("a/b"), PurePosixPath("/a"), PureWindowsPath("c:/a"), re.compile(b"a"),
    re.compile("a+", re.IGNORECASE), re.IGNORECASE | re.MULTILINE,
    ipaddress.ip_address("::1"), ipaddress.ip_network("10.0.0.0/8"),
    ipaddress.ip_interface("10.0.0.1/8"), Colour.RED, Colour.PAIR, Level.HIGH, Mood.CALM,
    Access.READ | Access.WRITE, Access(0), Point(1, [2]), Box(Box([1])), Box[int](1),
    having(Box(1), total=119, note="x"), Sealed((1,)), Checked(1), Doubling(n=2),
    Page(items=[]), having(Page[int](items=[1], next="n", spare=(1,)), _hits=5),
    Page.model_construct(), having(Names(["a"]), _note="n"), pydantic.RootModel[int](1),
    having(Legacy(b=Legacy(), c=2), _hits=9), Document("text", metadata={"page": 1}),
    pydantic.HttpUrl("https://example.com/a?b"), pydantic.PostgresDsn("postgres://a:1,b:2/db"),
    pydantic.ByteSize(5), pydantic.NameEmail("A", "a@example.com"),
    having(Bag(a=1), note=[1]), Stack([1]), Label("a"), Blob(b"a"), Count(3), Ratio(0.5), Tags({1}),
    Pair((1, 2)), Ranked(b=1, a=2), Tally("aab"), AttrDict(a=1),
    ValueError("bad", 1), QuotaError(left=2), FileNotFoundError(2, "gone", "a.txt"), OSError("x"),
    UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), ExceptionGroup("all", [KeyError("k")]),
    np.arange(6, dtype=">i2").reshape(2, 3), np.arange(6.0).reshape(2, 3).T, np.arange(9)[::2],
    np.array(1.5), np.zeros((0, 2)), np.array(["a", "bc"]), np.array([(1, 2.0)], "i4,f4"),
    np.array(["2024-01-01"], "M8[D]"), np.float32(0.1), np.float64(1), np.bool_(True), np.int8(1),
    np.str_(""), np.bytes_(b"a"), np.datetime64(1, "s"),
    lc.HumanMessage("hi"), lc.SystemMessage("be brief", name=None, id="s"), lc.RemoveMessage("m1"),
    lc.AIMessage([{"type": "text", "text": "a"}], tool_calls=[CALL], response_metadata={"n": 1}),
    lc.ToolMessage("ok", tool_call_id="c1", artifact=(1, 2), status="error"),
    lc.AIMessageChunk("a"), lc.ChatMessage("a", role="r"), lc.FunctionMessage("a", name="f"),
    lc.HumanMessage("hi", mood="calm"), Note("hi", author="a"),
]  # fmt: skip


def stored(value):
    return unpack(pack(freeze(value, "value")))


def observed(value):
    """What a user can see of a value, including the parts that its repr leaves out."""
    attributes = dict(getattr(value, "__dict__", {}))
    attributes.pop("__orig_class__", None)
    hidden = [getattr(value, name, None) for name in ("__pydantic_private__", "_hits", "fold")]
    fields_set = "__fields_set__" if isinstance(value, v1.BaseModel) else "model_fields_set"
    given = getattr(value, fields_set, ())
    return type(value), ascii(value), str(value), ascii(attributes), hidden, sorted(given)


@pytest.mark.parametrize("value", SAMPLES, ids=lambda value: type(value).__name__)
def test_value_comes_back_exactly(value):
    image = stored(value)
    # The second item takes the shorter way that a repeated class has.
    for back in [thaw(image, Classes(), strict=True), *thaw([image, image], Classes())]:
        assert observed(back) == observed(value)
        assert equal(freeze(back, "value"), image)


@pytest.mark.parametrize("value", SAMPLES, ids=lambda value: type(value).__name__)
def test_a_loaded_value_is_not_mistaken_for_an_edited_one(value):
    for image in (stored(value), stored([value, value])):
        mirror = Mirror("value")
        back = mirror.load(image, Classes())
        assert mirror.capture(back) is image


@pytest.mark.parametrize("secret", [pydantic.SecretStr("s"), pydantic.SecretBytes(b"s")])
def test_secrets_keep_their_value(secret):
    assert thaw(stored(secret), Classes()) == secret


def test_arrays_and_views_come_back_writable():
    array, view = thaw(stored([np.arange(3), memoryview(bytearray(b"ab"))]), Classes())
    array[0] = view[0] = 7
    assert (array.tolist(), view.tolist()) == ([7, 1, 2], [7, 98])


def test_thawed_value_shares_nothing_with_its_image():
    image = freeze([{"a": [1]}, lc.AIMessage(["x"]), lc.AIMessage(["x"]), Box([1])], "value")
    before = copy.deepcopy(image)
    plain, first, second, box = thaw(image, Classes())
    for items in (plain["a"], first.content, second.content, second.tool_calls, box.content):
        items.append(2)
    assert image == before


def test_a_message_costs_little_more_than_its_text():
    assert len(pack(freeze(lc.AIMessage("x" * 100, id="m1"), "value"))) < 135


def test_sets_are_stored_in_one_order():
    assert pack(freeze({0, 8, "a", (1,)}, "value")) == pack(freeze({(1,), "a", 8, 0}, "value"))


def test_the_stored_format_does_not_drift():
    value = [(1,), {2}, {3: 4}, 2**64, dt.date(2024, 1, 2), lc.AIMessage("a", id="m")]
    assert pack(freeze(value, "value")) == (
        b"\x96\x92\xc7\x00\x01\x01\x92\xc7\x00\x02\x02\x93\xc7\x00\x05\x03\x04"
        b"\xc7\x09\x00\x01\x00\x00\x00\x00\x00\x00\x00\x00\x92\xd6\x09date\xaa2024-01-02"
        b"\x92\xc7\x09\x0bAIMessage\x82\xa7content\xa1a\xa2id\xa1m"
    )


@pytest.mark.parametrize(
    ("value", "path"),
    [
        ([0, Box(threading.Lock())], "[1].content is of type _thread.lock"),
        ({"a": {7: (len,)}}, "['a'][7][0] is of type builtin_function_or_method"),
        (Page(items=[], client=object()), ".client is of type object"),
        (Bag(a=int), "['a'] is of type type"),
        (ValueError(object()), ".args[0] is of type object"),
        ({object()}, "<an item> is of type object"),
        (np.ma.array([1]), " is of type numpy.ma.MaskedArray"),
    ],
)
def test_refusal_names_the_path_the_type_and_the_way_out(value, path):
    with pytest.raises(UnstorableValueError, match="register_type") as refusal:
        freeze(value, "state['items']")
    assert str(refusal.value).startswith(f"state['items']{path}")


@pytest.mark.parametrize(
    ("value", "reason"),
    [(defaultdict(lambda: "hunter2"), "factory"), (np.array(["hunter2", None]), "dtype")],
)
def test_values_that_would_come_back_different_are_refused(value, reason):
    with pytest.raises(UnstorableValueError, match=reason) as refusal:
        freeze(value, "value")
    assert "hunter2" not in str(refusal.value)


def test_a_value_that_contains_itself_is_refused():
    loop = {"items": []}
    loop["items"].append(Box(loop))
    with pytest.raises(UnstorableValueError, match=r"v\['items'\]\[0\].content .* contains itself"):
        freeze(loop, "v")


@pytest.mark.parametrize("wrap", [lambda value: [value], Box, lambda value: {1: value}])
def test_nesting_is_stored_up_to_the_limit(wrap):
    value, mirror = 0, Mirror("value")
    for _ in range(200):
        value = wrap(value)
        image = mirror.capture(value)
    assert equal(freeze(thaw(unpack(pack(image)), Classes()), "value"), image)
    with pytest.raises(UnstorableValueError, match="200 levels"):
        mirror.capture(wrap(value))
