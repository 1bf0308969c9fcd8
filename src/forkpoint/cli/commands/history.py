"""Commands that only read: threads, log, show, diff, blame and bisect."""

import os
from collections.abc import Sequence
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING, Annotated, Any, cast

from forkpoint.cli import terminal, text
from forkpoint.cli.database import Database, maybe_a_reference
from forkpoint.cli.errors import UserError
from forkpoint.cli.options import (
    App,
    Db,
    Full,
    Json,
    Limit,
    Place,
    argument,
    option,
    read_age,
    read_since,
    read_where,
)

if TYPE_CHECKING:
    from forkpoint.checkpoint.base import ThreadInfo
    from forkpoint.timeline.results import Section

_STATUSES = ", ".join(terminal.STATUS_STYLES)
_PAGE = 50


Status = Annotated[str | None, option("--status", "NAME", f"One of: {_STATUSES}.")]
Reason = Annotated[
    str | None, option("--reason", "NAME", "Failed threads, by why: cancelled or error.")
]
Prefix = Annotated[str, option("--prefix", "TEXT", "Ids that start with this.")]
Age = Annotated[
    str | None, option("--older-than", "AGE", "Last run longer ago than this, as in 30d.")
]
Since = Annotated[
    str | None, option("--since", "WHEN", "Last run since then: 7d, 36h, 2026-03-01 or 14:30.")
]
Where = Annotated[
    list[str] | None, option("--where", "KEY=VALUE", "A run had this metadata. Can be repeated.")
]
Search = Annotated[
    str, option("--search", "TEXT", "In the id, the node, or the whole error with its causes.")
]


def read_filters(
    status: str | None,
    reason: str | None,
    prefix: str,
    older_than: str | None,
    since: str | None,
    where: list[str] | None,
    search: str,
) -> dict[str, Any]:
    """The options that select threads, as the library's keywords."""
    if status is not None and status not in terminal.STATUS_STYLES:
        from forkpoint.timeline.places import suggestion

        hint = suggestion(status, terminal.STATUS_STYLES) or f" Use one of: {_STATUSES}."
        raise UserError(f"There is no status {status!r}.{hint}")
    if reason not in (None, "cancelled", "error"):
        raise UserError(f"There is no reason {reason!r}. Use cancelled or error.")
    return {
        "status": status,
        "reason": reason,
        "prefix": prefix,
        "older_than": read_age("--older-than", older_than),
        "since": read_since(since),
        "where": read_where(where or ()),
        "search": search,
    }


def threads(
    status: Status = None,
    reason: Reason = None,
    prefix: Prefix = "",
    older_than: Age = None,
    since: Since = None,
    where: Where = None,
    search: Search = "",
    limit: Limit = 50,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List threads, most recently run first.

    Examples:
      forkpoint threads --status failed
      forkpoint threads --prefix order- --older-than 30d --limit 0
      forkpoint threads --since 7d --where user=u7 --search timeout
    """
    filters = read_filters(status, reason, prefix, older_than, since, where, search)
    database = Database.choose(db)
    with database.open("read") as saver:
        # One more than is shown, to know whether there are more.
        found = list(saver.list_threads(**filters, limit=limit + 1 if limit else None))
    shown = [
        info._replace(error=info.error and text.without_passwords(info.error))
        for info in found[: limit or None]
    ]
    if as_json:
        terminal.print_json([{**info._asdict(), "reason": info.reason} for info in shown])
    elif shown:
        _print_threads(shown)
    else:
        terminal.say(f"No threads{' match' if any(filters.values()) else ''} in {database.name}.")
        if not any(filters.values()) and _is_langgraphs(database):
            importing = database.command("import", database.location)
            terminal.offer("It has LangGraph's tables. To bring their threads in:", importing)
    if len(found) > len(shown):
        terminal.say(("There are more. List them all with --limit 0.", "dim"), stderr=True)


def _is_langgraphs(database: Database) -> bool:
    from forkpoint.importer.sqlite import SqliteTables

    if not database.is_file:
        return False
    with closing(SqliteTables(os.path.expanduser(database.location))) as tables:
        return tables.is_langgraph()


def _print_threads(infos: Sequence["ThreadInfo"]) -> None:
    rows = [["THREAD", "STATUS", "NODE", "AGE", "REASON", "ERROR"]]
    for info in infos:
        error = text.explained(info.error or "")
        cells = (
            info.thread_id,
            info.status,
            info.node,
            text.age(info.updated_at),
            info.reason,
            error,
        )
        rows.append([text.safe(cell or "") for cell in cells])
    terminal.print_listing(rows, inline_errors=True)


LogThread = Annotated[str, argument("THREAD", "Its id, or a place inside one of its subgraphs.")]
PageSize = Annotated[int, option("--limit", "N", "Checkpoints on a page; 0 for all.", min=0)]
Before = Annotated[
    str | None, option("--before", "REF", "Start below this step, node or checkpoint.")
]


def log(
    thread: LogThread,
    limit: PageSize = _PAGE,
    before: Before = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Draw a thread's checkpoints and branches, newest first.

    A row has the nodes that made the checkpoint, the time of the slowest, and the keys that
    changed. The head's line is the leftmost. A subgraph call shows an id, and log THREAD@ID looks
    inside. Under the tree, each branch lists the calls that it made, stubbed or reused.

    Examples:
      forkpoint log order-17
      forkpoint log order-17 --limit 10 --before 40
      forkpoint log order-17@c0000031
    """
    from forkpoint.cli.views.history import tree
    from forkpoint.cli.views.trials import branch_lines
    from forkpoint.timeline import to_json
    from forkpoint.timeline.places import MAIN

    database = Database.choose(db)
    with database.timeline("read") as timeline, terminal.working("Reading"):
        page = timeline.log(thread, limit or None, before)
        shown = {name for entry in page.entries for name in entry.labels} - {MAIN}
        named = [b for b in timeline.branches(thread) if b.name in shown] if shown else []
    if as_json:
        terminal.print_json({**to_json(page), "branches": named})
    elif not page.entries:
        terminal.say(f"There is no checkpoint before {before}.")
    else:
        terminal.print_rows([*tree(page, terminal.room()), *branch_lines(named)])
        if page.next_before:
            size = () if limit == _PAGE else ("--limit", str(limit))
            last = page.entries[-1].place.rpartition("@")[2]
            older = database.command("log", thread, *size, "--before", last)
            terminal.offer("For older checkpoints:", older, stderr=True)


Path = Annotated[str | None, argument("[PATH]", "Show only this value, as in items[0].price.")]
InSection = Annotated[
    str,
    option(
        "--section", "NAME", "Where PATH starts: state, calls, store, tasks, questions, metadata."
    ),
]


def show(
    place: Place,
    path: Path = None,
    section: InSection = "state",
    full: Full = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show a checkpoint's state, next tasks, calls, questions and error.

    Long values are folded, and a traceback shows only your code, unless you give --full.

    Folding cuts a string at 600 characters, and keeps a container's first 4 and last 12 items.
    Messages in LangChain's, OpenAI's or Anthropic's form read as a conversation, and the path of
    one message shows all its fields.

    Examples:
      forkpoint show order-17
      forkpoint show order-17@3 --full
      forkpoint show order-17@fix 'messages[-1]'
      forkpoint show order-17@plan '[0].request.system' --section calls --full
    """
    from forkpoint.cli.value_text import Printer
    from forkpoint.cli.views.show import checkpoint
    from forkpoint.timeline import to_json

    database, is_value = Database.choose(db), bool(path) or section != "state"
    with (
        database.timeline("read") as timeline,
        maybe_a_reference(timeline, place, path),
        terminal.working("Reading"),
    ):
        found: Any = (
            timeline.value(place, path or "", section=cast("Section", section))
            if is_value
            else timeline.show(place)
        )
        writes = timeline.delta_writes(found.place) if not is_value and found.delta_keys else []
    if as_json:
        terminal.print_json({**to_json(found), "delta_writes": writes} if writes else found)
        return
    out, printer = terminal.console(), Printer(full)
    out.print(
        printer.value(found, out.width)
        if is_value
        else checkpoint(found, writes, printer, out.width)
    )
    if printer.folded:
        terminal.hint("Long values are folded. Name a path in one, or add --full.")
        calls = () if is_value else found.calls
        if asked := [
            f"[{at}].request" for at, c in enumerate(calls) if c.kind == "model" and c.request
        ]:
            whole = database.command("show", place, asked[0], "--section", "calls", "--full")
            terminal.offer("To see a whole request:", whole, stderr=True)


Other = Annotated[str, argument("PLACE", "The place to compare it with.")]


def diff(a: Place, b: Other, full: Full = False, db: Db = None, as_json: Json = False) -> None:
    """Compare two states, and find where two branches diverge.

    Lists by path what was added (+), removed (-), changed (~) or moved (>): the first 40 changes,
    or all with --full. A long text shows its changed words, as [-old-]{+new+}. The order of a
    dict's keys is ignored, as are the ids and the response and usage metadata of messages.

    Examples:
      forkpoint diff order-17@2 order-17@3
      forkpoint diff order-17 order-17@fix
      forkpoint diff order-17 order-18
    """
    from forkpoint.cli.value_text import Printer
    from forkpoint.cli.views import diff as diff_view

    with (
        Database.choose(db).timeline("read") as timeline,
        maybe_a_reference(timeline, a, b),
        terminal.working("Comparing"),
    ):
        # One more than is shown, to know whether there are more.
        found = timeline.diff(a, b, limit=None if full or as_json else diff_view.MOST_CHANGES + 1)
    if as_json:
        terminal.print_json(found)
        return
    out, printer = terminal.console(), Printer(full)
    out.print(diff_view.diff(found, a, b, printer, out.width))
    if printer.folded:
        terminal.hint("Some of this is folded. Add --full to see all.")


Key = Annotated[str | None, argument("[KEY]", "A key or a path, to list with its children.")]
Offset = Annotated[int, option("--offset", "N", "Skip N lines. If negative, show the last.")]
LineLimit = Annotated[int, option("--limit", "N", "At most so many lines; 0 for all.", min=0)]


def blame(
    place: Place,
    key: Key = None,
    offset: Offset = 0,
    limit: LineLimit = 50,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Find the step and the node that last changed each value.

    A node in a subgraph reads as pricing/add_up, and an edit as (manual edit).

    Examples:
      forkpoint blame order-17
      forkpoint blame order-17 'items[0].price'
      forkpoint blame chat-3 messages --offset -5
    """
    from forkpoint.cli.views import history as history_view
    from forkpoint.timeline.queries.delta_writes import why_absent

    database = Database.choose(db)
    with database.timeline("read") as timeline, terminal.working("Tracing"):
        found = timeline.blame(place, key, offset, limit or None)
    if as_json:
        terminal.print_json(found)
        return
    if found.delta_keys:
        what = "These are its writes." if key else "Name the key to list its writes."
        terminal.say((f"{why_absent(found.delta_keys)} {what}", "dim"))
    if not (found.subject or found.total):
        if not found.delta_keys:
            terminal.say(f"The state at {place} is empty.")
        return
    terminal.print_rows(history_view.blame(found, terminal.room()))
    if len(found.lines) < found.total:
        shown = f"{len(found.lines):,} of {found.total:,}"
        terminal.hint(f"These are {shown}. Choose others with --offset and --limit.")
    if found.subject and found.subject.origin.kind != "initial":
        origin = found.subject.origin
        show = database.command("show", origin.inner_place or origin.place)
        terminal.offer("To see the state just after that change:", show, stderr=True)


Bad = Annotated[
    str,
    option(
        "--bad",
        "FUNCTION",
        "module:name or file.py:name of a function that is true of a bad state.",
    ),
]


def bisect(
    place: Place,
    bad: Bad,
    app: App = None,
    full: Full = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Find the first checkpoint whose state is bad.

    No node runs. --app is needed only if the function reads your own classes, or a DeltaChannel.

    It tries every state, oldest first, so it also finds one that was bad and then recovered.

    Examples:
      forkpoint bisect order-17 --bad checks:total_is_wrong
      forkpoint bisect order-17@fix --bad checks.py:bad
    """
    from forkpoint.cli import error_text
    from forkpoint.cli.app_loader import load_predicate, loaded
    from forkpoint.cli.run_support import Setup
    from forkpoint.cli.value_text import Printer
    from forkpoint.cli.views.diff import bisection
    from forkpoint.errors import UnknownPlaceError

    def judge(state: Any) -> bool:
        try:
            return bool(predicate(state))
        except (LookupError, UnknownPlaceError):
            raise  # The library counts a state without the key as good, or says why it has none.
        except Exception as error:
            raise UserError(f"{bad} raised {error_text.brief(error)}.") from error

    database = Database.choose(db)
    target = Setup(database, app).target
    with (
        terminal.reserving_stdout(as_json),
        database.timeline("read") as timeline,
        loaded(target, timeline.open_app(target, place)) if target else nullcontext(),
    ):
        predicate = load_predicate(bad)
        with terminal.working("Judging states"):
            found = timeline.bisect(place, judge)
    if as_json:
        terminal.print_json(found)
        return
    out = terminal.console()
    for part in bisection(found, Printer(full), out.width):
        out.print(part)
    if found.first_bad and found.last_good:
        show = database.command("show", found.last_good.place)
        terminal.offer("To see what that step was given:", show)
