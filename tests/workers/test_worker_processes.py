"""Workers in processes of their own, killed and frozen at chosen points."""

import signal

import pytest

from forkpoint.workers import RunFailedError
from support.servers import PostgresServer, sql
from support.workers import Site, until

WHOLE = {"log": ["mine", "first", "gate", "last"]}


def records_of(site):
    return sql(site.url, "SELECT * FROM forkpoint_records ORDER BY thread, lane, pos")


@pytest.mark.parametrize("point", ["begin+", "gate", "end"])
@pytest.mark.usefixtures("engine")
def test_the_input_is_applied_once_wherever_its_worker_is_killed(site, point):
    victim = site.spawn("gated", WORKER_FAULT="" if point == "gate" else f"{point} SIGKILL")
    run = site.client.submit("gated", "t", {"log": ["mine"]})
    behind = site.client.submit("gated", "t", {"log": ["next"]})
    if point == "gate":
        site.reaches("gate")
        victim.kill()
    site.open_gate()
    assert victim.wait() == -signal.SIGKILL
    site.serve()
    result = site.wait(run)
    assert (result.value, result.run.crashes) == (WHOLE, 1)
    assert site.wait(behind).value["log"][4:] == ["next", "first", "gate", "last"]
    assert site.ran().count("gate") == (3 if point == "gate" else 2)
    assert site.ran().count("first") == site.ran().count("last") == 2


@pytest.mark.parametrize("point", ["submission+", "begin+", "gate"])
def test_a_woken_zombie_writes_nothing(site, point):
    zombie = site.spawn("gated", WORKER_FAULT="" if point == "gate" else f"{point} SIGSTOP")
    run = site.client.submit("gated", "t", {"log": ["mine"]})
    if point == "gate":
        site.reaches("gate")
        zombie.send_signal(signal.SIGSTOP)
    else:
        until((site.folder / "signalled").exists)
    heir = site.serve()
    until(lambda: site.client.status(run.id).crashes)
    site.open_gate()
    result, records = site.wait(run), records_of(site)
    assert result.value == WHOLE
    heir.stop()
    zombie.send_signal(signal.SIGCONT)
    until(lambda: zombie.logged("run_lost"))
    assert (site.wait(run), records_of(site)) == (result, records)
    assert site.ran().count("first") == site.ran().count("last") == 1
    assert site.run("gated", "later", {}).run.worker.endswith(f":{zombie.pid}")


def test_a_run_that_kills_workers_fails_and_its_neighbour_does_not(site):
    options = ("--lease", "1", "--max-tries", "3")
    worker = site.spawn("killing", "gated", options=options)
    neighbour = site.client.submit("gated", "other", {"log": ["mine"]})
    poison = site.client.submit("killing", "t", {})
    for life in (1, 2):
        site.reaches("gate", "other", times=life)
        site.reaches("kill", times=life)
        (site.folder / "fuse").touch()
        worker.wait()
        worker = site.spawn("killing", "gated", options=options)
    # Both have now lost two workers, so this one takes either, and keeps putting the other back.
    until(
        lambda: sql(site.url, "SELECT 1 FROM forkpoint_queue.procrastinate_jobs WHERE attempts > 4")
    )
    assert sorted(run.status for run in site.client.list_runs()) == ["queued", "running"]
    site.open_gate()
    (site.folder / "fuse").touch()
    worker.wait()
    site.serve()
    assert site.wait(neighbour).value == WHOLE
    with pytest.raises(RunFailedError, match="given up after 3 tries"):
        site.wait(poison)
    assert site.ran() == ["first", "kill", "kill", "kill"]
    assert site.run("plain", "t", {}).run.status == "done"


@pytest.mark.usefixtures("engine")
def test_sigterm_hands_the_run_on_and_the_logs_say_what_ran(site):
    worker = site.spawn("gated")
    run = site.client.submit("gated", "t", {"log": ["mine"]})
    site.reaches("gate")
    worker.terminate()
    until(lambda: worker.logged("worker_stopping"))
    site.open_gate()
    assert worker.wait() == 0
    assert (site.client.status(run.id).status, site.ran()) == ("queued", ["first", "gate"])
    inside = [record for record in worker.records() if record.get("run_id") == run.id]
    assert {(record["thread_id"], record["graph"]) for record in inside} == {("t", "gated")}
    assert [(r["step"], r["message"]) for r in inside[1:4]] == [
        (1, "Connecting to postgresql://app:***@db/shop"),
        (1, "first ended"),
        (2, "gate ended"),
    ]
    site.serve()
    assert site.wait(run).value == WHOLE


@pytest.mark.postgres
def test_a_worker_outlasts_a_database_restart_and_never_shows_its_password(tmp_path):
    with PostgresServer() as server:
        sql(server.url, "CREATE ROLE app LOGIN PASSWORD 'open-sesame'")
        sql(server.url, "ALTER DATABASE postgres OWNER TO app; GRANT ALL ON SCHEMA public TO app")
        url = server.url.replace("postgres@", "app:open-sesame@")
        with Site(url, tmp_path) as site:
            worker = site.spawn("gated", options=("--lease", "3", "--log-level", "debug"))
            run = site.client.submit("gated", "t", {"log": ["mine"]})
            site.reaches("gate")
            server.stop()
            site.open_gate()
            until(lambda: "Could not listen" in str(worker.records()))
            server.start()
            result = site.wait(run)
            assert (result.value, result.run.crashes) == (WHOLE, 0)
            assert site.ran() == ["first", "gate", "last"]
            until(lambda: sql(url, "SELECT 1 FROM pg_stat_activity WHERE query ~ '^LISTEN'"))
            assert site.run("gated", "after", {}).run.status == "done"
            assert "sesame" not in str(worker.records())
            site.url = url.replace("open-sesame", "wrong-sesame")
            refused = site.command("runs", code=1).stderr
            assert "refused the connection" in refused
            assert "sesame" not in refused
