import json
import random
from datetime import date

import msgpack
import pytest
import zstandard
from langchain_core.messages import AIMessage

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import UnknownPlaceError
from forkpoint.func import task
from forkpoint.graph import START, StateGraph
from forkpoint.storage.framing import unseal
from forkpoint.storage.records import FIRST_TICK
from forkpoint.storage.retention import all_records
from forkpoint.storage.revisions import ValueReader
from forkpoint.timeline import Timeline
from forkpoint.timeline.export import export_file
from forkpoint.timeline.inspector import Inspector
from forkpoint.types import Command, Send, interrupt
from support.histories import Item, State, chain, history_of, loop, on

pytestmark = pytest.mark.usefixtures("engine")


def through_a_file(inspector, tmp_path, *keys):
    inspector.export("t", tmp_path / "t.fp", keys)
    target = Inspector(MemorySaver())
    target.import_file(tmp_path / "t.fp")
    return target


def all_bytes(target, tmp_path):
    """The file with every layer of compression undone."""
    body = zstandard.decompress((tmp_path / "t.fp").read_bytes()[len(export_file.MAGIC) + 36 :])
    store, parts = target.saver.store, [body, repr(target.branches("t")).encode()]
    values = ValueReader("t", store.read)
    for record in all_records(store, "t"):
        parts.append(msgpack.packb(unseal(record, "t")))
        if record.lane >= FIRST_TICK:
            values.fetch([[record.lane, record.position, 1]])
            parts.append(values.payload(record.position))
    return b"".join(parts)


def leaky_graph(saver):
    @task
    def call(token):
        return {"url": f"/v1?key={token}", "padding": "x" * 300}

    def use(state):
        token = state["token"]
        said = AIMessage(f"Using {json.dumps(token)}")
        return {"value": [call(token).result(), Item(token, 1), {token: 1}], "messages": [said]}

    def ask(given):
        return {"log": [interrupt(f"May I use {given}?")]}

    def fail(state):
        raise KeyError(f"{'refused ' * 35}{state['token']!r}")

    graph = StateGraph(State).add_node("inner", chain(use=use)).add_node(ask).add_node(fail)
    graph.add_conditional_edges("inner", lambda state: Send("ask", state["token"]))
    return graph.add_edge(START, "inner").add_edge("ask", "fail").compile(checkpointer=saver)


@pytest.mark.parametrize(
    "secret", ["sk-QZQZ7", "QZQZ" * 100, "pä'QZQZ\\\"", "-- QZQZ one\nQZQZ two", "QZQZ-" + "w" * 40]
)
def test_a_secret_leaves_no_trace(saver, tmp_path, secret):
    graph = leaky_graph(saver)
    graph.invoke({"token": secret, "n": 1}, on(metadata={"auth": f"Bearer {secret}"}))
    with pytest.raises(KeyError):
        graph.invoke(Command(resume=f"yes, use {secret}"), on())
    Timeline(saver, graph).fork("t@fail", "trial", set={"token": "other-QZQZ"})
    assert b"QZQZ" in all_bytes(through_a_file(Inspector(saver), tmp_path), tmp_path)
    target = through_a_file(Inspector(saver), tmp_path, "token")
    assert b"QZQZ" not in all_bytes(target, tmp_path)
    view = target.show("t")
    assert (view.state["token"], view.state["n"]) == ("[redacted]", 1)
    assert view.state["value"][0]["url"].startswith("/v1?key=[redacted]")
    assert "refused" in view.error.traceback
    with pytest.raises(KeyError, match="redacted"):
        leaky_graph(target.saver).invoke(None, on())


def test_a_secret_that_was_written_in_pieces(tmp_path):
    saver, secret = MemorySaver(), "QZQZ-abcdefgh-WVWV"
    graph = loop(saver, lambda state: {"value": state["value"] + secret[state["n"]]}, len(secret))
    graph.invoke({"n": 0, "value": "text " * 100, "token": secret}, on())
    target = through_a_file(Inspector(saver), tmp_path, "token")
    assert target.show("t").state["value"] == "text " * 100 + "[redacted]"


def test_nested_keys_numbers_and_library_values(tmp_path):
    user = {"token": {"card": 4111222233334444, "born": date(1970, 2, 3), "pin": 7}, "n": 7}
    copies = [4111222233334444, "card 4111222233334444", date(1970, 2, 3), date(2000, 1, 1), 7]
    target = through_a_file(history_of([Item("ann", user), copies]), tmp_path, "token")
    assert target.show("t@0").state["value"].data["price"] == {"token": {}, "n": 7}
    expected = ["[redacted]", "card [redacted]", "[redacted]", date(2000, 1, 1), 7]
    assert target.show("t").state["value"] == expected


def test_a_redacted_list_still_takes_its_reducer(tmp_path):
    def build(saver):
        said = {"messages": [AIMessage("QZQZ " * 99)], "value": "ask"}
        return chain(saver, talk=said, ask=lambda state: {"messages": [interrupt("more?")]})

    saver = MemorySaver()
    build(saver).invoke({"messages": ["QZQZ, please"]}, on())
    target = through_a_file(Inspector(saver), tmp_path, "messages", "value")
    assert b"QZQZ" not in all_bytes(target, tmp_path)
    result = build(target.saver).invoke(Command(resume="go on"), on())
    assert [message.content for message in result["messages"]] == ["go on"]


@pytest.mark.parametrize("pruned", [False, True])
@pytest.mark.slow
def test_everything_else_stays_exact_and_as_small(tmp_path, pruned):
    saver, dice = MemorySaver(), random.Random(0)

    def work(state):
        n, noise = state["n"], dice.randbytes(150).hex()
        entry = {"noise": noise, "note": f"by {state['token']}" if n % 3 else "plain"}
        window = [*state["value"][-20:], entry]
        return {
            "log": [entry],
            "value": window,
            "token": f"QZQZ-{n // 50}",
            "facts": {noise[:9]: n},
        }

    loop(saver, work, 200).invoke({"n": 0, "token": "QZQZ-0", "value": []}, on())
    if pruned:
        saver.prune(keep=120)
        loop(saver, work, 200).invoke({"n": 199}, on())
    source = Inspector(saver)
    whole = source.export("t", tmp_path / "whole.fp").bytes
    target = through_a_file(source, tmp_path, "token")
    assert (tmp_path / "t.fp").stat().st_size < 1.2 * whole
    for entry in source.log("t", None).entries[:-1:7]:
        text = json.dumps(source.show(entry.place).state)
        for number in range(4) if not pruned else range(1, 4):
            text = text.replace(f"QZQZ-{number}", "[redacted]")
        assert target.show(entry.place).state == json.loads(text)


def test_a_mistyped_key_writes_nothing(tmp_path):
    with pytest.raises(UnknownPlaceError, match="Did you mean 'token'"):
        history_of([0, 1]).export("t", tmp_path / "t.fp", ["tokne"])
    assert not list(tmp_path.iterdir())
