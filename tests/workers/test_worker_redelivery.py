"""A run is delivered again at a chosen point, as if its worker had died there."""

import pytest

from forkpoint.types import Command
from forkpoint.workers import RunFailedError
from forkpoint.workers.queue import JobManager
from forkpoint.workers.run_table import RunTable
from support.servers import sql
from support.workers import until


@pytest.fixture
def lose_ending(monkeypatch):
    """The next run's ending goes unrecorded, and `meanwhile` happens before it is handed on."""

    def arrange(meanwhile=lambda: None):
        real = RunTable.end

        def end(ledger, delivery, *_):
            monkeypatch.setattr(RunTable, "end", real)
            meanwhile()
            return not ledger.hand_on(delivery, "A crash.")

        monkeypatch.setattr(RunTable, "end", end)

    return arrange


@pytest.mark.usefixtures("engine")
def test_a_run_that_had_stopped_runs_nothing_more(site, lose_ending):
    site.serve()

    def once_more(graph, thread_id, given):
        lose_ending()
        run, value, interrupts = site.run(graph, thread_id, given)
        assert run.crashes == 1
        return run.status, value, [asked.value for asked in interrupts]

    assert once_more("flow", "f", 20) == ("done", 41, [])
    assert once_more("stopping", "b", {}) == ("paused", {"log": ["first"]}, [])
    assert once_more("stopping", "b", None) == ("done", {"log": ["first", "last"]}, [])
    assert once_more("asking", "t", {}) == ("paused", {"log": ["first"]}, ["Ship it?"])
    assert once_more("asking", "t", None)[2] == ["Ship it?"]
    assert once_more("asking", "t", Command(resume=1))[2] == ["Really?"]
    edit = Command(resume=2, update={"log": ["edit"]})
    assert once_more("asking", "t", edit)[1] == {"log": ["first", "edit", 1, 2, "last"]}
    assert site.ran() == ["first", *["ask"] * 4, "last"]
    for given in ({}, None):
        with pytest.raises(RunFailedError, match="ValueError: out of stock"):
            once_more("failing", "x", given)
    assert site.ran("x") == ["first", "fail", "fail"]


def test_a_direct_run_afterwards_does_not_become_the_result(site, lose_ending):
    site.serve()
    lose_ending(lambda: site.direct("plain").invoke({"log": ["direct"]}, {}))
    result = site.run("plain", "t", {"log": ["mine"]})
    assert result.value == {"log": ["mine", "first", "last"]}
    assert site.direct("plain").get_state({}).values["log"].count("mine") == 1
    assert [step.step for step in site.client.steps(result.run.id)] == [1, 2]


def test_a_run_whose_evidence_was_pruned_is_not_applied_again(site, lose_ending):
    site.serve()
    lose_ending(lambda: (site.direct("plain").invoke({}), site.saver.prune()))
    with pytest.raises(RunFailedError, match="whether its input was applied is unknown"):
        site.run("plain", "t", {"log": ["mine"]})
    assert site.direct("plain").get_state({}).values["log"].count("mine") == 1


def test_a_direct_run_before_the_first_commit_is_not_taken_for_this_one(site, monkeypatch):
    real_begin, real_hand_on = RunTable.begin, RunTable.hand_on

    def begin(*arguments):
        monkeypatch.setattr(RunTable, "begin", real_begin)
        real_begin(*arguments)  # The base is recorded, and the delivery then reads as stale.

    def hand_on(*arguments):
        site.direct("plain").invoke({"log": ["direct"]})
        return real_hand_on(*arguments)

    monkeypatch.setattr(RunTable, "begin", begin)
    monkeypatch.setattr(RunTable, "hand_on", hand_on)
    site.serve()
    log = site.run("plain", "t", {"log": ["mine"]}).value["log"]
    assert log == ["direct", "first", "last", "mine", "first", "last"]


def drain(site, graph):
    """A run that a stopping worker has handed on, after the step in flight."""
    worker = site.serve()
    run = site.client.submit(graph, "t", {})
    site.reaches("gate")
    worker.stop()
    beat = "SELECT last_heartbeat FROM forkpoint_queue.procrastinate_workers"
    for _ in range(2):  # It goes on reporting, however long the step takes.
        before = sql(site.url, beat)
        until(lambda before=before: sql(site.url, beat) > before)
    site.open_gate()
    until(lambda: site.client.status(run.id).status == "queued")
    assert site.ran() == ["first", "gate"]
    return run


@pytest.mark.parametrize("graph", ["gated", "nested"])
@pytest.mark.usefixtures("engine")
def test_a_stopping_worker_finishes_its_step_and_hands_the_run_on(site, graph):
    run = drain(site, graph)
    site.serve()
    result = site.wait(run)
    assert (result.value, result.run.crashes) == ({"log": ["first", "gate", "last"]}, 0)
    assert site.ran() == ["first", "gate", "last"]


def test_a_run_that_another_writer_overtook_fails_and_says_so(site):
    run = drain(site, "gated")
    site.direct("plain").update_state({}, {"log": ["edit"]}, as_node="last")
    site.serve()
    with pytest.raises(RunFailedError, match="Another writer moved the thread on"):
        site.wait(run)
    assert site.ran() == ["first", "gate"]


def test_a_job_whose_fetch_was_never_answered_is_found(site, monkeypatch):
    real = JobManager.fetch_job

    async def fetch_job(*arguments):
        if await real(*arguments):
            monkeypatch.setattr(JobManager, "fetch_job", real)

    monkeypatch.setattr(JobManager, "fetch_job", fetch_job)
    site.serve()
    result = site.run("plain", "t", {})
    assert (result.value, result.run.crashes) == ({"log": ["first", "last"]}, 0)


def test_a_worker_whose_row_was_removed_signs_on_again(site):
    site.serve()
    remove = "DELETE FROM forkpoint_queue.procrastinate_workers RETURNING id"
    until(lambda: sql(site.url, remove))
    assert site.run("plain", "t", {}).run.status == "done"


def test_a_node_that_blocks_its_loop_does_not_stop_the_heartbeat(site):
    site.serve()
    run = site.client.submit("blocking", "t", {})
    site.reaches("gate")
    ((began,),) = sql(site.url, "SELECT now()")
    later = """SELECT 1 FROM forkpoint_queue.procrastinate_workers
    WHERE last_heartbeat > %s + interval '0.5 s'"""
    until(lambda: sql(site.url, later, [began]))
    site.open_gate()
    assert site.wait(run).value == {"log": ["gate"]}
