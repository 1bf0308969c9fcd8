"""The order of a search: by time, or by meaning through sqlite-vec or pgvector."""

from __future__ import annotations

import math
import sqlite3
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from importlib import import_module
from typing import Any, TypeVar

from forkpoint.errors import MissingExtraError, StorageError
from forkpoint.storage.backends.dialect import Row
from forkpoint.store.embedder import cosine
from forkpoint.store.item_table import ITEMS, VECTORS, ItemTable, Namespace, by_id, joined, pages

T = TypeVar("T")
Ranked = Iterator[tuple[str, float | None]]
"""Ids with their scores, best first. An id may come again, and only its first time counts."""

# A vector counts only while its item has not been stored again.
_JOINED = f"FROM {ITEMS} i JOIN {VECTORS} v ON v.item = i.id AND v.stamp = i.stamp"
_PAGE = 500
_EXTENSION = "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'vector'"


def widening(first: int, fetch: Callable[[int], list[T]]) -> Iterator[T]:
    """Fetch a listing again with a growing limit. Offsets would miss rows that move meanwhile."""
    limit = max(first, 1)
    while len(found := fetch(limit)) == limit:
        yield from found
        limit *= 8
    yield from found


class Ranking:
    """Newest first. Subclasses add the search by meaning."""

    distances: Mapping[str, Any] = {}

    def __init__(self, table: ItemTable, index: Mapping[str, Any] | None) -> None:
        self._table = table
        self._distance = (index or {}).get("distance_type", "cosine")
        if index and self._distance not in self.distances:
            raise ValueError(
                f"index['distance_type'] is {self._distance!r}, and this store has "
                f"{', '.join(map(repr, self.distances))}."
            )

    def check(self) -> None:
        """Raise unless this store can search by meaning."""

    def build_index(self, dims: int) -> None:
        """Create whatever was asked for to speed up the search by meaning."""

    def used(self, namespace: Namespace) -> None:
        """Called before an item is written or looked up."""

    def listed(self, prefix: Namespace, wanted: int) -> Ranked:
        """`wanted` is a guess at how many will be consumed."""
        return ((id, None) for id in widening(wanted, lambda n: self._table.newest(prefix, n)))

    def nearest(self, prefix: Namespace, query: Sequence[float], wanted: int) -> Ranked:
        raise NotImplementedError

    def _scores(
        self, prefix: Namespace, dims: int, score: Callable[[list[bytes]], list[float]]
    ) -> dict[str, float]:
        """Each item's best score, from the vectors in a SQLite database."""
        scope, values = self._table.scope(prefix)
        found_ids = self._table.select(f"SELECT id FROM {ITEMS} WHERE {scope}", values)
        best: dict[str, float] = {}
        for ids in pages([id for (id,) in found_ids], _PAGE):
            statement = f"SELECT id, embedding {_JOINED} WHERE id IN (...)"
            rows = [row for each in by_id(statement, ids) for row in self._table.select(*each)]
            if any(len(blob) != 4 * dims for _, blob in rows):
                raise _other_model(prefix, dims)
            for page in pages(rows, _PAGE):
                for (id, _), found in zip(page, score([blob for _, blob in page]), strict=True):
                    best[id] = max(found, best.get(id, found))
        return best


class MemoryRanking(Ranking):
    """The order of LangGraph's InMemoryStore: oldest first, a namespace at a time."""

    distances: Mapping[str, Any] = {"cosine": None}

    def __init__(self, table: ItemTable, index: Mapping[str, Any] | None) -> None:
        super().__init__(table, None)
        self._namespaces: dict[Namespace, None] = {}

    def used(self, namespace: Namespace) -> None:
        self._namespaces.setdefault(namespace)

    def listed(self, prefix: Namespace, wanted: int) -> Ranked:
        where = f"namespace = :own AND {self._table.visible}"
        statement = f"SELECT id FROM {ITEMS} WHERE {where} ORDER BY rowid"
        for namespace in list(self._namespaces):
            if namespace[: len(prefix)] == prefix:
                for (id,) in self._table.select(statement, {"own": joined(namespace)}):
                    yield id, None

    def nearest(self, prefix: Namespace, query: Sequence[float], wanted: int) -> Ranked:
        unpack = struct.Struct(f"<{len(query)}f").unpack
        best = self._scores(prefix, len(query), lambda bs: [cosine(query, unpack(b)) for b in bs])
        ids = sorted((id for id, _ in self.listed(prefix, 0)), key=lambda id: -best.get(id, -2))
        return ((id, best.get(id)) for id in ids)


class SqliteVecRanking(Ranking):
    """sqlite-vec runs in a scratch database, so nothing is loaded into a user's connection."""

    distances: Mapping[str, Any] = {
        "cosine": "coalesce(1 - vec_distance_cosine(column1, ?), 0.0)",
        "l2": "-vec_distance_l2(column1, ?)",
    }
    _checked = False

    def check(self) -> None:
        if not self._checked:
            with _sqlite_vec():
                self._checked = True

    def nearest(self, prefix: Namespace, query: Sequence[float], wanted: int) -> Ranked:
        with _sqlite_vec() as scratch:

            def score(blobs: list[bytes]) -> list[float]:
                rows = ", ".join(["(?)"] * len(blobs))
                statement = f"SELECT {self.distances[self._distance]} FROM (VALUES {rows})"
                found = scratch.execute(statement, (self._table.vector(query), *blobs))
                return [each for (each,) in found]

            best = self._scores(prefix, len(query), score)
        return iter(sorted(best.items(), key=lambda pair: (-pair[1], pair[0])))


@contextmanager
def _sqlite_vec() -> Iterator[Any]:
    # Many builds of Python cannot load extensions. APSW brings a SQLite that can.
    can_load = hasattr(sqlite3.Connection, "enable_load_extension")
    try:
        path = import_module("sqlite_vec").loadable_path()
        connect = sqlite3.connect if can_load else import_module("apsw").Connection
    except ImportError as error:
        lacking = "sqlite-vec" if error.name == "sqlite_vec" else "a SQLite that loads extensions"
        feature = f"Semantic search on SQLite lacks {lacking}, and"
        raise MissingExtraError.of(feature, "sqlite-vec") from error
    with closing(connect(":memory:")) as scratch:
        try:
            scratch.enable_load_extension(True)
            scratch.load_extension(path)
        except Exception as error:
            raise StorageError(
                f"The sqlite-vec extension does not load ({error}). Reinstall it, or leave "
                "index= out."
            ) from error
        yield scratch


class PgvectorRanking(Ranking):
    """Vectors are stored as arrays, so that the tables need no extension, and cast to be ranked."""

    distances: Mapping[str, Any] = {
        "cosine": ("<=>", "cosine", 1),
        "l2": ("<->", "l2", 0),
        "inner_product": ("<#>", "ip", 0),
    }
    """The operator, its name in index classes, and the score at distance 0."""

    def __init__(self, table: ItemTable, index: Mapping[str, Any] | None) -> None:
        super().__init__(table, index)
        self._ann = dict((index or {}).get("ann_index_config") or {"kind": "flat"})
        self._kind = self._ann.pop("kind", "hnsw")
        self._type = self._ann.pop("vector_type", "vector")
        self._home = ""  # The extension's schema, which need not be on the search_path.
        if (
            self._kind not in ("hnsw", "ivfflat", "flat")
            or self._type not in ("vector", "halfvec")
            or self._ann.keys() - {"m", "ef_construction", "nlist"}
            or any(type(value) is not int for value in self._ann.values())
        ):
            raise ValueError(
                "index['ann_index_config'] takes kind ('hnsw', 'ivfflat' or 'flat'), vector_type "
                "('vector' or 'halfvec'), and whole numbers for m, ef_construction and nlist."
            )

    def check(self) -> None:
        if self._home:
            return
        dialect, cause = self._table.dialect, "it was opened read-only"
        if not (dialect.select(_EXTENSION, {}) or self._table.threads.read_only):
            try:
                dialect.select("CREATE EXTENSION IF NOT EXISTS vector", {})
            except StorageError as error:  # Perhaps only because another process was first.
                cause = str(error).partition(" (")[2][:-1] or str(error)
        if not (found := dialect.select(_EXTENSION, {})):
            raise StorageError(
                f"Semantic search needs the pgvector extension, which {dialect.name} lacks and "
                f"did not create ({cause}). Install pgvector on the server and run CREATE "
                "EXTENSION vector as a superuser, or leave index= out."
            )
        self._home = found[0][0].replace("{", "{{").replace("}", "}}")

    def build_index(self, dims: int) -> None:
        operators = f"{self._type}_{self.distances[self._distance][1]}_ops"
        name, dialect = f"forkpoint_{self._kind}_{operators}_{dims}", self._table.dialect
        if self._kind == "flat" or dialect.has_table(name):
            return
        options = ", ".join(f"{k.replace('nlist', 'lists')} = {v}" for k, v in self._ann.items())
        try:
            dialect.select(
                f"CREATE INDEX IF NOT EXISTS {name} ON {VECTORS} USING {self._kind} "
                f"(({self._cast('embedding', dims)}) {self._home}.{operators}) "
                f"{f'WITH ({options})' if options else ''} WHERE dims = {dims}",
                {},
            )
        except StorageError:
            if not dialect.has_table(name):  # Otherwise another process was first.
                raise

    def nearest(self, prefix: Namespace, query: Sequence[float], wanted: int) -> Ranked:
        (operator, _, best), dims = self.distances[self._distance], len(query)
        scope, values = self._table.scope(prefix)
        values = {**values, "query": self._table.vector(query)}
        # In a subquery, the query's text is parsed once and not for each row.
        given = f"(SELECT {self._cast('CAST(:query AS real[])', dims)})"
        distance = f"{self._cast('embedding', dims)} OPERATOR({self._home}.{operator}) {given}"

        def fetch(statement: str, limit: int) -> list[Row]:
            return self._table.select(f"{statement} LIMIT :limit", {**values, "limit": limit})

        if self._kind != "flat":  # An index can run out early, and the exact ranking goes on.
            indexed = f"SELECT id, {distance} {_JOINED} WHERE {scope} AND dims = {dims} ORDER BY 2"
            yield from (
                (id, best - far) for id, far in fetch(indexed, wanted) if not math.isnan(far)
            )
        distance = f"coalesce(nullif({distance}, 'NaN'), 1)"  # A vector of zeros has no angle.
        exact = f"""SELECT id, CASE WHEN dims = {dims} THEN {distance} END
        {_JOINED} WHERE {scope} ORDER BY 2 NULLS FIRST, 1"""
        for id, far in widening(4 * wanted, lambda limit: fetch(exact, limit)):
            if far is None:
                raise _other_model(prefix, dims)
            yield id, best - far

    def _cast(self, array: str, dims: int) -> str:
        return f"CAST({array} AS {self._home}.{self._type}({dims}))"


def _other_model(prefix: Namespace, dims: int) -> StorageError:
    return StorageError(
        f"Some items under {prefix!r} have vectors of another length than this model's {dims}. "
        "Use the model that embedded them, or search without a query and put them again."
    )
