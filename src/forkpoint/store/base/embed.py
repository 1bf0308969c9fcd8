"""Embedding models, and the paths that pick the text to embed out of a value."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, Protocol, TypeAlias, cast, runtime_checkable

__all__ = [
    "AEmbeddingsFunc",
    "Embeddings",
    "EmbeddingsFunc",
    "EmbeddingsLambda",
    "ensure_embeddings",
    "get_text_at_path",
    "tokenize_path",
]

EmbeddingsFunc: TypeAlias = Callable[[Sequence[str]], list[list[float]]]
AEmbeddingsFunc: TypeAlias = Callable[[Sequence[str]], Awaitable[list[list[float]]]]

_TOKEN = re.compile(r"\[[^\]]*\]?|\{[^}]*\}?|[^.\[{]+")
_POSITION = re.compile(r"\[\s*([-+]?\d+)\s*\]")


@runtime_checkable
class Embeddings(Protocol):
    """An embedding model, such as LangChain's. A subclass needs only the two sync methods."""

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        """One vector for each text.

        Args:
            texts: The texts of the items that are being stored.
        """

    def embed_query(self, text: str) -> list[float]:
        """The vector of a search.

        Args:
            text: The query.
        """

    async def aembed_documents(self, texts: list[str]) -> list[list[float]]:
        """The async form of `embed_documents`, with the same parameters."""
        import asyncio

        return await asyncio.to_thread(self.embed_documents, texts)

    async def aembed_query(self, text: str) -> list[float]:
        """The async form of `embed_query`, with the same parameters."""
        import asyncio

        return await asyncio.to_thread(self.embed_query, text)


class EmbeddingsLambda(Embeddings):
    """An embedding model made from a function.

    Args:
        func: Takes texts and returns their vectors. An async one serves only async calls.
    """

    def __init__(self, func: EmbeddingsFunc | AEmbeddingsFunc) -> None:
        self._function: Callable[[Sequence[str]], Any] = func
        self._is_async = any(map(inspect.iscoroutinefunction, (func, type(func).__call__)))

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        if self._is_async:
            raise ValueError(
                "index['embed'] is an async function. Use aput() and asearch(), or give a sync one."
            )
        return cast(list[list[float]], self._function(texts))

    def embed_query(self, text: str) -> list[float]:
        return self.embed_documents([text])[0]

    async def aembed_documents(self, texts: list[str]) -> list[list[float]]:
        if self._is_async:
            return cast(list[list[float]], await self._function(texts))
        return await super().aembed_documents(texts)

    async def aembed_query(self, text: str) -> list[float]:
        return (await self.aembed_documents([text]))[0]


class _SyncModel(Embeddings):
    def __init__(self, model: Any) -> None:
        self._model = model

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return cast(list[list[float]], self._model.embed_documents(texts))

    def embed_query(self, text: str) -> list[float]:
        return cast(list[float], self._model.embed_query(text))


def ensure_embeddings(
    embed: Embeddings | EmbeddingsFunc | AEmbeddingsFunc | str | None,
) -> Embeddings:
    """An embedding model for whatever `index["embed"]` may be.

    Args:
        embed: A model, a function from texts to vectors, or a "provider:model" name for
            LangChain's `init_embeddings`.
    """
    if isinstance(embed, str):
        try:
            by_name = import_module("langchain.embeddings").init_embeddings
        except ImportError as error:
            raise ValueError(
                f"An embedding model given by name, such as {embed!r}, needs the langchain "
                "package. Install it, or pass a model or a function as index['embed']."
            ) from error
        return cast(Embeddings, by_name(embed))
    if isinstance(embed, Embeddings):
        return embed
    if hasattr(embed, "embed_documents") and hasattr(embed, "embed_query"):
        return _SyncModel(embed)
    if callable(embed):
        return EmbeddingsLambda(embed)
    raise ValueError(
        "index['embed'] must be an embedding model, a function from texts to vectors or a "
        f"'provider:model' name, and is of type {type(embed).__name__}."
    )


def tokenize_path(path: str) -> list[str]:
    """The steps of a path: "a.b[0]" gives ["a", "b", "[0]"].

    Args:
        path: Keys joined by dots, with `[0]`, `[-1]` or `[*]` for the items of a list, `*` for
            all the values of a dict or a list, and `{a,b.c}` for several fields.
    """
    return _TOKEN.findall(path)


def get_text_at_path(obj: Any, path: str | list[str]) -> list[str]:
    """The texts that a path picks out of a value. A dict or a list gives its JSON.

    Args:
        obj: The value.
        path: A path as `tokenize_path` takes or returns it, or "$" for the whole value.
    """
    found = [obj]
    if path != "$":
        for step in tokenize_path(path) if isinstance(path, str) else path:
            found = [part for whole in found for part in _parts(whole, step)]
    return [_text(part) for part in found if part is not None]


def _parts(whole: Any, step: str) -> list[Any]:
    if isinstance(whole, list | tuple):
        if step in ("*", "[*]"):
            return list(whole)
        position = _POSITION.fullmatch(step)
        if position and -len(whole) <= int(position[1]) < len(whole):
            return [whole[int(position[1])]]
        return []
    if not isinstance(whole, Mapping):
        return []
    if step == "*":
        return list(whole.values())
    if step[:1] + step[-1:] == "{}":
        fields = filter(None, map(str.strip, step[1:-1].split(",")))
        return [text for field in fields for text in get_text_at_path(whole, field)]
    return [whole[step]] if step in whole else []


def _text(part: Any) -> str:
    part = _plain(part)
    if isinstance(part, dict | list):
        return json.dumps(part, sort_keys=True, ensure_ascii=False)
    return str(part)


def _plain(part: Any) -> Any:
    """JSON data. A value may hold whatever state may, such as dates and models."""
    if isinstance(part, Mapping):
        return {str(key): _plain(item) for key, item in part.items()}
    if isinstance(part, list | tuple):
        return [_plain(item) for item in part]
    if hasattr(type(part), "model_dump"):
        return _plain(part.model_dump())
    return part if isinstance(part, str | int | float | None) else str(part)
