"""When a node runs again, each @task or subgraph call finds its own result, answer and key."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from operator import methodcaller
from threading import Lock

import pytest

from forkpoint.errors import AmbiguousCallError
from forkpoint.func import task
from forkpoint.graph import START, StateGraph
from forkpoint.runtime import get_runtime
from forkpoint.types import interrupt
from support.calling_styles import AT_ONCE, Rig, Trail, failing, node

NAMES = ["alice", "bob"]


def pricer(kind, body):
    """An async function that calls `body(name)` through an @task or a subgraph."""

    async def price(name, extra=None):
        return body(name)

    if kind == "task":
        return task(price)

    async def inner(state):
        return {"trail": [body(state["item"][0])]}

    builder = StateGraph(Trail).add_node(inner).add_edge(START, "inner")
    graph = builder.compile(name="price", checkpointer=False if kind == "stateless" else None)

    async def call(*item):
        return (await graph.ainvoke({"item": item}))["trail"][0]

    return call


def in_turns(call):
    """Calls for each name from an asyncio task of its own, in the opposite order each time."""
    orders = itertools.cycle([NAMES, NAMES[::-1]])

    async def flow(name, place):
        for _ in range(20 * place):
            await asyncio.sleep(0)
        return await call(name)

    async def gather():
        order = next(orders)
        return await asyncio.gather(*(flow(name, order.index(name)) for name in NAMES))

    return gather


kinds = pytest.mark.parametrize("kind", ["task", "subgraph"])


@kinds
@pytest.mark.parametrize("how", ["pause", "failure", "retry"])
def test_concurrent_calls_get_their_own_results(async_rig, saver, kind, how):
    ran = []
    gather = in_turns(pricer(kind, lambda name: ran.append(name) or name))
    stop = (lambda _: interrupt("ok?")) if how == "pause" else failing(lambda _: None)

    async def quote(state):
        quotes = await gather()
        stop(state)
        return {"item": quotes}

    policy = AT_ONCE if how == "retry" else None
    thread = async_rig.thread(async_rig.build("START>a", a=node(quote, retry_policy=policy)), saver)
    with suppress(ConnectionError):
        thread.start()
    assert (thread.answer(True) if how == "pause" else thread.resume())["item"] == NAMES
    assert sorted(ran) == NAMES


@pytest.mark.parametrize("kind", ["task", "subgraph", "stateless"])
def test_concurrent_calls_get_their_own_answers(async_rig, kind):
    gather = in_turns(pricer(kind, interrupt))

    async def quote(state):
        return {"item": await gather()}

    thread = async_rig.thread(async_rig.build("START>a", a=quote))
    thread.start()
    while ids := thread.ids:
        thread.answer({id: f"for {name}" for name, id in ids.items()})
    assert thread.state().values["item"] == ["for alice", "for bob"]


@kinds
def test_an_unfinished_call_keeps_its_idempotency_key(async_rig, kind):
    keys = {}

    def charge(name):
        keys.setdefault(name, []).append(get_runtime().idempotency_key)
        if len(keys[name]) == 1:
            raise ConnectionError

    price = pricer(kind, charge)

    async def caught(name):
        with suppress(ConnectionError):
            await price(name)

    gather = in_turns(caught)

    async def quote(state):
        await gather()
        interrupt("again?")

    thread = async_rig.thread(async_rig.build("START>a", a=quote))
    thread.start()
    thread.answer(True)
    assert [len(set(keys[name])) for name in NAMES] == [1, 1]
    assert keys["alice"] != keys["bob"]


@kinds
def test_a_new_call_that_comes_first_does_not_take_an_earlier_ones_result(async_rig, kind):
    ran, outage = [], failing(lambda _: None)
    price = pricer(kind, lambda name: ran.append(name) or name)

    async def flow(name):
        if name == "bob":
            outage(None)
        return await price(name)

    gather = in_turns(flow)

    async def quote(state):
        return {"item": await gather()}

    thread = async_rig.thread(async_rig.build("START>a", a=quote))
    with pytest.raises(ConnectionError):
        thread.start()
    assert thread.resume()["item"] == ran == NAMES


@kinds
@pytest.mark.parametrize("helper", [False, True])
def test_varying_arguments_go_by_order_when_one_task_made_the_calls(async_rig, kind, helper):
    ran, stamps = [], itertools.count()
    price = pricer(kind, lambda name: ran.append(name) or name)

    async def each():
        return [await price(name, next(stamps)) for name in NAMES]

    async def quote(state):
        quotes = await (asyncio.create_task(each()) if helper else each())
        interrupt("ok?")
        return {"item": quotes}

    thread = async_rig.thread(async_rig.build("START>a", a=quote))
    thread.start()
    assert thread.answer(True)["item"] == ran == NAMES


@kinds
def test_varying_arguments_from_several_tasks_are_refused(async_rig, kind):
    ran, stamps = [], itertools.count()
    price = pricer(kind, lambda name: ran.append(name) or name)
    gather = in_turns(lambda name: price(name, next(stamps)))

    async def quote(state):
        quotes = await gather()
        interrupt("ok?")
        return {"item": quotes}

    thread = async_rig.thread(async_rig.build("START>a", a=quote))
    thread.start()
    with pytest.raises(AmbiguousCallError, match=f"'a'.*{kind} 'price'"):
        thread.answer(True)
    assert ran == NAMES
    with pytest.warns(Warning, match="will run again"):
        thread.update({})
    assert thread.resume()["__interrupt__"]
    assert sorted(ran) == sorted(2 * NAMES)


class Client:
    def __init__(self, name):
        self.name, self.lock = name, Lock()

    def own_name(self):
        return self.name


def self_referring(name):
    def get(again=True):
        return get(False) if again else name

    return get


CALLABLES = {
    "closure": lambda name: lambda: name,
    "closure-over-a-client": lambda name: (lambda client: lambda: client.name)(Client(name)),
    "closure-over-itself": self_referring,
    "default": lambda name: lambda given=name: given,
    "keyword-default": lambda name: lambda *, given=name: given,
    "code": {"alice": lambda: "alice", "bob": lambda: "bob"}.get,
    "partial": lambda name: partial(str, name),
    "partial-keyword": lambda name: partial(str, object=name),
    "method": lambda name: Client(name).own_name,
    "builtin-method": lambda name: name.lower,
    "methodcaller": lambda name: partial(methodcaller("format", name), "{}"),
    "set": lambda name: partial(lambda clients: next(iter(clients)).name, {Client(name)}),
}


@pytest.mark.parametrize("make", CALLABLES.values(), ids=CALLABLES)
def test_concurrent_calls_are_told_apart_by_what_a_callable_holds(async_rig, make):
    ran = []

    @task
    async def price(get_name):
        ran.append(get_name())
        return get_name()

    gather = in_turns(lambda name: price(make(name)))

    async def quote(state):
        quotes = await gather()
        interrupt("ok?")
        return {"item": quotes}

    thread = async_rig.thread(async_rig.build("START>a", a=quote))
    thread.start()
    assert thread.answer(True)["item"] == ran == NAMES


def test_calls_from_a_thread_pool_are_told_apart_by_arguments_that_cannot_be_stored():
    rig, orders = Rig(None), iter([NAMES, NAMES[::-1]])
    price = task(lambda client: client.name)

    def quote(state):
        quotes = {}
        for name in next(orders):
            with ThreadPoolExecutor(1) as pool:
                quotes[name] = (
                    pool.submit(copy_context().run, price, Client(name)).result().result()
                )
        interrupt("ok?")
        return {"item": quotes}

    thread = rig.thread(rig.build("START>a", a=quote))
    thread.start()
    assert thread.answer(True)["item"] == {name: name for name in NAMES}


def test_one_thread_that_changes_its_order_is_stopped_and_then_put_right():
    rig, orders = Rig(None), iter([["bob"], NAMES, NAMES])
    price, outage = task(lambda name: name), failing(lambda _: None)

    def quote(state):
        quotes = [price(name).result() for name in next(orders)]
        outage(state)
        return {"item": quotes}

    thread = rig.thread(rig.build("START>a", a=quote))
    with pytest.raises(ConnectionError):
        thread.start()
    with pytest.raises(AmbiguousCallError, match="another order"):
        thread.resume()
    assert thread.resume()["item"] == NAMES
