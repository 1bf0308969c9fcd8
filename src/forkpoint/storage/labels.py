"""The index of run metadata.

A label is the digest of one key and its value. A thread has an empty record in LABELS_LANE at the
position of each label that a run of it had, so labels are committed and deleted with the thread in
any store, and the SQL stores index that lane by position.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from forkpoint.codec import thaw
from forkpoint.storage.reader import ThreadReader
from forkpoint.storage.records import digest

SCALARS = (str, int, float, bool)


def labels_of(metadata: Mapping[str, Any]) -> set[int]:
    """Labels from values or their images. They are text, which is all that a shell can give."""
    labels = set()
    for key, given in metadata.items():
        if type(key) is not str or key.startswith("__"):
            continue
        value = thaw(given, None) if type(given) is list else given
        if type(value) in SCALARS:
            text = str(value).lower() if type(value) is bool else str(value)
            labels.add(int.from_bytes(digest(f"{len(key)} {key} {text}", 8)) >> 1)
    return labels


def scan_labels(reader: ThreadReader) -> set[int]:
    """The labels of a thread, from its checkpoints."""
    labels: set[int] = set()
    previous = None
    for page in reader.pages("", size=64):
        reader.values.fetch([checkpoint.metadata for checkpoint in page])
        for checkpoint in page:
            if checkpoint.metadata != previous:
                labels |= labels_of(reader.metadata(checkpoint))
            previous = checkpoint.metadata
    return labels
