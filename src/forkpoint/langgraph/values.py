"""From the values that LangGraph stores to images, and back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from langgraph import types
from langgraph.checkpoint.base import Checkpoint
from langgraph.checkpoint.serde.base import SerializerProtocol

from forkpoint.codec import ATOMS, Classes, Image, Mirror, freeze, thaw
from forkpoint.codec.class_names import loaded_classes
from forkpoint.codec.encoder import checked_atom
from forkpoint.codec.format import Mark, TypeTag
from forkpoint.codec.image import TAG_TYPE, tag_of
from forkpoint.codec.registry import stored_name
from forkpoint.engine.recorder.stored_errors import describe
from forkpoint.errors import StoredClassError, UnstorableValueError
from forkpoint.interop.langgraph.channels import EDGE, SENDS
from forkpoint.interop.langgraph.saved import CONTROLS, ERROR, INTERRUPT, Saved
from forkpoint.langgraph import transcripts

_LIBRARIES = ("langchain_core.", "langgraph.")
_PLAIN_AS_FIELDS = (
    TypeTag.DATACLASS,
    TypeTag.MODEL,
    TypeTag.MODEL_V1,
    TypeTag.NAMED_TUPLE,
    TypeTag.ENUM,
)
_CONVERTED = ("id", "ts", "channel_values", "channel_versions", "versions_seen")
_LACKING = "__lacking__"
"""In `Saved.fields`: those of `_CONVERTED` that a hand-made checkpoint did not have."""

Mirrors = dict[str, Mirror]
"""For each channel of one namespace, its latest value."""


class LangGraphClasses(Classes):
    """Reads a Send or a Command as LangGraph's, whichever engine stored it.

    Stored data can have a module imported only if it is LangGraph's or langchain-core's, or if
    the application `is_trusting` enough to unpickle.
    """

    def __init__(self, annotations: Iterable[Any] = (), is_trusting: bool = False) -> None:
        super().__init__(annotations)
        self._is_trusting = is_trusting

    def candidates(self, name: str) -> Iterator[type]:
        module, _, bare = name.partition(":")
        if module == "forkpoint.types" and bare in CONTROLS and hasattr(types, bare):
            yield getattr(types, bare)
        yield from super().candidates(name)
        if (self._is_trusting or module.startswith(_LIBRARIES)) and "__main__" not in module:
            with suppress(ImportError):
                import_module(module)
            yield from loaded_classes(name)


@dataclass
class Serialized:
    """A value that only the serializer which the application gave can store."""

    encoding: str
    data: bytes


@dataclass(frozen=True)
class ValueCodec:
    serde: SerializerProtocol
    is_serde_given: bool
    """LangGraph's serializer runs code that the data names, so it reads only when asked to."""
    classes: Classes

    def _freeze(self, value: Any, label: str, exact: Callable[[Any], Image]) -> Image:
        try:
            return exact(value)
        except UnstorableValueError as error:
            try:
                dumped = self.serde.dumps_typed(value)
                # What LangGraph's own savers would give back, such as a model without its client.
                like = (
                    Serialized(*dumped) if self.is_serde_given else self.serde.loads_typed(dumped)
                )
                return freeze(like, label)
            except Exception:
                raise error from None

    def freeze(self, value: Any, label: str) -> Image:
        if type(value) in ATOMS:
            return checked_atom(value, label)
        return self._freeze(value, label, partial(freeze, label=label))

    def freeze_channels(
        self, values: Mapping[str, Any], mirrors: Mirrors
    ) -> tuple[dict[str, Image], dict[str, str]]:
        """The images of a checkpoint's channels, and `Saved.snapshots`."""
        images, snapshots = {}, {}
        for key, given in values.items():
            value = given
            if type(value).__name__ == "_DeltaSnapshot":
                snapshots[key], value = stored_name(type(value)), value.value
            if value is None or key.startswith(EDGE):
                images[key] = value if value is None else self.freeze(value, key)
            else:
                mirror = mirrors.get(key) or mirrors.setdefault(key, Mirror(f"state[{key!r}]"))
                images[key] = self._freeze(value, mirror.label, mirror.capture)
        return images, snapshots

    def freeze_fields(self, checkpoint: Mapping[str, Any]) -> dict[str, Image]:
        """`Saved.fields`."""
        fields = {key: value for key, value in checkpoint.items() if key not in _CONVERTED}
        if lacking := [key for key in _CONVERTED if key not in checkpoint]:
            fields[_LACKING] = lacking
        return {key: self.freeze(value, "A checkpoint") for key, value in fields.items()}

    def freeze_write(self, channel: str, value: Any, mirrors: Mirrors) -> Image:
        if channel == ERROR and isinstance(value, BaseException):
            return describe(value, repr)  # As LangGraph's own savers keep it.
        label = f"A write to {channel!r}"
        if type(value) in ATOMS or (mirror := mirrors.get(channel)) is None:
            is_tuple = channel == INTERRUPT and type(value) is tuple
            return self.freeze(list(value) if is_tuple else value, label)
        peek = partial(mirror.peek, label=label, keep=channel != SENDS, lazy=True)
        return self._freeze(value, label, peek)

    def thaw(self, image: Image, mirror: Mirror | None = None) -> Any:
        if type(image) in ATOMS:
            return image
        try:
            value = (
                mirror.load(image, self.classes)
                if mirror
                else thaw(image, self.classes, strict=True)
            )
        except StoredClassError:
            value = thaw(self._without_local_classes(image), self.classes, strict=True)
        if type(value) is not Serialized:
            return value
        if not self.is_serde_given:
            raise StoredClassError(
                f"A value was stored by the application's serializer, as {value.encoding!r}. "
                "Give that serializer to the saver: ForkpointSaver(database, serde=...)."
            )
        return self.serde.loads_typed((value.encoding, value.data))

    def _without_local_classes(self, image: Image) -> Image:
        """Plain data, as from LangGraph's savers, for a class that a function defined elsewhere."""
        if type(image) is dict:
            return {key: self._without_local_classes(item) for key, item in image.items()}
        if type(image) is not list:
            return image
        items = [self._without_local_classes(item) for item in image]
        tag: Any = items[0] if items and type(items[0]) is TAG_TYPE else None
        if tag is not None and tag.code in _PLAIN_AS_FIELDS:
            name = tag.data.decode()
            if "<locals>" in name and next(self.classes.candidates(name), None) is None:
                fields = {k.removeprefix(Mark.EXTRA): v for k, v in items[1].items()}
                fields = {k: v for k, v in fields.items() if not k.startswith(Mark.PREFIXES)}
                return fields.get("value", fields) if tag.code == TypeTag.ENUM else fields
        return items

    def thaw_channel(self, saved: Saved, key: str, mirrors: Mirrors | None = None) -> Any:
        image, mirror = saved.channels[key], None
        if key in saved.transcripts and type(image) is list:
            return transcripts.pointer(saved.transcripts[key], saved.id, image)
        if mirrors is not None and type(image) not in ATOMS:  # The next `put` finds it unchanged.
            mirror = mirrors.get(key) or mirrors.setdefault(key, Mirror(f"state[{key!r}]"))
        value = self.thaw(image, mirror)
        if wrapper := saved.snapshots.get(key):
            return self.thaw([tag_of(TypeTag.NAMED_TUPLE, wrapper), {"value": None}])._replace(
                value=value
            )
        return value

    def thaw_checkpoint(self, saved: Saved, mirrors: Mirrors | None) -> Checkpoint:
        checkpoint: Any = {
            **{key: self.thaw(image) for key, image in saved.fields.items()},
            "id": saved.id,
            "ts": self.thaw(saved.time),
            "channel_values": {k: self.thaw_channel(saved, k, mirrors) for k in saved.channels},
            "channel_versions": dict(saved.versions),
            "versions_seen": {node: dict(seen) for node, seen in saved.seen.items()},
        }
        for key in checkpoint.pop(_LACKING, ()):
            checkpoint.pop(key, None)
        return checkpoint  # type: ignore[no-any-return]
