"""Kinds of state, input and output schemas, and entrypoints, on both engines."""

import asyncio
import operator
from dataclasses import dataclass, field
from typing import Annotated, TypedDict

import pytest
from pydantic import BaseModel

from differential.both import attempt, chain, history, on_both, thread


class Typed(TypedDict, total=False):
    n: int
    note: str
    log: Annotated[list, operator.add]


class Model(BaseModel):
    n: int
    note: str = "default"
    log: Annotated[list, operator.add] = []


@dataclass
class Data:
    n: int
    note: str = "default"
    log: Annotated[list, operator.add] = field(default_factory=list)


class Question(TypedDict):
    n: int


class Reply(BaseModel):
    note: str


class Private(TypedDict):
    secret: str


def observe(api, make, given, version="v1"):
    graph = make(checkpointer=api.MemorySaver())
    seen = {"invoke": attempt(graph.invoke, given, thread(), version=version)}
    for mode in ("values", "updates", "tasks", "checkpoints"):
        stream = graph.stream(given, thread(mode), stream_mode=mode, version=version)
        seen[mode] = attempt(list, stream)
    return {**seen, "history": history(graph, thread())}


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("narrowed", [False, True])
@pytest.mark.parametrize("instance", [False, True])
@pytest.mark.parametrize("schema", [Typed, Model, Data])
@on_both
def test_state_classes(api, schema, instance, narrowed, version):
    def first(state):
        return {"log": [repr(state)]}

    def second(state):
        return schema(n=2, note="set") if instance else {"note": "set"}

    def make(**options):
        schemas = {"input_schema": Question, "output_schema": Reply} if narrowed else {}
        return chain(api, schema, first, second, schemas=schemas, **options)

    seen = observe(api, make, schema(n=1) if instance and not narrowed else {"n": 1}, version)
    if narrowed and version == "v2":
        # LangGraph forces every state into the output model, which fails until that is filled in.
        del seen["values"]
    return seen


@pytest.mark.parametrize(
    ("schema", "given", "written"),
    [
        (int, 1, 2),
        (int, 0, 0),
        (str, "a", None),
        (dict, {"a": 1}, {"b": 2}),
        (list, [1], [2]),
        (Annotated[list, operator.add], [1], [2]),
        (Annotated[int, operator.add], 1, 2),
        (Model, {"n": "3"}, {"n": "bad"}),
        (Typed, {}, {}),
        (Typed, {"n": 1}, 7),
    ],
)
@on_both
def test_bare_states_and_bad_values(api, schema, given, written):
    def make(**options):
        return chain(api, schema, ("write", lambda state: written), **options)

    seen = observe(api, make, given)
    # A stored error holds the message, which each engine words for itself.
    seen["history"] = [(s.values, s.next, [t.result for t in s.tasks]) for s in seen["history"]]
    return seen


@on_both
def test_invalid_input(api):
    return [attempt(chain(api, Model, ("a", lambda state: {})).invoke, {"n": "bad"})]


@on_both
def test_a_node_with_a_schema_of_its_own(api):
    def hide(state: Question):
        return {"secret": repr(state)}

    def reveal(state: Private):
        return {"note": repr(state)}

    return observe(api, lambda **o: chain(api, Typed, hide, reveal, **o), {"n": 1, "note": "x"})


@pytest.mark.parametrize("keys", ["n", ["n"], ["note", "log"]])
@pytest.mark.parametrize("mode", ["values", "updates"])
@on_both
def test_output_keys(api, keys, mode):
    graph = chain(api, Typed, ("a", lambda state: {"n": 2}), ("b", lambda state: {"note": "x"}))
    options = {"output_keys": keys, "stream_mode": mode}
    return graph.invoke({"n": 1}, **options), list(graph.stream({"n": 1}, **options))


def workflow(api, ran):
    @api.task
    def double(n):
        ran.append(n)
        return n * 2

    @api.entrypoint(checkpointer=api.MemorySaver())
    def flow(n, *, previous=None):
        total = double(n).result() + api.interrupt("more?") + double(n + 1).result()
        return api.entrypoint.final(value=total, save=[*(previous or []), total])

    return flow


@pytest.mark.parametrize("mode", [None, "values", "updates", "tasks", "checkpoints"])
@on_both
def test_entrypoint(api, mode):
    ran, seen = [], []
    flow = workflow(api, ran)
    for given in (1, api.Command(resume=10), 2, api.Command(resume=20)):
        seen.append(list(flow.stream(given, thread(), stream_mode=mode)))
        seen.append(flow.get_state(thread()))
    return {"seen": seen, "ran": ran, "history": history(flow, thread())}


@pytest.mark.parametrize("version", ["v1", "v2"])
@on_both
def test_entrypoint_replay_and_update(api, version):
    ran = []
    flow = workflow(api, ran)
    seen = [flow.invoke(given, thread(), version=version) for given in (1, api.Command(resume=1))]
    seen.append(flow.invoke(None, history(flow, thread())[-1].config, version=version))
    seen.append(flow.invoke(api.Command(resume=2), thread(), version=version))
    seen.append(attempt(flow.update_state, thread(), 5))
    # While it is paused, a v2 result's value is None here and an empty dict in LangGraph.
    seen = [(s.value or None, s.interrupts) if hasattr(s, "interrupts") else s for s in seen]
    return {"seen": seen, "ran": ran, "history": history(flow, thread())}


@on_both
def test_async_entrypoint_that_calls_a_graph(api):
    graph = chain(api, Typed, ("ask", lambda state: {"note": api.interrupt("?")}))

    @api.task
    async def square(n):
        return n * n

    @api.entrypoint(checkpointer=api.MemorySaver())
    async def flow(numbers):
        return await graph.ainvoke({"n": sum(await asyncio.gather(*map(square, numbers)))})

    async def main():
        return [await flow.ainvoke(given, thread()) for given in ([1, 2], api.Command(resume="x"))]

    return asyncio.run(main()), history(flow, thread())
