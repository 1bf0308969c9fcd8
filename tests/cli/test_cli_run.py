import json
import signal
import sys

import pytest

from support.shell import Shell

HI = ("--input", '{"text": "hi"}')


@pytest.fixture
def shell(tmp_path, engine):
    return Shell(tmp_path, engine)


def on(graph, thread="t"):
    return "run", f"app:{graph}", "--thread", thread


@pytest.mark.parametrize("target", ["app:builder", "app.py:graph", "app:Graphs.main"])
def test_runs_sync_and_async_nodes_into_the_default_database(shell, target):
    result = shell.json("run", target, "--thread", "t", *HI)
    assert result["status"] == "done"
    assert result["values"] == {"text": "hi", "log": ["first", "HI"]}
    assert [(task["step"], task["name"]) for task in result["ran"]] == [(1, "first"), (2, "second")]
    assert shell.thread_ids("--db", "forkpoint.db") == ["t"]


@pytest.mark.parametrize("name", ["app.py", "types.py", "my-agent.v2.py"])
def test_a_file_in_another_folder_imports_its_siblings(shell, name):
    (inner := shell.folder / "some folder").mkdir()
    (shell.folder / "app.py").rename(inner / name)
    (shell.folder / "sibling.py").rename(inner / "sibling.py")
    done = shell("run", f"some folder/{name}:graph", "--thread", "t", *HI)
    assert "['first', 'HI']" in done.stdout
    assert "second" in done.stderr


def test_a_file_in_a_package_may_import_relatively(shell):
    (package := shell.folder / "src" / "shop").mkdir(parents=True)
    (package / "__init__.py").touch()
    (shell.folder / "app.py").rename(package / "graphs.py")
    (package / "agent.py").write_text("from .graphs import graph")
    assert shell.json("run", "src/shop/agent.py:graph", "--thread", "t", *HI)["status"] == "done"


def test_an_entrypoint_shows_its_calls(shell):
    result = shell.json(*on("flow"), "--input", "20")
    assert result["values"] == 41
    assert [(t["name"], t["kind"]) for t in result["ran"]] == [("double", "call"), ("flow", "node")]


def test_the_option_beats_the_variable_which_beats_the_default(shell):
    shell.env["FORKPOINT_DB"] = "variable.db"
    shell(*on("graph", "a"), *HI)
    shell(*on("graph", "b"), *HI, "--db", "option.db")
    assert (shell.thread_ids(), shell.thread_ids("--db", "option.db")) == (["a"], ["b"])
    assert not (shell.folder / "forkpoint.db").exists()


def test_a_failure_points_into_the_users_code_and_can_be_continued(shell):
    err = shell(*on("failing"), *HI, code=1).stderr
    source = (shell.folder / "app.py").read_text().splitlines()
    number = next(n for n, line in enumerate(source, 1) if "raise ValueError" in line)
    assert "failed at fragile" in err
    assert "ValueError: hi" in err
    assert f"app.py:{number} in fragile" in err
    assert "engine" not in err
    (shell.folder / "fixed").touch()
    assert shell.json(*on("failing"))["values"]["log"] == ["first", "mended"]
    assert "Nothing was left to run" in shell(*on("failing")).stdout


def test_a_failure_in_a_subgraph_names_the_inner_node(shell):
    result = shell.json(*on("nested"), *HI, code=1)
    assert (result["node"], result["error"]["type"]) == ("inner/fragile", "ValueError")


def test_a_question_is_shown_and_answered_once(shell):
    shown = shell(*on("asking"), *HI).stdout
    (question,) = shell.json(*on("asking"))["questions"]
    assert "Ship it?" in shown
    assert question["id"] in shown
    assert """'"yes"'""" in shell.error(*on("asking"), "--answer", "yes")
    assert shell.json(*on("asking"), "--answer", "null")["values"]["log"] == ["first", None]
    assert "no open question" in shell.error(*on("asking"), "--answer", "null")
    by_id = (*on("asking"), "--question", question["id"], "--answer")
    assert shell.json(*by_id, "null")["ran"] == []
    assert "did not take the answer" in shell.error(*by_id, "true")


def test_one_of_several_questions_is_chosen_by_id(shell, engine):
    ids = {q["value"]: q["id"] for q in shell.json(*on("asking_two"), *HI)["questions"]}
    refusal = shell.error(*on("asking_two"), "--answer", "3")
    assert all(id in refusal for id in ids.values())
    assert "open ones" in shell.error(*on("asking_two"), "--answer", "3", "--question", "nope")
    how_many = (*on("asking_two"), "--question", ids["How many?"][:-1], "--answer")
    refusal = shell(*how_many, '"lots"', code=1).stderr
    assert ("does not fit" if engine == "forkpoint" else "ValidationError") in refusal
    assert [q["value"] for q in shell.json(*how_many, "3")["questions"]] == ["Ship it?"]
    assert shell.json(*on("asking_two"), "--answer", '"ok"')["values"]["log"] == ["ok", 3]


def test_a_breakpoint_pauses_until_the_thread_is_continued(shell):
    assert "paused before second" in shell(*on("stopping"), *HI).stdout
    assert shell.json(*on("stopping"))["status"] == "done"


def test_new_input_on_an_unfinished_thread_warns(shell):
    shell(*on("asking"), *HI)
    assert "was paused at ask" in shell(*on("asking"), *HI).stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
def test_ctrl_c_leaves_a_stuck_node_and_a_thread_that_continues(shell):
    with shell.start(*on("hanging"), *HI) as process:
        try:
            assert any("waiting" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            assert "was interrupted" in process.stderr.read()
            assert process.wait() == 130
        finally:
            process.kill()
    for command in (["threads"], ["log", "t"], ["show", "t"]):
        printed = shell(*command).stdout
        assert "Stopped by Ctrl-C" in printed
        assert "Error" not in printed
    (shell.folder / "fixed").touch()
    assert shell.json(*on("hanging"))["values"]["log"] == ["first", "slow"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(shell, encoding):
    (shell.folder / "in.json").write_bytes('{\r\n"text": "é"\r\n}\r\n'.encode(encoding))
    assert shell.json(*on("graph"), "--input", "@in.json")["values"]["text"] == "é"


def test_input_from_a_pipe(shell):
    assert "'PIPED'" in shell(*on("graph"), "--input", "@-", stdin='{"text": "piped"}').stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((*on("graph"), "--input", '{\n "a" 1}'), "line 2, column 6: Expecting ':'"),
        ((*on("graph"), "--input", "@gone.json"), "cannot read 'gone.json'"),
        ((*on("graph"), "--input", "null"), "--input is null"),
        ((*on("graph"), "--input", "[1]"), "type list"),
        ((*on("graph"), *HI, "--answer", "1"), "only one"),
        ((*on("graph"), *HI, "--db", "gone/x.db"), "does not exist"),
        ((*on("graph"), *HI, "--db", "app.py"), "not a database"),
        ((*on("graph", ""), *HI), "is empty"),
        (on("graph"), "give --input"),
        ((*on("grahp"), *HI), "Did you mean 'graph'"),
        ((*on("first"), *HI), "needs 'state'"),
        ((*on("malformed"), *HI), "nowhere"),
        (("run", "app", "--thread", "t", *HI), "module:name"),
        (("run", "apps:graph", "--thread", "t", *HI), "Did you mean 'app'"),
        (("run", "ap.py:graph", "--thread", "t", *HI), "Did you mean 'app.py'"),
        (("run", "broken:graph", "--thread", "t", *HI), "'not_installed' (at broken.py:2)"),
    ],
)
@pytest.mark.own_engine("LangGraph takes a wrong input for a failure of its first task")
def test_a_mistake_is_one_line(shell, arguments, cause):
    (shell.folder / "broken.py").write_text("\nimport not_installed\n")
    assert cause in shell.error(*arguments)


def test_stored_text_is_shown_and_not_obeyed(shell):
    nasty = "[bold]x[/nope] :smile: \x1b[2J\x9b\u202e"
    given = ("--input", json.dumps({"text": nasty}))
    failed = shell(*on("failing", "\x1b]0;t\x07"), *given, code=1)
    done, listed = shell(*on("graph"), *given), shell("threads")
    for shown in (failed.stderr, done.stdout, listed.stdout, shell("threads", "--json").stdout):
        assert "[bold]x[/nope] :smile:" in shown
        assert not set(shown) & set("\x1b\x07\x9b\u202e")
    assert shell.json(*on("graph"))["values"]["text"] == nasty
