"""What every store shares: items, operations, and the methods that are built on `batch`."""

from __future__ import annotations

import builtins
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict, cast

from forkpoint.store.base.embed import (
    AEmbeddingsFunc,
    Embeddings,
    EmbeddingsFunc,
    ensure_embeddings,
    get_text_at_path,
    tokenize_path,
)

__all__ = [
    "NOT_PROVIDED",
    "AEmbeddingsFunc",
    "BaseStore",
    "Embeddings",
    "EmbeddingsFunc",
    "GetOp",
    "IndexConfig",
    "InvalidNamespaceError",
    "Item",
    "ListNamespacesOp",
    "MatchCondition",
    "NamespaceMatchType",
    "NamespacePath",
    "NotProvided",
    "Op",
    "PutOp",
    "Result",
    "SearchItem",
    "SearchOp",
    "TTLConfig",
    "ensure_embeddings",
    "get_text_at_path",
    "tokenize_path",
    "validate_op_namespace",
]

NamespacePath: TypeAlias = tuple[str, ...]
"""Labels, of which "*" stands for any one."""
NamespaceMatchType: TypeAlias = Literal["prefix", "suffix"]


class InvalidNamespaceError(ValueError):
    """A namespace is not a tuple of non-empty strings without dots."""


class NotProvided:
    """The type of `NOT_PROVIDED`, which tells a missing `ttl` from `ttl=None`."""

    def __bool__(self) -> Literal[False]:
        return False

    def __repr__(self) -> str:
        return "NOT_PROVIDED"


NOT_PROVIDED = NotProvided()


class Item:
    """A stored value and where it is.

    Args:
        value: The data.
        key: Its name within the namespace.
        namespace: The labels of its collection, such as ("users", "ada").
        created_at: When it was first stored, as a datetime or in ISO 8601.
        updated_at: When it was last stored.
    """

    __slots__ = ("created_at", "key", "namespace", "updated_at", "value")

    def __init__(
        self,
        *,
        value: builtins.dict[str, Any],
        key: str,
        namespace: tuple[str, ...],
        created_at: datetime,
        updated_at: datetime,
    ) -> None:
        self.value = value
        self.key = key
        self.namespace = tuple(namespace)
        self.created_at = _moment(created_at)
        self.updated_at = _moment(updated_at)

    def dict(self) -> builtins.dict[str, Any]:
        """The fields, with the namespace as a list and the times in ISO 8601."""
        return {
            "namespace": list(self.namespace),
            "key": self.key,
            "value": self.value,
            "created_at": self.created_at.isoformat(),
            "updated_at": self.updated_at.isoformat(),
        }

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Item):
            return NotImplemented
        return all(getattr(self, name) == getattr(other, name) for name in Item.__slots__)

    def __hash__(self) -> int:
        return hash((self.namespace, self.key))

    def __repr__(self) -> str:
        return f"Item({', '.join(f'{name}={field!r}' for name, field in self.dict().items())})"


class SearchItem(Item):
    """An item that a search found.

    Args:
        namespace: The labels of its collection.
        key: Its name within the namespace.
        value: The data.
        created_at: When it was first stored.
        updated_at: When it was last stored.
        score: How well it matches the query, higher being better. None if it was not ranked.
    """

    __slots__ = ("score",)

    def __init__(
        self,
        namespace: tuple[str, ...],
        key: str,
        value: builtins.dict[str, Any],
        created_at: datetime,
        updated_at: datetime,
        score: float | None = None,
    ) -> None:
        super().__init__(
            value=value, key=key, namespace=namespace, created_at=created_at, updated_at=updated_at
        )
        self.score = score

    def dict(self) -> builtins.dict[str, Any]:
        return {**super().dict(), "score": self.score}


def _moment(given: datetime | str) -> datetime:
    return datetime.fromisoformat(given) if isinstance(given, str) else given


class GetOp(NamedTuple):
    """`BaseStore.get` as a step of a batch. The fields are that method's parameters."""

    namespace: tuple[str, ...]
    key: str
    refresh_ttl: bool = True


class SearchOp(NamedTuple):
    """`BaseStore.search` as a step of a batch. The fields are that method's parameters."""

    namespace_prefix: tuple[str, ...]
    filter: dict[str, Any] | None = None
    limit: int = 10
    offset: int = 0
    query: str | None = None
    refresh_ttl: bool = True


class MatchCondition(NamedTuple):
    """Requires a namespace to start or end (`match_type`) with the labels of `path`."""

    match_type: NamespaceMatchType
    path: NamespacePath


class ListNamespacesOp(NamedTuple):
    """`BaseStore.list_namespaces` as a step of a batch. Prefix and suffix are conditions."""

    match_conditions: tuple[MatchCondition, ...] | None = None
    max_depth: int | None = None
    limit: int = 100
    offset: int = 0


class PutOp(NamedTuple):
    """`BaseStore.put` as a step of a batch, or with a `value` of None, `BaseStore.delete`."""

    namespace: tuple[str, ...]
    key: str
    value: Mapping[str, Any] | None
    index: Literal[False] | list[str] | None = None  # type: ignore[assignment]
    ttl: float | None = None


Op: TypeAlias = GetOp | SearchOp | PutOp | ListNamespacesOp
Result: TypeAlias = Item | list[Item] | list[SearchItem] | list[tuple[str, ...]] | None


class TTLConfig(TypedDict, total=False):
    """How items expire."""

    default_ttl: float | None
    """Minutes that an item lives if `put` gets no `ttl`. By default, for ever."""
    refresh_on_read: bool
    """Whether `get` and `search` start an item's lifetime again. True by default."""
    omit_expired: bool
    """Whether reads pass over expired items that no sweep has deleted yet. False by default."""
    sweep_interval_minutes: float | None
    """How often the sweeper runs, once it is started. 5 by default."""


class IndexConfig(TypedDict, total=False):
    """How items are embedded for semantic search."""

    dims: int
    """The length of the model's vectors."""
    embed: Embeddings | EmbeddingsFunc | AEmbeddingsFunc | str
    """Whatever `ensure_embeddings` takes."""
    fields: list[str] | None
    """The paths to embed, as `tokenize_path` takes them. By default "$", the whole value."""


class BaseStore(ABC):
    """Memory that outlives a thread. A subclass implements `batch` and `abatch`."""

    supports_ttl: bool = False
    ttl_config: TTLConfig | None = None

    __slots__ = ("__weakref__",)

    @abstractmethod
    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Perform several operations, and return one result for each.

        Args:
            ops: The operations. Its reads do not see a batch's own writes.
        """

    @abstractmethod
    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """The async form of `batch`, with the same parameters."""

    def get(
        self, namespace: tuple[str, ...], key: str, *, refresh_ttl: bool | None = None
    ) -> Item | None:
        """The item, or None.

        Args:
            namespace: The labels of its collection.
            key: Its name within the namespace.
            refresh_ttl: Whether its lifetime starts again. By default, as the store's `ttl` says.
        """
        return cast(Item | None, self._one(GetOp(namespace, str(key), self._renews(refresh_ttl))))

    async def aget(
        self, namespace: tuple[str, ...], key: str, *, refresh_ttl: bool | None = None
    ) -> Item | None:
        """The async form of `get`, with the same parameters."""
        op = GetOp(namespace, str(key), self._renews(refresh_ttl))
        return cast(Item | None, await self._aone(op))

    def search(
        self,
        namespace_prefix: tuple[str, ...],
        /,
        *,
        query: str | None = None,
        filter: dict[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        refresh_ttl: bool | None = None,
    ) -> list[SearchItem]:
        """A page of the items in a namespace and in those below it.

        Args:
            namespace_prefix: The first labels of the namespaces. () searches them all.
            query: Ranks the items by meaning, if the store has an `index`.
            filter: For each field, the value that it must have, or a dict of `$eq`, `$ne`, `$gt`,
                `$gte`, `$lt` and `$lte`.
            limit: The most items to return.
            offset: How many to skip.
            refresh_ttl: Whether the lifetimes of the returned items start again.
        """
        op = SearchOp(namespace_prefix, filter, limit, offset, query, self._renews(refresh_ttl))
        return cast(list[SearchItem], self._one(op))

    async def asearch(
        self,
        namespace_prefix: tuple[str, ...],
        /,
        *,
        query: str | None = None,
        filter: dict[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        refresh_ttl: bool | None = None,
    ) -> list[SearchItem]:
        """The async form of `search`, with the same parameters."""
        op = SearchOp(namespace_prefix, filter, limit, offset, query, self._renews(refresh_ttl))
        return cast(list[SearchItem], await self._aone(op))

    def put(
        self,
        namespace: tuple[str, ...],
        key: str,
        value: Mapping[str, Any],
        index: Literal[False] | list[str] | None = None,
        *,
        ttl: float | NotProvided | None = NOT_PROVIDED,
    ) -> None:
        """Store an item, replacing any that has this namespace and key.

        Args:
            namespace: The labels of its collection.
            key: Its name within the namespace.
            value: A dict of whatever state may hold.
            index: The paths to embed in place of the store's `fields`, or False for none.
            ttl: Minutes until it expires, or None for never. By default, the store's `default_ttl`.
        """
        self._one(self._put_op(PutOp(namespace, str(key), value, index), ttl))

    async def aput(
        self,
        namespace: tuple[str, ...],
        key: str,
        value: Mapping[str, Any],
        index: Literal[False] | list[str] | None = None,
        *,
        ttl: float | NotProvided | None = NOT_PROVIDED,
    ) -> None:
        """The async form of `put`, with the same parameters."""
        await self._aone(self._put_op(PutOp(namespace, str(key), value, index), ttl))

    def delete(self, namespace: tuple[str, ...], key: str) -> None:
        """Delete an item, if it exists.

        Args:
            namespace: The labels of its collection.
            key: Its name within the namespace.
        """
        self._one(PutOp(namespace, str(key), None))

    async def adelete(self, namespace: tuple[str, ...], key: str) -> None:
        """The async form of `delete`, with the same parameters."""
        await self._aone(PutOp(namespace, str(key), None))

    def list_namespaces(
        self,
        *,
        prefix: NamespacePath | None = None,
        suffix: NamespacePath | None = None,
        max_depth: int | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[tuple[str, ...]]:
        """A page of the namespaces that hold items, in order.

        Args:
            prefix: The labels that they start with, where "*" stands for any one.
            suffix: The labels that they end with.
            max_depth: Cuts them to this many labels.
            limit: The most to return.
            offset: How many to skip.
        """
        op = ListNamespacesOp(_conditions(prefix, suffix), max_depth, limit, offset)
        return cast(list[tuple[str, ...]], self._one(op))

    async def alist_namespaces(
        self,
        *,
        prefix: NamespacePath | None = None,
        suffix: NamespacePath | None = None,
        max_depth: int | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[tuple[str, ...]]:
        """The async form of `list_namespaces`, with the same parameters."""
        op = ListNamespacesOp(_conditions(prefix, suffix), max_depth, limit, offset)
        return cast(list[tuple[str, ...]], await self._aone(op))

    def _one(self, op: Op) -> Result:
        validate_op_namespace(op)
        return self.batch([op])[0]

    async def _aone(self, op: Op) -> Result:
        validate_op_namespace(op)
        return (await self.abatch([op]))[0]

    def _renews(self, asked: bool | None) -> bool:
        return (self.ttl_config or {}).get("refresh_on_read", True) if asked is None else asked

    def _put_op(self, op: PutOp, ttl: float | NotProvided | None) -> PutOp:
        validate_op_namespace(op)
        if not op.namespace or op.namespace[0] == "langgraph":
            raise InvalidNamespaceError(
                f"Item {op.key!r} needs a namespace of one or more labels, of which the first is "
                f"not 'langgraph', and got {op.namespace!r}."
            )
        if isinstance(ttl, NotProvided):
            return op._replace(ttl=(self.ttl_config or {}).get("default_ttl"))
        if ttl is not None and not self.supports_ttl:
            raise NotImplementedError(f"Items in a {type(self).__name__} cannot have a ttl.")
        return op._replace(ttl=ttl)


def _conditions(
    prefix: NamespacePath | None, suffix: NamespacePath | None
) -> tuple[MatchCondition, ...]:
    both = MatchCondition("prefix", prefix or ()), MatchCondition("suffix", suffix or ())
    return tuple(condition for condition in both if condition.path)


def validate_op_namespace(op: Op) -> None:
    """Raise InvalidNamespaceError unless an operation's labels can be stored.

    Args:
        op: Any operation.
    """
    first: Any = op[0]
    for namespace in [c.path for c in first or ()] if hasattr(op, "max_depth") else [first]:
        if not isinstance(namespace, tuple | list):
            raise InvalidNamespaceError(
                f"A namespace is a tuple of labels, such as ('users',), and got {namespace!r}."
            )
        for label in namespace:
            if not isinstance(label, str) or not label or "." in label or "\0" in label:
                raise InvalidNamespaceError(
                    f"Namespace {namespace!r} has the label {label!r}. A label must be a "
                    "non-empty string with no '.' and no NUL."
                )
