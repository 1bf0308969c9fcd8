"""A thread as one file. docs/export-format.md describes it.

The file's MessagePack map has `thread_id`, `summary` as [status, node, error], the `redacted` keys,
the thread's `root` record, and `records`, each as [lane, position, bytes], in rising order. Records
are copied as they are, so checkpoint, task and interrupt ids survive. Redaction encodes each record
again at the same address.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, get_args

import msgpack
import zstandard

from forkpoint.codec.limits import guards
from forkpoint.errors import DamagedRecordError, FormatVersionError, StorageError
from forkpoint.storage.backends.schema import FORMAT_VERSION as STORE_VERSION
from forkpoint.storage.backends.sqlite.files import belongs_to_database
from forkpoint.storage.contract import Record, Status, Summary, ThreadStore
from forkpoint.storage.encrypted_store import keys_of
from forkpoint.storage.encryption import Keys, is_encrypted, missing_key
from forkpoint.storage.framing import frame_of
from forkpoint.storage.records import FIRST_TICK, ROOT_LANE, Root
from forkpoint.storage.revisions import Revision
from forkpoint.storage.saver import BaseCheckpointSaver, storable_text, thread_key
from forkpoint.timeline.export.redact_thread import redacted
from forkpoint.timeline.export.thread_copy import ThreadCopy, holds_checkpoints
from forkpoint.timeline.queries.log import tips
from forkpoint.timeline.results import Bundle

MAGIC = b"forkpoint thread\n"
PLAIN_VERSION, VERSION = 1, 2
"""A file of version 2 has its compressed body encrypted."""
MOST_BYTES = 1 << 30
"""For the file, for its body, and for all that is compressed inside the body."""

_HEADER = struct.Struct(f">{len(MAGIC)}sHH32s")
_Path = str | os.PathLike[str]


def export(
    store: ThreadStore, thread_id: str, file: _Path, redact: Sequence[str], keys: Keys | None = None
) -> Bundle:
    path = os.path.expanduser(file)
    copy = ThreadCopy.take(store, thread_id)
    if redact:
        copy = redacted(copy, redact)
    fields = {
        "thread_id": thread_id,
        "summary": copy.summary,
        "redacted": list(redact),
        "root": copy.sealed_root,
        "records": copy.records,
    }
    body = msgpack.packb(fields, unicode_errors="surrogatepass")
    if max(len(body), _inner_size(copy.sealed_root, copy.records, thread_id)) > MOST_BYTES:
        raise ValueError(f"Thread {thread_id!r} takes {_too_much()}. Prune it first.")
    frame = zstandard.ZstdCompressor(level=6).compress(body)
    if keys:
        frame = keys.encrypt(frame, MAGIC)
    version = VERSION if keys else PLAIN_VERSION
    data = _HEADER.pack(MAGIC, version, STORE_VERSION, sha256(frame).digest()) + frame
    _write(path, data)
    return _bundle(copy, thread_id, path, len(data), redact)


def import_file(
    saver: BaseCheckpointSaver, file: _Path, thread_id: str | None, keys: Keys | None = None
) -> Bundle:
    path = os.path.expanduser(file)
    frame = stored = _read(path)
    if is_encrypted(stored):
        if (keys := keys or keys_of(saver.store)) is None:
            raise missing_key(path, (), None)
        frame = keys.decrypt(stored, MAGIC, path)
    copy, redacted_keys = _decode(path, frame)
    target = thread_id or copy.thread_id
    taken = ValueError(
        f"Thread {target!r} already exists, and an import never overwrites. "
        "Import it under another id, or delete that thread first."
    )
    # Check before taking the lease, to fail without waiting for a running thread.
    if (row := saver.store.thread(target)) and row.root is not None:
        raise taken
    with saver._session(target) as session:
        if session.head:
            raise taken
        copy.write_to(session)
    return _bundle(copy, target, path, _HEADER.size + len(stored), redacted_keys)


def _bundle(copy: ThreadCopy, thread_id: str, path: str, size: int, keys: Sequence[str]) -> Bundle:
    checkpoints = sum(holds_checkpoints(record.lane) for record in copy.records)
    return Bundle(thread_id, path, size, checkpoints, tuple(tips(copy.root)), tuple(keys))


def _write(path: str, data: bytes) -> None:
    """Write atomically. Overwrite only an export, and never another file such as the database."""
    draft = f"{path}.{os.urandom(4).hex()}.part"
    try:
        if os.path.exists(path) and not _may_replace(path):
            raise ValueError(f"{path} exists and is not an exported thread. Choose another name.")
        with open(draft, "xb") as new:
            new.write(data)
        os.replace(draft, path)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            os.remove(draft)


def _may_replace(path: str) -> bool:
    if not os.path.isfile(path) or belongs_to_database(path):
        return False
    with open(path, "rb") as old:
        return old.read(len(MAGIC)) in (MAGIC, b"")


def _read(path: str) -> bytes:
    other_kind = ValueError(f"{path} is not an exported thread. `forkpoint export` makes one.")
    try:
        if belongs_to_database(path):
            raise other_kind
        with open(path, "rb") as file:
            header = file.read(_HEADER.size)
            if not header.startswith(MAGIC):
                raise other_kind
            if len(header) < _HEADER.size:
                raise _damaged(path, "it is cut short")
            _, version, store_version, digest = _HEADER.unpack(header)
            if version > VERSION or store_version > STORE_VERSION:
                raise FormatVersionError(
                    f"{path} was written by a newer forkpoint (format {version}.{store_version}; "
                    f"this one reads up to {VERSION}.{STORE_VERSION}). Upgrade forkpoint."
                )
            if not version or not store_version:
                raise _damaged(path, "it has no version")
            _check_size(path, os.fstat(file.fileno()).st_size)
            frame = b"".join(_chunks(path, file))
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from error
    if sha256(frame).digest() != digest:
        raise _damaged(path, "it fails its checksum")
    return frame


def _chunks(path: str, file: Any) -> Iterator[bytes]:
    """Read up to the size limit. The file may be a pipe, whose size is unknown."""
    size = 0
    while chunk := file.read(1 << 20):
        _check_size(path, size := size + len(chunk))
        yield chunk


class _TooLarge(ValueError):
    pass


def _decode(path: str, frame: bytes) -> tuple[ThreadCopy, list[str]]:
    try:
        _check_size(path, _declared_size(frame))
        body = zstandard.ZstdDecompressor().decompress(frame)
        fields = msgpack.unpackb(body, unicode_errors="surrogatepass", **guards(body))
        thread_id, root = thread_key(fields["thread_id"]), fields["root"]
        records = [Record(*record) for record in fields["records"]]
        if any(list(map(type, record)) != [int, int, bytes] for record in records):
            raise TypeError("not a record")
        if len({record[:2] for record in records}) < len(records):
            raise ValueError("two records at one address")
        _check_size(path, _inner_size(root, records, thread_id))
        copy = ThreadCopy(
            thread_id, Root.unpack(root, thread_id), _summary(*fields["summary"]), records
        )
        copy.check()
        for branch in copy.root.branches.values():
            _summary(branch.status, branch.node, branch.error)
        return copy, [storable_text(key) for key in fields["redacted"]]
    except _TooLarge as error:
        raise ValueError(str(error)) from None
    except Exception as error:
        # The file is untrusted, and each decoder raises its own errors for malformed data.
        raise _damaged(path, "its contents make no sense") from error


def _summary(status: Any, node: Any, error: Any) -> Summary:
    if status not in get_args(Status):
        raise ValueError("unknown status")
    return Summary(status, *(None if t is None else storable_text(t) for t in (node, error)))


def _inner_size(root: bytes, records: Sequence[Record], thread_id: str) -> int:
    """The size of the records once decompressed, from the frames' headers alone."""
    total = 0
    for record in (Record(ROOT_LANE, 0, root), *records):
        is_compressed = record.data[:1] != b"p"
        total += _declared_size(frame_of(record.data)) if is_compressed else len(record.data)
        if total > MOST_BYTES:
            break
        if record.lane >= FIRST_TICK:
            revision = Revision.read(record, thread_id)
            total += _declared_size(revision.body) if revision.compressed else 0
            earlier = [*revision.known, *([revision.parent] if revision.parent else ())]
            if any(position >= record.position for _, position in earlier):
                raise ValueError("a record relies on a later one")
    return total


def _declared_size(frame: bytes) -> int:
    """The decoder refuses a frame that holds more than its header says."""
    size: int = zstandard.frame_content_size(frame)
    if size < 0:
        raise ValueError("a frame does not state its size")
    return size


def _check_size(path: str, size: int) -> None:
    if size > MOST_BYTES:
        raise _TooLarge(f"{path} holds {_too_much()}. Nothing was imported.")


def _too_much() -> str:
    return f"more than the {MOST_BYTES:,} bytes that an exported thread may have"


def _damaged(path: str, problem: str) -> DamagedRecordError:
    return DamagedRecordError(
        f"{path} is damaged: {problem}. Nothing was imported. Export the thread again."
    )
