import signal
import uuid

import pytest

from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.checkpoint.sqlite import SqliteSaver

pytest_plugins = ["support.calling_styles", "support.engines", "support.servers"]

# A shell's background job ignores SIGINT, and so would the commands that tests send Ctrl-C to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def open_saver(request, tmp_path):
    """Opens one more saver, with these settings, on this test's database."""
    opened = []
    memory = MemorySaver().store

    def open_one(**settings):
        if request.param == "memory":
            saver = BaseCheckpointSaver(memory, **settings)
        elif request.param == "sqlite":
            saver = SqliteSaver.from_conn_string(tmp_path / "threads.db", **settings)
        else:
            from forkpoint.checkpoint.postgres import PostgresSaver

            url = request.getfixturevalue("postgres_url")
            saver = PostgresSaver.from_conn_string(url, **settings)
        opened.append(saver)
        return saver

    yield open_one
    for saver in opened:
        saver.close()


@pytest.fixture
def saver(open_saver):
    """Each kind of saver in turn."""
    return open_saver()


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """A database that other processes can open."""
    if request.param == "sqlite":
        return str(tmp_path / "threads.db")
    return request.getfixturevalue("postgres_url")


@pytest.fixture
def config():
    return {"configurable": {"thread_id": f"thread-{uuid.uuid4()}"}}


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        names = {*item.fixturenames, *(value for value in parameters if isinstance(value, str))}
        if names & {"postgres", "postgres_server", "own_server"}:
            item.add_marker(pytest.mark.postgres)
        if "browser" in item.fixturenames:
            item.add_marker(pytest.mark.browser)


@pytest.fixture(autouse=True)
def _no_server_without_the_marker(request, monkeypatch):
    """A server that is asked for while the test runs cannot be seen at collection."""
    if not request.node.get_closest_marker("postgres"):
        message = "This test uses PostgreSQL. Give it @pytest.mark.postgres."
        for method in ("start", "new_database"):
            monkeypatch.setattr(
                f"support.servers.PostgresServer.{method}", lambda *_: pytest.fail(message)
            )
