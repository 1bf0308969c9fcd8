"""A backtest runs each turn of past threads on a copy, on both engines."""

import asyncio
import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypedDict

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.store.memory import InMemoryStore

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.graph import START, MessagesState, StateGraph
from forkpoint.prebuilt import ToolNode, tools_condition
from forkpoint.storage.retention import all_records
from forkpoint.timeline import Timeline
from forkpoint.types import Command, interrupt

pytestmark = pytest.mark.usefixtures("engine")

ASKED, PAID = [], []
USAGE = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}


@pytest.fixture
def saver():
    ASKED.clear(), PAID.clear()
    return MemorySaver()


class Clerk(BaseChatModel):
    """Refunds the last word, up to the limit in its prompt. Its prose is never the same."""

    @property
    def _llm_type(self):
        return "clerk"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        ASKED.append(amount := messages[-1].content.split()[-1])
        is_paid = messages[-1].type == "human" and len(amount) <= len(messages[0].content)
        calls = [{"name": "refund", "args": {"amount": amount}, "id": f"c{len(ASKED)}"}] * is_paid
        reply = AIMessage(f"reply {len(ASKED)}", tool_calls=calls, usage_metadata=USAGE)
        return ChatResult(generations=[ChatGeneration(message=reply)])


@tool
def refund(amount: str) -> str:
    """Pay a refund."""
    PAID.append(int(amount))
    return f"refunded {amount}"


def desk(limit="9999"):
    def model(state):
        return {"messages": [Clerk().invoke([("system", limit), *state["messages"]])]}

    builder = StateGraph(MessagesState).add_node(model).add_edge(START, "model")
    builder.add_node("tools", ToolNode([refund])).add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition)


class Order(TypedDict, total=False):
    amount: Any
    note: Any


def in_a_row(context=None, **nodes):
    builder = StateGraph(Order, context_schema=context).add_sequence(list(nodes.items()))
    return builder.add_edge(START, next(iter(nodes)))


def on(thread):
    return {"configurable": {"thread_id": thread}}


def talk(saver, builder=None, **threads):
    app = (builder or desk()).compile(saver)
    for thread, amounts in threads.items():
        for amount in amounts:
            try:
                app.invoke({"messages": [f"refund {amount}"]}, on(thread))
            except ValueError:
                break
    ASKED.clear(), PAID.clear()


def order(saver, builder, **threads):
    timeline = Timeline(saver, app=builder)
    for thread, amount in threads.items():
        timeline.run(thread, {"amount": amount})


def outcomes(report):
    return {thread.thread_id: thread.outcome for thread in report.threads}


def test_unchanged_code_costs_nothing_and_leaves_the_source_alone(saver):
    talk(saver, a=[5, 6], failed=[1, "x"])
    before = [saver.store.thread("a"), *all_records(saver.store, "a")]
    with saver._session("a"):  # A run may hold it meanwhile.
        report = Timeline(saver, app=desk()).backtest()
    assert (outcomes(report), ASKED, PAID) == ({"a": "same", "failed": "same"}, [], [])
    assert (report.passed, report.compared, report.tokens_spent) == (True, "state", 0)
    assert report.before.tokens == report.after.tokens == 70
    assert [saver.store.thread("a"), *all_records(saver.store, "a")] == before


def test_a_new_prompt_is_a_finding_offline_and_is_tried_with_live_models(saver):
    talk(saver, small=[5, 6], large=[500], later=[5, 700, 6, 800])
    timeline = Timeline(saver, app=desk("99"))
    (group,) = timeline.backtest().groups
    assert (group.kind, group.node, len(group.thread_ids), ASKED) == ("unrecorded", "model", 3, [])
    assert "'9999'" in group.example.difference.detail
    report = timeline.backtest(models="live")
    assert outcomes(report) == {"small": "same", "large": "changed", "later": "changed"}
    (group,) = report.groups
    assert (group.node, group.title, report.passed) == ("model", "refund → no tool call", False)
    later = next(thread for thread in report.threads if thread.thread_id == "later")
    assert [turn.outcome for turn in later.turns] == ["same", "changed", "same", "changed"]
    assert (later.turn, later.node, PAID, report.tokens_spent) == (2, "model", [], 10 * len(ASKED))


def test_prose_counts_only_when_state_is_compared_and_a_baseline_shows_the_noise(saver):
    talk(saver, a=[5])
    ASKED.append("so that the next reply differs")
    timeline = Timeline(saver, app=desk())
    report = timeline.backtest(models="live", compare="state", baseline=desk())
    assert (report.groups[0].title, report.noise) == ("another messages", 1)
    assert timeline.backtest(
        models="live", compare="state", ignore_paths="messages[*].content"
    ).passed
    assert timeline.backtest(models="live", check=lambda old, new: len(old) == len(new)).passed
    (group,) = timeline.backtest(models="live", check=lambda old, new: old == new).groups
    assert group.kind == "check"


def test_broken_fixed_and_routes(saver):
    def program(parse, after="thank"):
        builder = in_a_row(parse=lambda state: {"amount": parse(state["amount"])})
        builder.add_node("thank", lambda state: None).add_node("audit", lambda state: None)
        return builder.add_conditional_edges(
            "parse", lambda s: after if s["amount"] == 3 else "thank"
        )

    order(saver, program(int), fine="1", comma="1,200", number=2, routed="3", junk="x")
    report = Timeline(
        saver, app=program(lambda text: int(text.replace(",", "")), "audit")
    ).backtest()
    assert outcomes(report) == {
        "fine": "same", "comma": "fixed", "number": "broken", "routed": "changed", "junk": "same"
    }  # fmt: skip
    assert {(group.node, group.title) for group in report.groups} == {
        ("parse", "no ValueError"), ("parse", "AttributeError"), ("parse", "thank → audit")
    }  # fmt: skip


def test_a_difference_inside_a_subgraph_names_the_inner_node(saver):
    def program(note):
        return in_a_row(inner=in_a_row(a=lambda s: None, b=lambda s: {"note": note}).compile())

    order(saver, program(1), t=0)
    assert Timeline(saver, app=program(2)).backtest().threads[0].node == "inner/b"


def test_answers_and_breakpoints_are_passed_as_they_were(saver):
    def program(question, stamp=itertools.count()):  # noqa: B008
        nodes = {
            "a": lambda s: {"amount": next(stamp)},
            "b": lambda s: {"note": interrupt(question)},
        }
        return in_a_row(**nodes, c=lambda s: None).compile(saver, interrupt_before=["c"])

    app = program("Pay?")
    for given in ({"amount": 1}, Command(resume="yes"), None):
        app.invoke(given, on("done"))
    app.invoke({"amount": 1}, on("waiting"))
    assert Timeline(saver, app=app).backtest(ignore_paths=["amount"]).counts == {"same": 2}
    (group,) = Timeline(saver, app=program("Really pay?")).backtest(compare="actions").groups
    assert (group.kind, group.node, len(group.thread_ids)) == ("interrupt", "b", 2)


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)

        def connections():
            count = 0
            with suppress(BlockingIOError):
                while not server.accept()[0].close():
                    count += 1
            return count

        yield server.getsockname(), connections


def directly(address):
    return lambda state: socket.create_connection(address).close()


def on_a_pool(address):
    def post(state):
        with ThreadPoolExecutor() as pool:
            pool.submit(directly(address), state).exception()  # And it hides the error.

    return post


def with_asyncio(address):
    async def post(state):
        (await asyncio.open_connection(*address))[1].close()

    return post


@pytest.mark.parametrize("connect", [directly, on_a_pool, with_asyncio])
def test_a_nodes_own_connection_is_stopped_unless_its_host_is_allowed(saver, listener, connect):
    address, connections = listener
    builder = in_a_row(post=connect(address))
    order(saver, builder, t=1)
    timeline = Timeline(saver, app=builder)
    assert connections() == 1
    for hosts in ((), ["127.0.0.1:1"]):
        assert outcomes(timeline.backtest(allow_hosts=hosts)) == {"t": "blocked"}
    assert connections() == 0
    for host in ("localhost", f"127.0.0.1:{address[1]}"):
        assert timeline.backtest(allow_hosts=[host]).passed
    directly(address)(None)  # The program itself is free again.
    assert connections() == 3


@pytest.mark.parametrize("method", ["invoke", "stream"])
def test_a_live_call_and_other_threads_may_connect(saver, listener, method):
    address, connections = listener
    go, done = threading.Semaphore(0), threading.Semaphore(0)
    threading.Thread(
        target=lambda: go.acquire() and (directly(address)(None), done.release())
    ).start()

    class Remote(Clerk):
        def _generate(self, *arguments, **options):
            directly(address)(None)
            return super()._generate(*arguments, **options)

        def _stream(self, *arguments, **options):
            from langchain_core.messages import AIMessageChunk
            from langchain_core.outputs import ChatGenerationChunk

            directly(address)(None)
            yield ChatGenerationChunk(message=AIMessageChunk("hi"))

    def ask(state):
        list(getattr(Remote(), method)("1"))
        if PAID:
            go.release(), done.acquire()

    order(saver, in_a_row(ask=ask), t=1)
    PAID.append("now in the backtest")
    assert Timeline(saver, app=in_a_row(ask=ask)).backtest(models="live").passed
    assert connections() == 3


def test_writes_to_a_store_go_to_an_overlay(saver):
    def remember(state, *, store):
        store.put(("m",), "new", {"n": 1}), store.delete(("m",), "gone")
        found = [item.key for item in store.search(("m",))]
        ASKED.append((sorted(found), store.get(("m",), "new").value, store.get(("m",), "gone")))

    store = InMemoryStore()
    order(saver, in_a_row(remember=lambda state: None), t=1)
    store.put(("m",), "kept", {}), store.put(("m",), "gone", {})
    assert Timeline(saver, app=in_a_row(remember=remember).compile(store=store)).backtest().passed
    assert ASKED == [(["kept", "new"], {"n": 1}, None)]
    assert sorted(item.key for item in store.search(("m",))) == ["gone", "kept"]


@dataclass
class Caller:
    tenant: str


def test_a_thread_whose_context_is_gone_is_skipped(saver):
    builder = in_a_row(Caller, tell=lambda state, runtime: {"note": runtime.context.tenant})
    builder.compile(saver).invoke({"amount": 1}, on("gone"), context=Caller("gone"))
    builder.compile(saver, store_context=True).invoke(
        {"amount": 1}, on("kept"), context=Caller("kept")
    )
    timeline = Timeline(saver, app=builder)
    assert outcomes(timeline.backtest()) == {"gone": "skipped", "kept": "same"}
    only = timeline.backtest("gone")
    assert (only.passed, "had a context" in only.threads[0].reason) == (False, True)
    assert timeline.backtest(context=lambda thread: Caller(thread)).counts == {"same": 2}  # noqa: PLW0108


def test_selection_budget_and_ctrl_c(saver, tmp_path):
    talk(saver, **{f"t{n}": [n] for n in range(6)})
    timeline = Timeline(saver, app=desk())
    sample = list(outcomes(timeline.backtest(sample=3, seed=1)))
    assert len(sample) == 3
    assert sample == list(outcomes(timeline.backtest(sample=3, seed=1, concurrency=3)))
    assert list(outcomes(timeline.backtest(limit=2))) == ["t5", "t4"]
    spent = timeline.backtest(models="live", max_tokens=30, concurrency=1)
    assert (spent.stopped, spent.tokens_spent, spent.not_run, spent.passed) == (
        "max_tokens",
        40,
        4,
        False,
    )

    def press(done, total):
        if done == 2:
            raise KeyboardInterrupt

    partial = timeline.backtest(progress=press)
    assert (partial.stopped, len(partial.threads), partial.not_run) == ("interrupted", 2, 4)
    with pytest.raises(ValueError, match="no thread 'nope'"):
        timeline.backtest(["nope"])
    assert not timeline.backtest(prefix="nope").passed


def test_a_folder_of_exports_with_a_bad_file_is_tried_and_saved(saver, tmp_path):
    talk(saver, a=[5, 500])
    Timeline(saver).export("a", tmp_path / "a.forkpoint")
    (tmp_path / "junk.forkpoint").write_text("junk")
    timeline, saved = Timeline(MemorySaver(), app=desk("99")), tmp_path / "saved.db"
    report = timeline.backtest(folder=tmp_path, models="live", save=saved)
    assert [thread.outcome for thread in report.threads] == ["changed", "skipped"]
    with Timeline(saved) as kept:
        assert kept.diff("a@main", f"a@{report.groups[0].example.branch}").changes
        assert kept.value("backtest-report", "__root__.groups[0].node") == "model"
    with pytest.raises(ValueError, match="Name a new one"):
        timeline.backtest(folder=tmp_path, save=saved)


@pytest.mark.parametrize("asks_first", [True, False])
def test_an_interrupt_inside_a_reused_tool_is_no_change_and_one_outside_it_is(saver, asks_first):
    @tool
    def pay(amount: int) -> str:
        """Pay, if a person agrees."""
        PAID.append(interrupt(f"Pay {amount}?"))
        return "paid"

    def graph(asks):
        def work(state):
            if asks:
                interrupt("Begin?")
            return {"said": pay.invoke({"amount": state["amount"]})}

        return StateGraph(dict).add_node(work).add_edge(START, "work").compile(saver)

    for thread_id, answers in ("finished", 2), ("waiting", 1):
        config = {"configurable": {"thread_id": thread_id}}
        for given in ({"amount": 5}, *[Command(resume="yes")] * answers):
            graph(asks=True).invoke(given, config)
    PAID.clear()
    report = Timeline(saver, graph(asks_first)).backtest(["finished", "waiting"])
    expected = "same" if asks_first else "changed"
    assert ([thread.outcome for thread in report.threads], PAID) == ([expected] * 2, [])
