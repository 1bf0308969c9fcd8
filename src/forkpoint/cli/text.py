"""Wording, and making text from a database or a user safe to print."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime

# Control characters, marks that reorder or break a line, and halves of surrogate pairs.
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PASSWORDS = (
    # People paste database passwords with / and @ in them, so this one reaches further.
    re.compile(r"(postgres[\w+]{0,20}:/+[^\s:/@]*:)\S*(?=@)", re.IGNORECASE),
    re.compile(r"(://[^\s:/@]*:)[^\s/]*(?=@)"),
    re.compile(r"""(password=)(?:'(?:\\.|[^'\\])*'|[^\s&'"]+)""", re.IGNORECASE),
)
_STOP = re.compile(r"(KeyboardInterrupt|(asyncio\.exceptions\.)?CancelledError)(: |$)")
_OPTIONS = (
    (re.compile(r"(?:context=|ignore=\[regex]|match=\"position\") \((--[^)]+)\)"), r"\1"),
    (re.compile(r'\b(models|tools|answers|turns)="(\w+)"'), r"--\1 \2"),
    (re.compile(r"\b(models|tools)=(?= )"), r"--\1"),
    (re.compile(r"(?:bad|allow_hosts)= \((--[^)]+)\)"), r"\1"),
    (re.compile(r"(?<=Raise )(max|trial)_(trials|seconds)\b"), r"--\1-\2"),
    (re.compile(r"Give it a stub, or name it as live\."), "Name it with --stub or --live."),
    (re.compile(r"^ignore="), "--ignore "),
    (re.compile(r"^(models|tools|live|answers|ignore|match|turns)(?= is for a trial)"), r"--\1"),
    (re.compile(r"^stubs(?= is for a trial)"), "--stub"),
)
_AGES = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def without_passwords(text: str) -> str:
    for pattern in _PASSWORDS:
        text = pattern.sub(r"\1***", text)
    return text


def safe(text: str) -> str:
    """One line with passwords masked and control characters escaped."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], without_passwords(text))


def safe_lines(text: str) -> str:
    """Like `safe`, but line breaks stay."""
    return "\n".join(map(safe, text.split("\n")))


def one_line(text: str) -> str:
    return safe(" ".join(line.strip() for line in text.split("\n") if line.strip()))


def with_flags(message: str) -> str:
    """A message of the library's, with the replay options as they are typed here."""
    for pattern, flag in _OPTIONS:
        message = pattern.sub(flag, message)
    return message


def shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def is_stop(error: str) -> bool:
    """Whether a stored error says that the run was stopped from outside, and no node failed."""
    return _STOP.match(error) is not None


def explained(error: str) -> str:
    from forkpoint.storage.retention import NO_OWNER

    if error == NO_OWNER:
        return f"It may be running right now. {NO_OWNER}"
    return "Stopped by Ctrl-C or a cancellation; it can be resumed" if is_stop(error) else error


def names(given: Iterable[str], most: int = 6) -> str:
    """A list for a sentence. A name that repeats is counted."""
    counted = [name if n == 1 else f"{name} x{n:,}" for name, n in Counter(given).items()]
    others = f" and {len(counted) - most:,} more" if len(counted) > most else ""
    return ", ".join(counted[:most]) + others


def short_path(path: str) -> str:
    """Relative to the current folder, if it is inside it."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def age(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    return next((f"{seconds // n:.0f} {unit}" for unit, n in _AGES if seconds >= n), "now")


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def size(number: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if number >= scale:
            return f"{number / scale:.1f} {unit}"
    return count(int(number), "byte")
