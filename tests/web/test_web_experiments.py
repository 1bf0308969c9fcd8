"""Asking why, saved backtests, and the smaller actions and filters of the page."""

import threading
import time

import pytest
from playwright.sync_api import expect

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.errors import EncryptionKeyError
from forkpoint.timeline import Timeline
from support.web import SERVER_PRICE, chain, click, invoices, run

pytestmark = pytest.mark.filterwarnings("ignore::forkpoint.errors.MissingContextWarning")

T = {"configurable": {"thread_id": "t"}}


def total(state):
    if not isinstance(state["data"]["size"], tuple):
        raise ValueError("no size")
    return {"log": [type(state["data"]["size"]).__name__]}


def good_and_bad(db, node=total):
    run(chain(total=node), db, "good", {"data": {"size": (2, 3), "name": "a"}})
    return run(chain(total=node), db, "t", {"data": {"size": None, "name": "b"}})


def test_why_ends_in_a_fork_that_has_the_good_value_with_its_type(engine, page, serve, db):
    site = serve(db, good_and_bad(db))
    page.goto(site.url("thread", id="t"))
    click(page, "Why did this fail?")
    expect(page.get_by_role("dialog")).to_contain_text("Calls are only reused.")
    page.get_by_label("A place where it passed").fill("god")
    click(page, "Find out")
    expect(page.locator("#field-good-problem")).to_contain_text("Did you mean 'good'?")
    page.get_by_label("A place where it passed").fill("")
    click(page, "Find out")
    expect(page.locator(".causes b")).to_have_text(["data.size"])
    assert site.branches("t") == {"main": "failed"}
    page.reload()
    click(page, "Fork with this value…")
    click(page, "Fork and run")
    expect(page.locator(".toast")).to_contain_text("fix-1 finished")
    assert Timeline(db).show("t@fix-1").state["data"] == {"size": (2, 3), "name": "b"}


def test_the_fork_from_why_also_adds_and_removes_keys(serve, db):
    site = serve(db, invoices(db))
    site.post("why", {"place": "broken", "ticket": "mine"})
    while not site.get("pulse", thread="broken").json["runs"][-1]["ended"]:
        time.sleep(0.02)
    found = site.get("why", place="broken").json
    assert {cause["path"]: cause["good"] for cause in found["causes"]}[SERVER_PRICE] == "(absent)"
    fork = {"place": found["place"], "name": "fix", "why": "mine", "run": False}
    assert site.post("fork", fork).status == 202
    amounts = [Timeline(db).show(place).state["amounts"] for place in ("broken@fix", "paid")]
    assert amounts[0] == amounts[1]


def test_why_shows_its_progress_and_stops(page, serve, db):
    gate, tried = threading.Event(), []

    def slow(state):
        tried.append(gate.wait(20))
        return total(state)

    gate.set()
    site = serve(db, good_and_bad(db, slow))
    gate.clear()
    page.goto(site.url("thread", id="t"))
    click(page, "Why did this fail?")
    click(page, "Find out")
    expect(page.locator(".why")).to_contain_text("Trial 1 of")
    assert site.post("why", {"place": "t"}).status == 409
    assert site.post("send", {"place": "good", "input": "{}"}).status == 409
    click(page, "Stop")
    expect(page.get_by_role("button", name="Stopping…")).to_be_disabled()
    gate.set()
    expect(page.locator(".why")).to_contain_text("Stopped after 1 trial.")
    expect(page.locator(".toast")).to_contain_text("The thread is unchanged.")
    assert len(tried) == 3
    ticket = site.get("why", place="t").json["ticket"]
    assert site.post("fork", {"place": "t", "name": "x", "why": ticket}).status == 409


def test_a_saved_backtest_shows_its_groups_and_old_beside_new(engine, page, serve, db, tmp_path):
    def double(state):
        return {"data": f"got {state['count'] * 2}"}

    def square(state):
        if state["count"] < 0:
            raise ValueError("below zero")
        return {"data": f"got {state['count'] ** 2}"}

    for thread, counts in {"a": [2], "b@x": [2, 3, 2], "c": [5], "d": [-1]}.items():
        for count in counts:
            run(chain(work=double), db, thread, {"count": count})
    run(chain(work=square), db, "e", {"count": -1})
    Timeline(db, chain(work=square).compile(db)).backtest(save=tmp_path / "trial.db")
    assert serve(db).get("backtest").json is None
    with SqliteSaver.from_conn_string(tmp_path / "trial.db") as saved:
        page.goto(serve(saved).url())
        expect(page.locator("tr", has_text="below zero").locator(".status")).to_have_text("failed")
        page.get_by_role("link", name="Open the report").click()
        groups = page.get_by_role("region", name="Groups").get_by_role("link")
        expect(groups).to_contain_text(["2 threadschanged", "1 threadbroken"])
        groups.first.click()
        threads = page.get_by_role("region", name="Threads").locator(".rows b")
        expect(threads).to_have_text(["c", "b@x"])
        threads.last.click()
        page.reload()
        expect(page.locator(".side")).to_contain_text(["got 6", "got 9"])
        page.get_by_role("link", name="Turn 3").click()
        expect(page.locator(".side")).to_contain_text(["got 4", "got 4"])
        page.go_back()
        expect(page.locator(".side")).to_contain_text(["got 6", "got 9"])
        page.get_by_role("link", name="Compare the states").click()
        expect(page.locator(".changes ins").first).to_contain_text("9")


def greet(state, runtime):
    return {"log": [f"{runtime.context} {state['count']}"]}


def test_json_input_and_a_context_are_data_and_are_checked(engine, page, serve, db):
    graph = chain(greet).compile(db)
    graph.invoke({"count": 1}, T, context={"user": "ann"})
    site = serve(db, graph)
    version = site.get("thread", id="t").json["version"]
    for body, cause in [
        ({"input": '{"cuont": 2}'}, "log, data, count"),
        ({"input": "[1]"}, "an object"),
        ({"input": "null"}, "resume"),
        ({"input": "{}", "context": "os:getcwd"}, "not JSON"),
        ({"input": "{}", "calls": "offline"}, "real line"),
        ({"message": "Hi"}, "no key 'messages'"),
        ({"message": "Hi", "key": "data"}, "no reducer"),
        ({}, "either"),
    ]:
        reply = site.post("send", {"place": "t", **body})
        assert (reply.status, cause in reply.json["message"]) == (400, True), reply.json
    assert site.get("thread", id="t").json["version"] == version
    assert serve(db).post("send", {"place": "t", "input": "{}"}).status == 403

    page.goto(site.url("thread", id="t"))
    click(page, "Send…")
    page.get_by_label("Input, as JSON").fill('{"count": 2}')
    page.get_by_label("Context, as JSON").fill('{"user": "bob"}')
    click(page, "Send")
    expect(page.locator(".toast")).to_contain_text("main finished")
    assert graph.get_state(T).values["log"] == ["{'user': 'ann'} 1", "{'user': 'bob'} 2"]

    page.goto(site.url("thread", id="t", at="0"))
    click(page, "Replay…")
    page.get_by_label("Context, as JSON").fill('{"user": "eve"}')
    page.get_by_label("Go on through the 1 later turn").check()
    click(page, "Replay")
    expect(page.locator(".toast")).to_contain_text("replay-1 finished after 2 nodes")
    log = Timeline(db).show("t@replay-1").state["log"]
    assert log == ["{'user': 'eve'} 1", "{'user': 'eve'} 2"]


def test_a_branch_is_deleted_but_never_the_head(engine, page, serve, db):
    graph = run(chain(greet), db, "t", {"count": 1})
    Timeline(db, graph).replay("t@0", "spare")
    site = serve(db, graph)
    assert "checked out" in site.post("delete-branch", {"place": "t@main"}).json["message"]
    page.goto(site.url("thread", id="t", at="spare"))
    click(page, "Delete…")
    click(page, "Cancel")
    assert "spare" in site.branches("t")
    click(page, "Delete…")
    click(page, "Delete")
    expect(page.locator(".toast")).to_have_text("Deleted spare, with 2 checkpoints.")
    expect(page.locator(".branch .name")).to_have_text(["main"])
    expect(page.get_by_role("button", name="Delete…")).to_have_count(0)


def test_threads_are_filtered_by_time_and_metadata(page, serve, db):
    graph = chain(greet).compile(db)
    for thread, user in (("a", "Ann, Jr"), ("b", 7)):
        config = {"configurable": {"thread_id": thread}, "metadata": {"user": user, "plan": "pro"}}
        graph.invoke({"count": 1}, config)
    site = serve(db)
    page.goto(site.url())
    page.get_by_label("Last run").select_option(label="In the last hour")
    for typed, found in (("plan=pro", "ba"), ("user = 7, plan=pro", "b"), ("user=Ann, Jr", "a")):
        page.get_by_label("Metadata").fill(typed)
        page.keyboard.press("Enter")
        expect(page.locator("td.id")).to_have_text([*found])
    page.reload()
    expect(page.locator("td.id")).to_have_text(["a"])
    page.get_by_label("Last run").select_option(label="Since a date…")
    page.get_by_label("Since").fill(f"{time.gmtime().tm_year + 2}-01-01T00:00")
    expect(page.get_by_text("No thread matches")).to_be_visible()
    assert "user=u7" in site.get("threads", where="user").json["message"]


def test_the_export_of_an_encrypted_database_is_encrypted_or_says_so(page, serve, db, tmp_path):
    key = bytes(range(32))
    with SqliteSaver.from_conn_string(tmp_path / "secret.db", encryption_key=key) as secret:
        run(chain(greet), secret, "t", {"count": 1})
        page.goto(serve(secret).url("thread", id="t"))
        for name in ("closed", "open"):
            click(page, "Export")
            page.get_by_label("Encrypt the file").set_checked(name == "closed")
            expect(page.get_by_text("this file will not be")).to_have_count(int(name == "open"))
            with page.expect_download() as download:
                click(page, "Download")
            download.value.save_as(tmp_path / name)
    with pytest.raises(EncryptionKeyError):
        Timeline(db).import_file(tmp_path / "closed")
    assert Timeline(db).import_file(tmp_path / "open").thread_id == "t"
