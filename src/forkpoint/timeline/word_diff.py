"""Compare two texts word by word, for the terminal and the page.

Equal stretches are skipped by comparing slices, and only the words near a change are looked at, so
the cost of the first changes hardly grows with the texts.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import accumulate, islice
from typing import Literal, NamedTuple

# Chinese and Japanese have no spaces, and JSON few, so those characters and the marks are words.
_LETTER = r"[^\W\u3040-\u30ff\u3400-\u9fff]"
_WORD = re.compile(rf"{_LETTER}(?:[-.']?{_LETTER}){{0,80}}|\s{{1,80}}|.", re.DOTALL)
_WORD_BACKWARDS = re.compile(rf"(?:[-.']?{_LETTER})*")
_CONTEXT = re.compile(r"\s*(?:\S{1,40}\s*){0,6}")
_ANCHOR = 10
"""How many equal words and spaces in a row end a change."""
_WINDOWS = (64, 512, 4096, 32768)
_MOST_PAIRS = 40_000
_SHORTEST_FOLD, _LONGEST_PIECE, _LONGEST_EXCERPT = 60, 600, 6000

PieceKind = Literal["same", "removed", "added"]


@dataclass(frozen=True, slots=True)
class Piece:
    """A stretch of the two texts, read as one."""

    kind: PieceKind
    start: int
    """Where it starts: in the old text if it was removed, and otherwise in the new."""
    size: int
    text: str | None
    """None if it is folded."""


@dataclass(frozen=True, slots=True)
class WordDiff:
    pieces: tuple[Piece, ...]
    rest: tuple[int, int] | None
    """Where the old and the new text go on, if there may be more changes."""


class _Edit(NamedTuple):
    old_start: int
    old_stop: int
    new_start: int
    new_stop: int


def word_diff(old: str, new: str, start: tuple[int, int] = (0, 0)) -> WordDiff:
    """The first changes, each with a few words around it. `start` is an earlier result's `rest`."""
    pieces: list[Piece] = []
    reached, shown = start, 0
    for edit in _joined(_edits(old, new, *start), new):
        if shown > _LONGEST_EXCERPT:
            return WordDiff(tuple(pieces), reached)
        fresh = [
            *_same(new, reached[1], edit.new_start, reached != (0, 0), True),
            *_changed("removed", old, edit.old_start, edit.old_stop),
            *_changed("added", new, edit.new_start, edit.new_stop),
        ]
        pieces += fresh
        shown += sum(len(piece.text or "") + 10 for piece in fresh)
        reached = edit.old_stop, edit.new_stop
    return WordDiff((*pieces, *_same(new, reached[1], len(new), True, False)), None)


def _same(text: str, start: int, stop: int, has_head: bool, has_tail: bool) -> Iterator[Piece]:
    head = _length(_CONTEXT, text[start : min(stop, start + 400)]) * has_head
    tail = _length(_CONTEXT, text[max(start, stop - 400) : stop][::-1]) * has_tail
    return _folded("same", text, start, stop, head, tail)


def _length(pattern: re.Pattern[str], text: str) -> int:
    return found.end() if (found := pattern.match(text)) else 0


def _changed(kind: PieceKind, text: str, start: int, stop: int) -> Iterator[Piece]:
    return _folded(kind, text, start, stop, _LONGEST_PIECE * 3 // 4, _LONGEST_PIECE // 4)


def _folded(
    kind: PieceKind, text: str, start: int, stop: int, head: int, tail: int
) -> Iterator[Piece]:
    cuts = [start, stop]
    if stop - start - head - tail >= _SHORTEST_FOLD:
        cuts[1:1] = start + head, stop - tail
    for index in range(len(cuts) - 1):
        if (first := cuts[index]) < (last := cuts[index + 1]):
            yield Piece(kind, first, last - first, None if index == 1 else text[first:last])


def _joined(edits: Iterator[_Edit], new: str) -> Iterator[_Edit]:
    """Changes with only a space or a mark between them read better as one."""
    last, parts = None, 0
    for edit in edits:
        gap = edit.new_start - last.new_stop if last else 0
        is_near = gap <= 2 and not new[edit.new_start - gap : edit.new_start].strip().isalnum()
        if last and is_near and parts < _LONGEST_PIECE:
            last, parts = last._replace(old_stop=edit.old_stop, new_stop=edit.new_stop), parts + 1
            continue
        if last:
            yield last
        last, parts = edit, 0
    if last:
        yield last


def _edits(old: str, new: str, i: int, j: int) -> Iterator[_Edit]:
    misses = 0
    while True:
        same = _shared(old, new, i, j)
        if i + same >= len(old) and j + same >= len(new):
            return
        same -= _length(_WORD_BACKWARDS, old[max(i, i + same - 80) : i + same][::-1])
        i, j = i + same, j + same
        a, b, is_anchored = _until_anchor(old, new, i, j)
        if not is_anchored and (misses := misses + 1) > 1:
            # They have too little in common to search further. At most their ends are equal.
            end = _shared(old[i:][::-1], new[j:][::-1], 0, 0)
            yield _Edit(i, len(old) - end, j, len(new) - end)
            return
        ends_a, ends_b = (list(accumulate(map(len, w), initial=at)) for w, at in ((a, i), (b, j)))
        for a_start, a_stop, b_start, b_stop in _unequal(a, b):
            yield _Edit(ends_a[a_start], ends_a[a_stop], ends_b[b_start], ends_b[b_stop])
        i, j = ends_a[-1], ends_b[-1]


def _shared(old: str, new: str, i: int, j: int) -> int:
    """How many characters are equal from these positions on."""
    most, same, size = min(len(old) - i, len(new) - j), 0, 64
    while size and same < most:
        size = min(size, most - same)
        if old[i + same : i + same + size] == new[j + same : j + same + size]:
            same, size = same + size, 2 * size
        else:
            size //= 2
    return same


def _until_anchor(old: str, new: str, i: int, j: int) -> tuple[list[str], list[str], bool]:
    """The words of both texts up to the nearest place where they agree again, or both end."""
    for window in _WINDOWS:
        a, b = (
            [word[0] for word in islice(_WORD.finditer(text, at), window)]
            for text, at in ((old, i), (new, j))
        )
        is_whole = len(a) < window and len(b) < window
        # An empty word stands for a text's end, so that a short common ending is an anchor too.
        runs_a, runs_b = (_runs(words + [""] * _ANCHOR * (len(words) < window)) for words in (a, b))
        firsts = {run: at for at, run in reversed(list(enumerate(runs_a)))}
        found = [(firsts[run] + at, at) for at, run in enumerate(runs_b) if run in firsts]
        total, at = min((pair for pair in found if pair[0]), default=(None, 0))
        # In repetitive text, a nearer anchor may lie just past a small window.
        if total is not None and (is_whole or total < window or window == _WINDOWS[-1]):
            return a[: total - at], b[:at], True
    return a, b, False


def _runs(words: list[str]) -> list[tuple[str, ...]]:
    return list(zip(*(words[at:] for at in range(_ANCHOR)), strict=False))


def _unequal(a: list[str], b: list[str]) -> Iterator[tuple[int, int, int, int]]:
    if len(a) * len(b) > _MOST_PAIRS:
        yield 0, len(a), 0, len(b)
        return
    matcher = SequenceMatcher(str.isspace, a, b, autojunk=False)
    for kind, a_start, a_stop, b_start, b_stop in matcher.get_opcodes():
        if kind != "equal":
            yield a_start, a_stop, b_start, b_stop
