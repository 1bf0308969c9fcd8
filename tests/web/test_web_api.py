"""The JSON API, without a browser."""

import re
from datetime import date

import pytest
from langchain_core.messages import AIMessage
from pydantic import BaseModel

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.graph import START, StateGraph
from forkpoint.timeline import Timeline, to_json
from support.web import SERVER_PRICE, chain, counting, how_many, invoices, run, ship


def ended(site, thread):
    while not all(run["ended"] for run in site.get("pulse", thread=thread).json["runs"]):
        pass
    return site.branches(thread)


def open_question(site, place):
    return next(q["id"] for q in site.get("checkpoint", place=place).json["questions"] if q["open"])


@pytest.mark.slow
def test_a_fork_runs_on_every_database(serve, saver):
    site = serve(saver, invoices(saver))
    fork = {"place": "broken", "name": "fixed", "edits": {SERVER_PRICE: "1249.0"}}
    assert site.post("fork", fork).status == 202
    assert ended(site, "broken") == {"main": "failed", "fixed": "done"}
    assert site.post("fork", fork).json["field"] == "name"
    assert site.get("line", place="broken@fixed:2").json["steps"][-1] == 10
    assert len(site.get("log", place="broken").json["entries"]) == 13


def test_a_run_that_stops_at_an_unrecorded_call_is_reported_and_not_refused(serve, db):
    site = serve(db, invoices(db))
    fork = {"place": "broken", "name": "fixed", "edits": {SERVER_PRICE: "1249.0"}}
    assert site.post("fork", fork | {"calls": "offline"}).status == 202
    ended(site, "broken")
    assert "bank" in site.get("pulse", thread="broken").json["runs"][0]["problem"]


def test_without_the_app_every_write_is_refused(serve, db):
    invoices(db)
    site = serve(db)
    for name in ("fork", "replay", "resume", "checkout"):
        reply = site.post(name, {"place": "broken@main"})
        assert reply.status == 403
        assert "--app" in reply.json["message"]


@pytest.mark.usefixtures("engine")
def test_a_repeated_answer_does_not_reach_the_next_question(serve, db):
    site = serve(db, run(chain(ship, again=ship), db, "t"))
    answer = {"place": "t", "answer": {"question": open_question(site, "t"), "value": "true"}}
    site.post("resume", answer)
    ended(site, "t")
    second = open_question(site, "t")
    site.post("resume", answer)
    assert ended(site, "t") == {"main": "paused"}
    assert open_question(site, "t") == second
    assert site.post("resume", {"place": "t", "answer": {"value": "true"}}).status == 422


def test_an_answer_that_does_not_fit_leaves_the_question_open(serve, db):
    site = serve(db, run(chain(how_many), db, "t"))
    question = open_question(site, "t")
    reply = site.post("resume", {"place": "t", "answer": {"question": question, "value": '"x"'}})
    ended(site, "t")
    # On a slow machine, the refusal comes after the response.
    runs = site.get("pulse", thread="t").json["runs"]
    assert runs[0]["problem"] if runs else reply.json["field"] == "answer"
    assert open_question(site, "t") == question


class Order(BaseModel):
    quantity: int


@pytest.mark.usefixtures("engine")
def test_an_edit_that_the_schema_refuses_changes_nothing(serve, db):
    builder = StateGraph(Order).add_node("pack", lambda _: {}).add_edge(START, "pack")
    site = serve(db, run(builder, db, "t", {"quantity": 1}))
    reply = site.post("fork", {"place": "t@pack", "name": "many", "edits": {"quantity": '"lots"'}})
    assert (reply.status, reply.json.get("field")) == (400, "edits")
    assert site.branches("t") == {"main": "done"}


@pytest.mark.usefixtures("engine")
def test_odd_values_are_shown_and_tell_whether_an_edit_keeps_their_type(serve):
    saver = MemorySaver()
    data = {
        7: b"\0\xff",
        "day": date(2026, 1, 2),
        "nan": float("nan"),
        "one": 1.0,
        "half": "\ud83d",
    }
    run(chain(keep=lambda _: {"data": data, "log": [AIMessage("x" * 5000)]}), saver, "t")
    site = serve(saver)
    shown = site.get("value", place="t", path="data").json["children"]
    assert [child["preview"] for child in shown][2:] == ["nan", "1.0", "'\\ud83d'"]
    assert site.get("value", place="t", path=shown[0]["path"]).json["text"] == "00 ff"
    assert site.get("value", place="t", path="log[0]").json["message"]["cut"]
    assert site.get("checkpoint", place="t").json["differences"]["keys"] == ["log", "data"]
    assert site.get("editable", place="t", path="data.one").json == {"json": "1.0", "exact": True}
    assert not site.get("editable", place="t", path="data.day").json["exact"]


@pytest.mark.slow
def test_a_large_step_makes_a_small_response(serve):
    saver = MemorySaver()
    rows = [{"number": number} for number in range(20_000)]
    run(chain(load=lambda _: {"log": rows, "data": "x" * 2_000_000}), saver, "t")
    reply = serve(saver).get("checkpoint", place="t")
    assert len(reply.body) < 60_000
    assert reply.json["differences"]["more"]
    assert reply.json["differences"]["keys"] == ["log", "data"]


def test_refusals_name_the_cause(serve, db):
    site = serve(db, invoices(db))
    for reply, status, words in [
        (site.get("checkpoint", place="brokn"), 404, "Did you mean 'broken'"),
        (site.get("value", place="paid", path="amounts["), 400, "column 9"),
        (site.get("threads", status="asleep"), 422, "status: "),
        (site.post("resume", {"place": "paid@3"}), 400, "not the end of a branch"),
        (site.send("POST", "/api/fork", "{", {"content-type": "application/json"}), 422, "JSON"),
    ]:
        assert (reply.status, words in reply.json["message"]) == (status, True)


def test_the_description_matches_the_responses_and_needs_no_network(serve, db):
    site = serve(db, invoices(db))
    description, page = site.get("openapi.json").json, site.send("GET", "/api").body.decode()
    assert all(path in page for path in description["paths"])
    assert not re.search(r'(src|href)="(?![/#])', page)
    given = {"place": "broken", "thread": "broken", "path": "amounts", "a": "paid", "b": "broken"}
    for name in ("threads", "pulse", "checkpoint", "log", "line", "value", "blame", "compare"):
        answer = description["paths"][f"/api/{name}"]["get"]["responses"]["200"]
        kind = answer["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        fields = description["components"]["schemas"][kind]["properties"]
        assert site.get(name, **given).json.keys() == fields.keys()


def test_threads_are_filtered_by_why_they_failed(serve, db):
    site = serve(db, invoices(db))
    found = site.get("threads", reason="error").json["threads"]
    assert [(thread["thread_id"], thread["reason"]) for thread in found] == [("broken", "error")]
    assert site.get("threads", reason="cancelled").json["threads"] == []


def test_pythons_true_is_not_advised_to_become_text(serve, db):
    body = {"place": "broken", "name": "again", "edits": {"total": "True"}}
    reply = serve(db, invoices(db)).post("fork", body)
    assert reply.json["message"].endswith("JSON spells it true.")


def test_a_window_far_from_the_head_is_drawn_as_in_the_whole_log(serve):
    saver = MemorySaver()
    timeline = Timeline(saver, run(counting(40), saver, "t"))
    site = serve(saver)
    for change in (
        lambda: None,
        lambda: timeline.fork("t@3", "aside", run=False),
        lambda: run(counting(70), saver, "t"),
    ):
        change()
        whole = {entry["id"]: entry for entry in to_json(timeline.log("t", None))["entries"]}
        for step in (1, 10, 45 if len(whole) > 50 else 30):
            entries = site.get("log", place=f"t@{step}").json["entries"]
            assert [e["rails"] for e in entries] == [whole[e["id"]]["rails"] for e in entries]
