"""Images for the objects in LangGraph's data: messages, its own types, and the user's classes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import Enum
from importlib import import_module
from typing import Any, Protocol

from forkpoint.codec import Classes, Image, freeze, thaw
from forkpoint.codec.class_lookup import _mentioned_classes
from forkpoint.codec.class_names import home, loaded_classes
from forkpoint.codec.format import Mark, TypeTag
from forkpoint.codec.image import ATOMS, TAG_TYPE, tag_of
from forkpoint.codec.registry import registered_class, stored_name
from forkpoint.codec.types_messages import PACKAGE, message_shape
from forkpoint.codec.types_pydantic import model_kind
from forkpoint.engine.blueprint import Blueprint
from forkpoint.engine.subgraph_discovery import subgraphs_of
from forkpoint.errors import MissingExtraError, StoredClassError
from forkpoint.importer.report import NotImportable
from forkpoint.interop.langgraph.saved import CONTROLS, control_image

_DOCUMENTS = "langchain_core.documents.base"
_LIBRARIES = ("forkpoint.", "langchain", "langgraph.")
_NAME_IT = (
    "Pass --app, with the class in the graph's own package, in its state's annotations "
    "or given to register_type"
)


class ForeignGraph(Protocol):
    """A graph that LangGraph compiled. It gives classes and shapes, and no reducers."""

    entry: str | None

    @property
    def schemas(self) -> list[Any]: ...
    @property
    def functions(self) -> list[Any]: ...
    @property
    def shape(self) -> dict[str, Any]: ...
    @property
    def fingerprint(self) -> int: ...
    def at(self, name: str) -> ForeignGraph | None: ...


class Objects:
    """`app` says which classes may be built. Any other is only named, to be found when read."""

    def __init__(self, app: Blueprint | None, foreign: ForeignGraph | None = None) -> None:
        graphs = list(_graphs(app, set())) if app else []
        hints = [hint for graph in graphs for hint in graph.classes._annotations]
        hints += foreign.schemas if foreign else []
        self.classes = Classes(hints)
        self._mentioned = [cls for found in _mentioned_classes(hints).values() for cls in found]
        actions = [node.action for graph in graphs for node in graph.nodes.values()]
        code = [*hints, *(action.source for action in actions if action)]
        code += foreign.functions if foreign else []
        modules = {str(getattr(part, "__module__", "")) for part in code}
        self._modules = sorted(m for m in modules if not m.startswith(_LIBRARIES))
        self._found: dict[tuple[str, str], type | None] = {}

    def control(self, name: str, given: Image) -> Image:
        if name not in CONTROLS:
            raise NotImportable(f"it holds LangGraph's {name}, which has no counterpart here")
        if name == "Send":
            given = dict(zip(("node", "arg", "timeout"), [*given, None], strict=False))
        return control_image(name, given)

    def record(self, module: str, name: str, fields: Image) -> Image:
        """A dataclass or a named tuple. They are stored alike, and either reads this image."""
        if module.partition(".")[0] == "langgraph":
            raise NotImportable(f"it holds LangGraph's {name}, which has no counterpart here")
        return [tag_of(TypeTag.DATACLASS, self._name(module, name)), fields]

    def member(self, module: str, name: str, value: Image) -> Image:
        cls = self._find(module, name)
        if cls is None and type(value) in ATOMS:
            return [tag_of(TypeTag.ENUM, f"{module}:{name}"), {"value": value}]
        if cls is None:
            raise NotImportable(f"a {module}.{name} cannot be read without its class. {_NAME_IT}")
        if not issubclass(cls, Enum):
            raise NotImportable(f"it holds a {module}.{name}, which has no counterpart here")
        plain = thaw(value, self.classes)
        return freeze(cls(tuple(plain) if type(plain) is list else plain), name)

    def model(self, module: str, name: str, fields: Image, modern: bool) -> Image:
        if module.startswith(f"{PACKAGE}.") and (image := _message(name, fields)):
            return image
        cls: Any = self._find(module, name)
        if cls is not None and model_kind(cls) is not None:
            return freeze(self._validated(cls, fields), name)
        # LangGraph flattens the models and tuples inside a model, and only its class can say
        # what a dict or a list was.
        if type(fields) is not dict or not all(map(_is_unambiguous, fields.values())):
            raise NotImportable(f"a {module}.{name} cannot be read without its class. {_NAME_IT}")
        return [tag_of(TypeTag.MODEL if modern else TypeTag.MODEL_V1, f"{module}:{name}"), fields]

    def _validated(self, cls: Any, fields: Image) -> Any:
        try:
            data = thaw(fields, self.classes, strict=True)
        except StoredClassError as error:
            raise NotImportable(str(error).rstrip(".")) from None
        try:
            if model_kind(cls) == TypeTag.MODEL_V1:
                return cls.parse_obj(data)
            aliased = any(field.validation_alias for field in cls.model_fields.values())
            return cls.model_validate(data, strict=False, **({"by_name": True} if aliased else {}))
        except Exception as error:
            # Pydantic's own message quotes the values.
            raise NotImportable(
                f"a stored {cls.__name__} does not fit its class ({type(error).__name__})"
            ) from None

    def _name(self, module: str, name: str) -> str:
        cls = self._find(module, name)
        return stored_name(cls) if cls else f"{module}:{name}"

    def _find(self, module: str, name: str) -> type | None:
        if (module, name) not in self._found:
            self._found[module, name] = next(self._candidates(module, name), None)
        return self._found[module, name]

    def _candidates(self, module: str, name: str) -> Iterator[type]:
        if registered := registered_class(f"{module}:{name}"):
            yield registered
        if (module, name) == (_DOCUMENTS, "Document"):
            yield _from_langchain(lambda: import_module(_DOCUMENTS).Document)
        # What ran as a script then is a module now, and LangGraph keeps no qualified names.
        was_script = module == "__main__"
        for cls in self._mentioned:
            if cls.__name__ == name and (was_script or home(cls) == module):
                yield cls
        packages = {own.partition(".")[0] for own in self._modules}
        own = [module] if module.partition(".")[0] in packages else []
        for place in self._modules if was_script else own:
            yield from loaded_classes(f"{place}:{name}")


def _graphs(graph: Blueprint, seen: set[Blueprint]) -> Iterator[Blueprint]:
    if graph not in seen:
        seen.add(graph)
        yield graph
        for node in graph.nodes.values():
            for inner in subgraphs_of(node):
                yield from _graphs(inner.blueprint, seen)


def _is_unambiguous(image: Image) -> bool:
    if type(image) in ATOMS:
        return True
    is_tagged = type(image) is list and bool(image) and type(image[0]) is TAG_TYPE
    return is_tagged and image[0].code in (TypeTag.LIBRARY, TypeTag.ENUM)


def _from_langchain(load: Any) -> Any:
    try:
        return load()
    except ImportError as error:
        raise MissingExtraError.of("Importing LangChain's objects", "langgraph") from error


def _message(name: str, fields: dict[str, Image]) -> Sequence[Image] | None:
    """Without the defaults, which a native thread leaves out too."""
    try:
        shape = _from_langchain(lambda: message_shape(name))
    except KeyError:
        return None
    record = {}
    for key, value in fields.items():
        if key not in shape.declared:
            record[Mark.EXTRA + key] = value
        elif key in shape.blanks and value == shape.blanks[key]():
            continue
        elif key not in shape.constants or value != shape.constants[key]:
            record[key] = value
    return [tag_of(TypeTag.MESSAGE, name), record]
