"""Workers in this process and in their own, and what their nodes did."""

import json
import os
import runpy
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from forkpoint.checkpoint.postgres import PostgresSaver
from forkpoint.workers import Client, Worker
from support import worker_app
from support.engines import OURS
from support.graphs import PATIENCE

APP = Path(worker_app.__file__)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return found


class Site(ExitStack):
    """One database with its client. Whatever it starts ends with it."""

    def __init__(self, url, folder, engine=OURS):
        super().__init__()
        self.url, self.folder = url, folder
        self.client = self.enter_context(Client(url))
        self.saver = self.enter_context(PostgresSaver.from_conn_string(url))
        self._started, self._app, self._graphs = 0, APP, worker_app.GRAPHS
        if engine != OURS:
            self._app = folder / "langgraph_app.py"
            self._app.write_text(engine.source(APP.read_text()))
            self._graphs = runpy.run_path(str(self._app))["GRAPHS"]

    def serve(self, graphs=None, **options):
        graphs = self._graphs if graphs is None else graphs
        worker = self.enter_context(Worker(graphs, self.url, **{"lease_seconds": 3, **options}))
        self.callback(self.open_gate)
        return worker

    def spawn(self, *graphs, options=("--lease", "2"), ready=True, **environment):
        self._started += 1
        log = self.folder / f"worker-{self._started}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                self._command("worker", *(f"{self._app}:{name}" for name in graphs), *options),
                env={**os.environ, "WORKER_FOLDER": str(self.folder), **environment},
                stderr=file,
            )
        self.callback(process.wait)
        self.callback(process.kill)
        process.records = lambda: [json.loads(line) for line in log.read_text().split("\n")[:-1]]
        process.logged = lambda action: f'"action": "{action}"' in log.read_text()
        if ready:
            until(lambda: process.logged("worker_started") or process.poll() is not None)
            assert process.logged("worker_started"), log.read_text()
        return process

    def command(self, *arguments, code=0):
        done = subprocess.run(
            self._command(*arguments), capture_output=True, text=True, check=False
        )
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        return done

    def _command(self, *arguments):
        return [sys.executable, "-m", "forkpoint", *arguments, "--db", self.url]

    def direct(self, name):
        """The graph, to call on thread "t" without a worker."""
        graph = self._graphs[name].with_config(thread_id="t")
        if self._app != APP:
            from forkpoint.langgraph import attach

            return attach(graph, self.saver)
        graph.checkpointer = self.saver
        return graph

    def wait(self, run):
        return self.client.wait(run.id, PATIENCE)

    def run(self, *arguments, **options):
        return self.wait(self.client.submit(*arguments, **options))

    def open_gate(self):
        (self.folder / "open").touch()

    def notes(self):
        path = self.folder / "effects"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def ran(self, thread_id="t"):
        return [what for thread, what, _ in self.notes() if thread == thread_id]

    def reaches(self, node, thread_id="t", times=1):
        until(lambda: self.ran(thread_id).count(node) >= times)
