"""How long the web page takes to open a long thread or a large value, in Chromium.

    python benchmarks/web.py [--steps 10000] [--megabytes 5]

`forkpoint ui` runs in a process of its own, on SQLite. A page is timed from the start of navigation
to the frame that shows its history, graph and state, and a click until the frame with its result.
Each try has an empty browser cache. The exit status is 1 if a median is a second or more.
"""

import argparse
import operator
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from typing import Annotated, Any, TypedDict

from playwright.sync_api import sync_playwright

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.graph import END, START, StateGraph

LIMIT_SECONDS, TRIES = 1.0, 5

# Resolves with the page's clock, in the frame after the selector first matches.
SHOWN = """selector => new Promise(resolve => {
  const check = () => requestAnimationFrame(
    document.querySelector(selector) ? () => resolve(performance.now()) : check);
  check();
})"""
CLICK = "selector => { document.querySelector(selector).click(); return performance.now(); }"

PAGE = "main:has(.entry):has(.node) #panel .row"
OPEN = ("[data-key='> value']", "#panel .inside")
CASES = {
    "long thread, last step": ("id=long", None),
    "long thread, middle step": ("id=long&at={middle}", None),
    "long thread, first step": ("id=long&at=1", None),
    "long thread, next step": ("id=long&at=1", ("#forward", "#panel [data-key='items[1]']")),
    "long thread, who wrote it": ("id=long", ("[data-key=task]", "#blame .primary")),
    "large text, page": ("id=text", None),
    "large text, unfold": ("id=text", OPEN),
    "large list, page": ("id=rows", None),
    "large list, unfold": ("id=rows", OPEN),
    "large list added item by item, page": ("id=appended", None),
}


class State(TypedDict, total=False):
    task: str
    count: int
    items: Annotated[list[Any], operator.add]
    value: Any


def fill(file, steps, megabytes):
    def grow(state):
        item = {"number": state["count"], "text": f"what step {state['count']} found"}
        return {"count": state["count"] + 1, "items": [item]}

    text = random.Random(0).randbytes(megabytes * 500_000).hex()
    rows = [{"number": at, "text": text[at : at + 84]} for at in range(0, len(text), 100)]
    runs = {
        "long": (grow, steps),
        "text": (lambda _: {"value": text}, 0),
        "rows": (lambda _: {"value": rows}, 0),
        "appended": (lambda _: {"items": rows}, 0),
    }
    with SqliteSaver.from_conn_string(file) as saver:
        for thread, (node, n) in runs.items():
            graph = StateGraph(State).add_node("work", node).add_edge(START, "work")
            graph.add_conditional_edges("work", lambda s, n=n: "work" if s["count"] < n else END)
            config = {"configurable": {"thread_id": thread}, "recursion_limit": steps + 10}
            graph.compile(saver).invoke({"task": "count", "count": 0}, config, durability="async")


@contextmanager
def serving(file):
    command = [sys.executable, "-m", "forkpoint", "ui", "--db", file, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield next(line for line in server.stdout if line.startswith("http")).strip()
        finally:
            server.terminate()


def seconds(browser, url, click):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(url, wait_until="commit")
        start, end = 0, page.evaluate(SHOWN, PAGE)
        if click:
            start, end = page.evaluate(CLICK, click[0]), page.evaluate(SHOWN, click[1])
        return (end - start) / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--megabytes", type=int, default=5)
    options, medians = parser.parse_args(), []
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    with tempfile.TemporaryDirectory() as folder:
        fill(file := os.path.join(folder, "web.db"), options.steps, options.megabytes)
        with serving(file) as link, sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
            print(f"{'seconds':<38}{'median':>8}{'best':>8}{'first':>8}")
            for name, (query, click) in CASES.items():
                url = f"{link}thread?{query.format(middle=options.steps // 2)}"
                times = [seconds(browser, url, click) for _ in range(TRIES)]
                medians.append(statistics.median(times))
                print(
                    f"{name:<38}{medians[-1]:>8.2f}{min(times):>8.2f}{times[0]:>8.2f}", flush=True
                )
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    return int(max(medians) >= LIMIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
