"""Write the kept files of a new format: python tests/formats/make_files.py tests/formats/N"""

import gzip
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from forkpoint.checkpoint.postgres import PostgresSaver
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.timeline import Timeline
from forkpoint.types import Command
from formats.stored_app import build, one_of_each, outline, thread
from support.servers import PostgresServer, find_program


def fill(saver):
    """`paused` waits at its subgraph's second question. `failed` has a fork and a named branch."""
    graph = build(saver)
    for name in ("paused", "failed"):
        graph.invoke({"amount": "1,5", "values": one_of_each()}, thread(name))
        graph.invoke(Command(resume="yes"), thread(name))
    for _ in range(2):
        with suppress(ValueError):
            graph.invoke(Command(resume="sure"), thread("failed"))
        graph.update_state(thread("failed"), {"amount": "2,5"}, as_node="review")
    with suppress(ValueError):
        graph.invoke(None, thread("failed"))
    Timeline(saver, graph).fork("failed", "fix", set={"amount": "2.5"})
    return {name: outline(graph, name) for name in ("paused", "failed")}


def main(folder):
    folder.mkdir()  # Released files are never remade.
    with SqliteSaver.from_conn_string(folder / "threads.sqlite") as saver:
        seen = {"sqlite": fill(saver)}
        for name in seen["sqlite"]:
            Timeline(saver).export(name, folder / f"{name}.forkpoint")
    with PostgresServer() as server:
        with PostgresSaver.from_conn_string(server.url) as saver:
            seen["postgres"] = fill(saver)
        command = [find_program("pg_dump"), "--no-owner", "--inserts", server.url]
        dump = subprocess.run(command, capture_output=True, check=True).stdout
    # Lines that start with a backslash are for psql, and the tests load the dump without it.
    statements = [line for line in dump.splitlines(keepends=True) if not line.startswith(b"\\")]
    (folder / "postgres.sql.gz").write_bytes(gzip.compress(b"".join(statements)))
    (folder / "seen.json.gz").write_bytes(gzip.compress(json.dumps(seen).encode()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
