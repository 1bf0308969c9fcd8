import re
import shlex

import pytest

from forkpoint.cli.commands import ui
from forkpoint.demo import agent
from support.shell import Shell


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


def test_the_fork_runs_three_steps_and_the_replay_pays_for_nothing(shell):
    report = shell.json("demo")
    assert report["error"]["node"] == agent.STEPS[7]
    assert report["state_at_failure"]["amounts"]["Rack server"] == 1.249
    assert (report["blamed"]["step"], report["blamed"]["node"]) == (3, "parse_amounts")
    first, fork, replay = (report[run] for run in ("first_run", "fork", "replay"))
    assert list(first["nodes"].values()) == [1] * 8 + [0] * 2
    assert list(fork["nodes"].values()) == [0] * 7 + [1] * 3
    assert list(replay["nodes"].values()) == [0] * 2 + [1] * 6 + [0] * 2
    counts = [(run["calls_made"], run["calls_reused"]) for run in (first, fork, replay)]
    assert counts == [(6, 0), (2, 0), (0, 4)]
    assert shell.json("show", f"{report['thread_id']}@fix", "payment.usd") == 1472.47


def test_it_fits_80_columns_and_its_commands_work(shell):
    done = shell("demo")
    assert "forkpoint.db (the default" in done.stdout
    assert "Steps 1 to 7 did not run again" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80
    commands = shell.offered(done)
    assert len(commands) == 6
    for command in commands:
        shell(*command, stdin="y\n")
    assert shell.thread_ids() == []


def test_the_commands_in_its_story_do_what_it_did(shell):
    story = shell("demo").stdout.replace("\\\n", "").replace("--name fix", "--name again")
    commands = map(shlex.split, re.findall(r"\$ forkpoint (.*)", story))
    show, blame, fork, replay, why, backtest = (shell.json(*command) for command in commands)
    assert show["error"]["node"] == "match_order"
    assert blame["subject"]["origin"]["node"] == "parse_amounts"
    assert (fork["status"], replay["calls_reused"]) == ("done", 4)
    assert [cause["path"] for cause in why["causes"]] == ['amounts["Rack server"]']
    assert 'amounts["Rack server"]  written by parse_amounts at step 3' in story
    assert backtest["counts"] == {"fixed": 1}
    assert "1 thread: match_order, no ValueError (fixed)" in story


def test_it_leaves_other_threads_alone(shell):
    shell.env["FORKPOINT_DB"] = "mine.db"
    mine = ("run", "app:graph", "--thread", "demo")
    before = shell.json(*mine, "--input", '{"text": "hi"}')["values"]
    assert "mine.db (from FORKPOINT_DB)" in shell("demo").stdout
    shell("demo")
    assert len(shell.thread_ids()) == 3
    assert shell.json(*mine)["values"] == before


def test_it_survives_an_encoding_without_symbols(shell):
    shell.env["PYTHONIOENCODING"] = "ascii"
    done = shell("demo")
    assert "did not run again" in done.stdout
    drawn = shell(*shell.offered(done)[0]).stdout
    assert "| * " in drawn
    assert "\\u" not in done.stdout + drawn


def test_ui_serves_the_demos_thread(shell, monkeypatch):
    served = []
    monkeypatch.setattr(
        ui, "serve", lambda *given, open_thread, port: served.extend([*given, open_thread])
    )
    thread_id = shell.json("demo", "--ui", "--db", "d.db")["thread_id"]
    assert (served[0].location, *served[1:]) == ("d.db", agent.graph, thread_id)
