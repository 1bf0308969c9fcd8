"""In a browser: the page stays true while the thread, the database or the server change."""

import http.client
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from forkpoint.checkpoint.postgres import PostgresSaver
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.web.security import Access
from support.web import Site, chain, click, counting, run, serving

TOKEN = "a token for this test"


def saying(text):
    return chain(say=lambda _: {"data": text})


def test_a_prune_a_delete_and_a_namesake_are_told_apart_from_progress(page, serve, db):
    run(counting(5), db, "t")
    page.goto(serve(db).url("thread", id="t"))
    expect(page.locator(".entry")).to_have_count(7)
    run(counting(6), db, "t")
    expect(page.locator(".entry")).to_have_count(10)
    expect(page.locator("#upheaval")).to_have_count(0)

    db.prune(["t"], keep=2)
    expect(page.locator("#upheaval")).to_contain_text("prune")
    expect(page.locator(".entry")).to_have_count(2)
    run(chain(tick=lambda _: int("x")), db, "t")
    expect(page.locator("#status")).to_have_text("failed")

    db.delete_thread("t")
    expect(page.get_by_role("heading", name="This thread has been deleted")).to_be_visible()
    expect(page.locator("#status")).to_be_empty()
    run(saying("anew"), db, "t")
    expect(page.locator("#upheaval")).to_contain_text("a new one has its id")
    expect(page.locator("#panel")).to_contain_text("anew")


def test_an_action_is_refused_on_a_namesake_that_has_come_as_far(serve, db):
    site = serve(db, run(saying("old"), db, "t"))
    version = site.get("thread", id="t").json["version"]
    db.delete_thread("t")
    run(saying("new"), db, "t")
    assert site.get("thread", id="t", since=version).json["upheaval"] == "recreated"
    assert site.post("replay", {"place": "t@0", "name": "b", "version": version}).status == 409
    assert site.branches("t") == {"main": "done"}


@pytest.mark.parametrize("removed", ["runs.db*", "runs.db"])
def test_a_replaced_file_is_followed(page, serve, tmp_path, removed):
    file = tmp_path / "runs.db"
    with SqliteSaver.from_conn_string(file) as saver:
        graph = run(saying("old"), saver, "t")
        run(saying("old"), saver, "gone")
    with SqliteSaver.from_conn_string(file) as saver:
        site = serve(saver, graph)
        page.goto(site.url("thread", id="t"))
        expect(page.locator("#panel")).to_contain_text("old")
        for each in tmp_path.glob(removed):
            each.unlink()
        expect(page.locator("#connection")).to_contain_text("has been removed")
        with SqliteSaver.from_conn_string(file) as other:
            run(saying("new"), other, "t")
        expect(page.locator("#panel")).to_contain_text("new")
        expect(page.locator("#upheaval")).to_be_visible()
        assert [each["thread_id"] for each in site.get("threads").json["threads"]] == ["t"]
        assert site.post("replay", {"place": "t@0", "name": "again"}).status == 202
        assert list(site.branches("t")) == ["main", "again"]


def test_an_outage_of_postgres_is_reported_and_outlived(page, postgres_server, postgres_url):
    with PostgresSaver.from_conn_string(postgres_url) as saver, serving(saver) as site:
        run(saying("before"), saver, "t")
        page.goto(site.url("thread", id="t"))
        expect(page.locator("#status")).to_have_text("done")
        postgres_server.stop()
        try:
            expect(page.locator("#connection")).to_contain_text("No database")
            expect(page.locator("#status")).to_have_text("unknown")
        finally:
            postgres_server.start()
        run(saying("after"), saver, "t")
        expect(page.locator("#panel")).to_contain_text("after")
        expect(page.locator("#connection")).to_have_count(0)


def test_a_stopped_server_and_a_new_token_each_have_a_message_and_a_way_on(page, db):
    run(counting(6), db, "t")
    with serving(db) as site:
        page.goto(site.url("thread", id="t", at="1"))
        expect(page.locator("#heading h2")).to_have_text("Step 1 tick")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#connection")).to_contain_text("No server")
    expect(page.locator("#position")).to_contain_text("Step 1 of")
    click(page, "Export")
    click(page, "Download")
    expect(page.get_by_role("dialog")).to_contain_text("The server does not answer")
    with serving(db, port=site.port):
        expect(page.locator("#heading h2")).to_have_text("Step 2 tick")
        expect(page.locator("#position")).to_contain_text("Step 2 of")
    click(page, "Cancel")
    with serving(db, None, Access(token=TOKEN), port=site.port):
        page.get_by_role("link", name="Sign in").click()
        page.get_by_label("Token").fill(TOKEN)
        click(page, "Continue")
        expect(page.locator("#heading h2")).to_have_text("Step 2 tick")


def test_a_dropped_request_is_made_again(page, serve, db):
    run(saying("here"), db, "t")
    for name in ("thread", "checkpoint"):
        page.route(f"**/api/{name}?*", lambda route: route.abort(), times=1)
    page.goto(serve(db).url("thread", id="t"))
    expect(page.locator("#panel")).to_contain_text("here")


@contextmanager
def proxy_to(site):
    """It passes the Host header on, as the manual asks."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            try:
                reply = site.send(self.command, self.path, body, dict(self.headers))
            except (OSError, http.client.HTTPException):
                return self.send_error(502)
            self.send_response_only(reply.status)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            return self.wfile.write(reply.body)

        do_GET = do_POST = forward  # noqa: N815

    class Proxy(ThreadingHTTPServer):
        request_queue_size = 64

    with Proxy(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02]).start()
        try:
            yield Site(proxy.server_port)
        finally:
            proxy.shutdown()


def test_a_link_survives_signing_in_behind_a_proxy(page, serve, db):
    with proxy_to(serve(db, run(counting(3), db, "t"), Access(token=TOKEN))) as front:
        page.goto(front.url("thread", id="t", at="2", tab="tasks"))
        for token in ("not the right token", TOKEN):
            page.get_by_label("Token").fill(token)
            click(page, "Continue")
        expect(page.locator("#heading h2")).to_have_text("Step 2 tick")
        expect(page.get_by_role("tab", selected=True)).to_contain_text("Tasks")
        assert page.url.startswith(front.url("thread"))
        assert "token" not in page.url
        click(page, "Replay…")
        click(page, "Replay")
        expect(page.locator(".toast")).to_contain_text("replay-1 finished")


@pytest.mark.usefixtures("engine")
def test_a_thread_is_not_mistaken_for_one_named_like_its_branch(serve, db):
    run(saying("other"), db, "x@main")
    site = serve(db, run(saying("mine"), db, "x"))
    assert site.get("checkpoint", place="x@main", thread="x").json["thread_id"] == "x"
    assert site.get("checkpoint", place="x@main").json["thread_id"] == "x@main"
    assert site.post("replay", {"place": "x@main", "thread": "x", "name": "b"}).status == 202
    assert list(site.branches("x")) == ["main", "b"]
    db.delete_thread("x@main")
    assert site.get("thread", id="x@main").json["missing"]


def test_a_remembered_line_grows_and_shrinks_with_its_thread(serve, db):
    run(counting(3), db, "t")
    site = serve(db)
    assert site.get("line", place="t").json["steps"] == [-1, 0, 1, 2, 3]
    run(counting(5), db, "t")
    assert site.get("line", place="t").json == serve(db).get("line", place="t").json
    db.prune(["t"], keep=2)
    assert site.get("line", place="t").json["steps"] == [6, 7]
