"""Runs the command as a user does, in a folder of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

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
    def __init__(self, folder: Path):
        self.folder = folder
        self.env = {k: v for k, v in os.environ.items() if k not in ("FORKPOINT_DB", "FORCE_COLOR")}
        self.env.update(COLUMNS="80", PYTHONIOENCODING="utf-8")
        (folder / "app.py").write_text(APP)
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

    def __call__(self, *arguments, code=0, stdin=""):
        with self.start(*arguments) as process:
            out, err = process.communicate(stdin)
        assert process.returncode == code, out + err
        assert "Traceback" not in err
        return subprocess.CompletedProcess(arguments, code, out, err)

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
