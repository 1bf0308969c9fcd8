"""A thread store that encrypts what it hands to another."""

from __future__ import annotations

from collections.abc import Sequence

from forkpoint.errors import DamagedRecordError, EncryptionKeyError, StorageError
from forkpoint.storage.backends.encrypted_columns import RECORD, ROOT, THREAD_ERROR
from forkpoint.storage.contract import Commit, Record, Span, ThreadQuery, ThreadRow, ThreadStore
from forkpoint.storage.encryption import Keys
from forkpoint.storage.framing import Undecrypted, new_tuple
from forkpoint.storage.records import LABELS_LANE


class EncryptedStore(ThreadStore):
    """Encrypts records. One that does not decrypt raises when it is unsealed, like any damage.

    So one bad thread stops no listing, and can still be released and deleted.
    """

    def __init__(self, inner: ThreadStore, keys: Keys) -> None:
        self.inner, self.keys = inner, keys
        self.blocking, self.shared = inner.blocking, inner.shared
        self.connections = inner.connections
        if use_keys := getattr(inner, "use_keys", None):
            use_keys(keys)

    def __repr__(self) -> str:
        return f"<encrypted {self.inner!r}>"

    def acquire(
        self, thread_id: str, lease: str, seconds: float, replacing: str | None = None
    ) -> ThreadRow:
        return self._row(self.inner.acquire(thread_id, lease, seconds, replacing))

    def renew(self, leases: Sequence[tuple[str, str]], seconds: float) -> list[str]:
        return self.inner.renew(leases, seconds)

    def commit(self, commit: Commit) -> bool:
        return self.inner.commit(self._encrypted(commit))

    def commit_many(self, commits: Sequence[Commit]) -> list[bool]:
        return self.inner.commit_many([self._encrypted(commit) for commit in commits])

    def delete(self, thread_id: str, lease: str) -> bool:
        return self.inner.delete(thread_id, lease)

    def read(self, thread_id: str, spans: Sequence[Span]) -> list[list[Record]]:
        prefix, decrypt = RECORD.context(thread_id), self._decrypted

        def opened(lane: int, position: int, data: bytes) -> Record:
            data = decrypt(data, b"%b\0%d\0%d" % (prefix, lane, position), thread_id)
            return new_tuple(Record, (lane, position, data))

        return [
            [opened(*record) for record in records if record[0] != LABELS_LANE]
            for records in self.inner.read(thread_id, spans)
        ]

    def lanes(self, thread_id: str) -> list[int]:
        return self.inner.lanes(thread_id)

    def thread(self, thread_id: str) -> ThreadRow | None:
        row = self.inner.thread(thread_id)
        return row and self._row(row)

    def threads(self, query: ThreadQuery) -> list[ThreadRow]:
        return [self._row(row) for row in self.inner.threads(query)]

    def refuse_unimported(self, thread_id: str) -> None:
        self.inner.refuse_unimported(thread_id)

    def setup(self) -> None:
        self.inner.setup()

    def reclaim(self) -> None:
        self.inner.reclaim()

    def close(self) -> None:
        self.inner.close()

    def _encrypted(self, commit: Commit) -> Commit:
        thread_id, lease, number, root, records, summary, erase, release = commit
        prefix, encrypt = RECORD.context(thread_id), self.keys.encrypt
        encrypted = []
        for lane, position, data in records:
            if type(data) is Undecrypted:  # It is bound to its old place, and would be lost here.
                raise data.error
            # A label's position is a digest, from which its value could be guessed.
            if lane != LABELS_LANE:
                data = encrypt(data, b"%b\0%d\0%d" % (prefix, lane, position))  # noqa: PLW2901
                encrypted.append(new_tuple(Record, (lane, position, data)))
        root = root.stored if type(root) is Undecrypted else encrypt(root, ROOT.context(thread_id))
        if summary is not None and summary.error is not None:
            error = self.keys.encrypt_text(summary.error, THREAD_ERROR.context(thread_id))
            summary = summary._replace(error=error)
        fields = thread_id, lease, number, root, encrypted, summary, erase, release
        return new_tuple(Commit, fields)

    def _decrypted(self, data: bytes, context: bytes, thread_id: str) -> bytes:
        try:
            return self.keys.decrypt(data, context, f"A record of thread {thread_id!r}")
        except (DamagedRecordError, EncryptionKeyError) as error:
            return Undecrypted.of(data, error)

    def _row(self, row: ThreadRow) -> ThreadRow:
        thread_id, root, summary = row[:3]
        if root is not None:
            root = self._decrypted(root, ROOT.context(thread_id), thread_id)
        if summary.error is not None:
            try:
                context = THREAD_ERROR.context(thread_id)
                text = self.keys.decrypt_text(summary.error, context, "Its error")
            except StorageError as error:
                text = str(error)
            summary = summary._replace(error=text)
        return row._replace(root=root, summary=summary)


def keys_of(store: ThreadStore) -> Keys | None:
    return store.keys if isinstance(store, EncryptedStore) else None


def backend_of(store: ThreadStore) -> ThreadStore:
    return store.inner if isinstance(store, EncryptedStore) else store


def secrets_of(store: ThreadStore) -> Sequence[bytes] | None:
    """The `encryption_key` that gives something else the same keys."""
    return store.keys.secrets if isinstance(store, EncryptedStore) else None
