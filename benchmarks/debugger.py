"""How long the debugger takes to read a large SQLite database.

    python benchmarks/debugger.py [--threads 10000] [--steps 10000] [--db FILE]

Each figure is the best of three calls, each through a newly opened Inspector. The exit status is
1 if a call that has a limit takes a second or more. With --db, the database is kept for next time.
The thread "grow" has two branches, so it holds twice the steps.
"""

import argparse
import operator
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Any, TypedDict

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.graph import END, START, StateGraph
from forkpoint.timeline.inspector import Inspector

LIMIT_SECONDS = 1.0

Case = tuple[str, Callable[[Inspector], Any]]


class State(TypedDict, total=False):
    task: str
    count: int
    items: Annotated[list[Any], operator.add]
    window: list[Any]
    rows: list[Any]


def count(state: State) -> State:
    if state["task"] == "fail":
        raise RuntimeError("The service is down.")
    return {"count": state["count"] + 1}


def grow(state: State) -> State:
    item = {"number": state["count"], "text": f"what step {state['count']} found"}
    return {"count": state["count"] + 1, "items": [item]}


def slide(state: State) -> State:
    """Keeps the first item, as a conversation keeps its system message, and the last hundred."""
    first, *rest = state["window"]
    item = {"number": state["count"], "text": f"what step {state['count']} found"}
    return {"count": state["count"] + 1, "window": [first, *rest[-99:], item]}


def looping(saver: SqliteSaver, node: Callable[[State], State], steps: int) -> Any:
    graph = StateGraph(State).add_node("work", node).add_edge(START, "work")
    graph.add_conditional_edges("work", lambda state: "work" if state["count"] < steps else END)
    return graph.compile(checkpointer=saver)


def fill(path: Path, threads: int, steps: int) -> None:
    def config(thread: str) -> dict[str, Any]:
        return {"configurable": {"thread_id": thread}, "recursion_limit": steps + 10}

    connection = sqlite3.connect(path, check_same_thread=False)
    with closing(connection), SqliteSaver(connection) as saver:
        short = looping(saver, count, 2)
        for number in range(threads):
            given = {"task": "fail" if number % 100 == 0 else "count", "count": 0}
            with suppress(RuntimeError):
                short.invoke(given, config(f"short-{number}"), durability="async")
        rows = [{"id": number, "text": f"{number:>100}"} for number in range(45_000)]
        short.invoke({"task": "count", "count": 0, "rows": rows}, config("large"))
        for node in (count, grow, slide):
            given = {"task": "count", "count": 0, "window": [{"text": "pinned"}]}
            graph = looping(saver, node, steps)
            graph.invoke(given, config(node.__name__), durability="async")
        (first,) = looping(saver, grow, steps).get_state_history(config("grow"), filter={"step": 1})
        looping(saver, grow, steps).invoke(None, first.config | {"recursion_limit": steps + 10})


def limited(inspector: Inspector, steps: int) -> Iterator[Case]:
    yield "threads, all", lambda i: i.threads()
    yield "threads, failed", lambda i: i.threads(status="failed")
    yield "a short thread: show", lambda i: i.show("short-1")
    yield "a short thread: log", lambda i: i.log("short-1")
    yield "a short thread: blame", lambda i: i.blame("short-1")
    for thread in ("count", "grow", "slide"):
        middle = f"{thread}@{steps // 2}"
        yield f"{thread}: first page of log", lambda i, t=thread: i.log(t)
        yield f"{thread}: show the head", lambda i, t=thread: i.show(t)
        yield f"{thread}: show step 2", lambda i, t=thread: i.show(f"{t}@2")
        yield f"{thread}: diff middle, head", lambda i, t=thread, m=middle: i.diff(m, t)
        yield f"{thread}: blame every key", lambda i, t=thread: i.blame(t)
    yield "grow: blame items[0].text", lambda i: i.blame("grow", "items[0].text")
    yield "grow: blame the last 100 items", lambda i: i.blame("grow", "items", -100)
    yield "grow: blame every item", lambda i: i.blame("grow", "items")
    yield "slide: blame every item", lambda i: i.blame("slide", "window")
    yield "slide: blame window[0].text", lambda i: i.blame("slide", "window[0].text")
    other = next(e.place for e in inspector.log("grow", None).entries if not e.on_head)
    yield "grow: diff two equal branches", lambda i: i.diff(other, "grow")
    yield "5 MB value: show, folded", lambda i: i.show("large", fold=True)
    yield "5 MB value: browse a page", lambda i: i.browse("large", "rows", 20_000)


def unlimited(folder: Path) -> Iterator[Case]:
    file = folder / "grow.forkpoint"
    yield "grow: bisect, never bad", lambda i: i.bisect("grow", lambda state: False)
    yield "slide: export, redacted", lambda i: i.export("slide", file, ["task"])
    yield "grow: export, redacted", lambda i: i.export("grow", file, ["task"])
    yield "grow: export, redacted in each item", lambda i: i.export("grow", file, ["text"])
    yield "grow: export", lambda i: i.export("grow", file)
    yield "grow: import into memory", lambda i: Inspector(":memory:").import_file(file)


def measure(path: Path, call: Callable[[Inspector], Any], times: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        with Inspector(path) as inspector:
            call(inspector)
        return time.perf_counter() - start

    return min(once() for _ in range(times))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--db", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = options.db or Path(folder, "threads.db")
        if not path.exists():
            fill(path, options.threads, options.steps)
        slow = False
        with Inspector(path) as inspector:
            cases = list(limited(inspector, options.steps))
        for name, call in cases:
            seconds = measure(path, call, 3)
            slow |= seconds >= LIMIT_SECONDS
            print(f"{name:36}{seconds * 1000:8.0f} ms{'  too slow' * (seconds >= LIMIT_SECONDS)}")
        print("\nWithout a limit, one call each:")
        for name, call in unlimited(Path(folder)):
            print(f"{name:36}{measure(path, call, 1) * 1000:8.0f} ms")
    return int(slow)


if __name__ == "__main__":
    raise SystemExit(main())
