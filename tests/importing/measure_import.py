"""Peak memory, time and size of `forkpoint import` on SQLite sources of about 1 GB.

Run it as: python tests/importing/measure_import.py FOLDER
"""

import os
import random
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

SIZE = 10**9
WORDS = ["".join(random.choices("abcdefghijklmnop", k=6)) for _ in range(5000)]


def chat(path, turns):
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import START, MessagesState, StateGraph

    def said(role):
        return {"messages": [(role, " ".join(random.choices(WORDS, k=280)))]}

    builder = StateGraph(MessagesState).add_node("reply", lambda state: said("ai"))
    with SqliteSaver.from_conn_string(str(path)) as saver:
        graph = builder.add_edge(START, "reply").compile(saver)
        for _ in range(turns):
            graph.invoke(said("user"), {"configurable": {"thread_id": "0"}})


def one_long_chat(path):
    chat(path, 390)


def many_short_chats(path):
    chat(path, 10)
    with closing(sqlite3.connect(path)) as connection, connection:
        for number in range(1, SIZE // path.stat().st_size):
            for table in ("checkpoints", "writes"):
                names = [row[1] for row in connection.execute(f"PRAGMA table_info({table})")]
                copied = f"SELECT ?, {', '.join(names[1:])} FROM {table} WHERE thread_id = '0'"
                connection.execute(f"INSERT INTO {table} {copied}", (str(number),))


def one_thread_of_random_bytes(path):
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import START, StateGraph

    builder = StateGraph(bytes).add_node("draw", lambda state: os.urandom(250_000))
    with SqliteSaver.from_conn_string(str(path)) as saver:
        graph = builder.add_edge(START, "draw").compile(saver)
        for _ in range(SIZE // 750_000):
            graph.invoke(b"go", {"configurable": {"thread_id": "0"}})


def measure(name, folder):
    source, target = folder / f"{name}.db", folder / f"{name}.imported.db"
    # In a process of its own, since a child's peak memory starts at its parent's.
    subprocess.run([sys.executable, __file__, source, name], check=True)
    started = time.monotonic()
    command = [sys.executable, "-m", "forkpoint", "import", source, "--db", target]
    _, _, usage = os.wait4(subprocess.Popen(command).pid, 0)
    print(
        f"{name}: file {source.stat().st_size / 1e6:.0f} MB to "
        f"{target.stat().st_size / 1e6:.1f} MB, peak {usage.ru_maxrss * 1024 / 1e6:.0f} MB, "
        f"{time.monotonic() - started:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} s of CPU)",
        flush=True,
    )
    source.unlink()
    target.unlink()


SOURCES = {f.__name__: f for f in (one_long_chat, many_short_chats, one_thread_of_random_bytes)}

if __name__ == "__main__" and sys.argv[2:]:
    SOURCES[sys.argv[2]](Path(sys.argv[1]))
elif __name__ == "__main__":
    for each in SOURCES:
        measure(each, Path(sys.argv[1]))
