"""fork, replay, resume, checkout and make-test."""

import subprocess
import sys

import pytest

from support.shell import Shell

DESK = ("--set", 'messages[0].content="desk"')


@pytest.fixture
def shell(tmp_path, engine):
    made = Shell(tmp_path, engine)
    made("run", "shop:graph", "--thread", "t", "--input", '{"messages": ["lamp"]}', code=1)
    (tmp_path / "live.txt").write_text("")
    made.env["FORKPOINT_APP"] = "shop:graph"
    return made


def live_calls(shell):
    return (shell.folder / "live.txt").read_text().split()


def test_the_offered_commands_lead_from_a_fork_to_a_new_head(shell):
    forked = shell("fork", "t", "--name", "fix", "--set", "total=5", "--set", 'notes=["mine"]')
    assert forked.stderr.startswith("Forking t from step 3. Next: charge.")
    assert "{'ship': 5}" in forked.stdout
    (answer,) = shell.offered(forked)
    compare, checkout = shell.offered(shell(*answer[:-1], "true"))
    assert "+ approved" in shell(*compare).stdout
    assert shell.thread_ids("--status", "failed") == ["t"]
    (back,) = shell.offered(shell(*checkout))
    assert shell.json("show", "t", "notes") == ["mine", "charged"]
    assert shell.json(*back)["head"]["status"] == "failed"
    assert "already 'main'" in shell(*back).stdout


def test_a_fork_can_wait_and_needs_no_app_for_that(shell):
    del shell.env["FORKPOINT_APP"]
    (resume,) = shell.offered(shell("fork", "t", "--set", "total=5", "--no-run"))
    assert resume == ["resume", "t@fork-1", "--app", "GRAPH"]
    assert "FORKPOINT_APP" in shell.error("resume", "t@fork-1")
    assert shell.json(*resume[:-1], "shop:graph")["nodes"] == ["charge", "approve"]


def test_a_recorded_replay_reports_what_it_saved(shell):
    done = shell("replay", "t@0", "--recorded", code=1)
    assert "2 calls reused, 0 made, 42 tokens saved." in done.stderr
    assert "failed at charge" in done.stderr
    assert live_calls(shell) == []


def test_without_the_flag_everything_runs_again(shell):
    result = shell.json("replay", "t@0", "--until", "charge")
    assert (result["status"], result["next"], result["calls_made"]) == ("paused", ["charge"], 2)
    assert live_calls(shell) == ["model", "tool"]


def test_a_changed_call_is_named_or_refused(shell):
    refusal = shell("fork", "t@0", *DESK, "--offline", code=1).stderr.splitlines()[-1]
    assert "model call 'Model' in node 'plan'" in refusal
    assert live_calls(shell) == []
    assert "made: stock (tool) in tools" in shell("fork", "t@0", *DESK, "--recorded", code=1).stderr


def test_times_finds_the_node_that_varies(shell):
    shell("run", "shop:dice", "--thread", "d", "--input", "{}")
    replay = ("replay", "d@0", "--times", "3", "--app", "shop:dice")
    rows = [row.split() for row in shell(*replay).stdout.splitlines()]
    assert [row[1:5] for row in rows[1:4]] == [
        ["pick", "3/3", "1", "same"],
        ["roll", "3/3", "3", "non-deterministic"],
        ["copy", "3/3", "3", "follows"],
    ]
    assert shell.json(*replay)["nondeterministic"] == ["roll"]
    failing = shell.json("replay", "t", "--times", "2", code=1)
    assert [run["error"]["type"] for run in failing["runs"]] == ["ValueError"] * 2


def test_pdb_opens_at_the_exception_and_at_a_node(shell):
    done = shell("replay", "t", "--pdb", stdin="p 'total', state['total']\nc\n", code=1)
    assert "('total', -1)" in done.stdout
    left = shell("replay", "t@0", "--pdb", "--recorded", "--until", "add_up", stdin="q\n", code=130)
    assert "add_up()" in left.stdout
    assert "interrupted" in left.stderr


def test_config_and_context_reach_the_nodes(shell):
    def given(model):
        return "--config", f'{{"configurable": {{"model": "{model}"}}}}', "--context", '{"user": 7}'

    shell.env["FORKPOINT_APP"] = "shop:configured"
    run = ("run", "shop:configured", "--thread", "c", "--input", "{}")
    assert shell.json(*run, *given("a"))["values"]["notes"] == ["a", {"user": 7}]
    assert shell.json("replay", "c@0")["values"]["notes"] == ["a", None]
    assert shell.json("replay", "c@0", *given("b"))["values"]["notes"] == ["b", {"user": 7}]
    (resume,) = shell.offered(shell("fork", "c@0", "--no-run", *given("c")))
    assert shell.json(*resume)["values"]["notes"] == ["c", {"user": 7}]


@pytest.mark.slow
def test_a_made_test_fails_until_the_bug_is_fixed(shell):
    def passes():
        command = [sys.executable, "-c", "import test_bug; test_bug.test_bug()"]
        ran = subprocess.run(command, cwd=shell.folder, capture_output=True, text=True, check=False)
        assert ran.returncode == 0 or "a negative total" in ran.stderr, ran.stderr
        return ran.returncode == 0

    made = shell.json("make-test", "t@0", "-o", "test_bug.py", "--bad", "shop:negative")
    assert made == {"test": "test_bug.py", "fixture": "test_bug.forkpoint"}
    assert not passes()
    (shell.folder / "fixed").touch()
    assert passes()
    assert live_calls(shell) == []


def test_a_mistake_is_one_line_and_makes_no_branch(shell):
    for arguments, cause in [
        (["fork", "t", "--set", "token=abc"], """'token="abc"'"""),
        (["fork", "t", "--set", "total=None"], "spells it null"),
        (["fork", "t", "--set", "notes=[a]"], "double quotes"),
        (["fork", "t", "--set", "total"], "PATH=JSON"),
        (["fork", "t", "--set", "total=1", "--set", "total=2"], "twice"),
        (["fork", "t", "--set", "totl=1"], "Did you mean 'total'"),
        (["fork", "t", "--name", "12"], "bare number"),
        (["fork", "t", "--no-run", "--offline"], "--no-run"),
        (["fork", "t", "--config", "[]"], "JSON object"),
        (["fork", "t", "--app", "shop:dice"], "does not have"),
        (["replay", "t", "--until", "aprove"], "Did you mean 'approve'"),
        (["replay", "t", "--times", "2", "--pdb"], "Leave out --pdb"),
        (["resume", "t@1"], "replay or fork"),
        (["resume", "t", "--answer", "1"], "no open question"),
        (["resume", "t", "--question", "ab"], "Add --answer"),
        (["checkout", "t@1"], "Only a branch"),
        (["make-test", "t", "-o", "shop.py"], "already exists"),
        (["make-test", "t", "-o", "x.txt"], ".py"),
        (["make-test", "t", "-o", "shop.py/test_x.py"], "shop.py"),
        (["make-test", "t", "-o", "test_x.py", "--bad", "shop:nevr"], "Did you mean 'never'"),
    ]:
        assert cause in shell.error(*arguments)
    assert len(shell.json("log", "t")["entries"]) == 5
