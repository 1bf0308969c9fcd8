"""Apply chains of edits to an image, changing neither the image nor the edits."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from forkpoint.codec.format import Op
from forkpoint.codec.image import Image, damaged
from forkpoint.codec.limits import READABLE_BYTES, size_of

_TEXTS_PENDING = 64


def patch(base: Image, edit_lists: Iterable[list[Any]]) -> Image:
    """The image after each list of edits, oldest first. Untouched parts are shared with `base`."""
    draft = _Draft(base)
    for edits in edit_lists:
        try:
            for edit in _expect(edits, list):
                draft.apply(*_expect(edit, list))
        except (LookupError, TypeError, ValueError) as error:
            raise damaged("an edit does not fit the value before it") from error
    return draft.finish()


def _expect(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected a {kind.__name__}")
    return value


def _check_step(container: Any, step: Any) -> None:
    if type(container) is dict:
        _expect(step, str)
    elif not 0 <= _expect(step, int) < len(_expect(container, list)):
        raise IndexError(step)


class _Draft:
    """An image being edited. A container is copied when first touched, then edited in place."""

    def __init__(self, base: Image) -> None:
        self._top = [base]
        self._owned: dict[int, Any] = {}
        self._repeated = 0  # The size of what edits have copied to a second place.
        # Joining at each append would copy a growing string over and over.
        self._texts: dict[tuple[Any, ...], list[Any]] = {}

    def finish(self) -> Image:
        self._join_texts(())
        return self._top[0]

    def apply(self, op: int, path: list[Any], *arguments: Any) -> None:
        where = tuple(_expect(path, list))
        if op == Op.APPEND:
            self._append(where, *arguments)
            return
        if self._texts:
            self._join_texts(where)
        parent, step = self._locate(where)
        if op == Op.SET:
            (parent[step],) = arguments
        elif op == Op.DELETE and not arguments:
            del _expect(parent, dict)[step]
        elif op == Op.ARRANGE:
            self._arrange(parent, step, *arguments)
        else:
            raise ValueError("unknown edit")

    def _own(self, parent: Any, step: Any) -> Any:
        child = parent[step]
        if id(child) not in self._owned:
            if type(child) is not list and type(child) is not dict:
                raise TypeError("expected a container")
            child = parent[step] = child.copy()
            self._owned[id(child)] = child
        return child

    def _locate(self, path: tuple[Any, ...]) -> tuple[Any, Any]:
        parent: Any = self._top
        step: Any = 0
        for following in path:
            parent, step = self._own(parent, step), following
            _check_step(parent, step)
        return parent, step

    def _append(self, path: tuple[Any, ...], tail: Any) -> None:
        if type(tail) is list:
            _expect(self._own(*self._locate(path)), list).extend(tail)
            return
        if path not in self._texts:
            if len(self._texts) >= _TEXTS_PENDING:
                self._join_texts(())
            parent, step = self._locate(path)
            if type(parent[step]) not in (str, bytes):
                raise TypeError("expected text")
            self._texts[path] = [parent[step]]
        pieces = self._texts[path]
        pieces.append(_expect(tail, type(pieces[0])))

    def _join_texts(self, under: tuple[Any, ...]) -> None:
        for path in [path for path in self._texts if path[: len(under)] == under]:
            pieces = self._texts.pop(path)
            parent, step = self._locate(path)
            parent[step] = pieces[0][:0].join(pieces)

    def _arrange(self, parent: Any, step: Any, pieces: list[Any]) -> None:
        old = parent[step]
        kind: Any = type(old)
        if kind not in (list, dict, str, bytes):
            raise TypeError("expected a sequence")
        items = list(old.items()) if kind is dict else old
        parts: list[Any] = []
        spans: list[tuple[int, int]]
        spans, stream = [], iter(_expect(pieces, list))
        for piece in stream:
            if type(piece) is int:
                stop = piece + _expect(next(stream, None), int)
                if not 0 <= piece <= stop <= len(items):
                    raise IndexError(piece)
                parts.append(slice(piece, stop))
                spans.append((piece, stop))
            else:
                parts.append(_expect(piece, dict).items() if kind is dict else _expect(piece, kind))
        repeats = self._count_repeats(items if kind is not dict else [*old.values()], spans)
        parts = [items[part] if type(part) is slice else part for part in parts]
        if kind is str or kind is bytes:
            parent[step] = kind().join(parts)
            return
        new = parent[step] = kind(chain.from_iterable(parts))
        self._owned.pop(id(old), None)
        if repeats:
            self._owned.clear()  # An item now stands in two places, so it must be copied again.
        self._owned[id(new)] = new

    def _count_repeats(self, items: Any, spans: list[tuple[int, int]]) -> bool:
        """Whether the spans overlap, which is the only way for a short edit to add much."""
        reached = added = 0
        for start, stop in sorted(spans):
            if start < reached:
                added += size_of(items[start : min(stop, reached)])
                if self._repeated + added > READABLE_BYTES:
                    self._repeated = size_of(self._top)  # Later edits may have dropped copies.
                if self._repeated + added > READABLE_BYTES:
                    raise damaged("its edits build a value past the size limit")
            reached = max(reached, stop)
        self._repeated += added
        return added > 0
