import enum
import io
from collections import deque
from dataclasses import dataclass
from decimal import Decimal

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from pydantic import SecretStr
from rich.console import Console

from forkpoint.cli.errors import UserError
from forkpoint.cli.options import read_edits
from forkpoint.cli.text import safe
from forkpoint.cli.value_text import render
from forkpoint.timeline.tracebacks import own_frames


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Order:
    price: Decimal


def printed(value, width=80):
    out = Console(file=io.StringIO(), width=width)
    out.print(render(value, width))
    return out.file.getvalue().rstrip()


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ([Decimal("1.10"), "1.10", 1, 1.0, True], "[Decimal('1.10'), '1.10', 1, 1.0, True]"),
        ([(1,), (), {2, 1}, set(), frozenset("a")], "[(1,), (), {1, 2}, set(), frozenset({'a'})]"),
        ({(1, 2): b"x", 1: None, "1": Colour.RED}, "{(1, 2): b'x', 1: None, '1': Colour.RED}"),
        (Order(Decimal(2)), "Order(price=Decimal('2'))"),
        (deque([1], 3), "deque([1], maxlen=3)"),
    ],
)
def test_types_are_visible(value, shown):
    assert printed(value) == shown


def test_a_wrapped_value_is_still_the_same_python():
    value = {"rows": [{"id": n, "tags": ("a" * 20,)} for n in range(3)], "n": list(range(15))}
    shown = printed(value, 30)
    assert max(map(len, shown.splitlines())) <= 30
    assert eval(shown) == value


def test_a_secret_stays_hidden():
    assert "hunter2" not in printed({"key": SecretStr("hunter2")})


def test_a_long_conversation_shows_both_ends():
    rows = [row.split() for row in printed([HumanMessage(f"m{n}") for n in range(100)]).split("\n")]
    assert (rows[0], rows[4], rows[-1]) == (
        ["[0]", "human", "m0"],
        ["...", "84", "more"],
        ["[99]", "human", "m99"],
    )


def test_content_blocks_are_readable():
    shown = printed([AIMessage([{"type": "text", "text": "Look:"}, {"type": "image", "id": "7"}])])
    assert "ai  Look:" in shown
    assert "image (7)" in shown


def test_dict_messages_read_as_a_conversation():
    call = {"type": "tool_use", "id": "1", "name": "find", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "down", "is_error": True}
    chat = [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, call]},
        {"role": "user", "content": [result], "mood": "calm"},
    ]
    assert " ".join(printed(chat).split()) == (
        "[0] assistant thinks Hm. calls find {'city': 'Oslo'} "
        "[1] user result (error) down mood calm"
    )


def test_a_long_message_still_shows_its_calls():
    bad = {"name": "pay", "args": '{"usd": 4', "id": "2", "error": "Not JSON"}
    calls = [{"name": "find", "args": {"n": 1}, "id": "1"}]
    shown = printed([AIMessage("word " * 2000, tool_calls=calls, invalid_tool_calls=[bad])])
    assert " ".join(shown.split()).endswith(
        """... calls find {'n': 1} invalid call pay {"usd": 4 (Not JSON)"""
    )


def test_a_message_as_show_prints_it_is_set_as_a_message():
    edits = read_edits(['m=[{"$type": "AIMessage", "content": "hi"}, {"$type": "Popen"}]'])
    assert edits == {"m": [AIMessage("hi"), {"$type": "Popen"}]}
    with pytest.raises(UserError, match=r"not a valid AIMessage \(content"):
        read_edits(['m={"$type": "AIMessage", "content": 5}'])


def test_a_bushy_value_is_folded_as_a_whole():
    assert len(printed([[[list(range(10))] * 10] * 10] * 10).splitlines()) < 100


def test_a_path_may_hold_an_equals_sign():
    assert read_edits(['a["x=y"]="p=q"', "b[0] = 1"]) == {'a["x=y"]': "p=q", "b[0]": 1}


@pytest.mark.parametrize("root", ["/env/site-packages/forkpoint", "/home/a/src/forkpoint"])
def test_frames_from_other_versions_are_sorted_out(root):
    released = ["engine/stepping/loop.py", "interop/tracing.py", "storage/values/freezing.py"]
    ours = [f"{root}/{file}" for file in (*released, "later/module.py", "later.py")]
    users = ["/home/a/forkpoint/agent.py"] + [f"{root}/demo/agent.py"] * ("src" in root)
    trace = "".join(f'  File "{file}", line 3, in call\n    call()\n' for file in users + ours)
    assert [frame.file for frame in own_frames(trace)] == users


def test_frames_from_another_machine_are_sorted_out():
    files = [
        r"C:\env\Lib\site-packages\forkpoint\engine\tasks.py",
        r"C:\Python\Lib\asyncio\runners.py",
        r"C:\forkpoint\agent.py",
        r"C:\env\Lib\site-packages\httpx\client.py",
    ]
    trace = "".join(f'  File "{file}", line 3, in call\n    call()\n' for file in files)
    assert [frame.file for frame in own_frames(trace)] == [files[2]]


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
