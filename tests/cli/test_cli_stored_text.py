"""Whatever a database or an imported file holds is shown, and never obeyed."""

import re

import pytest

from support.shell import Shell

MARKUP = "[red]x[/nope]"
ESCAPES = "\x1b]0;t\x07\x1b[2J\x9b\r\u202e"
NASTY = MARKUP + ESCAPES
THREAD = f"a@{NASTY}:smile:"

ODD_APP = f"""
from typing import TypedDict

from langchain_core.messages import AIMessage, ChatMessage

from forkpoint.func import task
from forkpoint.graph import START, StateGraph
from forkpoint.types import interrupt

NASTY = {NASTY!r}
State = TypedDict("State", {{NASTY: object, "chat": list}}, total=False)


def call():
    return NASTY


call.__name__ = NASTY
call = task(call)


def write(state):
    calls = [{{"name": NASTY, "args": {{NASTY: NASTY}}, "id": NASTY}}]
    chat = [AIMessage(NASTY, name=NASTY, tool_calls=calls), ChatMessage(NASTY, role=NASTY)]
    return {{NASTY: {{NASTY: {{call().result()}}}}, "chat": chat}}


def fail(state):
    answer = interrupt(NASTY)
    code = compile("raise Odd(answer) from Odd(answer)", NASTY, "exec")
    exec(code, {{"Odd": type(NASTY, (Exception,), {{}}), "answer": answer}})


def bad(state):
    return NASTY in state


inner = StateGraph(State).add_node(NASTY + "w", write).add_edge(START, NASTY + "w").compile()
graph = StateGraph(State).add_node(NASTY + "s", inner).add_node(NASTY + "f", fail)
graph.add_edge(START, NASTY + "s").add_edge(NASTY + "s", NASTY + "f")
"""


@pytest.mark.parametrize("in_colour", [False, True])
@pytest.mark.slow
def test_no_command_obeys_stored_text(tmp_path, in_colour):
    shell = Shell(tmp_path)
    (tmp_path / "odd.py").write_text(ODD_APP)
    shell.env.update(FORKPOINT_APP="odd:graph", COLUMNS="400", TERM="dumb")
    if in_colour:
        shell.env.update(FORCE_COLOR="1", TERM="xterm")

    def check(*arguments, code=0):
        done = shell(*arguments, code=code)
        # All that forkpoint itself sends: colours, and a spinner's cursor moves.
        shown = re.sub(r"\r?\x1b\[([\d;]*m|\?25[hl]|2K|1A)", "", done.stdout + done.stderr)
        assert not set(shown) & set("\x1b\x07\x9b\r\u202e"), arguments
        assert MARKUP in shown, arguments

    check("run", "odd:graph", "--thread", THREAD, "--input", "{}")
    check("resume", THREAD, "--answer", f'"{MARKUP}\\u001b[2J\\u009b"', code=1)
    check("replay", f"{THREAD}@0", "--name", "again", "--recorded", code=1)
    check("replay", f"{THREAD}@0", "--times", "2")
    check("fork", THREAD, "--name", "edit", "--set", "chat=[]", "--no-run")
    shell("export", THREAD, "-o", "odd.fp")
    shell.env["FORKPOINT_DB"] = "imported.db"
    assert "\x1b]" not in shell("import", "odd.fp").stdout
    for command in (
        ["threads"],
        ["log", THREAD],
        ["show", THREAD],
        ["show", THREAD, "--full"],
        ["show", f"{THREAD}@{NASTY}w"],
        ["show", THREAD, "chat[0]"],
        ["diff", f"{THREAD}@0", THREAD],
        ["diff", f"{THREAD}@again", f"{THREAD}@edit"],
        ["blame", THREAD],
        ["blame", THREAD, NASTY],
        ["bisect", THREAD, "--bad", "odd:bad"],
        ["checkout", f"{THREAD}@edit"],
    ):
        check(*command)
        check(*command, "--json")
    check("make-test", THREAD, "-o", "test_odd.py")
    compile((tmp_path / "test_odd.py").read_text(), "test_odd.py", "exec")
    check("show", THREAD, "missing", code=1)
    check("show", THREAD[:-1], code=1)


@pytest.mark.parametrize(
    "thread", ["password='; echo no; '", "x password=", "a://b:'; echo@no", "$(echo no)"]
)
def test_an_offered_command_keeps_a_thread_id_as_one_argument(tmp_path, thread):
    shell = Shell(tmp_path)
    failed = shell("run", "app:failing", "--thread", thread, "--input", '{"text": "a"}', code=1)
    show, resume = shell.offered(failed)
    assert (len(show), len(resume), resume[2:]) == (2, 4, ["--app", "app:failing"])
