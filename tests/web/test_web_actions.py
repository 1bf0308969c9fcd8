"""An action can be cancelled until it starts, says what it will run, and says what it did."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from forkpoint.graph import START, StateGraph
from forkpoint.store.memory import InMemoryStore
from forkpoint.timeline import Timeline
from forkpoint.types import Command
from support.web import State, chain, click, how_many, run, ship
from support.workers import until

T = {"configurable": {"thread_id": "t"}}


@contextmanager
def busy(saver):
    """Another run holds the thread."""
    entered, release = threading.Event(), threading.Event()

    def pay(_):
        entered.set()
        release.wait(60)

    with ThreadPoolExecutor() as pool:
        pool.submit(run, chain(pay), saver, "t")
        entered.wait(60)
        try:
            yield pool
        finally:
            release.set()


def test_cancel_stops_an_action_that_waits_for_the_thread(page, serve, db):
    paid = []
    site = serve(db, run(chain(pay=lambda _: paid.append(1)), db, "t"))
    page.goto(site.url("thread", id="t", at="0"))
    with busy(db):
        click(page, "Replay…")
        click(page, "Replay")
        expect(page.get_by_role("dialog")).to_contain_text("Waiting for the thread")
        click(page, "Cancel")
        expect(page.locator(".toast")).to_have_text("Cancelled. Nothing has run.")
    until(lambda: all(each.name != "forkpoint-ui-run" for each in threading.enumerate()))
    assert (paid, site.branches("t")) == ([1], {"main": "done"})


@pytest.mark.usefixtures("engine")
def test_a_ticket_acts_once_and_only_if_it_was_not_cancelled(serve, db):
    paid = []
    site = serve(db, run(chain(pay=lambda _: paid.append(1)), db, "t"))
    replay = {"place": "t@0", "name": "b"}
    assert site.post("cancel", {"ticket": "early"}).json == {"cancelled": True}
    assert site.post("replay", replay | {"ticket": "early"}).status == 409
    first, again = (site.post("replay", replay | {"ticket": "late"}) for _ in range(2))
    assert first.json["id"] == again.json["id"]
    assert site.post("cancel", {"ticket": "late"}).json == {"cancelled": False}
    until(lambda: site.branches("t")["b"] == "done")
    assert paid == [1, 1]

    with busy(db) as pool:
        waiting = pool.submit(site.post, "checkout", {"place": "t@b", "ticket": "out"})
        until(lambda: any(each.name == "forkpoint-ui-run" for each in threading.enumerate()))
        assert site.post("cancel", {"ticket": "out"}).json == {"cancelled": True}
        assert waiting.result().status == 409
    assert list(site.branches("t")) == ["main", "b"]


@pytest.mark.usefixtures("engine")
def test_of_two_answers_at_once_one_is_told_that_it_is_late(serve, db):
    site = serve(db, run(chain(ship, again=ship), db, "t"))
    (question,) = site.get("checkpoint", place="t").json["questions"]
    body = {"place": "t", "answer": {"question": question["id"], "value": "true"}}
    with ThreadPoolExecutor() as pool:
        replies = sorted(pool.map(site.post, ["resume"] * 2, [body] * 2), key=lambda r: r.status)
    assert [reply.status for reply in replies] == [202, 409]
    assert "already answered" in replies[1].json["message"]


def test_a_refused_answer_leaves_the_thread_paused(page, serve, db):
    site = serve(db, run(chain(how_many), db, "t"))
    page.goto(site.url("thread", id="t"))
    click(page, "Answer…")
    page.get_by_label("Answer, as JSON").fill('"many"')
    click(page, "Answer and run")
    expect(page.locator("[aria-invalid], .toast.failed")).to_have_count(1)
    assert site.branches("t") == {"main": "paused"}


def test_a_fork_says_what_it_reuses_and_leaves_out_and_that_it_failed(page, serve, db):
    graph = chain(ship, pay=lambda state: {"data": 1 / state["count"]}).compile(db)
    for given in ({"count": 40}, Command(resume="yes"), {"count": 1}):
        graph.invoke(given, T)
    page.goto(serve(db, graph).url("thread", id="t", at="0", pick="count"))
    page.get_by_role("button", name="Edit and fork…").dblclick()
    dialog, value = page.get_by_role("dialog"), page.get_by_label("New value")
    expect(value).to_have_value("40")
    page.get_by_label("Path").fill("data")
    expect(value).to_have_value("")
    page.get_by_label("Path").fill("count")
    expect(value).to_have_value("40")
    page.keyboard.press("Tab")
    page.keyboard.type("0")
    expect(value).to_have_value("0")
    expect(dialog).to_contain_text("ship are not reused: it asks again. It leaves out 1 later turn")
    page.get_by_text("More choices").click()
    page.get_by_label("Earlier answers").select_option("always")
    expect(dialog).to_contain_text("given again, even if the state differs")
    click(page, "Fork and run")
    expect(page.locator(".toast.failed")).to_contain_text("ZeroDivisionError")
    expect(page.locator(".toast")).to_contain_text("It reused 1 answer. It left out 1 later turn.")


def test_an_edit_that_the_input_would_overwrite_is_refused(serve, db):
    site = serve(db, run(chain(ship), db, "t", {"count": 1}))
    reply = site.post("fork", {"place": "t@-1", "name": "b", "edits": {"count": "2"}})
    assert (reply.status, reply.json["field"]) == (400, "edits")


@pytest.mark.usefixtures("engine")
def test_a_graph_that_declares_a_context_is_not_run_without_asking(serve, db):
    builder = StateGraph(State, context_schema=State).add_node(ship).add_edge(START, "ship")
    plan = serve(db, run(builder, db, "t")).post("preflight", {"place": "t", "resumes": True})
    assert "--context" in plan.json["missing_context"]


def test_checkout_lists_held_writes_and_applies_them_when_asked(page, serve, db):
    def note(state, runtime):
        runtime.store.put(("users",), "ann", {"likes": state["data"]})

    store = InMemoryStore()
    graph = chain(note).compile(db, store=store)
    graph.invoke({"data": "tea"}, T)
    for drink in ("rum", "milk"):
        Timeline(db, graph).fork("t@0", drink, set={"data": drink})
    site = serve(db, graph)
    assert site.post("checkout", {"place": "t@rum"}).status == 200
    assert store.get(("users",), "ann").value == {"likes": "tea"}
    page.goto(site.url("thread", id="t", at="milk"))
    click(page, "Check out…")
    expect(page.locator(".held")).to_contain_text("put users / ann by note{'likes': 'milk'}")
    page.get_by_label("Apply these writes").check()
    click(page, "Check out")
    expect(page.locator(".toast")).to_contain_text("Applied: 1 write")
    assert store.get(("users",), "ann").value == {"likes": "milk"}
