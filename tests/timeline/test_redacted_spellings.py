"""A redacted value is removed however it was escaped or printed."""

import json
import random
import re
from datetime import UTC, date, datetime, time, timedelta
from fractions import Fraction
from urllib.parse import quote, quote_plus
from uuid import UUID
from zoneinfo import ZoneInfo

import httpx
import pytest
from pydantic import AnyUrl

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.codec import freeze, pack
from forkpoint.timeline import Timeline
from forkpoint.timeline.export.redact_values import Scrubber, Secrets
from support.histories import chain, on

ODD = [*" /+%&=?#@:\"'\\\t\x01\xa0é€😀", "%41", "%2", "\\n", "\\u00e9", "ab", "u", "5C"]


def scrubber(secret):
    secrets = Secrets(["key"], [])
    secrets.gather(secret, True)
    return Scrubber(secrets)


def escaped(text, dice):
    safe = "".join(dice.sample("/+%&=?#@:\"'\\ ", dice.randrange(5)))
    return dice.choice([
        lambda: quote(text, safe),
        lambda: quote_plus(text, safe),
        lambda: re.sub("%[0-9A-F]{2}", lambda m: m[0].lower(), quote(text, "")),
        lambda: json.dumps({"p": text}),
        lambda: json.dumps(text, ensure_ascii=False).replace("/", "\\/"),
        lambda: repr([text]),
        lambda: ascii(text),
        lambda: str(httpx.QueryParams(q=text)),
    ])()  # fmt: skip


def test_any_mix_of_escapes_is_seen_through():
    for seed in range(3000):
        dice = random.Random(seed)
        parts = [*dice.choices(ODD, k=4), "Zq81k"]
        dice.shuffle(parts)
        secret = "".join(parts)
        text = f"before {secret} after"
        for _ in range(dice.randrange(5)):
            text = escaped(text, dice)
        cleaned = scrubber(secret).text(text)
        assert re.search(r"before.*\[redacted\].*after", cleaned), (seed, secret, text)
        assert "Zq81k" not in cleaned, (seed, secret, text)


@pytest.mark.parametrize("secret", ["pä ss/Zq81k", 'a"b\\c{Zq81k}', "50% Zq81k+|^"])
@pytest.mark.parametrize("url", [AnyUrl, httpx.URL])
def test_urls_as_libraries_write_them(secret, url):
    for place in "https://h.invalid/{}/x", "https://h.invalid/?q={}&x", "https://h.invalid/#{}":
        assert scrubber(secret).text(str(url(place.format(secret)))) == place.format("[redacted]")


def test_the_text_around_a_secret_stays():
    text = "C:\\Users\\hunter2 50%25 a+b"
    assert scrubber("hunter2").text(text) == text.replace("hunter2", "[redacted]")
    nested = json.dumps(json.dumps(json.dumps({"p": '"é\\Zq81k'})))
    cleaned = scrubber('"é\\Zq81k').text(nested)
    assert json.loads(json.loads(json.loads(cleaned))) == {"p": "[redacted]"}


def test_a_summary_that_is_cut_inside_an_escape():
    secret = "Zq81k é/tail"
    text = f"Refused: {quote(quote(secret, ''), '')}"
    for end in range(len("Refused: Zq81"), len(text)):
        assert scrubber(secret).cut_text(text[:end]) == "Refused: [redacted]"


@pytest.mark.parametrize(
    "secret",
    [
        date(1984, 3, 7),
        datetime(1984, 3, 7, 6, 5, 4),
        datetime(1984, 3, 7, 6, 5, 4, tzinfo=UTC),
        datetime(1984, 3, 7, 6, 5, tzinfo=ZoneInfo("Europe/Paris")),
        time(6, 5, 4, tzinfo=UTC),
        timedelta(days=3, seconds=5),
        Fraction(22, 71),
        UUID(int=7),
    ],
)
def test_a_date_and_its_kin_are_removed_as_they_print(tmp_path, secret):
    saver, other = MemorySaver(), datetime(2001, 2, 3, tzinfo=UTC)
    copies = [f"on {secret}", quote(f"on {secret}"), secret, other]
    chain(saver, a={"value": copies}).invoke({"token": secret}, on())
    Timeline(saver).export("t", tmp_path / "t.fp", redact=["token"])
    Timeline(saver).import_file(tmp_path / "t.fp", thread="shared")
    shown = Timeline(saver).show("shared").state["value"]
    assert shown == ["on [redacted]", "on%20[redacted]", "[redacted]", other]


def test_what_is_passed_over_unread_would_not_have_changed():
    chance, passed_over = random.Random(21), 0
    atoms = ["ab", "sk-51f0", "pä ß/é", b"\xff\0ab", b"z", 1234, 1234.0, 0.1234, 2**70, "other", 7]

    def value(depth):
        atom = chance.choice(atoms)
        if not depth:
            return chance.choice([atom, f"<{atom!r}>", quote(str(atom)), timedelta(seconds=5)])
        inner = value(depth - 1)
        return chance.choice([[inner], (inner,), {"key": inner}, {"k": inner}, {atom: inner}])

    for _ in range(3000):
        secrets = Secrets(["key"], [])
        secrets.gather(freeze(value(0), "secret"), is_secret=True)
        scrubber, image = Scrubber(secrets), freeze(value(chance.randrange(3)), "value")
        if not scrubber.may_change(pack(image)):
            passed_over += 1
            assert pack(scrubber.image(image)) == pack(image)
    assert passed_over > 1000
