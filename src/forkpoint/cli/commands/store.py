"""The commands under `forkpoint store`: list, show, search and delete."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forkpoint.cli import terminal, text
from forkpoint.cli.database import Database
from forkpoint.cli.errors import UserError, as_user_error
from forkpoint.cli.options import (
    APP_VARIABLE,
    App,
    Db,
    Full,
    Json,
    Limit,
    Yes,
    argument,
    option,
    read_json,
)

if TYPE_CHECKING:
    from forkpoint.store.browser import ItemBrowser
    from forkpoint.store.item_table import StoredItem

_ALL = 2**40
_LONGEST_PREVIEW = 100

Prefix = Annotated[
    str | None, argument("[NAMESPACE]", "Only this one and those below it: users.ada.")
]
ItsNamespace = Annotated[str, argument("NAMESPACE", "Its labels, joined by dots: users.ada.")]
OnlyNamespaces = Annotated[
    bool, typer.Option("--namespaces", help="List the namespaces, and not their items.")
]


def list_(
    namespace: Prefix = None,
    namespaces: OnlyNamespaces = False,
    limit: Limit = 50,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List items, most recently stored first.

    Examples:
      forkpoint store list users.ada
      forkpoint store list --namespaces --limit 0
    """
    database, prefix = Database.choose(db), _labels(namespace)
    with _opened(database) as store:
        if not namespaces:
            found = store.find(prefix, limit + 1 if limit else _ALL)
            _print_items(found, limit, as_json, lambda: _none(database, store, prefix))
            return
        names = store.list_namespaces(prefix=prefix, limit=limit + 1 if limit else _ALL)
        if as_json:
            terminal.print_json(names[: limit or None])
        else:
            lines = [".".join(name) for name in names[: limit or None]]
            terminal.print_rows(map(terminal.line, lines or [_none(database, store, prefix)]))
        _tell_of_more(names, limit)


def show(
    namespace: ItsNamespace,
    key: Annotated[str, argument("KEY", "The item's key.")],
    full: Full = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show an item's value, its times and when it expires.

    Examples:
      forkpoint store show users.ada diet
    """
    from forkpoint.cli.value_text import Printer

    database, labels = Database.choose(db), _labels(namespace)
    with _opened(database) as store:
        if (item := store.one(labels, key)) is None:
            raise _no_such_item(database, store, labels, key)
    fields = _fields(item)
    if as_json:
        terminal.print_json(fields)
        return
    times = (
        f"{name.removesuffix('_at')} {fields[name].astimezone():%Y-%m-%d %H:%M:%S}"
        for name in ("created_at", "updated_at", "expires_at")
        if fields[name]
    )
    terminal.say((f"{'.'.join(labels)} {key}", "bold"), "  ", (", ".join(times), "dim"))
    printer, out = Printer(full), terminal.console()
    out.print(printer.exact(fields["value"], out.width))
    if printer.folded:
        terminal.hint("Parts were left out. See them with --full.")


Text = Annotated[str, option("--text", "TEXT", "In the key or a string of the value, in any case.")]
Filter = Annotated[str | None, option("--filter", "JSON|@FILE", "The filter of store.search().")]
Query = Annotated[str, option("--query", "TEXT", "Rank by meaning, with the app's model.")]


def search(
    namespace: Prefix = None,
    words: Text = "",
    filter: Filter = None,
    query: Query = "",
    app: App = None,
    limit: Limit = 20,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Find items by their text, their fields or their meaning.

    Examples:
      forkpoint store search users --text nuts
      forkpoint store search --filter '{"score": {"$gte": 4}}'
      forkpoint store search users.ada --query "what to cook" --app agent:graph
    """
    from forkpoint.engine.driver.shared_loop import SharedLoop

    if not (words or query or filter):
        raise UserError("Say what to look for with --text, --filter or --query.")
    wanted = None if filter is None else read_json("--filter", filter)
    database, prefix = Database.choose(db), _labels(namespace)
    with (
        terminal.reserving_stdout(as_json),
        SharedLoop() as loop,
        _index_of(app, loop) if query else nullcontext() as index,
        _opened(database, index=index) as store,
    ):
        vector = loop.run(store.embed(query)) if query else None
        found = store.find(prefix, limit + 1 if limit else _ALL, wanted, words, vector)
        is_empty = not (found or store.list_namespaces(prefix=prefix, limit=1))
        none = _none(database, store, prefix) if is_empty else f"No items match in {database.name}."
    _print_items(found, limit, as_json, lambda: none)


Keys = Annotated[list[str] | None, argument("[KEY]...", "The items' keys.")]
Everything = Annotated[
    bool, typer.Option("--all", help="Every item in the namespace and in those below it.")
]


def delete(
    namespace: ItsNamespace,
    keys: Keys = None,
    everything: Everything = False,
    yes: Yes = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Delete items. Threads keep what their steps read and wrote.

    Examples:
      forkpoint store delete users.ada diet
      forkpoint store delete users.ada --all --yes
    """
    from forkpoint.store.base import PutOp

    database, labels = Database.choose(db), _labels(namespace)
    if bool(keys) == everything:
        raise UserError("Name the keys to delete, or give --all, but not both.")
    if not labels:  # As from a shell variable that is not set.
        raise UserError("The namespace is empty. Name one, such as users.ada.")
    with _opened(database, "change") as store:
        places = store.keys(labels)
        if keys:
            present, places = set(places), [(labels, key) for key in dict.fromkeys(keys)]
            if missing := [place for place in places if place not in present]:
                raise _no_such_item(database, store, *missing[0])
        if not places:
            raise UserError(_none(database, store, labels))
        what = f"{text.count(len(places), 'item')} under {'.'.join(labels)!r}"
        if not yes:
            terminal.confirm(f"Delete {what} from {database.name}?", "deleted")
        store.batch(PutOp(*place, None) for place in places)
    if as_json:
        terminal.print_json({"deleted": [{"namespace": n, "key": key} for n, key in places]})
    else:
        terminal.say(f"Deleted {what}.")


def _labels(namespace: str | None) -> tuple[str, ...]:
    dotted = (namespace or "").removesuffix(".")
    return tuple(dotted.split(".")) if dotted else ()


@contextmanager
def _opened(database: Database, access: Any = "read", index: Any = None) -> Iterator["ItemBrowser"]:
    from forkpoint.storage.backends.sql import SqlStore
    from forkpoint.storage.encrypted_store import backend_of
    from forkpoint.store.browser import ItemBrowser

    with database.open(access) as saver, as_user_error():
        threads = backend_of(saver.store)
        assert isinstance(threads, SqlStore)
        yield ItemBrowser(threads, database.key, index)


@contextmanager
def _index_of(app: str | None, loop: Any) -> Iterator[Any]:
    from forkpoint.cli.app_loader import loaded
    from forkpoint.timeline.loading.factories import open_app

    if not (app := app or os.environ.get(APP_VARIABLE)):
        raise UserError(
            "--query needs the embedding model of your graph's store. Name the graph with --app, "
            "or look for exact words with --text."
        )
    with loaded(app, open_app(app, loop)) as graph:
        if not (index := getattr(getattr(graph, "store", None), "index_config", None)):
            raise UserError(f"{app} is not compiled with a store that has an index=.")
        yield index


def _none(database: Database, store: "ItemBrowser", prefix: tuple[str, ...]) -> str:
    from forkpoint.timeline.places import suggestion

    if not prefix:
        return f"There are no items in {database.name}."
    known = store.list_namespaces(limit=2000)
    starts = (".".join(name[:depth]) for name in known for depth in range(1, len(name) + 1))
    near = suggestion(".".join(prefix), starts)
    return f"There are no items under {'.'.join(prefix)!r} in {database.name}.{near}"


def _no_such_item(
    database: Database, store: "ItemBrowser", labels: tuple[str, ...], key: str
) -> UserError:
    from forkpoint.timeline.places import suggestion

    if not (places := store.keys(labels)):
        return UserError(_none(database, store, labels))
    near = suggestion(key, [name for where, name in places if where == labels][:2000])
    advice = near or f" List them with: {database.command('store', 'list', '.'.join(labels))}"
    return UserError(f"There is no item {key!r} in {'.'.join(labels)!r}.{advice}")


def _fields(item: "StoredItem") -> dict[str, Any]:
    from forkpoint.codec import thaw
    from forkpoint.store.item_table import moment

    return {
        "namespace": item.namespace,
        "key": item.key,
        "value": thaw(item.image, None),
        "created_at": moment(item.created_at),
        "updated_at": moment(item.updated_at),
        "expires_at": None if item.expires_at is None else moment(item.expires_at),
    }


def _print_items(
    found: Sequence[tuple["StoredItem", float | None]],
    limit: int,
    as_json: bool,
    none: Callable[[], str],
) -> None:
    shown = found[: limit or None]
    if as_json:
        terminal.print_json([{**_fields(item), "score": score} for item, score in shown])
    elif shown:
        _print_table(shown)
    else:
        terminal.say(none())
    _tell_of_more(found, limit)


def _print_table(shown: Sequence[tuple["StoredItem", float | None]]) -> None:
    from rich.cells import cell_len, set_cell_size

    from forkpoint.cli.value_text import Printer
    from forkpoint.store.item_table import moment

    rows = [["NAMESPACE", "KEY", "AGE" if shown[0][1] is None else "SCORE", "VALUE"]]
    for item, score in shown:
        rank = text.age(moment(item.updated_at)) if score is None else f"{score:.3f}"
        value = " ".join(Printer().exact(_fields(item)["value"], 10_000).plain.split())
        rows.append([text.safe(".".join(item.namespace)), text.safe(item.key), rank, value])
    # Namespaces and keys are never cut, since people copy them.
    *widths, _ = (max(map(cell_len, column)) + 2 for column in zip(*rows, strict=True))
    room = max(20, (terminal.room() or sum(widths) + _LONGEST_PREVIEW) - sum(widths))
    terminal.print_rows(
        terminal.line(
            ("".join(map(set_cell_size, cells, widths)), "" if number else "dim"),
            (text.shortened(value, room), "dim"),
        )
        for number, (*cells, value) in enumerate(rows)
    )


def _tell_of_more(found: Sequence[object], limit: int) -> None:
    if 0 < limit < len(found):
        terminal.say(("There are more. List them all with --limit 0.", "dim"), stderr=True)
