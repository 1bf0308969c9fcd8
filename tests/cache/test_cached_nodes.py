"""What the node cache answers for, and what it must not."""

import asyncio
import operator
import threading
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.runnables import RunnableLambda
from langgraph import types as their_types
from langgraph.cache.memory import InMemoryCache as TheirCache
from langgraph.graph import StateGraph as TheirGraph

from forkpoint.cache.base import BaseCache
from forkpoint.cache.memory import InMemoryCache
from forkpoint.cache.sqlite import SqliteCache
from forkpoint.channels import UntrackedValue
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.errors import ForkpointWarning, UnrecordedCallError, UnstorableValueError
from forkpoint.func import entrypoint, task
from forkpoint.graph import END, START, MessagesState, StateGraph
from forkpoint.langgraph import attach
from forkpoint.timeline import Timeline
from forkpoint.types import CachePolicy, Command, RetryPolicy, Send, interrupt
from support.shell import Shell

POLICY, ONE_KEY = CachePolicy(), CachePolicy(key_func=lambda _: "key")
APP = """
from forkpoint.cache.sqlite import SqliteCache
from forkpoint.func import entrypoint
from forkpoint.types import CachePolicy

graph = entrypoint(cache=SqliteCache(path="a.db"), cache_policy=CachePolicy())(lambda n: n)
"""


class State(TypedDict, total=False):
    x: Any
    out: Any
    log: Annotated[list, operator.add]
    secret: Annotated[Any, UntrackedValue]


class OwnCache(BaseCache):
    def __init__(self):
        self.entries = {}

    def get(self, keys):
        return {k: self.serde.loads_typed(self.entries[k]) for k in keys if k in self.entries}

    def set(self, pairs):
        self.entries |= {key: self.serde.dumps_typed(value) for key, (value, _) in pairs.items()}

    clear = aget = aset = aclear = None


def thread(name):
    return {"configurable": {"thread_id": str(name)}}


def graph_of(action, saver=None, cache=None, policy=POLICY, **options):
    builder = StateGraph(State).add_node("a", action, cache_policy=policy, **options)
    return builder.add_edge(START, "a").compile(saver, cache=cache or InMemoryCache())


def counted(ran):
    return lambda state: ran.append(1) or {"out": [len(ran)]}


def test_the_default_key_tells_inputs_apart_and_ignores_order():
    ran = []
    graph = graph_of(counted(ran))
    different = [1, 1.0, True, "1", b"1", [1], (1,), {1}, {"a": 1}, (("a", 1),), 0.0, -0.0, None]
    for x in different * 2:
        graph.invoke({"x": x})
    assert len(ran) == len(different)
    for x in [[{"a": 1, "b": 2}, {0, 8}, {1: 1, 2: 2}], [{"b": 2, "a": 1}, {8, 0}, {2: 2, 1: 1}]]:
        assert graph.invoke({"x": x})["out"] == [len(different) + 1]


@pytest.mark.parametrize("wrap", [lambda f: f, RunnableLambda, lambda f: graph_of(f, policy=None)])
def test_functions_of_one_name_do_not_share_entries(wrap):
    def times(factor):
        return lambda state: {"out": factor * state["x"]}

    cache = InMemoryCache()
    actions = [times(2), times(3), lambda s: {"out": 4}, lambda s: {"out": 5}]
    outputs = [graph_of(wrap(action), cache=cache).invoke({"x": 1})["out"] for action in actions]
    assert outputs == [2, 3, 4, 5]


@pytest.mark.parametrize("kind", [InMemoryCache, TheirCache, OwnCache])
def test_any_cache_hands_out_fresh_objects(kind):
    graph = graph_of(counted([]), cache=kind(), policy=their_types.CachePolicy(ttl=60))
    for _ in range(3):
        out = graph.invoke({"x": 1})["out"]
        assert out == [1]
        out.append("edited")


def test_a_bad_key_or_result_is_an_error_that_no_handler_hides():
    handled = {"error_handler": lambda state: {"out": "hidden"}}
    with pytest.raises(UnstorableValueError, match=r"node 'a'.*key_func"):
        graph_of(counted([]), **handled).invoke({"x": threading.Lock()})
    with pytest.raises(TypeError, match="key_func of node 'a' must return a str"):
        graph_of(counted([]), policy=CachePolicy(key_func=len), **handled).invoke({"x": 1})
    with pytest.raises(UnstorableValueError, match="cached result of node 'a'"):
        graph_of(lambda state: {"out": threading.Lock()}, **handled).invoke({"x": 1})
    assert graph_of(counted([]), policy=ONE_KEY).invoke({"x": threading.Lock()})["out"] == [1]
    with pytest.raises(ValueError, match="'b', which is not a node"):
        graph_of(counted([])).clear_cache(["b"])


def ask(state):
    return {"out": interrupt("Pay?")}


@task(cache_policy=POLICY)
def ask_in_task(state):
    return ask(state)


@pytest.mark.parametrize("place", ["node", "task", "subgraph", "stateless subgraph"])
def test_an_answer_never_reaches_another_thread(place):
    action = {
        "node": ask,
        "task": lambda state: ask_in_task(state).result(),
        "subgraph": graph_of(ask),
        "stateless subgraph": graph_of(ask, False),
    }[place]
    graph = graph_of(action, MemorySaver())
    for answer in ("yes", "no"):
        assert "__interrupt__" in graph.invoke({"x": 1}, thread(answer))
        assert graph.invoke(Command(resume=answer), thread(answer))["out"] == answer


def test_a_hit_does_not_overrule_an_answer():
    graph = graph_of(lambda s: ask(s) if s["x"] else {"out": "paid"}, MemorySaver(), policy=ONE_KEY)
    graph.invoke({"x": 1}, thread(1))
    graph.invoke({"x": 0}, thread(2))
    assert graph.invoke(Command(resume="no"), thread(1))["out"] == "no"


def test_an_edit_in_a_paused_subgraph_stays_in_its_thread():
    inner = graph_of(lambda state: {"out": state["x"]}, policy=None)
    inner.interrupt_before_nodes = ["a"]
    graph = graph_of(inner, MemorySaver())
    graph.invoke({"x": 1}, thread(1))
    inner_config = graph.get_state(thread(1), subgraphs=True).tasks[0].state.config
    graph.update_state(inner_config, {"x": "edited"})
    assert graph.invoke(None, thread(1))["out"] == "edited"
    assert "out" not in graph.invoke({"x": 1}, thread(2))


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        (lambda state: state["x"].append(1), "edited in place"),
        (lambda state: {"secret": threading.Lock()}, "UntrackedValue"),
        (lambda state: {"out": {"secret": state["secret"]}}, "UntrackedValue"),
        (lambda state: Command(goto=Send("b", state)), "UntrackedValue"),
        (graph_of(lambda state: None, True, policy=None), "checkpointer=True"),
    ],
)
def test_a_result_that_a_hit_could_not_replace_is_not_kept(action, reason):
    cache = OwnCache()
    builder = StateGraph(State).add_node("a", action, cache_policy=POLICY).add_edge(START, "a")
    graph = builder.add_node("b", lambda state: None).compile(MemorySaver(), cache=cache)
    with pytest.warns(ForkpointWarning, match=reason):
        graph.invoke({"x": [], "secret": "token"}, thread(1))
    assert cache.entries == {}


def test_an_edit_that_is_returned_is_cached_and_routers_run_again():
    ran, routes = [], ["b", END]

    def edit(state):
        ran.append(1)
        state["x"].append(1)
        state["out"] = "set"
        return state

    builder = StateGraph(State).add_node(edit, cache_policy=POLICY).add_edge(START, "edit")
    builder.add_node("b", lambda s: {"log": ["b"]}).add_conditional_edges(
        "edit", lambda s: routes.pop()
    )
    graph = builder.compile(cache=InMemoryCache())
    assert graph.invoke({"x": []}) == {"x": [1], "out": "set", "log": []}
    assert (graph.invoke({"x": []}), ran) == ({"x": [1], "out": "set", "log": ["b"]}, [1])


def test_only_the_attempt_that_succeeds_is_kept():
    ran = []

    def flaky(state):
        ran.append(1)
        if len(ran) < 4:
            state["x"].append("undone")
            raise ConnectionError
        return {"out": len(ran)}

    retry = RetryPolicy(initial_interval=0, jitter=False, max_attempts=2)
    graph = graph_of(flaky, MemorySaver(), retry_policy=retry)
    with pytest.raises(ConnectionError):
        graph.invoke({"x": []}, thread(0))
    assert [graph.invoke({"x": []}, thread(n))["out"] for n in (1, 2)] == [4, 4]


def test_trouble_with_an_entry_loses_no_work():
    cache = OwnCache()
    graph = graph_of(counted([]), cache=cache)
    graph.invoke({"x": 1})
    [key] = cache.entries
    cache.set({key: (cache.get([key])[key][:-1] + b"\7", None)})
    cache.set = lambda pairs: 1 / 0
    with pytest.warns(ForkpointWarning) as caught:
        assert graph.invoke({"x": 1})["out"] == [2]
    assert ["not be read" in str(caught[0].message), "written" in str(caught[1].message)] == [1, 1]


def test_previous_is_part_of_an_entrypoints_key():
    @entrypoint(MemorySaver(), None, InMemoryCache(), cache_policy=POLICY)
    def total(n, *, previous=None):
        return n + (previous or 0)

    assert [total.invoke(1, thread(1)) for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("has_id", [False, True])
def test_an_async_agent_gets_a_new_message_from_each_hit(tmp_path, has_id):
    model, path = FakeListChatModel(responses=["one", "two", "three"]), tmp_path / "a.db"

    async def reply(state):
        message = await model.ainvoke(state["messages"])
        return {"messages": [message if has_id else ("ai", message.content)]}

    async def chat():
        policy = CachePolicy(key_func=lambda state: state["messages"][-1].content)
        builder = StateGraph(MessagesState).add_node(reply, cache_policy=policy)
        async with SqliteSaver.from_conn_string(path) as saver, SqliteCache(path=path) as cache:
            graph = builder.add_edge(START, "reply").compile(saver, cache=cache)
            for text in "aba":
                state = await graph.ainvoke({"messages": [text]}, thread(1))
        return [message.content for message in state["messages"]]

    assert asyncio.run(chat()) == ["a", "one", "b", "two", "a", "one"]


@pytest.mark.parametrize("cache", [None, TheirCache, InMemoryCache])
def test_a_hit_shows_in_the_history_on_either_engine(tmp_path, cache):
    path, ran = str(tmp_path / "a.db"), []
    with SqliteSaver.from_conn_string(path) as saver:
        graph = graph_of(counted(ran), saver)
        if cache:
            builder = TheirGraph(State).add_edge(START, "a")
            builder.add_node("a", counted(ran), cache_policy=their_types.CachePolicy())
            graph = attach(builder.compile(cache=cache()), saver)
        for name in ("miss", "hit"):
            graph.invoke({"x": 1}, thread(name))
        graph.invoke({"x": 2}, thread("edit"), interrupt_before=["a"])
        graph.update_state(thread("edit"), {"out": 0}, as_node="a")
        timeline = Timeline(saver, graph)
        for name in ("miss", "hit", "edit"):
            runs = [run for entry in timeline.log(name).entries for run in entry.ran]
            assert [run.node for run in runs if run.cached] == ["a"] * (name == "hit")
            assert timeline.show(f"{name}@a").tasks[0].cached == (name == "hit")
    assert ran == [1]
    assert "a (cached)" in Shell(tmp_path)("log", "hit", "--db", path).stdout
    assert "done, cached" in Shell(tmp_path)("show", "hit@a", "--db", path).stdout


def test_a_tasks_hit_shows_in_the_history():
    saver, double = MemorySaver(), task(cache_policy=POLICY)(lambda n: 2 * n)
    graph = graph_of(lambda s: {"out": [double(n).result() for n in (1, 1)]}, saver, policy=None)
    graph.invoke({"x": 1}, thread("t"))
    assert [call.cached for call in Timeline(saver).show("t@a").calls] == [False, True]


def test_the_command_that_runs_a_graph_shows_a_hit(tmp_path):
    (tmp_path / "cached_app.py").write_text(APP)
    command = "run", "cached_app.py:graph", "--db", "a.db", "--input", "1", "--thread"
    shown = [Shell(tmp_path)(*command, name).stderr for name in ("miss", "hit")]
    assert ["cached" in text for text in shown] == [False, True]


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("is_attached", [False, True])
def test_a_trial_neither_reads_nor_writes(is_attached, is_inside):
    saver, cache, ran = MemorySaver(), OwnCache(), []
    graph = graph_of(counted(ran), None if is_inside else saver, cache)
    graph = graph_of(graph, saver, policy=None) if is_inside else graph
    if is_attached:
        policy = their_types.CachePolicy()
        builder = TheirGraph(State).add_node("a", counted(ran), cache_policy=policy)
        graph = builder.add_edge(START, "a").compile(cache=cache)
        outer = TheirGraph(State).add_node("a", graph).add_edge(START, "a").compile()
        graph = attach(outer if is_inside else graph, saver)
    graph.invoke({"x": 1}, thread("t"))
    entries, timeline = dict(cache.entries), Timeline(saver, graph)
    timeline.replay("t@a")
    timeline.fork("t@a", "other", set={"x": 2})
    assert (len(ran), cache.entries) == (3, entries)


def test_a_hit_that_edits_a_message_keeps_its_id():
    def shorten(state):
        return {"messages": [AIMessage("short", id="1"), RemoveMessage(id="2")]}

    builder = StateGraph(MessagesState).add_node(shorten, cache_policy=ONE_KEY)
    graph = builder.add_edge(START, "shorten").compile(cache=InMemoryCache())
    for _ in range(2):
        state = graph.invoke({"messages": [AIMessage("long", id=id) for id in "12"]})
        assert [(m.id, m.content) for m in state["messages"]] == [("1", "short")]


@pytest.mark.parametrize("has_sibling", [False, True])
def test_a_result_that_a_reducer_rejects_is_not_kept(has_sibling):
    results, ran = iter(["no list", ["a list"]]), []
    builder = StateGraph(State).add_edge(START, "a")
    builder.add_node("a", lambda _: {"log": next(results)}, cache_policy=POLICY)
    if has_sibling:
        builder.add_node("b", counted(ran), cache_policy=POLICY).add_edge(START, "b")
    graph = builder.compile(cache=InMemoryCache())
    with pytest.raises(TypeError):
        graph.invoke({"x": 1, "log": []})
    for _ in range(2):
        assert graph.invoke({"x": 1, "log": []})["log"] == ["a list"]
    assert len(ran) == has_sibling


def test_an_offline_replay_of_a_hit_says_why_it_has_no_calls():
    model, saver = FakeListChatModel(responses=["one"]), MemorySaver()
    graph = graph_of(lambda _: {"out": model.invoke("hi").content}, saver, InMemoryCache())
    for name in ("miss", "hit"):
        graph.invoke({"x": 1}, thread(name))
    timeline = Timeline(saver, graph)
    with pytest.raises(UnrecordedCallError, match="from the node cache"):
        timeline.replay("hit@a", offline=True)
    assert "from the node cache" in repr(timeline.backtest("hit").threads[0])
