"""diff and patch: exact, never destructive, and about as big as the change."""

import copy
import dataclasses
import random
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage

from forkpoint.codec import Mirror, diff, equal, freeze, pack, patch, unpack
from forkpoint.codec.format import Op
from forkpoint.errors import DamagedRecordError

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)
atoms = st.sampled_from([None, True, 1, 1.0, 0.0, -0.0, float("nan"), 2**70, "", "a", b"a"])
images = st.recursive(
    atoms,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=12,
)


def text(seed, size=200):
    return random.Random(seed).randbytes(size // 2).hex()


@quick
@given(images, images)
def test_only_strictly_equal_images_need_no_edits(old, new):
    same = pack(old) == pack(new)
    assert equal(old, new) == same
    assert (diff(old, new) == []) == same
    assert diff(old, unpack(pack(old))) == []
    padded = [text(0), new]
    assert pack(patch([text(0), old], [diff([text(0), old], padded)])) == pack(padded)


def something(rng, depth=0):
    roll = rng.randrange(8 if depth < 3 else 5)
    if roll < 3:
        return rng.choice([None, True, 1, 1.0, 0, "a"])
    if roll < 5:
        return rng.choice([str, str.encode])(text(rng.randrange(4), rng.choice([60, 400])))
    items = [something(rng, depth + 1) for _ in range(rng.randrange(12 >> depth))]
    return items if roll < 7 else {f"k{at}": item for at, item in enumerate(items)}


def varied(rng, image):
    """A changed version that shares whatever it leaves alone."""
    if type(image) not in (list, dict, str, bytes) or not image or rng.random() < 0.03:
        return something(rng)
    items = list(image.items()) if type(image) is dict else image
    a, b = sorted(rng.randrange(len(items) + 1) for _ in "ab")
    if type(image) in (str, bytes):
        return rng.choice([items + items[a:b], items[:a] + items[b:], items[b:] + items[:a]])
    fresh = [something(rng, 1)] if type(image) is list else [(f"n{a}", something(rng, 1))]
    options = [items + fresh, items[:a] + fresh + items[b:], items[a:] + items[:b], items, items]
    result = type(image)(rng.choice(options))
    for key in list(result) if type(result) is dict else range(len(result)):
        if rng.random() < 0.2:
            result[key] = varied(rng, result[key])
    return result


@pytest.mark.parametrize("seed", range(40))
def test_a_chain_of_edits_rebuilds_every_version_and_changes_nothing(seed):
    rng = random.Random(seed)
    base = old = [something(rng) for _ in range(6)]
    chain = []
    for _ in range(25):
        new = varied(rng, old)
        new = unpack(pack(new)) if rng.random() < 0.3 else new
        edits = diff(old, new)
        base, chain = (new, []) if edits is None else (base, [*chain, edits])
        before = pack([base, chain])
        assert pack(patch(base, chain)) == pack(patch(*unpack(before))) == pack(new)
        assert pack([base, chain]) == before
        old = new


@dataclasses.dataclass
class Report:
    title: str
    lines: list


def changed(value, **at):
    result = copy.copy(value)
    for position, item in at.items():
        result[int(position[1:])] = item
    return result


CHAT = [AIMessage(text(n), id=f"m{n}") for n in range(300)]
REPLY = AIMessage(text(-1), id="reply")
PROSE = text(1, 100_000)
BITS = [random.Random(n).randrange(2) for n in range(20_000)]
SPOTS = range(5, 19_999, 999)
ARRAY = np.random.default_rng(0).random(10_000)
TREE = {f"s{n}": {"body": text(n), "meta": {"seen": n}} for n in range(300)}
CHANGES = {
    "append": (CHAT, [*CHAT, REPLY]),
    "sliding window": (CHAT, [*CHAT[2:], REPLY]),
    "short sliding window": (CHAT[:5], [*CHAT[1:5], REPLY]),
    "replace in the middle": (CHAT, changed(CHAT, _150=REPLY)),
    "insert in the middle": (CHAT, [*CHAT[:150], REPLY, *CHAT[150:]]),
    "remove in the middle": (CHAT, CHAT[:100] + CHAT[101:200] + CHAT[201:]),
    "reorder": (CHAT, CHAT[200:] + CHAT[100:200] + CHAT[:100]),
    "insert before an edited item": ([{"a": PROSE, "n": 1}], [0, {"a": PROSE, "n": 2}]),
    "growing string": (PROSE, PROSE + "more"),
    "sliding string": (PROSE, PROSE[30_000:] + "more"),
    "scattered in a string": (PROSE, "é".join([PROSE[:9], PROSE[20:500], PROSE[500:-7], ""])),
    "scattered in an array": (ARRAY, changed(ARRAY, _3=0, _4000=1, _9000=2)),
    "scattered in zeros": (ARRAY * 0, changed(ARRAY * 0, _3=1, _4000=1, _9000=2)),
    "scattered in bits": (BITS, changed(BITS, **{f"_{n}": 1 - BITS[n] for n in SPOTS})),
    "sliding bits": (BITS, [*BITS[7:], 1, 0]),
    "nested dicts": (TREE, TREE | {k: TREE[k] | {"meta": {"seen": 0}} for k in ("s5", "s200")}),
    "key at the front": (TREE, {"first": 1} | TREE),
    "key removed": (TREE, {key: item for key, item in TREE.items() if key != "s7"}),
    "int keys": (dict(enumerate(CHAT)), {-1: 0} | dict(enumerate(CHAT)) | {7: REPLY}),
    "set": (set(range(5000)), set(range(5000)) - {70} | {-1}),
    "fields": (Report(PROSE, CHAT), Report(PROSE + "!", [*CHAT, REPLY])),
}  # fmt: skip


@pytest.mark.parametrize("shared", [True, False], ids=["shared", "copied"])
@pytest.mark.parametrize("name", CHANGES)
def test_edits_are_about_as_big_as_the_change(name, shared):
    mirror = Mirror("value")
    old, new = (mirror.capture(value) for value in CHANGES[name])
    new = new if shared else unpack(pack(new))
    edits = diff(old, new)
    assert len(pack(edits)) < 320
    assert pack(patch(old, [edits])) == pack(new)


@pytest.mark.parametrize(
    ("old", "new"), [(1, 2), ([1], {"a": 1}), ({"a": 1}, {"a": 2}), (PROSE, text(2, 100_000))],
    ids=["atom", "type", "small", "unrelated"],
)  # fmt: skip
def test_a_full_value_is_preferred_when_edits_save_nothing(old, new):
    assert diff(old, new) is None


def test_thousands_of_appends_apply_in_one_call():
    chain = [[[Op.APPEND, ["log"], [n]], [Op.APPEND, ["text"], "ab"]] for n in range(20_000)]
    base = {"log": [], "text": ""}
    assert patch(base, chain) == {"log": list(range(20_000)), "text": "ab" * 20_000}
    assert base == {"log": [], "text": ""}


def test_an_item_copied_twice_is_edited_in_one_place_only():
    chain = [[[Op.APPEND, [0], [1]], [Op.ARRANGE, [], [0, 1, 0, 1]], [Op.APPEND, [1], [2]]]]
    assert patch([[]], chain) == [[1], [1, 2]]


steps = st.lists(st.sampled_from(["a", "b", 0, 1, -1, 9, None, []]), max_size=3)
arguments = st.lists(images | st.lists(st.integers(-1, 3)), max_size=2)


@settings(quick, max_examples=100)
@given(
    st.lists(images | st.builds(lambda *e: [*e[:2], *e[2]], st.integers(0, 4), steps, arguments))
)
def test_nonsense_edits_give_our_error_and_leave_the_base_alone(edits):
    base = freeze({"a": [1, "text"], "b": {"a": b"x"}}, "value")
    with suppress(DamagedRecordError):
        patch(base, [edits])
    assert base == {"a": [1, "text"], "b": {"a": b"x"}}
