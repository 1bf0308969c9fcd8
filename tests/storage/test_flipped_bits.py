"""A flipped bit in a SQLite file is harmless or an error of ours. FLIPS sets how many."""

import os
import sqlite3
from contextlib import closing, suppress
from random import Random

import pytest

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.errors import DamagedRecordError, StorageError
from forkpoint.graph import START, StateGraph
from forkpoint.storage.backends.sqlite.connections import PAGE_SIZE

pytestmark = pytest.mark.slow

FLIPS = int(os.environ.get("FLIPS", "600"))
THREADS = ["ann", "bob"]
BUILDER = StateGraph(dict).add_node("n", lambda state: {"n": state["n"] * 2}).add_edge(START, "n")


def config(name):
    return {"configurable": {"thread_id": name}}


@pytest.fixture
def path(tmp_path):
    with SqliteSaver.from_conn_string(tmp_path / "db") as saver:
        for name in THREADS:
            BUILDER.compile(checkpointer=saver).invoke({"n": name}, config(name))
    return tmp_path / "db"


def index_start(path, table):
    with closing(sqlite3.connect(path)) as connection:
        find = "SELECT rootpage FROM sqlite_master WHERE name = ?"
        [(page,)] = connection.execute(find, [f"sqlite_autoindex_{table}_1"])
    return (page - 1) * PAGE_SIZE


@pytest.mark.parametrize("bit", range(8))
def test_a_flipped_position_in_the_index_does_not_shorten_a_history(path, bit):
    data, start = bytearray(path.read_bytes()), index_start(path, "forkpoint_records")
    second = start + int.from_bytes(data[start + 10 : start + 12])
    data[second + data[second] - 1] ^= 1 << bit  # A cell has its size, then ends in pos and rowid.
    path.write_bytes(data)
    with SqliteSaver.from_conn_string(path) as saver, pytest.raises(DamagedRecordError):
        list(BUILDER.compile(checkpointer=saver).get_state_history(config("ann")))


def test_no_flip_gives_a_wrong_state_or_a_raw_error(path):
    sound, wrong = path.read_bytes(), []
    # The zeros in the middle of a page are unused, and those in its header are not.
    used = [at for at in range(len(sound)) if any(sound[at : at + 4]) or at % PAGE_SIZE < 12]
    # A bad pointer to an index's cell can hide that entry, which only a scan of the table shows.
    pointers = index_start(path, "forkpoint_threads") + 8
    used = [at for at in used if not pointers <= at < pointers + 2 * len(THREADS)]
    flips = [(at, 1 << bit) for at in used for bit in range(8)]
    for at, bit in Random(0).sample(flips, min(FLIPS, len(flips))):
        for file in path.parent.iterdir():
            file.unlink()
        path.write_bytes(sound[:at] + bytes([sound[at] ^ bit]) + sound[at + 1 :])
        try:
            with SqliteSaver.from_conn_string(path) as saver:
                graph = BUILDER.compile(checkpointer=saver)
                with suppress(StorageError):
                    list(saver.list_threads())
                for name in THREADS:
                    with suppress(StorageError):
                        assert graph.get_state(config(name)).values == {"n": name * 2}
                    with suppress(StorageError):
                        history = [past.values for past in graph.get_state_history(config(name))]
                        assert history == [{"n": name * 2}, {"n": name}, None]
                with suppress(StorageError):
                    assert graph.invoke(None, config("ann")) == {"n": "annann"}, "run"
        except Exception as error:
            wrong.append((divmod(at, PAGE_SIZE), bit, repr(error)[:70]))
    assert not wrong, "\n".join(map(str, wrong))


@pytest.mark.parametrize(
    "harm",
    [
        "root = NULL",
        "root = 7",
        "updated_at = 1e300",
        "updated_at = 'noon'",
        "node = x'00'",
        "error = CAST(x'ff' AS TEXT)",
        "lease = x'00', expires_at = 1e18",
    ],
)
def test_a_senseless_column_stops_reads_and_runs(path, harm):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"UPDATE forkpoint_threads SET {harm}")
    with SqliteSaver.from_conn_string(path) as saver:
        graph = BUILDER.compile(checkpointer=saver)
        for use in (graph.get_state, lambda config: graph.invoke({"n": 1}, config)):
            with pytest.raises(DamagedRecordError):
                use(config("ann"))
