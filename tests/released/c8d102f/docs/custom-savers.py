import threading
import time

from forkpoint.checkpoint.base import BaseCheckpointSaver, Record, Store, Summary, ThreadRow


class DictStore(Store):
    def __init__(self):
        self.lock = threading.RLock()
        self.rows, self.expiry, self.records = {}, {}, {}

    def holds(self, thread_id, lease):
        return thread_id in self.rows and self.rows[thread_id].lease == lease

    def thread(self, thread_id):
        with self.lock:
            row = self.rows.get(thread_id)
            if row and self.expiry[thread_id] <= time.time():
                return row._replace(lease=None)
            return row

    def acquire(self, thread_id, lease, seconds, replacing=None):
        with self.lock:
            new = ThreadRow(thread_id, None, Summary("done"), time.time(), None)
            row = self.thread(thread_id) or new
            if row.lease in (None, lease, replacing):
                self.rows[thread_id] = row = row._replace(lease=lease)
                self.expiry[thread_id] = time.time() + seconds
            return row

    def renew(self, leases, seconds):
        with self.lock:
            held = [pair for pair in leases if self.holds(*pair)]
            self.expiry.update((thread_id, time.time() + seconds) for thread_id, _ in held)
            return [pair[1] for pair in leases if pair not in held]

    def commit(self, commit):
        with self.lock:
            if not self.holds(commit.thread_id, commit.lease):
                return False
            lanes = self.records.setdefault(commit.thread_id, {})
            for found in self.read(commit.thread_id, commit.erase):
                for record in found:
                    del lanes[record.lane][record.position]
            for record in commit.records:
                lanes.setdefault(record.lane, {})[record.position] = record.data
            row = self.rows[commit.thread_id]._replace(root=commit.root)
            if commit.summary is not None:
                row = row._replace(summary=commit.summary, updated_at=time.time())
            self.rows[commit.thread_id] = row._replace(lease=None) if commit.release else row
            return True

    def delete(self, thread_id, lease):
        with self.lock:
            if not self.holds(thread_id, lease):
                return False
            for table in (self.rows, self.expiry, self.records):
                table.pop(thread_id, None)
            return True

    def read(self, thread_id, spans):
        def find(span):
            lane = self.records.get(thread_id, {}).get(span.lane, {})
            highest = sorted((n for n in lane if span.first <= n <= span.last), reverse=True)
            return [Record(span.lane, n, lane[n]) for n in reversed(highest[: span.limit])]

        with self.lock:
            return [find(span) for span in spans]

    def lanes(self, thread_id):
        with self.lock:
            return sorted(lane for lane, found in self.records.get(thread_id, {}).items() if found)

    def threads(self, query):
        with self.lock:
            rows = [
                row
                for row in map(self.thread, self.rows)
                if row.root is not None
                and query.status in (None, row.summary.status)
                and row.thread_id.startswith(query.prefix)
                and (query.older_than is None or row.updated_at <= time.time() - query.older_than)
                and (query.after is None or (row.updated_at, row.thread_id) < query.after)
            ]
        rows.sort(key=lambda row: (row.updated_at, row.thread_id), reverse=True)
        return rows[: query.limit]


saver = BaseCheckpointSaver(DictStore())  # Pass it to compile(checkpointer=saver).
assert list(saver.list_threads()) == []


import pytest

from forkpoint.testing import StoreContract


class TestDictStore(StoreContract):
    @pytest.fixture
    def store(self):
        return DictStore()
