"""What the page shows of a run: its calls, its times and its memories, on both engines."""

import time

import pytest
from langchain_core.language_models import FakeListChatModel
from playwright.sync_api import expect

from forkpoint.config import get_store
from forkpoint.store.memory import InMemoryStore
from forkpoint.types import Command
from forkpoint.web import waterfall
from support import real_agents
from support.fake_openai import FakeOpenAI
from support.web import chain, click, counting, run, ship

T = {"configurable": {"thread_id": "t"}}


@pytest.fixture
def desk(db, tmp_path, monkeypatch):
    """A real agent that has made one refund, and its ledger."""
    from langchain.agents import create_agent

    from forkpoint.langgraph import attach

    ledger = tmp_path / "ledger"
    with FakeOpenAI(real_agents.script) as provider:
        for name, value in real_agents.environment(provider, ledger).items():
            monkeypatch.setenv(name, value)

        def build(prompt):
            agent = create_agent(real_agents._model(), [real_agents.refund], system_prompt=prompt)
            return attach(agent, db)

        build("You make refunds, kindly.").invoke(real_agents.says("Refund 40 for order A1"), T)
        yield build, ledger


def test_a_model_call_shows_its_request_and_how_it_left_its_recording(page, serve, db, desk):
    site = serve(db, desk[0]("You make refunds, quickly."))
    page.goto(site.url("thread", id="t", tab="waterfall"))
    expect(page.locator("a.span .name")).to_have_text(
        ["model", "ChatOpenAI", "tools", "refund", "model", "ChatOpenAI"]
    )
    expect(page.locator(".turns tbody td").nth(1)).to_have_text("2")
    page.locator("a.span.is-model").first.click()
    page.reload()
    expect(page.locator(".request")).to_contain_text("You make refunds, kindly.")
    expect(page.locator(".request")).to_contain_text("Refund 40 for order A1")
    expect(page.locator(".reply")).to_contain_text("refund(order=")
    expect(page.locator(".exchange header")).to_contain_text("11 in, 5 out")
    expect(page.locator(".mismatch")).to_have_count(0)

    click(page, "Replay…")
    page.get_by_label("Reuse the results of unchanged calls").check()
    click(page, "Replay")
    expect(page.locator(".mismatch th.code")).to_contain_text("system[0].content")
    expect(page.locator(".mismatch del")).to_contain_text("kindly")
    expect(page.locator(".mismatch ins")).to_contain_text("quickly")


def test_a_message_goes_to_the_branch_that_is_shown(page, serve, db, desk):
    build, ledger = desk
    site = serve(db, graph := build("You make refunds."))
    assert site.post("fork", {"place": "t", "name": "aside", "run": False}).status == 202
    for branch, order, messages in (("aside", "B2", 4), ("main", "C3", 8)):
        page.goto(site.url("thread", id="t", at=branch))
        click(page, "Send…")
        page.get_by_label("Your message").fill(f"Refund 5 for order {order}")
        expect(page.get_by_role("dialog")).to_contain_text("This runs model next")
        click(page, "Send")
        expect(page.locator(".toast")).to_contain_text(f"{branch} finished after 3 nodes")
        expect(page.locator(".message").last).to_contain_text(f"Done. Refunded {order}")
        assert len(graph.get_state(T).values["messages"]) == messages
    assert ledger.read_text().split() == ["A1", "40.00", "B2", "5.00", "C3", "5.00"]
    turns = site.get("turns", place="t@-1").json
    assert [(turn["model_calls"], turn["tool_calls"]) for turn in turns] == [(2, 1), (2, 1)]


def test_an_approval_is_filled_in_and_a_misshapen_one_is_not_sent(page, serve, db, desk):
    from forkpoint.langgraph import attach

    graph = attach(real_agents.approving(), db)
    graph.invoke(real_agents.says("Refund 7 for order B2"), {"configurable": {"thread_id": "u"}})
    site = serve(db, graph)
    page.goto(site.url("thread", id="u"))
    click(page, "Answer…")
    for typed in ("true", '{"decisions": []}', '{"decisions": [{"type": "approved"}]}'):
        page.get_by_label("Answer, as JSON").fill(typed)
        click(page, "Answer and run")
        expect(page.locator("#field-answer-problem")).to_contain_text("with 1 item like")
    assert site.get("pulse", thread="u").json["runs"] == []
    click(page, "Approve")
    click(page, "Answer and run")
    expect(page.locator(".toast")).to_contain_text("main finished")
    assert desk[1].read_text().split() == ["A1", "40.00", "B2", "7.00"]


def test_spans_nest_by_subgraph_and_leave_out_waits_and_other_lines(engine, serve, db, monkeypatch):
    def ask(state):
        time.sleep(0.01)
        return {"log": [FakeListChatModel(responses=["ok"]).invoke("Hi").content]}

    monkeypatch.setattr(waterfall, "_LONGEST_IDLE", 0.1)
    graph = run(chain(ship, inner=chain(ask).compile()), db, "t")
    site = serve(db, graph)
    (paused,) = site.get("waterfall", place="t@-1").json["spans"]
    assert (paused["name"], paused["status"], paused["seconds"]) == ("ship", "paused", None)
    graph.invoke(Command(resume="yes"), T)
    site.post("replay", {"place": "t@1", "name": "again"})
    while site.branches("t")["again"] != "done":
        time.sleep(0.02)
    for branch in ("main", "again"):
        found = site.get("waterfall", place=f"t@{branch}:-1").json
        rows = [(span["name"], span["depth"]) for span in found["spans"]]
        assert rows == [("ship", 0), ("inner", 0), ("ask", 1), ("FakeListChatModel", 2)]
        outer, inner = found["spans"][1:3]
        assert outer["start"] <= inner["start"] < outer["start"] + outer["seconds"]
        (turn,) = site.get("turns", place=f"t@{branch}:-1").json
        assert turn["model_calls"] == 1
        assert 0.01 <= turn["seconds"] <= found["seconds"] + 1e-5
    monkeypatch.setattr(waterfall, "_LONGEST_IDLE", 0)
    packed = site.get("waterfall", place="t@again:-1").json
    assert packed["spans"][1]["waited"] > 0
    assert packed["seconds"] == pytest.approx(turn["seconds"], abs=1e-3)


def test_calls_come_in_pages_and_the_address_opens_one(page, serve, db):
    def ask(state):
        for number in range(25):
            FakeListChatModel(responses=[f"reply {number}"]).invoke(f"question {number}")

    run(chain(ask), db, "t")
    page.goto(serve(db).url("thread", id="t", tab="waterfall"))
    page.locator("a.span.is-model").last.click()
    expect(page.locator(".request")).to_contain_text("question 24")
    expect(page.locator(".exchange")).to_have_count(5)
    click(page, "Earlier")
    expect(page.locator(".reply").first).to_contain_text("reply 0")


def test_a_long_turn_comes_in_pages_that_follow_the_step(page, serve, db):
    run(counting(250), db, "t")
    page.goto(serve(db).url("thread", id="t", tab="waterfall"))
    expect(page.locator(".waterfall .pages span")).to_have_text("Steps 199–250")
    expect(page.locator("a.span")).to_have_count(51)
    click(page, "Earlier")
    expect(page.locator("a.span")).to_have_count(100)
    expect(page.locator(".turns tbody td").first).to_have_text("251")


def test_a_step_shows_the_memories_that_it_read_and_wrote(engine, page, serve, db):
    def remember(state):
        store = get_store()
        store.get(("users", "ann"), "drink")
        store.put(("users", "ann"), "drink", {"likes": "tea"})
        store.get(("users", "ann"), "drink")
        store.search(("users",), filter={"likes": "tea"})
        return {"count": 1}

    chain(remember).compile(db, store=InMemoryStore()).invoke({"log": []}, T)
    page.goto(serve(db).url("thread", id="t"))
    expect(page.get_by_role("tab", name="Calls")).to_have_count(0)
    page.get_by_role("tab", name="Memory").click()
    expect(page.locator(".exchange .swatch")).to_have_text(["read", "wrote", "read", "searched"])
    expect(page.locator(".exchange")).to_contain_text(["Nothing was found", "tea", "tea", "drink"])
    expect(page.locator(".exchange h4").first).to_have_text("users / ann / drink")
