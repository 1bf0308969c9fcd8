"""How long `backtest` takes, and how well `why` finds planted causes.

    python benchmarks/experiments.py [--threads 1000] [--graphs 30]

Each backtest runs in a fresh process, on a SQLite file of three-turn threads. The exit status is 1
if a figure misses its target.
"""

import argparse
import multiprocessing
import random
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.graph import START, MessagesState, StateGraph
from forkpoint.prebuilt import ToolNode, tools_condition
from forkpoint.timeline import Timeline

TURNS, CALLS_A_TURN = 3, 2
MOST_SECONDS_FOR_1000 = 30
LIVE_THREADS, LATENCY, CONCURRENCY, MOST_OVERHEAD = 48, 0.2, 8, 1.2
PATHS, LEAST_EXACT, MOST_TRIALS = 200, 0.9, 60


class Clerk(BaseChatModel):
    latency: float = 0

    @property
    def _llm_type(self) -> str:
        return "clerk"

    def _generate(self, messages: Any, stop: Any = None, run_manager: Any = None, **_: Any) -> Any:
        time.sleep(self.latency)
        last = messages[-1]
        call = {"name": "refund", "args": {"amount": last.content}, "id": f"c{len(messages)}"}
        reply = AIMessage(last.content) if last.type == "tool" else AIMessage("", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])


@tool
def refund(amount: str) -> str:
    """Pay a refund."""
    return f"refunded {amount}"


def desk(latency: float = 0) -> Any:
    model = Clerk(latency=latency)
    builder = StateGraph(MessagesState).add_node("tools", ToolNode([refund]))
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition)


def fill(path: str, threads: int) -> None:
    """Copies of one thread, since a backtest shares nothing between threads."""
    with SqliteSaver.from_conn_string(path) as saver:
        app = desk().compile(saver)
        for turn in range(TURNS):
            app.invoke({"messages": [str(turn)]}, {"configurable": {"thread_id": "0"}})
        for number in range(1, threads):
            saver.copy_thread("0", str(number))


def backtest(path: str, latency: float, options: dict[str, Any]) -> tuple[float, int]:
    """Seconds, and the process's peak memory in MB."""
    with Timeline(path, app=desk(latency)) as timeline:
        start = time.perf_counter()
        assert timeline.backtest(**options).passed
        seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def in_a_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def planted(seed: int) -> tuple[bool, int]:
    """Whether `why` names exactly the planted causes, and in how many trials."""
    rng = random.Random(seed)
    paths = [(f"part{number % 10}", number // 10) for number in range(PATHS)]
    causes = rng.sample(paths, rng.randint(1, 3))

    def state(sign: int) -> dict[str, Any]:
        rows = range(PATHS // 10)
        return {part: [{"n": sign * rng.randint(1, 99)} for _ in rows] for part, _ in paths}

    def check(state: dict[str, Any]) -> None:
        for part, row in causes:
            if state["order"][part][row]["n"] < 0:
                raise (ValueError if row % 2 else KeyError)(part)

    builder = StateGraph(dict).add_node("check", check).add_edge(START, "check")
    timeline = Timeline(MemorySaver(), app=builder)
    timeline.run("good", {"order": state(1)}), timeline.run("bad", {"order": state(-1)})
    found = timeline.why("bad")
    assert found.differences == PATHS
    expected = {f"__root__.order.{part}[{row}].n" for part, row in causes}
    return {cause.path for cause in found.causes} == expected, found.trials


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1000)
    parser.add_argument("--graphs", type=int, default=30)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "threads.db")
        in_a_process(fill, path, given.threads)
        _, few_mb = in_a_process(backtest, path, 0, {"limit": max(1, given.threads // 10)})
        seconds, peak_mb = in_a_process(backtest, path, 0, {})
        live = {"models": "live", "limit": LIVE_THREADS, "concurrency": CONCURRENCY}
        live_seconds, _ = in_a_process(backtest, path, LATENCY, live)
    ideal = min(LIVE_THREADS, given.threads) * TURNS * CALLS_A_TURN * LATENCY / CONCURRENCY
    exact, trials = zip(*map(planted, range(given.graphs)), strict=True)
    median = statistics.median(trials)
    print(f"offline: {given.threads:,} threads in {seconds:.1f} s")
    print(f"memory: {peak_mb} MB, and {few_mb} MB for a tenth of them")
    print(f"live: {live_seconds / ideal:.2f}x the models' latency divided by the concurrency")
    print(f"why: {sum(exact)} of {len(exact)} exact, in a median of {median} trials")
    return not (
        seconds / given.threads <= MOST_SECONDS_FOR_1000 / 1000
        and live_seconds <= MOST_OVERHEAD * ideal
        and sum(exact) >= LEAST_EXACT * len(exact)
        and median <= MOST_TRIALS
    )


if __name__ == "__main__":
    raise SystemExit(main())
