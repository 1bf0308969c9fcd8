"""A process that dies while it migrates a database leaves format 1, whole."""

import gzip
import json
import os
import shutil
import signal
import sqlite3
from itertools import count
from pathlib import Path

import psycopg

from forkpoint.checkpoint.sqlite import SqliteSaver
from formats.stored_app import build, outline
from support.durability import open_at
from support.encryption import sql
from support.stores import fork
from support.workers import until

FOLDER = Path(__file__).with_name("1")
SEEN = json.loads(gzip.decompress((FOLDER / "seen.json.gz").read_bytes()))


def check(location, version, seen):
    assert sql(location, "SELECT max(version) FROM forkpoint_format") == [(version,)]
    with open_at(location) as saver:
        assert {name: outline(build(saver), name) for name in seen} == seen


def test_on_sqlite_before_each_statement(tmp_path):
    location = str(shutil.copy(FOLDER / "threads.sqlite", tmp_path))

    def migrate(statements):
        left, connection = count(statements, -1), sqlite3.connect(location, check_same_thread=False)

        seen = [""]

        def trace(statement):
            is_write = statement.startswith(("CREATE", "INSERT"))
            is_commit = statement == "COMMIT" and seen[-1].startswith("INSERT")
            seen.append(statement)
            if (is_write or is_commit) and not next(left):
                os.kill(os.getpid(), signal.SIGKILL)

        connection.set_trace_callback(trace)
        SqliteSaver(connection).setup()

    kills = 0
    while not fork(migrate, kills)():
        kills += 1
        check(location, 1, SEEN["sqlite"])
        assert kills < 30
    assert kills > 5
    check(location, 2, SEEN["sqlite"])


def test_on_postgres_while_it_waits_for_a_table(postgres_url):
    sql(postgres_url, gzip.decompress((FOLDER / "postgres.sql.gz").read_bytes()).decode())
    waiting = "FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'"
    with psycopg.connect(postgres_url) as holder:
        holder.execute("LOCK forkpoint_records IN ROW EXCLUSIVE MODE")  # The new index waits.
        if not (child := os.fork()):
            try:
                open_at(postgres_url).setup()
            finally:
                os._exit(1)
        until(lambda: sql(postgres_url, f"SELECT 1 {waiting}"))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        # Left alone, the server would finish without its client.
        sql(postgres_url, f"SELECT pg_terminate_backend(pid) {waiting}")
    check(postgres_url, 1, SEEN["postgres"])
    with open_at(postgres_url) as saver:
        saver.setup()
    check(postgres_url, 2, SEEN["postgres"])
