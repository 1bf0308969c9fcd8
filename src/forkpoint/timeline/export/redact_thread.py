"""Rewrites a thread without the values of some keys.

A secret can be split across edits, or live on as a reference into the record that another was
compressed against. So every revision is decoded, cleaned and encoded again. Each keeps its address
and its parent, which keeps the chains as small as they were and every reference to them valid.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import is_, itemgetter
from typing import Any, Literal, NamedTuple

from forkpoint.codec import Image, diff, pack, patch, unpack
from forkpoint.codec.format import Op
from forkpoint.errors import UnknownPlaceError
from forkpoint.interop.langgraph.saved import with_user_data
from forkpoint.storage.contract import Record
from forkpoint.storage.framing import compress, seal
from forkpoint.storage.reader import Manifest
from forkpoint.storage.records import ALIASES_LANE, SHAPES_LANE, Checkpoint, Stored
from forkpoint.storage.task_log import (
    Accessed,
    Answered,
    Asked,
    Called,
    Event,
    Failed,
    Finished,
    Returned,
    Written,
    log_record,
)
from forkpoint.timeline.export.redact_values import SMALL, Scrubber, Secrets, blank
from forkpoint.timeline.export.thread_copy import ThreadCopy, holds_logs
from forkpoint.timeline.image_view import MISSING, tag
from forkpoint.timeline.places import suggestion

Role = Literal["manifest", "secret", "remainder", "other"]
_REMAINDER = "\0remainder"
"""Stands in for a state key."""
_Convert = Callable[[Stored, str | None], Stored]
"""Takes a stored value, and the state key that it belongs to, if any."""


class _Version(NamedTuple):
    position: int
    image: Image
    parent: int | None
    before: Image
    is_parent: bool
    frees_parent: bool
    tail: list[Image] | None
    """If it only appended to a plain list, those items: the rest needs no second look."""
    payload: bytes

    @property
    def guide(self) -> Image:
        return MISSING if self.tail else self.before


def redacted(copy: ThreadCopy, keys: Sequence[str]) -> ThreadCopy:
    """`copy` has been checked, so its reader holds every revision that is in use."""
    return _Redaction(copy, keys).result()


class _Redaction:
    def __init__(self, copy: ThreadCopy, keys: Sequence[str]) -> None:
        self._copy, self._values = copy, copy.reader.values
        shapes = [copy.reader.shape_at(position) for position in copy.root.shapes]
        state_keys = [key for s in shapes if isinstance(s["keys"], list) for key in s["keys"]]
        self._secrets = Secrets(keys, [*state_keys, *(n for s in shapes for n in s["nodes"])])
        self._secrets.names.update(state_keys)
        self._roles: dict[int, Role] = {}
        self._blanks: dict[int, bytes] = {}
        self._cleaned_values: dict[tuple[bytes, str | None], bytes] = {}
        self._noted: set[tuple[bytes, bool]] = set()
        names = (re.escape(key.encode(errors="surrogatepass")) for key in keys)
        self._mentions_key: Callable[[bytes], object] = re.compile(b"|".join(names)).search
        """A value whose packed form names none of the keys holds nothing under them."""
        self._gather()
        for key in keys:
            if key not in self._secrets.names:
                self._mentions_key = bool  # To find every name, for the suggestion.
                self._gather()
                raise UnknownPlaceError(
                    f"Thread {copy.thread_id!r} has no key {key!r} to redact, so nothing was "
                    f"written.{suggestion(key, sorted(self._secrets.names)[:5000])}"
                )
        self._scrubber = Scrubber(self._secrets)

    def _gather(self) -> None:
        for checkpoint, log in self._copy.points:
            _converted(checkpoint, self._note)
            for _, event in log.entries:
                _event(event, self._note, str)
            if isinstance(state := checkpoint.state, bytes):
                self._note_manifest(unpack(state))
            else:
                self._assign(state[1], "manifest")
        for version in self._versions("manifest"):
            self._note_manifest(version.image, version.before)
        for version in self._versions("secret"):
            self._secrets.gather(version.tail or version.image, True, version.guide)
            self._blanks[version.position] = pack(blank(version.image))
        others = (position for position, role in self._roles.items() if role == "other")
        is_named = any(map(self._mentions_key, map(self._values.payload, others)))
        for version in self._versions("other") if is_named else ():
            self._secrets.gather(version.tail or version.image, False, version.guide)
        for version in self._versions("remainder"):
            with_user_data(version.image, self._note_image)

    def _note_image(self, image: Image) -> Image:
        self._secrets.gather(image, False)
        return image

    def _note_manifest(self, manifest: Manifest, before: Image = MISSING) -> None:
        for key, stored in manifest.items():
            if before is MISSING or before.get(key) != stored:
                self._note(stored, key)

    def _note(self, stored: Stored, key: str | None) -> Stored:
        if key == _REMAINDER:
            if isinstance(stored, bytes):
                with_user_data(unpack(stored), self._note_image)
            else:
                self._assign(stored[1], "remainder")
            return stored
        is_secret = key in self._secrets.keys
        if key is not None:
            self._secrets.names.add(key)
        if isinstance(stored, bytes):
            if (is_secret or self._mentions_key(stored)) and (stored, is_secret) not in self._noted:
                self._noted.add((stored, is_secret))
                self._secrets.gather(unpack(stored), is_secret)
        elif (
            stored[1] in self._values.revisions
        ):  # A pruned checkpoint's manifest may lead nowhere.
            self._assign(stored[1], "secret" if is_secret else "other")
        return stored

    def _assign(self, position: int | None, role: Role) -> None:
        while position is not None and self._roles.get(position) not in (role, "secret"):
            self._roles[position] = role
            parent = self._values.revisions[position].parent
            position = parent[1] if parent else None

    def _versions(self, *roles: Role) -> Iterator[_Version]:
        """Oldest first. An image is kept only until its last child has been made from it."""
        positions = sorted(position for position, role in self._roles.items() if role in roles)
        links = {position: self._values.revisions[position].parent for position in positions}
        waiting = Counter(parent[1] for parent in links.values() if parent)
        images: dict[int, Image] = {}
        for position, link in links.items():
            image, before, tail = unpack(payload := self._values.payload(position)), MISSING, None
            if link:
                waiting[link[1]] -= 1
                before = images[link[1]] if waiting[link[1]] else images.pop(link[1])
                if len(image) == 1 and image[0][:2] == [Op.APPEND, []] and _is_plain_list(before):
                    tail = image[0][2]
                is_last = not waiting[link[1]]
                image = _extended(before, tail, is_last) if tail else patch(before, [image])
            if is_parent := waiting[position] > 0:
                images[position] = image
            parent = link[1] if link else None
            frees = parent is not None and not waiting[parent]
            yield _Version(position, image, parent, before, is_parent, frees, tail, payload)

    def result(self) -> ThreadCopy:
        copy, scrubber = self._copy, self._scrubber
        records = [record for record in copy.records if record.lane in (SHAPES_LANE, ALIASES_LANE)]
        records += self._revisions()
        logs = {record[:2]: record for record in copy.records if holds_logs(record.lane)}
        for point in copy.points:
            checkpoint = _converted(point.checkpoint, self._clean)
            if isinstance(state := checkpoint.state, bytes):
                checkpoint = checkpoint._replace(state=pack(self._manifest(unpack(state))))
            records.append(record := checkpoint.record())
            for tick, entries in groupby(point.log.entries, itemgetter(0)):
                events = [event for _, event in entries]
                clean = [_event(event, self._clean, scrubber.text) for event in events]
                records.append(
                    logs[record.lane + 1, checkpoint.tick << 32 | tick]
                    if all(map(is_, clean, events))
                    else log_record(checkpoint.namespace, checkpoint.tick, tick, clean)
                )
        branches = {
            name: branch._replace(error=branch.error and scrubber.cut_text(branch.error))
            for name, branch in copy.root.branches.items()
        }
        error = copy.summary.error and scrubber.cut_text(copy.summary.error)
        root = copy.root._replace(branches=branches, shared=())
        summary = copy.summary._replace(error=error)
        return ThreadCopy(copy.thread_id, root, summary, records)

    def _clean(self, stored: Stored, key: str | None) -> Stored:
        if not isinstance(stored, bytes):
            return self._blanks.get(stored[1], stored)
        if key not in self._secrets.keys and not self._scrubber.may_change(stored):
            return stored
        if (done := self._cleaned_values.get((stored, key))) is None:  # Each step may repeat it.
            image, scrub = unpack(stored), self._scrubber.image
            if key == _REMAINDER:
                image = with_user_data(image, scrub)
            else:
                image = blank(image) if key in self._secrets.keys else scrub(image)
            done = self._cleaned_values[stored, key] = pack(image)
        return done

    def _manifest(self, manifest: Manifest) -> Manifest:
        return {key: self._clean(stored, key) for key, stored in manifest.items()}

    def _cleaned(self, version: _Version, old: Image) -> tuple[Image, list[Any] | None]:
        """A version without the secrets, and its edits to `old`, which is its cleaned parent."""
        if version.tail:
            may_change = self._scrubber.may_change(version.payload)
            tail = self._scrubber.image(version.tail) if may_change else version.tail
            return _extended(old, tail, version.frees_parent), [[Op.APPEND, [], tail]]
        if self._roles[version.position] == "manifest":
            new = self._manifest(version.image)
        elif self._roles[version.position] == "remainder":
            new = with_user_data(version.image, self._scrubber.image)
        else:
            new = self._scrubber.image(version.image, version.before, old)
        return new, None if version.parent is None else diff(old, new)

    def _revisions(self) -> Iterator[Record]:
        records = {record.position: record for record in self._copy.in_lanes_of_values()}
        unchanged: set[int] = set()
        wanted = {address[1] for r in self._values.revisions.values() for address in r.known}
        payloads: dict[int, bytes] = {}
        cleaned: dict[int, Image] = {}
        for version in self._versions("manifest", "remainder", "other"):
            position, parent, old = version.position, version.parent, None
            if parent is not None:
                old = cleaned.pop(parent) if version.frees_parent else cleaned[parent]
            new, edits = self._cleaned(version, old)
            if version.is_parent:
                cleaned[position] = new
            payload = pack(new if edits is None else edits)
            revision = self._values.revisions[position]
            if position in wanted:
                payloads[position] = payload
            if (
                payload == version.payload
                and (edits is None) == (parent is None)
                and unchanged.issuperset(address[1] for address in revision.known)
            ):
                unchanged.add(position)
                yield records[position]
                continue
            known = [address for address in revision.known if address[1] in payloads]
            body = compress(payload, b"".join(payloads[address[1]] for address in known))
            link = None if edits is None else revision.parent
            fields = (link, known if body else [], body is not None, body or payload)
            yield seal(records[position].lane, position, fields, may_compress=False)


def _extended(items: list[Image], tail: list[Image], is_last_use: bool) -> list[Image]:
    """A long list grows in place, or each step would copy it. Short ones are remembered by id."""
    if is_last_use and len(items) > SMALL:
        items += tail
        return items
    return items + tail


def _is_plain_list(image: Image) -> bool:
    return type(image) is list and bool(image) and tag(image) is None


def _converted(checkpoint: Checkpoint, convert: _Convert) -> Checkpoint:
    """A checkpoint with all values but the state passed through `convert`."""
    if not (
        checkpoint.metadata or checkpoint.arguments or checkpoint.remainder or checkpoint.input
    ):
        return checkpoint
    return checkpoint._replace(
        metadata=checkpoint.metadata and convert(checkpoint.metadata, None),
        arguments=checkpoint.arguments and convert(checkpoint.arguments, None),
        remainder=checkpoint.remainder and convert(checkpoint.remainder, _REMAINDER),
        input=checkpoint.input and _writes(checkpoint.input, convert),
    )


def _writes(writes: Sequence[Sequence[Any]], convert: _Convert) -> list[Sequence[Any]]:
    return [[key, convert(stored, key), *mark] for key, stored, *mark in writes]


def _event(event: Event, convert: _Convert, reword: Callable[[str], str]) -> Event:
    def loose(stored: Stored | None) -> Any:
        return stored and convert(stored, None)

    if isinstance(event, Finished):
        edits = event.edits and {key: convert(stored, key) for key, stored in event.edits.items()}
        writes, routes = _writes(event.writes, convert), loose(event.routes)
        is_same = (writes, routes, edits) == (event.writes, event.routes, event.edits)
        return event if is_same else event._replace(writes=writes, routes=routes, edits=edits)
    if isinstance(event, Written):
        return event._replace(writes=_writes(event.writes, convert))
    if isinstance(event, Failed):
        return event._replace(
            message=reword(event.message),
            text=reword(event.text),
            traceback=reword(event.traceback),
            exception=loose(event.exception),
        )
    if isinstance(event, Asked):
        asked = [q._replace(value=loose(q.value), schema=loose(q.schema)) for q in event.questions]
        return event._replace(questions=asked)
    if isinstance(event, Called):  # A prompt can quote a secret in any form, so none is kept.
        return event._replace(value=loose(event.value), request=None)
    if isinstance(event, Accessed) and event.held is not None:
        # It must never be applied, which could put "[redacted]" over a real item.
        return event._replace(value=loose(event.value), is_whole=False)
    if isinstance(event, Answered | Returned | Accessed):
        return event._replace(value=loose(event.value))
    return event
