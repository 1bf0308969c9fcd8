"""A mirror gives the same image as freezing from scratch, whatever was edited in place."""

import copy
import dataclasses
import gc
import random
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import pydantic
import pytest
from langchain_core.messages import AIMessage

from forkpoint.codec import Classes, Mirror, freeze, pack, thaw
from forkpoint.codec.addresses import _fastest_reader, _packed_ids, addresses
from forkpoint.errors import UnstorableValueError


@dataclasses.dataclass
class Box:
    content: Any


@dataclasses.dataclass(slots=True)
class Slotted:
    content: Any


class Model(pydantic.BaseModel, extra="allow"):
    content: Any = None
    _hits: int = 0


class Bag(dict):
    pass


def exact(value):
    return pack(freeze(value, "value"))


def chat(count):
    return [AIMessage(f"text {n}", id=str(n)) for n in range(count)]


def rename(mapping, old, new):
    mapping[new] = mapping.pop(old)


EDITS = {
    "1 to True": ([1], lambda v: v.__setitem__(0, True)),
    "0.0 to -0.0": ({"a": 0.0}, lambda v: v.update(a=-0.0)),
    "move to the next list": ([[1, 2], [3]], lambda v: v[1].append(v[0].pop(0))),
    "move to the list before": ([[1], [2, 3]], lambda v: v[0].insert(0, v[1].pop())),
    "rename a key": ({"a": 1}, lambda v: rename(v, "a", "b")),
    "reorder keys": ({"a": None, "b": None}, lambda v: rename(v, "a", "a")),
    "key 1 to True": ({1: 0}, lambda v: rename(v, 1, True)),
    "fill an empty list": ([], lambda v: v.append(None)),
    "inside a tuple": (([],), lambda v: v[0].append(1)),
    "set": ({1}, lambda v: v.add(2)),
    "deque": (deque([1, 2]), lambda v: v.rotate()),
    "move_to_end": (OrderedDict(a=0, b=0), lambda v: v.move_to_end("a")),
    "factory": (defaultdict(list), lambda v: setattr(v, "default_factory", set)),
    "bytearray": (bytearray(b"a"), lambda v: v.append(1)),
    "array": (np.zeros(3), lambda v: v.fill(1)),
    "field": (Box(1), lambda v: setattr(v, "content", 2)),
    "new attribute": (Box(1), lambda v: setattr(v, "note", 2)),
    "new __dict__": (Box(1), lambda v: setattr(v, "__dict__", {"content": 2})),
    "slot": (Slotted(1), lambda v: setattr(v, "content", 2)),
    "subclass key": (Bag(a=1), lambda v: rename(v, "a", "b")),
    "fields_set": (Model(), lambda v: setattr(v, "content", None)),
    "extra": (Model(), lambda v: setattr(v, "more", 1)),
    "private": (Model(), lambda v: setattr(v, "_hits", 1)),
    "message text": (AIMessage("a"), lambda v: setattr(v, "content", "b")),
    "message default": (AIMessage("a"), lambda v: v.additional_kwargs.update(a=1)),
    "message extra": (AIMessage("a"), lambda v: setattr(v, "more", 1)),
    "move into a message": ([[1], AIMessage("a")], lambda v: v[1].tool_calls.append(v[0].pop())),
    "move into the message before": (
        [AIMessage("a"), [1]],
        lambda v: v[0].invalid_tool_calls.append(v[1].pop()),
    ),
    "message block": (AIMessage([{"a": [1]}]), lambda v: v.content[0]["a"].append(2)),
    "message block key": (AIMessage([{"a": 1}]), lambda v: rename(v.content[0], "a", "b")),
}


@pytest.mark.parametrize("loaded", [False, True], ids=["captured", "loaded"])
@pytest.mark.parametrize("nested", [False, True], ids=["root", "nested"])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_seen_in_its_step(name, nested, loaded):
    item, edit = copy.deepcopy(EDITS[name])
    value = [*chat(20), {"item": item}] if nested else item
    mirror = Mirror("value")
    if loaded:
        value = mirror.load(freeze(value, "value"), Classes())
    before = mirror.capture(value)
    assert mirror.capture(value) is before
    edit(value[-1]["item"] if nested else value)
    assert pack(mirror.peek([value], "write", lazy=loaded)) == exact([value])
    assert mirror.image is before
    after = mirror.capture(value)
    assert pack(after) == exact(value) != pack(before)
    assert mirror.capture(value) is after


def containers(value):
    """Every editable container in a value, parents first."""
    if isinstance(value, Box | Model | AIMessage):
        yield value
        inside = vars(value).values()
    elif isinstance(value, list | dict | tuple):
        yield from () if isinstance(value, tuple) else [value]
        inside = value.values() if isinstance(value, dict) else value
    else:
        return
    for item in inside:
        yield from containers(item)


def something(rng, depth=0):
    if depth > 2 or rng.random() < 0.3:
        return rng.choice([None, 1, True, 1.0, "a"])
    a, b = something(rng, depth + 1), something(rng, depth + 1)
    message = AIMessage("m", id="m", additional_kwargs={"a": a})
    return rng.choice([[], {}, [a, b], {"a": a, "b": b}, (a, b), Box(a), Model(content=a), message])


def edit_at_random(rng, value, removed):
    """Edit the value, or something that once was in it. Old objects come back and get shared."""
    everything = [*containers(value), *containers(tuple(removed[-4:]))]
    target, item = rng.choice(everything), something(rng)
    old = rng.choice(everything)
    inside = list(containers(old))
    if rng.random() < 0.3 and len(inside) < 8 and not any(each is target for each in inside):
        item = old
    if isinstance(target, list):
        if target and rng.random() < 0.4:
            removed.append(target.pop(rng.randrange(len(target))))
        else:
            target.insert(rng.randint(0, len(target)), item)
    elif isinstance(target, dict):
        key = rng.choice(["a", "b", "c", 1])
        removed.append(target.pop(key, None))
        if rng.random() < 0.7:
            target[key] = item
    else:
        removed.append(target.content)
        target.content = item


@pytest.mark.parametrize(("seed", "length"), [*enumerate([5] * 15 + [30] * 5 + [140])])
@pytest.mark.slow
def test_random_edits_match_freezing_from_scratch(seed, length):
    rng, mirror, removed = random.Random(seed), Mirror("value"), []
    value = mirror.load(freeze([something(rng) for _ in range(length)], "value"), Classes())
    history = []
    for _ in range(80):
        for _ in range(rng.randrange(3)):
            edit_at_random(rng, value, removed)
        for write in rng.sample([value, [{"new": value[-2:]}], [something(rng)]], rng.randrange(3)):
            assert pack(mirror.peek(write, "write", lazy=True, keep=True)) == exact(write)
        assert pack(mirror.peek(removed[-4:], "write")) == exact(removed[-4:])
        added = something(rng)
        if rng.random() < 0.3:
            mirror.peek([added], "input", keep=True)
            edit_at_random(rng, [added], [])
        value = rng.choice([value, value, [*value, added], value[1:]])
        image = mirror.capture(value)
        assert pack(image) == exact(value)
        history.append((image, pack(image)))
    assert all(pack(image) == packed for image, packed in history)


@pytest.fixture(params=["", "1"], ids=["ctypes", "pure"])
def ctypes_is_off(request, monkeypatch):
    monkeypatch.setenv("FORKPOINT_NO_CTYPES", request.param)
    _fastest_reader.cache_clear()
    yield bool(request.param)
    _fastest_reader.cache_clear()


def test_an_untested_python_never_reads_list_memory(ctypes_is_off, monkeypatch):
    monkeypatch.setattr("forkpoint.codec.addresses._TESTED_VERSIONS", ())
    assert _fastest_reader() is _packed_ids


@pytest.mark.parametrize("length", [0, 3, 127, 128, 1000])
@pytest.mark.parametrize("kind", [list, tuple])
def test_addresses_are_the_ids_of_the_items(kind, length, ctypes_is_off):
    assert not ctypes_is_off or _fastest_reader() is _packed_ids
    items = kind(object() for _ in range(length))
    assert list(memoryview(addresses(items)).cast("P")) == list(map(id, items))


def test_a_sliding_window_keeps_the_images_and_sees_the_edits_of_what_stays():
    mirror, messages = Mirror("value"), chat(40)
    before = mirror.capture(messages[:30])
    messages[20].content = "edited"
    after = mirror.capture(messages[5:])
    assert pack(after) == exact(messages[5:])
    assert [n for n in range(5, 30) if after[n - 5] is not before[n]] == [20]


def test_a_kept_input_is_not_trusted_once_its_key_holds_an_atom():
    mirror, cart = Mirror("total"), [{"price": 1}]
    mirror.peek(cart, "input", keep=True)
    cart[0]["price"] = 99
    mirror.capture(100)
    assert mirror.peek(cart, "write", checked=True) == [{"price": 99}]


def test_unchanged_parts_keep_their_images():
    mirror, value = Mirror("value"), {"log": chat(200), "n": [1]}
    old = mirror.capture(value)
    value["log"][5].content = "edited"
    new = mirror.capture(value | {"log": value["log"][1:]})
    assert new["n"] is old["n"]
    assert [a is b for a, b in zip(old["log"][1:], new["log"], strict=True)].count(False) == 1


@pytest.mark.parametrize("value", [10**30, "text", float("nan"), (1, 2), [[1]], np.zeros(2)])
def test_an_edit_that_changes_nothing_keeps_the_image(value):
    mirror, holder = Mirror("value"), [value]
    image = mirror.capture(holder)
    holder[0] = thaw(freeze(value, "value"), Classes())
    assert mirror.capture(holder) is image


def test_atoms_of_equal_value_and_another_type_are_changes():
    mirror = Mirror("value")
    values = [1, True, 1.0, 0.0, -0.0, [0], None]
    assert [repr(mirror.capture(value)) for value in values] == list(map(repr, values))


def test_a_refused_capture_leaves_the_mirror_usable():
    mirror, value = Mirror("state['a']"), [[1], [2]]
    image = mirror.capture(value)
    value[0].append(3)
    value[1].append(threading.Lock())
    with pytest.raises(UnstorableValueError, match=r"state\['a'\]\[1\]\[1\]"):
        mirror.capture(value)
    assert mirror.image is image
    value[1].pop()
    assert mirror.capture(value) == [[1, 3], [2]]


def grown(count):
    mirror, value = Mirror("value"), []
    for message in chat(count):
        value = [*value, message]
        mirror.capture(value)
    return mirror, value


def test_every_message_is_watched_at_any_length():
    mirror, value = grown(1000)
    for message in value[::130]:
        message.tool_calls.append({})
        assert pack(mirror.capture(value)) == exact(value)


def test_dropped_objects_are_let_go():
    mirror, value, dropped = Mirror("value"), [Box(n) for n in range(50)], []
    for n in range(500):
        dropped.append(weakref.ref(value[0]))
        value = [*value[1:], Box(n)]
        mirror.capture(value)
    gc.collect()
    assert sum(ref() is not None for ref in dropped) <= 40


def test_peeking_while_another_thread_edits():
    mirror, value = Mirror("value"), {"log": [], "index": {}, "box": Box(0)}
    mirror.capture(value)

    def meddle():
        for n in range(50_000):
            value["index"][str(n % 300)] = value["box"].content = [n]
            value["index"].pop(str((n + 150) % 300), None)
            value["log"][:] = [n] * (n % 200)

    thread = threading.Thread(target=meddle)
    thread.start()
    while thread.is_alive():
        mirror.peek([value], "write")
        mirror.capture(value)
    assert pack(mirror.capture(value)) == exact(value)
