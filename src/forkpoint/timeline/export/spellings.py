"""The ways in which a value reads inside other text.

Escapes nest without limit and each library escapes other characters, so they cannot be listed.
Instead they are taken off, a layer at a time, from the secret and from the text alike.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, time
from urllib.parse import quote, unquote_to_bytes

from forkpoint.caching import cached_property
from forkpoint.codec import Classes, Image, thaw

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
