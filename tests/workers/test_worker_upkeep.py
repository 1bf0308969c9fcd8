"""Retention on a schedule, and spans."""

import json
import os
import subprocess
import sys
from datetime import timedelta

import pytest

from forkpoint.workers import Retention, UnknownRunError
from support.workers import APP, until

# In a process of its own, since a tracer provider can be set only once.
SPANS = """
import json, sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from forkpoint.workers import Client, Worker
from support.worker_app import chain, first

plain = chain(first)
exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
plain.invoke({}, {"thread_id": "direct"})
with Worker({"plain": plain}, sys.argv[1]), Client(sys.argv[1]) as client:
    run = client.wait(client.submit("plain", "t", {}).id).run
spans = [
    [s.name, s.context.span_id, s.parent and s.parent.span_id, dict(s.attributes)]
    for s in exporter.get_finished_spans()
]
print(json.dumps([run.id, spans]))
"""


def test_a_retention_policy_prunes_idle_threads_and_old_runs(site):
    policy = Retention(keep=1, runs_older_than=timedelta(0), schedule="* * * * * *")
    site.serve(retention=policy)
    busy = site.client.submit("gated", "busy", {})
    site.reaches("gate", "busy")
    ended = site.client.submit("plain", "t", {})
    until(lambda: [run.id for run in site.client.list_runs()] == [busy.id])
    until(lambda: len(list(site.direct("plain").get_state_history({}))) == 1)
    assert site.direct("plain").get_state({}).values == {"log": ["first", "last"]}
    assert len(list(site.direct("gated").get_state_history({"thread_id": "busy"}))) == 3
    with pytest.raises(UnknownRunError, match="retention policy"):
        site.client.status(ended.id)


def test_runs_and_tasks_are_spans_in_a_worker_and_in_plain_invoke(site):
    done = subprocess.run(
        [sys.executable, "-c", SPANS, site.url],
        env={**os.environ, "WORKER_FOLDER": str(site.folder)},
        cwd=APP.parents[1],
        capture_output=True,
        check=True,
    )
    run_id, spans = json.loads(done.stdout)
    assert [span[0].split()[0] for span in spans] == ["task", "run", "task", "run"]
    for (task, run), thread_id, id in ((spans[:2], "direct", None), (spans[2:], "t", run_id)):
        assert (task[0], task[2], task[3]["forkpoint.step"]) == ("task first", run[1], 1)
        for *_, attributes in (task, run):
            assert attributes["forkpoint.thread_id"] == thread_id
            assert attributes.get("forkpoint.run_id") == id
