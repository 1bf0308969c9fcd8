"""What LangGraph hands to a saver, with images for values."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from forkpoint.codec import Image
from forkpoint.codec.format import TypeTag
from forkpoint.codec.image import tag_of
from forkpoint.engine.calls.recorded_calls import FrozenEntry
from forkpoint.storage.records import depth
from forkpoint.storage.task_log import Failed

FORMAT = 4
"""The checkpoint format of LangGraph 1.x."""
CONTROLS = ("Command", "Interrupt", "Overwrite", "Send", "TimeoutPolicy")
"""The value types that both engines have."""
NO_TASK = "00000000-0000-0000-0000-000000000000"
"""Holds the writes of a Command that was given as an input."""
ERROR, INTERRUPT, RESUME, RETURN = "__error__", "__interrupt__", "__resume__", "__return__"
HANDLED, NO_WRITES = "__error_source_node__", "__no_writes__"
DELTA_COUNTERS = "counters_since_delta_snapshot"
"""In the metadata: the DeltaChannel keys for which a checkpoint holds no value."""
_BOOKKEEPING = ("source", "step", "parents", DELTA_COUNTERS, "v", "updated_channels")
SERIALIZED = "forkpoint.langgraph.values:Serialized"
"""The class name of a value that the application's serializer turned into bytes."""

Writes = Sequence[tuple[str, Image]]


class Saved(NamedTuple):
    """A checkpoint. Its channels hold the state, and also all that decides what runs next."""

    id: str
    namespace: str
    parent: str | None
    time: Any
    channels: Mapping[str, Image]
    versions: Mapping[str, Any]
    seen: Mapping[str, Mapping[str, Any]]
    """For each node, the versions of its triggers that it has run on."""
    metadata: Mapping[str, Image]
    fields: Mapping[str, Image]
    """The checkpoint's other entries, such as `v` and `updated_channels`."""
    shown: Mapping[str, Any] = {}
    """The part of `metadata` that our own engine would store too."""
    snapshots: Mapping[str, str] = {}
    """For a DeltaChannel's snapshot, the name of the class that wrapped its value."""
    is_async: bool = False
    transcripts: Mapping[str, str] = {}
    """For a TranscriptChannel, its id. The channel holds the whole list of messages."""

    @property
    def delta_keys(self) -> list[str]:
        counters = self.metadata.get(DELTA_COUNTERS)
        keys = counters if type(counters) is dict else ()
        return [key for key in keys if key in self.versions and key not in self.channels]

    @property
    def parents(self) -> dict[str, str]:
        return enclosing(self.metadata.get("parents"), self.namespace)


class Timing(NamedTuple):
    started: int
    """Microseconds since 1970."""
    duration: int
    attempts: int


class TaskWrites(NamedTuple):
    """What one task wrote at a checkpoint."""

    task_id: str
    path: str
    """Empty in older databases."""
    writes: Writes
    numbers: Sequence[int]
    """Negative for an error, an interrupt or answers, which replace earlier ones."""
    failure: Failed | None = None
    """The error in full, if these writes report it as it happens."""
    timing: Timing | None = None
    calls: Sequence[FrozenEntry] = ()
    cached_nodes: Container[str] = ()
    """If the task's node is one of these, LangGraph's cache gave the writes."""


def enclosing(checkpoint_map: Any, namespace: str) -> dict[str, str]:
    """The checkpoint ids of the graphs around a namespace, outermost first."""
    levels: dict[str, str] = {}
    # PostgreSQL does not keep the order of keys.
    for outer in sorted(checkpoint_map, key=depth) if isinstance(checkpoint_map, dict) else ():
        if depth(outer) < depth(namespace) and type(checkpoint_map[outer]) is str:
            levels.setdefault(checkpoint_map[outer], outer)  # An @task repeats its graph's id.
    return {outer: id for id, outer in levels.items()}


def with_user_data(remainder: Image, change: Callable[[Image], Image]) -> Image:
    """A remainder with `change` applied wherever the application's values can be.

    The rest names keys and nodes beside numbers, which LangGraph needs as they are.
    """
    if type(remainder) is not dict:
        return change(remainder)
    changed = dict(remainder)
    if type(channels := remainder.get("channels")) is dict:
        changed["channels"] = {key: change(image) for key, image in channels.items()}
    for part in ("metadata", "fields"):
        if type(entries := remainder.get(part)) is dict:
            own = {key: image for key, image in entries.items() if key in _BOOKKEEPING}
            changed[part] = own | change({k: v for k, v in entries.items() if k not in own})
    return changed


def control_image(name: str, fields: Mapping[str, Image]) -> Image:
    return [tag_of(TypeTag.DATACLASS, f"forkpoint.types:{name}"), fields]


def control_fields(image: Image, name: str) -> dict[str, Image] | None:
    """The fields of either engine's Send, say, or None if the image is anything else."""
    if type(image) is list and len(image) == 2 and type(image[1]) is dict:
        for package in ("langgraph", "forkpoint"):
            if image[0] == tag_of(TypeTag.DATACLASS, f"{package}.types:{name}"):
                return image[1]
    return None
