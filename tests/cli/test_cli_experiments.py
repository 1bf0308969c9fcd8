"""`backtest` and `why`, as they are typed."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from support.shell import Shell

DESK = """
import operator
import os
import socket
import sys
import time
from typing import Annotated, TypedDict

from forkpoint.graph import START, StateGraph


class State(TypedDict, total=False):
    order: dict
    log: Annotated[list, operator.add]


def one(node):
    return StateGraph(State).add_node("bill", node).add_edge(START, "bill")


def bill(state):
    print("a node prints")
    order = state["order"]
    if order.get("note") == "stop":
        raise ValueError("stopped")
    if order.get("size") == 0:
        raise ValueError("no size")
    return {"log": [float(order["amount"])]}


def doubled(state):
    return {"log": [2 * bill(state)["log"][0]]}


def raises(state):
    raise ValueError(state["order"]["note"])


def hangs(state):
    if state["order"]["amount"] == "1":
        print("waiting", file=sys.stderr, flush=True)
        while not os.path.exists("go"):
            time.sleep(0.01)
    return bill(state)


def connects(state):
    socket.create_connection(("127.0.0.1", int(os.environ["PORT"]))).close()
    return bill(state)


def configured(state, config, runtime):
    assert (config["configurable"]["tone"], runtime.context) == ("calm", {"user": 7})
    return bill(state)


def sized(state):
    return {"order": {**state["order"], "size": (1, 2) if state["order"]["amount"] == "1" else 0}}


def lenient(state):
    return {"log": [float(state["order"]["amount"].replace(",", ""))]}


def grows(old, new):
    return new["log"][-1] >= old["log"][-1]


def large(state):
    return any(amount > 2 for amount in state["log"])


graph, double, raising, hanging = one(bill), one(doubled), one(raises), one(hangs)
connecting, needy, mended = one(connects), one(configured), one(lenient)
sizing = StateGraph(State).add_sequence([sized, bill]).add_edge(START, "sized")
"""
HOSTILE = "[red]<b>&\x1b[2J\x00\uffff]]>"


@pytest.fixture
def shell(tmp_path, engine):
    made = Shell(tmp_path, engine)
    (tmp_path / "desk.py").write_text(engine.source(DESK))
    made.env["FORKPOINT_APP"] = "desk:graph"
    for number in "123":
        order(made, f"t{number}", amount=number)
    return made


def order(shell, thread, code=0, app="desk:graph", **fields):
    shell("run", app, "--thread", thread, "--input", json.dumps({"order": fields}), code=code)


def tried(shell, *arguments):
    return [thread["thread_id"] for thread in shell.json("backtest", *arguments)["threads"]]


def test_an_unchanged_app_passes_and_a_change_is_grouped_with_a_command_that_opens_it(shell):
    before = shell.json("log", "t3")
    assert "Tried 3 threads: 3 same." in shell("backtest").stdout
    done = shell("backtest", "--app", "desk:double", "--baseline", "desk:graph", code=1)
    assert "3 threads: bill, another log (changed)\n  For example t3, turn 1" in done.stdout
    assert "Tokens: 0 before, 0 after, 0 really spent.\nTime: " in done.stdout
    assert "the baseline differs too in 0 of 3 threads" in done.stdout
    (show,) = shell.offered(done)
    assert (show[0], shell.json(*show)["thread_id"]) == ("show", "t3")
    assert shell.json("log", "t3") == before


def test_a_baseline_with_the_same_file_name_is_not_taken_for_the_app(shell):
    new = shell.folder / "desk.py"
    (shell.folder / "old").mkdir()
    (shell.folder / "old/desk.py").write_text(new.read_text())
    new.write_text(f"{new.read_text()}\ngraph = double\n")
    report = shell.json("backtest", "--baseline", "old/desk.py:graph", code=1)
    assert (report["counts"], report["noise"]) == ({"changed": 3}, 0)


def test_a_saved_turn_is_compared_with_the_end_of_that_turn(shell):
    order(shell, "t1", amount="50")
    done = shell("backtest", "t1", "--app", "desk:double", "--save", "out/trials.db", code=1)
    (diff,) = shell.offered(done)
    changes = shell.json(*diff)["changes"]
    assert [(c["path"], c["before"], c["after"]) for c in changes] == [("log[0]", 1, 2)]
    assert "has threads" in shell.error("backtest", "--save", "forkpoint.db")


def test_threads_are_selected_as_threads_lists_them(shell):
    order(shell, "bad", code=1, amount="1,200")
    assert tried(shell, "t1", "t3") == ["t1", "t3"]
    assert tried(shell, "--prefix", "t", "--since", "1h", "--limit", "2") == ["t3", "t2"]
    assert tried(shell, "--status", "failed") == tried(shell, "--reason", "error") == ["bad"]
    assert tried(shell, "--search", "1,200") == ["bad"]
    samples = {tuple(tried(shell, "--sample", "1", "--seed", seed)) for seed in "00123"}
    assert len(samples) > 1
    assert {len(sample) for sample in samples} == {1}
    for nothing in (["--older-than", "1d"], ["--where", "release=v0"]):
        assert "No thread was selected." in shell("backtest", *nothing, code=1).stdout
    assert "not by two" in shell.error("backtest", "t1", "--prefix", "t")
    assert "no thread 't9'" in shell.error("backtest", "t9")
    assert "bill, no ValueError (fixed)" in shell("backtest", "--app", "desk:mended").stdout


def test_a_folder_needs_no_database_and_an_unreadable_file_is_skipped(shell):
    (shell.folder / "set").mkdir()
    (shell.folder / "t2").mkdir()
    assert tried(shell, "t2") == ["t2"]
    shell("export", "t1", "-o", "set/one.forkpoint")
    (shell.folder / "set/torn.forkpoint").write_text("torn")
    shell.env["FORKPOINT_DB"] = "none.db"
    done = shell("backtest", "set").stdout
    assert "1 thread skipped, as in set/torn.forkpoint: " in done
    assert "1 same, 1 skipped" in done
    saving = shell("backtest", "set", "--app", "desk:double", "--save", "s.db", code=1)
    assert shell.json(*shell.offered(saving)[0])["changes"]
    assert "holds no .forkpoint file" in shell.error("backtest", "missing/")
    assert not (shell.folder / "none.db").exists()


def test_what_counts_as_a_difference(shell):
    for how in (["--compare", "actions"], ["--ignore-path", "log"], ["--check", "desk:grows"]):
        report = shell.json("backtest", "--app", "desk:double", "--concurrency", "2", *how)
        assert (report["passed"], report["counts"]) == (True, {"same": 3})
    assert "--compare is state or actions" in shell.error("backtest", "--compare", "prose")
    assert "No such option" in shell.error("backtest", "--turns", "all", code=2)
    assert "--junit takes the path of a file" in shell.error("backtest", "--junit", ".")
    needy = ("backtest", "--app", "desk:needy", "--config", '{"configurable": {"tone": "calm"}}')
    assert shell.json(*needy, code=1)["counts"] == {"broken": 3}
    assert shell.json(*needy, "--context", '{"user": 7}')["passed"]


def test_a_connection_is_blocked_until_its_host_is_allowed(shell):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = shell.env["PORT"] = str(server.getsockname()[1])
        done = shell("backtest", "--app", "desk:connecting", code=1).stdout
        assert "3 threads: bill, a connection (blocked)" in done
        shell("backtest", "--app", "desk:connecting", "--allow-host", f"127.0.0.1:{port}")


def test_live_models_stop_at_the_budget(shell):
    (shell.folder / "fixed").touch()
    for thread in ("s1", "s2"):
        shell("run", "shop:graph", "--thread", thread, "--input", '{"messages": ["lamp"]}')
    live = ("--models", "live", "--concurrency", "1", "--max-tokens", "40", "--junit", "r.xml")
    done = shell("backtest", "--prefix", "s", "--app", "shop:graph", *live, code=1).stdout
    assert "Tokens: 42 before, 42 after, 42 really spent." in done
    assert "Stopped at --max-tokens, with 1 thread not run." in done
    suite = ElementTree.parse(shell.folder / "r.xml").find("testsuite")
    assert [suite.get(total) for total in ("tests", "failures", "errors")] == ["2", "0", "1"]


def test_stored_text_stays_text_in_the_terminal_and_in_the_xml(shell):
    order(shell, "<t&4>", amount="4", note=HOSTILE)
    done = shell("backtest", "<t&4>", "--app", "desk:raising", "--junit", "r.xml", code=1).stdout
    assert r"ValueError: [red]<b>&\x1b[2J\x00" in done
    case = ElementTree.parse(shell.folder / "r.xml").find("testsuite/testcase")
    assert (case.get("name"), case[0].tag, case[0].get("type")) == ("<t&4>", "failure", "broken")
    assert r"[red]<b>&\x1b[2J\x00\uffff]]>" in case[0].text


@pytest.mark.slow
@pytest.mark.parametrize("concurrency", ["1", "2"])
def test_ctrl_c_gives_the_report_so_far(shell, engine, concurrency):
    arguments = ("t1", "t2", "t3") if concurrency == "2" else ("t3", "t1", "t2")
    how = ("--app", "desk:hanging", "--concurrency", concurrency, "--json")
    with shell.start("backtest", *arguments, *how) as process:
        try:
            assert any("waiting" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            if (engine, concurrency) == ("langgraph", "1"):
                (shell.folder / "go").touch()  # LangGraph waits for the node that is running.
            report = json.loads(process.communicate(timeout=30)[0])
        finally:
            process.kill()
    assert (process.returncode, report["stopped"], report["passed"]) == (130, "interrupted", False)
    assert report["not_run"] + len(report["threads"]) == 3
    assert concurrency == "2" or report["counts"] == {"same": 1}


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(shell):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "forkpoint", "backtest"]
    streams = {"stdout": subprocess.DEVNULL, "stderr": theirs}
    env = {**shell.env, "TERM": "xterm"}
    with open(ours, "rb", buffering=0) as screen:
        with subprocess.Popen(command, cwd=shell.folder, env=env, **streams) as process:
            os.close(theirs)
            shown = b""
            while b"3/3" not in shown:  # Reading raises once the command has ended.
                shown += screen.read(4096)
        assert process.returncode == 0


def test_why_asks_before_the_first_trial(shell):
    order(shell, "bad", code=1, amount="1,200")
    assert "'bill' will run many times" in shell.error("why", "bad")
    refused = shell("why", "bad", stdin="n\n", is_terminal=True, code=1)
    assert (refused.stdout, "Nothing was run" in refused.stderr) == ("", True)
    done = shell("why", "bad", "--good", "t2", "--live", "pay", stdin="y\n", is_terminal=True)
    assert done.stderr.count("may really be called each time: pay. Go on?") == 1
    assert "order.amount  written by (input) at step 0\n  failing  '1,200'" in done.stdout
    assert "good     '2'" in done.stdout
    assert shell.json(*shell.offered(done)[0])["values"]["log"] == [2]


def test_a_real_shell_runs_the_fork_that_why_prints(shell):
    note = f"it's $(touch x) `é` {HOSTILE}\x85\n"
    order(shell, "good", amount="5", note=note)
    order(shell, "it's bad", code=1, amount="1,200", note="stop")
    printed = shell("why", "it's bad", "--good", "good", "--yes").stdout.splitlines()[-1]
    script = f'forkpoint() {{ "{sys.executable}" -m forkpoint "$@"; }}; {printed} --json'
    done = subprocess.check_output(["sh", "-c", script], cwd=shell.folder, env=shell.env)
    assert json.loads(done)["values"] == {"order": {"amount": "5", "note": note}, "log": [5]}


def test_a_value_that_json_lacks_is_not_offered(shell):
    order(shell, "good", app="desk:sizing", amount="1")
    order(shell, "bad", app="desk:sizing", code=1, amount="2")
    done = shell("why", "bad", "--good", "good", "--yes", "--app", "desk:sizing")
    assert "cannot apply order.size" in done.stdout
    assert shell.offered(done) == []


def test_why_takes_a_predicate_and_names_its_limits_as_flags(shell):
    assert "with --bad module:function" in shell.error("why", "t3", "--yes")
    found = shell.json("why", "t3", "--bad", "desk:large", "--yes")
    assert [(cause["path"], cause["value"]) for cause in found["causes"]] == [("order.amount", "3")]
    order(shell, "bad", code=1, amount="1", note="stop")
    assert "Raise --max-trials." in shell("why", "bad", "-y", "--max-trials", "2", code=1).stdout
    assert "passes now" in shell("why", "bad", "-y", "--app", "desk:mended").stdout
    with shell.start("why", "bad", "-y", "--app", "desk:hanging", "--trial-seconds", "0.2") as slow:
        try:
            assert "Raise --trial-seconds." in slow.communicate(timeout=30)[1]
        finally:
            slow.kill()
    assert slow.returncode == 1
