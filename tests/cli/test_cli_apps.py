"""An app that is a factory, or a graph of a langgraph.json."""

import json
import shutil
import signal
import subprocess
import sys
from urllib.request import Request, urlopen

import pytest

from support import factory_app
from support.shell import Shell

MANAGERS = ["managed", "session", "bridged", "returns_session", "awaits_session", "awaits_managed"]
GREETER = """
import os

from factories import graph_of
from helpers import SUFFIX

GREETING = os.environ.get("GREETING", "unset")
graph = graph_of(lambda state: {"reply": GREETING + SUFFIX})


async def make():
    return graph_of(lambda state: {"reply": os.environ["GREETING"].upper()})
"""


@pytest.fixture
def shell(tmp_path):
    shutil.copy(factory_app.__file__, tmp_path / "factories.py")
    return Shell(tmp_path)


def run(target, text="hi"):
    return "run", target, "--thread", "t", "--input", json.dumps({"text": text})


def events(shell):
    file = shell.folder / "events.txt"
    noted = file.read_text().splitlines()
    file.unlink()
    return noted


def project(shell, env_file="GREETING=héllo\n", **settings):
    """Write a project in the src layout, in a folder below the current one. Return its file."""
    folder = shell.folder / "my project"
    files = {
        "src/greeter/__init__.py": "",
        "src/greeter/graph.py": GREETER,
        "libs/helpers.py": "SUFFIX = '!'",
        ".env": env_file,
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    shutil.copy(factory_app.__file__, folder / "factories.py")
    usual = {
        "dependencies": [".", "./libs", "langchain_openai>=1"],
        "graphs": {"agent": "./src/greeter/graph.py:graph"},
        "env": ".env",
    }
    (folder / "langgraph.json").write_text(json.dumps(usual | settings, indent=2))
    return "my project/langgraph.json"


TWO_GRAPHS = {
    "agent": "./src/greeter/graph.py:graph",
    "Loud one": {"path": "greeter.graph:make", "description": "It shouts."},
}


@pytest.mark.parametrize("name", ["plain", "awaited", "with_defaults", "partial", *MANAGERS])
def test_a_factory_runs_and_replays(shell, name):
    app, around = f"factories:{name}", name in MANAGERS
    assert shell.json(*run(app))["values"]["reply"] == "HI"
    assert events(shell) == (["open", "node", "close"] if around else ["node"])
    shell("replay", "t@answer", "--times", 2, "--app", app)
    assert events(shell) == (["open", "node", "node", "close"] if around else ["node", "node"])


@pytest.mark.parametrize("name", ["managed", "session"])
def test_a_context_manager_is_closed_after_a_failure_or_a_refusal(shell, name):
    app = f"factories.py:{name}"
    shell(*run(app, "fail"), code=1)
    assert events(shell) == ["open", "node", "close"]
    assert "nowhere" in shell.error("replay", "t@nowhere", "--app", app)
    assert events(shell) == ["open", "close"]
    forked = shell.json("fork", "t", "--set", 'text="ok"', "--app", app)
    assert forked["values"]["reply"] == "OK"
    (shell.folder / "fixed").touch()
    assert shell.json("resume", "t", "--app", app)["values"]["reply"] == "FAIL"
    assert events(shell) == ["open", "node", "close"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["managed", "session", "slow_to_open"])
def test_ctrl_c_closes_a_context_manager(shell, name):
    with shell.start(*run(f"factories:{name}", "hang")) as process:
        try:
            assert any("waiting" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            printed = process.stderr.read()
            assert process.wait() == 130
        finally:
            process.kill()
    assert "was interrupted" in printed
    assert "Traceback" not in printed
    assert events(shell)[-1] == "close"


@pytest.mark.parametrize("name", ["configured", "keyword_config"])
def test_a_factory_gets_the_config_of_the_run(shell, name):
    app, calm, curt = (
        f"factories:{name}",
        *(json.dumps({"configurable": {"tone": tone}}) for tone in ("calm", "curt")),
    )
    assert shell.json(*run(app), "--config", calm)["values"]["reply"] == "calm"
    replay = ("replay", "t@answer", "--app", app)
    assert shell.json(*replay)["values"]["reply"] == "calm"
    assert shell.json(*replay, "--config", curt)["values"]["reply"] == "curt"
    assert events(shell) == ["t calm", "t calm", "t curt"]
    assert "no thread 'u'" in shell.error("replay", "u", "--app", app)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("needs_more", "needs 'model', 'tools', but"),
        ("raises", "factories:raises raised KeyError: 'API_KEY' (at factories.py:"),
        ("raises_in_group", "raised KeyError: 'API_KEY' (at factories.py:"),
        ("exits", "SystemExit: no key"),
        ("yields_nothing", "gave None. A factory returns"),
        ("undecorated", "@contextlib.asynccontextmanager"),
        ("State", "or a function that returns one"),
    ],
)
def test_a_factory_that_gives_no_graph(shell, name, cause):
    assert cause in shell.error(*run(f"factories:{name}"))
    assert not (shell.folder / "forkpoint.db").exists()


def test_a_failure_to_close_does_not_hide_the_result(shell):
    done = shell(*run("factories:fails_to_close"))
    assert "'HI'" in done.stdout
    assert "raised OSError: already gone" in done.stderr


def test_the_graphs_of_a_langgraph_json(shell):
    assert shell.json(*run(project(shell)))["values"]["reply"] == "héllo!"
    file = project(shell, graphs=TWO_GRAPHS)
    assert f"several graphs: agent, Loud one. Name one, as in {file}:agent" in shell.error(
        *run(file)
    )
    assert "Its graphs are: agent, Loud one." in shell.error(*run(f"{file}:agnet"))
    replayed = shell.json("replay", "t@answer", "--app", f"{shell.folder / file}:Loud one")
    assert replayed["values"]["reply"] == "HÉLLO"


@pytest.mark.parametrize(
    ("settings", "reply"),
    [
        ({"env": {"GREETING": "hey"}}, "hey!"),
        ({"env": {"GREETING": 7, "OTHER": None}}, "7!"),
        ({"env": None}, "unset!"),
        ({"env": ["GREETING"]}, "unset!"),
        ({"env_file": "\ufeffGREETING=hey\r\n"}, "hey!"),
        ({"env_file": '# Keys\nA=he\nBARE\nexport GREETING = "${A}y" # ours'}, "hey!"),
        ({"graphs": {"agent": ".\\src\\greeter\\graph.py:graph"}, "env": ".\\.env"}, "héllo!"),
    ],
)
def test_a_langgraph_json_as_people_write_it(shell, settings, reply):
    assert shell.json(*run(project(shell, **settings)))["values"]["reply"] == reply


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_langgraph_json_as_windows_saves_it(shell, encoding):
    file = shell.folder / project(shell)
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert shell.json(*run(file))["values"]["reply"] == "héllo!"


@pytest.mark.filterwarnings("always")
def test_a_replaced_variable_and_a_missing_env_file_are_reported(shell):
    shell.env["GREETING"] = "mine"
    done = shell(*run(project(shell)))
    assert "'héllo!'" in done.stdout
    assert "replaces your value of GREETING" in done.stderr
    done = shell(*run(project(shell, env=".env.local")))
    assert "'mine!'" in done.stdout
    assert ".env.local, which does not exist" in done.stderr


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"graphs": {}}, "names no graphs"),
        ({"graphs": ["graph.py:graph"]}, "names no graphs"),
        ({"graphs": {"agent": "./graph.py"}}, "Give its file and its variable"),
        ({"graphs": {"agent": "./app.py:graph"}}, "relative to the folder of langgraph.json"),
        ({"graphs": {"agent": "./src/agent.ts:graph"}}, "no Python file"),
        ({"graphs": {"agent": "greeter.graph:grpah"}}, "Did you mean 'graph'"),
        ({"dependencies": "."}, "must be a list"),
        ({"env": [".env"]}, "must be a path"),
        ({"env": "src"}, "Cannot read the env file"),
        ({"env": {"ODD": "\ud800"}}, "ODD has a character"),
        ({"env": {"A=B": "c"}}, "cannot be set, 'A=B'"),
        ({"env_file": "GREETING=hey".encode("utf-16")}, "Save it as UTF-8"),
    ],
)
def test_a_langgraph_json_with_a_mistake(shell, settings, cause):
    assert cause in shell.error(*run(project(shell, **settings)))


def test_a_langgraph_json_that_cannot_be_read(shell):
    assert "The current folder is" in shell.error(*run("langgraph.json:agent"))
    (shell.folder / "langgraph.json").write_text('{\n  // Ours\n  "graphs": {}\n}')
    assert "line 2, column 3" in shell.error(*run("langgraph.json"))


def test_a_module_that_is_called_json(shell):
    (shell.folder / "parsers").mkdir()
    (shell.folder / "parsers/__init__.py").touch()
    (shell.folder / "parsers/json.py").write_text("from factories import plain")
    assert shell.json(*run("parsers.json:plain"))["values"]["reply"] == "HI"


def made_test_passes(shell, app):
    shell("make-test", "t@answer", "--app", app, "-o", "tests/test_made.py")

    def passes():
        done = subprocess.run(
            [sys.executable, "-B", "-P", "-m", "pytest", shell.folder / "tests"],
            cwd=shell.folder / "tests",
            env={**shell.env, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0 or "not yet" in done.stdout, done.stdout
        return done.returncode == 0

    return passes


@pytest.mark.slow
@pytest.mark.parametrize("app", ["factories:session", "factories.py:managed"])
def test_a_made_test_opens_the_factory(shell, app):
    shell(*run(app, "fail"), code=1)
    passes = made_test_passes(shell, app)
    assert not passes()
    (shell.folder / "tests/fixed").touch()
    assert passes()
    noted = (shell.folder / "tests/events.txt").read_text().split()
    assert noted == ["open", "node", "close"] * 2


@pytest.mark.slow
def test_a_made_test_gives_the_factory_the_stored_config(shell):
    shell(*run("factories:configured"), "--config", '{"configurable": {"tone": "calm"}}')
    assert made_test_passes(shell, "factories:configured")()


@pytest.mark.slow
def test_a_made_test_reads_the_langgraph_json(shell):
    app = f"{project(shell, graphs=TWO_GRAPHS)}:Loud one"
    shell(*run(app))
    assert made_test_passes(shell, app)()


@pytest.mark.slow
def test_the_web_page_keeps_the_app_open_until_it_stops(shell):
    shell(*run("factories:plain"))
    with shell.start("ui", "--app", "factories:session", "--port", 0) as process:
        try:
            link = next(line.strip() for line in process.stdout if line.startswith("http"))
            for name in ("one", "two"):
                body = json.dumps({"place": "t@answer", "name": name}).encode()
                request = Request(f"{link}api/replay", body, {"Content-Type": "application/json"})
                urlopen(request).close()
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    assert events(shell) == ["node", "open", "node", "node", "close"]


@pytest.mark.slow
def test_a_worker_serves_factories_and_every_graph_of_a_langgraph_json(shell, postgres_url):
    shell.env["FORKPOINT_DB"] = postgres_url
    with shell.start("worker", "factories:session", project(shell, graphs=TWO_GRAPHS)) as process:
        try:
            assert any("worker_started" in line for line in process.stderr)
            for graph, reply in {"session": "HI", "agent": "héllo!", "Loud one": "HÉLLO"}.items():
                done = shell("submit", graph, "--thread", graph, *run("")[-2:], "--wait")
                assert repr(reply) in done.stdout
            process.terminate()
            assert process.wait() == 0
        finally:
            process.kill()
    assert events(shell) == ["open", "node", "close"]
