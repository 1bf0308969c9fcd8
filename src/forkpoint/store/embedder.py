"""A store's `index` setting: which texts of an item are embedded, and checks on the vectors."""

from __future__ import annotations

import math
from array import array
from collections.abc import Mapping, Sequence
from operator import mul
from typing import Any

from forkpoint.engine.driver.effects import Either, Program
from forkpoint.store.base.embed import ensure_embeddings, get_text_at_path

Vector = Sequence[float]


class Embedder:
    def __init__(self, index: Mapping[str, Any], *, needs_dims: bool) -> None:
        if not isinstance(index, Mapping):
            raise ValueError("index is a dict with 'embed', 'dims' and, optionally, 'fields'.")
        self.model = ensure_embeddings(index.get("embed"))
        self.dims: int = index.get("dims", 0) if needs_dims else 0
        """0 if any length will do."""
        if needs_dims and (type(self.dims) is not int or self.dims < 1):
            raise ValueError(
                "index['dims'] must be the length of the model's vectors, such as 768."
            )
        # LangGraph's SQLite store reads the second name.
        self._fields = _paths(index.get("fields") or index.get("text_fields") or "$")

    def texts(self, value: Mapping[str, Any], index: Any) -> list[str]:
        """What to embed of a value. `index` is the argument of `put`."""
        if index is False:
            return []
        paths = self._fields if index is None or index is True else _paths(index)
        return list(dict.fromkeys(t for path in paths for t in get_text_at_path(value, path)))

    def documents(self, texts: list[str]) -> Program[dict[str, Vector]]:
        if not (texts := list(dict.fromkeys(texts))):
            return {}
        model = self.model
        made = yield Either(
            lambda: model.embed_documents(texts), lambda: model.aembed_documents(texts)
        )
        if not hasattr(made, "__len__") or len(made) != len(texts):
            raise ValueError(
                f"index['embed'] was given {len(texts)} texts, and did not return a list with one "
                "vector for each. Nothing was written."
            )
        return dict(zip(texts, map(self._checked, made), strict=True))

    def query(self, text: str) -> Program[Vector]:
        model = self.model
        made = yield Either(lambda: model.embed_query(text), lambda: model.aembed_query(text))
        return self._checked(made)

    def _checked(self, made: Any) -> Vector:
        try:
            vector = array("f", made)  # Both extensions hold single precision.
        except TypeError:
            vector = array("f")
        if not vector or not math.isfinite(sum(vector)):
            raise ValueError(
                "index['embed'] returned a vector that is not a list of finite numbers. "
                "Nothing was written."
            )
        if self.dims not in (0, len(vector)):
            raise ValueError(
                f"index['dims'] is {self.dims}, and the model's vectors have {len(vector)} "
                "numbers. Nothing was written. Correct 'dims'."
            )
        return vector


def cosine(one: Vector, other: Vector) -> float:
    lengths = math.hypot(*one) * math.hypot(*other)
    return float(sum(map(mul, one, other)) / lengths) if lengths else 0.0


def _paths(given: Any) -> list[str]:
    paths = [given] if isinstance(given, str) else given
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str) for path in paths):
        raise ValueError("The fields to embed are a list of paths, such as ['text', 'tags[*]'].")
    return list(paths)
