"""Two versions of a long text as one, with the changed words marked."""

from __future__ import annotations

from itertools import groupby

from rich.text import Text

from forkpoint.cli import text
from forkpoint.cli.value_text import Printer
from forkpoint.timeline.word_diff import Piece, word_diff

_MARKS = {"same": ("", "", ""), "removed": ("[-", "-]", "red"), "added": ("{+", "+}", "green")}


def changed_words(old: str, new: str, printer: Printer) -> Text | None:
    """None if no word differs that may be shown, or if they have no word in common."""
    # Hide passwords before the texts are cut, since a cut URL is no longer recognised.
    old, new = text.without_passwords(old), text.without_passwords(new)
    found = word_diff(old, new)
    pieces = list(found.pieces)
    while printer.full and found.rest:
        found = word_diff(old, new, found.rest)
        pieces += found.pieces
    if len({piece.kind == "same" for piece in pieces}) < 2:
        return None
    shown = Text(overflow="fold")
    for kind, run in groupby(pieces, lambda piece: piece.kind):
        opening, closing, style = _MARKS[kind]
        words = "".join(_words(piece, old if kind == "removed" else new, printer) for piece in run)
        shown.append(f"{opening}{words}{closing}", style)
    if found.rest:
        printer.folded = True
        shown.append(" ... and more changes", "dim")
    return shown


def _words(piece: Piece, whole: str, printer: Printer) -> str:
    if piece.text is None and not printer.full:
        printer.folded = True
        return "..."
    return text.safe(whole[piece.start : piece.start + piece.size])
