import os
import shutil
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from forkpoint.checkpoint.sqlite import SqliteSaver
from support.web import serving

expect.set_options(timeout=20_000)


_running = ExitStack()


@cache
def _chromium():
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    playwright = _running.enter_context(sync_playwright())
    _running.callback(_chromium.cache_clear)
    return playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    """One browser serves this folder. Its event loop must not outlive it: asyncio.run refuses."""
    try:
        return (yield)
    finally:
        if nextitem is None or nextitem.path.parent != Path(__file__).parent:
            _running.close()


@pytest.fixture
def browser():
    return _chromium()


@pytest.fixture
def page(browser):
    """A test also fails on a script error, a breach of the policy, or a request to another host."""
    problems = []
    with browser.new_context(viewport={"width": 1366, "height": 820}) as context:
        context.set_default_timeout(20_000)
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("console", lambda line: "Content Security" in line.text and problems.append(line))
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or problems.append(sent.url))
        yield page
    assert not problems


@pytest.fixture
def db(tmp_path):
    with SqliteSaver.from_conn_string(tmp_path / "threads.db") as saver:
        yield saver


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda *given, **options: stack.enter_context(serving(*given, **options))
