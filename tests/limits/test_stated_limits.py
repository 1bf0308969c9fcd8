"""Past a limit, a write is refused by name and the thread goes on."""

import random
import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.codec import Mirror, freeze, freeze_together, pack
from forkpoint.codec.limits import MOST_BYTES, size_of
from forkpoint.errors import StorageError, UnstorableValueError
from forkpoint.func import task
from forkpoint.graph import START, StateGraph
from forkpoint.serialization import register_type
from forkpoint.storage import session
from forkpoint.types import Command, Send, interrupt
from support.graphs import CONFIG, State
from support.limits import Pair, run_capped, seeded

MEGABYTE = "x" * 2**20


class Box:
    def __init__(self, *items):
        self.items = items


register_type(Box, encode=lambda box: box.items, decode=lambda items: Box(*items))


def doubled(join, times=60):
    a = b = None
    for _ in range(times):
        a, b = join(a, b), join(b, a)
    return a


def excessive_values():
    loop, deep = [], []
    loop.append({"again": loop})
    for _ in range(5000):
        deep = [deep]
    yield loop, "contains itself"
    yield deep, "200 levels"
    for join in (lambda *p: [*p], lambda *p: p, lambda a, b: {"a": a, "b": b}, Pair, Box):
        yield doubled(join), "256 MiB"
    yield [MEGABYTE] * 100_000, "256 MiB"
    yield bytes(MOST_BYTES), "256 MiB"


def graph_of(node, saver=None):
    builder = StateGraph(State).add_node("work", node).add_node("sent", lambda given: {})
    return builder.add_edge(START, "work").compile(checkpointer=saver or MemorySaver())


def result_of_task(held):
    return task(lambda: held[0])().result()


def refuse_in_a_node(use, name, value, reason):
    held = [value]
    graph = graph_of(lambda state: use(state, held[0]))
    with pytest.raises(UnstorableValueError, match=f"{name}.*{reason}"):
        graph.invoke({"log": ["kept"]}, CONFIG)
    assert graph.get_state(CONFIG).values == {"log": ["kept"]}
    held[0] = "small"
    assert graph.invoke(None, CONFIG)["log"][0] == "kept"


def refuse_from_the_caller(value, reason):
    graph = graph_of(lambda state: {"value": interrupt("?")})
    graph.invoke({"log": ["kept"]}, CONFIG)
    for name, call in {
        "answer": lambda: graph.invoke(Command(resume=value), CONFIG),
        "'value'": lambda: graph.invoke({"value": value}, CONFIG),
        r"\['value'\]": lambda: graph.update_state(CONFIG, {"value": value}),
    }.items():
        with pytest.raises(UnstorableValueError, match=f"{name}.*{reason}"):
            call()
    assert graph.invoke(Command(resume="yes"), CONFIG) == {"log": ["kept"], "value": "yes"}


def refuse_everywhere():
    uses = {
        "'value'": lambda state, value: {"value": value},
        "'log'": lambda state, value: state["log"].append(value),
        "'sent'|Sends": lambda state, value: Command(goto=Send("sent", value)),
        "interrupt": lambda state, value: interrupt(value),
        "result": lambda state, value: {"value": len([result_of_task([value])])},
    }
    for value, reason in excessive_values():
        for name, use in uses.items():
            refuse_in_a_node(use, f"({name})", value, reason)
        refuse_from_the_caller(value, reason)
    graph = graph_of(lambda state: {})
    graph.invoke({"value": 1}, {**CONFIG, "metadata": {"only scalars are stored": doubled(Box)}})
    with pytest.raises(UnstorableValueError, match=r"metadata.*256 MiB"):
        graph.invoke(
            {"value": 2}, {**CONFIG, "metadata": dict.fromkeys(map(str, range(256)), MEGABYTE)}
        )
    assert graph.invoke(None, CONFIG)["value"] == 1


@pytest.mark.slow
def test_excessive_values_are_refused_everywhere_under_a_memory_cap():
    run_capped(refuse_everywhere)


def test_a_value_that_grows_by_small_steps_is_refused_at_the_limit():
    mirror, value = Mirror("state['log']"), []
    for _ in range(255):
        value.append({"text": MEGABYTE})
        mirror.capture(value)
    with pytest.raises(UnstorableValueError, match=r"state\['log'\] is larger"):
        mirror.capture([*value, MEGABYTE])
    assert len(mirror.capture([*value[1:], MEGABYTE])) == 255


def test_messages_that_were_loaded_count_towards_the_limit():
    from langchain_core.messages import AIMessage

    from forkpoint.codec import Classes

    mirror = Mirror("messages")
    loaded = mirror.load(freeze([AIMessage(MEGABYTE), AIMessage([MEGABYTE])] * 127, ""), Classes())
    with pytest.raises(UnstorableValueError, match="256 MiB"):
        mirror.capture([*loaded, MEGABYTE, MEGABYTE])


def test_values_that_are_stored_together_share_the_limit():
    assert freeze_together([([1], "a"), ("b", "b")], "the Sends") == [[1], "b"]
    with pytest.raises(UnstorableValueError, match="the Sends is larger"):
        freeze_together([({"page": MEGABYTE}, "one")] * 256, "the Sends")


values = st.recursive(
    st.sampled_from([None, 1, 2**80, 0.5, "abc", "é😀", b"xy", Fraction(1, 3), frozenset("ab")]),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.tuples(inner)
        | st.builds(Pair, inner, inner)
        | st.builds(Box, inner)
        | st.dictionaries(st.sampled_from(["a", "é", 3]), inner)
    ),
    max_leaves=8,
)


@seeded(60)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.lists(values, max_size=2))))
def test_the_running_size_is_exact_and_covers_the_bytes(splices):
    mirror, inner = Mirror("value"), []
    value = [inner]
    for at, (start, stop, items) in enumerate(splices):
        (inner if at % 2 else value)[start:stop] = items
        image = mirror.capture(value)
        assert mirror._root.bulk == size_of(image) >= len(pack(image))


def test_values_that_would_be_slow_to_read_are_not_written():
    import numpy as np

    for value in (Fraction(1, 2**70_000), re.compile("[一-丁]" * 300), np.broadcast_to(0, 10**12)):
        with pytest.raises(UnstorableValueError, match=r"state\[0\] is "):
            freeze([value], "state")


def test_an_oversized_commit_is_refused_and_the_thread_goes_on(saver, monkeypatch):
    monkeypatch.setattr(session, "MOST_COMMIT_BYTES", 2**20)
    sizes = [2**10, 2**21]
    graph = graph_of(lambda state: {"value": random.Random(0).randbytes(sizes.pop())}, saver)
    with pytest.raises(StorageError, match="the limit is 1 MiB"):
        graph.invoke({"log": ["kept"]}, CONFIG)
    assert graph.get_state(CONFIG).values == {"log": ["kept"]}
    assert len(graph.invoke(None, CONFIG)["value"]) == 2**10


def test_a_thread_out_of_records_says_so_and_stays_readable(monkeypatch):
    saver = MemorySaver(wait_seconds=0)
    graph = graph_of(lambda state: Command(update={"log": [0]}, goto="work"), saver)
    with monkeypatch.context() as patched:
        patched.setattr(session, "LAST_TICK", 30)
        with pytest.raises(StorageError, match="limit of 30 records"):
            graph.invoke({}, CONFIG)
    assert graph.get_state(CONFIG).values["log"]
    saver.delete_thread("t")
    assert list(saver.list_threads()) == []


def test_the_longest_thread_id_works_and_a_longer_one_is_refused(saver):
    graph = graph_of(lambda state: {"value": 1}, saver)
    assert graph.invoke({}, {"configurable": {"thread_id": "😀" * 255}})["value"] == 1
    with pytest.raises(ValueError, match="has 256 characters"):
        graph.invoke({}, {"configurable": {"thread_id": "x" * 256}})
