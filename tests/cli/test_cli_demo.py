import shlex

import pytest
from cli_rig import Shell

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.demo import agent


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


def test_the_fork_runs_only_the_last_three_steps(shell):
    report = shell.json("demo", "--db", "d.db")
    assert report["failed_at"] == agent.STEPS[7]
    assert report["state_at_failure"]["amounts"]["Rack server"] == 1.249
    assert list(report["first_run"].values()) == [1] * 8 + [0] * 2
    assert list(report["fork"].values()) == [0] * 7 + [1] * 3
    with SqliteSaver.from_conn_string(shell.folder / "d.db") as saver:
        graph = agent.builder.compile(checkpointer=saver)
        history = list(
            graph.get_state_history({"configurable": {"thread_id": report["thread_id"]}})
        )
    assert history[0].values["payment"]["usd"] == 1472.47
    assert [task.name for s in history for task in s.tasks if task.error] == ["match_order"]


def test_it_fits_80_columns_and_its_commands_work(shell):
    story, _, suggestions = shell("demo").stdout.partition("Try next")
    assert "forkpoint.db (the default" in story
    assert "Steps 1 to 7 did not run again" in story
    assert max(map(len, story.splitlines())) <= 80
    lines = suggestions.replace("\\\n", "").splitlines()
    commands = [shlex.split(line) for line in lines if "-m forkpoint" in line]
    assert len(commands) == 3
    for command in commands:
        shell(*command[3:], stdin="y\n")
    assert [thread["status"] for thread in shell.json("threads")] == ["done"]


def test_it_leaves_other_threads_alone(shell):
    shell.env["FORKPOINT_DB"] = "mine.db"
    mine = ("run", "app:graph", "--thread", "demo")
    before = shell.json(*mine, "--input", '{"text": "hi"}')["values"]
    assert "mine.db (from FORKPOINT_DB)" in shell("demo").stdout
    shell("demo")
    assert len(shell.thread_ids("--status", "done")) == 3
    assert shell.json(*mine)["values"] == before


def test_it_survives_an_encoding_without_symbols(shell):
    shell.env["PYTHONIOENCODING"] = "ascii"
    assert "did not run again" in shell("demo").stdout
