import asyncio
import threading
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

import pytest

from forkpoint.checkpoint.postgres import PostgresSaver
from forkpoint.errors import (
    FormatVersionError,
    StorageError,
    UnknownInterruptError,
    UnknownThreadError,
    UnstorableValueError,
)
from forkpoint.types import Command, Send
from forkpoint.workers import (
    AsyncClient,
    Client,
    RunFailedError,
    UnknownGraphError,
    UnknownRunError,
    Worker,
)
from support import worker_app
from support.servers import sql
from support.workers import until


@dataclass
class Parcel:
    price: Decimal
    label: str


def test_a_client_creates_nothing_where_no_worker_has_been(site):
    assert site.client.list_runs() == site.client.list_graphs() == []
    with pytest.raises(UnknownGraphError, match="Start its worker first"):
        site.client.submit("plain", "t", {})
    for call in (site.client.status, site.client.cancel, site.client.wait):
        with pytest.raises(UnknownRunError, match="no run 'x'"):
            call("x")
    assert sql(site.url, "SELECT 1 FROM pg_class WHERE relname ~ 'forkpoint|procrastinate'") == []


def test_results_steps_and_settings_travel_in_the_value_codec(site):
    site.serve()
    parcel = Parcel(Decimal("1.50"), "nul \0 inside")
    run, value, interrupts = site.run("plain", 7, {"log": [parcel]})
    assert (run.status, run.thread_id, run.crashes, interrupts) == ("done", "7", 0, ())
    assert value == {"log": [parcel, "first", "last"]}
    assert run.submitted_at <= run.started_at <= run.ended_at
    site.run("plain", 7, {})
    assert [step[:3] for step in site.client.steps(run.id)] == [
        (1, "first", {"log": ["first"]}),
        (2, "last", {"log": ["last"]}),
    ]
    assert site.run("flow", "f", 20).value == 41
    options = {"config": {"configurable": {"model": "small"}}, "context": {"user": 1}}
    assert site.run("configured", "c", {}, **options).value == {"log": ["small", {"user": 1}]}
    assert sql(site.url, "SELECT 1 FROM forkpoint_runs WHERE submission IS NOT NULL") == []
    assert sql(site.url, "SELECT 1 FROM forkpoint_queue.procrastinate_jobs") == []


@pytest.mark.usefixtures("engine")
def test_the_async_client_follows_a_run_as_it_goes(site):
    site.serve()

    async def main():
        async with AsyncClient(site.url) as client:
            run, seen = await client.submit("gated", "t", {}), []
            async for step in client.steps(run.id):
                seen.append(step.node)
                if step.node == "first":
                    assert [found.id for found in await client.list_runs(status="running")] == [
                        run.id
                    ]
                    with pytest.raises(TimeoutError, match="It goes on"):
                        await client.wait(run.id, timeout=0)
                    site.open_gate()
            assert (await client.wait(run.id)).value == {"log": seen}
            assert (await client.cancel(run.id)) == await client.status(run.id)
            await client.wait((await client.submit("asking", "q", {})).id)
            paused = await client.wait((await client.resume("asking", "q", "yes")).id)
            assert paused.interrupts[0].value == "Really?"
            assert "asking" in [served.name for served in await client.list_graphs()]
            return seen

    assert asyncio.run(main()) == ["first", "gate", "last"]


def test_a_thread_runs_in_order_while_others_run_beside_it(site):
    site.serve()
    site.serve()
    runs = [site.client.submit("gated", "t", {"log": [0]})]
    runs += [site.client.submit("plain", "t", {"log": [n]}) for n in range(1, 12)]
    site.reaches("gate")
    assert site.run("plain", "other", {}).run.status == "done"
    assert len(site.client.list_runs(status="queued", thread_id="t", graph="plain")) == 11
    site.client.cancel(runs.pop(1).id)
    site.open_gate()
    log = site.wait(runs[-1]).value["log"]
    assert [item for item in log if isinstance(item, int)] == [0, *range(2, 12)]
    assert [run.id for run in site.client.list_runs(limit=2, thread_id="t")] == [
        run.id for run in runs[:-3:-1]
    ]


def test_a_key_makes_resubmitting_harmless(site):
    site.serve()
    ids = set()

    def submit():
        ids.add(site.client.submit("asking", "t", {}, key="order-1").id)

    racers = [threading.Thread(target=submit) for _ in range(6)]
    [racer.start() for racer in racers]
    [racer.join() for racer in racers]
    (id,) = ids
    site.client.wait(id)
    site.wait(site.client.resume("asking", "t", "yes"))
    done = site.wait(site.client.resume("asking", "t", "sure", key="answer-2"))
    assert site.client.resume("asking", "t", "sure", key="answer-2").id == done.run.id
    assert done.value == {"log": ["first", "yes", "sure", "last"]}
    assert site.client.submit("plain", "other", {}, key="order-1").id != id


def test_a_delayed_run_holds_up_nothing(site):
    site.serve()
    far = site.client.submit("plain", "t", {"log": ["far"]}, delay=timedelta(days=1))
    assert (far.status, far.due_at - far.submitted_at) == ("scheduled", timedelta(days=1))
    soon = site.run("plain", "t", {"log": ["soon"]}, delay=0.3)
    assert soon.value == {"log": ["soon", "first", "last"]}
    assert soon.run.started_at >= soon.run.due_at
    assert site.client.cancel(far.id).status == "cancelled"


@pytest.mark.usefixtures("engine")
def test_a_resume_is_bound_to_its_question_and_a_pause_holds_no_worker(site):
    site.serve(concurrency=1)
    paused = site.run("asking", "t", {})
    assert (paused.run.status, paused.interrupts[0].value) == ("paused", "Ship it?")
    site.client.submit("gated", "busy", {})
    site.reaches("gate", "busy")
    answers = [site.client.submit("asking", "t", Command(resume=a)) for a in ("yes", "yes", "no")]
    site.open_gate()
    for run in answers[:2]:
        assert [asked.value for asked in site.wait(run).interrupts] == ["Really?"]
    with pytest.raises(RunFailedError, match="already has another answer"):
        site.wait(answers[2])
    id = site.wait(answers[0]).interrupts[0].id
    done = site.wait(site.client.resume("asking", "t", None, question=id))
    assert done.value == {"log": ["first", "yes", None, "last"]}
    with pytest.raises(UnknownInterruptError, match="no open questions"):
        site.client.resume("asking", "t", "again")


@pytest.mark.usefixtures("engine")
def test_breakpoints_and_commands(site):
    site.serve()
    assert site.run("stopping", "t", {}).run.status == "paused"
    command = Command(update={"log": ["edit"]}, goto=[Send("first", {})])
    assert site.run("stopping", "t", command).value == {"log": ["first", "edit", "last", "first"]}
    assert site.run("stopping", "t", None).run.status == "done"


@pytest.mark.usefixtures("engine")
def test_a_failed_run_says_why_and_blocks_nothing(site):
    site.serve()
    with pytest.raises(RunFailedError, match="failed: ValueError: out of stock") as caught:
        site.run("failing", "t", {})
    assert "in fail" in caught.value.traceback
    with pytest.raises(RunFailedError, match="SystemExit: 3"):
        site.run("leaving", "other", {})
    with pytest.raises(RunFailedError, match="EmptyInputError"):
        site.run("plain", "new", None)
    site.open_gate()
    assert site.run("failing", "t", None).value == {"log": ["first", "mended"]}


@pytest.mark.usefixtures("engine")
def test_cancelling_a_running_run_keeps_its_finished_steps(site):
    site.serve()
    run = site.client.submit("sleeping", "t", {})
    behind = site.client.submit("plain", "t", {})
    site.reaches("sleep")
    site.client.cancel(run.id)
    with pytest.raises(RunFailedError, match="was cancelled"):
        site.wait(run)
    assert site.wait(behind).value == {"log": ["first", "first", "last"]}


@pytest.mark.usefixtures("engine")
def test_a_cancelled_run_leaves_its_thread_with_that_reason(site):
    site.serve()
    run = site.client.submit("sleeping", "t", {})
    site.reaches("sleep")
    site.client.cancel(run.id)
    with pytest.raises(RunFailedError, match="was cancelled"):
        site.wait(run)
    with PostgresSaver.from_conn_string(site.url) as saver:
        assert [(t.status, t.reason) for t in saver.list_threads()] == [("failed", "cancelled")]


def test_what_cannot_be_submitted_is_refused_at_once(site):
    site.serve({"plain": worker_app.plain})
    for error, match, call in [
        (UnknownGraphError, "served: 'plain'", lambda c: c.submit("plan", "t", {})),
        (UnstorableValueError, "input", lambda c: c.submit("plain", "t", {"n": threading.Lock()})),
        (UnknownThreadError, "no thread", lambda c: c.resume("plain", "t", 1)),
        (ValueError, "32 hex", lambda c: c.resume("plain", "t", 1, question="abc")),
        (ValueError, "empty", lambda c: c.submit("plain", "", {})),
        (ValueError, "A key", lambda c: c.submit("plain", "t", {}, key="\0")),
        (ValueError, "A delay", lambda c: c.submit("plain", "t", {}, delay=-1)),
        (ValueError, "cannot set", lambda c: c.submit("plain", "t", {}, config={"thread_id": 2})),
        (TypeError, "no option 'dealy'", lambda c: c.submit("plain", "t", {}, dealy=1)),
        (ValueError, "no status", lambda c: c.list_runs(status="waiting")),
    ]:
        with pytest.raises(error, match=match):
            call(site.client)
    assert site.client.list_runs() == []
    assert site.run("plain", "t", {}).run.status == "done"


def test_sqlite_is_refused(tmp_path):
    path = str(tmp_path / "threads.db")
    for make in (Client, AsyncClient, lambda url: Worker(worker_app.GRAPHS, url)):
        with pytest.raises(StorageError, match="Workers need PostgreSQL"):
            make(path)
    assert list(tmp_path.iterdir()) == []


def test_schemas_are_separate_from_each_other_and_from_the_applications_queue(site):
    from procrastinate.schema import SchemaManager

    sql(site.url, SchemaManager.get_schema())
    workers = [Worker(worker_app.GRAPHS, site.url, schema='My "Agents"') for _ in range(3)]
    racers = [threading.Thread(target=worker.run) for worker in workers]
    [racer.start() for racer in racers]
    try:
        with Client(site.url, schema='My "Agents"') as client:
            until(client.list_graphs)
            assert client.wait(client.submit("plain", "t", {}).id).run.status == "done"
        site.serve()
        assert site.run("plain", "t", {}).value == {"log": ["first", "last"]}
        assert all(racer.is_alive() for racer in racers)
    finally:
        [worker.stop() for worker in workers]
        [racer.join() for racer in racers]
    used = "SELECT is_called FROM public.procrastinate_jobs_id_seq"
    assert sql(site.url, used) == [(False,)]


def test_a_newer_format_is_refused(site):
    with Worker(worker_app.GRAPHS, site.url):
        sql(site.url, "INSERT INTO forkpoint_runs_format VALUES (99)")
    with pytest.raises(FormatVersionError, match="format 99"):
        site.client.list_runs()
    with pytest.raises(FormatVersionError, match="format 99"):
        site.serve()
