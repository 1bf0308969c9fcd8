"""Find the runs that a new sequence has in common with an old one.

The searches are greedy and bounded. A run that they miss costs bytes, never correctness.
"""

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from typing import Any, AnyStr

Run = tuple[int, int, int]
"""Where it starts in the new sequence, where in the old, and its length."""

_ANCHOR = 24  # The shortest stretch of text that is worth a run.
_NEARBY = 4096
_FULL_SCANS = 256
_MANY_RUNS, _DENSE_SPAN = 2048, 128
_OCCURRENCES = 32
_LOOKAHEAD = 64
_RUN_BYTES = 8


def forward(old: Sequence[Any], source: int, new: Sequence[Any], at: int, most: int) -> int:
    """How many items match from these positions on. It gallops, so slices do the comparing."""
    most = min(most, len(old) - source, len(new) - at)
    count, step, growing = 0, 16, True
    while step and count < most:
        stop = min(count + step, most)
        if old[source + count : source + stop] == new[at + count : at + stop]:
            count = stop
        else:
            growing = False
        step = step * 2 if growing else step // 2
    return count


def backward(old: Sequence[Any], source: int, new: Sequence[Any], at: int, most: int) -> int:
    """How many items match just before these positions."""
    most = min(most, source, at)
    count, step, growing = 0, 16, True
    while step and count < most:
        stop = min(count + step, most)
        if old[source - stop : source - count] == new[at - stop : at - count]:
            count = stop
        else:
            growing = False
        step = step * 2 if growing else step // 2
    return count


def text_runs(old: AnyStr, new: AnyStr) -> list[Run]:
    """Match strings or bytes, by looking up short anchors and extending them both ways."""
    runs: list[Run] = []
    done = at = shift = 0  # `shift` leads from a new position to the old one last matched.
    scans = _FULL_SCANS
    while at + _ANCHOR <= len(new):
        anchor, gap = new[at : at + _ANCHOR], at - done
        source = at + shift
        if not old.startswith(anchor, source):
            # An overwritten stretch is likeliest, so stay in line for a while before searching.
            source = -1
            if not old.startswith(new[at + _ANCHOR : at + 3 * _ANCHOR], at + shift + _ANCHOR):
                source = old.find(anchor, done + shift, at + shift + _NEARBY)
            if source < 0 and gap >= 2 * _ANCHOR and scans:
                source, scans = old.find(anchor), scans - 1
        if source < 0:
            at += max(_ANCHOR // 2, gap // 4)
            continue
        back = backward(old, source, new, at, gap)
        count = forward(old, source, new, at, len(new))
        runs.append((at - back, source - back, back + count))
        shift = source - at
        done = at = at + count
        if len(runs) > _MANY_RUNS and done < len(runs) * _DENSE_SPAN:
            break  # Edits this dense take far longer to list than the rest takes to write.
    if (tail := backward(old, len(old), new, len(new), len(new) - done)) >= _ANCHOR:
        runs.append((len(new) - tail, len(old) - tail, tail))
    return runs


def item_runs(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[Run]:
    """Match lists by their items' fingerprints. A short `bytes` one stands for a tiny item."""
    places: dict[Hashable, list[int]] = {}
    for source, item in enumerate(old):
        places.setdefault(item, []).append(source)
    runs: list[Run] = []
    at = shift = 0
    while at < len(new):
        item, source = new[at], at + shift
        if item not in places:
            at += 1
            continue
        in_line = 0 <= source < len(old) and old[source] == item
        if len(places[item]) == 1:
            source = places[item][0]
        elif not in_line or forward(old, source, new, at, _LOOKAHEAD) < _LOOKAHEAD:
            source = _best_place(old, new, at, source, places[item])
        count = forward(old, source, new, at, len(new))
        tiny = count == 1 and isinstance(item, bytes) and len(item) < _RUN_BYTES
        if not tiny or source == at + shift:
            runs.append((at, source, count))
            shift = source - at
        at += count
    return runs


def _best_place(
    old: Sequence[Hashable], new: Sequence[Hashable], at: int, expected: int, places: list[int]
) -> int:
    """Of the places that hold a repeated item, the one where the match goes on longest."""
    near = bisect_left(places, expected)
    options = [
        source
        for source in (expected, at, at + len(old) - len(new))
        if 0 <= source < len(old) and old[source] == new[at]
    ]
    options += places[near : near + _OCCURRENCES] + places[max(0, near - 4) : near]
    best, longest = options[0], 0
    for source in options:
        if old[source : source + longest + 1] == new[at : at + longest + 1]:
            best, longest = source, forward(old, source, new, at, _LOOKAHEAD)
            if longest in (_LOOKAHEAD, len(new) - at):
                break
    return best
