"""A graph that puts a marker in each place that holds user data, and ways to look for it."""

import base64
import random
import sqlite3
import subprocess
from contextlib import closing, suppress
from pathlib import Path
from typing import TypedDict

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.tools import tool

from forkpoint.cache.postgres import PostgresCache
from forkpoint.cache.sqlite import SqliteCache
from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.graph import START, StateGraph
from forkpoint.storage.backends.open_store import open_store
from forkpoint.types import Command, interrupt
from support import servers

OLD, NEW, OTHER = (base64.b64encode(random.Random(n).randbytes(32)).decode() for n in range(3))
PLACES = {"input", "prompt", "reply", "argument", "result", "question", "answer", "error", "label"}


def marker(place):
    return f"marked-{place}"


class State(TypedDict, total=False):
    text: str
    answer: str


@tool
def charge(card: str) -> str:
    """Charge a card."""
    return marker("result")


def call(state):
    FakeListChatModel(responses=[marker("reply")]).invoke(marker("prompt"))
    charge.invoke({"card": marker("argument")})


def ask(state):
    return {"answer": interrupt(marker("question"))}


def fail(state):
    if state["text"] != "fine":
        raise ValueError(marker("error"))


def builder():
    made = StateGraph(State).add_sequence([call, ask, fail])
    return made.add_edge(START, "call")


def plant(saver, thread_id="t"):
    graph = builder().compile(checkpointer=saver)
    config = {"configurable": {"thread_id": thread_id}, "metadata": {"user": marker("label")}}
    graph.invoke({"text": marker("input")}, config)
    with pytest.raises(ValueError, match=marker("error")):
        graph.invoke(Command(resume=marker("answer")), config)
    return graph


def opened(location, key):
    return BaseCheckpointSaver(open_store(location), encryption_key=key)


def opened_cache(location, key=None):
    return (PostgresCache if "://" in location else SqliteCache)(location, encryption_key=key)


def dump(location):
    """Every byte of a SQLite database's files, or what pg_dump writes."""
    if "://" in location:
        command = [servers.find_program("pg_dump"), "--data-only", location]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
        return b"\n".join(line for line in lines if b"restrict " not in line)
    found = b""
    for path in Path(location).parent.glob(f"{Path(location).name}*"):
        # Another process reads it: closing a file here would drop SQLite's locks on it.
        found += subprocess.run(["cat", path], capture_output=True, check=True).stdout
    return found


def readable(location, places=PLACES):
    data = dump(location)
    texts = {place: marker(place).encode() for place in places}
    return {place for place, text in texts.items() if text in data or text.hex().encode() in data}


def sql(location, statement, *values):
    """Values stand for ? in the statement."""
    if "://" in location:
        return servers.sql(
            location, statement.replace("?", "%s") if values else statement, values or None
        )
    with closing(sqlite3.connect(location)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def rows(location):
    """All that a write could change."""
    found = []
    for table in ("format", "threads", "records", "keys"):
        with suppress(sqlite3.OperationalError):
            found.append(set(sql(location, f"SELECT * FROM forkpoint_{table}")))
    return found
