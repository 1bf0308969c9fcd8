"""Standard containers, and a fixed table of standard-library, numpy and Pydantic value types.

A stored name selects a row, and only the row says what is imported and called.
"""

import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from importlib import import_module
from itertools import chain
from typing import Any, NamedTuple

from forkpoint.codec.format import TypeTag
from forkpoint.codec.image import Tag, tag_of
from forkpoint.codec.limits import MOST_BYTES, TOO_LARGE
from forkpoint.codec.tracked_object import FENCE, CannotEncode, Cell

# Past these, making the object takes far longer than reading its bytes.
_MOST_BITS = 1 << 16
_LONGEST_PATTERN = 100_000
_MOST_WIDE_RANGES = 256


_FACTORIES: dict[str, Any] = {
    factory.__name__: factory
    for factory in (
        *(list, dict, set, frozenset, tuple, int, float, complex, bool, str, bytes, bytearray),
        *(Counter, OrderedDict, defaultdict, deque),
    )
} | {"": None}

_TUPLE = tag_of(TypeTag.TUPLE)


class Row(NamedTuple):
    module: str
    attribute: str
    arguments: Callable[[Any], tuple[Any, ...]]
    build: Callable[..., Any] = lambda cls, *arguments: cls(*arguments)
    mutable: bool = False

    @property
    def third_party(self) -> bool:
        return self.module.partition(".")[0] not in sys.stdlib_module_names

    def load(self) -> Any:
        return getattr(import_module(self.module), self.attribute)


def _text(value: object) -> tuple[str]:
    return (str(value),)


def _from_text(cls: Any, text: str) -> Any:
    return cls(str.__str__(text))  # Raises unless it is a string.


def _clock(value: Any) -> tuple[Any, ...]:
    return value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold


def _from_clock(cls: Any, text: str, zone: Any, fold: int) -> Any:
    return cls.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _zone_key(zone: Any) -> tuple[str]:
    if zone.key is None:
        raise CannotEncode(
            "holds a ZoneInfo that was read from a file. Make it with ZoneInfo(key)."
        )
    return (zone.key,)


def _integers(*numbers: Any) -> tuple[int, ...]:
    if any(type(n) is not int or n.bit_length() > _MOST_BITS for n in numbers):
        raise CannotEncode(
            f"is made of numbers of more than {_MOST_BITS:,} bits. Store them as ints."
        )
    return numbers


def _from_integers(cls: Any, *numbers: Any) -> Any:
    return cls(*_integers(*numbers))  # Fraction("1e999999999") would never return.


def _pattern(text: Any, flags: int) -> tuple[Any, int]:
    # Compiling visits every character of a range such as [\0-\uffff].
    wide = re.findall(r"-(?:[^\0-\xff]|\\[uUN])", text) if type(text) is str else ()
    if len(text) > _LONGEST_PATTERN or len(wide) > _MOST_WIDE_RANGES or flags & re.DEBUG:
        raise CannotEncode("is a pattern that is slow to compile, or has re.DEBUG. Store its text.")
    return text, flags


def _buffer(value: Any) -> Any:
    """Refuse before copying: a broadcast array can stand for terabytes."""
    if (len(value) if type(value) is bytearray else value.nbytes) > MOST_BYTES:
        raise CannotEncode(TOO_LARGE)
    return value


def _view(view: memoryview) -> tuple[Any, ...]:
    if view.format != "B" or view.ndim != 1:
        raise CannotEncode(
            "is a memoryview of something other than bytes. Store bytes or an array."
        )
    return _buffer(view).tobytes(), view.readonly


def _layout(dtype: Any) -> Any:
    formats = import_module("numpy.lib.format")
    if not dtype.hasobject and dtype.metadata is None:
        layout = formats.dtype_to_descr(dtype)
        if formats.descr_to_dtype(layout) == dtype:
            return layout
    raise CannotEncode(
        "is a numpy value whose dtype is not plain bytes, such as dtype=object. "
        "Store its .tolist() instead."
    )


def _array(array: Any) -> tuple[Any, ...]:
    order = "F" if array.flags.fnc else "C"
    return _layout(array.dtype), array.shape, order, _buffer(array).tobytes(order)


def _from_array(cls: Any, layout: Any, shape: tuple[int, ...], order: str, data: bytes) -> Any:
    dtype = import_module("numpy.lib.format").descr_to_dtype(layout)
    # frombuffer refuses object dtypes, whose bytes would be taken for pointers.
    flat = import_module("numpy").frombuffer(data, dtype)
    return flat.reshape(shape, order=order).copy(order)


def _secret(value: Any) -> tuple[Any]:
    return (value.get_secret_value(),)


def _named(module: str, names: str, prefix: str = "") -> dict[str, Row]:
    return {prefix + name: Row(module, name, _text, _from_text) for name in names.split()}


_URLS = """AnyUrl AnyHttpUrl HttpUrl AnyWebsocketUrl WebsocketUrl FileUrl FtpUrl PostgresDsn
    CockroachDsn AmqpDsn RedisDsn MongoDsn KafkaDsn NatsDsn MySQLDsn MariaDBDsn ClickHouseDsn
    SnowflakeDsn"""

# The keys are part of the stored format.
ROWS: dict[str, Row] = {
    "complex": Row("builtins", "complex", lambda z: (z.real, z.imag)),
    "range": Row("builtins", "range", lambda r: _integers(r.start, r.stop, r.step), _from_integers),
    "bytearray": Row(
        "builtins",
        "bytearray",
        lambda b: (bytes(_buffer(b)),),
        lambda cls, b: cls(memoryview(b)),
        True,
    ),
    "memoryview": Row(
        "builtins",
        "memoryview",
        _view,
        lambda cls, data, readonly: cls(data if readonly else bytearray(cls(data))),
        True,
    ),
    "date": Row("datetime", "date", _text, lambda cls, text: cls.fromisoformat(text)),
    "time": Row("datetime", "time", _clock, _from_clock),
    "datetime": Row("datetime", "datetime", _clock, _from_clock),
    "timedelta": Row("datetime", "timedelta", lambda d: (d.days, d.seconds, d.microseconds)),
    "timezone": Row("datetime", "timezone", lambda zone: zone.__getinitargs__()),
    "ZoneInfo": Row("zoneinfo", "ZoneInfo", _zone_key, _from_text),
    "Fraction": Row(
        "fractions",
        "Fraction",
        lambda f: _integers(int(f.numerator), int(f.denominator)),
        _from_integers,
    ),
    "Pattern": Row(
        "re",
        "Pattern",
        lambda pattern: _pattern(pattern.pattern, pattern.flags),
        lambda cls, text, flags: re.compile(*_pattern(text, flags)),
    ),
    **_named("decimal", "Decimal"),
    **_named("uuid", "UUID"),
    **_named("pathlib", "PosixPath WindowsPath PurePosixPath PureWindowsPath"),
    **_named("ipaddress", "IPv4Address IPv4Network IPv4Interface"),
    **_named("ipaddress", "IPv6Address IPv6Network IPv6Interface"),
    "numpy.ndarray": Row("numpy", "ndarray", _array, _from_array, True),
    "numpy.str_": Row("numpy", "str_", lambda text: (str.__str__(text),), _from_text),
    "numpy.bytes_": Row(
        "numpy", "bytes_", lambda b: (bytes.__getitem__(b, slice(None)),), lambda c, b: c(b"" + b)
    ),
    "numpy.generic": Row(
        "numpy",
        "generic",
        lambda scalar: (_layout(scalar.dtype), scalar.tobytes()),
        lambda cls, layout, data: _from_array(cls, layout, (), "C", data)[()],
    ),
    "pydantic.SecretStr": Row("pydantic.types", "SecretStr", _secret),
    "pydantic.SecretBytes": Row("pydantic.types", "SecretBytes", _secret),
    "pydantic.v1.SecretStr": Row("pydantic.v1.types", "SecretStr", _secret),
    "pydantic.v1.SecretBytes": Row("pydantic.v1.types", "SecretBytes", _secret),
    "pydantic.NameEmail": Row("pydantic.networks", "NameEmail", lambda n: (n.name, n.email)),
    "pydantic_core.TzInfo": Row(
        "pydantic_core", "TzInfo", lambda zone: (int(zone.utcoffset(None).total_seconds()),)
    ),
    **_named("pydantic.networks", _URLS, "pydantic."),
    **_named("pydantic_core", "Url MultiHostUrl", "pydantic_core."),
}


def _row_name(cls: type) -> str | None:
    for name, row in ROWS.items():
        loaded = getattr(sys.modules.get(row.module), "__dict__", {})
        if loaded.get(row.attribute) is cls:
            return name
    if cls.__module__ == "numpy" and issubclass(cls, sys.modules["numpy"].generic):
        return "numpy.generic"
    return None


def splitter(cls: type) -> Callable[[Any], Cell] | None:
    """How to take apart instances of exactly this class, if it is in the table."""
    name = _row_name(cls)
    if name is None:
        return None
    tag, arguments, mutable = (
        tag_of(TypeTag.LIBRARY, name),
        ROWS[name].arguments,
        ROWS[name].mutable,
    )
    if name == "numpy.generic":  # A record scalar is a view of its array.
        mutable = issubclass(cls, sys.modules["numpy"].void)

    def split(value: Any) -> Cell:
        cell = Cell(value)
        cell.tag, cell.parts, cell.opaque = tag, arguments(value), mutable
        return cell

    return split


def _split_tuple(value: tuple[Any, ...]) -> Cell:
    cell = Cell(value)
    cell.tag, cell.parts = _TUPLE, value
    return cell


def _split_set(value: set[Any] | frozenset[Any]) -> Cell:
    cell = Cell(value)
    if type(value) is set:
        cell.hold((value, FENCE))
    cell.tag = tag_of(TypeTag.SET if type(value) is set else TypeTag.FROZENSET)
    cell.parts, cell.unordered = tuple(value), True
    return cell


def _split_deque(value: deque[Any]) -> Cell:
    cell = Cell(value)
    cell.hold((value, FENCE))
    cell.tag = tag_of(TypeTag.DEQUE, "" if value.maxlen is None else str(value.maxlen))
    cell.parts = tuple(value)
    return cell


def split_mapping(value: dict[Any, Any], kind: int = TypeTag.DICT, name: str = "") -> Cell:
    cell = Cell(value)
    cell.hold((value, FENCE), (value,))
    pairs = list(value.items()) if kind == TypeTag.ORDERED_DICT else dict.copy(value).items()
    cell.tag, cell.parts = tag_of(kind, name), tuple(chain.from_iterable(pairs))
    return cell


def _split_default_dict(value: defaultdict[Any, Any]) -> Cell:
    for name, factory in _FACTORIES.items():
        if factory is value.default_factory:
            return split_mapping(value, TypeTag.DEFAULT_DICT, name)
    raise CannotEncode(
        "is a defaultdict whose factory is code, which is never stored. "
        "Use a built-in type such as list, dict, set or int as the factory, or a plain dict."
    )


SPLITTERS: dict[type, Callable[[Any], Cell]] = {
    tuple: _split_tuple,
    set: _split_set,
    frozenset: _split_set,
    deque: _split_deque,
    OrderedDict: lambda value: split_mapping(value, TypeTag.ORDERED_DICT),
    Counter: lambda value: split_mapping(value, TypeTag.COUNTER),
    defaultdict: _split_default_dict,
}


def _pairs(items: list[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(items[::2], items[1::2], strict=True)


BUILDERS: dict[int, Callable[[Tag, list[Any]], Any]] = {
    TypeTag.TUPLE: lambda tag, items: tuple(items),
    TypeTag.SET: lambda tag, items: set(items),
    TypeTag.FROZENSET: lambda tag, items: frozenset(items),
    TypeTag.DEQUE: lambda tag, items: deque(items, int(tag.data) if tag.data else None),
    TypeTag.DICT: lambda tag, items: dict(_pairs(items)),
    TypeTag.ORDERED_DICT: lambda tag, items: OrderedDict(_pairs(items)),
    TypeTag.COUNTER: lambda tag, items: Counter(dict(_pairs(items))),
    TypeTag.DEFAULT_DICT: lambda tag, items: defaultdict(
        _FACTORIES[tag.data.decode()], _pairs(items)
    ),
}
