"""In a browser: moving through a thread, and how its contents are shown."""

import re
from itertools import combinations

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from playwright.sync_api import expect

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.graph import END, START, StateGraph
from forkpoint.timeline import Timeline
from forkpoint.types import Command, RetryPolicy, interrupt
from forkpoint.web.security import Access
from support.web import SERVER_PRICE, State, chain, counting, invoices, run

MARKUP = "</title></text></svg></script>\"'><img id=planted src=x onerror=planted()>{{7*7}}&amp;"


def at_step(page, text):
    expect(page.locator("#heading h2")).to_have_text(f"Step {text}")


def test_keys_and_the_slider_scrub_and_each_checkpoint_has_a_url(page, serve, db):
    Timeline(db, invoices(db)).fork("broken", "fixed", set={SERVER_PRICE: 1249.0})
    page.goto(serve(db).url("thread", id="broken", at="fixed"))
    at_step(page, "10 write_reply")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowLeft")
    at_step(page, "8 match_order")
    page.get_by_role("slider").fill("3")
    at_step(page, "2 extract_invoice")
    expect(page.locator(".node.ran text")).to_have_text("extract_invoice")
    expect(page.locator(".edge.taken")).to_have_count(3)
    page.keyboard.press("ArrowRight")
    at_step(page, "3 parse_amounts")

    page.reload()
    at_step(page, "3 parse_amounts")
    expect(page.locator("#position")).to_have_text("Step 3 of 10 on fixed")
    page.locator(".branch", has_text="main").click()
    at_step(page, "7 choose_account")
    page.go_back()
    at_step(page, "3 parse_amounts")
    page.keyboard.press("2")
    expect(page.locator(".changes tbody th")).to_have_text("amountsadded")


def test_a_subgraph_opens_and_leads_back(page, serve, db):
    inner = chain(dig=lambda _: {"data": "ore"}, sift=lambda _: {"count": 1})
    run(chain(mine=inner.compile(), sell=lambda _: {"log": ["sold"]}), db, "nested")
    page.goto(serve(db).url("thread", id="nested"))
    page.locator("[data-key=data]").click()
    expect(page.locator("#blame")).to_contain_text("Written by mine › dig")
    page.get_by_role("link", name="mine: visited. Open the subgraph").click()
    expect(page.locator("#nesting")).to_have_text("Graph › mine")
    at_step(page, "2 sift")
    page.keyboard.press("ArrowLeft")
    at_step(page, "1 dig")
    expect(page.locator("#position")).to_contain_text("Step 1 of 2")
    page.keyboard.press("u")
    at_step(page, "2 sell")


def test_the_graph_shows_undeclared_routes_and_no_nodes_overlap(page, serve, db):
    builder = StateGraph(State).add_node("hub", lambda _: Command(goto=["left", "right"]))
    for name in ("left", "right", "join", "never_runs"):
        builder.add_node(name, lambda _: {"log": ["x"]})
    builder.add_edge(START, "hub").add_edge(["left", "right"], "join")
    routes = ["hub", "join", "never_runs", END]
    builder.add_conditional_edges("join", lambda s: "hub" if len(s["log"]) < 6 else END, routes)
    run(builder, db, "loops")
    page.goto(serve(db).url("thread", id="loops"))
    expect(page.locator(".edge.taken")).to_have_count(7)
    expect(page.locator(".node.unvisited text")).to_have_text("never_runs")
    expect(page.locator(".runs")).to_have_text(["×2"] * 4)
    for a, b in combinations([r.bounding_box() for r in page.locator(".node rect").all()], 2):
        sides = (("x", "width"), ("y", "height"))
        assert any(a[at] + a[by] <= b[at] or b[at] + b[by] <= a[at] for at, by in sides)


def test_messages_read_as_a_conversation(page, serve, db):
    call = {"name": "price", "args": {"item": "tea"}, "id": "c1"}
    turns = [AIMessage("", tool_calls=[call]), ToolMessage("4.50", tool_call_id="c1")]
    given = {"log": [{"role": "system", "content": "Be brief."}, HumanMessage("What is tea?")]}
    run(chain(agent=lambda _: {"log": turns}), db, "chat", given)
    page.goto(serve(db).url("thread", id="chat"))
    expect(page.locator(".message")).to_have_text(
        ["systemBe brief.", "userWhat is tea?", "assistantprice(item='tea')", "toolprice4.50"]
    )
    expect(page.locator(".row.added .message")).to_have_count(2)


def test_a_failed_task_shows_its_attempts_and_traceback(page, serve, db):
    def fetch(state):
        raise ValueError("no luck")

    policy = RetryPolicy(initial_interval=0, jitter=False, max_attempts=3, retry_on=ValueError)
    run(StateGraph(State).add_node(fetch, retry_policy=policy).add_edge(START, "fetch"), db, "t")
    page.goto(serve(db).url("thread", id="t"))
    page.get_by_role("tab", name="Tasks").click()
    task = page.locator(".task", has_text="no luck")
    expect(task.locator("dd")).to_have_text([re.compile("s$"), "3", "0"])
    expect(task.locator("pre")).to_contain_text('raise ValueError("no luck")')


def test_long_histories_and_large_values_come_in_pages(page, serve, db):
    data = {"rows": list(range(1000)), "text": "a" * 30_000 + "the end", "exact": 2**63 + 1}
    run(counting(150), db, "long", {"data": data})
    page.goto(serve(db).url("thread", id="long", at="70"))
    expect(page.locator(".entry")).to_have_count(60)
    page.get_by_role("button", name="Older").click()
    expect(page.locator(".entry").last).to_contain_text("new run")
    expect(page.locator("[data-key='data.rows']")).to_have_count(0)
    page.get_by_label("Contents of data", exact=True).click()
    expect(page.locator("[data-key='data.exact']")).to_contain_text("9223372036854775809")
    for path, last in (("data.rows", "999"), ("data.text", "the end")):
        page.get_by_label(f"Contents of {path}").click()
        page.locator(f"[data-key='Last {path}']").click()
        expect(page.locator(".inside .inside").last).to_contain_text(last)
    assert page.locator(".row").count() < 110


def test_threads_are_searched_and_paged(page, serve):
    saver = MemorySaver()
    for number in range(55):
        run(counting(1), saver, f"order-{number}")
    page.goto(serve(saver).url())
    expect(page.locator("tbody tr")).to_have_count(50)
    page.get_by_role("button", name="Older").click()
    expect(page.locator("tbody tr")).to_have_count(5)
    page.get_by_role("searchbox").fill("nothing like it")
    expect(page.get_by_role("heading", name="No thread matches")).to_be_visible()
    page.get_by_role("searchbox").fill("DER-54")
    expect(page.locator("tbody .id")).to_have_text(["order-54"])
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    at_step(page, "1 tick")


def test_markup_in_every_field_stays_text(page, serve, db):
    def fail(state):
        raise ValueError(MARKUP)

    def is_text(*selectors):
        for selector in selectors:
            expect(page.locator(selector).first).to_contain_text("<img id=planted")
        expect(page.locator("#planted")).to_have_count(0)

    call = {"name": MARKUP, "args": {MARKUP: MARKUP}, "id": MARKUP}
    written = {"data": {MARKUP: MARKUP}, "log": [AIMessage(MARKUP, name=MARKUP, tool_calls=[call])]}
    inner = chain(**{MARKUP: lambda _: written}).compile()
    builder = chain(**{MARKUP: inner, f"{MARKUP}?": lambda _: {"count": interrupt(MARKUP)}})
    builder.add_node(f"{MARKUP}!", fail)
    builder.add_conditional_edges(f"{MARKUP}?", lambda _: MARKUP, {MARKUP: f"{MARKUP}!"})
    thread = f"../{MARKUP}@?#"
    site = serve(db, run(builder, db, thread))
    page.goto(site.url("thread", id=thread))
    is_text("h1", "#heading h2", ".entry", ".node.paused title", ".edge title", ".notice h3")
    is_text(".notice .tree", ".inside .key", ".inside .value", ".role", ".said", ".call")
    expect(page.locator(".node.paused text")).to_have_text(f"{MARKUP[:26]}…")
    assert page.title() == f"{thread} · forkpoint"
    page.locator(".inside .key").first.click()
    is_text("#blame .code", "#blame b")
    page.get_by_role("button", name="Fork…", exact=True).click()
    page.get_by_label("Name of the new branch").fill(MARKUP)
    page.get_by_role("button", name="Fork and run").click()
    is_text("dialog .notice", "dialog .problem:not(:empty)")
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Answer…").click()
    page.get_by_label("Answer, as JSON").fill('"<img id=planted>"')
    page.get_by_role("button", name="Answer and run").click()
    is_text(".notice.failed p", ".notice.failed pre", ".note.failed", ".row.added")
    page.get_by_role("tab", name="Tasks").click()
    is_text(".task h4", ".task .problem", ".task pre")
    page.get_by_role("link", name="Open the subgraph").click()
    is_text("#nesting")
    page.goto(site.url("compare", a=f"{thread}@0", b=thread))
    is_text("#owner", ".sides .problem", ".changes .ins")
    page.goto(site.url(search=MARKUP))
    is_text("td.id", "td.node", "td.error")
    for address in ({"id": MARKUP}, {"id": thread, "at": f"no {MARKUP}"}):
        page.goto(site.url("thread", **address))
        is_text(".empty:has(h1, h2) p")


def test_signing_in_the_theme_and_a_narrow_window(page, serve, db):
    invoices(db)
    page.set_viewport_size({"width": 380, "height": 700})
    page.goto(serve(db, None, Access(token="a token for this test")).url())
    page.get_by_label("Token").fill("a token for this test")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="broken").click()
    at_step(page, "7 choose_account")
    assert page.evaluate("document.documentElement.scrollWidth") == 380
    page.get_by_role("radio", name="Graph").check()
    expect(page.locator(".node.failed")).to_be_visible()
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_a_failure_names_the_line_of_the_users_code(page, serve, db):
    invoices(db)
    page.goto(serve(db).url("thread", id="broken"))
    expect(page.locator("#notices .frame")).to_have_text(
        re.compile(r"^agent\.py:\d+ in match_order raise ValueError")
    )


def test_ctrl_c_does_not_read_as_a_fault_of_the_state(page, serve, db):
    def slow(state):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(chain(slow), db, "stopped")
    page.goto(serve(db).url())
    expect(page.locator("td.error")).to_contain_text("Stopped by Ctrl-C")
    page.get_by_role("link", name="stopped").click()
    expect(page.locator("#notices h3")).to_have_text("Interrupted while it ran slow")
    expect(page.locator(".entry").first).to_contain_text("then it was interrupted")
