"""`forkpoint ui`, started as a user starts it."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.cli import main
from support.shell import Shell
from support.web import Site, invoices


@contextmanager
def started(folder, *arguments, **environment):
    """The link that it prints. Ctrl-C then ends it quietly."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("FORKPOINT_")}
    with subprocess.Popen(
        [sys.executable, "-m", "forkpoint", *arguments],
        cwd=folder,
        env=inherited | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield urlsplit(next(line for line in process.stdout if line.startswith("http")).strip())
        finally:
            process.send_signal(signal.SIGINT)
        assert process.communicate()[1].strip() == ""


@pytest.mark.slow
def test_without_the_app_the_database_stays_as_it_is(tmp_path):
    file = tmp_path / "forkpoint.db"
    with SqliteSaver.from_conn_string(file) as saver:
        invoices(saver)
    before = file.read_bytes()
    with started(tmp_path, "ui", "--port", "0") as link:
        site = Site(link.port)
        assert link.hostname == "127.0.0.1"
        assert site.get("checkpoint", place="broken").json["error"]["node"] == "match_order"
        assert site.get("export", thread="broken").status == 200
        assert site.post("replay", {"place": "paid@0", "name": "again"}).status == 403
    assert file.read_bytes() == before


@pytest.mark.slow
def test_the_demo_opens_a_browser_on_its_thread(tmp_path):
    os.mkfifo(tmp_path / "opened")
    browser = "sh -c 'echo \"$0\" >opened' %s"
    with started(tmp_path, "demo", "--ui", "--port", "0", BROWSER=browser) as link:
        assert (tmp_path / "opened").read_text().strip() == link.geturl()
        thread = re.fullmatch(r"id=(demo-\w+)", link.query)[1]
        site = Site(link.port)
        assert site.send("GET", f"{link.path}?{link.query}").status == 200
        assert site.post("replay", {"place": f"{thread}@7", "name": "again"}).status == 202


@pytest.mark.slow
def test_the_command_gives_the_page_its_stubs_and_its_context(tmp_path):
    shell = Shell(tmp_path)
    shell("run", "shop:configured", "--thread", "c", "--input", "{}", "--context", '{"user": 7}')
    options = ("--stub", "stock=sibling:shout", "--context", "sibling:shout")
    assert "Add --app" in shell.error("ui", *options)
    with started(tmp_path, "ui", "--port", "0", "--app", "shop:configured", *options) as link:
        plan = Site(link.port).post("preflight", {"place": "c@0"}).json
    assert (plan["stubs"], plan["missing_context"]) == (["stock"], None)


def test_refusals_are_one_line_and_create_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("FORKPOINT_UI_TOKEN", raising=False)
    file = tmp_path / "threads.db"
    assert main(["ui", "--db", str(file)]) == 1
    assert "There is no database" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
    with SqliteSaver.from_conn_string(file) as saver:
        saver.setup()
    assert main(["ui", "--db", str(file), "--host", "127.0.0.2"]) == 1
    assert "requires a token" in capsys.readouterr().err
    assert main(["demo", "--db", str(file), "--port", "0"]) == 1
    assert "Add --ui" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setenv("FORKPOINT_UI_TOKEN", "")
        assert main(["ui", "--db", str(file)]) == 1
    assert "FORKPOINT_UI_TOKEN is empty" in capsys.readouterr().err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["ui", "--db", str(file), "--port", str(taken.getsockname()[1])]) == 1
    assert "Choose another --port" in capsys.readouterr().err
