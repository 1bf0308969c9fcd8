"""What a replay may do: modes, stubs, answers, turns and the context, on both engines."""

import asyncio
import itertools
import random
import warnings
from dataclasses import dataclass
from typing import Any, TypedDict
from unittest.mock import Mock

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from pydantic import BaseModel, SecretStr

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import ForkpointWarning, MissingContextWarning, UnrecordedCallError
from forkpoint.func import entrypoint, task
from forkpoint.graph import START, MessagesState, StateGraph
from forkpoint.prebuilt import ToolNode, tools_condition
from forkpoint.runtime import is_replay
from forkpoint.storage.retention import all_records
from forkpoint.timeline import Timeline, to_json
from forkpoint.types import Command, interrupt

pytestmark = pytest.mark.usefixtures("engine")

T = {"configurable": {"thread_id": "t"}}
ASKED, PAID = [], []


@pytest.fixture
def saver():
    ASKED.clear(), PAID.clear()
    return MemorySaver()


class Clerk(BaseChatModel):
    """Refunds the last word that the customer wrote, and then repeats the tool's reply."""

    @property
    def _llm_type(self):
        return "clerk"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        ASKED.append(last := messages[-1].content)
        call = {"name": "refund", "args": {"amount": last.split()[-1]}, "id": f"c{len(ASKED)}"}
        reply = AIMessage(last) if messages[-1].type == "tool" else AIMessage("", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])


@tool
def refund(amount: str) -> str:
    """Pay a refund."""
    PAID.append(float(amount))
    return f"refunded {amount}"


def desk(prompt=lambda: "Be kind.", context=None, is_async=False, **options):
    def model(state):
        return {"messages": [Clerk().invoke([("system", prompt()), *state["messages"]], **options)]}

    async def amodel(state):
        return {"messages": [await Clerk().ainvoke([("system", prompt()), *state["messages"]])]}

    builder = StateGraph(MessagesState, context_schema=context)
    builder.add_node("model", amodel if is_async else model).add_edge(START, "model")
    builder.add_node("tools", ToolNode([refund])).add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition)


class Order(TypedDict, total=False):
    amount: int
    note: Any


def in_a_row(context=None, **nodes):
    builder = StateGraph(Order, context_schema=context).add_sequence(list(nodes.items()))
    return builder.add_edge(START, next(iter(nodes)))


def refunded(saver, *amounts, builder=None):
    builder = builder or desk()
    for amount in amounts:
        builder.compile(saver).invoke({"messages": [f"refund {amount}"]}, T)
    ASKED.clear(), PAID.clear()
    return Timeline(saver, app=builder)


def sources(result):
    return [call.source for call in result.calls]


NINE = {"messages[0].content": "refund 9"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["live", "live", "live"]),
        ({"tools": "offline"}, ["live", "recorded", "live"]),
        ({"models": "offline"}, ["recorded", "live", "recorded"]),
        ({"offline": True, "models": "live"}, ["live", "recorded", "live"]),
        ({"offline": True, "live": ["refund"]}, ["recorded", "live", "recorded"]),
        ({"offline": True, "live": "refund"}, ["recorded", "live", "recorded"]),
    ],
    ids=str,
)
def test_models_and_tools_have_a_mode_each(saver, options, expected):
    result = refunded(saver, 5).replay("t@0", **options)
    assert sources(result) == expected
    assert (len(ASKED), len(PAID)) == (expected[::2].count("live"), expected[1] == "live")
    assert result.calls_made == expected.count("live")


async def pretend_async(amount):
    return {"pretended": amount}


@pytest.mark.parametrize(
    ("stub", "reply"),
    [(lambda amount: f"pretended {amount}", "pretended 9"), (pretend_async, '{"pretended": "9"}')],
)
def test_a_stub_stands_in_and_is_never_taken_for_a_recording(saver, stub, reply):
    builder = desk(is_async=True)
    asyncio.run(builder.compile(saver).ainvoke({"messages": ["refund 5"]}, T))
    timeline = Timeline(saver, app=builder)
    result = timeline.fork("t@0", "stubbed", set=NINE, tools="offline", stubs={"refund": stub})
    assert (result.values["messages"][-1].content, result.calls_stubbed) == (reply, 1)
    assert [call["source"] for call in to_json(result)["calls"]] == ["live", "stub", "live"]
    with pytest.raises(UnrecordedCallError, match="--stub refund"):
        timeline.replay("t@stubbed:0", offline=True)
    assert PAID == [5]


def test_a_misspelt_stub_is_reported(saver):
    with pytest.warns(ForkpointWarning, match=r"'refnud'.*really ran: refund"):
        refunded(saver, 5).replay("t@0", stubs={"refnud": str})


@pytest.mark.own_engine("@task calls are not recorded on LangGraph's engine")
def test_a_task_takes_a_stub(saver):
    @task
    def pay(amount):
        PAID.append(amount)

    flow = entrypoint(saver)(lambda amount: pay(amount).result())
    flow.invoke(3, T)
    result = Timeline(saver, app=flow).replay("t@-1", stubs={"pay": lambda amount: -amount})
    assert (result.values, sources(result), PAID) == (-3, ["stub"], [3])


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"tools": "off"}, "tools is one of live, recorded, offline"),
        ({"offline": True, "answers": "yes"}, "answers is one of"),
        ({"offline": True, "ignore": ["("]}, "no regular expression"),
        ({"ignore": ["x"]}, "no effect while every call is live"),
        ({"offline": True, "live": ["refund"], "stubs": {"refund": str}}, "Choose one"),
        ({"stubs": {"refund": "module:name"}}, "not a function"),
    ],
)
def test_a_bad_policy_is_refused_before_anything_is_written(saver, options, problem):
    timeline = refunded(saver, 5)
    before = saver.store.thread("t").root
    with pytest.raises((ValueError, TypeError), match=problem):
        timeline.replay("t@0", **options)
    assert saver.store.thread("t").root == before


def approved(saver, nested=False):
    builder = in_a_row(
        ask=lambda state: {"note": interrupt("Pay?")},
        pay=lambda state: PAID.append(state["amount"]),
    )
    if nested:  # The root's state is the same on every run, and the subgraph's is not.
        inner = in_a_row(price=lambda state: {"amount": ASKED[-1]}, rest=builder.compile())
        builder = in_a_row(inner=inner.compile())
    app = builder.compile(saver)
    app.invoke({"amount": 40}, T), app.invoke(Command(resume="yes"), T)
    return Timeline(saver, app=builder)


def test_an_answer_is_reused_only_for_the_state_that_it_was_given_in(saver):
    timeline = approved(saver)
    same = timeline.replay("t@0", "same", recorded=True)
    assert (same.status, same.answers_reused, PAID) == ("done", 1, [40, 40])
    assert timeline._resolve("t").reader.root.branches["same"].reused_answers == [
        same.answers[0].question_id
    ]
    more = timeline.fork("t@main:0", set={"amount": 40_000}, recorded=True)
    (answer,) = more.answers
    assert (more.status, answer.reused, answer.changed, PAID) == (
        "paused",
        False,
        "amount",
        [40, 40],
    )
    assert timeline.replay("t@main:0", recorded=True, answers="never").status == "paused"
    timeline.fork("t@main:0", set={"amount": 41}, recorded=True, answers="always")
    assert PAID == [40, 40, 41]


def test_the_state_of_the_subgraph_that_asks_counts_too(saver):
    ASKED.append(40)
    timeline = approved(saver, nested=True)
    assert timeline.replay("t@0", recorded=True).status == "done"
    ASKED.append(40_000)
    assert (timeline.replay("t@main:0", recorded=True).status, PAID) == ("paused", [40, 40])


def test_a_paused_trial_goes_on_under_a_policy_and_the_real_line_takes_none(saver):
    builder = StateGraph(MessagesState).add_edge(START, "ask")
    builder.add_sequence(
        [("ask", lambda state: interrupt("Go?") and None), ("desk", desk().compile())]
    )
    app = builder.compile(saver)
    app.invoke({"messages": ["refund 5"]}, T)
    timeline = Timeline(saver, app=builder)
    with pytest.raises(ValueError, match="real line"):
        timeline.resume("t", "yes", tools="offline")
    timeline.resume("t", "yes")
    timeline.replay("t@0", "trial")
    result = timeline.resume("t@trial", "yes", models="offline", tools="offline")
    assert (result.status, sources(result), PAID) == ("done", ["recorded"] * 3, [5])


def test_is_replay_holds_on_a_trial_branch_only(saver):
    builder = in_a_row(
        ask=lambda state: {"note": interrupt("?")}, mail=lambda state: PAID.append(is_replay())
    )
    builder.compile(saver).invoke({"amount": 1}, T)
    timeline = Timeline(saver, app=builder)
    timeline.replay("t@0", "trial"), timeline.replay("t@main:0", "chosen")
    timeline.resume("t", "yes"), timeline.resume("t@trial", "yes")
    timeline.checkout("t@chosen"), timeline.resume("t", "yes")
    assert (PAID, is_replay()) == ([False, True, False], False)


def test_a_changed_prompt_is_shown_and_can_be_overlooked(saver):
    minutes = itertools.count()
    builder = desk(lambda: f"{'Be kind. ' * 50}It is 12:{next(minutes):02}. Be brief.")
    timeline = refunded(saver, 5, builder=builder)
    diff = r"system\[0\]\.content\n +- \.\.\..*12:00.*\n +\+ \.\.\..*12:02.*\n.*--ignore"
    with pytest.raises(UnrecordedCallError, match=diff):
        timeline.replay("t@0", offline=True)
    for options in ({"ignore": [r"\d\d:\d\d"]}, {"match": "position"}):
        assert timeline.replay("t@main:0", offline=True, **options).calls_reused == 3
    with pytest.raises(UnrecordedCallError, match="refund 9") as raised:
        timeline.fork("t@main:0", set=NINE, offline=True, ignore=r"\d\d:\d\d")
    assert "system" not in str(raised.value)
    assert ASKED == PAID == []


def test_requests_share_their_bytes_with_the_state_and_each_other(saver):
    rng = random.Random(1)
    prompt, *texts = (rng.randbytes(size).hex() for size in [2000, *[100] * 30])
    tools = [{"name": f"tool{n}", "description": rng.randbytes(100).hex()} for n in range(10)]
    app = desk(lambda: prompt, tools=tools).compile(saver)
    sizes = []
    for text in texts:
        app.invoke({"messages": [f"{text} 1"]}, T)
        sizes.append(sum(len(record.data) for record in all_records(saver.store, "t")))
    later = [after - before for before, after in itertools.pairwise(sizes)]
    assert sizes[0] > 3000 + later[0]
    assert sorted(later)[len(later) // 2] < 1.3 * min(later) < 5000
    timeline = Timeline(saver, app=desk(lambda: prompt, tools=tools))
    saver.prune(["t"], keep=4)
    assert timeline.replay("t@main:model", offline=True, ignore=["never there"]).calls_reused


def test_later_turns_are_run_or_counted(saver):
    timeline = refunded(saver, 1, 2, 3)
    one = timeline.replay("t@0", offline=True)
    assert (len(one.values["messages"]), one.turns_left) == (4, 2)
    whole = timeline.replay("t@main:0", offline=True, turns="all")
    assert [m.content for m in whole.values["messages"][3::4]] == [f"refunded {n}" for n in "123"]
    assert (whole.turns_left, whole.calls_reused, ASKED, PAID) == (0, 9, [], [])
    failed = timeline.fork("t@main:0", set={"messages[0].content": "refund x"}, turns="all")
    assert (failed.status, failed.turns_left) == ("failed", 2)


def test_later_turns_get_their_answers_and_pass_a_pause_that_was_abandoned(saver):
    builder = in_a_row(ask=lambda state: {"note": interrupt(f"Pay {state['amount']}?")})
    app = builder.compile(saver)
    for given in (
        {"amount": 1},
        Command(resume="a"),
        {"amount": 2},
        {"amount": 3},
        Command(resume="c"),
    ):
        app.invoke(given, T)
    result = Timeline(saver, app=builder).replay("t@0", turns="all")
    assert (result.values, result.answers_reused) == ({"amount": 3, "note": "c"}, 2)


def test_the_async_forms_run_on_the_callers_loop(saver, tmp_path):
    from forkpoint.checkpoint.sqlite import SqliteSaver

    async def ask(state):
        ASKED.append(asyncio.get_running_loop())
        return {"note": interrupt("?")}

    async def main(saver):
        builder = in_a_row(ask=ask)
        await builder.compile(saver).ainvoke({"amount": 1}, T)
        timeline = Timeline(saver, app=builder)
        assert (await timeline.areplay("t@0")).status == "paused"
        assert (await timeline.afork("t@main:0", "two", set={"amount": 2})).status == "paused"
        assert (await timeline.aresume("t@two", "yes")).values == {"amount": 2, "note": "yes"}

    with SqliteSaver.from_conn_string(str(tmp_path / "app.db")) as file:
        asyncio.run(main(file))
    assert (len(ASKED), len(set(ASKED))) == (4, 1)


@dataclass
class Caller:
    tenant: str
    api_key: str | None = None
    client: Any = None


class Tenant(BaseModel):
    tenant: str
    login: SecretStr
    extras: dict = {}


def telling(schema):
    def tell(state, runtime):
        ASKED.append(runtime.context)

    return in_a_row(schema, tell=tell)


def stored_bytes(saver):
    from forkpoint.storage.framing import unseal

    return repr([unseal(record, "t") for record in all_records(saver.store, "t")])


def test_a_context_is_not_stored_by_default_and_its_absence_is_a_warning(saver):
    builder = telling(Caller)
    app = builder.compile(saver)
    app.invoke({"amount": 1}, T, context=Caller("acme"))
    assert "acme" not in stored_bytes(saver)
    assert not [key for key in app.get_state(T).metadata if "context" in key]
    timeline = Timeline(saver, app=builder)
    with warnings.catch_warnings(action="error"):
        with pytest.raises(MissingContextWarning, match=r"'t' had a context.*store_context"):
            timeline.replay("t@0")
        assert (len(ASKED), timeline.branches("t")[1:]) == (1, [])
        timeline.replay("t@0", context=Caller("other"))
    assert timeline.missing_context("t@main:0", Caller("other")) is None


@pytest.mark.parametrize(
    ("context", "choice", "replayed", "missing"),
    [
        (Caller("acme"), True, Caller("acme"), None),
        (Caller("acme", "hunter2", object()), True, Caller("acme"), "api_key, client"),
        (Caller("acme", client="db://me:hunter2@host"), True, Caller("acme"), "client"),
        (Caller("acme", client="hunter2"), ["tenant"], Caller("acme"), "client"),
        (
            Tenant(tenant="acme", login="hunter2", extras={"password": "hunter2", "plan": 1}),
            True,
            Tenant.model_construct(tenant="acme", login=None, extras={"plan": 1}),
            "login, extras.password",
        ),
    ],
)
def test_a_stored_context_has_no_secrets_and_serves_replays(
    saver, context, choice, replayed, missing
):
    builder = telling(type(context))
    builder.compile(saver, store_context=choice).invoke({"amount": 1}, T, context=context)
    assert "hunter2" not in stored_bytes(saver)
    timeline = Timeline(saver, app=builder)
    with warnings.catch_warnings(record=True, action="always") as caught:
        timeline.replay("t@0", "first"), timeline.replay("t@first:0")
    assert ASKED[1:] == [replayed] * 2
    assert [missing in str(warning.message) for warning in caught] == [True] * 2 * bool(missing)


def tangled():
    root = Caller("root", client=[])
    root.client += [Caller(str(n), client=root) for n in range(5)]
    return root


@pytest.mark.parametrize(
    "odd", [Mock(), tangled(), list(range(10_000))], ids=["mock", "cycle", "big"]
)
def test_an_odd_field_of_a_context_is_left_out_and_fails_no_run(saver, odd):
    app = telling(Caller).compile(saver, store_context=True)
    app.invoke({"amount": 1}, T, context=Caller("acme", client=odd))
    with pytest.warns(MissingContextWarning, match="whose client was not stored"):
        Timeline(saver, app=app).replay("t@0")
    assert ASKED[-1] == Caller("acme")


def test_a_dict_completes_a_stored_context(saver):
    builder = telling(Caller)
    builder.compile(saver, store_context=True).invoke(
        {"amount": 1}, T, context=Caller("acme", "old")
    )
    Timeline(saver, app=builder).replay("t@0", context={"api_key": "new"})
    assert ASKED[-1] == Caller("acme", "new")
    with pytest.raises(ValueError, match="'tennant'"):
        builder.compile(saver, store_context=["tennant"])


def test_one_tenant_never_gets_anothers_tool_result(saver):
    builder = desk(context=Caller)
    builder.compile(saver).invoke({"messages": ["refund 5"]}, T, context=Caller("acme", "old"))
    timeline = Timeline(saver, app=builder)
    assert (
        timeline.replay(
            "t@0", offline=True, context={"tenant": "acme", "api_key": "new"}
        ).calls_reused
        == 3
    )
    with pytest.raises(UnrecordedCallError, match="arguments are the same"):
        timeline.replay("t@main:0", offline=True, context=Caller("other"))


@pytest.mark.parametrize("large", [lambda n: f"{n} " * 100_000, lambda n: [n] * 5000])
def test_a_field_too_large_to_store_still_tells_contexts_apart(saver, large):
    builder = desk(context=Caller)
    builder.compile(saver).invoke(
        {"messages": ["refund 5"]}, T, context=Caller("a", client=large(1))
    )
    timeline = Timeline(saver, app=builder)
    assert timeline.replay("t@0", offline=True, context=Caller("a", client=large(1))).calls_reused
    with pytest.raises(UnrecordedCallError, match="arguments are the same"):
        timeline.replay("t@main:0", offline=True, context=Caller("a", client=large(2)))
