"""In a browser: the things that people come to the page to do."""

import re
import subprocess
import sys
import threading
from pathlib import Path

from playwright.sync_api import expect

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.checkpoint.postgres import PostgresSaver
from forkpoint.graph import START
from forkpoint.timeline import Timeline
from forkpoint.workers import Client, Worker
from support.web import SERVER_PRICE, chain, click, how_many, invoices, run, ship

WAITING_PROCESS = """
import sys
from forkpoint.checkpoint.sqlite import SqliteSaver
from support.web import chain, run

def wait(state):
    return {"log": [sys.stdin.readline().strip()]}

with SqliteSaver.from_conn_string(sys.argv[1]) as saver:
    run(chain(first=wait, second=wait, third=wait), saver, "elsewhere")
"""


def branch(page, name):
    return page.locator(".branch", has_text=name)


def test_find_the_failure_blame_edit_fork_and_compare(page, serve, db):
    site = serve(db, invoices(db))
    page.goto(site.url())
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_label("Failed").check()
    expect(page.locator("tbody tr")).to_have_text([re.compile("broken.*match_order.*adds up")])
    page.get_by_role("link", name="broken").click()
    expect(page.locator(".notice.failed")).to_contain_text("the invoice adds up to 115.65")
    expect(page.locator(".node.failed text")).to_have_text("match_order")

    value = page.locator(f"[data-key='{SERVER_PRICE}']")
    value.click()
    expect(page.locator("#blame")).to_contain_text("Written by parse_amounts at step 3.")
    page.get_by_role("link", name="Go to step 3").click()
    expect(page.locator("#heading h2")).to_have_text("Step 3 parse_amounts")
    expect(page.locator(".row.added .key")).to_have_text("amounts")

    click(page, "Edit and fork…")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(re.compile("runs verify_vendor next.*side effects will happen"))
    expect(page.get_by_label("New value")).to_have_value("1.249")
    page.get_by_label("New value").fill("1249.0")
    click(page, "Fork and run")
    expect(branch(page, "fork-1")).to_contain_text("done")
    expect(page.locator("#heading h2")).to_have_text("Step 10 write_reply")
    expect(value).to_contain_text("1249.0")
    expect(page.locator("#blame")).to_contain_text("Edited by hand")
    assert site.branches("broken") == {"main": "failed", "fork-1": "done"}

    click(page, "Compare…")
    click(page, "Compare")
    expect(page.locator(".sides h2")).to_have_text(["main", "fork-1"])
    expect(page.locator(".notice")).to_contain_text("one was edited by hand")
    price = page.get_by_label("Differences in state").locator("tbody", has_text=SERVER_PRICE)
    expect(price.locator("td")).to_have_text(["1.249", "1249.0"])


def test_a_bad_edit_is_explained_beside_its_field_and_changes_nothing(page, serve, db):
    site = serve(db, invoices(db))
    page.goto(site.url("thread", id="broken"))
    before = db.store.thread("broken").root
    click(page, "Fork…")
    good = {"Path": "order_total", "New value": "1", "Name of the new branch": "mended"}
    for label, text, complaint in [
        ("New value", "{oops", "Line 1, column 2"),
        ("Path", "order_totl", "Did you mean 'order_total'"),
        ("Path", "amounts[", "at column 9"),
        ("Name of the new branch", "main", "has a branch named 'main'"),
    ]:
        for name, typed in (good | {label: text}).items():
            page.get_by_label(name).fill(typed)
        click(page, "Fork and run")
        expect(page.get_by_label(label)).to_have_accessible_description(re.compile(complaint))
        expect(page.locator("[aria-invalid]")).to_have_count(1)
    assert db.store.thread("broken").root == before


def test_replay_from_the_recording_check_out_and_export(page, serve, db):
    site = serve(db, invoices(db))
    page.goto(site.url("thread", id="paid", at="0"))
    click(page, "Replay…")
    page.get_by_label("Recorded only").check()
    click(page, "Replay")
    expect(page.locator(".toast")).to_contain_text("It reused 8 calls and made 0.")
    click(page, "Check out…")
    click(page, "Check out")
    expect(branch(page, "replay-1")).to_contain_text("head")

    click(page, "Export")
    page.get_by_label("State keys to leave out").fill("email")
    with page.expect_download() as download:
        click(page, "Download")
    assert download.value.suggested_filename == "paid.forkpoint"
    bundle = Timeline(MemorySaver()).import_file(download.value.path())
    assert (set(bundle.branches), bundle.redacted) == ({"main", "replay-1"}, ("email",))


def test_each_answer_reaches_its_own_question(page, serve, db):
    graph = run(chain(how_many).add_node(ship).add_edge(START, "ship"), db, "order")
    page.goto(serve(db, graph).url("thread", id="order"))
    for node, answer in (("ship", '"yes"'), ("how_many", "3")):
        page.locator(".notice", has_text=f"{node} asks").get_by_role("button").click()
        expect(page.get_by_role("dialog")).to_contain_text(f"This runs {node} next")
        page.get_by_label("Answer, as JSON").fill(answer)
        click(page, "Answer and run")
        expect(page.locator(".notice", has_text=f"{node} asks")).to_have_count(0)
    expect(page.locator("#status")).to_have_text("done")
    values = graph.get_state({"configurable": {"thread_id": "order"}}).values
    assert values == {"log": ["yes"], "count": 3}


def test_a_resumed_run_goes_on_in_the_background(page, serve, db):
    attempts, release = [], threading.Event()

    def flaky(state):
        attempts.append(None)
        if len(attempts) == 1:
            raise ValueError("the service is down")
        release.wait(60)
        return {"log": ["mended"]}

    page.goto(serve(db, run(chain(flaky), db, "job")).url("thread", id="job"))
    click(page, "Resume…")
    expect(page.get_by_role("dialog")).to_contain_text("This runs flaky next")
    assert len(attempts) == 1
    click(page, "Resume")
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(page.locator("#notices")).to_have_text("Running flaky")
    release.set()
    expect(page.locator("#panel")).to_contain_text("'mended'")
    expect(page.locator(".toast")).to_have_text("main finished after 1 node.")


def test_another_process_appears_live_and_then_as_stalled(page, serve, db, tmp_path):
    db.setup()
    page.goto(serve(db).url())
    expect(page.get_by_role("heading", name="No threads yet")).to_be_visible()
    command = [sys.executable, "-c", WAITING_PROCESS, tmp_path / "threads.db"]
    folder = Path(__file__).parents[1]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=folder, bufsize=0) as process:
        try:
            expect(page.locator("tbody tr")).to_contain_text("running")
            page.get_by_role("link", name="elsewhere").click()
            expect(page.locator("#notices")).to_have_text("Running first")
            process.stdin.write(b"from afar\n")
            expect(page.locator("#notices")).to_have_text("Running second")
            expect(page.locator(".row.added")).to_contain_text("'from afar'")
        finally:
            process.kill()
    expect(page.locator("#status")).to_have_text("stalled")


def test_without_the_app_the_page_says_how_to_enable_changes(page, serve, db):
    invoices(db)
    page.goto(serve(db).url("thread", id="broken"))
    for action in ("Fork…", "Replay…", "Resume…", "Read-only"):
        click(page, action)
        expect(page.get_by_text("forkpoint ui --app agent.py:graph")).to_be_visible()
        page.keyboard.press("Escape")
        expect(page.locator("#read-only")).to_be_hidden()


def test_the_workers_queue_is_listed(serve, page, postgres_url):
    with PostgresSaver.from_conn_string(postgres_url) as saver, Client(postgres_url) as client:
        site = serve(saver, url=postgres_url)
        assert site.get("queue").json == []
        with Worker({"shipping": chain(ship).compile()}, postgres_url):
            client.submit("shipping", "later", {"log": []}, delay=3600)
        page.goto(site.url())
        expect(page.locator("#queue tbody tr")).to_contain_text("laterscheduledshipping")
