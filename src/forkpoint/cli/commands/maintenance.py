"""Commands that manage stored threads: checkout, export, import, prune, delete and rekey."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer

from forkpoint.cli import terminal, text
from forkpoint.cli.database import KEY_VARIABLE, Database, find_thread
from forkpoint.cli.errors import FAILED, UserError, as_user_error, require_modules
from forkpoint.cli.options import APP_HELP, Db, Json, Thread, Yes, argument, option, read_age

if TYPE_CHECKING:
    from forkpoint.checkpoint.base import BaseCheckpointSaver
    from forkpoint.migrate import ImportProgress, ImportReport

_SECONDS_BETWEEN_LINES = 10


Branch = Annotated[str, argument("THREAD@BRANCH", "The branch to continue on.")]
CheckedApp = Annotated[str | None, option("--app", "GRAPH", f"{APP_HELP}.")]
ApplyWrites = Annotated[
    bool, typer.Option("--apply-writes", help="Make the branch's held writes in the app's store.")
]


def checkout(
    place: Branch,
    app: CheckedApp = None,
    apply_writes: ApplyWrites = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Make a branch the thread's head.

    Only a pointer moves: nothing runs, and the line that was the head stays as a branch. With
    --app, the graph must be able to go on from that branch. What the branch wrote to the
    long-term store is listed, and is really written only with --apply-writes.

    Examples:
      forkpoint checkout order-17@fix
      forkpoint checkout order-17@fix --apply-writes --app agent:graph
      forkpoint checkout order-17@main
    """
    from forkpoint.cli.app_loader import loaded
    from forkpoint.cli.run_support import Setup
    from forkpoint.cli.value_text import Printer
    from forkpoint.cli.views.show import store_accesses

    database = Database.choose(db)
    app = Setup(database, app).require_target() if apply_writes else app
    with (
        terminal.reserving_stdout(as_json),
        database.timeline("change") as timeline,
        loaded(app, timeline.open_app(app, place)) if app else nullcontext(),
    ):
        held = timeline.held_writes(place)
        previous = timeline.checkout(place, apply_writes=apply_writes)
        thread = timeline.show(place, fold=True).thread_id
        head = timeline.branches(thread)[0]
    if as_json:
        writes = {"applied_writes" if apply_writes else "held_writes": held} if held else {}
        terminal.print_json({"thread_id": thread, "head": head, "previous": previous} | writes)
        return
    now = "already" if head.name == previous else "now"
    terminal.say(
        (f"The head of {thread!r} is {now} {head.name!r}", "bold"),
        f": step {head.step}, ",
        (head.status, terminal.STATUS_STYLES[head.status]),
        ".",
    )
    if held:
        count, out = text.count(len(held), "write"), terminal.console()
        terminal.say(f"Applied {count} to the store:" if apply_writes else f"It holds {count}:")
        for part in store_accesses(
            [replace(w, held=False) for w in held], Printer(True), out.width
        ):
            out.print(part)
        if not apply_writes:
            applying = database.command(
                "checkout", place, "--apply-writes", "--app", app or "GRAPH"
            )
            terminal.offer("The store is unchanged. To apply them:", applying)
    if head.name != previous:
        terminal.offer("To go back:", database.command("checkout", f"{thread}@{previous}"))


Output = Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")]
Redact = Annotated[
    list[str] | None,
    option("--redact", "KEY", "Remove this key's values wherever they occur. Repeatable."),
]
Encrypt = Annotated[bool, typer.Option("--encrypt", help="Encrypt the file with $FORKPOINT_KEY.")]


def export(
    thread: Thread,
    output: Output,
    redact: Redact = None,
    encrypt: Encrypt = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Write a thread, with its branches and calls, to one file.

    It takes no lease, and holds the thread as of one commit. The file appears whole or not at all.
    It replaces an earlier export, and never a file of another kind.

    Examples:
      forkpoint export order-17 -o bug.forkpoint
      forkpoint export order-17 -o bug.forkpoint --redact api_key
    """
    database = Database.choose(db)
    with database.timeline("read") as timeline, terminal.working(f"Exporting {thread}"):
        bundle = timeline.export(thread, output, redact or (), encrypt=encrypt)
    if as_json:
        terminal.print_json(bundle)
        return
    terminal.say(
        (f"Wrote {bundle.file}", "bold green"),
        f" ({text.size(bundle.bytes)}): {text.count(bundle.checkpoints, 'checkpoint')} ",
        f"on {text.names(bundle.branches)}.",
    )
    if bundle.redacted:
        terminal.say(f"Redacted: {', '.join(bundle.redacted)}.")
    else:
        terminal.say(("It holds every stored value. To leave one out, add --redact KEY.", "dim"))
    if database.key is not None and not encrypt:
        terminal.warn("The file is not encrypted. To encrypt it, add --encrypt.")
    terminal.offer("To load it into another database:", terminal.command("import", bundle.file))


Source = Annotated[
    str, argument("SOURCE", "A LangGraph SQLite file or PostgreSQL URL, or an exported thread.")
]
ImportApp = Annotated[
    str | None, option("--app", "GRAPH", "Your graph, as for run, for its reducers and classes.")
]
ImportedThread = Annotated[
    str | None, option("--thread", "ID", "Only this thread; for an export, its new id.")
]


def import_(
    source: Source,
    app: ImportApp = None,
    thread: ImportedThread = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Bring in threads and store items from LangGraph, or an exported thread.

    The source is only read, and may be the same database as --db. Each thread is imported whole or
    not at all. Run it again to pick up what is new.

    It exits 1 if anything was refused. Each thread is read from one snapshot. In PostgreSQL,
    LangGraph's tables are found along the connection's search_path.

    Examples:
      forkpoint import checkpoints.sqlite
      forkpoint import postgresql://app@localhost/app --db postgresql://app@localhost/app
      forkpoint import checkpoints.sqlite --app agent:graph --thread order-17
      forkpoint import order-17.forkpoint --thread order-17-copy
    """
    from forkpoint.cli.app_loader import loaded
    from forkpoint.engine.driver.shared_loop import SharedLoop
    from forkpoint.migrate import import_threads
    from forkpoint.timeline.loading.factories import open_app

    if "://" in source:
        require_modules("Importing from LangGraph", "langgraph", "xxhash", "psycopg")
    database = Database.choose(db)
    with (
        terminal.reserving_stdout(as_json),
        SharedLoop() as loop,
        loaded(app, open_app(app, loop)) if app else nullcontext() as graph,
        database.open("create") as saver,
        _import_progress() as show,
        as_user_error(),
    ):
        report = import_threads(source, saver, app=graph, thread=thread, progress=show)
    if as_json:
        terminal.print_json(asdict(report))
    else:
        _print_import(report)
    if report.refused or report.items_refused:
        raise typer.Exit(FAILED)


@contextmanager
def _import_progress() -> Iterator[Callable[["ImportProgress"], None]]:
    """A live line on a terminal, and a plain one now and then in a log."""
    console, shown_at = terminal.console(stderr=True), time.monotonic()
    pause = 0.1 if console.is_terminal else _SECONDS_BETWEEN_LINES

    def show(now: "ImportProgress") -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at < pause:
            return
        shown_at = time.monotonic()
        words = (
            f"{now.threads_done:,} of {text.count(now.threads, 'thread')} done; "
            f"{now.thread_id!r} is at checkpoint {now.checkpoints_done:,} of {now.checkpoints:,}"
        )
        if console.is_terminal:
            status.update(terminal.line(words))
        else:
            terminal.say(words, stderr=True)

    with console.status(terminal.line("Importing"), spinner=terminal.spinner()) as status:
        yield show


def _print_import(report: "ImportReport") -> None:
    for thread_id, reason in report.refused.items():
        terminal.complain(f"Thread {thread_id!r} was not imported. {reason}")
    for note, threads in report.notes.items():
        more = f" and {len(threads) - 1:,} more" if threads[1:] else ""
        terminal.warn(f"{note} (Thread {threads[0]!r}{more}.)")
    others = {
        "updated": report.updated,
        "unchanged": report.unchanged,
        "skipped as deleted here": report.deleted,
        "refused": len(report.refused),
    }
    counts = [f"{number:,} {what}" for what, number in others.items() if number]
    terminal.say(", ".join([f"{text.count(report.imported, 'thread')} imported", *counts]), ".")
    if report.checkpoints:
        terminal.say(
            f"{text.count(report.checkpoints, 'checkpoint')}: {text.size(report.bytes_before)} "
            f"before, {text.size(report.bytes_after)} after."
        )
    for reason in report.items_refused.values():
        terminal.complain(f"An item was not imported. {reason}")
    others = {"skipped": report.items_skipped, "refused": len(report.items_refused)}
    counts = [f"{number:,} {what}" for what, number in others.items() if number]
    if counts or report.items_imported:
        imported = f"{text.count(report.items_imported, 'store item')} imported"
        terminal.say(", ".join([imported, *counts]), ".")


PrunedThreads = Annotated[list[str] | None, argument("[THREAD]...", "The threads to prune.")]
Everything = Annotated[bool, typer.Option("--all", help="Prune every thread.")]
Keep = Annotated[
    int | None, option("--keep", "N", "Keep each thread's newest N checkpoints.", min=1)
]
Age = Annotated[
    str | None, option("--older-than", "AGE", "Remove only those older than this: 30d.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Report, and remove nothing.")]


def prune(
    thread_ids: PrunedThreads = None,
    everything: Everything = False,
    keep: Keep = None,
    older_than: Age = None,
    dry_run: DryRun = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Remove old checkpoints.

    A thread's head, its named branches and all that it needs to continue always stay. With neither
    --keep nor --older-than, nothing else does.

    Examples:
      forkpoint prune --all --older-than 30d --dry-run
      forkpoint prune order-17 order-18 --keep 10
    """
    if bool(thread_ids) == everything:
        raise UserError("Name the threads to prune, or give --all, but not both.")
    age, database = read_age("--older-than", older_than), Database.choose(db)
    with database.open("read" if dry_run else "change") as saver:
        for thread_id in thread_ids or ():
            database.require_thread(saver, thread_id)
        with terminal.working("Measuring" if dry_run else "Pruning"):
            report = saver.prune(thread_ids or None, keep=keep, older_than=age, dry_run=dry_run)
    if as_json:
        terminal.print_json({**report._asdict(), "dry_run": dry_run})
    elif report.threads:
        terminal.say(
            f"{'Would remove' if dry_run else 'Removed'} "
            f"{text.count(report.checkpoints, 'checkpoint')} ({text.size(report.bytes)}) "
            f"from {text.count(report.threads, 'thread')}."
        )
    else:
        terminal.say("There is nothing to remove.")


Threads = Annotated[
    list[str], argument("THREAD...", "The threads to delete, or THREAD@BRANCH for a branch.")
]


def delete(thread_ids: Threads, yes: Yes = False, db: Db = None, as_json: Json = False) -> None:
    """Delete threads with all their history, or branches.

    If any name does not exist or is the checked-out branch, nothing is deleted.

    Examples:
      forkpoint delete order-17
      forkpoint delete order-17 order-18 --yes
      forkpoint delete order-17@fork-1
    """
    from forkpoint.timeline.replay.branches import delete_branch

    database, thread_ids = Database.choose(db), list(dict.fromkeys(thread_ids))
    with database.open("change") as saver:
        owners = {
            given: owner for given in thread_ids if (owner := _thread_of_branch(saver, given))
        }
        whole = [given for given in thread_ids if given not in owners]
        found = [database.require_thread(saver, thread_id) for thread_id in whole]
        if not yes:
            names = [f"branch {place!r}" for place in owners]
            names += [f"{info.thread_id!r} ({info.status})" for info in found]
            history = "all history" if whole else "the history that no other branch needs"
            terminal.confirm(
                f"Delete {', '.join(names)} from {database.name}, with {history}?", "deleted"
            )
        for place, owner in owners.items():
            with terminal.working(f"Deleting {place!r}"), as_user_error():
                report = delete_branch(saver, owner, place)
            if not as_json:
                terminal.say(
                    f"Deleted branch {place!r} and {text.count(report.checkpoints, 'checkpoint')}."
                )
        for thread_id in whole:
            with terminal.working(f"Deleting {thread_id!r}"):
                saver.delete_thread(thread_id)
            if not as_json:
                terminal.say(f"Deleted thread {thread_id!r}.")
    if as_json:
        terminal.print_json({"deleted": thread_ids})


def rekey(db: Db = None, as_json: Json = False) -> None:
    """Encrypt a database, or replace its key.

    $FORKPOINT_KEY holds the key to use, followed by any old ones, with commas between. Give every
    process those keys first. It is safe to stop and to run again.

    Examples:
      FORKPOINT_KEY=$NEW forkpoint rekey
      FORKPOINT_KEY=$NEW,$OLD forkpoint rekey
    """
    database = Database.choose(db)
    if database.key is None:
        raise UserError(f"Set {KEY_VARIABLE} to the key. Make one with: openssl rand -base64 32")
    with database.open("change") as saver, terminal.working(f"Encrypting {database.name}"):
        report = saver.rekey()
    if as_json:
        terminal.print_json(report._asdict())
        return
    terminal.say(
        f"Encrypted {text.count(report.encrypted, 'value')}, and changed the key of "
        f"{report.rotated:,}. {database.name} now needs only the first key (id {report.key_id}). "
        "Earlier backups and exports are as they were."
    )


def _thread_of_branch(saver: "BaseCheckpointSaver", given: str) -> str | None:
    """None if it is a thread's id, which may hold an @ too. It refuses any other kind of place."""
    from forkpoint.storage.saver import LONGEST_THREAD_ID
    from forkpoint.timeline.places import resolve
    from forkpoint.timeline.replay.branches import branch_to_delete

    if "@" not in given or (len(given) <= LONGEST_THREAD_ID and find_thread(saver, given)):
        return None
    with as_user_error():
        found = resolve(saver.store, given)
        branch_to_delete(found.reader.root, found.thread_id, given)
    return found.thread_id
