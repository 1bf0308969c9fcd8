"""Take-over time and runs per second, with worker processes and a throw-away PostgreSQL.

python benchmarks/workers.py

The exit status is 1 if four workers give less than three times one, or a take-over passes 15 s.
"""

import asyncio
import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

from forkpoint.graph import END, START, StateGraph
from forkpoint.workers import Client

STEPS, WAIT_SECONDS, CONCURRENCY = 5, 0.2, 10
ROUNDS = 10
"""How many runs each of a worker's slots gets."""
TAKEOVERS = 3
TARGET_SPEEDUP, TARGET_SECONDS = 3, 15


class State(TypedDict, total=False):
    left: int
    wait: float
    began: float


async def call(state):
    began = time.time()
    await asyncio.sleep(state["wait"])
    return {"left": state["left"] - 1, "began": began}


graph = (
    StateGraph(State)
    .add_node(call)
    .add_edge(START, "call")
    .add_conditional_edges("call", lambda state: "call" if state["left"] else END)
    .compile()
)


def until(condition):
    while not (found := condition()):
        time.sleep(0.05)
    return found


@contextmanager
def workers(url, count):
    """On default settings, and all of them in the queue before the block begins."""
    from support.servers import sql

    command = [sys.executable, "-m", "forkpoint", "worker", f"{Path(__file__).resolve()}:graph"]
    command += ["--db", url, "--concurrency", str(CONCURRENCY)]
    processes = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(count)]
    listeners = (
        "SELECT 1 FROM pg_stat_activity WHERE query ~ '^LISTEN' AND datname = current_database()"
    )

    def have_joined():
        if any(process.poll() is not None for process in processes):
            raise SystemExit(f"A worker exited. To see why, run: {' '.join(command)}")
        return len(sql(url, listeners)) == count

    try:
        until(have_joined)
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def throughput(url, count, runs, given, threads=None):
    """From the first start to the last end. The workers are paused while the runs are queued."""
    with workers(url, count) as processes, Client(url) as client:
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        for n in range(runs):
            client.submit("graph", n % (threads or runs), given)
        for process in processes:
            process.send_signal(signal.SIGCONT)
        until(lambda: not client.list_runs(status=("queued", "running"), limit=1))
        ended = client.list_runs(limit=None)
    assert [(run.status, run.crashes) for run in ended] == [("done", 0)] * runs
    span = max(run.ended_at for run in ended) - min(run.started_at for run in ended)
    return runs / span.total_seconds()


def takeover(url, number):
    """From the signal until the step in flight begins again on the other worker."""
    with workers(url, 2) as processes, Client(url) as client:
        run = client.submit("graph", "t", {"left": 1, "wait": 2})
        owner = until(lambda: client.status(run.id).worker)
        time.sleep(0.5)
        signalled = time.time()
        (victim,) = (process for process in processes if owner.endswith(f":{process.pid}"))
        victim.send_signal(number)
        return client.wait(run.id).value["began"] - signalled


def main():
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from support.servers import PostgresServer

    def report(what, figure):
        print(f"{what:<60}{figure:<22}load {os.getloadavg()[0]:.1f}", flush=True)

    print(f"{os.cpu_count()} cores, shared by PostgreSQL and every worker")
    rates, slowest = {}, 0.0
    with PostgresServer() as server:
        waiting = {"left": STEPS, "wait": WAIT_SECONDS}
        for count in (1, 2, 4):
            runs = count * CONCURRENCY * ROUNDS
            rates[count] = throughput(server.new_database(), count, runs, waiting)
            what = f"{count} x {CONCURRENCY} slots, {STEPS} steps that wait {WAIT_SECONDS} s"
            report(what, f"{rates[count]:.1f} runs/s, {rates[count] / rates[1]:.2f}x")
        for steps, threads, where in ((1, None, ""), (20, None, ""), (1, 1, ", all on one thread")):
            rate = throughput(server.new_database(), 1, 400, {"left": steps, "wait": 0}, threads)
            report(f"1 worker, {steps}-step runs that do not wait{where}", f"{rate:.0f} runs/s")
        for number in (signal.SIGKILL, signal.SIGSTOP):
            times = [takeover(server.new_database(), number) for _ in range(TAKEOVERS)]
            slowest = max(slowest, *times)
            what = f"take-over after {number.name}, median and worst of {TAKEOVERS}"
            report(what, f"{statistics.median(times):.1f} s, {max(times):.1f} s")
    return int(rates[4] < TARGET_SPEEDUP * rates[1] or slowest > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
