"""Runs one measurement in a fresh process, on a fresh database."""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from workloads import WORKLOADS, Engine
from yardsticks import YARDSTICKS


class Figures(NamedTuple):
    seconds: float
    stored_kb: int
    peak_mb: int


def best(runs):
    return Figures(*map(min, zip(*runs, strict=True)))


@contextmanager
def fresh_database(db):
    """A new, empty database and a function that tells its size in bytes."""
    if db == "memory":
        yield db, lambda: 0
    elif db == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield f"{folder}/run.db", lambda: sum(f.stat().st_size for f in Path(folder).iterdir())
    else:
        import psycopg

        name = f"bench_{uuid.uuid4().hex}"
        url = f"{db.rsplit('/', 1)[0]}/{name}"

        def size():
            with psycopg.connect(url) as connection:
                query = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
                return int(connection.execute(query).fetchone()[0])

        with psycopg.connect(db, autocommit=True) as admin:
            admin.execute(f"CREATE DATABASE {name}")
            try:
                yield url, size
            finally:
                admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def python(*arguments):
    environment = {**os.environ, "LANGSMITH_TRACING": "false"}
    child = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment, check=False
    )
    if child.returncode:
        sys.exit(child.stderr)
    return child.stdout


def measure(package, workload, db, delta=False, scale=1, encrypted=False, plugged=False):
    with fresh_database(db) as (location, size):
        job = json.dumps([workload, package, location, delta, scale, encrypted, plugged])
        seconds, peak_mb = python(__file__, job).split()[-2:]
        return Figures(float(seconds), size() // 1000, int(peak_mb))


def import_seconds(package, and_run):
    """With bytecode cached, as it is in an installed package."""
    code = f"import time; t = time.perf_counter(); from {package}.graph import StateGraph; "
    if and_run:
        code += (
            f"from {package}.checkpoint.memory import MemorySaver; "
            "StateGraph(dict).add_node('a', lambda s: s).add_edge('__start__', 'a')"
            ".compile(MemorySaver()).invoke({}, {'configurable': {'thread_id': '1'}}); "
        )
    with tempfile.TemporaryDirectory() as cache:
        arguments = (
            "-E",
            "-X",
            f"pycache_prefix={cache}",
            "-c",
            code + "print(time.perf_counter() - t)",
        )
        return min(float(python(*arguments)) for _ in range(6))


if __name__ == "__main__":
    name, *engine = json.loads(sys.argv[1])
    took = (WORKLOADS | YARDSTICKS)[name](Engine(*engine))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(took, peak >> (20 if sys.platform == "darwin" else 10))
