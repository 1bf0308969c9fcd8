import json

import pytest

from forkpoint.cli.main_command import execute
from support.workers import APP


@pytest.fixture
def command(site, capsys):
    def call(*arguments, code=0, db=site.url):
        assert execute([*arguments, "--db", db]) == code
        return capsys.readouterr()

    return call


def test_submit_runs_and_cancel(site, command):
    assert "No runs in" in command("runs").out
    site.serve()
    out, err = command("submit", "asking", "--thread", "t", "--input", "{}", "--wait")
    assert "first" in err
    assert "Ship it?" in out
    answer = ("submit", "asking", "--thread", "t", "--wait", "--answer")
    paused = json.loads(command(*answer, '"yes"', "--json").out)
    assert (paused["status"], paused["questions"][0]["value"]) == ("paused", "Really?")
    assert "is done" in command(*answer, "1", "--question", paused["questions"][0]["id"]).out

    later = ("submit", "plain", "--thread", "t", "--input", "{}", "--delay", "1h", "--key", "k")
    id = command(*later).out.strip()
    assert command(*later).out.strip() == id
    assert command("runs", "--status", "scheduled").out.splitlines()[1].split()[:4] == [
        id,
        "scheduled",
        "t",
        "plain",
    ]
    assert command("cancel", "--thread", "t").out == f"Run {id} is cancelled.\n"
    assert "already ended as paused" in command("cancel", paused["id"]).out
    listed = json.loads(command("runs", "--json").out)
    assert [run["status"] for run in listed] == ["cancelled", "done", "paused", "paused"]

    failing = ("submit", "failing", "--thread", "x", "--input", "{}", "--wait")
    assert "ValueError: out of stock" in command(*failing, code=1).err
    assert json.loads(command(*failing, "--json", code=1).out)["status"] == "failed"
    assert "out of stock" in command("runs", "--thread", "x").out


def test_mistakes_are_one_line_each(site, command, monkeypatch):
    monkeypatch.setattr("forkpoint.cli.commands.workers._log_as_json", lambda level: None)
    site.serve()
    for arguments, cause in [
        (("submit", "nope", "--thread", "t", "--input", "{}"), "No worker has served"),
        (("submit", "plain", "--thread", "t", "--answer", "1"), "no thread 't' to resume"),
        (("submit", "plain", "--thread", "t", "--config", "[]"), "A config is a dict"),
        (("runs", "--status", "late"), "no status 'late'"),
        (("cancel", "nope"), "no run 'nope'"),
        (("cancel",), "Name the runs"),
        (("worker", f"{APP}:plain", f"plain={APP}:gated"), "Two graphs are called 'plain'"),
        (("worker", f"{APP}:plain", "--prune-schedule", "often"), "a cron expression"),
    ]:
        (line,) = command(*arguments, code=1).err.splitlines()
        assert cause in line


def test_on_sqlite_the_commands_say_that_workers_need_postgresql(command, tmp_path):
    path = tmp_path / "threads.db"
    for arguments in (
        ["worker", "a:b"],
        ["submit", "a", "--thread", "t"],
        ["runs"],
        ["cancel", "x"],
    ):
        assert "Workers need PostgreSQL" in command(*arguments, code=1, db=str(path)).err
    assert not path.exists()
