"""State that LangGraph does not store, but computes from writes with the graph's reducers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from forkpoint.codec import Classes, Image, freeze, thaw
from forkpoint.engine.blueprint import Blueprint
from forkpoint.engine.channels import WriteFailure, apply_writes, initial_values
from forkpoint.importer.report import NotImportable
from forkpoint.importer.tables import OutlineEntry
from forkpoint.interop.langgraph.saved import Saved, Writes


def reduced(
    app: Blueprint, classes: Classes, state: Mapping[str, Image], writes: Writes
) -> dict[str, Image]:
    """The images of the written keys, after the writes."""
    keys = {key for key, _ in writes}
    if unknown := sorted(keys - app.channels.keys()):
        raise NotImportable(f"it needs the reducer of {unknown[0]!r}, a key that --app lacks")
    values = initial_values(app.channels)
    values |= {key: thaw(state[key], classes, strict=True) for key in keys & state.keys()}
    updates = [(key, thaw(image, classes, strict=True)) for key, image in writes]
    try:
        values = apply_writes(app.channels, values, updates)
    except WriteFailure as failure:
        cause = type(failure.error).__name__
        raise NotImportable(f"the reducer of {failure.key!r} raised {cause}") from None
    return {key: freeze(values[key], f"state[{key!r}]") for key in keys}


class _Known(NamedTuple):
    checkpoint_id: str | None
    version: Any
    state: dict[str, Image]
    """The key and its value, or nothing if it has not been written yet."""


class DeltaKeys:
    """Rebuilds DeltaChannel keys: the nearest snapshot, and then every write since."""

    def __init__(
        self,
        entries: Mapping[tuple[str, str | None], OutlineEntry],
        load: Callable[[OutlineEntry], Saved],
        writes: Callable[[OutlineEntry, str], Writes],
        classes: Classes,
    ) -> None:
        self._entries = entries
        self._load = load
        self._writes = writes
        self._classes = classes
        self._latest: dict[str, _Known] = {}

    def values(self, entry: OutlineEntry, saved: Saved, app: Blueprint | None) -> dict[str, Image]:
        found: dict[str, Image] = {}
        for key in saved.delta_keys:
            if app and key in app.channels and app.channels[key].reducer is not None:
                found |= self._rebuild(key, entry, saved, app)
        return found

    def _rebuild(
        self, key: str, entry: OutlineEntry, saved: Saved, app: Blueprint
    ) -> dict[str, Image]:
        steps: list[tuple[OutlineEntry, Any]] = []
        known, at = self._latest.get(key), entry
        while True:
            if key in saved.channels or key not in saved.versions:
                state = {key: saved.channels[key]} if key in saved.channels else {}
                known = _Known(at.id, saved.versions.get(key), state)
                break
            if (parent := self._entries.get((at.namespace, at.parent))) is None:
                raise NotImportable(f"the checkpoints that {key!r} is built from were deleted")
            steps.append((parent, saved.versions[key]))
            if known and known.checkpoint_id == parent.id:
                break
            at, saved = parent, self._load(parent)
        _, version, state = known
        for parent, next_version in reversed(steps):
            if next_version != version:
                state = state | reduced(app, self._classes, state, self._writes(parent, key))
            version = next_version
        self._latest[key] = _Known(entry.id, version, state)
        return state
