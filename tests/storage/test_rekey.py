import os
import shutil
import signal
from pathlib import Path

import pytest

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.errors import DamagedRecordError, EncryptionKeyError, StorageError
from forkpoint.storage.backends import key_table, rekey
from forkpoint.timeline import Timeline
from support.encryption import NEW, OLD, marker, opened, plant, readable, sql
from support.stores import fork

FORMAT_1 = Path(__file__).parent.parent / "formats/1/threads.sqlite"


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(key_table, "RECHECK_SECONDS", 0)
    monkeypatch.setattr(rekey, "_PAGE_ROWS", 7)


def contents(location, key):
    with Timeline(location, encryption_key=key) as timeline:
        threads = timeline.threads()
        return threads, [timeline.show(thread.thread_id) for thread in threads]


@pytest.mark.parametrize("old", [None, OLD], ids=["from plain", "from a key"])
def test_it_can_be_killed_at_any_point_and_run_again(location, old):
    with opened(location, old) as saver:
        for thread_id in "abc":
            plant(saver, thread_id)
    before, keys = contents(location, old), [NEW, OLD] if old else NEW

    def until_killed(enough):
        def progress(count):
            if count >= enough:
                os.kill(os.getpid(), signal.SIGKILL)

        opened(location, keys).rekey(progress)

    for enough in (1, 10):
        assert not fork(until_killed, enough)()
        assert contents(location, keys) == before
        with pytest.raises(EncryptionKeyError):
            contents(location, old)

    with opened(location, keys) as saver:
        report = saver.rekey()
        assert (bool(report.encrypted), bool(report.rotated)) == (not old, bool(old))
        assert saver.rekey()[1:] == (0, 0)
    assert contents(location, NEW) == before
    assert readable(location) == set()
    with Timeline(location, encryption_key=NEW) as timeline:
        assert len(timeline.threads(where={"user": marker("label")})) == 3


def test_runs_go_on_while_the_key_is_replaced(location):
    with opened(location, OLD) as stale, opened(location, [NEW, OLD]) as current:
        plant(stale)
        names = iter("abc")

        def run_meanwhile(_):
            if name := next(names, None):
                plant(current, name)
                Timeline(current, plant(MemorySaver())).fork("t@fail", name, set={"text": "fine"})

        current.rekey(run_meanwhile)
        with pytest.raises(EncryptionKeyError, match="not given"):
            plant(stale, "late")
    threads, _ = contents(location, NEW)
    assert len(threads) == 4
    with Timeline(location, encryption_key=NEW) as timeline:
        assert [timeline.show(f"t@{name}").state["text"] for name in "abc"] == ["fine"] * 3


def test_it_does_not_retire_a_key_that_is_still_written_with(tmp_path):
    location = str(tmp_path / "threads.db")
    with opened(location, [OLD, NEW]) as stale, opened(location, [NEW, OLD]) as current:
        plant(stale)
        pages = iter(range(10_000))

        def write_meanwhile(_):
            if next(pages) % 2:
                stale.delete_thread("late")
                plant(stale, "late")

        with pytest.raises(StorageError, match="keeps writing"):
            current.rekey(write_meanwhile)
    assert len(contents(location, [NEW, OLD])[0]) == 2


def test_a_damaged_value_is_reported_and_keeps_the_old_key(location):
    with opened(location, OLD) as saver:
        plant(saver, "good")
        plant(saver, "bad")
    sql(location, "UPDATE forkpoint_threads SET root = substr(root, 1, 40) WHERE thread_id = 'bad'")
    with opened(location, [NEW, OLD]) as saver:
        with pytest.raises(DamagedRecordError, match=r"1 value.* \['bad'\]"):
            saver.rekey()
        with pytest.raises(EncryptionKeyError):
            contents(location, NEW)
        saver.delete_thread("bad")
        saver.rekey()
    assert len(contents(location, NEW)[0]) == 1


def test_it_encrypts_a_database_of_format_1(tmp_path):
    location = str(shutil.copy(FORMAT_1, tmp_path / "old.db"))
    before = contents(location, None)
    with opened(location, NEW) as saver:
        saver.rekey()
    assert contents(location, NEW) == before
