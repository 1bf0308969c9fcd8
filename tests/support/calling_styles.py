"""Builds small graphs and drives them in either calling style, so that one test covers both."""

import asyncio
import inspect
import operator
import uuid
from itertools import pairwise
from typing import Annotated, Any, NamedTuple, TypedDict

import pytest

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.graph import START, StateGraph
from forkpoint.types import Command, RetryPolicy, interrupt

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False)


class Trail(TypedDict, total=False):
    trail: Annotated[list, operator.add]
    item: Any


def add_new(old, new):
    return old + [word for word in new if word not in old]


class Shared(TypedDict, total=False):
    """For subgraphs, which hand their parent's items back to it."""

    trail: Annotated[list, add_new]
    item: Any


def mark(word):
    return lambda state: {"trail": [word]}


def ask(*questions):
    return lambda state: {"trail": [f"{q}={interrupt(q)}" for q in questions]}


def failing(function, times=1, error=ConnectionError):
    """Calls `function`, and the first `times` raises instead of returning its result."""
    left = [times]

    def flaky(state):
        result = function(state)
        if left[0]:
            left[0] -= 1
            raise error("the service is down")
        return result

    return flaky


class Configured(NamedTuple):
    action: Any
    options: dict


def node(action=None, **options):
    """A node for `Rig.build` with options for add_node."""
    return Configured(action, options)


class Rig:
    def __init__(self, runner):
        self.runner = runner
        self.is_async = runner is not None
        self.ran = []

    def take_ran(self):
        ran, self.ran[:] = self.ran[:], []
        return ran

    def call(self, target, method, *args, **kwargs):
        result = self.inside(target, method, *args, **kwargs)
        return self.runner.run(result) if self.is_async else result

    def iterate(self, target, method, *args, **kwargs):
        source = self.inside(target, method, *args, **kwargs)
        return self._bridge(source) if self.is_async else source

    def _bridge(self, source):
        async def finish(step):
            return await step

        end = object()
        try:
            while (item := self.runner.run(finish(anext(source, end)))) is not end:
                yield item
        finally:
            self.runner.run(finish(source.aclose()))

    def inside(self, target, method, *args, **kwargs):
        """For a function to yield: a call of `method` or of its async form."""
        return getattr(target, "a" * self.is_async + method)(*args, **kwargs)

    def result(self, future):
        """For a function to yield: the result of an @task call."""
        return future if self.is_async else future.result()

    def function(self, body, name=None):
        """`body` as a function or a coroutine function. In a generator, `yield` means `await`."""

        def begin(*args, **kwargs):
            if name:
                self.ran.append(name)
            result = body(*args, **kwargs)
            return (yield from result) if inspect.isgenerator(result) else result

        def plain(*args, **kwargs):
            steps, value = begin(*args, **kwargs), None
            while True:
                try:
                    value = steps.send(value)
                except StopIteration as end:
                    return end.value

        async def coroutine(*args, **kwargs):
            steps, value = begin(*args, **kwargs), None
            while True:
                try:
                    pending = steps.send(value)
                except StopIteration as end:
                    return end.value
                value = await pending

        made = coroutine if self.is_async else plain
        made.__name__, made.__wrapped__ = name or body.__name__, body
        return made

    def build(self, edges, schema=Trail, /, **nodes):
        """A builder from paths such as "START>a>b START>c b+c>d", where + makes a join.

        A node that is not given adds its name to the trail. Each run of a function goes in `ran`.
        """
        builder = schema if isinstance(schema, StateGraph) else StateGraph(schema)
        for name in dict.fromkeys([*edges.replace(">", " ").replace("+", " ").split(), *nodes]):
            if name != "START":
                given = nodes.get(name)
                action, options = given if isinstance(given, Configured) else (given, {})
                action = action or mark(name)
                if inspect.isfunction(action) and not inspect.iscoroutinefunction(action):
                    action = self.function(action, name)
                builder.add_node(name, action, **options)
        for path in edges.split():
            for source, target in pairwise(path.replace("START", START).split(">")):
                builder.add_edge(source.split("+") if "+" in source else source, target)
        return builder

    def blocking(self, function, name):
        """A node that stays sync in async runs, so that it can wait on a threading.Event."""
        return _Blocking(function, name, self.ran)

    def thread(self, graph, saver=None, **options):
        """A new thread of a builder, compiled with these options, or of a compiled graph."""
        if isinstance(graph, StateGraph):
            graph = graph.compile(checkpointer=saver or MemorySaver(), **options)
        return Thread(self, graph, {"configurable": {"thread_id": f"thread-{uuid.uuid4()}"}})


class _Blocking:
    def __init__(self, function, name, ran):
        self._function, self._name, self._ran = function, name, ran

    def __call__(self, state):
        self._ran.append(self._name)
        return self._function(state)


class Thread:
    def __init__(self, rig, app, config):
        self.rig, self.app, self.config = rig, app, config
        self.id = config["configurable"]["thread_id"]

    def under(self, builder, **options):
        """The same thread after a change of code."""
        app = builder.compile(checkpointer=self.app.checkpointer, **options)
        return Thread(self.rig, app, self.config)

    def where(self, **configurable):
        return {"configurable": {"thread_id": self.id, **configurable}}

    def invoke(self, given, at=None, **options):
        return self.rig.call(self.app, "invoke", given, at or self.config, **options)

    def start(self, **values):
        return self.invoke({"trail": [], **values})

    def resume(self, at=None, **options):
        return self.invoke(None, at, **options)

    def answer(self, value, at=None, **options):
        return self.invoke(Command(resume=value), at, **options)

    def stream(self, given, at=None, **options):
        return self.rig.iterate(self.app, "stream", given, at or self.config, **options)

    def update(self, values, as_node=None, at=None, **options):
        config = at or self.config
        return self.rig.call(self.app, "update_state", config, values, as_node, **options)

    def state(self, at=None, **options):
        return self.rig.call(self.app, "get_state", at or self.config, **options)

    def history(self, at=None, **options):
        return list(self.rig.iterate(self.app, "get_state_history", at or self.config, **options))

    def before(self, name, at=None):
        """The config of the first checkpoint at which `name` was to run."""
        return next(s.config for s in reversed(self.history(at)) if name in s.next)

    @property
    def trail(self):
        return self.state().values["trail"]

    @property
    def questions(self):
        return sorted(question.value for question in self.state().interrupts)

    @property
    def ids(self):
        return {question.value: question.id for question in self.state().interrupts}

    @property
    def status(self):
        threads = self.app.checkpointer.list_threads(prefix=self.id)
        return next((info.status for info in threads), None)


def asked(result):
    return sorted(question.value for question in result.get("__interrupt__", ()))


@pytest.fixture(params=["sync", "async"])
def rig(request):
    if request.param == "sync":
        yield Rig(None)
    else:
        with asyncio.Runner() as runner:
            yield Rig(runner)


@pytest.fixture
def async_rig():
    """For what only async runs can do."""
    with asyncio.Runner() as runner:
        yield Rig(runner)
