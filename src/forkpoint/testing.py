"""The storage contract as a pytest suite, for anyone who writes a store."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from random import Random
from threading import Barrier

from forkpoint.storage.contract import (
    LAST_POSITION,
    Commit,
    Record,
    Span,
    Status,
    Summary,
    ThreadQuery,
    ThreadRow,
    ThreadStore,
)

__all__ = ["StoreContract"]

_LONG = 600.0
_AWKWARD_IDS = (
    *("a", "A", "a ", "a%", "a_", "ab", "a\\", "a'; --", 'a"', "b", "1", "01", "1.0", "1e0"),
    *("\xe9", "e\u0301", "\ud7ff", "\ue000", "\uffff", "\U0001f600", "\U0010ffff", "\U0010ffffz"),
    "\U0001f600" * 255,
)


def _write(store: ThreadStore, thread_id: str, *records: Record, status: Status = "done") -> None:
    lease = f"writer of {thread_id}"
    assert store.acquire(thread_id, lease, _LONG).lease == lease
    commit = Commit(thread_id, lease, 1, b"root", records, Summary(status), release=True)
    assert store.commit(commit) is True


def _row(store: ThreadStore, thread_id: str = "t") -> ThreadRow:
    row = store.thread(thread_id)
    assert row is not None
    return row


def _positions(store: ThreadStore, *spans: Span) -> list[list[int]]:
    return [[record.position for record in found] for found in store.read("t", spans)]


def _ids(store: ThreadStore, query: ThreadQuery) -> list[str]:
    return [row.thread_id for row in store.threads(query)]


def _let_run_out(store: ThreadStore, lease: str) -> None:
    store.acquire("t", lease, 0.01)
    time.sleep(0.05)


class StoreContract:
    """Subclass it as `Test...`, with a pytest fixture `store` that gives a new, empty store.

    Example:
        class TestMyStore(StoreContract):
            @pytest.fixture
            def store(self, tmp_path):
                return MyStore(tmp_path)
    """

    # Leases

    def test_acquire_creates_a_row_without_a_root(self, store: ThreadStore) -> None:
        row = store.acquire("t", "a", _LONG)
        assert row == ThreadRow("t", None, Summary("done"), row.updated_at, "a")
        assert store.thread("t") == row
        assert store.threads(ThreadQuery()) == []

    def test_acquire_returns_what_was_committed(self, store: ThreadStore) -> None:
        _write(store, "t", status="paused")
        assert store.acquire("t", "a", _LONG) == _row(store)
        assert _row(store)[1:3] == (b"root", Summary("paused"))

    def test_a_held_lease_is_refused_to_others_only(self, store: ThreadStore) -> None:
        store.acquire("t", "a", _LONG)
        assert store.acquire("t", "b", _LONG).lease == "a"
        assert store.acquire("t", "a", _LONG).lease == "a"
        assert store.acquire("other", "b", _LONG).lease == "b"

    def test_replacing_must_name_the_holder(self, store: ThreadStore) -> None:
        store.acquire("t", "a", _LONG)
        assert store.acquire("t", "b", _LONG, replacing="c").lease == "a"
        assert store.acquire("t", "b", _LONG, replacing="a").lease == "b"
        assert store.acquire("t", "c", _LONG, replacing="a").lease == "b"

    def test_a_lease_runs_out_in_a_shared_store(self, store: ThreadStore) -> None:
        _let_run_out(store, "a")
        assert _row(store).lease == (None if store.shared else "a")
        assert store.acquire("t", "b", _LONG).lease == ("b" if store.shared else "a")

    def test_a_refused_acquire_leaves_the_lease_as_long_as_it_was(self, store: ThreadStore) -> None:
        store.acquire("t", "a", _LONG)
        _let_run_out(store, "b")
        assert _row(store).lease == "a"

    def test_a_lease_that_ran_out_commits_until_it_is_taken(self, store: ThreadStore) -> None:
        _let_run_out(store, "a")
        assert store.commit(Commit("t", "a", 1, b"late")) is True
        assert _row(store).root == b"late"

    def test_renew_extends_a_lease_that_ran_out(self, store: ThreadStore) -> None:
        _let_run_out(store, "a")
        assert store.renew([("t", "a")], _LONG) == []
        assert store.acquire("t", "b", _LONG).lease == "a"

    def test_renew_returns_the_leases_that_were_lost(self, store: ThreadStore) -> None:
        for name in ("kept", "taken", "released"):
            store.acquire(name, f"{name} lease", _LONG)
        store.acquire("taken", "thief", _LONG, replacing="taken lease")
        store.commit(Commit("released", "released lease", 1, b"", release=True))
        leases = [(name, f"{name} lease") for name in ("missing", "kept", "released", "taken")]
        assert sorted(store.renew(leases, _LONG)) == [leases[n][1] for n in (0, 2, 3)]
        assert _row(store, "released").lease is None
        assert store.thread("missing") is None
        assert store.renew([], _LONG) == []

    def test_one_of_many_racers_gets_the_lease(self, store: ThreadStore) -> None:
        start = Barrier(6)

        def race(lease: str) -> list[str | None]:
            start.wait(60)
            return [store.acquire(f"t{n}", lease, _LONG).lease for n in range(15)]

        with ThreadPoolExecutor(6) as pool:
            seen = list(pool.map(race, "abcdef"))
        assert seen == [[_row(store, f"t{n}").lease for n in range(15)]] * 6

    # Commits

    def test_a_commit_without_the_lease_changes_nothing(self, store: ThreadStore) -> None:
        _write(store, "t", Record(1, 0, b"kept"))
        store.acquire("t", "a", _LONG)
        before = store.acquire("t", "b", _LONG, replacing="a")
        stale = Commit("t", "a", 1, b"x", [Record(2, 0, b"x")], Summary("failed"), [Span(1)], True)
        assert store.commit(stale) is False
        assert store.thread("t") == before
        assert store.read("t", [Span(1), Span(2)]) == [[Record(1, 0, b"kept")], []]

    def test_a_commit_does_not_create_a_thread(self, store: ThreadStore) -> None:
        assert store.commit(Commit("t", "a", 1, b"root")) is False
        assert store.thread("t") is None

    def test_release_ends_the_lease(self, store: ThreadStore) -> None:
        store.acquire("t", "a", _LONG)
        assert store.commit(Commit("t", "a", 1, b"one", release=True)) is True
        assert store.commit(Commit("t", "a", 2, b"two")) is False
        assert (_row(store).root, _row(store).lease) == (b"one", None)

    def test_each_lease_numbers_its_commits_from_one(self, store: ThreadStore) -> None:
        for lease, replacing, release in (("a", None, True), ("b", None, False), ("c", "b", True)):
            store.acquire("t", lease, _LONG, replacing)
            for number in (1, 2):
                root = f"{lease}{number}".encode()
                assert store.commit(
                    Commit("t", lease, number, root, release=release and number > 1)
                )
                assert _row(store).root == root

    def test_the_summary_changes_only_when_given(self, store: ThreadStore) -> None:
        store.acquire("t", "a", _LONG)
        store.commit(Commit("t", "a", 1, b"1", summary=Summary("failed", "007", "it's \u2603\n%s")))
        first = _row(store)
        assert first.summary == Summary("failed", "007", "it's \u2603\n%s")
        time.sleep(0.02)
        store.commit(Commit("t", "a", 2, b"2"))
        store.renew([("t", "a")], _LONG)
        assert store.acquire("t", "a", _LONG) == first._replace(root=b"2")
        store.commit(Commit("t", "a", 3, b"3", summary=Summary("done")))
        assert _row(store).summary == Summary("done", None, None)
        assert _row(store).updated_at > first.updated_at

    def test_erase_removes_its_spans_and_no_more(self, store: ThreadStore) -> None:
        records = [Record(lane, n, b"x") for lane in (1, 2, 3) for n in range(5)]
        _write(store, "t", *records)
        _write(store, "other", *records)
        store.acquire("t", "a", _LONG)
        erase = [Span(1, 1, 2), Span(1, 4, 4), Span(2), Span(9)]
        assert store.commit(Commit("t", "a", 1, b"", [Record(1, 5, b"new")], erase=erase))
        assert _positions(store, Span(1), Span(2), Span(3)) == [[0, 3, 5], [], [0, 1, 2, 3, 4]]
        assert store.lanes("t") == [1, 3]
        assert store.read("other", [Span(2)]) == [records[5:10]]

    def test_commit_many_answers_for_each_commit(self, store: ThreadStore) -> None:
        for name in "cab":
            store.acquire(name, name, _LONG)
        commits = [
            Commit("c", "c", 1, b"c", [Record(1, 0, b"c")], release=True),
            Commit("a", "stale", 1, b"a", [Record(1, 0, b"a")]),
            Commit("b", "b", 1, b"b", summary=Summary("running", "node")),
        ]
        assert store.commit_many(commits) == [True, False, True]
        assert [_row(store, name).root for name in "abc"] == [None, b"b", b"c"]
        assert [store.lanes(name) for name in "abc"] == [[], [], [1]]
        assert [_row(store, name).lease for name in "abc"] == ["a", "b", None]
        assert store.commit_many([]) == []

    def test_a_reader_never_sees_half_a_commit(self, store: ThreadStore) -> None:
        def write() -> None:
            for n in range(1, 60):
                records = [Record(lane, n, b"x") for lane in (1, 2)]
                assert store.commit(Commit("t", "a", n, bytes([n]), records))

        store.acquire("t", "a", _LONG)
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(write)
            while not writing.done():
                root = _row(store).root or b"\0"
                first, second = _positions(store, Span(1), Span(2))
                assert first == second
                assert len(first) >= root[0]
            writing.result()

    def test_delete_needs_the_lease_and_removes_everything(self, store: ThreadStore) -> None:
        _write(store, "other", Record(1, 0, b"other"))
        _write(store, "t", Record(1, 0, b"old"))
        store.acquire("t", "a", _LONG)
        assert store.delete("t", "b") is False
        assert store.lanes("t") == [1]
        assert store.delete("t", "a") is True
        assert store.thread("t") is None
        assert store.delete("t", "a") is False
        assert store.commit(Commit("t", "a", 1, b"")) is False
        assert store.acquire("t", "c", _LONG).root is None
        assert store.lanes("t") == []
        assert store.read("other", [Span(1)]) == [[Record(1, 0, b"other")]]

    # Reading

    def test_an_empty_store_reads_as_empty(self, store: ThreadStore) -> None:
        assert store.thread("t") is None
        assert store.threads(ThreadQuery()) == []
        assert store.lanes("t") == []
        assert store.read("t", [Span(0), Span(1)]) == [[], []]
        assert store.read("t", []) == []

    def test_bytes_come_back_exactly(self, store: ThreadStore) -> None:
        values = [b"", b"\0", b"12", bytes(range(256)), Random(0).randbytes(3_000_000)]
        store.acquire("t", "a", _LONG)
        for n, data in enumerate(values):
            store.commit(Commit("t", "a", n + 1, data, [Record(0, n, data)]))
            assert _row(store).root == data
            assert store.acquire("t", "a", _LONG).root == data
        [found] = store.read("t", [Span(0)])
        assert [record.data for record in found] == values
        assert {type(record.data) for record in found} == {type(_row(store).root)} == {bytes}

    def test_addresses_use_all_64_bits(self, store: ThreadStore) -> None:
        lanes = [-(2**63), -1, 0, 2**53, 2**53 + 1, 2**63 - 1]
        positions = [0, 2**53, 2**53 + 1, LAST_POSITION]
        expected = [[Record(lane, n, b"x") for n in positions] for lane in lanes]
        _write(store, "t", *reversed([record for lane in expected for record in lane]))
        assert store.lanes("t") == lanes
        assert store.read("t", [Span(lane) for lane in lanes]) == expected

    def test_spans_are_inclusive_and_a_limit_keeps_the_highest(self, store: ThreadStore) -> None:
        _write(store, "t", *(Record(1, n, b"x") for n in (8, 2, 6, 4)))
        assert _positions(store, Span(1, 4, 6), Span(1, 5, 5), Span(1, 6, 4)) == [[4, 6], [], []]
        assert _positions(store, Span(1, limit=2), Span(1, last=7, limit=2)) == [[6, 8], [4, 6]]
        assert _positions(store, Span(1, limit=0), Span(1, 5, limit=9)) == [[], [6, 8]]
        assert _positions(store, Span(1, 8), Span(2), Span(1, 8)) == [[8], [], [8]]

    def test_thousands_of_records_and_spans_in_one_call(self, store: ThreadStore) -> None:
        records = [Record(n % 7, n, str(n).encode()) for n in range(5000)]
        _write(store, "t", *records)
        spans = [Span(lane, n, n) for lane, n, _ in records]
        assert store.read("t", spans) == [[record] for record in records]

    def test_what_was_read_is_not_changed_by_later_commits(self, store: ThreadStore) -> None:
        _write(store, "t", Record(1, 0, b"x"))
        found = store.read("t", [Span(1)])
        _write(store, "t", Record(1, 1, b"y"))
        assert found == [[Record(1, 0, b"x")]]

    def test_thread_ids_are_exact_text(self, store: ThreadStore) -> None:
        for thread_id in _AWKWARD_IDS:
            _write(store, thread_id, Record(0, 0, thread_id.encode()))
        for thread_id in _AWKWARD_IDS:
            assert _row(store, thread_id).thread_id == thread_id
            assert store.read(thread_id, [Span(0)]) == [[Record(0, 0, thread_id.encode())]]

    # Listing

    def test_threads_are_paged_newest_first(self, store: ThreadStore) -> None:
        statuses: list[Status] = ["running", "paused", "failed", "done"]
        for thread_id in _AWKWARD_IDS:
            store.acquire(thread_id, "a", _LONG)
        store.commit_many(  # In one call, so that some stores give them all the same time.
            [
                Commit(thread_id, "a", 1, b"", summary=Summary(statuses[n % 4]))
                for n, thread_id in enumerate(_AWKWARD_IDS)
            ]
        )
        _write(store, "newest")
        rows = [_row(store, thread_id) for thread_id in (*_AWKWARD_IDS, "newest")]
        rows.sort(key=lambda row: (row.updated_at, row.thread_id), reverse=True)
        assert store.threads(ThreadQuery()) == rows
        after = None
        for start in range(0, len(rows), 5):
            page = store.threads(ThreadQuery(after=after, limit=5))
            assert page == rows[start : start + 5]
            after = (page[-1].updated_at, page[-1].thread_id)
        assert store.threads(ThreadQuery(after=after)) == []

    def test_a_prefix_is_literal_and_case_sensitive(self, store: ThreadStore) -> None:
        for thread_id in _AWKWARD_IDS:
            _write(store, thread_id)
        for prefix in (*_AWKWARD_IDS, "%", "_", "*", "e", ""):
            expected = {thread_id for thread_id in _AWKWARD_IDS if thread_id.startswith(prefix)}
            assert set(_ids(store, ThreadQuery(prefix=prefix))) == expected

    def test_filters_combine(self, store: ThreadStore) -> None:
        _write(store, "x1", status="failed")
        _write(store, "x2", status="paused")
        _write(store, "y1", status="failed")
        time.sleep(0.05)
        assert _ids(store, ThreadQuery(status="failed")) == ["y1", "x1"]
        assert _ids(store, ThreadQuery(status="failed", prefix="x", older_than=0.01)) == ["x1"]
        assert _ids(store, ThreadQuery(older_than=0.01, limit=2)) == ["y1", "x2"]
        assert _ids(store, ThreadQuery(older_than=_LONG)) == []
        assert _ids(store, ThreadQuery(status="running")) == []

    # Upkeep

    def test_setup_and_reclaim_keep_the_data(self, store: ThreadStore) -> None:
        store.reclaim()
        store.setup()
        _write(store, "t", Record(1, 0, b"kept"))
        store.acquire("t", "a", _LONG)
        store.setup()
        store.reclaim()
        assert store.read("t", [Span(1)]) == [[Record(1, 0, b"kept")]]
        assert store.commit(Commit("t", "a", 1, b"")) is True
