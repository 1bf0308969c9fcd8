"""Runs the command as a user does, in a folder of its own."""

import importlib
import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from forkpoint.cli.main_command import execute
from support.engines import OURS

APP = """
import asyncio
import operator
import os
import sys
import threading
from typing import Annotated, TypedDict

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.func import entrypoint, task
from forkpoint.graph import START, StateGraph
from forkpoint.types import interrupt

from sibling import shout


class State(TypedDict, total=False):
    text: str
    log: Annotated[list, operator.add]


def chain(*nodes):
    made, previous = StateGraph(State), START
    for node in nodes:
        made.add_node(node).add_edge(previous, node.__name__)
        previous = node.__name__
    return made


def first(state):
    print("a node prints")
    return {"log": ["first"]}


async def second(state):
    await asyncio.sleep(0)
    return {"log": [shout(state["text"])]}


def fragile(state):
    if not os.path.exists("fixed"):
        raise ValueError(state["text"])
    return {"log": ["mended"]}


def slow(state):
    if not os.path.exists("fixed"):
        print("waiting", file=sys.stderr, flush=True)
        threading.Event().wait()
    return {"log": ["slow"]}


def ask(state):
    return {"log": [interrupt("Ship it?")]}


def ask_too(state):
    return {"log": [interrupt("How many?", response_schema=int)]}


@task
def double(number):
    return number * 2


@entrypoint()
def flow(number):
    return double(number).result() + 1


builder = chain(first, second)
graph = builder.compile(checkpointer=MemorySaver())
failing = chain(first, fragile)
nested = StateGraph(State).add_node("inner", failing.compile()).add_edge(START, "inner")
hanging = chain(first, slow)
asking = chain(first, ask)
asking_two = chain(ask).add_node(ask_too).add_edge(START, "ask_too")
stopping = builder.compile(interrupt_before=["second"])
malformed = chain(first).add_edge("first", "nowhere")


class Graphs:
    main = graph
"""


class Shell:
    """Calling it runs a command in this process, which is much faster than `start`."""

    def __init__(self, folder: Path, engine=OURS):
        self.folder = folder
        unwanted = ("FORKPOINT_DB", "FORKPOINT_APP", "FORKPOINT_KEY", "FORCE_COLOR", "NO_COLOR")
        self.env = {k: v for k, v in os.environ.items() if k not in unwanted}
        shop = Path(__file__).with_name("shop.py").read_text()
        (folder / "shop.py").write_text(engine.source(shop))
        self.env.update(COLUMNS="80", PYTHONIOENCODING="utf-8")
        (folder / "app.py").write_text(engine.source(APP))
        (folder / "sibling.py").write_text("def shout(text):\n    return text.upper()\n")

    def start(self, *arguments):
        # -P leaves the current folder off sys.path, as the installed command does.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "forkpoint", *map(str, arguments)],
            cwd=self.folder,
            env=self.env,
            encoding="utf-8",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def __call__(self, *arguments, code=0, stdin="", is_terminal=False):
        typed = io.TextIOWrapper(io.BytesIO(stdin.encode()))
        typed.isatty = lambda: is_terminal
        encoding = self.env["PYTHONIOENCODING"]
        streams = [io.TextIOWrapper(io.BytesIO(), encoding, "backslashreplace") for _ in "oe"]
        with ExitStack() as stack:
            for context in (
                chdir(self.folder),
                patch.dict(os.environ, self.env, clear=True),
                patch.multiple(
                    sys,
                    argv=[""],
                    path=sys.path.copy(),
                    stdin=typed,
                    dont_write_bytecode=True,
                ),
                redirect_stdout(streams[0]),
                redirect_stderr(streams[1]),
            ):
                stack.enter_context(context)
            if threading.current_thread() is threading.main_thread():  # pdb sets a handler.
                stack.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
            stack.callback(self._forget_modules, set(sys.modules))
            importlib.invalidate_caches()
            returned = execute([*map(str, arguments)])
        out, err = (stream.detach().getvalue().decode(encoding) for stream in streams)
        assert returned == code, out + err
        assert "Traceback" not in err
        return subprocess.CompletedProcess(arguments, code, out, err)

    def _forget_modules(self, before):
        """The next command must import the app afresh, as a new process would."""
        for name in sys.modules.keys() - before:
            if str(vars(sys.modules[name]).get("__file__")).startswith(str(self.folder.resolve())):
                del sys.modules[name]

    def offered(self, done):
        """The arguments of each command that a command's output offers."""
        shown = (done.stdout + done.stderr).replace("\\\n", "")
        return [shlex.split(line) for line in re.findall(r"(?m)^  forkpoint (?!demo:)(.*)", shown)]

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code).stdout)

    def error(self, *arguments, code=1):
        """The single line that a refused command prints."""
        done = self(*arguments, code=code)
        assert done.stdout == ""
        (line,) = done.stderr.splitlines()
        return line

    def thread_ids(self, *arguments):
        return [thread["thread_id"] for thread in self.json("threads", *arguments)]
