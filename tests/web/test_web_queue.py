"""In a browser: the runs of workers, also those that have left no checkpoint."""

import pytest
from playwright.sync_api import expect

from support import workers
from support.web import click, serving


@pytest.fixture
def pool(postgres_url, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKER_FOLDER", str(tmp_path))
    with workers.Site(postgres_url, tmp_path) as made:
        yield made


def test_a_long_queue_a_waiting_run_and_a_killed_worker(page, pool):
    worker = pool.spawn("gated", options=("--lease", "2", "--concurrency", "1"))
    pool.client.submit("gated", "t", {"log": []})
    pool.reaches("gate")
    for number in range(12):
        pool.client.submit("gated", f"new-{number}", {"log": []}, delay=3600 * (number > 0))
    with serving(pool.saver, url=pool.url) as site:
        page.goto(site.url())
        rows = page.locator("#queue tbody tr")
        expect(rows.first).to_contain_text("trunning")
        expect(rows.last).to_contain_text("Due at")
        expect(page.locator("#queue .pager")).to_contain_text("1–10 of 13 runs")
        click(page, "Next")
        expect(rows).to_have_count(3)

        worker.kill()
        page.goto(site.url("thread", id="t"))
        expect(page.locator("#notices h3")).to_have_text("Waiting for another worker")
        expect(page.get_by_role("button", name="Resume…")).to_have_count(0)
        assert site.get("runs").json["runs"][0]["abandoned"]

        page.goto(site.url(search="NEW-0"))
        expect(rows).to_have_count(1)
        rows.click()
        expect(page.get_by_role("heading", name="Waiting for a worker")).to_be_visible()
        pool.open_gate()
        pool.serve()
        expect(page.locator("#status")).to_have_text("done")


def test_a_run_that_fails_before_its_first_checkpoint_is_shown(page, pool):
    pool.serve()
    pool.open_gate()
    run = pool.client.submit("gated", "t", None)
    workers.until(lambda: pool.client.status(run.id).has_ended)
    with serving(pool.saver, url=pool.url) as site:
        page.goto(site.url())
        page.locator("#queue tbody tr", has_text="failed").click()
        expect(page.locator(".empty h2")).to_have_text("The run failed before its first checkpoint")
        expect(page.locator(".empty .problem")).to_have_text(pool.client.status(run.id).error)
        pool.run("gated", "t", {"log": []})
        assert site.get("runs").json["total"] == 0
