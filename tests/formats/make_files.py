"""Write the kept files of a new format: python tests/formats/make_files.py tests/formats/N"""

import gzip
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from langgraph.types import Command as LangGraphCommand

from forkpoint.checkpoint.postgres import PostgresSaver
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.timeline import Timeline
from forkpoint.types import Command
from forkpoint.workers import Client, Worker
from formats import stored_agent
from formats.stored_agent import KEY, THREAD, USER, Agent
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


def fill_agent(location, key, export=None):
    """One finished turn, one that waits for an answer, and a branch that holds a store write."""
    with Agent(location, key) as agent:
        graph = agent.graph
        agent.store.put(
            USER, "tone", {"text": "Be kind.", "values": one_of_each()}, ["text"], ttl=9
        )
        agent.pricing.invoke({"count": 2})
        for given in (
            {"messages": ["A refund."]},
            LangGraphCommand(resume="yes"),
            {"messages": ["Again."]},
        ):
            graph.invoke(given, THREAD)
        timeline = Timeline(agent.saver, graph)
        timeline.fork("agent@0", "other", set={"messages[0].content": "Another."})
        if export:
            timeline.export("agent", export, encrypt=KEY)
        return stored_agent.outline(graph)


def write_dump(url, file):
    command = [find_program("pg_dump"), "--no-owner", "--inserts", url]
    dump = subprocess.run(command, capture_output=True, check=True).stdout
    # Lines that start with a backslash are for psql, and the tests load the dump without it.
    statements = [line for line in dump.splitlines(keepends=True) if not line.startswith(b"\\")]
    file.write_bytes(gzip.compress(b"".join(statements)))


def main(folder):
    folder.mkdir()  # Released files are never remade.
    with SqliteSaver.from_conn_string(folder / "threads.sqlite") as saver:
        seen = {"sqlite": fill(saver)}
        for name in seen["sqlite"]:
            Timeline(saver).export(name, folder / f"{name}.forkpoint")
    seen["agent sqlite"] = fill_agent(str(folder / "agent.sqlite"), None, folder / "agent.export")
    seen["agent encrypted"] = fill_agent(str(folder / "encrypted.sqlite"), KEY)
    with PostgresServer() as server:
        with PostgresSaver.from_conn_string(server.url) as saver:
            seen["postgres"] = fill(saver)
        write_dump(server.url, folder / "postgres.sql.gz")
    with PostgresServer() as server:
        seen["agent postgres"] = fill_agent(server.url, KEY)
        with Agent(server.url, KEY) as agent:
            with Worker({"agent": agent.graph}, agent.saver):
                pass
            with Client(agent.saver) as client:
                client.resume("agent", "agent", "queued")
        write_dump(server.url, folder / "encrypted.sql.gz")
    (folder / "seen.json.gz").write_bytes(gzip.compress(json.dumps(seen).encode()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
