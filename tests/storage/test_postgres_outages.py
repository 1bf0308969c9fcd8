"""PostgreSQL behind a network that loses things, and a server that goes away."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from psycopg_pool import ConnectionPool

from forkpoint.errors import StorageError
from forkpoint.storage.backends.postgres.store import PostgresStore
from forkpoint.storage.contract import Commit, Record, Span, Summary
from support.servers import PostgresServer, sql
from support.stores import Proxy, got, put, remove


@pytest.fixture
def proxy(postgres_server):
    with closing(Proxy(postgres_server.port)) as proxy:
        yield proxy


@pytest.fixture
def rival(postgres_url):
    """A store that reaches the same database directly."""
    with closing(PostgresStore(postgres_url)) as store:
        store.setup()
        yield store


@pytest.fixture
def store(proxy, rival, postgres_server, postgres_url):
    """A store behind the proxy, holding the lease "a" on thread "t"."""
    url = postgres_url.replace(f":{postgres_server.port}/", f":{proxy.port}/")
    with closing(PostgresStore(f"{url}?sslmode=disable&gssencmode=disable")) as store:
        store.acquire("t", "a", 60)
        yield store


def step(number, release=False):
    data = bytes([number])
    return Commit("t", "a", number, data, [Record(0, number, data)], release=release)


def test_each_call_is_one_round_trip(store, proxy):
    full = step(1)._replace(summary=Summary("running"), erase=[Span(5)])
    before = proxy.round_trips
    store.acquire("u", "b", 60)
    store.commit(full)
    store.commit_many([step(2, release=True), Commit("u", "b", 1, b"")])
    store.read("t", [Span(0, n, n) for n in range(100)])
    store.renew([("t", "a"), ("u", "b")], 60)
    store.delete("u", "b")
    assert proxy.round_trips - before == 6


@pytest.mark.parametrize("release", [False, True])
def test_a_commit_whose_answer_is_lost_is_applied_once(store, proxy, release):
    proxy.lose_answer()
    assert store.commit(step(1, release)) is True
    assert (got(store, "t"), proxy.faults) == ([b"\1"], 1)
    assert store.thread("t").lease == (None if release else "a")


@pytest.mark.parametrize("meanwhile", [put, remove])
def test_a_lost_release_is_known_after_other_owners_came_and_went(store, proxy, rival, meanwhile):
    proxy.lose_answer(lambda: [meanwhile(rival, "t") for _ in range(3)])
    assert store.commit(step(1, release=True)) is True
    assert [row.root for row in [store.thread("t")] if row] == ([b""] if meanwhile is put else [])


def test_a_lost_answer_is_known_after_a_takeover(store, proxy, rival):
    proxy.lose_answer(lambda: rival.acquire("t", "b", 60, replacing="a"))
    assert store.commit(step(1)) is True
    assert store.commit(step(2)) is False
    assert got(store, "t") == [b"\1"]


@pytest.mark.parametrize("release", [False, True])
def test_a_commit_that_never_arrived_is_refused_after_a_takeover(store, proxy, rival, release):
    store.commit(step(1))
    proxy.hold_request(lambda: rival.acquire("t", "b", 60, replacing="a"))
    assert store.commit(step(2, release)) is False
    proxy.deliver()
    assert got(store, "t") == [b"\1"]


def test_a_delayed_duplicate_changes_nothing(store, proxy):
    proxy.hold_request()
    assert store.commit(step(1)) is True
    assert store.commit(step(2)) is True
    proxy.deliver()
    assert (store.thread("t").root, got(store, "t")) == (b"\2", [b"\1", b"\2"])


def test_a_lost_delete_is_true_and_spares_a_new_thread(store, proxy, rival):
    proxy.lose_answer(lambda: put(rival, "t", b"new"))
    assert store.delete("t", "a") is True
    assert got(store, "t") == [b"new"]


def test_a_lost_batch_keeps_each_answer(store, proxy):
    proxy.lose_answer()
    assert store.commit_many([step(1, True), Commit("s", "a", 1, b"")]) == [True, False]
    assert proxy.faults == 1


def test_a_lost_acquire_still_takes_the_lease(store, proxy):
    proxy.lose_answer()
    assert store.acquire("t", "b", 60, replacing="a").lease == "b"
    assert proxy.faults == 1


def test_a_frozen_client_holds_no_lock(store, proxy, rival):
    rival.commit(Commit("t", "a", 1, bytes(20_000_000)))
    taken = threading.Event()

    def take_over():
        while rival.acquire("t", "c", 60, replacing="b").lease != "c":
            time.sleep(0.01)
        taken.set()

    proxy.freeze(take_over)
    store.acquire("t", "b", 60, replacing="a")
    assert taken.is_set()


@pytest.fixture(scope="module")
def own_server():
    with PostgresServer() as server:
        yield server


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_commits_ride_out_a_restart(own_server, mode):
    with closing(PostgresStore(own_server.new_database())) as store, ThreadPoolExecutor(1) as pool:
        store.acquire("t", "a", 60)
        restart = pool.submit(own_server.restart, mode)
        count = 0
        while not restart.done() or count < 5:
            count += 1
            assert store.commit(Commit("t", "a", count, b"", [Record(0, count, b"x")]))
        restart.result()
        assert got(store, "t") == [b"x"] * count


def test_retries_end_and_the_store_works_when_the_server_is_back(own_server):
    with closing(PostgresStore(own_server.new_database(), retry_seconds=0.2)) as store:
        put(store, "t", b"x")
        own_server.stop()
        with pytest.raises(StorageError, match="could not be reached"):
            got(store, "t")
        own_server.start()
        assert got(store, "t") == [b"x"]


def test_a_users_pool_of_dead_connections_is_worked_through(postgres_url):
    with ConnectionPool(postgres_url, min_size=5) as pool:
        pool.wait()
        store = PostgresStore(pool)
        put(store, "t", b"x")
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        sql(postgres_url, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
        put(store, "u")
        assert got(store, "t") == [b"x"]
