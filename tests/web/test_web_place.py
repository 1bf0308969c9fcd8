"""In a browser: the user's place survives Back, a reload and a live run."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from playwright.sync_api import expect

from forkpoint.checkpoint.memory import MemorySaver
from support.web import chain, click, counting, run


@contextmanager
def stepping(saver, build):
    """Runs `build(node)` as thread t. Each call of what it yields lets one such node finish."""
    permits = threading.Semaphore(0)

    def node(_):
        permits.acquire(timeout=60)
        return {"log": list(range(15))}

    with ThreadPoolExecutor() as pool:
        pool.submit(run, build(node), saver, "t")
        try:
            yield permits.release
        finally:
            permits.release(100)


def test_the_list_keeps_its_filter_page_and_scroll(page, serve):
    saver = MemorySaver()
    for number in range(52):
        run(chain(fail=lambda _: int("x")), saver, f"order-{number}")
    page.goto(serve(saver).url(search="order"))
    last = page.locator("tbody tr").nth(49)
    last.locator(".error").click()
    expect(page.locator("h1")).to_have_text("order-2")
    page.go_back()
    expect(last).to_be_in_viewport()
    page.reload()
    expect(last).to_be_in_viewport()
    click(page, "Older")
    page.get_by_role("link", name="order-0").click()
    page.get_by_role("link", name="Threads", exact=True).click()
    expect(page.locator("tbody .id")).to_have_text(["order-1", "order-0"])
    expect(page.get_by_role("searchbox")).to_have_value("order")


def test_scroll_and_focus_hold_during_a_live_run(page, serve, db):
    with stepping(db, lambda node: chain(**dict.fromkeys("abcde", node))) as step:
        site = serve(db)
        step(3)
        page.goto(site.url("thread", id="t"))
        expect(page.locator("[data-key='log[30]']")).to_be_in_viewport()
        page.locator("[data-key='log[0]']").focus()
        expect(page.locator("[data-key='log[0]']")).to_be_in_viewport()
        tab = page.get_by_role("tab", name="Tasks").element_handle()
        step()
        expect(page.locator("[data-key='log[59]']")).to_be_attached()
        expect(page.locator("[data-key='log[0]']")).to_be_focused()
        expect(page.locator("[data-key='log[0]']")).to_be_in_viewport()
        tab.click()
        assert "tab=tasks" in page.url
        assert site.get("threads").json["threads"][0]["node"] == "e"


def test_a_running_subgraph_is_followed_in_a_narrow_window(page, serve, db):
    page.set_viewport_size({"width": 800, "height": 700})
    with stepping(db, lambda node: chain(mine=chain(a=node, b=node, c=node).compile())) as step:
        page.goto(serve(db).url("thread", id="t"))
        page.get_by_role("link", name="Open the subgraph").first.click()
        expect(page.locator(".panes")).to_contain_text("Graph › mine")
        step(2)
        expect(page.locator("#heading h2")).to_have_text("Step 2 b")
        page.get_by_role("radio", name="History").check()
        page.keyboard.press("u")
        expect(page.locator("#notices h3")).to_have_text("Running mine")


def test_a_subgraph_that_ran_long_ago_opens_from_the_graph(page, serve, db):
    builder = counting(70).add_node("mine", chain(dig=lambda _: {}).compile())
    run(builder.add_edge("__start__", "mine"), db, "t")
    page.goto(serve(db).url("thread", id="t"))
    page.locator(".node[data-key=mine]").click()
    expect(page.locator("#nesting")).to_have_text("Graph › mine")
