import random
from itertools import groupby

import pytest

from forkpoint.timeline.word_diff import word_diff

WORDS = " ".join(f"w{n}" for n in range(600))


def marked(old, new):
    marks = {"same": "{}", "removed": "[-{}-]", "added": "[+{}+]"}
    return "".join(
        marks[kind].format("".join("…" if piece.text is None else piece.text for piece in run))
        for kind, run in groupby(word_diff(old, new).pieces, lambda piece: piece.kind)
    )


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        ("pay 40 now", "pay 400 now", "pay [-40-][+400+] now"),
        ("a red car is here", "a big blue van is here", "a [-red car-][+big blue van+] is here"),
        ('{"a":1,"b":2}', '{"a":1,"b":3}', '{"a":1,"b":[-2-][+3+]}'),
        ("请退款四十元", "请退款五十元", "请退款[-四-][+五+]十元"),
        ("one\ntwo", "one two", "one[-\n-][+ +]two"),
        ("is 1.249 each", "is 1.250 each", "is [-1.249-][+1.250+] each"),
        ("", "new", "[+new+]"),
        ("done", "done.", "done[+.+]"),
        (WORDS, f"{WORDS}9", "…w593 w594 w595 w596 w597 w598 [-w599-][+w5999+]"),
    ],
)
def test_changed_words_are_marked(old, new, shown):
    assert marked(old, new).replace("… ", "…") == shown


def all_pieces(old, new):
    found = word_diff(old, new)
    pieces = list(found.pieces)
    while found.rest:
        found = word_diff(old, new, found.rest)
        pieces += found.pieces
    return pieces


@pytest.mark.parametrize("seed", range(40))
def test_the_pieces_make_up_both_texts(seed):
    rng = random.Random(seed)
    choices = ["a", "bb", " ", " ", "\n", ",", "é", "字", "x" * 90, *WORDS.split()[: seed * 5]]
    before = rng.choices(choices, k=rng.choice([5, 100, 3000]))
    after = list(before)
    for _ in range(rng.choice([1, 5, 200])):
        at = rng.randrange(len(after) + 1)
        after[at : at + rng.choice([0, 1, 40])] = rng.choices(choices, k=rng.choice([0, 1, 40]))
    old, new = "".join(before), "".join(after)
    pieces = all_pieces(old, new)

    def text(piece):
        whole = (old if piece.kind == "removed" else new)[piece.start :][: piece.size]
        assert piece.text in (None, whole)
        return whole

    assert "".join(text(piece) for piece in pieces if piece.kind != "added") == old
    assert "".join(text(piece) for piece in pieces if piece.kind != "removed") == new


def test_large_texts_give_a_small_result():
    old = f"{WORDS}\n" * 2000
    changed = f"first {old[:3_000_000]} middle {old[3_000_000:]} last"
    added = [piece.text for piece in word_diff(old, changed).pieces if piece.kind == "added"]
    assert all(word in "".join(added) for word in ("first", "middle", "last"))
    for new in (changed, old.replace("w", "v"), old.replace("w7 ", "")):
        assert sum(len(piece.text or "") for piece in word_diff(old, new).pieces) < 10_000
