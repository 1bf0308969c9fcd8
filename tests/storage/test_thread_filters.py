"""Finding threads by time, by their runs' metadata and by their errors."""

from datetime import UTC, date, datetime, timedelta

import pytest

from forkpoint.checkpoint.base import BaseCheckpointSaver, ThreadStore
from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.storage import thread_filter
from forkpoint.storage.backends import sql
from forkpoint.storage.backends.memory import MemoryStore
from forkpoint.storage.contract import Span
from forkpoint.storage.labels import labels_of
from forkpoint.storage.records import LABELS_LANE
from forkpoint.timeline import Timeline
from support import attached, durability
from support.durability import says


@pytest.fixture(params=[durability.chain, attached.chain], ids=["ours", "langgraph"])
def chain(request):
    return request.param


def run(graph, thread_id, **metadata):
    return graph.invoke(
        {"log": []}, {"configurable": {"thread_id": thread_id}, "metadata": metadata}
    )


def found(saver, **filters):
    return sorted(info.thread_id for info in saver.list_threads(**filters))


def test_threads_are_found_by_the_metadata_of_any_run(saver, chain, monkeypatch):
    monkeypatch.delattr(thread_filter, "scan_labels")  # Only the index can answer.
    graph = chain(saver, a=says("a"))
    run(graph, "a", user="ann", tier=1, beta=True)
    run(graph, "b", user="bob", tier=1, big=2**70)
    run(graph, "b", user="ann", tier=2)
    run(graph, "b", user="bob", tier=1)
    run(graph, "c")
    assert found(saver, where={"user": "ann"}) == ["a", "b"]
    assert found(saver, where={"user": "bob", "tier": "1"}) == ["b"]
    assert found(saver, where={"beta": True}) == found(saver, where={"beta": "true"}) == ["a"]
    assert found(saver, where={"big": str(2**70)}) == ["b"]
    assert found(saver, where={"user": "bob", "beta": True}) == []
    assert found(saver, where={"user": "Ann"}) == found(saver, where={"beta": 1}) == []
    assert found(saver, where={"tier": 1}, prefix="b", status="done") == ["b"]
    assert found(saver, where={"tier": 1}, prefix="\0") == []
    assert found(saver, where={}) == ["a", "b", "c"]


def test_the_index_follows_copies_exports_prunes_and_deletes(saver, chain, tmp_path):
    graph, timeline = chain(saver, a=says("a")), Timeline(saver)
    run(graph, "t", user="ann")
    run(graph, "t", user="bob")
    saver.copy_thread("t", "copy")
    timeline.export("t", tmp_path / "whole")
    timeline.import_file(tmp_path / "whole", "imported")
    timeline.export("t", tmp_path / "redacted", redact=["user"])
    timeline.import_file(tmp_path / "redacted", "redacted")
    saver.prune(["t"])
    assert found(saver, where={"user": "ann"}) == ["copy", "imported", "t"]
    saver.delete_thread("t")
    run(graph, "t", user="bob")
    assert [t.thread_id for t in timeline.threads(where={"user": "ann"})] == ["imported", "copy"]


@pytest.mark.parametrize("most_sorted", [3, 2000])
def test_a_common_value_is_listed_in_order_page_by_page(saver, monkeypatch, most_sorted):
    monkeypatch.setattr(sql, "_MOST_SORTED", most_sorted)
    graph = durability.chain(saver, a=says("a"))
    for n in range(130):
        run(graph, f"t{n:03}", kept=n % 10 > 0)
    everything = [info.thread_id for info in saver.list_threads()]
    wanted = [thread_id for thread_id in everything if thread_id[-1] != "0"]
    assert [info.thread_id for info in saver.list_threads(where={"kept": True})] == wanted


def test_a_sql_store_offers_only_the_threads_that_match(tmp_path):
    with SqliteSaver.from_conn_string(tmp_path / "threads.db") as saver:
        for name in "abc":
            run(durability.chain(saver, a=says("a")), name, user=name)
        rows = saver.store.labeled_threads(sql.ThreadQuery(), [*labels_of({"user": "b"})])
    assert [row.thread_id for row in rows] == ["b"]


def test_only_new_metadata_is_written_and_a_store_needs_nothing_new(chain):
    written = []

    class Store(MemoryStore):
        labeled_threads = ThreadStore.labeled_threads

        def commit(self, commit):
            _, _, _, _, records, _, _, _ = commit
            written.extend(record for record in records if record.lane == LABELS_LANE)
            return super().commit(commit)

    saver = BaseCheckpointSaver(Store())
    graph = chain(saver, a=says("a"), b=says("b"))
    for _ in range(3):
        run(graph, "t", user="ann", __hidden="x", api_key="k")
    assert len(written) == 1
    assert saver.store.read("t", [Span(LABELS_LANE)]) == [written]
    assert found(saver, where={"user": "ann"}) == ["t"]
    assert labels_of({"__hidden": "x"}) == set()


def test_since_takes_an_age_a_date_or_a_time(saver):
    graph = durability.chain(saver, a=says("a"))
    run(graph, "old")
    run(graph, "new")
    new, old = (info.updated_at for info in saver.list_threads())
    assert found(saver, since=old + (new - old) / 2) == ["new"]
    assert found(saver, since=timedelta(days=1)) == found(saver, since=date.min) == ["new", "old"]
    assert found(saver, since=datetime.now(UTC) + timedelta(days=1)) == []


def test_a_search_covers_the_whole_error_and_its_causes(saver, chain):
    def fail(state):
        try:
            raise ConnectionError("Pool " + "exhausted")
        except ConnectionError as cause:
            raise ValueError("No refund.\nThe ledger is " + "locked.") from cause

    run(chain(saver, a=says("a")), "fine")
    with pytest.raises(ValueError, match="No refund"):
        run(chain(saver, inner=chain(None, pay=fail)), "broken")
    for text in ("no refund", "LEDGER is locked", "ConnectionError: pool exhausted", "brok"):
        assert found(saver, search=text) == ["broken"], text
    for text in ("raise ", "most recent call", "test_thread_filters", "direct cause"):
        assert found(saver, search=text) == [], text


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"since": "7d"}, r"timedelta\(days=7\), not '7d'"),
        ({"since": timedelta(days=-1)}, "not negative"),
        ({"where": "user=ann"}, "where is a dict"),
        ({"where": {"__context": "x"}}, "does not start with '__'"),
        ({"where": {"tags": ["a"]}}, r"where\['tags'\] is a list"),
    ],
)
def test_a_bad_filter_is_refused(filters, message):
    with pytest.raises(ValueError, match=message):
        MemorySaver().list_threads(**filters)
