"""What `why` found, and the command that applies it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rich.console import RenderableType

from forkpoint.cli import terminal, text, value_text
from forkpoint.cli.run_support import Setup
from forkpoint.cli.terminal import indented, line
from forkpoint.cli.views.history import writer
from forkpoint.timeline import Cause, Explanation

_LABEL_WIDTH = 14


def report(found: Explanation, setup: Setup) -> None:
    out = terminal.console()
    how = f"failed at {found.place}: {found.error}" if found.error else f"ran at {found.place}."
    terminal.say((found.node, "bold red"), " ", how)
    terminal.say(text.with_flags(found.note))
    against = f", against the good state {found.good}" if found.good else ""
    terminal.say((f"{text.count(found.trials, 'trial')}{against}.", "dim"))
    if found.causes:
        terminal.say()
    if found.conclusion == "shrunk" and found.causes:
        terminal.say("The same error needs only these values:")
    for part in causes(found, out.width):
        out.print(part)
    if found.conclusion == "causes":
        _offer_fork(found, setup)


def causes(found: Explanation, width: int) -> Iterator[RenderableType]:
    for cause in found.causes:
        origin, rows = cause.origin, terminal.table("", "")
        by = f"  written by {writer(origin)} at step {origin.step}" if origin else ""
        yield line((cause.path, "bold"), (by, "dim"))
        rows.add_row(line(("failing", "red")), _value(cause.value, width))
        if found.conclusion == "causes":
            rows.add_row(line(("good", "green")), _value(cause.good, width))
        yield indented(rows)


def _value(value: Any, width: int) -> RenderableType:
    if value is None:
        return line(("None, or not there", "dim"))
    return value_text.render(value, width - _LABEL_WIDTH)


def _offer_fork(found: Explanation, setup: Setup) -> None:
    edits = {cause.path: _edit(cause) for cause in found.causes}
    if left := [path for path, edit in edits.items() if edit is None]:
        terminal.say()
        terminal.say(f"A --set on the command line cannot apply {text.names(left)}.")
    if not (words := [word for edit in edits.values() if edit for word in ("--set", edit)]):
        return
    policy = setup.policy
    if not policy.offline:  # A fork's calls are live by default.
        setup = setup._replace(policy=policy._replace(recorded=True))
    is_offline = policy.offline and not policy.live and {policy.models, policy.tools} <= {None}
    terminal.offer(
        f"To go on with the {'other ' if left else ''}good values, on a new branch"
        f"{'' if is_offline else ' where new calls are really made'}:",
        setup.command("fork", found.place, *words),
    )


def _edit(cause: Cause) -> str | None:
    """PATH=JSON, if that gives the very value, and is printed with nothing masked."""
    with suppress(ValueError, RecursionError):
        for only_ascii in (False, True) if cause.is_settable and _is_json(cause.good) else ():
            edit = f"{cause.path}={json.dumps(cause.good, ensure_ascii=only_ascii)}"
            if text.safe(edit) == edit:
                return edit
    return None


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)
