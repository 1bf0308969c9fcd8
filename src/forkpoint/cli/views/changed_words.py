"""Two versions of a long text as one, with the changed words marked."""

from __future__ import annotations

import re
from collections.abc import Iterator
from difflib import SequenceMatcher

from rich.text import Text

from forkpoint.cli import text
from forkpoint.cli.value_text import Printer

_WORD = re.compile(r"\S+\s*|\s+")
_CONTEXT_WORDS = 6
_LONGEST_PIECE, _LONGEST_TEXT = 300, 3000
_MOST_PAIRS = 10**7  # Matching words can take the product of the two lengths.


def changed_words(old: str, new: str, printer: Printer) -> Text | None:
    """None if the two have too little in common for it to help."""
    a, b = (_WORD.findall(text.without_passwords(version)) for version in (old, new))
    runs = list(_runs(a, b))
    if a == b or 2 * sum(len(same) for same, _, _ in runs) < min(len(a), len(b)) + 1:
        return None
    shown = Text(overflow="fold")

    def cut(words: str, keep_end: bool = False) -> str:
        if len(words) > _LONGEST_PIECE:
            printer.folded = True
            words = f"...{words[-_LONGEST_PIECE:]}" if keep_end else f"{words[:_LONGEST_PIECE]}..."
        return text.safe(words)

    for index, (same, removed, added) in enumerate(runs):
        if len(shown) > _LONGEST_TEXT:
            printer.folded = True
            return shown.append("... and more changes", "dim")
        head = same[:_CONTEXT_WORDS] if index else []
        tail = same[len(head) :][-_CONTEXT_WORDS:] if removed or added else []
        shown.append(cut("".join(head)))
        if len(head) + len(tail) < len(same):
            printer.folded = True
            shown.append("... " if tail else "...", "dim")
        shown.append(cut("".join(tail), keep_end=True))
        space = ""
        if all(words.endswith(" ") and words.strip() for words in (removed, added) if words):
            space = " " if removed or added else ""
        if removed:
            shown.append(f"[-{cut(removed.removesuffix(space))}-]", "red")
        if added:
            shown.append(f"{{+{cut(added.removesuffix(space))}+}}", "green")
        shown.append(space)
    return shown


def _runs(a: list[str], b: list[str]) -> Iterator[tuple[list[str], str, str]]:
    """Each run of equal words, with the text that was removed and added after it."""
    start = _shared(a, b)
    end = _shared(a[start:][::-1], b[start:][::-1])
    inner_a, inner_b = a[start : len(a) - end], b[start : len(b) - end]
    blocks = [(0, 0, start)]
    # Beyond the limit, difflib skips the most common words, which is what makes it slow.
    is_large = len(inner_a) * len(inner_b) > _MOST_PAIRS
    matcher = SequenceMatcher(None, inner_a, inner_b, autojunk=is_large)
    blocks += [(start + i, start + j, size) for i, j, size in matcher.get_matching_blocks() if size]
    blocks.append((len(a) - end, len(b) - end, end))
    following = [*blocks[1:], (len(a), len(b), 0)]
    for (i, j, size), (next_i, next_j, _) in zip(blocks, following, strict=True):
        yield a[i : i + size], "".join(a[i + size : next_i]), "".join(b[j + size : next_j])


def _shared(a: list[str], b: list[str]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((at for at, (x, y) in pairs if x != y), min(len(a), len(b)))
