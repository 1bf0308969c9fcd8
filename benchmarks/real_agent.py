"""A real agent on LangGraph's engine and a throw-away PostgreSQL, with each way to save it.

python benchmarks/real_agent.py

`create_agent` with `ChatOpenAI` holds 200 conversations at once. A turn has three steps: the model
calls a tool, the tool runs, and the model answers. The model is a fake server on loopback that
replies at once. Each measurement is a fresh process on a fresh database, and the best counts.

The exit status is 1 if `attach` makes fewer turns a second than LangGraph's own saver.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from compare import line, located, table
from measuring import fresh_database, python
from workloads import prose, thread

SAVERS = {"own": "LangGraph's saver", "saver": "`ForkpointSaver`", "attach": "`attach`"}
POOL_SIZE = 10


class Figures(NamedTuple):
    turn_seconds: float
    turn_cpu_seconds: float
    """Of the agent's process, without PostgreSQL and the model."""
    p99_seconds: float
    stored_bytes: int


def serve_model():
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from support.fake_openai import Call, FakeOpenAI

    def script(request):
        last = request["messages"][-1]
        if last["role"] == "user":
            return Call("search", {"query": last["content"][:40]})
        return prose(last["content"], 600)

    with FakeOpenAI(script) as fake:
        print(fake.url, flush=True)
        sys.stdin.read()


@contextmanager
def model_server():
    """In a process of its own, which ends when its input is closed."""
    command = [sys.executable, __file__, "--serve-model"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield server.stdout.readline().decode().strip()


async def search(query: str) -> str:
    """Search the help pages."""
    return prose(query, 1000)


@asynccontextmanager
async def agent_with(saver, url, model_url):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from psycopg.rows import dict_row
    from psycopg_pool import AsyncConnectionPool

    from forkpoint.langgraph import ForkpointSaver, attach

    def agent(checkpointer=None):
        model = ChatOpenAI(model="fake", base_url=model_url, api_key="none")
        return create_agent(
            model, [search], system_prompt=prose(0, 2000), checkpointer=checkpointer
        )

    if saver == "own":
        settings = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
        async with AsyncConnectionPool(url, max_size=POOL_SIZE, kwargs=settings) as pool:
            await (own := AsyncPostgresSaver(pool)).setup()
            yield agent(own)
    else:
        async with ForkpointSaver(url) as ours:
            yield attach(agent(), ours) if saver == "attach" else agent(ours)


async def converse(agent, name, turns, durability):
    """The seconds of each step. A turn's first includes loading it, and its last the ending."""
    steps = []
    for turn in range(turns):
        question = {"messages": [("user", prose(f"{name} {turn}", 200))]}
        times = [time.perf_counter()]
        updates = agent.astream(
            question, thread(name), stream_mode="updates", durability=durability
        )
        times += [time.perf_counter() async for _ in updates]
        times[-1] = time.perf_counter()
        steps += [end - start for start, end in pairwise(times)]
    assert len(steps) == 3 * turns
    return steps


async def run(saver, url, model_url, conversations, turns, durability):
    async with agent_with(saver, url, model_url) as agent:
        await converse(agent, "warm-up", 1, durability)
        start, cpu_start = time.perf_counter(), time.process_time()
        talks = (converse(agent, f"t{n}", turns, durability) for n in range(conversations))
        steps = [step for talk in await asyncio.gather(*talks) for step in talk]
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        assert len((await agent.aget_state(thread("t0"))).values["messages"]) == 4 * turns
    count = conversations * turns
    return seconds / count, cpu_seconds / count, statistics.quantiles(steps, n=100)[-1]


def measure(saver, server_url, options):
    with fresh_database(server_url) as (url, size), model_server() as model_url:
        job = [saver, url, model_url, options.conversations, options.turns, options.durability]
        return Figures(*json.loads(python(__file__, "--run", json.dumps(job))), size())


def compare(options):
    with located("postgres") as url:
        runs = [[measure(saver, url, options) for saver in SAVERS] for _ in range(options.repeat)]
    title = f"{options.conversations} conversations of {options.turns} turns"
    table(title, "Saved with", "Turns a second", "CPU a turn", "p99 step", "kB")
    best = {}
    for saver, same in zip(SAVERS, zip(*runs, strict=True), strict=True):
        seconds, cpu, p99, stored = best[saver] = Figures(*map(min, zip(*same, strict=True)))
        cells = f"{1 / seconds:.1f}", f"{1000 * cpu:.1f} ms", f"{p99:.2f} s", f"{stored // 1000:,}"
        line(SAVERS[saver], *cells)
    return int(best["attach"].turn_seconds > best["own"].turn_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=200)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--repeat", type=int, default=2)
    parser.add_argument("--durability", choices=("sync", "async", "exit"), default="sync")
    parser.add_argument("--serve-model", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--run", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve_model:
        return serve_model()
    if options.run:
        return print(json.dumps(asyncio.run(run(*options.run))))
    return compare(options)


if __name__ == "__main__":
    sys.exit(main())
