"""Three workers under random SIGKILL and SIGSTOP, and one restart of PostgreSQL.

FORKPOINT_CHAOS=full runs 200 threads on the default lease, and the restart is a crash.
With -s it prints what happened.
"""

import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from support.servers import PostgresServer
from support.worker_app import STEPS
from support.workers import Site, until

FULL = os.environ.get("FORKPOINT_CHAOS") == "full"
THREADS, LEASE, STEP_SECONDS, LEAST_FAULTS = (200, 10, 0.5, 12) if FULL else (24, 2, 0.1, 4)


class Storm:
    def __init__(self, site, server, seed):
        self.site, self.server, self.random = site, server, random.Random(seed)
        self.workers = [self.spawn() for _ in range(3)]
        self.faults = Counter()
        self.freezes = []
        """The pid, start and end of each."""

    def spawn(self):
        options = ("--lease", str(LEASE), "--max-tries", "100")
        seconds = str(STEP_SECONDS)
        return self.site.spawn(
            "counting", options=options, ready=False, WORKER_STEP_SECONDS=seconds
        )

    def rage(self):
        """One fault after another, each to a worker that has just begun a step."""
        kinds = [self.kill, self.freeze] * (LEAST_FAULTS // 2)
        self.random.shuffle(kinds)
        for number, strike in enumerate(kinds):
            if number == len(kinds) // 2:
                self.server.restart("immediate" if FULL else "fast")
                self.faults["restarts"] += 1
            seen = len(self.site.notes())
            if until(lambda seen=seen: self.site.notes()[seen:] or self.is_calm()) is True:
                return
            pid = int(self.random.choice(self.site.notes()[seen:])[2])
            time.sleep(self.random.uniform(0, 2 * STEP_SECONDS))
            for worker in [worker for worker in self.workers if worker.pid == pid]:
                strike(worker)

    def is_calm(self):
        runs = self.site.client.list_runs(limit=None)
        return len(runs) > THREADS and all(run.has_ended for run in runs)

    def kill(self, worker):
        worker.kill()
        worker.wait()
        self.workers[self.workers.index(worker)] = self.spawn()
        self.faults["kills"] += 1

    def freeze(self, worker):
        began = time.time()
        worker.send_signal(signal.SIGSTOP)
        time.sleep(LEASE * self.random.uniform(0.4, 1.5))  # Some wake while they hold a lease.
        worker.send_signal(signal.SIGCONT)
        self.freezes.append((worker.pid, began, time.time()))
        self.faults["freezes"] += 1


def submit_all(client):
    """Every fourth thread gets a second run, and every submission is sent twice."""
    until(client.list_graphs)
    acknowledged = {}
    for turn, every in ((0, 1), (1, 4)):
        for thread_id in map(str, range(0, THREADS, every)):
            given = {"log": [f"turn {turn}"], "n": 0}
            run, again = (client.submit("counting", thread_id, given, key=str(turn)) for _ in "12")
            assert run.id == again.id
            acknowledged.setdefault(thread_id, []).append(run)
            time.sleep(STEP_SECONDS / 2)  # So that faults hit submissions too.
    return acknowledged


def check_thread(site, storm, thread_id, runs, notes):
    """Return how many steps ran more than once."""
    log = []
    for turn, run in enumerate(runs):
        log += [f"turn {turn}", *range(STEPS)]
        assert site.client.wait(run.id, 300).value == {"log": log, "n": STEPS}
    history = list(site.direct("counting").get_state_history({"thread_id": thread_id}))
    assert len(history) == len(runs) * (STEPS + 2)
    assert history[0].values["log"] == log
    committed = {
        state.parent_config["configurable"]["checkpoint_id"]: datetime.fromisoformat(
            state.created_at
        ).timestamp()
        for state in history[:-1]
    }
    starts = [(*what.split("@"), int(pid)) for thread, what, pid in notes() if thread == thread_id]
    for checkpoint_id, began, pid in starts:
        at = committed[checkpoint_id]
        # Only a worker that was frozen on the way into a step can begin it after its commit.
        assert float(began) < at or any(p == pid and a < at < b for p, a, b in storm.freezes)
    return len(starts) - len(runs) * STEPS


@pytest.mark.timeout(900 if FULL else 120)
@pytest.mark.postgres
def test_every_run_ends_right_and_no_committed_step_runs_again(tmp_path):
    seed = random.randrange(2**32)
    print(f"seed {seed}")
    with PostgresServer() as server, Site(server.url, tmp_path) as site:
        storm = Storm(site, server, seed)
        with ThreadPoolExecutor(1) as pool:
            submitting = pool.submit(submit_all, site.client)
            storm.rage()
        acknowledged = submitting.result()
        repeats = sum(
            check_thread(site, storm, thread_id, runs, site.notes)
            for thread_id, runs in acknowledged.items()
        )
        listed = site.client.list_runs(limit=None)
        assert {run.id for run in listed} == {r.id for runs in acknowledged.values() for r in runs}
        takeovers = sum(run.crashes for run in listed)
        assert takeovers > 0
        assert storm.faults["restarts"] == 1
        assert [worker.poll() for worker in storm.workers] == [None] * 3
        print(
            f"{len(listed)} runs, {dict(storm.faults)}, {takeovers} take-overs, {repeats} repeats"
        )
