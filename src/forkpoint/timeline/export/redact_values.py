"""Collects the values of some keys, and then removes them from any image or text."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, time
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from forkpoint.codec import Classes, Image, pack, thaw
from forkpoint.codec.format import MAPPING_KINDS, Mark, TypeTag
from forkpoint.compat import cached_property
from forkpoint.interop.langgraph.saved import SERIALIZED
from forkpoint.timeline import image_view
from forkpoint.timeline.image_view import MISSING

# Escapes nest without limit and each library escapes other characters, so they cannot be listed.
# Instead they are taken off, a layer at a time, from the secret and from the text alike.

SHORTEST = 4
"""Shorter text, and numbers with fewer digits, occur everywhere by chance."""

STORED_IN_PARTS = frozenset({
    "date", "time", "datetime", "timedelta", "timezone", "Fraction", "complex", "range",
})  # fmt: skip
"""Library values whose text is not what is stored of them."""

_MOST_LAYERS = 64
_FEW_RUNS = 64
_PLAIN_RUN = re.compile("[A-Za-z0-9]+")
_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9_.-]*")
_MAY_BE_ESCAPED = re.compile(r"[%\\+\b\f\n\r\t]")
_MORE = "%[89ab][0-9a-f]"
_PERCENT = re.compile(
    rf"%(?:[cd][0-9a-f]{_MORE}|e[0-9a-f](?:{_MORE}){{2}}|f[0-4](?:{_MORE}){{3}}|[0-9a-f]{{2}})",
    re.IGNORECASE,
)
_HEX = "[0-9a-fA-F]"
_BACKSLASH = re.compile(
    rf"\\+(?:u([dD][89abAB]{_HEX}{{2}})\\+u([dD][c-fC-F]{_HEX}{{2}})"
    rf"|u({_HEX}{{4}})|x({_HEX}{{2}})|U(000{_HEX}{{5}}|0010{_HEX}{{4}})|(.?))",
    re.DOTALL,
)
# Without its backslash, an escaped tab is a "t". In a URL's query, a space is a "+".
_FOLDED = str.maketrans("\b\f\n\r\t+", "bfnrt ")


def _from_percent(match: re.Match[str]) -> str:
    data = unquote_to_bytes(match[0])
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def _from_backslash(match: re.Match[str]) -> str:
    if match[1]:
        return bytes.fromhex(match[1] + match[2]).decode("utf-16-be")
    code = match[3] or match[4] or match[5]
    return chr(int(code, 16)) if code else match[6]


class Layer:
    """Text with some escapes undone, and the way back to positions in the original."""

    def __init__(
        self,
        text: str,
        outer: Layer | None = None,
        escape: tuple[re.Pattern[str], Callable[[re.Match[str]], str]] | None = None,
    ) -> None:
        self.text, self._outer, self._escape = text, outer, escape

    def original(self, at: int) -> int:
        if self._outer is None:
            return at
        ends, shifts = self._shifts
        return self._outer.original(at + shifts[bisect_right(ends, at)])

    @cached_property
    def _shifts(self) -> tuple[list[int], list[int]]:
        """Where each undone escape ends here, and how much longer the outer text is by then."""
        ends, shifts = list[int](), [0]
        if self._outer and self._escape:
            pattern, undo = self._escape
            for match in pattern.finditer(self._outer.text):
                shifts.append(shifts[-1] + len(match[0]) - len(undo(match)))
                ends.append(match.end() - shifts[-1])
        return ends, shifts


def layers(text: str) -> Iterator[Layer]:
    """The text as it is, and after each round of unescaping."""
    layer = Layer(text)
    yield layer
    if not _MAY_BE_ESCAPED.search(text):
        return
    for _ in range(_MOST_LAYERS):
        # A URL's escapes go first, since they may hide a backslash or what follows one.
        if _PERCENT.search(layer.text):
            escape = _PERCENT, _from_percent
        elif "\\" in layer.text:
            escape = _BACKSLASH, _from_backslash
        else:
            break
        layer = Layer(escape[0].sub(escape[1], layer.text), layer, escape)
        yield layer
    if (folded := layer.text.translate(_FOLDED)) != layer.text:
        yield Layer(folded, layer)


def spellings(atom: str | bytes | int | float) -> set[str]:
    """What to look for in each layer of a text."""
    if isinstance(atom, int | float):
        return {repr(atom), f"{atom:,}"}
    if len(atom) < SHORTEST:
        return set()
    if isinstance(atom, bytes):
        found = {atom.decode("latin-1"), atom.decode(errors="replace"), quote(atom)}
        found.add(repr(atom)[2:-1])
    elif _NEVER_ESCAPED.fullmatch(atom):
        return {atom}
    else:
        # Pydantic's URLs turn a backslash in a path into a slash, and drop tabs.
        found = {atom, atom.replace("\\", "/").replace("\t", ""), atom.replace("\t", "")}
        if not atom.isascii():
            found.add(atom.encode(errors="surrogatepass").decode("latin-1"))
        if "\\" in atom:  # Without its backslashes, it may be too short to look for.
            found |= {json.dumps(atom)[1:-1], *(atom.replace("\\", "\\" * n) for n in (2, 4, 8))}
            found.add(re.sub(r"\\+", "", atom))
    return {layer.text for text in found for layer in layers(text)}


def sieve(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches any text in which one of these could be, and spares the rest their unescaping.

    No library escapes an ASCII letter or digit, so each one's longest run of those is in plain.
    """
    runs = {max(_PLAIN_RUN.findall(text), key=len, default="")[:16] for text in texts}
    return re.compile("|".join(runs) if len(runs) <= _FEW_RUNS else "")


def library_texts(image: Image) -> set[str]:
    """How one of `STORED_IN_PARTS` is printed."""
    with suppress(Exception):  # A zone that this machine lacks leaves only the stored text.
        value = thaw(image, Classes(), strict=True)
        texts = {str(value), repr(value)}
        if isinstance(value, datetime | time):
            texts |= {value.isoformat(), str(value.replace(tzinfo=None))}
        return texts
    return set()


REDACTED = "[redacted]"

_VOCABULARY = frozenset({
    "ai", "assistant", "function", "human", "invalid_tool_call", "system", "text", "tool",
    "tool_call", "tool_use", "user", "success", "error",
})  # fmt: skip
"""A message's structural fields, which are kept because other messages depend on them."""

_FIELD_NAME = re.compile(r"[A-Za-z_]{1,32}")
_LAST_ESCAPES = re.compile(r"[%\\][%\\0-9A-Fa-fux]*$")
_FEW_STARTS = 64
SMALL = 64


def blank(image: Image) -> Image:
    """The replacement for a redacted value. A container stays one, so that its reducer works."""
    if image is None:
        return None
    if image_view.form(image) in ("list", "set", "mapping"):
        return image[:1] if image_view.tag(image) else type(image)()
    return REDACTED


def _fresh(items: list[Image], before: Image) -> int:
    """Where a list stops having the very same items as its previous version."""
    if type(before) is not list:
        return 0
    return image_view.shared_start(items, before)


def _plain_name(key: str) -> str:
    return key[1:] if key.startswith(Mark.PREFIXES) else key


class Secrets:
    """What the keys hold, anywhere. `before` is an earlier version that has been looked at."""

    def __init__(self, keys: Iterable[str], spared: Iterable[str]) -> None:
        self.keys = frozenset(keys)
        self.spared = frozenset({*spared, *self.keys, "", REDACTED})
        """The graph's own names, which are in the file anyway."""
        self.names: set[str] = set()
        """Every key that was seen."""
        self.atoms: set[str | bytes | int | float] = set()
        self.wholes: set[bytes] = set()
        """Packed values, such as a timedelta, whose parts are too small to be looked for."""
        self._seen: dict[tuple[int, bool], Image] = {}

    def gather(self, image: Image, is_secret: bool, before: Image = MISSING) -> None:
        kind = type(image)
        if image is before:
            return
        if kind is not list and kind is not dict:
            if is_secret and kind in (str, bytes, int, float):
                self._add(image)
            return
        if len(image) <= SMALL:
            if (id(image), is_secret) in self._seen:
                return
            if len(self._seen) > 50_000:
                self._seen.clear()
            self._seen[id(image), is_secret] = image
        if kind is dict:
            self._gather_fields(image, is_secret, before if type(before) is dict else {})
        else:
            self._gather_items(image, is_secret, before)

    def _gather_fields(self, image: dict[str, Image], is_secret: bool, before: Any) -> None:
        for key, item in image.items():
            if item is before.get(key, MISSING) or key in (Mark.UNSET, Mark.ABSENT):
                continue
            name = _plain_name(key)
            self.names.add(name)
            if is_secret and not _FIELD_NAME.fullmatch(name):
                self._add(key)  # An address or an id that is used as a key.
            if not (
                key in ("type", "role", "status") and type(item) is str and item in _VOCABULARY
            ):
                self.gather(item, is_secret or name in self.keys, before.get(key, MISSING))

    def _gather_items(self, image: list[Image], is_secret: bool, before: Image) -> None:
        code = getattr(image_view.tag(image), "code", None)
        if code == TypeTag.ENUM:
            return
        if is_secret and code == TypeTag.LIBRARY and image_view.type_name(image) in STORED_IN_PARTS:
            self.atoms.update(library_texts(image))
            self.wholes.add(pack(image))
            # Its time zone is left out, which every other time in the thread may have too.
            image, before = [part for part in image if type(part) is not list], MISSING
        if code in MAPPING_KINDS:
            for key, item in zip(image[1::2], image[2::2], strict=True):
                is_name = type(key) is str and _FIELD_NAME.fullmatch(key)
                self.names.update([key] if type(key) is str else ())
                self.gather(key, is_secret and not is_name)
                self.gather(item, is_secret or (type(key) is str and key in self.keys))
            return
        for item in image[_fresh(image, before) :]:
            self.gather(item, is_secret)

    def _add(self, atom: str | bytes | int | float) -> None:
        if isinstance(atom, str) and "\n" in atom:
            # An error's summary quotes one line, and a growing text repeats all but the last.
            self.atoms.update(filter(None, map(str.strip, atom.splitlines())))
        elif isinstance(atom, str | bytes):
            self.atoms.update([atom] if atom else ())
        elif abs(atom) < 1e300 and sum(map(str.isdigit, repr(atom))) >= SHORTEST:
            self.atoms.add(atom)


class Scrubber:
    def __init__(self, secrets: Secrets) -> None:
        self._keys, self._spared = secrets.keys, secrets.spared
        self._wholes = secrets.wholes
        self._atoms = secrets.atoms - secrets.spared
        self._texts = {t for atom in self._atoms for t in spellings(atom) if len(t) >= SHORTEST}
        lengths = defaultdict(set)
        for text in self._texts:
            lengths[text[:SHORTEST]].add(len(text))
        self._lengths = {start: sorted(found, reverse=True) for start, found in lengths.items()}
        self._sieve = sieve(self._texts)
        self.may_change = self._packed_prefilter()
        """False for the packed form of an image that `image` is certain to leave as it is."""
        self._done_texts: dict[str, str] = {}
        self._done: dict[int, tuple[Image, Image]] = {}

    def _packed_prefilter(self) -> Callable[[bytes], object]:
        """Packing keeps names and text whole, so each reason for a change shows in the bytes."""
        small = [a for a in self._atoms if not isinstance(a, str | bytes) or len(a) < SHORTEST]
        numbers = [atom for atom in small if isinstance(atom, int | float)]
        small += [kind(number) for number in numbers for kind in (int, float)]  # 1000 == 1000.0
        names = [name.encode(errors="surrogatepass") for name in (*self._keys, SERIALIZED)]
        literals = {*names, *map(pack, small), *self._wholes}
        if len(literals) > _FEW_RUNS:
            return lambda _: True
        patterns = [*map(re.escape, literals), *[self._sieve.pattern.encode()] * bool(self._texts)]
        return re.compile(b"|".join(patterns)).search

    def image(self, image: Image, before: Image = MISSING, cleaned: Image = None) -> Image:
        """`cleaned` is what became of `before`. Whatever holds no secret is returned as it is."""
        kind = type(image)
        if image is before:
            return cleaned
        if kind is not list and kind is not dict:
            return self._atom(image)
        if done := self._done.get(id(image)):
            return done[1]
        result: Image
        if kind is dict:
            is_guided = type(before) is dict and type(cleaned) is dict
            result = self._fields(image, *((before, cleaned) if is_guided else ({}, {})))
        elif image_view.tag(image):
            result = self._tagged(image)
        else:
            kept = 0 if image_view.tag(before) else _fresh(image, before)
            result = (cleaned[:kept] if kept else []) + list(map(self.image, image[kept:]))
        if len(image) <= SMALL:
            if len(self._done) > 50_000:
                self._done.clear()
            self._done[id(image)] = image, result
        return result

    def text(self, text: str) -> str:
        if len(text) < SHORTEST or not self._texts or not self._sieve.search(text):
            return text
        if (done := self._done_texts.get(text)) is None:  # A write is also in the next state.
            if len(self._done_texts) > 50_000:
                self._done_texts.clear()
            done = self._done_texts[text] = self._without_secrets(text)
        return done

    def _without_secrets(self, text: str) -> str:
        spans: dict[int, int] = {}
        for layer in layers(text):
            for at, end in self._found(layer.text):
                start, end = layer.original(at), layer.original(end)  # noqa: PLW2901
                known = spans.setdefault(end, start)
                if text[start:known].strip("\\"):  # Backslashes before a plain copy are not in it.
                    spans[end] = start
        if not spans:
            return text
        pieces, done = list[str](), 0
        for start, end in sorted((start, end) for end, start in spans.items()):
            if start >= done:
                pieces += (text[done:start], REDACTED)
            done = max(done, end)
        return "".join([*pieces, text[done:]])

    def _found(self, text: str) -> Iterator[tuple[int, int]]:
        for at in self._starts(text):
            for length in self._lengths[text[at : at + SHORTEST]]:
                if at + length <= len(text) and text[at : at + length] in self._texts:
                    yield at, at + length
                    break

    def cut_text(self, text: str) -> str:
        """For text that may have been cut off in the middle of a secret, or of an escape in one."""
        cuts = [
            layer.original(at)
            for whole in {text, _LAST_ESCAPES.sub("", text)}
            for layer in layers(whole)
            for at in self._starts(layer.text)
            if any(secret.startswith(layer.text[at:]) for secret in self._texts)
        ]
        return self.text(text[: min(cuts)]) + REDACTED if cuts else self.text(text)

    @cached_property
    def _finder(self) -> re.Pattern[str]:
        return re.compile(f"(?=(?:{'|'.join(map(re.escape, self._lengths))}))")

    def _starts(self, text: str) -> Iterator[int]:
        starts = self._lengths
        if 0 < len(starts) <= _FEW_STARTS:
            return (match.start() for match in self._finder.finditer(text))
        return (
            at for at in range(len(text) if starts else 0) if text[at : at + SHORTEST] in starts
        )

    def _atom(self, atom: Image) -> Image:
        kind = type(atom)
        if kind is str:
            if atom in self._spared:
                return atom
            return REDACTED if atom in self._atoms else self.text(atom)
        if kind is bytes:
            text = REDACTED if atom in self._atoms else self.text(atom.decode("latin-1"))
            return text.encode("latin-1")
        return REDACTED if kind in (int, float) and atom in self._atoms else atom

    def _fields(self, image: dict[str, Image], before: Any, cleaned: Any) -> dict[str, Image]:
        result: dict[str, Image] = {}
        for key, item in image.items():
            name = key if key in self._spared else self.text(key)
            while name in result:
                name += "'"
            if _plain_name(key) in self._keys:
                result[name] = blank(item)
            elif name == key and key in before and key in cleaned:
                result[name] = self.image(item, before[key], cleaned[key])
            else:
                result[name] = self.image(item)
        return result

    def _tagged(self, image: list[Image]) -> Image:
        tag = image[0]
        if tag.data == SERIALIZED.encode():  # Nobody can tell what its bytes hold.
            return REDACTED
        if tag.code >= TypeTag.MESSAGE and tag.code != TypeTag.ENUM:
            return [tag, {key: self._field(key, item) for key, item in image[1].items()}]
        parts = list(map(self.image, image[1:]))
        if tag.code in MAPPING_KINDS:
            for at in range(0, len(parts), 2):
                if type(parts[at]) is str and parts[at] in self._keys:
                    parts[at + 1] = blank(parts[at + 1])
        elif tag.code in (TypeTag.LIBRARY, TypeTag.ENUM, TypeTag.CUSTOM):
            if pack(parts) == pack(image[1:]) and pack(image) not in self._wholes:
                return image
            # A date or a URL with a piece missing could not be rebuilt.
            return [tag, REDACTED] if tag.data.endswith(b".SecretStr") else REDACTED
        return [tag, *parts]

    def _field(self, key: str, item: Image) -> Image:
        if key in (Mark.UNSET, Mark.ABSENT):
            return item
        return blank(item) if _plain_name(key) in self._keys else self.image(item)
