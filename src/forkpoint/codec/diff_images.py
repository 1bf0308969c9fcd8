"""Describe a new image as edits to an old one. `format.Op` lists the edits."""

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from itertools import compress, count, repeat
from operator import is_
from typing import Any, AnyStr

from forkpoint.codec.addresses import differing, identical
from forkpoint.codec.format import Op
from forkpoint.codec.image import Image, equal, pack

# The searches are greedy and bounded. A run that they miss costs bytes, never correctness.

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


Path = list[str | int]

_SHORT = 48  # Anything shorter than this many bytes is simply written again.
_FEW = 8


def diff(old: Image, new: Image) -> list[Any] | None:
    """The edits that turn `old` into `new`, or None if `new` itself is no bigger than they are."""
    if old is new:
        return []
    if not _editable(old, new):
        return [] if equal(old, new) else None
    if type(new) is list and len(new) > len(old) >= _FEW and not differing(old, new):
        return [[Op.APPEND, [], new[len(old) :]]]  # The usual change, and it always pays.
    edits = _ImageDiffer().run(old, new)
    if edits and ((edits[0][0] == Op.SET and not edits[0][1]) or not _outweighs(new, edits)):
        return None
    return edits


def _editable(old: Image, new: Image) -> bool:
    kind = type(new)
    if kind is not type(old):
        return False
    return kind is list or kind is dict or ((kind is str or kind is bytes) and len(new) >= _SHORT)


def _outweighs(image: Image, edits: list[Any]) -> bool:
    """Whether the image packs to more than the edits, looking at no more of it than needed."""
    size = left = len(pack(edits))
    pending = [image]
    while pending:
        item = pending.pop()
        kind = type(item)
        if kind is list or kind is dict or kind is str or kind is bytes:
            left -= len(item)
            if left < 0:
                return True
            if kind is list or kind is dict:
                pending += item if kind is list else item.values()
    return len(pack(image)) > size


class _ImageDiffer:
    """Works from the root down, so an edit's path is valid once the edits before it are done."""

    def __init__(self) -> None:
        self._edits: list[Any] = []
        self._pending: list[tuple[Image, Image, Path]] = []

    def run(self, old: Image, new: Image) -> list[Any]:
        self._pending.append((old, new, []))
        while self._pending:
            old, new, path = self._pending.pop()
            if not _editable(old, new):
                if not equal(old, new):
                    self._edits.append([Op.SET, path, new])
            elif type(new) is list:
                self._list(old, new, path)
            elif type(new) is dict:
                self._dict(old, new, path)
            elif not new.startswith(old):
                self._arrange(len(old), new, text_runs(old, new), path)
            elif len(new) > len(old):
                self._edits.append([Op.APPEND, path, new[len(old) :]])
        return self._edits

    def _descend(self, pairs: list[tuple[Image, Image, str | int]], path: Path) -> None:
        if len(pairs) > _FEW:  # Probably a copy, and packing finds the equal parts fastest.
            pairs = [pair for pair in pairs if pack(pair[0]) != pack(pair[1])]
        self._pending += [(old, new, [*path, step]) for old, new, step in reversed(pairs)]

    def _arrange(self, old_length: int, new: Any, runs: list[Run], path: Path) -> None:
        runs = _joined(runs)
        if runs == [(0, 0, old_length)] or (not old_length and not runs):
            if len(new) > old_length:
                self._edits.append([Op.APPEND, path, new[old_length:]])
        elif runs:
            self._edits.append([Op.ARRANGE, path, _pieces(new, runs)])
        else:
            self._edits.append([Op.SET, path, new])

    def _list(self, old: list[Image], new: list[Image], path: Path) -> None:
        changed = differing(old, new)
        if not changed or _edited_in_place(old, new, changed):
            shared = min(len(old), len(new))
            self._arrange(len(old), new, [(0, 0, shared)] if shared else [], path)
            if changed:
                self._descend([(old[at], new[at], at) for at in changed], path)
            return
        start = changed[0]
        runs, pairs = _slid(old[start:], new[start:]) or _aligned(old[start:], new[start:])
        runs = [(start + at, start + source, length) for at, source, length in runs]
        self._arrange(len(old), new, [(0, 0, start), *runs] if start else runs, path)
        self._descend([(old[start + src], new[start + at], start + at) for at, src in pairs], path)

    def _dict(self, old: dict[str, Image], new: dict[str, Image], path: Path) -> None:
        old_keys, keys = list(old), list(new)
        if keys[: len(old_keys)] == old_keys if len(keys) > len(old_keys) else keys == old_keys:
            before, after = tuple(old.values()), tuple(new.values())
            pairs: list[Any] = [
                (before[at], after[at], keys[at]) for at in differing(before, after)
            ]
            self._edits += [[Op.SET, [*path, key], new[key]] for key in keys[len(old_keys) :]]
        else:
            kept = [key for key in keys if key in old]
            if not kept:
                self._edits.append([Op.SET, path, new])
                return
            pairs = [(old[key], new[key], key) for key in kept if old[key] is not new[key]]
            self._rekey(old_keys, new, kept, path)
        self._descend(pairs, path)

    def _rekey(
        self, old_keys: list[str], new: dict[str, Image], kept: list[str], path: Path
    ) -> None:
        keys = list(new)
        few = len(old_keys) + len(keys) - 2 * len(kept) <= _FEW
        if few and keys[: len(kept)] == [key for key in old_keys if key in new]:
            self._edits += [[Op.DELETE, [*path, key]] for key in old_keys if key not in new]
            self._edits += [[Op.SET, [*path, key], new[key]] for key in keys[len(kept) :]]
            return
        place = dict(zip(old_keys, count()))
        runs = _joined([(at, place[key], 1) for at, key in enumerate(keys) if key in place])
        pieces = [
            piece if type(piece) is int else {key: new[key] for key in piece}
            for piece in _pieces(keys, runs)
        ]
        self._edits.append([Op.ARRANGE, path, pieces])


def _edited_in_place(old: list[Image], new: list[Image], changed: list[int]) -> bool:
    """Whether a few items changed where they stand, which needs no search."""
    if len(old) != len(new) and changed[-1] + 1 == min(len(old), len(new)):
        return False  # The last of them may only have been pushed along.
    if len(changed) > min(_FEW, (len(new) + 1) // 2):
        return False
    gone = {id(old[at]) for at in changed}
    return not any(id(new[at]) in gone for at in changed)


Alignment = tuple[list[Run], list[tuple[int, int]]]
"""Runs to copy, and the (new, old) positions among them that need further edits."""


def _slid(old: list[Image], new: list[Image]) -> Alignment | None:
    """Spot, by identity alone, that items were dropped from the front and added at the end."""
    if type(new[0]) not in (list, dict):
        return None
    source = next(compress(count(), map(is_, old, repeat(new[0]))), None)
    if source is None or len(old) - source < len(new) // 2:
        return None
    length = len(old) - source
    if not identical(old[source:], new[:length]) or equal(old, new):
        return None
    dropped = set(map(id, old[:source]))
    if any(id(item) in dropped for item in new[length:]):
        return None
    return [(0, source, length)], []


def _aligned(old: list[Image], new: list[Image]) -> Alignment:
    if equal(old, new):
        return [(0, 0, len(new))], []
    shared = set(map(id, old)).intersection(map(id, new))
    before, after = _fingerprints(old, shared), _fingerprints(new, shared)
    runs = item_runs(before, after)
    wanted = set(after)
    spare = [source for source, item in enumerate(before) if item not in wanted]
    pairs = []
    done = shift = 0
    for at, source, length in [*runs, (len(new), len(old), 0)] if spare else []:
        for position in range(done, at):
            if type(new[position]) in (list, dict, str, bytes):
                lines = (position + shift, position + source - at)
                if (origin := _origin(before, after[position], spare, lines)) is not None:
                    pairs.append((position, origin))
        done, shift = at + length, source - at
    return sorted(runs + [(at, source, 1) for at, source in pairs]), pairs


def _fingerprints(items: list[Image], shared: set[int]) -> list[Hashable]:
    """Equal fingerprints mean strictly equal items. Containers in both lists are not packed."""
    return [
        id(item) if id(item) in shared and type(item) in (list, dict) else pack(item)
        for item in items
    ]


def _origin(
    before: Sequence[Any], packed: Any, spare: list[int], lines: tuple[int, int]
) -> int | None:
    """The vanished item that a new one is most likely an edit of, if any."""
    if type(packed) is not bytes or len(packed) < _SHORT:
        return None
    options: list[int] = []
    for line in lines:
        near = bisect_left(spare, line)
        options += spare[near : near + 2] + spare[max(0, near - 1) : near]
    best, most = None, len(packed) // 4
    for source in dict.fromkeys(options):
        other = before[source]
        if type(other) is bytes:
            alike = forward(other, 0, packed, 0, len(packed))
            alike += backward(other, len(other), packed, len(packed), len(packed) - alike)
            # Edits near both ends hide a common middle, so also look for a piece of that.
            middle = len(packed) // 2
            if alike <= len(packed) // 4 and packed[middle - 12 : middle + 12] in other:
                alike = len(packed) // 4 + 1
            if alike > most:
                best, most = source, alike
                if 2 * alike > len(packed):
                    break
    if best is None and lines[0] == lines[1] and lines[0] in options and len(packed) > 8 * _SHORT:
        return lines[0]
    return best


def _joined(runs: list[Run]) -> list[Run]:
    joined: list[Run] = []
    for at, source, length in runs:
        if joined:
            last_at, last_source, last_length = joined[-1]
            if at - last_at == source - last_source == last_length:
                joined[-1] = (last_at, last_source, last_length + length)
                continue
        joined.append((at, source, length))
    return joined


def _pieces(new: Sequence[Any], runs: list[Run]) -> list[Any]:
    pieces: list[Any] = []
    done = 0
    for at, source, length in runs:
        if at > done:
            pieces.append(new[done:at])
        pieces += (source, length)
        done = at + length
    if done < len(new):
        pieces.append(new[done:])
    return pieces
