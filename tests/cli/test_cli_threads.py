import json
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.cli.main_command import app
from forkpoint.demo import agent
from support.shell import Shell


def config(thread_id):
    return {"configurable": {"thread_id": thread_id}}


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture
def filled(shell):
    with SqliteSaver.from_conn_string(shell.folder / "forkpoint.db") as saver:
        graph = agent.builder.compile(checkpointer=saver)
        graph.invoke({"email_id": "msg-2"}, config("order-1"))
        graph.invoke({"email_id": "msg-2"}, config("order-2"))
        with pytest.raises(ValueError, match="adds up"):
            graph.invoke({"email_id": "msg-1"}, config("refund-1"))
    return shell


def checkpoints(shell, thread_id):
    with SqliteSaver.from_conn_string(shell.folder / "forkpoint.db") as saver:
        graph = agent.builder.compile(checkpointer=saver)
        return len(list(graph.get_state_history(config(thread_id))))


def test_threads_lists_and_filters_without_changing_the_file(filled):
    before = (filled.folder / "forkpoint.db").read_bytes()
    row = filled("threads", "--status", "failed").stdout.splitlines()[1].split()
    assert row[:3] == ["refund-1", "failed", "match_order"]
    assert "ValueError:" in row
    assert "error" in row
    (failed,) = json.loads(filled("threads", "--reason", "error", "--json").stdout)
    assert (failed["thread_id"], failed["reason"]) == ("refund-1", "error")
    assert filled.thread_ids("--reason", "cancelled") == []
    assert filled.thread_ids() == ["refund-1", "order-2", "order-1"]
    assert filled.thread_ids("--prefix", "order", "--limit", "1") == ["order-2"]
    assert "--limit 0" in filled("threads", "--limit", "2").stderr
    assert "No threads match" in filled("threads", "--older-than", "30d").stdout
    assert (filled.folder / "forkpoint.db").read_bytes() == before


@pytest.mark.parametrize("command", [["threads"], ["prune", "--all"], ["delete", "t", "--yes"]])
def test_a_missing_database_is_not_created(shell, command):
    assert "There is no database at forkpoint.db" in shell.error(*command)
    assert not list(shell.folder.glob("forkpoint*"))


def test_prune_removes_what_its_dry_run_reports(filled):
    before = checkpoints(filled, "order-1")
    planned = filled.json("prune", "order-1", "--keep", "3", "--dry-run")
    assert (planned["checkpoints"], checkpoints(filled, "order-1")) == (before - 3, before)
    assert filled.json("prune", "order-1", "--keep", "3") == {**planned, "dry_run": False}
    assert (checkpoints(filled, "order-1"), checkpoints(filled, "order-2")) == (3, before)
    assert "nothing to remove" in filled("prune", "--all", "--older-than", "30d").stdout
    assert "from 3 threads" in filled("prune", "--all").stdout
    assert checkpoints(filled, "order-2") == 1


def test_delete_asks_first(filled):
    for reply in ("", "n\n"):
        assert "Nothing was deleted" in filled("delete", "order-1", stdin=reply, code=1).stderr
    filled("delete", "order-1", stdin="y\n")
    assert filled.json("delete", "order-2", "--yes") == {"deleted": ["order-2"]}
    assert filled.thread_ids() == ["refund-1"]


def test_one_missing_thread_stops_the_whole_delete(filled):
    assert "Did you mean 'refund-1'" in filled.error("delete", "order-1", "refnud-1", "--yes")
    assert len(filled.thread_ids()) == 3


@pytest.mark.parametrize(
    ("arguments", "cause", "code"),
    [
        (["threads", "--status", "faild"], "Did you mean 'failed'", 1),
        (["threads", "--older-than", "30"], "such as", 1),
        (["threads", "--limit", "-1"], "--limit", 2),
        (["prune"], "--all", 1),
        (["prune", "order"], "Did you mean 'order-", 1),
        (["prune", "--all", "--keep", "0"], "--keep", 2),
        (["run", "app:graph"], "--thread", 2),
        (["thread"], "No such command", 2),
    ],
)
def test_a_mistake_is_one_line(filled, arguments, cause, code):
    assert cause in filled.error(*arguments, code=code)


def test_a_url_in_the_wrong_place_keeps_its_password(shell):
    assert "s3cret" not in shell.error("threads", "postgresql://app:s3cret@localhost/x", code=2)


def test_commands_on_postgres(shell, postgres_url):
    url = urlsplit(postgres_url)
    password = url.password or "s3cret"
    login = f"{url.username}:{password}@{url.hostname}:{url.port}"
    db = ("--db", url._replace(netloc=login).geturl())
    run = ("run", "app:asking", "--thread", "t", *db)
    results = [
        shell("threads", *db),
        shell(*run, "--input", "{}"),
        shell(*run, "--answer", '"yes"'),
        shell(
            "fork",
            "t@ask",
            "--set",
            'text="b"',
            "--recorded",
            "--answers",
            "always",
            "--app",
            "app:asking",
            *db,
        ),
        shell("log", "t", *db),
        shell("diff", "t", "t@fork-1", *db),
        shell("prune", "--all", *db),
        shell("delete", "tt", *db, code=1),
        shell("delete", "t", *db, stdin="y\n"),
    ]
    expected = ["No threads", "Ship it?", "'yes'", "1 answer reused", "fork-1", "+ text"]
    expected += ["Removed", "Did you mean 't'", "Deleted"]
    for result, words in zip(results, expected, strict=True):
        assert words in result.stdout + result.stderr
        assert password not in result.stdout + result.stderr
    assert shell.thread_ids(*db) == []


@pytest.mark.parametrize("command", [command.name for command in app.registered_commands])
def test_help_has_the_shared_options_and_an_example(shell, command):
    shown = shell(command, "--help").stdout
    assert "--db" in shown or command == "check"  # It reads source files.
    assert "--json" in shown or command in ("ui", "worker")  # Servers have no one result.
    assert f"forkpoint {command}" in shown.partition("Examples:")[2]


def test_version(shell):
    assert shell("--version").stdout.startswith("forkpoint ")


def test_start_up_loads_no_engine_and_no_extra():
    code = "import sys, forkpoint.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"forkpoint.engine", "rich", "psycopg", "langchain_core"} & set(loaded)


def test_threads_filters_by_time_metadata_and_error(filled):
    with SqliteSaver.from_conn_string(filled.folder / "forkpoint.db") as saver:
        tagged = {**config("order-3"), "metadata": {"user": "a=b", "tier": 2}}
        agent.builder.compile(checkpointer=saver).invoke({"email_id": "msg-2"}, tagged)

    def found(*options):
        return [
            row["thread_id"] for row in json.loads(filled("threads", "--json", *options).stdout)
        ]

    assert found("--where", "user=a=b", "--where", "tier=2", "--since", "36h") == ["order-3"]
    assert found("--search", "ADDS UP", "--since", "2020-01-31") == ["refund-1"]
    assert found("--since", "2999-01-01T14:30Z") == found("--where", "tier=3") == []
    assert found("--since", "9:30", "--search", "no such text") == []
    assert "such as 36h or 7d" in filled("threads", "--since", "lately", code=1).stderr
    assert "--where user=u7" in filled("threads", "--where", "user", code=1).stderr
    assert "twice" in filled("threads", "--where", "a=1", "--where", "a=2", code=1).stderr


def test_delete_takes_a_branch_but_not_the_head(filled):
    for name in ("a", "b"):
        filled("fork", "order-1", "--name", name, "--no-run")
    assert "is checked out" in filled("delete", "order-1@a", "order-1@main", "--yes", code=1).stderr
    assert "are: a, b" in filled("delete", "order-1@2", "--yes", code=1).stderr
    assert "Nothing was deleted" in filled("delete", "order-1@a", code=1, stdin="n\n").stderr
    assert "branch 'order-1@a' and 1 checkpoint." in filled("delete", "order-1@a", "--yes").stdout
    assert "branches are: main, b." in filled("show", "order-1@a", code=1).stderr
