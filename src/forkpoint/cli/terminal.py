"""Where output goes: results to stdout, and progress and problems to stderr.

No console here reads markup or emoji codes. Styles come from `line`, which makes its text safe.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from typing import TYPE_CHECKING

from forkpoint.cli import text
from forkpoint.cli.errors import UserError

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table
    from rich.text import Text

STATUS_STYLES = {
    "done": "green",
    "failed": "red",
    "paused": "yellow",
    "running": "cyan",
    "stalled": "magenta",
}

_MARKS = {
    "done": ("✓", "+", "green"),
    "failed": ("✗", "x", "bold red"),
    "paused": ("?", "?", "bold yellow"),
    "pending": ("·", "-", "dim"),
}
_PIPE_WIDTH = 200
_EXTRA_ADVICE = "with: pip install 'forkpoint["


def console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    # Bound to the stream as it is now, so that a later redirection does not move it.
    file = sys.stderr if stderr else sys.stdout
    width = None if file.isatty() or "COLUMNS" in os.environ else _PIPE_WIDTH
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)


def room() -> int | None:
    """The width that lines must be cut to. None in a pipe, which gets them whole."""
    return console().width if sys.stdout.isatty() or "COLUMNS" in os.environ else None


def mark(status: str) -> tuple[str, str]:
    """The symbol for what became of a task, and its style."""
    symbol, letter, style = _MARKS[status]
    return symbol if has_symbols() else letter, style


def line(*parts: str | tuple[str, str]) -> Text:
    """Safe text from strings and (string, style) pairs."""
    from rich.text import Text

    pairs = [(part, "") if isinstance(part, str) else part for part in parts]
    return Text.assemble(*[(text.safe(words), style) for words, style in pairs])


def table(*headings: str) -> Table:
    """Columns without borders. A cell that is too wide wraps, so that an id is never cut."""
    from rich.table import Table

    made = Table(box=None, pad_edge=False, header_style="dim", show_header=any(headings))
    for heading in headings:
        made.add_column(heading, overflow="fold")
    return made


def indented(content: RenderableType) -> RenderableType:
    from rich.padding import Padding

    return Padding(content, (0, 0, 0, 2), expand=False)


def say(*parts: str | tuple[str, str], stderr: bool = False) -> None:
    """Print one line and leave wrapping to the terminal, so that it can be copied whole."""
    console(stderr=stderr).print(line(*parts), soft_wrap=True)


def print_rows(rows: Iterable[Text]) -> None:
    out = console()
    with out:  # One write, however many rows.
        for row in rows:
            out.print(row, soft_wrap=True)


def offer(purpose: str, command: str, stderr: bool = False) -> None:
    say(stderr=stderr)
    say(purpose, stderr=stderr)
    say("  ", (command, "cyan"), stderr=stderr)


def hint(words: str) -> None:
    say(stderr=True)
    say((words, "dim"), stderr=True)


def complain(message: str) -> None:
    if _EXTRA_ADVICE in message:
        message = message.replace(_EXTRA_ADVICE, f"with: {installer()} 'forkpoint[")
    say(("Error: ", "bold red"), text.one_line(message), stderr=True)


def warn(message: str) -> None:
    say(("Warning: ", "bold yellow"), text.one_line(message), stderr=True)


def confirm(question: str, undone: str) -> None:
    """Raise unless the reply is yes. `undone` completes "Nothing was"."""
    print(f"{text.safe(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    reply = sys.stdin.readline()
    if not (sys.stdin.isatty() and reply.endswith("\n")):
        print(file=sys.stderr)  # No terminal echoed a line break.
    if reply.strip().lower() not in ("y", "yes"):
        raise UserError(f"Nothing was {undone}. Answer y, or give --yes.")


def print_json(document: object) -> None:
    from forkpoint.timeline import to_json

    # ASCII only, which escapes every control character and suits every encoding.
    print(json.dumps(to_json(document), indent=2, ensure_ascii=True))


def has_symbols() -> bool:
    stream = getattr(sys.stdout, "rich_proxied_file", sys.stdout)  # A spinner wraps stdout.
    return (stream.encoding or "").lower().startswith("utf")


def spinner() -> str:
    return "dots" if has_symbols() else "line"


@contextmanager
def working(message: str) -> Iterator[None]:
    """Show a spinner, on a terminal only."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.live import Live
    from rich.spinner import Spinner

    # What the user's code prints meanwhile must stay on the stream that it chose.
    shown = Spinner(spinner(), line(message), style="green")
    with Live(shown, console=console(stderr=True), transient=True, redirect_stdout=False):
        yield


@contextmanager
def reserving_stdout(for_json: bool) -> Iterator[None]:
    """Keep what the user's code prints out of a JSON document."""
    with redirect_stdout(sys.stderr if for_json else sys.stdout):
        yield


def command(*arguments: str) -> str:
    """A command to paste. It starts as this one did, since `forkpoint` may not be on the PATH."""
    started = sys.argv[0]
    if os.path.basename(started) == "__main__.py":
        program = [_as_typed(sys.executable), "-m", "forkpoint"]
    elif os.path.basename(started).startswith("forkpoint"):
        program = [_as_typed(started)]
    else:
        program = ["forkpoint"]
    return " ".join(map(_quoted, [*program, *arguments]))


def installer() -> str:
    """The words that install a package for this interpreter, which may not be the PATH's."""
    if _is_beside_python("pip"):
        return "pip install"
    python = shlex.quote(_as_typed(sys.executable))
    if find_spec("pip") is None and shutil.which("uv"):
        return f"uv pip install --python {shlex.quote(sys.executable)}"
    return f"{python} -m pip install"


def pytest_command(file: str) -> str:
    """A command to paste, that runs a test with this interpreter's packages."""
    installed = find_spec("pytest") is not None
    direct = installed and _is_beside_python("pytest")
    program = ["pytest"] if direct else [_as_typed(sys.executable), "-m", "pytest"]
    run = " ".join(map(_quoted, [*program, file]))
    return run if installed else f"{installer()} pytest && {run}"


def _is_beside_python(program: str) -> bool:
    found = shutil.which(program)
    return found is not None and os.path.dirname(found) == os.path.dirname(sys.executable)


def _quoted(argument: str) -> str:
    """Masking a password later must not swallow a quote, or pasting could run stored text."""
    argument = text.safe(argument)
    if (quoted := shlex.quote(argument)) == argument:
        return quoted
    return re.sub(r"(?i)(?<=password)(?==)|(?<=:)(?=/)", "''", quoted)


def _as_typed(program: str) -> str:
    name, path = os.path.basename(program), os.path.abspath(program)
    if (found := shutil.which(name)) and os.path.abspath(found) == path:
        return name
    return text.short_path(path) if os.path.dirname(text.short_path(path)) else path


def print_listing(rows: list[list[str]], *, inline_errors: bool) -> None:
    """Print a heading and rows that start with an id and a status, and end with an error.

    Ids are never cut or wrapped, since people copy them. An error goes under its row, unless
    `inline_errors` is set and all of them fit.
    """
    from rich.cells import cell_len, set_cell_size

    out = console()
    *widths, error_width = (max(map(cell_len, column)) + 2 for column in zip(*rows, strict=True))
    inline_errors &= sum(widths) + error_width - 2 <= out.width or not out.is_terminal
    for number, (*cells, error) in enumerate(rows):
        id, status, *others = map(set_cell_size, cells, widths)
        style = STATUS_STYLES.get(cells[1], "")
        row = line(id, (status, style), *others, error if inline_errors else "")
        row.rstrip()
        out.print(row, style=None if number else "dim", soft_wrap=True)
        if number and error and not inline_errors:
            out.print(indented(line((error, "dim"))))
