"""What a run from the page may really do, through the API and in a browser."""

import time

import pytest
from langchain_core.language_models import FakeListChatModel
from playwright.sync_api import expect

from forkpoint.func import task
from forkpoint.types import Command
from forkpoint.web.context import RunDefaults
from support.web import chain, ship

pytestmark = pytest.mark.filterwarnings("ignore::forkpoint.errors.MissingContextWarning")

T = {"configurable": {"thread_id": "t"}}
PAID = []


@task
def pay(amount):
    PAID.append(amount)
    return f"paid {amount}"


def charge(state, runtime):
    FakeListChatModel(responses=["ok"]).invoke([("system", "Be kind."), "Pay?"])
    return {"log": [pay(state["count"]).result()], "data": runtime.context}


@pytest.fixture
def graph(db):
    made = chain(ship, charge).compile(db)
    for given in ({"count": 40}, Command(resume="yes")):
        made.invoke(given, T, context={"user": "ann"})
    PAID.clear()
    return made


def ended(site, route, **body):
    reply = site.post(route, body)
    assert reply.status == 202, reply.json
    while not (run := site.get("pulse", thread="t").json["runs"][-1])["ended"]:
        time.sleep(0.02)
    return run["summary"] or run["problem"]


def test_requests_choose_the_policy_and_the_command_gives_the_code(serve, db, graph):
    defaults = RunDefaults(lambda thread: {"user": thread}, {"pay": lambda amount: "pretended"})
    site = serve(db, graph, defaults=defaults)
    assert site.post("preflight", {"place": "t@0"}).json == {
        "missing_context": None,
        "stubs": ["pay"],
        "is_trial": False,
        "later_turns": 0,
        "answered": ["ship"],
    }
    said = ended(site, "fork", place="t@0", name="more", edits={"count": "9"}, tools="offline")
    assert "withheld, since count has changed" in said
    (question,) = site.get("checkpoint", place="t@more").json["questions"]
    answer = {"question": question["id"], "value": "true"}
    assert "Stubs stood in for 1." in ended(site, "resume", place="t@more", answer=answer)
    assert '"t"' in site.get("editable", place="t@more", path="data").json["json"]
    calls = site.get("branch", place="t@more").json["calls"]
    assert [call["source"] for call in calls] == ["live", "stub"]
    assert PAID == []
    for body, status, cause in [
        ({"stubs": {"pay": "os:getcwd"}}, 422, "stubs"),
        ({"tools": "ofline"}, 422, "tools"),
        ({"calls": "offline", "ignore": ["("]}, 400, "no regular expression"),
    ]:
        refused = site.post("replay", {"place": "t@0", "name": "no", **body})
        assert refused.status == status
        assert cause in refused.json["message"]
    assert list(site.branches("t")) == ["main", "more"]


def test_the_real_line_takes_no_stub(serve, db, graph):
    graph.invoke({"count": 5}, T)
    site = serve(db, graph, defaults=RunDefaults(stubs={"pay": lambda amount: "pretended"}))
    (question,) = site.get("checkpoint", place="t").json["questions"]
    ended(site, "resume", place="t", answer={"question": question["id"], "value": "true"})
    assert PAID == [5]


def test_the_dialogs_ask_about_the_context_and_keep_a_trials_policy(page, serve, db, graph):
    site = serve(db, graph)
    page.goto(site.url("thread", id="t", at="0"))
    page.get_by_role("button", name="Replay…").click()
    page.get_by_text("More choices").click()
    page.get_by_label("Tools and tasks").select_option("offline")
    page.get_by_label("Earlier answers").select_option("never")
    expect(page.get_by_role("dialog")).to_contain_text("had a context")
    page.get_by_role("button", name="Replay", exact=True).click()
    expect(page.locator("input:invalid")).to_have_count(1)
    assert list(site.branches("t")) == ["main"]
    page.get_by_label("Run without it").check()
    page.get_by_role("button", name="Replay", exact=True).click()

    page.get_by_role("button", name="Answer…").click()
    expect(page.get_by_label("Tools and tasks")).to_have_value("offline")
    page.get_by_label("Answer, as JSON").fill("true")
    page.get_by_label("Run without it").check()
    page.get_by_role("button", name="Answer and run").click()
    expect(page.locator(".notice.trial")).to_have_text("Ran live: FakeListChatModel. Reused: pay.")
    assert PAID == []
    page.get_by_role("tab", name="Calls").click()
    page.get_by_text("Request", exact=True).click()
    expect(page.locator(".request")).to_contain_text("Be kind.")
